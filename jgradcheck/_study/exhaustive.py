"""Move every entry of a leaf alone, and look closely at those that seem wrong.

One step screens all the entries. Any that it does not clear climbs a whole ladder of its own, and
only that can convict it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from jgradcheck._differences.ladder import Slopes, changes
from jgradcheck._differences.sweep import columns, tangents
from jgradcheck._study.finding import Evidence, Finding, Outcome
from jgradcheck._study.search import part
from jgradcheck._study.trial import Trial
from jgradcheck._study.view import View
from jgradcheck._verdict.comparison import Comparison, norm

# Suspects climb this many at a time, worst first, so that a wrong leaf is not measured to its end.
_SUSPECTS_AT_ONCE = 256
_COARSE_RUNGS = 4  # The fewest that give an error bar.


def sweep(view: View, finding: Finding, advance: Callable[[float], None]) -> Finding:
    """`finding`, unless one of the leaf's entries is wrong."""
    entries = _Entries(view, advance)
    suspects = entries.suspects()
    for start in range(0, len(suspects), _SUSPECTS_AT_ONCE):
        for entry, direction, found in entries.wrong(suspects[start : start + _SUSPECTS_AT_ONCE]):
            excused = entries.may_be_a_staircase(entry, direction)
            plain = not excused and found.exceeds(view.tolerance.grey, view.tolerance)
            plain = plain and found.gap > view.tolerance.grey * entries.typical(direction)
            if plain or not finding.mismatch:
                finding = replace(
                    finding,
                    outcome=Outcome.DISAGREES if plain else Outcome.GREY,
                    error=found.error,
                    excused=excused,
                    evidence=Evidence(direction, entries.weights, entry),
                )
            if plain:
                return finding
        if finding.mismatch:
            break
    return finding


class _Entries:
    """The slope of one weighted sum of the outputs, in each entry of a leaf."""

    def __init__(self, view: View, advance: Callable[[float], None]) -> None:
        self.view, self.weights = view, Trial(view, view.short).weights
        self._used = slice(None) if self.weights.all() else self.weights != 0
        self._base = view.evaluator.base[self._used]
        self._size = norm(self.weights[self._used] * self._base)
        # Steps of many sizes, so that they do not all meet the same rounding.
        self._directions = [view.draw(view.absolute)]
        if (view.relative < view.absolute).any():  # For entries that an absolute step overshoots.
            self._directions.append(view.draw(view.relative))
        self._positions = np.flatnonzero(self._directions[0])
        share = 1 / max(len(self._positions), 1) / (1 if view.bench.reverse else 2)
        self._advance = lambda count: advance(count * share)
        self._gradient = view.gradient(self.weights) if view.bench.reverse else self._by_tangents()
        # An entry far below the typical one is mostly cancellation, among terms that are each off
        # by a rounding or, where a solver or the user allows it, by the whole tolerance.
        tolerance = view.tolerance
        loose = view.path.solver or tolerance.relative == tolerance.grey
        self._floor = max(tolerance.constants, tolerance.scatter, loose * tolerance.relative)

    def _by_tangents(self) -> np.ndarray:
        view, at = self.view, self._positions
        sizes, gradient = self._directions[0][at], np.zeros(view.relative.size)
        for rows, slopes in tangents(view.evaluator, view.leaf, at, sizes):
            gradient[at[rows]] = slopes[:, self._used] @ self.weights[self._used] / sizes[rows]
            self._advance(len(slopes))
        return gradient

    def typical(self, direction: np.ndarray) -> float:
        """The root mean square of autodiff's terms, over the entries that have an effect."""
        terms = self._gradient[self._positions] * direction[self._positions]
        terms = terms[np.isfinite(terms) & (terms != 0)]
        return norm(terms) / np.sqrt(max(terms.size, 1))

    def _changes(
        self, at: np.ndarray, steps: np.ndarray, advance: Callable[[int], None] = lambda count: None
    ) -> np.ndarray:
        """Two rows: how the sum changes when each position moves up, and when it moves down."""
        found = np.empty((2, len(at)))
        for rows, *sides in columns(self.view.evaluator, self.view.leaf, at, steps):
            for row, side in zip(found, sides, strict=True):
                row[rows] = changes(side[:, self._used], self._base) @ self.weights[self._used]
            advance(rows.stop - rows.start)
        return found

    def suspects(self) -> np.ndarray:
        """The positions that one central difference does not clear, worst first."""
        view, direction, at = self.view, self._directions[0], self._positions
        # Of the three rungs that suit the whole direction, a fine one: nothing is extrapolated.
        rung = int(view.weighted_slope(direction, self.weights, view.short).rung[0])
        step = view.short[rung + 1 + view.exact]
        up, down = self._changes(at, step * direction[at].astype(np.float64), self._advance)
        analytic = self._gradient[at] * direction[at]
        allowed = view.tolerance.relative * np.abs(analytic) + self._floor * self.typical(direction)
        allowed += 2 * view.noise * self._size / step
        gaps = np.abs(analytic - (up - down) / (2 * step))
        doubtful = ~(gaps <= allowed)  # With the NaNs of steps that left the domain, sorted last.
        return at[doubtful][np.argsort(-(gaps / allowed)[doubtful], kind="stable")]

    def _climb(self, at: np.ndarray, direction: np.ndarray) -> Slopes:
        steps = self.view.full
        moved = self._changes(np.tile(at, len(steps)), np.outer(steps, direction[at]).reshape(-1))
        base = np.full(len(at), self._size)
        return self.view.climb(steps, base + moved.reshape(-1, len(at)), base)

    def wrong(self, at: np.ndarray) -> Iterator[tuple[int, np.ndarray, Comparison]]:
        """Those of `at` that are smooth and wrong, each with the direction that shows it."""
        view, tolerance = self.view, self.view.tolerance
        for direction in self._directions:
            slopes, analytic = self._climb(at, direction), self._gradient[at] * direction[at]
            floor = self._floor * self.typical(direction)
            allowed = np.maximum(tolerance.relative * np.abs(analytic), floor)
            apart = ~slopes.rough & (np.abs(analytic - slopes.slope) > allowed + slopes.bar)
            for entry in at[apart]:
                alone = part(direction, entry, entry + 1)
                if (found := self._confirmed(alone)) is not None and found.gap > found.bar + floor:
                    yield int(entry), direction, found
            at = at[slopes.rough | (slopes.bar > allowed)]
            at = at[view.relative[at] < view.absolute[at]]
            if not at.size:
                return

    def _confirmed(self, alone: np.ndarray) -> Comparison | None:
        """The gap as the ordinary kernel measures it, if autodiff's own noise cannot explain it."""
        view, tolerance = self.view, self.view.tolerance
        slopes = view.weighted_slope(alone, self.weights, view.full)
        found = view.comparison(alone, self.weights, slopes)
        if slopes.rough[0] or not found.exceeds(tolerance.relative, tolerance):
            return None
        found = replace(found, bar=found.bar + norm(view.jitter(alone, self.weights, view.nudge)))
        return found if found.exceeds(tolerance.relative, tolerance) else None

    def may_be_a_staircase(self, entry: int, direction: np.ndarray) -> bool:
        """Whether the gap shows only at fine steps, which a cast in foreign code may absorb."""
        view, alone = self.view, part(direction, entry, entry + 1)
        if not view.path.foreign:
            return False
        coarse = view.compare(alone, self.weights, view.full[:_COARSE_RUNGS])
        return not coarse.strays(view.tolerance.relative)
