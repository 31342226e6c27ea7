"""Autodiff against differences, along one direction or several: pure functions of numbers."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from jgradcheck._numerics.dataflow import Tolerance
from jgradcheck._numerics.ladder import Slopes, changes


def norm(values: np.ndarray) -> float:
    """The Euclidean norm, without overflow or underflow in the squares."""
    plain = float(np.sqrt(np.dot(values, values)))
    if 1e-150 < plain < 1e150 or not values.any():  # The squares were within float64's range.
        return plain
    largest = float(np.abs(values).max())
    return largest * float(np.linalg.norm(values / largest))


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Entry by entry; zero where both are NaN or the same infinity, infinite where only one is."""
    gap = np.nan_to_num(np.abs(changes(a, b)), nan=np.inf, posinf=np.inf)
    return np.where(np.isnan(a) & np.isnan(b), 0.0, gap)


def finite_sizes(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def close(a: np.ndarray, b: np.ndarray, relative: float) -> bool:
    return norm(distance(a, b)) <= relative * norm(finite_sizes(b))


def size_of(terms: np.ndarray) -> float:
    """The size of a sum, which chance cancellation among its terms does not lessen."""
    return max(norm(terms), abs(float(terms.sum())))


def rms(values: np.ndarray) -> float:
    return norm(values) / max(values.size, 1) ** 0.5


@dataclass(frozen=True)
class Distance:
    """The norm of a gap, and of what it is a gap in. NaN where their squares are out of range."""

    gap: float
    size: float

    def is_within(self, relative: float) -> bool:
        return self.gap <= relative * self.size < math.inf


@dataclass(frozen=True)
class Comparison:
    """Two values of one weighted slope.

    Attributes:
        analytic: By autodiff.
        numeric: By differences.
        bar: What the noise on both sides can explain.
        size: How large the slope is expected to be. A sum of terms with random signs can be small
            by chance, so this is their norm and not their sum.
        curvature: The size of the second derivative.
        noise: The part of `bar` that is new along each direction.
    """

    analytic: float
    numeric: float
    bar: float
    size: float
    curvature: float = 0.0
    noise: float = 0.0

    @property
    def gap(self) -> float:
        return abs(self.analytic - self.numeric)

    @property
    def scale(self) -> float:
        return max(self.size, abs(self.numeric))

    @property
    def error(self) -> float:
        """The gap relative to the true slope, or to autodiff's where the true one is zero."""
        true = max(abs(self.numeric), self.size - self.gap)
        scale = true if true > max(self.bar, self.gap / 1e6) else self.scale
        return self.gap / scale if self.gap else 0.0

    def excess(self, relative: float) -> float:
        """The gap, as a multiple of what the bar and a `relative` error allow."""
        return self.gap / (self.bar + relative * self.size + np.finfo(float).tiny)

    def strays(self, relative: float) -> bool:
        return self.gap > self.bar + relative * self.size

    def exceeds(self, relative: float, tolerance: Tolerance) -> bool:
        """Whether it strays, and by more than rounded constants can near a stationary point.

        There the slope is a small difference of terms as large as the curvature.
        """
        return self.strays(relative) and self.gap > self.bar + tolerance.constants * self.curvature

    def sensitivity(self, relative: float) -> float:
        """The uniform scaling of the gradient that would certainly have strayed."""
        allowed = self.bar + relative * self.size
        # A gap that was allowed could cancel as much of an error.
        seen, hidden = (self.analytic, self.gap) if self.gap <= allowed else (self.scale, 0.0)
        return (allowed + hidden) / abs(seen) if seen else np.inf


def compare(
    terms: np.ndarray, weights: np.ndarray, slopes: Slopes, *, scatter: float, entries: int | None
) -> Comparison:
    """Autodiff's `terms`, summed, against the weighted slopes of the outputs.

    `entries` is how many move with random signs; None if the signs are aligned.
    """
    analytic, spread = float(terms.sum()), norm(terms)
    drift = abs(float(weights @ slopes.drift))
    views = [(slopes.slope, slopes.bar), (slopes.coarse, slopes.coarse_bar)]
    # The outputs' noise is independent and the weights' signs are random, so bars add as squares.
    answers = [(float(weights @ slope), norm(weights * bar)) for slope, bar in views]
    numeric, noise = min(answers, key=lambda answer: abs(answer[0] - analytic) - answer[1])
    bar = noise + drift + scatter * spread
    # The entries' curvatures all add up in an output, but errors of that size add as the terms do.
    bends = np.abs(weights * slopes.curvature)
    shared = max(1.0, (entries or 0) / max(weights.size, 1))
    curvature = float(bends.sum()) if entries is None else norm(bends) / shared**0.5
    size = max(spread, abs(analytic))
    return Comparison(analytic, numeric, bar, size, curvature, noise)


def one_sided(
    analytic: float, size: float, steps: np.ndarray, moves: np.ndarray, noise: float
) -> tuple[Comparison, ...]:
    """Autodiff against the `moves` of a value with `noise`: at each step, then at its opposite."""
    sides = zip(moves.tolist(), [*steps.tolist(), *(-steps).tolist()], strict=True)
    return tuple(Comparison(analytic, y / h, 2 * noise / abs(h), size) for y, h in sides)


def pooled(comparisons: Sequence[Comparison]) -> Comparison:
    """The root mean square of comparisons along directions with random signs."""

    def pool(name: str) -> float:
        return rms(np.array([getattr(c, name) for c in comparisons]))

    analytic, gap = pool("analytic"), pool("gap")
    numeric = analytic + (gap if pool("numeric") > analytic else -gap)
    return Comparison(analytic, numeric, pool("bar"), pool("size"), pool("curvature"))


def averaged(comparisons: Sequence[Comparison]) -> Comparison:
    """The mean of comparisons along aligned directions, in which their noise averages out."""
    mean = Comparison(*np.mean([astuple(c) for c in comparisons], axis=0).tolist())
    noise = norm(np.array([c.noise for c in comparisons])) / len(comparisons)
    return replace(mean, bar=mean.bar - mean.noise + noise, noise=noise)
