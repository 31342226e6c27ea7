"""The sweep of `exhaustive=True`: move every entry of a leaf alone.

One central difference screens all the entries. Any entry that it does not clear is measured at all
steps, and only that measurement can show it to be wrong.
"""

from collections.abc import Iterator

import numpy as np

from jgradcheck._evaluate.sweep import columns, tangents
from jgradcheck._judge.differences import EntryGap, Kind, Location
from jgradcheck._measure.group import Group
from jgradcheck._measure.probe import Probe
from jgradcheck._measure.search import entry_alone
from jgradcheck._numerics.arrays import changes, only, rms
from jgradcheck._numerics.steps import MIN_STEPS

# We measure this many suspects at a time, worst first, so that a wrong leaf is not measured whole.
_SUSPECTS_AT_ONCE = 256


def sweep(group: Group, weights: np.ndarray) -> EntryGap | None:
    """The first entry that is plainly wrong, or else the first that is beyond the tolerance."""
    entries, first = _EntrySlopes(group, weights), None
    suspects = entries.suspects()
    for start in range(0, len(suspects), _SUSPECTS_AT_ONCE):
        for found in entries.beyond_tolerance(suspects[start : start + _SUSPECTS_AT_ONCE]):
            if found.is_wrong(group.tolerance):
                return found
            first = first or found
        if first:
            break
    return first


class _EntrySlopes:
    """The slope of one weighted sum of the outputs, in each entry of a leaf."""

    def __init__(self, group: Group, weights: np.ndarray) -> None:
        self._group, self._evaluator, self._weights = group, group.evaluator, weights
        self._used = slice(None) if weights.all() else weights != 0
        # An absolute step may overshoot a tiny entry, which then gets a relative one.
        self._tiny = group.scale(Kind.RELATIVE) < group.scale(Kind.ABSOLUTE)
        kinds = [Kind.ABSOLUTE, Kind.RELATIVE] if self._tiny.any() else [Kind.ABSOLUTE]
        # Random directions give the entries steps of many sizes, which do not all round alike.
        self._vectors = [group.draw(kind, 0, weights).vector(group.leaf) for kind in kinds]
        self._positions = np.flatnonzero(self._vectors[0])
        self._gradient = self._claimed_gradient()
        # An entry far below the typical one is mostly cancellation, among terms that are each off
        # by a rounding or, where a solver or the user allows it, by the whole tolerance.
        tolerance = group.tolerance
        loose = tolerance.relative * (group.flow.solver or tolerance.is_rtol)
        self._floor = max(tolerance.of_curvature, tolerance.derivative_rounding, loose)

    def _claimed_gradient(self) -> np.ndarray:
        if self._evaluator.reverse:
            return self._evaluator.pulled(self._weights).gradient(self._group.leaf)
        at, weights = self._positions, self._weights[self._used]
        sizes, gradient = self._vectors[0][at], np.zeros(self._tiny.size)
        for rows, slopes in tangents(self._evaluator, self._group.leaf, at, sizes):
            gradient[at[rows]] = slopes[:, self._used] @ weights / sizes[rows]
        return gradient

    def _typical(self, vector: np.ndarray) -> float:
        """The root mean square of the claimed terms, over the entries that have an effect."""
        terms = self._gradient[self._positions] * vector[self._positions]
        return rms(terms[np.isfinite(terms) & (terms != 0)])

    def _changes(self, at: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Two rows: how the sum changes when each position moves up, and when it moves down."""
        found, base = np.empty((2, len(at))), self._evaluator.base[self._used]
        for rows, *sides in columns(self._evaluator, self._group.leaf, at, steps):
            for row, side in zip(found, sides, strict=True):
                row[rows] = changes(side[:, self._used], base) @ self._weights[self._used]
        return found

    def suspects(self) -> np.ndarray:
        """The positions that one central difference does not clear, worst first."""
        group, vector, at = self._group, self._vectors[0], self._positions
        # Nothing is extrapolated here, so we take a fine one of the steps that suit the whole leaf.
        whole = Probe.along(group, vector, self._weights).measure(group.quick_steps)
        step = whole.best_steps[2 if group.in_float64 else 1]
        up, down = self._changes(at, step * vector[at].astype(np.float64))
        claimed = self._gradient[at] * vector[at]
        allowed = group.tolerance.relative * np.abs(claimed) + self._floor * self._typical(vector)
        allowed += 2 * group.roundoff * group.size_of_sum(self._weights) / step
        gaps = np.abs(claimed - (up - down) / (2 * step))
        uncleared = ~(gaps <= allowed)  # With the NaNs of steps that left the domain, sorted last.
        return at[uncleared][np.argsort(-(gaps / allowed)[uncleared], kind="stable")]

    def beyond_tolerance(self, at: np.ndarray) -> Iterator[EntryGap]:
        """Those of `at` that have a derivative, and whose claimed slope is too far from it."""
        group, steps = self._group, self._group.all_steps
        for vector in self._vectors:
            moved = self._changes(np.tile(at, len(steps)), np.outer(steps, vector[at]).reshape(-1))
            slopes = group.slopes_of_sum(steps, moved.reshape(-1, len(at)), self._weights)
            claimed, typical = self._gradient[at] * vector[at], self._typical(vector)
            allowed = np.maximum(group.tolerance.relative * np.abs(claimed), self._floor * typical)
            apart = np.abs(claimed - slopes.slope) > allowed + slopes.bound
            for entry in at[apart & ~slopes.nondifferentiable].tolist():
                found = entry_alone(group, Location(vector, self._weights, entry), typical)
                if found and self._is_confirmed(found, only(vector, entry)):
                    yield found
            at = at[self._tiny[at] & (slopes.nondifferentiable | (slopes.bound > allowed))]
            if not at.size:
                return

    def _is_confirmed(self, entry: EntryGap, vector: np.ndarray) -> bool:
        """Whether the gap is still there with all noise measured."""
        group, tolerance, found = self._group, self._group.tolerance, entry.comparison
        above_floor = found.gap > found.bound + self._floor * entry.typical
        if not (above_floor and found.exceeds(tolerance.relative, tolerance.of_curvature)):
            return False
        if not group.flow.foreign:
            return True
        # A cast that we cannot see may have rounded the fine steps away.
        coarse = Probe.along(group, vector, self._weights).measure(group.all_steps[:MIN_STEPS])
        return coarse.comparison.exceeds(tolerance.relative)
