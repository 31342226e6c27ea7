"""Narrow trouble down to a leaf or an entry, in a logarithmic number of evaluations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jgradcheck._judge.differences import EntryGap, Location
from jgradcheck._measure.group import Group
from jgradcheck._measure.probe import Probe
from jgradcheck._numerics.arrays import only
from jgradcheck._numerics.bisection import bisect, largest_share
from jgradcheck._numerics.slopes import richardson

# A group is split into this many parts. Where all leaves differ, that takes a seventh more
# differences than there are leaves. Where one does among 512, it takes 25.
WAYS_TO_SPLIT = 8
# To tell the parts of a direction apart, an error must be this far below the gap that they share.
_MIN_GAP_OVER_ERROR = 64


def suspect_leaves(leaves: Sequence[int], score: Callable[[Sequence[int]], float]) -> set[int]:
    """The leaves that show trouble alone. A negative score clears a part of them."""
    if score(leaves) < 0:
        return set()
    parts = bisect(range(len(leaves)), lambda part: score([leaves[i] for i in part]), WAYS_TO_SPLIT)
    return {leaves[part.start] for part in parts if len(part) == 1}


class EntrySearch:
    """Measures parts of one direction through a leaf, at the steps that suited the whole of it.

    Attributes:
        whole: The comparison along the whole direction.
        typical: A typical entry's share of the slope. An entry far below it is mostly cancellation.
    """

    def __init__(self, group: Group, at: Location) -> None:
        self.group, self.direction, self.weights = group, at.direction, at.weights
        probe = Probe.along(group, at.direction, at.weights)
        self._reading = probe.measure(group.quick_steps)
        sharp = self._reading.comparison.gap / _MIN_GAP_OVER_ERROR
        if not (self._reading.comparison.bound < sharp and self._reading.slopes.converged[0]):
            self._reading = probe.measure(group.all_steps)
        self.whole, entries = self._reading.comparison, probe.direction.entries
        self.typical = probe.total.norm / entries**0.5
        # One difference is enough for a part if its error is far below an average entry's gap.
        error = max(entries * self._reading.one_step_bound, probe.central(self._reading.step)[1])
        self._one_step = group.in_float64 and _MIN_GAP_OVER_ERROR * error < self.whole.gap

    def widest_gap(self, least: float = 0.0) -> int | None:
        """The position that holds most of the gap, if that is more than `least`."""

        def gap(positions: range) -> float:
            if len(positions) == self.direction.size:
                return self.whole.analytic - self.whole.numeric
            probe = Probe.along(self.group, only(self.direction, positions), self.weights)
            if self._one_step:
                return probe.total.slope - probe.central(self._reading.step)[0]
            steps = self._reading.best_steps[:2]  # Choosing a half needs no error bound.
            up, down = np.split(probe.changes(steps), 2)
            return probe.total.slope - richardson((up - down) / (2 * steps), steps).item()

        return largest_share(self.direction.size, gap, least)


def entry_alone(group: Group, at: Location, typical: float) -> EntryGap | None:
    """One entry at all steps, with all known noise in its bound. None if it has no derivative."""
    assert at.entry is not None
    group, vector = group.with_noise(), only(at.direction, at.entry)
    reading = Probe.along(group, vector, at.weights).measure(group.all_steps)
    if reading.slopes.nondifferentiable[0]:
        return None
    # At a tie, autodiff has no one answer, and the neighbours show the range of those it has.
    bound = reading.comparison.bound + 2 * group.derivative_noise.of_slope(vector, at.weights)
    return EntryGap(replace(reading.comparison, bound=bound), typical, at)


def widest_entry(group: Group, at: Location, least: float = 0.0) -> EntryGap | None:
    """The entry that holds most of the gap along a direction, if that is more than `least`."""
    search = EntrySearch(group, at)
    entry = search.widest_gap(least)
    return None if entry is None else entry_alone(group, replace(at, entry=entry), search.typical)
