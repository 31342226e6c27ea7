"""One leaf, as an evaluator sees it: its slopes by differences and by autodiff."""

from functools import cached_property

import numpy as np

from jgradcheck._differences import directions, ladder
from jgradcheck._differences.ladder import Slopes
from jgradcheck._differences.vectors import width
from jgradcheck._program.path import FLOAT64
from jgradcheck._study.bench import NEIGHBOURS, NUDGE, Bench
from jgradcheck._verdict.comparison import Comparison, compare, norm
from jgradcheck._verdict.tolerance import Tolerance


class View:
    """Measures one leaf. Directions are real vectors over it, and weights over the outputs."""

    def __init__(self, bench: Bench, leaf: int, rtol: float | None) -> None:
        self.bench, self.leaf, self.evaluator = bench, leaf, bench.evaluator
        self.x = self.evaluator.setting.xs[leaf]
        self.outputs = self.evaluator.setting.outputs
        self.path = self.evaluator.paths[leaf]
        self.noise = self.evaluator.noise(leaf)
        self.exact = self.noise <= FLOAT64
        self.width = width(self.x.dtype)
        noise = self.evaluator.derivative_noise(leaf)
        self.tolerance = Tolerance.of(self.x.dtype, self.path, noise, rtol)
        self.full = ladder.full_ladder(self.noise)
        # A generous rtol is no reason to measure less well.
        strictest = Tolerance.of(self.x.dtype, self.path, noise, None).relative
        self.short = ladder.short_ladder(self.noise, min(strictest, self.tolerance.relative))
        # The smallest relative move that changes the derivative's rounding.
        self.nudge = NUDGE if noise <= FLOAT64 else 2 * noise
        self.rng = bench.rng(2, leaf)
        self._gradient: tuple[np.ndarray, np.ndarray] | None = None
        self._spreads: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    @cached_property
    def relative(self) -> np.ndarray:
        return self.bench.scale(self.leaf)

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
    def _term_size(self) -> float:
        """What a step may be absorbed in: the inputs themselves, or the 1 of log(1 + x)."""
        return max(1.0, float(self.relative.max(initial=0.0)))

    def draw(self, scale: np.ndarray) -> np.ndarray:
        return scale * directions.signed(self.rng, scale.size)

    def values(self, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.evaluator.along(self.leaf, direction, np.concatenate([steps, -steps]))

    def climb(self, steps: np.ndarray, values: np.ndarray, base: np.ndarray) -> Slopes:
        scale, quantised = self._term_size, self.path.quantised
        return ladder.climb(steps, values, base, noise=self.noise, scale=scale, quantised=quantised)

    def slopes(self, direction: np.ndarray, steps: np.ndarray) -> Slopes:
        """Each output's slope, on the rung that suits it."""
        return self.climb(steps, self.values(direction, steps), self.evaluator.base)

    def weighted_changes(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        used = slice(None) if weights.all() else weights != 0
        base, weights = self.evaluator.base[used], weights[used]
        return np.array([(row[used] - base) @ weights for row in values])

    def weighted_slope(
        self, direction: np.ndarray, weights: np.ndarray, steps: np.ndarray
    ) -> Slopes:
        """The slope of `weights @ outputs`: cheaper than `slopes`, but with one rung for all."""
        size = np.array([norm(np.where(weights != 0, weights * self.evaluator.base, 0.0))])
        changes = self.weighted_changes(self.values(direction, steps), weights)
        return self.climb(steps, size + changes[:, None], size)

    def compare(self, direction: np.ndarray, weights: np.ndarray, steps: np.ndarray) -> Comparison:
        return self.comparison(direction, weights, self.weighted_slope(direction, weights, steps))

    def comparison(self, direction: np.ndarray, weights: np.ndarray, slopes: Slopes) -> Comparison:
        """Autodiff against a `weighted_slope` that is measured already."""
        terms = self.terms(direction, weights)
        entries = int(np.count_nonzero(direction))
        return compare(terms, np.ones(1), slopes, scatter=self.tolerance.scatter, entries=entries)

    def gradient(self, weights: np.ndarray) -> np.ndarray:
        if weights is self.bench.weights:
            return self.bench.plain.gradient(self.leaf)
        if self._gradient is None or self._gradient[0] is not weights:
            self._gradient = weights, self.evaluator.pull(weights).gradient(self.leaf)
        return self._gradient[1]

    def terms(self, direction: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Autodiff's weighted slope, term by term: over the entries in reverse mode, and over the
        outputs in forward mode."""
        if self.bench.reverse:
            return _product(self.gradient(weights), direction)
        return _product(self.evaluator.push({self.leaf: direction}).tangent(), weights)

    def jitter(self, direction: np.ndarray, weights: np.ndarray, step: float) -> np.ndarray:
        """How far each of `terms` ranges over neighbours a relative `step` away."""
        # Twice the usual neighbours at a tie, because a failure may rest on their agreeing.
        count = NEIGHBOURS * (2 if self.leaf in self.bench.unsteady else 1)
        if self.bench.reverse and step in self._spreads and self._spreads[step][0] is weights:
            return np.abs(_product(self._spreads[step][1], direction))
        low, high = np.inf, -np.inf
        for point in self.bench.neighbours(step, count):
            if self.bench.reverse:
                near = self.evaluator.pull(weights, point).gradient(self.leaf)
            else:
                near = self.evaluator.push({self.leaf: direction}, point).tangent()
            low, high = np.fmin(low, near), np.fmax(high, near)
        spread = np.nan_to_num(np.subtract(high, low), nan=0.0, posinf=0.0, neginf=0.0)
        self._spreads[step] = weights, spread
        return np.abs(_product(spread, direction if self.bench.reverse else weights))


def _product(derivative: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Entry by entry, with zero wherever `factor` is zero, even against a NaN."""
    return np.multiply(derivative, factor, out=np.zeros(derivative.size), where=factor != 0)
