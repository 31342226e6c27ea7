"""The leaves of the point at one precision, and directions in which to move them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._numerics.arrays import MIN_SQUARABLE, signed
from jgradcheck._numerics.comparison import Distance
from jgradcheck._problem.vectors import from_vector, place, to_host, width
from jgradcheck._program.interpreters.widen import wide
from jgradcheck._program.transforms.hosted import off_the_mesh
from jgradcheck._runtime.x64 import enable_x64, x64_enabled


@dataclass(frozen=True, eq=False)
class Direction:
    """How far each entry of some leaves moves for a step of 1.

    Attributes:
        array: Gives one leaf's part: a flat vector of reals on the host, or for a large input an
            array on the device. A function, so that a large direction need not stay in memory.
        factors: The leaves that move, each with a power of two that multiplies its part.
        entries: About how many reals move.
    """

    array: Callable[[int], Any]
    factors: Mapping[int, float]
    entries: int = 1

    @staticmethod
    def of(leaf: int, vector: np.ndarray) -> "Direction":
        return Direction(lambda _: vector, {leaf: 1.0}, max(int(np.count_nonzero(vector)), 1))

    def only(self, leaves: Iterable[int]) -> "Direction":
        return replace(self, factors={leaf: self.factors[leaf] for leaf in leaves})

    def vector(self, leaf: int) -> np.ndarray:
        """One leaf's part on the host, without its factor."""
        return reals(self.array(leaf))


def reals(array: Any) -> np.ndarray:
    """A flat vector on the host, in which a complex entry is two reals of the same precision."""
    flat = np.ascontiguousarray(to_host(array)).reshape(-1)
    return flat.view(flat.real.dtype)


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
        self._unmoved: dict[int, jax.Array] = {}
        self._sizes: dict[int, tuple[float, float]] = {}
        self._zeros: dict[tuple, list[jax.Array]] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The settings of JAX under which the arrays keep their dtype and their device."""
        with enable_x64(self._x64), off_the_mesh(self.device):
            yield

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype) if self.widened else dtype

    def apply(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Run a function of `leafwise`, in the place that suits the input's size."""

        def here(value: Any) -> Any:
            must_move = self.device is not None and isinstance(value, jax.Array)
            return jax.device_put(value, self.device) if must_move else value

        with self.scope():
            if not self.large:
                return leafwise.on_host(fn, *args)
            return leafwise.on_device(fn, *map(here, args))

    def sums(self, fn: Callable[..., Any], *args: Any) -> list[float]:
        """The same for a function that gives scalars."""
        return [float(to_host(total)) for total in self.apply(fn, *args)]

    @property
    def point(self) -> list[jax.Array]:
        return [self.unmoved(leaf) for leaf in range(len(self.xs))]

    def unmoved(self, leaf: int) -> jax.Array:
        """A leaf as it is at the point, in these dtypes."""
        if not self.widened:
            return self.xs[leaf]
        if leaf not in self._unmoved:
            self._unmoved[leaf] = self.placed(leaf, self.apply(leafwise.widened, self.xs[leaf]))
        return self._unmoved[leaf]

    def moved(self, leaf: int, direction: Any, step: float, spent: Any = None) -> jax.Array:
        """A leaf after a step. `spent` is an earlier result, whose memory may be reused."""
        x = self.xs[leaf]
        if self.large:  # To save memory we drop the unmoved copy, which is easy to make again.
            self._unmoved.pop(leaf, None)
        direction = self.placed(leaf, direction, leafwise.direction_dtype(x.dtype))
        exact_step = np.asarray(step, self.dtype(x.dtype))
        return self.placed(leaf, self.apply(leafwise.moved, x, direction, exact_step, spent))

    def placed(self, leaf: int, values: Any, dtype: Any = None) -> jax.Array:
        """A device array that can take a leaf's place: from its reals, or from an array like it."""
        x = self.xs[leaf]
        dtype = dtype or self.dtype(x.dtype)
        with self.scope():
            if isinstance(values, jax.Array):
                return values if values.dtype == dtype else values.astype(dtype)
            return place(from_vector(reals(values), x.shape, dtype), x, self.device)

    def with_zeros(self, arrays: Mapping[int, Any], dtypes: Sequence[Any]) -> list[jax.Array]:
        """An array for every leaf: the one given, or zeros that leaves of one layout share."""
        if tuple(dtypes) not in self._zeros:
            pairs = zip(self.xs, dtypes, strict=True)
            layouts = [(x.shape, dtype, x.sharding, x.committed) for x, dtype in pairs]
            examples = dict(zip(layouts, self.xs, strict=True))
            shared = {key: place(np.zeros(*key[:2]), x, self.device) for key, x in examples.items()}
            self._zeros[tuple(dtypes)] = [shared[key] for key in layouts]
        return [
            self.placed(leaf, arrays[leaf], dtypes[leaf]) if leaf in arrays else zeros
            for leaf, zeros in enumerate(self._zeros[tuple(dtypes)])
        ]

    def sizes(self, leaf: int) -> tuple[float, float]:
        """A leaf's typical and largest size. The typical one is about a geometric mean."""
        if leaf not in self._sizes:
            exponents, count, largest = self.sums(leafwise.sizes, self.xs[leaf])
            self._sizes[leaf] = 2.0 ** (exponents / count) if count else 1.0, largest
        return self._sizes[leaf]

    def _scale_of_zero(self, leaf: int) -> float:
        """A zero beside 1e8 may be in other units, so only absolute steps take it that far."""
        return min(self.sizes(leaf)[0], 1.0)

    def scale(self, leaf: int, least: float = 0.0) -> np.ndarray:
        """On the host: the scale on which `draw` moves each of a leaf's reals."""
        x = self.xs[leaf]
        scale = leafwise.on_host(leafwise.scale, x, self._scale_of_zero(leaf), least)
        return np.repeat(scale, width(x.dtype))

    def draw(
        self,
        leaf: int,
        purpose: Sequence[int],
        *,
        least: float = 0.0,
        weighted: bool = False,
        guide: Any = None,
    ) -> Any:
        """One leaf's part of a random direction. Every random direction of a check comes from here.

        Args:
            leaf: Each entry moves on the scale of its own size, so that no step crosses zero.
            purpose: Together with the check's seed, these numbers fix the draw.
            least: No entry has a smaller scale.
            weighted: Whether the leaf gets a random factor and sign of its own. That keeps the
                errors of two leaves that move together from cancelling.
            guide: A gradient whose signs the entries take, in place of random ones.
        """
        rng = np.random.default_rng([self._seed, *purpose, leaf])
        key = rng.integers(2**32, dtype=np.uint32)
        weight = signed(rng, 1).item() if weighted else 1.0
        x, typical = self.xs[leaf], self._scale_of_zero(leaf)
        drawn = self.apply(leafwise.drawn, x, key, typical, least, weight, guide)
        return drawn if self.large else reals(drawn)

    def distance(self, found: Any, true: Any) -> Distance:
        """Between two gradients of a leaf, of which `true` is in these dtypes."""
        *squares, total = self.sums(leafwise.distances, found, true)
        return Distance(*(math.nan if 0 < total < MIN_SQUARABLE else x**0.5 for x in squares))

    def has_entry_beyond(
        self, leaf: int, found: Any, true: Any, share: float, floor: float
    ) -> bool:
        """Whether some entry is off by a `share` of itself, and by `floor` times a typical one."""
        x, typical = self.xs[leaf], self._scale_of_zero(leaf)
        squares = self.sums(leafwise.effects, true, x, typical)
        least = [floor * (total / x.size) ** 0.5 for total in squares]
        return self.sums(leafwise.count_lost, found, true, x, typical, share, least)[0] > 0
