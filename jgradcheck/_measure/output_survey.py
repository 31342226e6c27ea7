"""Measure a leaf alone, with each output at the steps that suit it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jgradcheck._evaluate.leaves import Direction
from jgradcheck._judge.differences import Differences, Kind, Location
from jgradcheck._measure.group import Group
from jgradcheck._measure.probe import Probe, Reading
from jgradcheck._measure.survey import Survey
from jgradcheck._numerics.arrays import norm
from jgradcheck._numerics.slopes import Slopes, one_step_estimates
from jgradcheck._numerics.weights import equalising

_MAX_DIRECTIONS = 72  # Up to 64 are aligned, which cuts narrow arithmetic's noise to an eighth.
_MAX_NOISE_TO_AVERAGE = 4  # As a multiple of the slope. So many directions cannot resolve more.
# Narrow arithmetic has a narrow range too. This is the square root of float16's largest number.
_MAX_NARROW_WEIGHT = 2.0**8


class OutputSurvey(Survey):
    """For a group of one. With a `mask`, only some of its entries move."""

    repeated_kinds = (Kind.RELATIVE, Kind.ABSOLUTE)

    def __init__(self, group: Group, mask: np.ndarray | None = None) -> None:
        self.evaluator, self._mask = group.evaluator, mask
        self.weights = self.evaluator.weights
        # The relative direction sets the weights. For a scalar's gradient the aligned one will do.
        is_gradient = self.evaluator.reverse and self.weights.size == 1
        super().__init__(group, [Kind.ABSOLUTE] if is_gradient else self.repeated_kinds)

    def _overshoots(self, kind: Kind) -> bool:
        """Whether the steps are absolute, and an entry is so tiny that half of them are longer."""
        return kind is Kind.ABSOLUTE and self._has_tiny_entry

    @cached_property
    def _has_tiny_entry(self) -> bool:
        group, steps = self.group, self.group.all_steps
        scale, middle = group.scale(Kind.RELATIVE), steps[-len(steps) // 2]
        tiny = scale < middle * group.least_scale(group.leaf, Kind.ABSOLUTE)
        return bool((tiny & (scale > 0)).any())

    def _start(self) -> None:
        """The first directions give the weights, and the weights give the aligned direction."""
        directions = {kind: self._draw(kind, 0) for kind in self.kinds}
        pilots = {kind: self._slopes(kind, directions[kind])[0] for kind in self.kinds}
        self.weights = self._equalised(list(pilots.values()))
        self.readings += [self._summed(k, directions[k], self.weights, pilots[k]) for k in pilots]
        self.readings.append(self._read(Kind.ALIGNED, 0))

    def _add_directions(self) -> None:
        super()._add_directions()
        has_rtol = self.group.tolerance.is_rtol
        if has_rtol and self.evaluator.reverse and not self.differences().is_resolved:
            # The outputs' gradients cancelled by chance. With aligned weights they cannot.
            self.readings.append(self._read(Kind.ALIGNED_OUTPUTS, len(self.readings)))
        while not self.group.in_float64 and self._averaging_may_resolve():
            self.readings.append(self._read(Kind.ALIGNED, len(self.readings)))

    def _averaging_may_resolve(self) -> bool:
        found = self.differences()
        aligned = found.comparisons[Kind.ALIGNED]
        within_reach = 0 < aligned.noise < _MAX_NOISE_TO_AVERAGE * abs(aligned.analytic)
        return within_reach and not found.is_resolved and len(self.readings) < _MAX_DIRECTIONS

    def _draw(self, kind: Kind, index: int) -> Direction:
        direction, leaf = self.group.draw(kind, index, self.weights), self.group.leaf
        if self._mask is None:
            return direction
        return Direction.of(leaf, direction.vector(leaf) * self._mask)

    def _slopes(self, kind: Kind, direction: Direction) -> tuple[Slopes, np.ndarray]:
        """The slope of each output, and the values that gave it."""
        steps = self._steps(self.group.quick_steps)
        values = self.group.values(direction, steps)
        found = self.group.slopes(steps, values)
        if self._overshoots(kind):
            # Such steps say nothing about whether there is a kink. The function only varies on a
            # scale below them, which `differences` reports as an incomplete measurement.
            ignored = ~found.converged
            slope, bound = (np.where(ignored, 0.0, x) for x in (found.slope, found.bound))
            found = replace(found, slope=slope, bound=bound, too_fast=ignored)
            found = replace(found, coarse_slope=slope, coarse_bound=bound)
        return found, values

    def _equalised(self, pilots: list[Slopes]) -> np.ndarray:
        evaluator, group = self.evaluator, self.group
        weights, unusable = evaluator.weights, ~np.isfinite(evaluator.base)
        if weights.size > 1:
            sizes = equalising(pilots, evaluator.outputs.spans, group.tolerance.relative)
            weights = weights * (sizes if group.in_float64 else sizes.clip(0, _MAX_NARROW_WEIGHT))
            unusable |= pilots[0].nondifferentiable
        return np.where(unusable, 0.0, weights) if unusable.any() else weights

    def weights_at(self, step: float, direction: Direction) -> np.ndarray:
        """Weights for one long step. An output that is noisy at fine steps may be clear there."""
        if self.weights.size == 1:
            return self.weights
        values, base = self.group.values(direction, np.array([step])), self.evaluator.base
        pilot = one_step_estimates(step, values, base, self.group.roundoff)
        return np.where(self.weights != 0, self._equalised([pilot]), 0.0)

    def _read(self, kind: Kind, index: int) -> Reading:
        direction, weights, leaf = self._draw(kind, index), self.weights, self.group.leaf
        slopes, values = self._slopes(kind, direction)
        if kind is Kind.ALIGNED_OUTPUTS:
            weights = np.copysign(weights, slopes.slope)
        elif kind is Kind.ALIGNED and not self.evaluator.reverse:
            # Forward mode has no gradient to align the entries with, so we align the outputs.
            tangent = self.evaluator.terms(leaf, direction.array(leaf), np.abs(weights))
            weights = np.copysign(weights, tangent)
        reading = self._summed(kind, direction, weights, slopes)
        changes = self.evaluator.weighted_changes(values, reading.probe.weights)
        return replace(reading, changes=changes)

    def _summed(
        self, kind: Kind, direction: Direction, weights: np.ndarray, slopes: Slopes
    ) -> Reading:
        """Compare the weighted sum of the slopes, leaving out the outputs that have none."""
        group, noise = self.group, self.group.derivative_noise
        if weights[slopes.nondifferentiable].any():
            weights = np.where(slopes.nondifferentiable, 0.0, weights)
        probe = Probe(group, direction, weights, kind)
        # The outputs' gradients can cancel under one cotangent while their errors do not. Default
        # tolerances have room for that. An `rtol` has none, so it applies to the uncancelled size.
        least_size = norm(weights * slopes.slope) if group.tolerance.is_rtol else 0.0
        found = probe.compare(slopes, weights, least_size)
        if noise.is_narrow or (group.careful and not self.evaluator.linear):
            extra = noise.of_slope(probe.vector, weights, aligned=probe.is_aligned)
            found = replace(found, bound=found.bound + extra)
        return Reading(probe, self._steps(group.quick_steps), np.empty(0), slopes, found)

    def differences(self) -> Differences:
        found = super().differences()
        comparisons = dict(found.comparisons)
        if not self.evaluator.reverse:  # Only the outputs are aligned, so entries can still cancel.
            size = max(comparisons[Kind.ALIGNED].size, comparisons[Kind.RELATIVE].size)
            comparisons[Kind.ALIGNED] = replace(comparisons[Kind.ALIGNED], size=size)
        ignored = any(reading.slopes.too_fast.any() for reading in self.readings)
        return replace(found, comparisons=comparisons, incomplete=ignored and self._has_tiny_entry)

    @property
    def aligned(self) -> Reading:
        return self._of_kind(Kind.ALIGNED)[0]

    def nondifferentiable_reading(self) -> Reading | None:
        """One along which some output has no derivative."""
        found = (reading for reading in self.readings if reading.slopes.nondifferentiable.any())
        return next((each for each in found if not self._overshoots(each.probe.kind)), None)

    def location(self) -> Location:
        """The direction with the widest gap, or else a term that is not finite."""
        broken = [r.probe for r in self.readings if not np.isfinite(r.comparison.analytic)]
        if not broken:
            reading, found = self.widest(self.readings)
            return Location(reading.probe.vector, reading.probe.weights, size=found.size)
        vector, weights = broken[0].vector, broken[0].weights
        finite = np.isfinite(self.evaluator.terms(self.group.leaf, vector, weights))
        first = int(np.argmin(finite))
        if not self.evaluator.reverse:
            return Location(vector, weights, output=first)
        return Location(vector, weights, entry=first, errors=np.where(finite, 0, np.inf))
