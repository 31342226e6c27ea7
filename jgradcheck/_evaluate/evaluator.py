"""One interface to every faithful way of evaluating a function and its derivative."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._numerics.comparison import Distance, finite_sizes, norm
from jgradcheck._numerics.directions import median, relative_scale, signed
from jgradcheck._numerics.path import FLOAT64, Path
from jgradcheck._problem.vectors import Layout, from_vector, place, to_host, to_vector
from jgradcheck._program.trace import x64_enabled
from jgradcheck._program.widen import wide
from jgradcheck._runtime.progress import Meter

# A tie of three is resolved the same way at eight random neighbours once in thousands of times.
NEIGHBOURS = 8
# Some dozens of units in float64's last place: it breaks ties, and leaves smooth slopes alone.
NUDGE = 2.0**-46
# A nudge moves a smooth gradient this much only if its condition number is in the millions.
_UNSTEADY = 2.0**-24
_SQUARABLE = 1e-140  # The squares of smaller numbers, and of their gaps, leave float64's range.


@dataclass(frozen=True)
class Direction:
    """A recipe for a random direction in every leaf. Its arrays are made where they are needed.

    Attributes:
        purpose: With the check's seed, it fixes the draws.
        absolute: Whether tiny entries move as much as the others, and not by their own size.
        weighted: Whether each leaf has a random factor of its own, so that errors cannot cancel.
    """

    purpose: tuple[int, ...]
    absolute: bool = False
    weighted: bool = True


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
        large: Whether arithmetic over the leaves stays on the device.
    """

    def __init__(self, setting: Setting, paths: Sequence[Path], *, widened: bool, device: Any):
        self.setting, self.paths, self.widened, self.device = setting, paths, widened, device
        self.xs, self.outputs, self.weights = setting.xs, setting.outputs, setting.weights
        self.meter, self.reverse = setting.meter, setting.mode == "rev"
        self.large = sum(x.size for x in self.xs) > leafwise.LARGE
        self._resting: dict[int, jax.Array] = {}
        self._pulled: tuple[np.ndarray, Derived] | None = None
        self._typical: dict[int, float] = {}
        self._neighbours: dict[tuple[int, float], list[jax.Array]] = {}
        self._x64 = widened or x64_enabled()
        self._zeros: dict[tuple, list[jax.Array]] = {}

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

    def precision(self) -> AbstractContextManager[Any]:
        """The scope in which this evaluator's arrays keep their dtype."""
        return jax.enable_x64(self._x64)

    def noise(self, leaf: int) -> float:
        """The unit roundoff of the values along this leaf."""
        return self.paths[leaf].islands if self.widened else self.paths[leaf].working

    def derivative_noise(self, leaf: int) -> float:
        path = self.paths[leaf]
        return path.backward_islands if self.widened else max(path.working, FLOAT64)

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype) if self.widened else dtype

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

    def plain_values(self) -> np.ndarray:
        self.meter.count(1)
        with self.precision():
            return self.outputs.pack(self._plain_values())

    def pull(self, weights: np.ndarray, point: Sequence[Any] | None = None) -> "Derived":
        """Reverse mode: the gradient of `weights @ outputs`."""
        outputs = self.outputs
        seeds = outputs.cotangents(weights, [self.dtype(y.dtype) for y in outputs.arrays])
        return self._derived(point, seeds)

    def pulled(self, weights: np.ndarray) -> "Derived":
        """The same at the point. The last one is kept, since many leaves may ask for it."""
        if weights is self.weights or np.array_equal(weights, self.weights):
            return self.at_point
        if self._pulled is None or self._pulled[0] is not weights:
            self._pulled = None  # Two may not fit.
            self._pulled = weights, self.pull(weights)
        return self._pulled[1]

    def push(self, directions: Mapping[int, Any], point: Sequence[Any] | None = None) -> "Derived":
        """Forward mode: the outputs' slopes along `directions`, one for each leaf that moves."""
        with self.precision():
            dtypes = [self.dtype(x.dtype) for x in self.xs]
            return self._derived(point, self.spread(directions, dtypes))

    def _derived(self, point: Sequence[Any] | None, seeds: Sequence[Any]) -> "Derived":
        self.meter.count(1)
        with self.precision():
            results = jax.block_until_ready(self._derive(point or self.point, seeds))
        count = len(self.outputs.arrays)
        return Derived(self.outputs, results[:count], results[count:])

    def leafwise(self, fn: Callable[..., Any], *args: Any) -> Any:
        """One of the functions of `leafwise`, in the place that suits the input's size."""
        with self.precision():
            if not self.large:
                return leafwise.on_host(fn, *args)
            return leafwise.on_device(fn, *map(self._here, args))

    def _here(self, value: Any) -> Any:
        if self.device is None or not isinstance(value, jax.Array):
            return value
        return jax.device_put(value, self.device)

    def sums(self, fn: Callable[..., Any], *args: Any) -> list[float]:
        """The same for a function that gives scalars."""
        return [float(to_host(total)) for total in self.leafwise(fn, *args)]

    @property
    def point(self) -> list[jax.Array]:
        return [self.resting(leaf) for leaf in range(len(self.xs))]

    def resting(self, leaf: int) -> jax.Array:
        """A leaf as it is at the point, in this evaluator's dtype."""
        if not self.widened:
            return self.xs[leaf]
        if leaf not in self._resting:
            self._resting[leaf] = self.placed(leaf, self.leafwise(leafwise.widened, self.xs[leaf]))
        return self._resting[leaf]

    def share_point(self, other: "Evaluator") -> None:
        """Use the widened leaves of another evaluator, and not copies of them."""
        self._resting = other._resting

    def moved(self, leaf: int, direction: Any, step: float, spent: Any = None) -> jax.Array:
        """A leaf after a step. `spent` is an earlier result, which is of no further use."""
        x = self.xs[leaf]
        if self.large:  # The moved leaf takes the room of the resting one, which is easily remade.
            self._resting.pop(leaf, None)
        exact_step = np.asarray(step, self.dtype(x.dtype))
        return self.placed(leaf, self.leafwise(leafwise.moved, x, direction, exact_step, spent))

    def placed(self, leaf: int, values: Any, dtype: Any = None) -> jax.Array:
        """A device array that can stand in for a leaf: from its reals, or from an array like it."""
        x = self.xs[leaf]
        dtype = dtype or self.dtype(x.dtype)
        with self.precision():
            if isinstance(values, jax.Array):
                return values if values.dtype == dtype else values.astype(dtype)
            if np.iscomplexobj(values):
                values = to_vector(values)
            return place(from_vector(np.asarray(values), x.shape, dtype), x, self.device)

    def spread(self, directions: Mapping[int, Any], dtypes: Sequence[Any]) -> list[jax.Array]:
        """An array for every leaf: its direction, or zeros shared among leaves of one layout."""
        if tuple(dtypes) not in self._zeros:
            layouts = [
                (x.shape, d, x.sharding, x.committed) for x, d in zip(self.xs, dtypes, strict=True)
            ]
            examples = dict(zip(layouts, self.xs, strict=True))
            shared = {key: place(np.zeros(*key[:2]), x, self.device) for key, x in examples.items()}
            self._zeros[tuple(dtypes)] = [shared[key] for key in layouts]
        arrays = list(self._zeros[tuple(dtypes)])
        for leaf, direction in directions.items():
            arrays[leaf] = self.placed(leaf, direction, dtypes[leaf])
        return arrays

    def rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.setting.seed, *purpose])

    def scale(self, leaf: int) -> np.ndarray:
        return relative_scale(to_host(self.xs[leaf]))

    def typical(self, leaf: int) -> float:
        """About the geometric mean of a leaf's sizes. Unlike a median, it needs no sorting."""
        if leaf not in self._typical:
            total, count = self.sums(leafwise.exponents, self.xs[leaf])
            self._typical[leaf] = 2.0 ** (total / count) if count else 1.0
        return self._typical[leaf]

    def drawn(self, direction: Direction, leaf: int, guide: Any = None) -> Any:
        """One leaf's part of a direction. With a gradient as `guide`, its terms have one sign."""
        rng, typical = self.rng(*direction.purpose, leaf), self.typical(leaf)
        key = rng.integers(2**32, dtype=np.uint32)
        weight = float(signed(rng, 1)[0]) if direction.weighted else 1.0
        least = max(typical, 1.0) if direction.absolute else 0.0
        return self.leafwise(leafwise.drawn, self.xs[leaf], key, typical, least, weight, guide)

    def distance(self, leaf: int, found: "Derived", true: "Derived") -> Distance:
        """Between two gradients of a leaf. `true` is this evaluator's."""
        *squares, total = self.sums(leafwise.distances, found.array(leaf), true.array(leaf))
        return Distance(*(math.nan if 0 < total < _SQUARABLE else x**0.5 for x in squares))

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

    def forget_gradient(self) -> None:
        """On a large input, make room. The gradient is computed again if it is needed again."""
        if self.large and self._outputs_at_point:
            vars(self).pop("at_point", None)

    def derivative(self, leaf: int, point: Sequence[Any] | None = None) -> np.ndarray:
        """One leaf's gradient for the plain cotangent, or the outputs' tangent for its own."""
        if self.reverse:
            return (self.run(point) if point else self.at_point).gradient(leaf)
        tangent = self.push({leaf: self.plain_direction(leaf)}, point).tangent()
        return np.where(self.weights != 0, tangent, 0.0)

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
                self.moved(leaf, self.drawn(direction, leaf, guide), signed_step, spent)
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
            runs.append([astuple(self.distance(leaf, near, here)) for leaf in leaves])
            del near  # Two gradients may not fit beside the point's own.
        return [Distance(*furthest) for furthest in np.max(runs, axis=0).tolist()]

    @cached_property
    def least_slope(self) -> float:
        """Under the plain weights: a relative slope that even a step of 1 loses in rounding."""
        return FLOAT64 * norm(finite_sizes(self.base) * self.weights)

    @cached_property
    def unsteady(self) -> set[int]:
        """The leaves whose derivative changes abruptly next to the point.

        One-sided slopes miss a kink that is odd, like a median's, or that opens only when several
        entries move together. Autodiff itself shows those, in a few runs for all leaves.
        """
        watched = {leaf for leaf, path in enumerate(self.paths) if path.piecewise}
        if self.setting.linear or not self.widened or not watched:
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
