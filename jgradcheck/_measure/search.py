"""Narrow a direction down to one entry, in a number of evaluations logarithmic in its size."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jgradcheck._judge.evidence import EntryGap
from jgradcheck._judge.thresholds import (
    MAX_FAULT_DILUTION,
    MAX_NEGLIGIBLE_GAP,
    NOISE_SAFETY_FACTOR,
    SMALL_GAP_FACTOR,
)
from jgradcheck._measure.probes import Probes
from jgradcheck._measure.view import Location, View
from jgradcheck._numerics.comparison import Comparison, norm, size_of
from jgradcheck._numerics.directions import part
from jgradcheck._numerics.ladder import one_difference, richardson

_SHARE = 16  # A wrong part's error is under 1/16 of the whole's only by an unlikely cancellation.


def bisect(size: int, gap: Callable[[int, int], float], least: float = 0.0) -> int | None:
    """The position that holds most of an additive, signed `gap`; None once that is below `least`.

    A defect keeps its gap as the range shrinks, while diffuse rounding fades away.
    """
    start, stop, total = 0, size, gap(0, size)
    while stop - start > 1:
        middle = (start + stop) // 2
        left = gap(start, middle)
        if abs(left) >= abs(total - left):
            stop, total = middle, left
        else:
            start, total = middle, total - left
        if abs(total) < least:
            return None
    return start


class Search:
    """Parts of one direction, measured on the three rungs that suited the whole of it.

    Where the gap is far above the error of the finest of them, one difference is enough.
    """

    def __init__(self, view: View, direction: np.ndarray, weights: np.ndarray) -> None:
        self.view, self.direction, self.weights = view, direction, weights
        for steps in (view.short, view.full)[not view.exact :]:
            changes = view.weighted_changes(view.values(direction, steps), weights)
            slopes = view.climb_sums(steps, changes[:, None], weights)
            rung = int(slopes.rung[0])
            self.steps = steps[rung:][:3]
            self.whole = view.comparison(direction, weights, slopes)
            if self.whole.bar < MAX_NEGLIGIBLE_GAP * self.whole.gap and slopes.converged[0]:
                break
        # A typical entry's share of the slope. An entry far below it is mostly cancellation.
        terms = view.terms(direction, weights)
        self.typical = float(np.sqrt(np.sum(terms**2) / max(np.count_nonzero(direction), 1)))

        central, bend = one_difference(self.steps[2], *changes.reshape(2, -1)[:, rung + 2])
        self._one_step_bar = self.whole.bar + NOISE_SAFETY_FACTOR * abs(
            central - self.whole.numeric
        )
        entry_gap = self.whole.gap / max(int(np.count_nonzero(direction)), 1)
        sharp = (
            MAX_FAULT_DILUTION * self._one_step_bar < entry_gap
            and MAX_FAULT_DILUTION * bend < self.whole.gap
        )
        self._one_step = view.exact and sharp

    def compare(self, direction: np.ndarray) -> Comparison:
        view, weights, step = self.view, self.weights, self.steps[2:]
        if not self._one_step:
            return view.compare(direction, weights, self.steps)
        changes = view.weighted_changes(view.values(direction, step), weights)
        (central, bend), terms = one_difference(step[0], *changes), view.terms(direction, weights)
        return Comparison(float(terms.sum()), central, self._one_step_bar + bend, size_of(terms))

    def entry(self, position: int) -> Comparison:
        return self.compare(part(self.direction, position, position + 1))

    def is_wrong(self, comparison: Comparison) -> bool:
        """Whether a part shares in the gap of a leaf that is known to be wrong."""
        # An error near the tolerance is below it in many entries, which are no less wrong.
        return comparison.strays(min(self.whole.error / _SHARE, self.view.tolerance.relative))

    def widest_gap(self, least: float = 0.0) -> int | None:
        def gap(start: int, stop: int) -> float:
            if stop - start == self.direction.size:
                return self.whole.analytic - self.whole.numeric
            if self._one_step:
                found = self.compare(part(self.direction, start, stop))
                return found.analytic - found.numeric
            # Choosing a half needs no error bar, so two rungs will do.
            view, steps, direction = self.view, self.steps[:2], part(self.direction, start, stop)
            up, down = np.split(
                view.weighted_changes(view.values(direction, steps), self.weights), 2
            )
            (numeric,) = richardson((up - down) / (2 * steps), steps)
            return float(view.terms(direction, self.weights).sum() - numeric)

        return bisect(self.direction.size, gap, least)


def entry_alone(view: View, at: Location, typical: float) -> EntryGap | None:
    """One entry on the full ladder, with all known noise in its bar. None if it is not smooth."""
    view, direction = view.careful(), at.entry_direction()
    slopes = view.weighted_slope(direction, at.weights, view.full)
    if slopes.rough[0]:
        return None
    found = view.comparison(direction, at.weights, slopes)
    # At a tie, autodiff has no one answer, and the neighbours show the range of those it has.
    jitter = max(norm(view.jitter(direction, at.weights)), view.island_noise(direction, at.weights))
    return EntryGap(replace(found, bar=found.bar + 2 * jitter), typical)


def widest_entry(view: View, at: Location, least: float = 0.0) -> tuple[EntryGap, Location] | None:
    """The entry that holds most of the gap along a direction, if that is more than `least`."""
    search = Search(view, at.direction, at.weights)
    if (entry := search.widest_gap(least)) is None:
        return None
    at = replace(at, entry=entry)
    found = entry_alone(view, at, search.typical)
    return (found, at) if found else None


def lone_defect(probes: Probes) -> tuple[EntryGap, Location] | None:
    """The same for the widest probe, unless its gap is too small to come from a wrong entry."""
    tolerance = probes.view.tolerance
    random = [probe for probe in probes.made if not probe.kind.startswith("aligned")]
    probe, found = probes.widest(random)
    least = SMALL_GAP_FACTOR * tolerance.relative * found.size / np.sqrt(probe.direction.size)
    if found.gap <= found.bar + max(least, tolerance.constants * found.curvature):
        return None
    return widest_entry(probes.view, Location(probe.direction, probe.weights), least)


def rough_entry(view: View, direction: np.ndarray, output: int) -> int:
    """An entry that takes away an output's derivative, alone or with its neighbours."""

    def is_rough(start: int, stop: int) -> bool:
        values = view.values(part(direction, start, stop), view.short)
        return bool(view.climb_output(view.short, values, output).rough[0])

    start, stop = 0, direction.size
    if np.isnan(view.evaluator.base[output]):  # Undefined wherever any entry goes.
        same_shape = view.outputs.size == direction.size
        return output if same_shape else int(np.argmax(np.isnan(direction)))
    while stop - start > 1:
        middle = (start + stop) // 2
        if is_rough(start, middle):
            stop = middle
        elif is_rough(middle, stop):
            start = middle
        else:
            break
    return start + int(np.argmax(direction[start:stop] != 0))
