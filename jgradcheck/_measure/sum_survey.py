"""Measure many leaves at once, by one weighted sum of the outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np

from jgradcheck._judge.differences import Differences, Effort, Kind
from jgradcheck._measure.forward import ForwardProbe, can_share_pushes
from jgradcheck._measure.group import Group
from jgradcheck._measure.probe import Probe, Reading
from jgradcheck._measure.survey import Survey
from jgradcheck._numerics.arrays import finite_sizes, norm
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.slopes import Slopes, one_step_estimates
from jgradcheck._numerics.steps import MIN_STEPS, between_kinks
from jgradcheck._numerics.weights import equalising

# The weakest leaf's allowed gap, over what one rounding of the sum does to a slope. A long sum has
# tens of roundings, so we aim for the first ratio, at which they cost no leaf any sensitivity. With
# less than the second, the leaf has to be measured alone.
_ALLOWED_GAP_OVER_NOISE = (256, 16)
# An error bound adds the noise to three times a residual, which is about as large as the noise.
_MIN_ROUNDINGS_IN_BOUND = 4


class WeightedSum:
    """The weights and directions of a group. Its parts reuse them, and so their claimed slopes.

    With `claims_zero`, the group is one of leaves whose claimed gradient is zero.
    """

    def __init__(self, group: Group, *, claims_zero: bool = False) -> None:
        self.group, self.claims_zero, evaluator = group, claims_zero, group.evaluator
        self.weights = evaluator.weights
        self._probe_type = ForwardProbe if can_share_pushes(group) else Probe
        self._probes: dict[tuple[Kind, int], Probe] = {}
        if self.weights.size > 1:
            pilots = map(self._pilot, (Kind.RELATIVE, Kind.ABSOLUTE))
            self.weights = equalising(pilots, evaluator.outputs.spans, group.tolerance.relative)
            self.weights *= evaluator.weights

    def _pilot(self, kind: Kind) -> Slopes:
        group, steps = self.group, self.group.quick_steps[:1]
        values = group.values(group.draw(kind, 0, self.weights), steps)
        return one_step_estimates(steps.item(), values, group.evaluator.base, group.roundoff)

    def probe(self, kind: Kind, index: int = 0) -> Probe:
        """With every leaf moving as far as it would alone."""
        if (kind, index) not in self._probes:
            self._probes[kind, index] = self._probe_type.of(self.group, kind, index, self.weights)
        return self._probes[kind, index]

    @cached_property
    def noise(self) -> float:
        """The expected noise in one value of the sum. The inputs round too, even if it cancels."""
        norms = [self.probe(Kind.ALIGNED).claimed(leaf).norm for leaf in self.group.leaves]
        of_inputs = norm(finite_sizes(np.array(norms)))
        return self.group.roundoff * max(self.group.size_of_sum(self.weights), of_inputs)

    def steps_to_resolve(self, gap: float) -> np.ndarray | None:
        """The quick steps, or longer ones if their noise would hide `gap`. None if none will do."""
        steps, quick = self.group.all_steps, self.group.quick_steps
        # We never start at the longest step, which is of use only beside many finer ones.
        starts = range(max(int(np.argmax(steps == quick[0])), 1), 0, -1)
        for headroom, start in product(_ALLOWED_GAP_OVER_NOISE, starts):
            if headroom * self.noise / steps[start + 2] <= gap < math.inf:
                return steps[start : start + MIN_STEPS]
        return None


def allowed_gap(probe: Probe, leaf: int) -> float:
    return probe.group.tolerances[leaf].relative * share_size(probe, leaf)


def negligible_gap(probe: Probe, leaf: int) -> float:
    entries = 1 if probe.is_aligned else probe.group.evaluator.xs[leaf].size
    return probe.group.tolerances[leaf].negligible(entries) * share_size(probe, leaf)


def share_size(probe: Probe, leaf: int) -> float:
    """Forward mode cannot align a direction, and then a uniform error shows only in the sum."""
    claimed = probe.claimed(leaf)
    return abs(claimed.slope) if probe.is_aligned else claimed.size


def with_whole_gap(reading: Reading, slope: float, size: float) -> Comparison:
    """A share of the slope, compared as if the group's whole gap and bound were its own."""
    found = reading.comparison
    return Comparison(slope, slope + (found.numeric - found.analytic), found.bound, size)


def for_strictest_leaf(reading: Reading, *, claims_zero: bool = False) -> Comparison:
    """A group's reading as the judge sees it: with the size of the leaf that is allowed least."""
    probe, leaves = reading.probe, reading.probe.group.leaves
    allowed = np.array([allowed_gap(probe, leaf) for leaf in leaves])
    # Along the relative direction the strong leaves set the error bound, whatever we do.
    reachable = norm(allowed) if probe.kind is Kind.RELATIVE else float(allowed.min())
    size = 0.0 if claims_zero else reachable / probe.group.tolerance.relative
    return replace(
        with_whole_gap(reading, size, size),
        negligible=min(negligible_gap(probe, leaf) for leaf in leaves),
        group_size=norm(np.array([share_size(probe, leaf) for leaf in leaves])),
    )


class SumSurvey(Survey):
    """For some of a weighted sum's leaves, starting from one kind of direction."""

    def __init__(self, weighted_sum: WeightedSum, leaves: Sequence[int], kind: Kind) -> None:
        super().__init__(replace(weighted_sum.group, leaves=leaves), [kind])
        self._weighted_sum, self._claims_zero = weighted_sum, weighted_sum.claims_zero
        self.repeated_kinds = [Kind.ABSOLUTE if kind is Kind.ALIGNED else kind]

    def _read(self, kind: Kind, index: int) -> Reading:
        probe, quick = self._weighted_sum.probe(kind, index), self.group.quick_steps
        factors = dict.fromkeys(self.group.leaves, 1.0)
        if kind is not Kind.RELATIVE and not self._claims_zero:
            # The weakest leaf moves as it would alone. The others move less, so that their share of
            # the slope, and so of the truncation error, is no larger than its own.
            allowed = np.array([allowed_gap(probe, leaf) for leaf in factors])
            powers = np.nan_to_num(2.0 ** np.ceil(np.log2(allowed.min() / allowed)), nan=1.0)
            factors = dict(zip(factors, powers.tolist(), strict=True))
            longer = self._weighted_sum.steps_to_resolve(allowed.min())
            quick = quick if longer is None else longer
        if not self._claims_zero:
            quick = between_kinks(quick, self.group.evaluator.kink_count)
        direction = replace(probe.direction, factors=factors)
        probe = replace(probe, group=self.group, direction=direction)
        for fewer in self._fewer_steps(kind, quick):
            if self._needs_no_more_steps(reading := probe.measure(fewer), quick[-1]):
                return reading
        reading = probe.measure(self._steps(quick))
        if Effort.CLOSE_STEPS in self.effort:
            return probe.measure(reading.best_steps[0] / 2.0 ** np.arange(MIN_STEPS))
        return reading

    def _fewer_steps(self, kind: Kind, quick: np.ndarray) -> list[np.ndarray]:
        """What a large input tries first, since it pays for each step. A small one runs a batch.

        Three steps are needed to show a kink or noise. The absolute direction, which follows the
        aligned one and moves no entry on a smaller scale, does that for both.
        """
        if self.effort or not self.group.evaluator.large:
            return []
        return [quick[2:3], quick[:3]] if kind is Kind.ALIGNED else [quick[:3]]

    def _needs_no_more_steps(self, reading: Reading, step: float) -> bool:
        """Whether it agrees, so sharply that the rounding at a finer `step` leaves little to gain.

        That step would then not even halve the smallest gap that we notice.
        """
        found = self._comparison(reading)
        finer_bound = _MIN_ROUNDINGS_IN_BOUND * self._weighted_sum.noise / step
        noticed, at_best = (bound + found.negligible for bound in (found.bound, finer_bound))
        return found.gap <= noticed <= 2 * at_best and not reading.slopes.nondifferentiable[0]

    def _comparison(self, reading: Reading) -> Comparison:
        return for_strictest_leaf(reading, claims_zero=self._claims_zero)

    def differences(self) -> Differences:
        smooth = not any(reading.slopes.nondifferentiable[0] for reading in self.readings)
        found = replace(super().differences(), nondifferentiable=not smooth)
        return replace(found, in_group=True, claims_zero=self._claims_zero)
