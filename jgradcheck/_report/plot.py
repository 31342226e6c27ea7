"""A report as a figure: the error against the step size, and where the wrong entries lie."""

import math
import textwrap

import numpy as np

from jgradcheck._report import phrases
from jgradcheck._report.data import LeafResult, ReportData, Verdict

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "`Report.plot` needs Matplotlib. Install jgradcheck with its `plots` extra, "
        "or run `pip install matplotlib`.",
        name="matplotlib",
    ) from error

_MAX_LEAVES = 3
_COLOURS = {Verdict.PASS: "#1a7f37", Verdict.FAIL: "#cf222e", Verdict.INCONCLUSIVE: "#946200"}
# A log axis has no place for an exact match, so it is drawn at float64's rounding.
_SMALLEST_GAP = 1e-16


def draw(report: ReportData) -> Figure:
    """One row for each of the worst leaves; of a report that did not pass, only those at fault."""
    leaves = [x for x in phrases.worst_first(report.leaves) if report.ok or x.verdict != "pass"]
    leaves = leaves[:_MAX_LEAVES]
    columns = 2 if any(map(_wrong_entries, leaves)) else 1
    figure = pyplot.figure(
        figsize=(3 + 3.5 * columns, 0.6 + 2.7 * len(leaves)), layout="constrained"
    )
    # Going through pyplot sets up a notebook's display of figures. Closing the figure there
    # keeps the notebook from showing it twice, and a loop of checks from leaking it.
    pyplot.close(figure)
    title = textwrap.fill(phrases.headline(report), 35 + 35 * columns)
    figure.suptitle(title, fontsize="medium", fontweight="bold", parse_math=False)
    for row, leaf in enumerate(leaves):
        panel = _draw_means if leaf.estimator else _draw_steps
        panel(figure.add_subplot(len(leaves), columns, columns * row + 1), leaf)
        if _wrong_entries(leaf):
            _draw_entries(figure.add_subplot(len(leaves), columns, columns * row + 2), leaf)
    return figure


def _draw_steps(axes: Axes, leaf: LeafResult) -> None:
    title = f"{leaf.path} ({phrases.derivative(leaf)}): {leaf.verdict}"
    axes.set_title(textwrap.fill(title, 60), fontsize="medium", parse_math=False)
    points = [(h, gap) for h, gap in leaf.error_by_step if math.isfinite(gap)]
    if not points:
        axes.text(0.5, 0.5, "No gap could be measured at any step.", ha="center", va="center")
        axes.set(xticks=[], yticks=[])
        return
    steps, gaps = np.transpose(points)
    gaps = np.maximum(gaps, _SMALLEST_GAP)
    axes.loglog(steps, gaps, marker="o", markersize=4, color=_COLOURS[leaf.verdict])
    if 0 < leaf.sensitivity < math.inf:
        axes.axhline(leaf.sensitivity, color="grey", linestyle="--", label="sensitivity")
        axes.legend(frameon=False)
    # A flat line must look flat, not be stretched until its rounding fills the axes.
    low, high = axes.get_ylim()
    claim = f"`{leaf.supplied_by}`" if leaf.supplied_by else "autodiff"
    axes.set(xlabel="relative step", ylabel=f"relative gap to {claim}", ylim=(low / 3, high * 3))


def _draw_means(axes: Axes, leaf: LeafResult) -> None:
    """The two means of a check with `average_over`, each with a band of two standard errors."""
    axes.set_title(f"{leaf.path}: {leaf.verdict}", fontsize="medium", parse_math=False)
    if not (leaf.estimator and leaf.estimator.convergence):
        axes.text(0.5, 0.5, "No slope was measured.", ha="center", va="center")
        axes.set(xticks=[], yticks=[])
        return
    draws, *figures = np.transpose(leaf.estimator.convergence)
    series = {"estimator's mean": _COLOURS[leaf.verdict], "true slope": "grey"}
    for (label, colour), mean, error in zip(
        series.items(), figures[::2], figures[1::2], strict=True
    ):
        axes.semilogx(draws, mean, marker="o", markersize=4, color=colour, label=label)
        axes.fill_between(draws, mean - 2 * error, mean + 2 * error, color=colour, alpha=0.2)
    axes.set(xlabel="draws", ylabel="slope along the mean")
    axes.legend(frameon=False)


def _wrong_entries(leaf: LeafResult) -> list[tuple[int, float]]:
    if leaf.estimator:
        return []
    if leaf.wrong_entries or leaf.verdict is not Verdict.FAIL or not leaf.index:
        return list(leaf.wrong_entries)
    return [(int(np.ravel_multi_index(leaf.index, leaf.shape)), leaf.error)]


def _draw_entries(axes: Axes, leaf: LeafResult) -> None:
    """The leaf as a matrix: its last axis across, and all the others down."""
    width = leaf.shape[-1] if leaf.shape else 1
    height = math.prod(leaf.shape[:-1])
    flat, gaps = map(np.array, zip(*_wrong_entries(leaf), strict=True))
    rows, columns = np.divmod(flat, width)
    finite = np.isfinite(gaps)
    size = np.clip(110 / max(width, height), 3, 12) ** 2
    if finite.any():
        shades = np.maximum(gaps[finite], _SMALLEST_GAP)
        norm = LogNorm(shades.min() / 10, shades.max())  # The palest shades vanish on white.
        dots = axes.scatter(
            columns[finite], rows[finite], size, shades, marker="s", cmap="Reds", norm=norm
        )
        axes.figure.colorbar(dots, ax=axes, label="relative gap")
    if not finite.all():
        axes.scatter(columns[~finite], rows[~finite], size, "black", marker="x", label="not finite")
        axes.legend(loc="upper right")
    axes.set_title(f"Entries found wrong in {phrases.array_type(leaf)}", fontsize="medium")
    axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(leaf.shape) < 2:
        axes.set(xlabel="index", yticks=[])
    elif len(leaf.shape) == 2:
        axes.set(xlabel="column", ylabel="row")
    else:
        axes.set(xlabel="last axis", ylabel="other axes, flattened")
