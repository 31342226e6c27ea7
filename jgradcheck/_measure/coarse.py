"""Look for a slope that shows only at `STAIRCASE_STEPS`, far longer than the usual steps."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jgradcheck._evaluate.leaves import Direction
from jgradcheck._judge import thresholds as limits
from jgradcheck._measure.probe import Probe
from jgradcheck._measure.search import suspect_leaves
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.steps import both_sides

_STEPS = np.array(limits.STAIRCASE_STEPS)
_EDGE_SHARE = 1 / 8  # A feature ends at the step where this share of the coarse gap has appeared.
_MIN_STEP = 2.0**-120  # Steps are passed to the kernel in float32.
# Halvings of the bracket around that step. They leave it 0.05% wide, over which a continuous
# function changes far less than `MIN_JUMP_OF_GUARD`.
_EDGE_BISECTIONS = 12


class CoarseScreen:
    """Finds the leaves of a probe whose slope at those steps is not the claimed one."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._noise = probe.group.roundoff * probe.group.size_of_sum(probe.weights)

    def of(self, leaf: int) -> "CoarseSlope | None":
        if leaf not in self._suspects:
            return None
        return CoarseSlope(self._probe.part([leaf]), self._noise)

    @cached_property
    def _suspects(self) -> set[int]:
        """A missed slope is the same on both sides, so one central difference is enough to look."""
        probe, step = self._probe, _STEPS[-1].item()
        harmless = limits.MAX_SENSITIVITY_FOR_PASS / limits.NOISE_SAFETY_FACTOR

        def excess_gap(leaves: Sequence[int]) -> float:
            part, weakest = probe.part(leaves), min(probe.claimed(leaf).size for leaf in leaves)
            gap = abs(part.central(step)[0] - part.total.slope) - self._noise / step
            return -1.0 if gap <= harmless * weakest else gap

        stepped = (i for i in probe.direction.factors if probe.group.evaluator.flows[i].stepped)
        return suspect_leaves(sorted(stepped, key=lambda i: probe.claimed(i).size), excess_gap)


class CoarseSlope:
    """Implements `CoarseEvidence`, for a probe in which one leaf moves and a value has `noise`."""

    def __init__(self, probe: Probe, noise: float) -> None:
        self._probe, self._noise, claimed = probe, noise, probe.total
        sides = zip(probe.changes(_STEPS).tolist(), both_sides(_STEPS).tolist(), strict=True)
        self.gaps: Sequence[Comparison] = [
            Comparison(claimed.slope, change / step, 2 * noise / abs(step), claimed.size)
            for change, step in sides
        ]

    def gaps_further_out(self) -> list[float]:
        probe, evaluator = self._probe, self._probe.group.evaluator
        (leaf,) = probe.direction.factors
        vector = probe.direction.vector(leaf)

        def claimed_at(step: float) -> float:
            point = evaluator.leaves.at(Direction.of(leaf, vector), step)
            return evaluator.terms(leaf, vector, probe.weights, point).sum()

        # A one-sided difference is most nearly the slope halfway along its step.
        longest = zip(self.gaps[:: len(_STEPS)], (_STEPS[0] / 2, -_STEPS[0] / 2), strict=True)
        return [float(found.numeric - claimed_at(halfway)) for found, halfway in longest]

    def jump_at_edge(self) -> float:
        def gap(step: float) -> float:
            return self._probe.central(float(np.float32(step)))[0] - self._probe.total.slope

        outside = inside = _STEPS[-1].item()
        at_edge = _EDGE_SHARE * abs(gap(outside))
        while not abs(gap(inside)) < at_edge:
            outside, inside = inside, inside / 8
            if inside < _MIN_STEP or limits.NOISE_SAFETY_FACTOR * self._noise / inside > at_edge:
                return math.inf
        for _ in range(_EDGE_BISECTIONS):
            middle = math.sqrt(inside * outside)
            inside, outside = (middle, outside) if abs(gap(middle)) < at_edge else (inside, middle)
        return abs(gap(outside) - gap(inside))
