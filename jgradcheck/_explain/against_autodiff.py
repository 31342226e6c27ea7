"""Describe a supplied gradient that differs from autodiff, which has passed.

Both gradients are known in every entry, so this takes no further differences.
"""

from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._explain import extent, patterns
from jgradcheck._explain.entry import as_number
from jgradcheck._explain.fault_search import FaultSearch
from jgradcheck._judge.differences import Location
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._numerics.arrays import only, rms, size_of
from jgradcheck._numerics.bisection import largest_share
from jgradcheck._numerics.comparison import Comparison

_ENTRIES_LISTED = 64  # Enough to fit a pattern, and for a plot to show the shape of the trouble.
# A leaf is wrong as a whole if this share of its nonzero entries is. A few may be right by chance.
_NEARLY_ALL = 0.9


class _AutodiffSearch(FaultSearch):
    """Takes the true slope along each vector from autodiff."""

    def __init__(self, group: Group, at: Location, autodiff: Evaluator) -> None:
        self.group, self.direction, self.weights = group, at.direction, at.weights
        self._autodiff = autodiff
        self.whole = self.compare(at.direction)

    def compare(self, vector: np.ndarray) -> Comparison:
        sides = self.group.evaluator, self._autodiff
        claimed, true = (side.terms(self.group.leaf, vector, self.weights) for side in sides)
        bound = self.group.tolerance.negligible(1) * size_of(true)
        return Comparison(float(claimed.sum()), float(true.sum()), bound, size_of(claimed))


def particulars(judged: Judged, at: Location) -> dict[str, Any]:
    """The fields of the leaf's result."""
    group, subcheck, worst = judged.group, judged.subcheck, at.entry
    assert group and worst is not None and subcheck.autodiff
    autodiff, leaf, width = subcheck.autodiff.evaluators.widened, judged.leaf, group.width
    assert autodiff is not None
    claimed, true = (side.pulled(at.weights).gradient(leaf) for side in (group.evaluator, autodiff))
    bounds = group.tolerance.relative * np.abs(true) + group.tolerance.negligible(1) * rms(true)
    differs = np.abs(claimed - true) > bounds
    differs[worst] = True
    positions = np.flatnonzero(differs)
    listed = sorted({worst, *positions[:: len(positions) // _ENTRIES_LISTED + 1].tolist()})
    noise = group.tolerance.negligible(1)
    wrong = {i: Comparison(claimed[i], true[i], noise * abs(true[i]), abs(true[i])) for i in listed}
    search = _AutodiffSearch(group, at, autodiff)
    cause, detail = patterns.recognise(judged, search, wrong, linear=True)

    entries = np.flatnonzero(differs.reshape(-1, width).any(axis=1))
    nonzero = np.count_nonzero(((claimed != 0) | (true != 0)).reshape(-1, width).any(axis=1))
    is_whole = len(entries) > 1 and len(entries) >= _NEARLY_ALL * nonzero > group.x.size / 2
    row = _worst_row(group, autodiff, at)
    own, exact = (
        _entry(side, leaf, row, worst, width) for side in (subcheck.evaluators.own, autodiff)
    )
    return {
        "cause": cause,
        "detail": detail,
        "extent": "the whole leaf" if is_whole else extent.words(group.x.shape, entries),
        "wrong_entries": tuple({i // width: float(c.error) for i, c in wrong.items()}.items()),
        "index": tuple(map(int, np.unravel_index(worst // width, group.x.shape))),
        "output": autodiff.outputs.name(row),
        "analytic": own,
        "numeric": exact,
        "uncertainty": 0.0,
        "compared_with": "autodiff",
        "jacobian_entry": (row, worst // width) if at.weights.size > 1 else None,
    }


def _worst_row(group: Group, autodiff: Evaluator, at: Location) -> int:
    def gap(rows: range) -> float:
        sides = group.evaluator, autodiff
        claimed, true = (side.pull(only(at.weights, rows)).gradient(group.leaf) for side in sides)
        return float(claimed[at.entry] - true[at.entry])

    return (largest_share(at.weights.size, gap) or 0) if at.weights.size > 1 else 0


def _entry(evaluator: Evaluator, leaf: int, row: int, position: int, width: int) -> float | complex:
    """One entry of the Jacobian. A scalar's gradient is at hand, for the check's own cotangent."""
    weights = evaluator.weights if evaluator.weights.size == 1 else only(evaluator.weights, row)
    start = position - position % width
    return as_number(evaluator.pulled(weights).gradient(leaf)[start : start + width] / weights[row])
