"""The gradient that the user really gets, against the same one in float64."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._judge.evidence import Rounding
from jgradcheck._judge.thresholds import MIN_ERROR_OF_LOST_ENTRY, NOISE_SAFETY_FACTOR
from jgradcheck._measure.view import Location
from jgradcheck._numerics.comparison import finite_sizes, norm, rms
from jgradcheck._numerics.dataflow import BFLOAT16
from jgradcheck._numerics.ladder import changes
from jgradcheck._problem.vectors import to_vector

# Each opposite pair of these flips about every branch that the real rounding can flip.
_SAMPLES = 16
_SAMPLE_ROUNDINGS = 8  # How far the samples lie from the point, in unit roundoffs.
# From a step that bfloat16 resolves well to one that float32 does, on any ordinary function.
_VALUE_STEPS = 2.0 ** -np.arange(3, 11)
_BLOCK = 2**18  # Entries whose temporaries stay in the cache.


class Precision:
    """One leaf's derivative for the plain seed: a gradient, or in forward mode a tangent."""

    def __init__(self, own: Evaluator, exact: Evaluator, leaf: int) -> None:
        self.own, self.exact, self.leaf = own, exact, leaf
        # Even where the path holds an 8-bit float, the samples must stay near the point.
        self._step = _SAMPLE_ROUNDINGS * min(own.flows[leaf].working, BFLOAT16)

    @cached_property
    def _scale(self) -> np.ndarray:
        return self.own.scale(self.leaf) if self.own.reverse else np.ones(1)

    @cached_property
    def _ignored(self) -> np.ndarray:
        """An infinite input does not move, and an infinite slope is no gradient to be lost."""
        return ~np.isfinite(self._raw) | (self._scale == 0)

    @cached_property
    def _raw(self) -> np.ndarray:
        return self.exact.derivative(self.leaf)

    @cached_property
    def _true(self) -> np.ndarray:
        return np.where(self._ignored, 0.0, self._raw) if self._ignored.any() else self._raw

    @cached_property
    def _gap(self) -> np.ndarray:
        return self._distance(self.own.derivative(self.leaf), self._true)

    def _distance(self, found: np.ndarray, true: np.ndarray) -> np.ndarray:
        gap = found - true
        np.abs(gap, out=gap)
        gap[np.isnan(gap)] = np.inf
        gap[self._ignored] = 0
        return gap

    def rounding(self) -> Rounding:
        own, exact, leaf = self.own, self.exact, self.leaf
        overflows = bool((exact.finite > own.finite).any())
        if (found := exact.distance(leaf, own)) is None:
            return Rounding(_relative(self._gap, self._true), self._lost.any().item(), overflows)
        x, real, true = own.xs[leaf], own.at_point.array(leaf), exact.at_point.array(leaf)
        (effects,) = exact.leaves.sums(leafwise.effects, true, x, exact.leaves.typical(leaf))
        least = [
            MIN_ERROR_OF_LOST_ENTRY * size / x.size**0.5 for size in (found.size, effects**0.5)
        ]
        (lost,) = exact.leaves.sums(
            leafwise.outstanding,
            real,
            true,
            x,
            exact.leaves.typical(leaf),
            MIN_ERROR_OF_LOST_ENTRY,
            least,
        )
        return Rounding(found.gap / (found.size or np.inf), lost > 0, overflows)

    @cached_property
    def _lost(self) -> np.ndarray:
        """The entries that are largely lost, and no minor ones."""
        gap, scale = self._gap, np.broadcast_to(self._scale, self._gap.shape)
        blocks = (slice(start, start + _BLOCK) for start in range(0, gap.size, _BLOCK))
        if not any(
            _stands_out(gap[b], MIN_ERROR_OF_LOST_ENTRY * abs(self._true[b]), scale[b]).any()
            for b in blocks
        ):
            return np.zeros(gap.size, bool)  # The usual case, in little memory.
        return _stands_out(gap, MIN_ERROR_OF_LOST_ENTRY * abs(self._true), scale)

    def lost_beyond(self, rounded: Evaluator) -> bool:
        """Whether entries are lost that `rounded` does not lose at any of a few points nearby."""
        spread, lost = np.zeros_like(self._gap), self._lost
        for point in self.exact.neighbours(self._step, _SAMPLES):
            sample = self._distance(rounded.derivative(self.leaf, point), self._true)
            spread = np.maximum(spread, np.where(np.isfinite(sample), sample, self._gap))
            lost = lost & _stands_out(self._gap, NOISE_SAFETY_FACTOR * spread, self._scale)
            if not lost.any():
                return False
        self._lost = lost
        return True

    def value_errors(self) -> tuple[float, ...]:
        """For each step along the lost part: the relative error of the value's own change."""
        own, leaf = self.own, self.leaf
        signs = np.sign(self._true) * (self._lost if self._lost.any() else 1)
        if own.reverse:
            direction, weights = self._scale * signs.astype(np.float32), own.weights
        else:
            direction, weights = own.plain_direction(leaf), signs * np.abs(own.weights)
        used, steps = weights != 0, np.concatenate([_VALUE_STEPS, -_VALUE_STEPS])
        real, true = (
            changes(side.along(leaf, direction, steps), side.base)[:, used] @ weights[used]
            for side in (own, self.exact)
        )
        errors = np.nan_to_num(np.abs(real / true - 1), nan=np.inf)
        return tuple(errors.reshape(2, -1).max(axis=0).tolist())

    def elasticity(self) -> float:
        weights = np.abs(self.own.weights)
        change = np.abs(self._true) @ (self._scale if self.own.reverse else weights)
        return float(change / (finite_sizes(self.exact.base) @ weights))

    def error_of(self, evaluator: Evaluator) -> float:
        """The relative error of another evaluator's derivative, at the point."""
        if (found := self.exact.distance(self.leaf, evaluator)) is not None:
            return found.gap / (found.size or np.inf)
        return _relative(self._distance(evaluator.derivative(self.leaf), self._true), self._true)

    def errors_nearby(self, evaluators: Sequence[Evaluator]) -> tuple[float, ...]:
        """Their typical errors at nearby points, all of which the user's dtypes hold exactly."""

        def derivative(evaluator: Evaluator, point: Sequence[Any]) -> np.ndarray:
            placed = [evaluator.leaves.placed(i, to_vector(x)) for i, x in enumerate(point)]
            return evaluator.derivative(self.leaf, placed)

        errors = []
        for point in self.own.neighbours(self._step):
            true = np.where(self._ignored, 0.0, derivative(self.exact, point))
            gaps = (self._distance(derivative(each, point), true) for each in evaluators)
            errors.append([_relative(gap, true) for gap in gaps])
        return tuple(np.median(errors, axis=0).tolist())

    def location(self) -> Location:
        """The worst entry, among the lost ones if there are any."""
        own, gap = self.own, self._gap
        affected = self._lost if self._lost.any() else gap >= rms(gap) / NOISE_SAFETY_FACTOR
        worst = int(np.argmax(np.where(affected, gap * self._scale, -1)))
        direction = own.plain_direction(self.leaf)
        if not own.reverse:
            return Location(direction, own.weights, output=worst)
        errors = np.where(affected & (gap > 0), gap / np.abs(self._true), 0)
        return Location(direction, own.weights, worst, errors=errors)


def _stands_out(gap: np.ndarray, allowed: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The entries whose gap exceeds both their own allowance and the leaf's typical one.

    They are compared as they are, and as effects of a relative change in the input.
    """
    return (gap > allowed) & ((gap > rms(allowed)) | (gap * scale > rms(allowed * scale)))


def _relative(gap: np.ndarray, true: np.ndarray) -> float:
    return norm(gap) / (norm(true) or np.inf) if np.isfinite(gap).all() else np.inf
