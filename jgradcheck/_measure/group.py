"""Leaves that move together, with their steps, directions and noise. A leaf alone is a group."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.leaves import Direction, Stream
from jgradcheck._judge.differences import Kind
from jgradcheck._judge.thresholds import MIN_BOUNDS_OF_REAL_DIFFERENCE
from jgradcheck._judge.tolerance import Tolerance, tolerance_for
from jgradcheck._measure.noise import DerivativeNoise
from jgradcheck._numerics.arrays import masked_product, norm
from jgradcheck._numerics.dataflow import FLOAT64, Dataflow
from jgradcheck._numerics.slopes import Conditions, Slopes, best_estimates, one_step_estimates
from jgradcheck._numerics.steps import all_steps, both_sides, quick_steps
from jgradcheck._problem.vectors import width
from jgradcheck._program.core import dtypes


@dataclass(frozen=True, eq=False)
class Group:
    """Some leaves of one evaluator.

    Attributes:
        rtol: The user's.
        careful: Whether error bounds allow for the rounding of intermediate results. Measuring that
            compiles another program.
        long_steps: Whether entries smaller than 1 move as if they were 1.
    """

    evaluator: Evaluator
    leaves: Sequence[int]
    rtol: float | None = None
    careful: bool = False
    long_steps: bool = False

    @property
    def leaf(self) -> int:
        """The leaf of a group of one."""
        (leaf,) = self.leaves
        return leaf

    @property
    def x(self) -> Any:
        return self.evaluator.xs[self.leaf]

    @property
    def width(self) -> int:
        """The reals in one of its entries."""
        return width(self.x.dtype)

    @property
    def flow(self) -> Dataflow:
        return self.evaluator.flows[self.leaf]

    @cached_property
    def derivative_noise(self) -> DerivativeNoise:
        return DerivativeNoise(self.evaluator, self.leaf, careful=self.careful)

    def with_noise(self) -> "Group":
        return self if self.careful else replace(self, careful=True)

    @cached_property
    def roundoff(self) -> float:
        """The unit roundoff of the values."""
        return max(map(self.evaluator.value_roundoff, self.leaves))

    @property
    def in_float64(self) -> bool:
        return self.roundoff <= FLOAT64

    @cached_property
    def tolerances(self) -> dict[int, Tolerance]:
        return {leaf: self._tolerance(leaf, self.rtol) for leaf in self.leaves}

    def _tolerance(self, leaf: int, rtol: float | None) -> Tolerance:
        evaluator, u = self.evaluator, dtypes.roundoff(self.evaluator.xs[leaf].dtype)
        return tolerance_for(u, evaluator.flows[leaf], evaluator.derivative_roundoff(leaf), rtol)

    @cached_property
    def tolerance(self) -> Tolerance:
        """That of the strictest leaf, with the narrowest constants of any."""
        each = self.tolerances.values()
        strictest = min(each, key=lambda tolerance: tolerance.relative)
        return replace(strictest, constants=max(tolerance.constants for tolerance in each))

    @property
    def all_steps(self) -> np.ndarray:
        return all_steps(self.roundoff)

    @cached_property
    def quick_steps(self) -> np.ndarray:
        """A generous `rtol` is no reason to measure less well, so it does not lengthen them."""
        by_default = min(self._tolerance(leaf, None).relative for leaf in self.leaves)
        return quick_steps(self.roundoff, min(by_default, self.tolerance.relative))

    def least_scale(self, leaf: int, kind: Kind) -> float:
        """No entry moves on a smaller scale than this, along a direction of that kind."""
        least = 1.0 if self.long_steps else 0.0
        if kind is not Kind.ABSOLUTE:
            return least
        # Narrow arithmetic has too few steps to come down from 1 to a small leaf's own scale.
        return max(self.evaluator.leaves.sizes(leaf)[0], 1.0 if self.in_float64 else least)

    def scale(self, kind: Kind) -> np.ndarray:
        """For a group of one: the scale of each entry."""
        return self.evaluator.leaves.scale(self.leaf, self.least_scale(self.leaf, kind))

    def draw(self, kind: Kind, index: int, weights: np.ndarray) -> Direction:
        """The direction of some kind with that `index`. An aligned one depends on the `weights`."""
        evaluator = self.evaluator
        weighted = len(self.leaves) > 1 and kind is not Kind.RELATIVE

        @cache  # They take far less memory than the gradient, which may be gone by the next call.
        def signs_of(leaf: int) -> Any:
            gradient = evaluator.pulled(weights).derivatives[leaf]
            return evaluator.leaves.apply(leafwise.signs, gradient)

        def array(leaf: int) -> Any:
            signs = signs_of(leaf) if kind is Kind.ALIGNED and evaluator.reverse else None
            purpose, least = [Stream.PROBE, kind.value, index], self.least_scale(leaf, kind)
            return evaluator.leaves.draw(leaf, purpose, least=least, weighted=weighted, signs=signs)

        xs, factors = [evaluator.xs[leaf] for leaf in self.leaves], dict.fromkeys(self.leaves, 1.0)
        entries = sum(x.size * width(x.dtype) for x in xs)
        return Direction(array if evaluator.large else cache(array), factors, entries)

    def values(self, direction: Direction, steps: np.ndarray) -> np.ndarray:
        return self.evaluator.along(direction, both_sides(steps))

    def slopes(self, steps: np.ndarray, values: np.ndarray) -> Slopes:
        """From `values`: the slope of each output, at the steps that suit that output."""
        found = best_estimates(steps, values, self.evaluator.base, self._floor, self._conditions)
        for span in self.evaluator.independent_outputs(self.leaves):
            found.bound[span] = found.coarse_bound[span] = 0
        return found

    def slope_of_output(self, steps: np.ndarray, values: np.ndarray, output: int) -> Slopes:
        base, floor = self.evaluator.base[[output]], self._floor[[output]]
        return best_estimates(steps, values[:, [output]], base, floor, self._conditions)

    def slopes_of_sum(self, steps: np.ndarray, changes: np.ndarray, weights: np.ndarray) -> Slopes:
        """The slope of `weights @ outputs`, for each column of its `changes`."""
        sizes = np.full(changes.shape[1], self.size_of_sum(weights))
        if len(steps) == 1:
            return one_step_estimates(steps.item(), sizes + changes, sizes, self.roundoff)
        floor = np.full(sizes.size, self.size_of_sum(weights, self._floor) if self.careful else 0.0)
        return best_estimates(steps, sizes + changes, sizes, floor, self._conditions)

    def size_of_sum(self, weights: np.ndarray, values: np.ndarray | None = None) -> float:
        """The norm of the weighted outputs, or of other `values`, where the group can move them."""
        weighted = masked_product(self.evaluator.base if values is None else values, weights)
        for span in self.evaluator.independent_outputs(self.leaves):
            weighted[span] = 0
        return norm(weighted)

    @cached_property
    def _floor(self) -> np.ndarray:
        if self.careful:
            return self.evaluator.noise_floor(self.roundoff)
        return np.broadcast_to(0.0, self.evaluator.outputs.size)

    @cached_property
    def _conditions(self) -> Conditions:
        """Where the leaves differ, we assume what excuses the least."""
        flows = [self.evaluator.flows[leaf] for leaf in self.leaves]
        largest_entry = min(self.evaluator.leaves.sizes(leaf)[1] for leaf in self.leaves)
        return Conditions(
            self.roundoff,
            MIN_BOUNDS_OF_REAL_DIFFERENCE,
            # A step may be rounded away in the inputs themselves, or in the 1 of log(1 + x).
            scale=max(1.0, largest_entry),
            quantised=all(flow.quantised for flow in flows),
            max_smooth_bend=min(each.max_smooth_bend for each in self.tolerances.values()),
            solver=any(flow.solver for flow in flows),
        )
