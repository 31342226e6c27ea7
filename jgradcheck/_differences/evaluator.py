"""One interface to every faithful way of evaluating a function and its derivative."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._differences.vectors import Layout, from_vector, place, to_host, to_vector
from jgradcheck._program.path import FLOAT64, Path
from jgradcheck._program.trace import x64_enabled
from jgradcheck._program.widen import wide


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
    max_memory: int | None = None
    linear: bool = False  # Differences are of a tangent map: only the point itself matters.


class Evaluator(ABC):
    """Values and derivatives near a point, as host vectors.

    Attributes:
        widened: Whether it computes in float64, or in the user's dtypes.
        device: Where it runs; None for where the arguments are.
        paths: What each leaf meets on its way to the outputs.
        route: Words for the report.
    """

    def __init__(
        self, setting: Setting, paths: Sequence[Path], *, widened: bool, device: Any, route: str
    ) -> None:
        self.setting, self.paths, self.route = setting, paths, route
        self.widened, self.device = widened, device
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
        self.setting.meter.evaluations += len(steps)
        with self.precision():
            return self._values(leaf, direction, steps)

    @cached_property
    def base(self) -> np.ndarray:
        """The outputs at the point, rounded exactly as those near it are."""
        return self.along(0, np.zeros(to_vector(self.setting.xs[0]).size, np.float32), np.zeros(1))[
            0
        ]

    def plain_values(self) -> np.ndarray:
        self.setting.meter.evaluations += 1
        with self.precision():
            return self.setting.outputs.pack(self._plain_values())

    def pull(self, weights: np.ndarray, point: Sequence[Any] | None = None) -> "Derived":
        """Reverse mode: the gradient of `weights @ outputs`."""
        outputs = self.setting.outputs
        seeds = outputs.cotangents(weights, [self.dtype(y.dtype) for y in outputs.arrays])
        return self._derived(point, seeds)

    def push(
        self, directions: Mapping[int, np.ndarray], point: Sequence[Any] | None = None
    ) -> "Derived":
        """Forward mode: the outputs' slopes along `directions`, one for each leaf that moves."""
        with self.precision():
            dtypes = [self.dtype(x.dtype) for x in self.setting.xs]
            return self._derived(point, self.spread(directions, dtypes))

    def _derived(self, point: Sequence[Any] | None, seeds: Sequence[Any]) -> "Derived":
        self.setting.meter.evaluations += 1
        with self.precision():
            results = jax.block_until_ready(self._derive(point or self.point, seeds))
        count = len(self.setting.outputs.arrays)
        return Derived(self.setting.outputs, results[:count], results[count:])

    @cached_property
    def point(self) -> list[jax.Array]:
        if not self.widened:
            return list(self.setting.xs)
        with jax.enable_x64(True):
            return [
                place(to_host(x).astype(wide(x.dtype)), x, self.device) for x in self.setting.xs
            ]

    def placed(self, leaf: int, vector: np.ndarray, dtype: Any = None) -> jax.Array:
        """A host vector as a device array that can stand in for a leaf."""
        x = self.setting.xs[leaf]
        with self.precision():
            return place(from_vector(vector, x.shape, dtype or self.dtype(x.dtype)), x, self.device)

    def spread(
        self, directions: Mapping[int, np.ndarray], dtypes: Sequence[Any]
    ) -> list[jax.Array]:
        """An array for every leaf: its direction, or zeros shared among leaves of one layout."""
        if tuple(dtypes) not in self._zeros:
            layouts = [
                (x.shape, d, x.sharding, x.committed)
                for x, d in zip(self.setting.xs, dtypes, strict=True)
            ]
            examples = dict(zip(layouts, self.setting.xs, strict=True))
            shared = {key: place(np.zeros(*key[:2]), x, self.device) for key, x in examples.items()}
            self._zeros[tuple(dtypes)] = [shared[key] for key in layouts]
        arrays = list(self._zeros[tuple(dtypes)])
        for leaf, direction in directions.items():
            arrays[leaf] = self.placed(leaf, direction, dtypes[leaf])
        return arrays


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
