"""The slope of a weighted sum of the outputs along one direction, as claimed and as measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._evaluate.leaves import Direction, floats, reals
from jgradcheck._judge.differences import Kind
from jgradcheck._judge.thresholds import NOISE_SAFETY_FACTOR
from jgradcheck._measure.group import Group
from jgradcheck._numerics.arrays import MAX_SQUARABLE, MIN_SQUARABLE, norm
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.slopes import Slopes
from jgradcheck._numerics.steps import both_sides


@dataclass(frozen=True)
class Claimed:
    """A claimed slope, which is a sum of terms, and the norm of those terms."""

    slope: float
    norm: float

    @property
    def size(self) -> float:
        return max(abs(self.slope), self.norm)


@dataclass(frozen=True, eq=False)
class Probe:
    """Moves a group along one direction. Nothing is evaluated twice, by it or by its parts."""

    group: Group
    direction: Direction
    weights: np.ndarray
    kind: Kind = Kind.RELATIVE
    _claims: dict[int, tuple[float, float]] = field(default_factory=dict)
    _started: dict[int, Sequence[Any]] = field(default_factory=dict)
    _changes: dict[tuple, dict[float, float]] = field(default_factory=dict)

    @staticmethod
    def of(group: Group, kind: Kind, index: int, weights: np.ndarray) -> "Probe":
        """Along the random direction of that kind and index."""
        return Probe(group, group.draw(kind, index, weights), weights, kind)

    @staticmethod
    def along(group: Group, vector: np.ndarray, weights: np.ndarray) -> "Probe":
        """For a group of one, along a given vector."""
        return Probe(group, Direction.of(group.leaf, vector), weights)

    def part(self, leaves: Iterable[int]) -> "Probe":
        """The same with only some of the leaves moving."""
        return replace(self, direction=self.direction.only(leaves))

    @property
    def is_aligned(self) -> bool:
        return self.kind in (Kind.ALIGNED, Kind.ALIGNED_OUTPUTS)

    @property
    def vector(self) -> np.ndarray:
        """For a group of one: the direction, on the host."""
        return self.direction.vector(self.group.leaf)

    def claimed(self, leaf: int) -> Claimed:
        """One leaf's share of the claimed slope. One pass over the gradient finds all of them."""
        if leaf not in self._claims and leaf not in self._started:
            for each in self.group.evaluator.in_order(self.direction.factors):
                self.start_share(each)
        if leaf in self._started:
            total, squares = floats(self._started.pop(leaf))
            is_in_range = total == 0 or MIN_SQUARABLE < squares**0.5 < MAX_SQUARABLE
            self._claims[leaf] = (total, squares**0.5) if is_in_range else self._sum_terms(leaf)
        return Claimed(*(x * self.direction.factors[leaf] for x in self._claims[leaf]))

    def start_share(self, leaf: int) -> None:
        """Find it, or for a large input set the device to work on it."""
        evaluator = self.group.evaluator
        if leaf in self._claims or leaf in self._started:
            return
        if evaluator.reverse and evaluator.large:
            vector = evaluator.leaves.as_direction(leaf, self.direction.array(leaf))
            gradient = evaluator.pulled(self.weights).derivatives[leaf]
            self._started[leaf] = evaluator.leaves.apply(leafwise.terms, gradient, vector)
        else:
            self._claims[leaf] = self._sum_terms(leaf)

    def _sum_terms(self, leaf: int) -> tuple[float, float]:
        evaluator, array = self.group.evaluator, self.direction.array(leaf)
        terms = evaluator.terms(leaf, reals(array) if evaluator.reverse else array, self.weights)
        return float(terms.sum()), norm(terms)

    @cached_property
    def total(self) -> Claimed:
        """The claimed slope with all the leaves moving."""
        shares = list(map(self.claimed, self.direction.factors))
        return Claimed(sum(x.slope for x in shares), norm(np.array([x.norm for x in shares])))

    def changes(self, steps: np.ndarray) -> np.ndarray:
        """How the sum changes at each of `both_sides(steps)`."""
        known = self._changes.setdefault(tuple(self.direction.factors.items()), {})
        wanted = both_sides(steps).tolist()
        if new := [step for step in wanted if step not in known]:
            found = self.group.evaluator.sum_along(self.direction, np.array(new), self.weights)
            known.update(zip(new, found.tolist(), strict=True))
        return np.array([known[step] for step in wanted])

    def central(self, step: float) -> tuple[float, float]:
        """The central difference at one step, and the gap between the two one-sided ones."""
        up, down = self.changes(np.array([step])).tolist()
        return (up - down) / (2 * step), abs(up + down) / step

    def measure(self, steps: np.ndarray) -> "Reading":
        """Sum the outputs first, and then find the best steps for that sum.

        With a single step, the error bound allows for rounding alone, and not for truncation.
        """
        changes = self.changes(steps)
        slopes = self.group.slopes_of_sum(steps, changes[:, None], self.weights)
        return Reading(self, steps, changes, slopes, self.compare(slopes, np.ones(1)))

    def compare(self, slopes: Slopes, weights: np.ndarray, least_size: float = 0.0) -> Comparison:
        """The claimed slope, against the sum of some measured `slopes` with these `weights`."""
        claimed, tolerance = self.total, self.group.tolerance
        size = max(claimed.size, least_size)
        # The outputs' noise is independent and the weights have random signs, so bounds add up as a
        # norm. Where coarse steps give a second answer, the claim may agree with either one.
        estimates = [(slopes.slope, slopes.bound), (slopes.coarse_slope, slopes.coarse_bound)]
        answers = [(float(weights @ slope), norm(weights * bound)) for slope, bound in estimates]
        numeric, noise = min(answers, key=lambda x: abs(x[0] - claimed.slope) - x[1])
        truncation = abs(float(weights @ slopes.truncation))
        bound = noise + truncation + tolerance.derivative_rounding * claimed.norm
        # The curvatures of all entries add up in an output. But the errors that they excuse add up
        # as the terms do, which with random signs is as a norm.
        curvatures, entries = np.abs(weights * slopes.curvature), self.direction.entries
        by_norm = norm(curvatures) / max(1.0, entries / max(weights.size, 1)) ** 0.5
        curvature = float(curvatures.sum()) if self.is_aligned else by_norm
        negligible = tolerance.negligible(1 if self.is_aligned else entries) * size
        return Comparison(claimed.slope, numeric, bound, size, curvature, noise, negligible)


@dataclass(frozen=True, eq=False)
class Reading:
    """What a probe measured at a sequence of steps.

    Attributes:
        changes: Of the weighted sum, at each of `both_sides(steps)`. Empty for a direction that
            was measured before the weights were known.
        slopes: Of each output, or of their weighted sum alone.
    """

    probe: Probe
    steps: np.ndarray
    changes: np.ndarray
    slopes: Slopes
    comparison: Comparison

    def error_by_step(self, scale: float) -> tuple[tuple[float, float], ...]:
        """Each step with the gap of its plain central difference, relative to `scale`."""
        up, down = np.split(self.changes, 2)
        gaps = np.abs((up - down) / (2 * self.steps) - self.comparison.analytic) / (scale or 1.0)
        return tuple(zip(self.steps.tolist(), gaps.tolist(), strict=True))

    # The rest is for a reading of the sum. The steps that suit a whole direction suit its parts, so
    # a bisection can measure each part cheaply.

    @property
    def best_steps(self) -> np.ndarray:
        """The three steps that gave the slope."""
        return self.steps[self.slopes.best[0] :][:3]

    @property
    def step(self) -> float:
        """The finest of them, where a single central difference is most accurate."""
        return float(self.best_steps[2])

    @cached_property
    def one_step_bound(self) -> float:
        """The error bound of a single central difference at that step."""
        truncation = abs(self.probe.central(self.step)[0] - self.comparison.numeric)
        return self.comparison.bound + NOISE_SAFETY_FACTOR * truncation

    def at_one_step(self, part: Probe) -> Comparison:
        """A part of the direction by one difference. Its bound spans the one-sided slopes."""
        numeric, bend = part.central(self.step)
        # The curvature is quoted for the leaf's own direction, without its factor.
        real_bend = max(bend - 2 * self.comparison.bound, 0.0)
        curvature = real_bend / self.step / max(part.direction.factors.values())
        bound = self.one_step_bound + bend
        return Comparison(part.total.slope, numeric, bound, part.total.size, curvature)
