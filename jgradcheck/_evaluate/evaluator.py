"""One interface to the values and the claimed derivative, whatever the precision."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.leafwise import HUGE, POSITIVE
from jgradcheck._evaluate.leaves import AT_REST, Direction, Leaves, Stream
from jgradcheck._judge.thresholds import MAX_CHANGE_OF_SMOOTH_GRADIENT
from jgradcheck._numerics.arrays import changes, masked_product, median, norm
from jgradcheck._numerics.comparison import Distance
from jgradcheck._numerics.dataflow import Dataflow
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import Layout, to_vector
from jgradcheck._program.interpreters.widen import Dithered, Perturbed, Widened
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import interruptible

# A tie of three is resolved the same way at eight random neighbours once in thousands of times.
NEIGHBOURS = 8
# Some dozens of units in float64's last place: it breaks ties, and leaves smooth slopes alone.
NUDGE = 2.0**-46

Point = Sequence[Any]  # An array for each leaf. Empty for the point of the check itself.


@dataclass(frozen=True)
class Setting:
    """What all the evaluators of one function, at one point and in one mode, have in common."""

    problem: Problem
    mode: str  # As `differentiate` takes it. In mode "values" there is no derivative.
    options: Options
    meter: Meter
    weights: np.ndarray  # The default cotangent: random, such as a user's program might give.
    leaves: dict[tuple[bool, Any], Leaves]  # By precision and device, for evaluators to share.


@dataclass(frozen=True)
class DerivativeRun:
    """One run of the derivative. Its arrays stay on the device until they are asked for."""

    layout: Layout
    outputs: Sequence[Any]
    derivatives: Sequence[Any]  # Gradients in JAX's convention, or else tangents.

    def values(self) -> np.ndarray:
        return self.layout.pack(self.outputs)

    def gradient(self, leaf: int) -> np.ndarray:
        return to_vector(self.derivatives[leaf], conjugate=True)

    def tangent(self) -> np.ndarray:
        return self.layout.pack(self.derivatives)


class Evaluator(ABC):
    """Runs both sides of a check near the point, and gives the results as vectors on the host.

    `along` gives the values. `pull` and `push` give the claimed derivative, in reverse and in
    forward mode.

    Attributes:
        widened: Whether it computes in float64, or in the user's dtypes.
        device: Where it runs; None for where the arguments are.
        flows: What each leaf passes through on its way to the outputs.
        leaves: The arrays that it runs on.
        linear: Whether the values are those of a tangent map, so that only the point matters.
    """

    def __init__(self, setting: Setting, flows: Sequence[Dataflow], *, widened: bool, device: Any):
        self.setting, self.flows, self.widened, self.device = setting, flows, widened, device
        problem, self.seed = setting.problem, setting.options.seed
        self.xs, self.outputs, self.weights = problem.xs, problem.outputs, setting.weights
        self.meter, self.reverse = setting.meter, setting.mode == "rev"
        shared = setting.leaves
        new = partial(Leaves, self.xs, self.seed, widened=widened, device=device)
        self.leaves = shared[widened, device] = shared.get((widened, device)) or new()
        self.large, self.scope = self.leaves.large, self.leaves.scope
        self.working_roundoff = max(flow.working for flow in flows)
        self.linear = problem.values.is_linear
        self._last_pull: tuple[np.ndarray, DerivativeRun] | None = None
        self._distances: dict[tuple[int, Evaluator], Callable[[], Distance]] = {}
        self._tangents: dict[tuple[int, int], np.ndarray] = {}
        self._neighbours: dict[tuple[int, float], Point] = {}

    @abstractmethod
    def along(self, direction: Direction, steps: np.ndarray) -> np.ndarray:
        """The values at `x + step * direction`, one row for each step. NaN outside the domain."""

    @abstractmethod
    def _call(self) -> Sequence[Any]:
        """The outputs of the function under test, even if the values come from another."""

    @abstractmethod
    def _differentiate(self, point: Point, seeds: Sequence[Any]) -> Sequence[Any]:
        """The outputs as the derivative computes them, followed by the derivatives."""

    def with_foreign_roundoffs(self, in_values: float, in_derivative: float) -> "Evaluator":
        """A copy whose foreign code is known to round more coarsely than its dtypes say."""

        def coarser(flow: Dataflow) -> Dataflow:
            either = max(flow.opaque_in_derivative, in_values, in_derivative)
            working, opaque = max(flow.working, either), max(flow.opaque, in_values)
            return replace(flow, working=working, opaque=opaque, opaque_in_derivative=either)

        other = copy.copy(self)
        other.flows = [coarser(flow) if flow.foreign else flow for flow in self.flows]
        return other

    # The values.

    @cached_property
    def base(self) -> np.ndarray:
        """The values at the point, which differences start from. They round as those near it do."""
        return self.along(AT_REST, np.zeros(1))[0]

    def weighted_changes(self, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each row of values, the change of `weights @ values` from the point."""
        used = slice(None) if weights.all() else weights != 0
        return np.array([changes(row[used], self.base[used]) @ weights[used] for row in rows])

    def sum_along(self, direction: Direction, steps: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The same after each step."""
        return self.weighted_changes(self.along(direction, steps), weights)

    def value_roundoff(self, leaf: int) -> float:
        """The unit roundoff of the values that depend on a leaf."""
        return self.flows[leaf].opaque if self.widened else self.flows[leaf].working

    def noise_floor(self, roundoff: float) -> np.ndarray:
        """The least noise in each output. A small one may be a difference of typical ones."""
        floor = np.zeros(self.outputs.size)
        for span in self.outputs.spans:
            floor[span] = roundoff * median(np.abs(self.base[span]), default=0.0)
        return floor

    def independent_outputs(self, leaves: Sequence[int]) -> list[slice]:
        """The outputs that are known not to depend on some leaves. Their slopes are exactly 0."""
        return []

    def called_values(self) -> np.ndarray:
        """From a plain call of the function under test."""
        self.meter.count(1)
        with self.scope(), interruptible():
            return self.outputs.pack(self._call())

    # The claimed derivative.

    def derivative_roundoff(self, leaf: int) -> float:
        flow = self.flows[leaf]
        return flow.opaque_in_derivative if self.widened else flow.working

    def cotangents(self, weights: np.ndarray) -> list[np.ndarray]:
        dtypes = [self.leaves.dtype(y.dtype) for y in self.outputs.arrays]
        return self.outputs.cotangents(weights, dtypes)

    def pull(self, weights: np.ndarray, point: Point = ()) -> DerivativeRun:
        """Reverse mode: the gradient of `weights @ outputs`."""
        return self._run_derivative(point, self.cotangents(weights))

    def pulled(self, weights: np.ndarray) -> DerivativeRun:
        """The same at the point. The last result is kept, since many leaves may ask for it."""
        if self._last_pull is None or self._last_pull[0] is not weights:
            if weights is self.weights or np.array_equal(weights, self.weights):
                return self.at_point
            self._last_pull = None  # Two gradients may not fit in memory.
            self._last_pull = weights, self.pull(weights)
        return self._last_pull[1]

    def tangent_dtype(self, dtype: Any) -> Any:
        return self.leaves.dtype(dtype)

    def push(self, tangents: Mapping[int, Any], point: Point = ()) -> DerivativeRun:
        """Forward mode: the outputs' slopes, for a tangent of each leaf that moves."""
        dtypes = [self.tangent_dtype(x.dtype) for x in self.xs]
        with self.scope():
            return self._run_derivative(point, self.leaves.with_zeros(tangents, dtypes))

    def terms(self, leaf: int, vector: Any, weights: np.ndarray, point: Point = ()) -> np.ndarray:
        """The claimed slope of `weights @ outputs` along a vector in one leaf, before summing.

        There is a term for each entry in reverse mode, and for each output in forward mode.
        """
        if self.reverse:
            run = self.pull(weights, point) if point else self.pulled(weights)
            return masked_product(run.gradient(leaf), vector)
        return masked_product(self.push({leaf: vector}, point).tangent(), weights)

    def _run_derivative(self, point: Point, seeds: Sequence[Any]) -> DerivativeRun:
        self.meter.count(1)
        with self.scope(), interruptible():
            results = jax.block_until_ready(self._differentiate(point, seeds))
        count = len(self.outputs.arrays)
        return DerivativeRun(self.outputs, results[:count], results[count:])

    def in_order(self, leaves: Iterable[int]) -> list[int]:
        """Some leaves, in the order in which their gradients are cheapest to ask for."""
        return list(leaves)

    def default_tangent(self, leaf: int, draw: int = 0) -> Any:
        """It is to forward mode what `weights` is to reverse mode. Each `draw` gives another."""
        return self.leaves.draw(leaf, [Stream.OTHER_TANGENT, draw] if draw else [Stream.TANGENT])

    def run(self, point: Point = ()) -> DerivativeRun:
        """The derivative for the default cotangent, or the default tangents of all leaves."""
        if self.reverse:
            return self.pull(self.weights, point)
        if self.setting.mode == "values":
            return self._run_derivative(point, [])
        return self.push({leaf: self.default_tangent(leaf) for leaf in range(len(self.xs))}, point)

    @cached_property
    def at_point(self) -> DerivativeRun:
        return self.run()

    @property
    def values_with_derivative(self) -> np.ndarray:
        """The outputs at the point as the derivative computes them. `base` may differ."""
        return self.outputs.pack(self.at_point.outputs)

    @cached_property
    def finite(self) -> np.ndarray:
        return np.isfinite(self.values_with_derivative)

    def derivative(self, leaf: int, point: Point = (), draw: int = 0) -> np.ndarray:
        """One leaf's gradient for the default cotangent, or the outputs' tangent for its own."""
        if self.reverse:
            return (self.run(point) if point else self.at_point).gradient(leaf)
        return np.where(self.weights != 0, self.tangent(leaf, point, draw), 0.0)

    def tangent(self, leaf: int, point: Point = (), draw: int = 0) -> np.ndarray:
        """Forward mode along one leaf's default tangent. It is kept unless the outputs are many."""
        if not point and (leaf, draw) in self._tangents:
            return self._tangents[leaf, draw]
        tangent = self.push({leaf: self.default_tangent(leaf, draw)}, point).tangent()
        if not point and tangent.size * len(self.xs) <= HUGE:
            self._tangents[leaf, draw] = tangent
        return tangent

    def distance(self, leaf: int, other: "Evaluator") -> Distance | None:
        """From a leaf's gradient to another evaluator's, without bringing either to the host.

        None for a small input, in forward mode, and where some entry is not finite.
        """
        self.start_distance(leaf, other)
        found = self._distances.get((leaf, other), lambda: None)()
        return found if found and np.isfinite(found.gap + found.size) else None

    def start_distance(self, leaf: int, other: "Evaluator") -> None:
        """Set the device to work on it, while the leaf's gradient is at hand."""
        if self.large and self.reverse and (leaf, other) not in self._distances:
            gradients = (side.at_point.derivatives[leaf] for side in (other, self))
            self._distances[leaf, other] = self.leaves.start_distance(leaf, *gradients)

    # The claimed derivative next to the point.

    def neighbours(self, step: float, count: int = NEIGHBOURS) -> Iterator[Point]:
        """Points a relative `step` away in every leaf, in opposite pairs."""
        for k in range(count):
            if (k, step) not in self._neighbours:
                point = self.leaves.at(self.towards_neighbours(k // 2), -step if k % 2 else step)
                self._neighbours[k, step] = point if self.large else list(point)
            yield self._neighbours[k, step]

    def towards_neighbours(self, pair: int) -> Direction:
        """The first pair moves all entries the same way, which some kinks need in order to show."""
        signs = None if pair else POSITIVE
        draw = partial(self.leaves.draw, purpose=[Stream.NEIGHBOUR, pair], signs=signs)
        return Direction(draw, dict.fromkeys(range(len(self.xs)), 1.0))

    @cached_property
    def gradient_scatter(self) -> list[Distance]:
        """For each leaf, the furthest that the gradient moves when the point is nudged."""
        here, furthest = self.at_point.derivatives, np.zeros((len(self.xs), 4))
        for point in self.neighbours(NUDGE):
            near = self.run(point).derivatives
            for leaf in self.in_order(range(len(self.xs))):
                distance = self.leaves.start_distance(leaf, near[leaf], here[leaf])()
                furthest[leaf] = np.maximum(furthest[leaf], astuple(distance))
            del near  # The next gradient may need its memory.
        return [Distance(*row) for row in furthest.tolist()]

    @cached_property
    def kink_count(self) -> int:
        """About how many kinks the function has, as far as that is known."""
        return 0

    def _is_clear_of_ties(self) -> bool:
        """Whether a cheaper test than `gradient_scatter` shows that no branch changes nearby."""
        return False

    @cached_property
    def discontinuous(self) -> set[int]:
        """The leaves whose claimed derivative changes abruptly next to the point.

        One-sided slopes miss a kink that is odd, like a median's, or that opens only when several
        entries move together. The derivative itself shows those, in a few runs for all leaves.
        """
        watched = {leaf for leaf, flow in enumerate(self.flows) if flow.piecewise}
        if self.linear or not self.widened or not watched:
            return set()
        limit = MAX_CHANGE_OF_SMOOTH_GRADIENT
        if not self.reverse:
            here = self.at_point.tangent()
            gaps = (norm(self.run(point).tangent() - here) for point in self.neighbours(NUDGE))
            return set() if all(gap <= limit * norm(here) for gap in gaps) else watched
        if self._is_clear_of_ties():
            return set()
        return {i for i in watched if not self.gradient_scatter[i].is_within(limit)}

    def with_interpreter(self, kind: type[Widened], *options: Any) -> "Evaluator | None":
        """A copy with another kind of float64 arithmetic. None unless this one widens a trace."""
        return None

    @cached_property
    def perturbed(self) -> "Evaluator | None":
        """A copy whose float64 roundings are `EXAGGERATION` times too large."""
        return self.with_interpreter(Perturbed)

    @cached_property
    def dithered(self) -> "Evaluator | None":
        """A copy that also adds rounding errors to the inputs of opaque operations."""
        return self.with_interpreter(Dithered)
