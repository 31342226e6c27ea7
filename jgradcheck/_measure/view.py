"""One leaf, as an evaluator sees it: its slopes by differences and by autodiff."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jgradcheck._evaluate.evaluator import NEIGHBOURS, NUDGE, Evaluator
from jgradcheck._judge.evidence import Effort
from jgradcheck._judge.tolerance import tolerance_for
from jgradcheck._numerics import directions, ladder
from jgradcheck._numerics.comparison import Comparison, compare, finite_sizes, norm
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._numerics.directions import part
from jgradcheck._numerics.ladder import Slopes
from jgradcheck._problem.vectors import width
from jgradcheck._program.core.dtypes import roundoff

WIDER_NUDGE = 64 * NUDGE  # A smooth derivative changes 64 times more; a jump changes no more.


@dataclass(frozen=True)
class Location:
    """Where a measurement found its gap, for an explanation to start from.

    Attributes:
        direction: Over the leaf's entries.
        weights: Over the outputs.
        entry: The position in the leaf, if it is known already.
        output: The position among the outputs, if it is known already.
        errors: Each entry's relative error, zero for the sound ones, if all are known.
        size: How large a slope is along directions of this kind, if that is known.
    """

    direction: np.ndarray
    weights: np.ndarray
    entry: int | None = None
    output: int | None = None
    errors: np.ndarray | None = None
    size: float = 0.0

    def entry_direction(self) -> np.ndarray:
        """The direction in which only `entry` moves."""
        assert self.entry is not None
        return part(self.direction, self.entry, self.entry + 1)


class View:
    """Measures one leaf. Directions are real vectors over it, and weights over the outputs."""

    def __init__(self, evaluator: Evaluator, leaf: int, rtol: float | None, effort: Effort) -> None:
        self.evaluator, self.leaf, self.effort, self._rtol = evaluator, leaf, effort, rtol
        self.x, self.path = evaluator.xs[leaf], evaluator.flows[leaf]
        self.outputs, self.reverse = evaluator.outputs, evaluator.reverse
        self.noise = evaluator.noise(leaf)
        self.exact = self.noise <= FLOAT64
        self.width = width(self.x.dtype)
        u, derivative_noise = roundoff(self.x.dtype), evaluator.derivative_noise(leaf)
        self.tolerance = tolerance_for(u, self.path, derivative_noise, rtol)
        self.full = ladder.full_ladder(self.noise)
        # A generous rtol is no reason to measure less well.
        strictest = tolerance_for(u, self.path, derivative_noise, None).relative
        self.short = ladder.short_ladder(self.noise, min(strictest, self.tolerance.relative))
        # The smallest relative move that changes the derivative's rounding.
        self.nudge = NUDGE if derivative_noise <= FLOAT64 else 2 * derivative_noise
        self.rng = evaluator.rng(2, leaf)
        self._spreads: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    def careful(self) -> "View":
        """The same view, with bars that allow for the rounding of intermediate results."""
        if Effort.MEASURED_NOISE in self.effort:
            return self
        return View(self.evaluator, self.leaf, self._rtol, self.effort | Effort.MEASURED_NOISE)

    @cached_property
    def floor(self) -> np.ndarray:
        """The least noise in each output."""
        if Effort.MEASURED_NOISE in self.effort:
            return self.evaluator.noise_floor(self.leaf)
        return np.broadcast_to(0.0, self.outputs.size)

    @cached_property
    def relative(self) -> np.ndarray:
        """How far each entry moves for a step of 1."""
        scale = self.evaluator.scale(self.leaf)
        return directions.absolute_scale(scale, 1.0) if Effort.LONG_STEPS in self.effort else scale

    @cached_property
    def _least_absolute(self) -> float:
        # A short ladder in narrow arithmetic cannot come down from 1 to a small leaf's own scale.
        typical = directions.median(self.relative)
        return max(typical, 1.0) if self.exact else typical

    @property
    def absolute(self) -> np.ndarray:
        return directions.absolute_scale(self.relative, self._least_absolute)

    @cached_property
    def overshoots(self) -> bool:
        """Whether an entry is so tiny that few absolute steps, or none, stay within its size."""
        finest = self.full[-len(self.full) // 2]
        return bool(((self.relative > 0) & (self.relative < finest * self._least_absolute)).any())

    @cached_property
    def _known(self) -> ladder.Conditions:
        # A step may be absorbed in the inputs themselves, or in the 1 of log(1 + x).
        scale = max(1.0, float(self.relative.max(initial=0.0)))
        path, seam = self.path, self.tolerance.seam
        return ladder.Conditions(self.noise, scale, path.quantised, seam, path.solver)

    def draw(self, scale: np.ndarray) -> np.ndarray:
        return scale * directions.signed(self.rng, scale.size)

    def values(self, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.evaluator.along(self.leaf, direction, np.concatenate([steps, -steps]))

    def climb(self, steps: np.ndarray, values: np.ndarray) -> Slopes:
        """From `values`, the slope of each output, on the rung that suits it."""
        slopes = ladder.climb(steps, values, self.evaluator.base, self.floor, self._known)
        for span in self.evaluator.unreached(self.leaf):
            slopes.bar[span] = slopes.coarse_bar[span] = 0
        return slopes

    def climb_output(self, steps: np.ndarray, values: np.ndarray, output: int) -> Slopes:
        kept = slice(output, output + 1)
        base, floor = self.evaluator.base[kept], self.floor[kept]
        return ladder.climb(steps, values[:, kept], base, floor, self._known)

    def climb_sums(self, steps: np.ndarray, changes: np.ndarray, weights: np.ndarray) -> Slopes:
        """The slope of `weights @ outputs`, for each column of its `changes`."""
        sizes = np.full(changes.shape[1], self.weighted_size(weights))
        floors = np.full(changes.shape[1], self._weighted_norm(self.floor, weights))
        return ladder.climb(steps, sizes + changes, sizes, floors, self._known)

    def weighted_size(self, weights: np.ndarray) -> float:
        """The size of the weighted outputs that the leaf can move."""
        return self._weighted_norm(self.evaluator.base, weights)

    def _weighted_norm(self, values: np.ndarray, weights: np.ndarray) -> float:
        weighted = _product(values, weights)
        for span in self.evaluator.unreached(self.leaf):
            weighted[span] = 0
        return norm(weighted)

    def weighted_changes(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        used = slice(None) if weights.all() else weights != 0
        base, weights = self.evaluator.base[used], weights[used]
        return np.array([(row[used] - base) @ weights for row in values])

    def weighted_slope(
        self, direction: np.ndarray, weights: np.ndarray, steps: np.ndarray
    ) -> Slopes:
        """The slope of `weights @ outputs`: cheaper than `climb`, but with one rung for all."""
        changes = self.weighted_changes(self.values(direction, steps), weights)
        return self.climb_sums(steps, changes[:, None], weights)

    def compare(self, direction: np.ndarray, weights: np.ndarray, steps: np.ndarray) -> Comparison:
        return self.comparison(direction, weights, self.weighted_slope(direction, weights, steps))

    def comparison(self, direction: np.ndarray, weights: np.ndarray, slopes: Slopes) -> Comparison:
        """Autodiff against a `weighted_slope` that is measured already."""
        terms = self.terms(direction, weights)
        entries = int(np.count_nonzero(direction))
        return compare(terms, np.ones(1), slopes, scatter=self.tolerance.scatter, entries=entries)

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        return self.evaluator.pulled(weights).gradient(self.leaf)

    def terms(self, direction: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Autodiff's weighted slope, term by term: over the entries in reverse mode, and over the
        outputs in forward mode."""
        if self.reverse:
            return _product(self.gradient(weights), direction)
        return _product(self.evaluator.push({self.leaf: direction}).tangent(), weights)

    def is_noise(self, direction: np.ndarray, weights: np.ndarray) -> bool:
        """Whether autodiff's answer is zero, or nothing but rounding."""
        terms = self.terms(direction, weights)
        return not terms.any() or 2 * norm(self.jitter(direction, weights)) >= norm(terms)

    def jitter(self, direction: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Autodiff's own noise in each of `terms`, as it shows between neighbouring points."""
        near = self.spread(direction, weights, self.nudge)
        if self.nudge != NUDGE or self.leaf not in self.evaluator.unsteady:
            return near
        # Right beside 0, the slope of sin(x) / x is all cancellation. Unlike a tie, that fades.
        return np.minimum(near, self.spread(direction, weights, WIDER_NUDGE))

    def island_noise(self, direction: np.ndarray, weights: np.ndarray) -> float:
        """How far `terms` move when the operands of narrow, opaque code are rounded otherwise."""
        if self.nudge == NUDGE or Effort.MEASURED_NOISE not in self.effort:
            return 0.0
        if (dithered := self.evaluator.dithered) is None:
            return 0.0
        other = View(dithered, self.leaf, self._rtol, self.effort).terms(direction, weights)
        return norm(finite_sizes(other - self.terms(direction, weights)))

    def spread(self, direction: np.ndarray, weights: np.ndarray, step: float) -> np.ndarray:
        """How far each of `terms` ranges over neighbours a relative `step` away."""
        # Twice the usual neighbours at a tie, because a failure may rest on their agreeing.
        count = NEIGHBOURS * (2 if self.leaf in self.evaluator.unsteady else 1)
        if self.reverse and step in self._spreads and self._spreads[step][0] is weights:
            return np.abs(_product(self._spreads[step][1], direction))
        low, high = np.inf, -np.inf
        for point in self.evaluator.neighbours(step, count):
            if self.reverse:
                near = self.evaluator.pull(weights, point).gradient(self.leaf)
            else:
                near = self.evaluator.push({self.leaf: direction}, point).tangent()
            low, high = np.fmin(low, near), np.fmax(high, near)
        spread = np.nan_to_num(np.subtract(high, low), nan=0.0, posinf=0.0, neginf=0.0)
        self._spreads[step] = weights, spread
        return np.abs(_product(spread, direction if self.reverse else weights))


def _product(derivative: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Entry by entry, with zero wherever `factor` is zero, even against a NaN."""
    return np.multiply(derivative, factor, out=np.zeros(derivative.size), where=factor != 0)
