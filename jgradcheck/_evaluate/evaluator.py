"""One interface to every faithful way of evaluating a function and its derivative."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.leaves import Direction, Leaves
from jgradcheck._numerics.comparison import Distance, norm
from jgradcheck._numerics.dataflow import FLOAT64, Dataflow
from jgradcheck._numerics.directions import median, relative_scale, signed
from jgradcheck._problem.vectors import Layout, to_host, to_vector
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import interruptible

# A tie of three is resolved the same way at eight random neighbours once in thousands of times.
NEIGHBOURS = 8
# Some dozens of units in float64's last place: it breaks ties, and leaves smooth slopes alone.
NUDGE = 2.0**-46
# A nudge moves a smooth gradient this much only if its condition number is in the millions.
_UNSTEADY = 2.0**-24


@dataclass(frozen=True)
class Setting:
    """What all the evaluators of one function, at one point and in one mode, have in common."""

    xs: Sequence[jax.Array]
    outputs: Layout
    mode: str
    meter: Meter
    seed: int
    weights: np.ndarray  # A plain random cotangent, such as a user's program would give.
    max_memory: int | None
    linear: bool  # Differences are of a tangent map: only the point itself matters.


class Evaluator(ABC):
    """Values and derivatives near a point, as host vectors.

    Attributes:
        widened: Whether it computes in float64, or in the user's dtypes.
        device: Where it runs; None for where the arguments are.
        paths: What each leaf meets on its way to the outputs.
        leaves: The arrays that it runs on. Evaluators of one precision may share them.
    """

    def __init__(self, setting: Setting, paths: Sequence[Dataflow], *, widened: bool, device: Any):
        self.setting, self.flows, self.widened, self.device = setting, paths, widened, device
        self.xs, self.outputs, self.weights = setting.xs, setting.outputs, setting.weights
        self.meter, self.reverse = setting.meter, setting.mode == "rev"
        self.leaves = Leaves(setting.xs, setting.seed, widened=widened, device=device)
        self.large, self.precision = self.leaves.large, self.leaves.precision
        self._pulled: tuple[np.ndarray, Derived] | None = None
        self._neighbours: dict[tuple[int, float], list[jax.Array]] = {}

    @abstractmethod
    def _values(self, leaf: int, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The outputs, or the surrogate's, one row for each step."""

    @abstractmethod
    def _base(self) -> np.ndarray:
        """The same for no step at all."""

    @abstractmethod
    def _plain_values(self) -> Sequence[Any]:
        """The function's own outputs at the point, whether or not it has a surrogate."""

    @abstractmethod
    def _derive(self, point: Sequence[Any], seeds: Sequence[Any]) -> Sequence[Any]:
        """The outputs as autodiff computes them, followed by the derivatives."""

    def noise(self, leaf: int) -> float:
        """The unit roundoff of the values along this leaf."""
        return self.flows[leaf].opaque if self.widened else self.flows[leaf].working

    def derivative_noise(self, leaf: int) -> float:
        path = self.flows[leaf]
        return path.opaque_in_derivative if self.widened else max(path.working, FLOAT64)

    def along(self, leaf: int, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The outputs at `x + step * direction`, one row for each step. NaN outside the domain."""
        with self.precision():
            return self._values(leaf, direction, steps)

    @cached_property
    def base(self) -> np.ndarray:
        """The outputs at the point, rounded exactly as those near it are."""
        with self.precision():
            return self._base()

    def unreached(self, leaf: int) -> list[slice]:
        """The outputs that are known not to depend on a leaf. Their slopes are zero, exactly."""
        return []

    def noise_floor(self, leaf: int) -> np.ndarray:
        """The least noise in each output. A small one may be a difference of typical ones."""
        floor = np.zeros(self.outputs.size)
        for span in self.outputs.spans:
            floor[span] = self.noise(leaf) * median(np.abs(self.base[span]), default=0.0)
        return floor

    @property
    def dithered(self) -> "Evaluator | None":
        """The same with rounding errors at the inputs of its islands, if it can have those."""
        return None

    def plain_values(self) -> np.ndarray:
        self.meter.count(1)
        with self.precision(), interruptible():
            return self.outputs.pack(self._plain_values())

    def pull(self, weights: np.ndarray, point: Sequence[Any] | None = None) -> "Derived":
        """Reverse mode: the gradient of `weights @ outputs`."""
        return self._derived(point, self.cotangents(weights))

    def cotangents(self, weights: np.ndarray) -> list[np.ndarray]:
        dtypes = [self.leaves.dtype(y.dtype) for y in self.outputs.arrays]
        return self.outputs.cotangents(weights, dtypes)

    def pulled(self, weights: np.ndarray) -> "Derived":
        """The same at the point. The last one is kept, since many leaves may ask for it."""
        if self._pulled is None or self._pulled[0] is not weights:
            if weights is self.weights or np.array_equal(weights, self.weights):
                return self.at_point
            self._pulled = None  # Two may not fit.
            self._pulled = weights, self.pull(weights)
        return self._pulled[1]

    def push(self, directions: Mapping[int, Any], point: Sequence[Any] | None = None) -> "Derived":
        """Forward mode: the outputs' slopes along `directions`, one for each leaf that moves."""
        with self.precision():
            dtypes = [self.leaves.dtype(x.dtype) for x in self.xs]
            return self._derived(point, self.leaves.spread(directions, dtypes))

    def _derived(self, point: Sequence[Any] | None, seeds: Sequence[Any]) -> "Derived":
        self.meter.count(1)
        with self.precision(), interruptible():
            results = jax.block_until_ready(self._derive(point or self.leaves.point, seeds))
        count = len(self.outputs.arrays)
        return Derived(self.outputs, results[:count], results[count:])

    def rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.setting.seed, *purpose])

    def scale(self, leaf: int) -> np.ndarray:
        return relative_scale(to_host(self.xs[leaf]))

    def plain_direction(self, leaf: int) -> np.ndarray:
        """The tangent that plays the part of `weights` in forward mode."""
        scale = self.scale(leaf)
        return scale * signed(self.rng(0, leaf), scale.size)

    def run(self, point: Sequence[Any] | None = None) -> "Derived":
        """Autodiff with the plain cotangent, or the plain tangents of all leaves at once."""
        if self.reverse:
            return self.pull(self.weights, point)
        if self.setting.mode == "values":
            return self._derived(point, [])
        return self.push({leaf: self.plain_direction(leaf) for leaf in range(len(self.xs))}, point)

    @cached_property
    def at_point(self) -> "Derived":
        return self.run()

    @cached_property
    def _outputs_at_point(self) -> Sequence[Any]:
        return self.at_point.outputs

    @property
    def values(self) -> np.ndarray:
        """The outputs at the point, as autodiff computes them."""
        return self.outputs.pack(self._outputs_at_point)

    @cached_property
    def finite(self) -> np.ndarray:
        return np.isfinite(self.values)

    def forget_gradient(self) -> None:
        """On a large input, make room. The gradient is computed again if it is needed again."""
        if self.large:
            _ = self._outputs_at_point
            vars(self).pop("at_point", None)

    def derivative(self, leaf: int, point: Sequence[Any] | None = None) -> np.ndarray:
        """One leaf's gradient for the plain cotangent, or the outputs' tangent for its own."""
        if self.reverse:
            return (self.run(point) if point else self.at_point).gradient(leaf)
        tangent = self.push({leaf: self.plain_direction(leaf)}, point).tangent()
        return np.where(self.weights != 0, tangent, 0.0)

    def distance(self, leaf: int, other: "Evaluator") -> Distance | None:
        """From a leaf's gradient to another evaluator's, without bringing either to the host.

        None for a small input, in forward mode, and where some entry is not finite.
        """
        if not (self.large and self.reverse):
            return None
        found = self.leaves.distance(other.at_point.array(leaf), self.at_point.array(leaf))
        return found if math.isfinite(found.gap + found.size) else None

    def neighbours(self, step: float, count: int = NEIGHBOURS) -> Iterator[list[jax.Array]]:
        """Points a relative `step` away in every leaf, in opposite pairs.

        The first pair moves all entries the same way, which some kinks need in order to show.
        On a large input, each point takes over the memory of the one before it.
        """
        point: list[Any] = [None] * len(self.xs)
        for k in range(count):
            if (k, step) in self._neighbours:
                yield self._neighbours[k, step]
                continue
            direction = Direction((1, k // 2), weighted=False)
            guide, signed_step = np.float32(1) if k < 2 else None, -step if k % 2 else step
            point = [
                self.leaves.moved(
                    leaf, self.leaves.drawn(direction, leaf, guide), signed_step, spent
                )
                for leaf, spent in enumerate(point)
            ]
            if not self.large:
                self._neighbours[k, step] = point
            yield point

    @cached_property
    def wobbles(self) -> list[Distance]:
        """For each leaf, the furthest that the gradient moves when the point is nudged."""
        here, leaves = self.at_point, range(len(self.xs))
        runs = []
        for point in self.neighbours(NUDGE):
            near = self.run(point)
            runs.append(
                [
                    astuple(self.leaves.distance(near.array(leaf), here.array(leaf)))
                    for leaf in leaves
                ]
            )
            del near  # Two gradients may not fit beside the point's own.
        return [Distance(*furthest) for furthest in np.max(runs, axis=0).tolist()]

    def _is_clear_of_ties(self) -> bool:
        """Whether it is known, at less cost than `wobbles`, that no branch changes nearby."""
        return False

    @cached_property
    def unsteady(self) -> set[int]:
        """The leaves whose derivative changes abruptly next to the point.

        One-sided slopes miss a kink that is odd, like a median's, or that opens only when several
        entries move together. Autodiff itself shows those, in a few runs for all leaves.
        """
        watched = {leaf for leaf, path in enumerate(self.flows) if path.piecewise}
        if self.setting.linear or not self.widened or not watched:
            return set()
        if self.reverse and self._is_clear_of_ties():
            return set()
        if self.reverse:
            return {leaf for leaf in watched if not self.wobbles[leaf].is_within(_UNSTEADY)}
        here = self.at_point.tangent()
        gaps = (norm(self.run(point).tangent() - here) for point in self.neighbours(NUDGE))
        return set() if all(gap <= _UNSTEADY * norm(here) for gap in gaps) else watched


@dataclass(frozen=True)
class Derived:
    """One run of autodiff. Its arrays stay on the device until they are asked for."""

    _layout: Layout
    outputs: Sequence[Any]
    _derivatives: Sequence[Any]

    def values(self) -> np.ndarray:
        return self._layout.pack(self.outputs)

    def array(self, leaf: int) -> Any:
        """A leaf's gradient where it is, in JAX's convention."""
        return self._derivatives[leaf]

    def gradient(self, leaf: int) -> np.ndarray:
        return to_vector(self._derivatives[leaf], conjugate=True)

    def tangent(self) -> np.ndarray:
        return self._layout.pack(self._derivatives)
