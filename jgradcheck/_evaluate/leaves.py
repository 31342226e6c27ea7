"""The leaves of a point at one precision: at rest, moved, and with directions through them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._numerics.comparison import Distance
from jgradcheck._numerics.directions import signed
from jgradcheck._problem.vectors import from_vector, place, to_host, to_vector
from jgradcheck._program.interpreters.widen import wide
from jgradcheck._program.transforms.hosted import off_the_mesh
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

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


class Leaves:
    """Makes the arrays that an evaluator runs on.

    Attributes:
        widened: Whether they are in float64, or in the user's dtypes.
        device: Where they are; None for where the arguments are.
        large: Whether arithmetic over them stays on the device.
    """

    def __init__(self, xs: Sequence[jax.Array], seed: int, *, widened: bool, device: Any) -> None:
        self.xs, self.widened, self.device = xs, widened, device
        self.large = sum(x.size for x in xs) > leafwise.LARGE
        if self.large and device is not None:  # Every step reads them there.
            self.xs = [jax.device_put(x, device) for x in xs]
        self._seed, self._x64 = seed, widened or x64_enabled()
        self._resting: dict[int, jax.Array] = {}
        self._typical: dict[int, float] = {}
        self._zeros: dict[tuple, list[jax.Array]] = {}

    @contextmanager
    def precision(self) -> Iterator[None]:
        """The scope in which the arrays keep their dtype and their device."""
        with enable_x64(self._x64), off_the_mesh(self.device):
            yield

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype) if self.widened else dtype

    def apply(self, fn: Callable[..., Any], *args: Any) -> Any:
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
        return [float(to_host(total)) for total in self.apply(fn, *args)]

    @property
    def point(self) -> list[jax.Array]:
        return [self.resting(leaf) for leaf in range(len(self.xs))]

    def resting(self, leaf: int) -> jax.Array:
        """A leaf as it is at the point, in these dtypes."""
        if not self.widened:
            return self.xs[leaf]
        if leaf not in self._resting:
            self._resting[leaf] = self.placed(leaf, self.apply(leafwise.widened, self.xs[leaf]))
        return self._resting[leaf]

    def moved(self, leaf: int, direction: Any, step: float, spent: Any = None) -> jax.Array:
        """A leaf after a step. `spent` is an earlier result, which is of no further use."""
        x = self.xs[leaf]
        if self.large:  # The moved leaf takes the room of the resting one, which is easily remade.
            self._resting.pop(leaf, None)
        exact_step = np.asarray(step, self.dtype(x.dtype))
        return self.placed(leaf, self.apply(leafwise.moved, x, direction, exact_step, spent))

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

    def typical(self, leaf: int) -> float:
        """About the geometric mean of a leaf's sizes. Unlike a median, it needs no sorting."""
        if leaf not in self._typical:
            total, count = self.sums(leafwise.exponents, self.xs[leaf])
            self._typical[leaf] = 2.0 ** (total / count) if count else 1.0
        return self._typical[leaf]

    def drawn(self, direction: Direction, leaf: int, guide: Any = None) -> Any:
        """One leaf's part of a direction. With a gradient as `guide`, its terms have one sign."""
        rng = np.random.default_rng([self._seed, *direction.purpose, leaf])
        typical = self.typical(leaf)
        key = rng.integers(2**32, dtype=np.uint32)
        weight = float(signed(rng, 1)[0]) if direction.weighted else 1.0
        least = max(typical, 1.0) if direction.absolute else 0.0
        return self.apply(leafwise.drawn, self.xs[leaf], key, typical, least, weight, guide)

    def distance(self, found: Any, true: Any) -> Distance:
        """Between two gradients of a leaf, of which `true` is in these dtypes."""
        *squares, total = self.sums(leafwise.distances, found, true)
        return Distance(*(math.nan if 0 < total < _SQUARABLE else x**0.5 for x in squares))
