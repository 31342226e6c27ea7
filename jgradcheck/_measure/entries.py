"""Move every entry of a leaf alone, and look closely at those that seem wrong.

One step screens all the entries. Any that it does not clear climbs a whole ladder of its own, and
only that can convict it.
"""

from collections.abc import Iterator

import numpy as np

from jgradcheck._evaluate.sweep import columns, tangents
from jgradcheck._judge.evidence import EntryGap
from jgradcheck._judge.verdict import is_wrong_entry
from jgradcheck._measure.search import entry_alone
from jgradcheck._measure.view import Location, View
from jgradcheck._numerics.comparison import rms
from jgradcheck._numerics.ladder import Slopes, changes

# Suspects climb this many at a time, worst first, so that a wrong leaf is not measured to its end.
_SUSPECTS_AT_ONCE = 256
_COARSE_RUNGS = 4  # The fewest that give an error bar.


def sweep(view: View, weights: np.ndarray) -> tuple[EntryGap, Location] | None:
    """The first entry that is plainly wrong, or else the first that is beyond the tolerance."""
    entries, first = _Entries(view, weights), None
    suspects = entries.suspects()
    for start in range(0, len(suspects), _SUSPECTS_AT_ONCE):
        for found, at in entries.wrong(suspects[start : start + _SUSPECTS_AT_ONCE]):
            if is_wrong_entry(found, view.tolerance):
                return found, at
            first = first or (found, at)
        if first:
            break
    return first


class _Entries:
    """The slope of one weighted sum of the outputs, in each entry of a leaf."""

    def __init__(self, view: View, weights: np.ndarray) -> None:
        self.view, self.weights = view, weights
        self._used = slice(None) if self.weights.all() else self.weights != 0
        self._base = view.evaluator.base[self._used]
        # Steps of many sizes, so that they do not all meet the same rounding.
        self._directions = [view.draw(view.absolute)]
        if (view.relative < view.absolute).any():  # For entries that an absolute step overshoots.
            self._directions.append(view.draw(view.relative))
        self._positions = np.flatnonzero(self._directions[0])
        self._gradient = view.gradient(self.weights) if view.reverse else self._by_tangents()
        # An entry far below the typical one is mostly cancellation, among terms that are each off
        # by a rounding or, where a solver or the user allows it, by the whole tolerance.
        tolerance = view.tolerance
        loose = view.path.solver or tolerance.stated
        self._floor = max(tolerance.constants, tolerance.scatter, loose * tolerance.relative)

    def _by_tangents(self) -> np.ndarray:
        view, at = self.view, self._positions
        sizes, gradient = self._directions[0][at], np.zeros(view.relative.size)
        for rows, slopes in tangents(view.evaluator, view.leaf, at, sizes):
            gradient[at[rows]] = slopes[:, self._used] @ self.weights[self._used] / sizes[rows]
        return gradient

    def typical(self, direction: np.ndarray) -> float:
        """The root mean square of autodiff's terms, over the entries that have an effect."""
        terms = self._gradient[self._positions] * direction[self._positions]
        return rms(terms[np.isfinite(terms) & (terms != 0)])

    def _changes(self, at: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Two rows: how the sum changes when each position moves up, and when it moves down."""
        found = np.empty((2, len(at)))
        for rows, *sides in columns(self.view.evaluator, self.view.leaf, at, steps):
            for row, side in zip(found, sides, strict=True):
                row[rows] = changes(side[:, self._used], self._base) @ self.weights[self._used]
        return found

    def suspects(self) -> np.ndarray:
        """The positions that one central difference does not clear, worst first."""
        view, direction, at = self.view, self._directions[0], self._positions
        # Of the three rungs that suit the whole direction, a fine one: nothing is extrapolated.
        rung = int(view.weighted_slope(direction, self.weights, view.short).rung[0])
        step = view.short[rung + 1 + view.exact]
        up, down = self._changes(at, step * direction[at].astype(np.float64))
        analytic = self._gradient[at] * direction[at]
        allowed = view.tolerance.relative * np.abs(analytic) + self._floor * self.typical(direction)
        allowed += 2 * view.noise * view.weighted_size(self.weights) / step
        gaps = np.abs(analytic - (up - down) / (2 * step))
        doubtful = ~(gaps <= allowed)  # With the NaNs of steps that left the domain, sorted last.
        return at[doubtful][np.argsort(-(gaps / allowed)[doubtful], kind="stable")]

    def _climb(self, at: np.ndarray, direction: np.ndarray) -> Slopes:
        steps = self.view.full
        moved = self._changes(np.tile(at, len(steps)), np.outer(steps, direction[at]).reshape(-1))
        return self.view.climb_sums(steps, moved.reshape(-1, len(at)), self.weights)

    def wrong(self, at: np.ndarray) -> Iterator[tuple[EntryGap, Location]]:
        """Those of `at` that are smooth and beyond the tolerance."""
        view, tolerance = self.view, self.view.tolerance
        for direction in self._directions:
            slopes, analytic = self._climb(at, direction), self._gradient[at] * direction[at]
            typical = self.typical(direction)
            allowed = np.maximum(tolerance.relative * np.abs(analytic), self._floor * typical)
            apart = ~slopes.rough & (np.abs(analytic - slopes.slope) > allowed + slopes.bar)
            for entry in at[apart]:
                location = Location(direction, self.weights, int(entry))
                if found := self._confirmed(location, typical):
                    yield found, location
            at = at[slopes.rough | (slopes.bar > allowed)]
            at = at[view.relative[at] < view.absolute[at]]
            if not at.size:
                return

    def _confirmed(self, at: Location, typical: float) -> EntryGap | None:
        """The gap as the ordinary kernel measures it, if noise cannot explain it."""
        view, tolerance = self.view, self.view.tolerance
        entry = entry_alone(view, at, typical)
        if entry is None or not entry.comparison.exceeds(tolerance.relative, tolerance):
            return None
        if entry.comparison.gap <= entry.comparison.bar + self._floor * typical:
            return None
        if view.path.foreign:  # A cast that we cannot see may have absorbed the fine steps.
            coarse = view.compare(at.entry_direction(), self.weights, view.full[:_COARSE_RUNGS])
            return entry if coarse.strays(tolerance.relative) else None
        return entry
