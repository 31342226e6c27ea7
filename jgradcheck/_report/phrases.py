"""What a report says. The text, the HTML and the plots lay out the same phrases."""

import math
from collections.abc import Iterable, Sequence

from jgradcheck._report import searched
from jgradcheck._report.data import (
    Cause,
    Culprit,
    Estimator,
    LeafResult,
    ReportData,
    RuleData,
    Verdict,
)
from jgradcheck._report.figures import (
    bound,
    count,
    digits_that_differ,
    error_of,
    number,
    off_by,
    ratio,
)

SEVERITY = (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS)
_MODES = {"rev": "reverse mode", "fwd": "forward mode", "lin": "linearized"}
_NAMES_LISTED = 3
_RIGHT_LISTED = 8


def worst_first(leaves: Iterable[LeafResult]) -> list[LeafResult]:
    """Sort failures first, then undecided leaves, then passes.

    Within each, lower orders come first, since a wrong first derivative explains a wrong second
    one. Next come the leaves whose worst entry is known, as in a large model only some are
    diagnosed. Last, a larger error comes first.
    """

    def rank(leaf: LeafResult) -> tuple[int, int, bool, float]:
        error = math.inf if math.isnan(leaf.error) else leaf.error
        return SEVERITY.index(leaf.verdict), leaf.order, leaf.index is None, -error

    return sorted(leaves, key=rank)


def rules_worst_first(rules: Iterable[RuleData]) -> list[RuleData]:
    """Failed rules, then undecided ones, then sound ones."""
    return sorted(rules, key=lambda rule: SEVERITY.index(rule.verdict))


def headline(report: ReportData) -> str:
    """The verdict in one sentence."""
    if of_search := searched.headline(report):
        return of_search
    total = len(_paths(report.leaves))
    leaves = count(total, "leaf", "leaves")
    subject = _subject(report)
    rounding = _rounding(report)
    if report.verdict is Verdict.PASS and report.averaged_over:
        return f"{subject} is unbiased over {report.averaged_over} ({leaves})."
    if report.verdict is Verdict.PASS and report.kind == "explore":
        return f"{subject} is right wherever it was tried ({leaves}{_coverage(report)})."
    if report.verdict is Verdict.PASS and report.kind == "audit":
        return (
            f"The custom rules in `{report.function}` are right, each alone ({leaves}){rounding}."
        )
    if report.verdict is Verdict.PASS and report.kind == "compare":
        return (
            f"Values and gradient of `{report.function}` match the reference ({leaves}){rounding}."
        )
    if report.verdict is Verdict.PASS:
        return (
            f"{subject} is right ({leaves}{_coverage(report)}){rounding}."
            if total
            else _empty(report)
        )
    is_biased = any(x.analytic_uncertainty is not None for x in report.leaves)
    wrong = f"is biased over {report.averaged_over}" if is_biased else "is wrong"
    state = wrong if report.verdict is Verdict.FAIL else "could not be judged"
    alike = worst_first(leaf for leaf in report.leaves if leaf.verdict is report.verdict)
    if not alike:
        return f"{subject} {state}."
    if (first := alike[0]).cause is Cause.FORWARD_DIFFERS and report.kind != "audit":
        return _headline_of_values(report, first)
    if report.verdict is Verdict.FAIL and first.compared_with not in ("", "autodiff"):
        state = f"does not match the {first.compared_with}"
    affected = _paths(alike)
    tally = f"{len(affected):,} of {leaves}"
    if report.verdict is Verdict.INCONCLUSIVE:
        tally += " undecided"
    else:
        tally += " differs" if len(affected) == 1 else " differ"
        undecided = _paths(x for x in report.leaves if x.verdict is Verdict.INCONCLUSIVE)
        if others := set(undecided) - set(affected):
            tally += f", {len(others):,} undecided"
    return f"{subject} {state} at {entry(first)} ({tally})."


def _subject(report: ReportData) -> str:
    supplied = next((leaf for leaf in report.leaves if leaf.supplied_by), None)
    if supplied is None:
        return f"Gradient of `{report.function}`"
    subject = derivative(supplied).capitalize()
    if supplied.supplied_by == report.function:
        return f"{subject} from `{report.function}`"
    return f"{subject} `{supplied.supplied_by}` of `{report.function}`"


def right_leaves(report: ReportData) -> str:
    """Where a supplied gradient is right, which narrows down the code that made it wrong."""
    troubled = {x.path for x in report.leaves if x.verdict is not Verdict.PASS}
    right = _paths(x for x in report.leaves if x.supplied_by and x.path not in troubled)
    return f"It is right in {_listing(right, _RIGHT_LISTED)}." if right and not report.ok else ""


def _headline_of_values(report: ReportData, leaf: LeafResult) -> str:
    where = f" at {leaf.output}" if leaf.output and leaf.output != "output" else ""
    if leaf.compared_with == "reference":
        return f"Value of `{report.function}` does not match the reference{where}."
    if leaf.supplied_by:
        return f"Value of `{report.function}` does not match that from `{leaf.supplied_by}`{where}."
    return f"Value of `{report.function}` changes{where} when its derivative is taken."


def troubles(report: ReportData) -> list[LeafResult]:
    """The results that did not pass, worst first. A wrong value is listed once for all leaves."""
    found: dict[object, LeafResult] = {}
    for position, leaf in enumerate(worst_first(report.leaves)):
        is_shared = leaf.cause is Cause.FORWARD_DIFFERS and report.kind != "audit"
        if leaf.verdict is not Verdict.PASS:
            found.setdefault(leaf.detail if is_shared else position, leaf)
    return list(found.values())


def title(leaf: LeafResult) -> str:
    """What a result that did not pass is about: an entry of the leaf, or else of an output."""
    return leaf.output if is_reference_value(leaf) and leaf.output else entry(leaf)


def is_reference_value(leaf: LeafResult) -> bool:
    return leaf.cause is Cause.FORWARD_DIFFERS and leaf.compared_with == "reference"


def assurance(report: ReportData) -> list[str]:
    """How small an error a passing check would have caught."""
    if report.verdict is not Verdict.PASS:
        return []
    sentences = []
    finite = [leaf for leaf in report.leaves if math.isfinite(leaf.sensitivity)]
    if finite:
        weakest = max(finite, key=lambda leaf: leaf.sensitivity)
        where = f" (least sensitive: {weakest.path})" if len(_paths(finite)) > 1 else ""
        subject = "At an ordinary point, a" if report.kind == "explore" else "A"
        error = "bias of" if report.averaged_over else "gradient off by"
        sentences.append(
            f"{subject} {error} {bound(weakest.sensitivity)} across a leaf "
            f"would have been caught{where}."
        )
    said: set[str] = set()
    for order in sorted({leaf.order for leaf in report.leaves}):
        zero = _paths(
            leaf
            for leaf in report.leaves
            if leaf.order == order and has_zero_gradient(leaf) and leaf.path not in said
        )
        said.update(zero)
        if zero:
            what = "The gradient" if order == 1 else f"The derivative of order {order}"
            sentences.append(f"{what} is zero for {_listing(zero)}.")
    for reason in dict.fromkeys(leaf.detail for leaf in report.leaves if leaf.detail):
        names = _paths(leaf for leaf in report.leaves if leaf.detail == reason)
        sentences.append(f"{_listing(names)}: {reason}")
    return sentences


def noise(report: ReportData) -> list[tuple[str, ...]]:
    """For an estimator: a heading and a row for each leaf, the noisiest first."""

    def noise_to_mean(estimator: Estimator) -> float:
        return estimator.deviation / estimator.mean if estimator.mean else math.inf

    found = [(leaf.path, leaf.estimator) for leaf in report.leaves if leaf.estimator]
    rows = [
        (path, f"{x.mean:.3g}", f"{x.deviation:.3g}", f"{x.draws:,}")
        for path, x in sorted(found, key=lambda pair: -noise_to_mean(pair[1]))
    ]
    return [("leaf", "norm of the mean", "standard deviation", "draws"), *rows] if rows else []


def findings(report: ReportData) -> list[str]:
    """What matters about a search's witness, and how much it tried."""
    sentences = []
    if witness := report.witness:
        context = f"The fault appears {witness.context}. " if witness.context else ""
        sentences.append(f"Witness: {witness.summary}. {context}".strip())
    if search := report.search:
        tried = count(search.points, "point"), count(search.shapes, "other shape")
        skipped = f"; {search.skipped:,} could not be judged" if search.skipped else ""
        sentences.append(
            f"Tried {', '.join(tried)} and {count(search.contexts, 'context')}{skipped}."
        )
        sentences += searched.limits(search)
    return sentences


def unreached(report: ReportData) -> list[str]:
    """A sentence for each branch that a search never reached."""
    return (
        [f"Never reached: {branch}." for branch in report.search.unreached] if report.search else []
    )


def has_zero_gradient(leaf: LeafResult) -> bool:
    return leaf.verdict is Verdict.PASS and math.isinf(leaf.sensitivity) and not leaf.detail


def entry(leaf: LeafResult) -> str:
    """The leaf's worst entry, as the user would index it."""
    return indexed(leaf.path, leaf.index if leaf.entry_shows_fault else None)


def indexed(path: str, index: Sequence[int] | None) -> str:
    return f"{path}[{', '.join(map(str, index))}]" if index else path


def array_type(leaf: LeafResult) -> str:
    """Such as `float32[4, 8]`."""
    return f"{leaf.dtype}[{', '.join(map(str, leaf.shape))}]" if leaf.dtype else ""


def derivative(leaf: LeafResult) -> str:
    """Such as "reverse mode, order 2"."""
    if leaf.supplied_by:
        return "your gradient" if leaf.mode == "rev" else "your derivative"
    return _mode(leaf.mode) + (f", order {leaf.order}" if leaf.order > 1 else "")


def finding(leaf: LeafResult) -> str:
    """What is the matter with a leaf that did not pass, in a few words."""
    if leaf.verdict is Verdict.INCONCLUSIVE:
        return f"undecided, {leaf.cause}" if leaf.cause else "undecided"
    cause = "value differs" if is_reference_value(leaf) else leaf.cause
    words = ", ".join(filter(None, [cause, _size_of_fault(leaf)])) or "wrong"
    return words + for_cotangent(leaf.cotangent, leaf.mode)


def _size_of_fault(leaf: LeafResult) -> str:
    """The error of the two numbers that are quoted, or of the whole leaf if there are none."""
    claimed, true = leaf.analytic, leaf.numeric
    if claimed is None or true is None or not leaf.entry_shows_fault:
        return off_by(leaf.error) if math.isfinite(leaf.error) else ""
    is_factor = leaf.cause is Cause.CONSTANT_FACTOR
    return error_of(claimed, true, leaf.uncertainty or 0.0, is_factor=is_factor)


def for_cotangent(size: float, mode: str) -> str:
    """A clause for figures that are not for the usual cotangent or tangent of 1."""
    return "" if size == 1 else f" for a {'cotangent' if mode == 'rev' else 'tangent'} of {size:g}"


def evidence(leaf: LeafResult) -> list[tuple[str, str]]:
    """The labelled figures behind a leaf that did not pass."""
    truth = "verified autodiff" if leaf.compared_with == "autodiff" else leaf.compared_with
    labels = [derivative(leaf), truth or "finite differences"]
    if leaf.cause is Cause.FORWARD_DIFFERS:
        labels = ["value", leaf.compared_with or "expected value"]
    if leaf.estimator:
        labels = ["estimator's mean", "true slope"]
    digits = digits_that_differ(leaf.analytic, leaf.numeric)
    rows = []
    if leaf.analytic is not None and leaf.entry_shows_fault:
        error_bar = f" ± {error:.2g}" if (error := leaf.analytic_uncertainty) is not None else ""
        rows.append((labels[0], number(leaf.analytic, digits) + error_bar))
    if leaf.numeric is not None and leaf.entry_shows_fault:
        is_estimate = leaf.uncertainty is not None and leaf.compared_with in ("", "surrogate")
        error_bound = f" ± {leaf.uncertainty:.2g}" if is_estimate else ""
        rows.append((labels[1], number(leaf.numeric, digits) + error_bound))
    if is_reference_value(leaf):  # No leaf and no derivative has a part in that.
        return rows
    has_sides = leaf.verdict is Verdict.INCONCLUSIVE and leaf.compared_with != "reference"
    if leaf.slopes is not None and has_sides:
        digits = digits_that_differ(*leaf.slopes)
        rows.append(("slope from the left", number(leaf.slopes[0], digits)))
        rows.append(("slope from the right", number(leaf.slopes[1], digits)))
    if leaf.output and leaf.output != "output" and leaf.entry_shows_fault:
        rows.append(("measured on", leaf.output))
    if leaf.supplied_by and leaf.jacobian_entry and leaf.entry_shows_fault:
        rows.append(("in the Jacobian", "row {}, column {}".format(*leaf.jacobian_entry)))
    if leaf.estimator and leaf.analytic is not None and leaf.index is None:
        rows.append(("measured along", "a unit direction that moves many entries"))
    if leaf.dtype:
        rows.append(("leaf", array_type(leaf)))
    if leaf.extent:
        rows.append(("extent", leaf.extent))
    return rows


def location(source: Culprit | RuleData) -> str:
    """Where a rule or line is, in the `file:line` form that terminals and editors link."""
    place = f"{source.file}:{source.line}"
    return place if source.call_site in (None, place) else f"{place}, called at {source.call_site}"


def footer(report: ReportData) -> str:
    """How the check was made, and how to make it again."""
    route = f"; differences: {report.route}" if report.route else ""
    author = next((leaf.supplied_by for leaf in report.leaves if leaf.supplied_by), "")
    claim = f"Derivative from `{author}`" if author else "Autodiff"
    # `check_vjp` and `check_jvp` take no seed. They always use the default, which needs no mention.
    replay = "" if author and not report.seed else f" Replay with seed={report.seed}."
    if report.false_alarm_chance is not None:
        return (
            f"{claim} on {report.backend}; {count(report.evaluations, 'draw')}; chance of a false "
            f"failure under {report.false_alarm_chance:g}. Replay with seed={report.seed}."
        )
    return f"{claim} on {report.backend}{route}; {count(report.evaluations, 'evaluation')}.{replay}"


def missing(test: str) -> str:
    return f"The checks of {test} are missing: its worker died."


def _rounding(report: ReportData) -> str:
    """A clause on the largest rounding error, if that is more than the check's sensitivity."""
    rounded = [leaf for leaf in report.leaves if leaf.rounding > leaf.sensitivity]
    if not rounded:
        return ""
    leaf = max(rounded, key=lambda leaf: leaf.rounding)
    where = f" in {leaf.path}" if len(_paths(report.leaves)) > 1 else ""
    return f", but for rounding of {ratio(leaf.rounding)}{where}"


def _empty(report: ReportData) -> str:
    return f"Nothing is wrong in `{report.function}`, but no leaf was checked."


def _mode(mode: str) -> str:
    return _MODES.get(mode, mode)


def _paths(leaves: Iterable[LeafResult]) -> list[str]:
    return list(dict.fromkeys(leaf.path for leaf in leaves))


def _coverage(report: ReportData) -> str:
    if any(leaf.supplied_by for leaf in report.leaves):  # It has no modes and no higher orders.
        return ""
    modes = " and ".join(map(_mode, dict.fromkeys(leaf.mode for leaf in report.leaves)))
    order = max(leaf.order for leaf in report.leaves)
    return f", {modes}" + (f", up to order {order}" if order > 1 else "")


def _listing(names: Sequence[str], most: int = _NAMES_LISTED) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")
