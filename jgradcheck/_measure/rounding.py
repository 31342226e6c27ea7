"""The gradient that the user really gets, against the same one in float64."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator, Point
from jgradcheck._evaluate.leafwise import stands_out
from jgradcheck._evaluate.leaves import Direction, reals
from jgradcheck._judge.differences import Location
from jgradcheck._judge.thresholds import (
    MAX_FREE_ROUNDING,
    MAX_ROUNDINGS_PER_PASS,
    MIN_ERROR_OF_LOST_ENTRY,
    NOISE_SAFETY_FACTOR,
)
from jgradcheck._measure.lost_entries import SAMPLES, sample_step
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._numerics.arrays import changes, finite_sizes, norm, rms
from jgradcheck._numerics.steps import both_sides
from jgradcheck._problem.vectors import to_vector

# From a step that bfloat16 resolves well to one that float32 does, on any ordinary function.
_VALUE_STEPS = 2.0 ** -np.arange(3, 11)
# In forward mode, the slopes of this many outputs do not all come out near zero by chance.
_OUTPUTS_WITHOUT_CHANCE = 8
_TANGENTS = 6  # Nor does one output's along this many tangents, but once in 100,000 times.

PlainAutodiff = Callable[[Callable[[Evaluator], float]], Evaluator | None]


class Rounding:
    """Implements `RoundingEvidence`, for a leaf's gradient or, in forward mode, its tangent.

    Args:
        subcheck: Its `own` evaluator gives the real derivative.
        exact: Gives the true one.
        leaf: The leaf.
        plain: Given `error_of`, finds the evaluator of plain autodiff in the user's dtypes.
    """

    def __init__(
        self, subcheck: Subcheck, exact: Evaluator, leaf: int, plain: PlainAutodiff
    ) -> None:
        self._evaluators, self._exact = subcheck.evaluators, exact
        self._leaf, self._plain, self._screen = leaf, plain, subcheck.lost_entries(exact)
        own = self._own = subcheck.evaluators.own
        self._sample_step = sample_step(own.flows[leaf])
        self.value_overflows = bool((exact.finite > own.finite).any())
        found = exact.distance(leaf, own)
        self._on_device = found is not None
        self._bound = subcheck.rounding_bounds(exact).get(leaf)
        if found is None:
            self.error = _relative(self._gap, self._true) if self._bound is None else self._bound
        else:
            self.error = found.gap / (found.size or np.inf)

    def _derivative(self, evaluator: Evaluator, point: Point = ()) -> np.ndarray:
        return evaluator.derivative(self._leaf, point, self._draw)

    @cached_property
    def _draw(self) -> int:
        """In forward mode, the random tangent that the error is measured along.

        With few outputs, the slope along one tangent may be near zero by chance, and any rounding
        is then large beside it. So if the first shows more than one pass explains, we try several,
        and take the one whose error is nearest to that of them all together.
        """
        own, exact, leaf = self._own, self._exact, self._leaf
        if own.reverse or own.outputs.size >= _OUTPUTS_WITHOUT_CHANCE:
            return 0

        def error_and_size(draw: int) -> tuple[float, float]:
            real, true = (side.derivative(leaf, draw=draw) for side in (own, exact))
            return _relative(real - true, true), norm(true)

        tried = [error_and_size(0)]
        usual = max(MAX_ROUNDINGS_PER_PASS * own.flows[leaf].working, MAX_FREE_ROUNDING)
        if not usual < tried[0][0] < np.inf:
            return 0
        errors, sizes = np.array([*tried, *map(error_and_size, range(1, _TANGENTS))]).T
        if not np.isfinite(errors).all():
            return int(np.argmax(errors))
        return int(np.argmin(np.abs(errors - norm(errors * sizes) / norm(sizes))))

    @cached_property
    def has_lost_entries(self) -> bool:
        if self._on_device:
            return self._screen.has_any(self._leaf)
        return self._bound is None and bool(self._lost.any())

    @cached_property
    def _scale(self) -> np.ndarray:
        return self._exact.leaves.scale(self._leaf) if self._own.reverse else np.ones(1)

    @cached_property
    def _exact_and_ignored(self) -> tuple[np.ndarray, np.ndarray]:
        """An infinite input does not move, and an infinite slope is no gradient to be lost."""
        exact = self._derivative(self._exact)
        ignored = ~np.isfinite(exact) | (self._scale == 0)
        return np.where(ignored, 0.0, exact) if ignored.any() else exact, ignored

    @property
    def _true(self) -> np.ndarray:
        return self._exact_and_ignored[0]

    def _distance(self, found: np.ndarray, true: np.ndarray) -> np.ndarray:
        gap = np.nan_to_num(np.abs(found - true), copy=False, nan=np.inf, posinf=np.inf)
        gap[self._exact_and_ignored[1]] = 0
        return gap

    @cached_property
    def _gap(self) -> np.ndarray:
        return self._distance(self._derivative(self._own), self._true)

    @cached_property
    def _lost(self) -> np.ndarray:
        return stands_out(np, self._gap, MIN_ERROR_OF_LOST_ENTRY * np.abs(self._true), self._scale)

    def is_lost_beyond_rounding(self) -> bool:
        """We emulate the rounding at a few points nearby, and see how far it moves each entry."""
        if self._on_device and self._screen.rounding_explains(self._leaf):
            return False
        emulation = self._evaluators.rounded or self._exact
        spread, lost = np.zeros_like(self._gap), self._lost
        for point in self._exact.neighbours(self._sample_step, SAMPLES):
            sample = self._distance(self._derivative(emulation, point), self._true)
            spread = np.maximum(spread, np.where(np.isfinite(sample), sample, self._gap))
            lost = lost & stands_out(np, self._gap, NOISE_SAFETY_FACTOR * spread, self._scale)
            if not lost.any():
                return False
        self._lost = lost
        return True

    def value_errors(self) -> list[float]:
        own, leaf, steps = self._own, self._leaf, both_sides(_VALUE_STEPS)
        signs = np.sign(self._true) * (self._lost if self._lost.any() else 1)
        if own.reverse:
            vector, weights = self._scale * signs.astype(np.float32), own.weights
        else:
            vector = reals(own.default_tangent(leaf, self._draw))
            weights = signs * np.abs(own.weights)
        direction = Direction.of(leaf, vector)
        real, true = (side.sum_along(direction, steps, weights) for side in (own, self._exact))
        errors = np.nan_to_num(np.abs(real / true - 1), nan=np.inf)
        return errors.reshape(2, -1).max(axis=0).tolist()

    def elasticity(self) -> float:
        """Each output's change counts by its size, so that many outputs cannot cancel."""
        exact, weights, step = self._exact, np.abs(self._own.weights), _VALUE_STEPS[-1:]
        change = np.abs(self._true)
        if exact.reverse:
            aligned = Direction.of(self._leaf, self._scale * np.sign(self._true).astype(np.float32))
            change = finite_sizes(changes(exact.along(aligned, step)[0], exact.base)) / step
        return float(change @ weights / (finite_sizes(exact.base) @ weights))

    def error_of(self, evaluator: Evaluator) -> float:
        """The relative error of another evaluator's derivative, at the point."""
        if (found := self._exact.distance(self._leaf, evaluator)) is not None:
            return found.gap / (found.size or np.inf)
        return _relative(self._distance(self._derivative(evaluator), self._true), self._true)

    @cached_property
    def _baseline(self) -> Evaluator | None:
        return self._plain(self.error_of) or self._evaluators.rounded

    def plain_error(self) -> float | None:
        return self.error_of(self._baseline) if self._baseline else None

    def errors_nearby(self) -> list[float]:
        """The points are ones that the user's dtypes hold exactly."""
        assert self._baseline is not None
        compared = self._own, self._baseline, self._evaluators.rounded or self._exact

        def derivative(evaluator: Evaluator, point: Sequence[Any]) -> np.ndarray:
            placed = [evaluator.leaves.placed(i, to_vector(x)) for i, x in enumerate(point)]
            return self._derivative(evaluator, placed)

        errors = []
        for point in self._own.neighbours(self._sample_step):
            true = np.where(self._exact_and_ignored[1], 0.0, derivative(self._exact, point))
            gaps = (self._distance(derivative(each, point), true) for each in compared)
            errors.append([_relative(gap, true) for gap in gaps])
        return np.median(errors, axis=0).tolist()

    def location(self) -> Location:
        own, gap = self._own, self._gap
        affected = self._lost if self._lost.any() else gap >= rms(gap) / NOISE_SAFETY_FACTOR
        worst = int(np.argmax(np.where(affected, gap * self._scale, -1)))
        vector = reals(own.default_tangent(self._leaf, self._draw))
        if not own.reverse:
            return Location(vector, own.weights, output=worst)
        errors = np.where(affected & (gap > 0), gap / np.abs(self._true), 0)
        return Location(vector, own.weights, entry=worst, errors=errors)


def _relative(gap: np.ndarray, true: np.ndarray) -> float:
    return norm(gap) / (norm(true) or np.inf) if np.isfinite(gap).all() else np.inf
