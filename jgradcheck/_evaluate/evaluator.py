"""One interface to every faithful way of evaluating a function and its derivative."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._numerics.comparison import norm
from jgradcheck._numerics.directions import median, relative_scale, signed
from jgradcheck._numerics.path import FLOAT64, Path
from jgradcheck._problem.vectors import Layout, from_vector, place, to_host, to_vector
from jgradcheck._program.trace import x64_enabled
from jgradcheck._program.widen import wide

# A tie of three is resolved the same way at eight random neighbours once in thousands of times.
NEIGHBOURS = 8
# Some dozens of units in float64's last place: it breaks ties, and leaves smooth slopes alone.
NUDGE = 2.0**-46
# A nudge moves a smooth gradient this much only if its condition number is in the millions.
_UNSTEADY = 2.0**-24
_KEPT_ENTRIES = 2**20  # The neighbours of a point this small are kept, not made again.


@dataclass
class Meter:
    """Counts calls of the function."""

    evaluations: int = 0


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
    """

    def __init__(self, setting: Setting, paths: Sequence[Path], *, widened: bool, device: Any):
        self.setting, self.paths, self.widened, self.device = setting, paths, widened, device
        self.xs, self.outputs, self.weights = setting.xs, setting.outputs, setting.weights
        self.meter, self.reverse = setting.meter, setting.mode == "rev"
        self._neighbours: dict[tuple[int, float], list[jax.Array]] = {}
        self._x64 = widened or x64_enabled()
        self._zeros: dict[tuple, list[jax.Array]] = {}

    @abstractmethod
    def _values(self, leaf: int, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The outputs, or the surrogate's, one row for each step."""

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
        self.meter.evaluations += len(steps)
        with self.precision():
            return self._values(leaf, direction, steps)

    @cached_property
    def base(self) -> np.ndarray:
        """The outputs at the point, rounded exactly as those near it are."""
        nowhere = np.zeros(to_vector(self.xs[0]).size, np.float32)
        return self.along(0, nowhere, np.zeros(1))[0]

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
        self.meter.evaluations += 1
        with self.precision():
            return self.outputs.pack(self._plain_values())

    def pull(self, weights: np.ndarray, point: Sequence[Any] | None = None) -> "Derived":
        """Reverse mode: the gradient of `weights @ outputs`."""
        outputs = self.outputs
        seeds = outputs.cotangents(weights, [self.dtype(y.dtype) for y in outputs.arrays])
        return self._derived(point, seeds)

    def push(
        self, directions: Mapping[int, np.ndarray], point: Sequence[Any] | None = None
    ) -> "Derived":
        """Forward mode: the outputs' slopes along `directions`, one for each leaf that moves."""
        with self.precision():
            dtypes = [self.dtype(x.dtype) for x in self.xs]
            return self._derived(point, self.spread(directions, dtypes))

    def _derived(self, point: Sequence[Any] | None, seeds: Sequence[Any]) -> "Derived":
        self.meter.evaluations += 1
        with self.precision():
            results = jax.block_until_ready(self._derive(point or self.point, seeds))
        count = len(self.outputs.arrays)
        return Derived(self.outputs, results[:count], results[count:])

    @cached_property
    def point(self) -> list[jax.Array]:
        if not self.widened:
            return list(self.xs)
        with jax.enable_x64(True):
            return [place(to_host(x).astype(wide(x.dtype)), x, self.device) for x in self.xs]

    def placed(self, leaf: int, vector: np.ndarray, dtype: Any = None) -> jax.Array:
        """A host vector as a device array that can stand in for a leaf."""
        x = self.xs[leaf]
        with self.precision():
            return place(from_vector(vector, x.shape, dtype or self.dtype(x.dtype)), x, self.device)

    def spread(
        self, directions: Mapping[int, np.ndarray], dtypes: Sequence[Any]
    ) -> list[jax.Array]:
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

    def derivative(self, leaf: int, point: Sequence[Any] | None = None) -> np.ndarray:
        """One leaf's gradient for the plain cotangent, or the outputs' tangent for its own."""
        if self.reverse:
            return (self.run(point) if point else self.at_point).gradient(leaf)
        tangent = self.push({leaf: self.plain_direction(leaf)}, point).tangent()
        return np.where(self.weights != 0, tangent, 0.0)

    def neighbours(self, step: float, count: int = NEIGHBOURS) -> Iterator[list[jax.Array]]:
        """Points a relative `step` away in every leaf, in opposite pairs.

        The first pair moves all entries the same way, which some kinks need in order to show.
        """
        for k in range(count):
            point = self._neighbours.get((k, step)) or [
                self._nudged(leaf, k, step) for leaf in range(len(self.xs))
            ]
            if sum(x.size for x in self.xs) <= _KEPT_ENTRIES:
                self._neighbours[k, step] = point
            yield point

    def _nudged(self, leaf: int, k: int, step: float) -> jax.Array:
        scale = self.scale(leaf)
        direction = signed(self.rng(1, leaf, k // 2), scale.size)
        moved = np.multiply(np.abs(direction) if k < 2 else direction, scale, dtype=np.float64)
        moved *= -step if k % 2 else step
        moved += to_vector(self.xs[leaf])
        return self.placed(leaf, moved)

    @cached_property
    def unsteady(self) -> set[int]:
        """The leaves whose derivative changes abruptly next to the point.

        One-sided slopes miss a kink that is odd, like a median's, or that opens only when several
        entries move together. Autodiff itself shows those, in a few runs for all leaves.
        """
        if self.setting.linear or not self.widened:
            return set()
        watched = {leaf for leaf, path in enumerate(self.paths) if path.piecewise}
        steady, here = watched, self.at_point
        for point in self.neighbours(NUDGE) if watched else ():
            near = self.run(point)
            if self.reverse:
                steady = {i for i in steady if _steady(near.gradient(i), here.gradient(i))}
            elif not _steady(near.tangent(), here.tangent()):
                return watched
            del near, point
        return watched - steady


def _steady(near: np.ndarray, here: np.ndarray) -> bool:
    return norm(near - here) <= _UNSTEADY * norm(here)


@dataclass(frozen=True)
class Derived:
    """One run of autodiff. Its arrays stay on the device until they are asked for."""

    _layout: Layout
    _outputs: Sequence[Any]
    _derivatives: Sequence[Any]

    def values(self) -> np.ndarray:
        return self._layout.pack(self._outputs)

    def gradient(self, leaf: int) -> np.ndarray:
        return to_vector(self._derivatives[leaf], conjugate=True)

    def tangent(self) -> np.ndarray:
        return self._layout.pack(self._derivatives)
