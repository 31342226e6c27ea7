"""The leaves of the point at one precision, and directions in which to move them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property, lru_cache
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._numerics.arrays import signed
from jgradcheck._numerics.comparison import Distance
from jgradcheck._problem.vectors import from_vector, place, to_host, width
from jgradcheck._program.interpreters.widen import wide
from jgradcheck._program.transforms.hosted import off_the_mesh
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

# How much memory is kept for reuse. It holds one leaf of each shape in a usual layer.
SPENT_IN_LARGEST_LEAVES = 4


class Stream(IntEnum):
    """What a random direction is for. Each use has its own stream of random numbers."""

    TANGENT = 0
    NEIGHBOUR = 1
    PROBE = 2
    OPERAND_MOTION = 4
    OTHER_TANGENT = 5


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


AT_REST = Direction(np.zeros, {})


@dataclass(frozen=True, eq=False)
class Moved(Sequence[jax.Array]):
    """The point after a step. Each leaf is made when it is asked for, and is not kept."""

    leaves: "Leaves"
    direction: Direction
    step: float

    def __len__(self) -> int:
        return len(self.leaves.xs)

    def __getitem__(self, leaf: Any) -> Any:
        if (factor := self.direction.factors.get(leaf)) is None:
            # While a search moves a few leaves, it asks for the others again and again.
            return self.leaves.unmoved(leaf, keep=bool(self.direction.factors))
        return self.leaves.moved(leaf, self.direction.array(leaf), self.step * factor)

    @property
    def mask(self) -> int:
        """A bit for each leaf that moves."""
        return sum(1 << leaf for leaf in self.direction.factors)

    def recycle(self, arrays: Mapping[int, jax.Array]) -> None:
        """Hand back leaves that it has made, and that are no longer needed."""
        self.leaves.recycle([x for leaf, x in arrays.items() if not self.leaves.holds(leaf, x)])


def floats(scalars: Sequence[Any]) -> list[float]:
    """This waits for the device. Starting all the work first keeps it busy in the meantime."""
    return [float(to_host(scalar)) for scalar in scalars]


def is_large(xs: Sequence[Any]) -> bool:
    return sum(x.size for x in xs) > leafwise.LARGE


def reals(array: Any) -> np.ndarray:
    """A flat vector on the host, in which a complex entry is two reals of the same precision."""
    flat = np.ascontiguousarray(to_host(array)).reshape(-1)
    return flat.view(flat.real.dtype)


@lru_cache(maxsize=2**12)  # A large input draws each direction several times.
def _key_and_weight(*seeds: int) -> tuple[np.uint32, float]:
    rng = np.random.default_rng(seeds)
    return rng.integers(2**32, dtype=np.uint32), signed(rng, 1).item()


class Leaves:
    """Makes the arrays that an evaluator runs on.

    Attributes:
        widened: Whether they are in float64, or in the user's dtypes.
        device: Where they are; None for where the arguments are.
        large: Whether arithmetic over them stays on the device.
    """

    def __init__(self, xs: Sequence[jax.Array], seed: int, *, widened: bool, device: Any) -> None:
        self.xs, self.widened, self.device = xs, widened, device
        self.large, self._is_huge = is_large(xs), sum(x.size for x in xs) > leafwise.HUGE
        if self.large and device is not None:  # Every step reads them there.
            self.xs = [jax.device_put(x, device) for x in xs]
        self._seed, self._x64 = seed, widened or x64_enabled()
        self._unmoved: dict[int, jax.Array] = {}
        self._spent, self._largest = list[jax.Array](), max(x.size for x in xs)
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

    @property
    def point(self) -> list[jax.Array]:
        return [self.unmoved(leaf) for leaf in range(len(self.xs))]

    def at(self, direction: Direction, step: float) -> Moved:
        return Moved(self, direction, step)

    def unmoved(self, leaf: int, *, keep: bool = True) -> jax.Array:
        """A leaf as it is at the point, in these dtypes. A huge input's are never kept."""
        if not self.widened:
            return self.xs[leaf]
        array = self._unmoved[leaf] if leaf in self._unmoved else self.moved(leaf, None, 0)
        if keep and not self._is_huge:
            self._unmoved[leaf] = array
        return array

    def holds(self, leaf: int, array: jax.Array) -> bool:
        """Whether an array is the user's own, or one that is kept."""
        return array is self.xs[leaf] or array is self._unmoved.get(leaf)

    def moved(self, leaf: int, direction: Any, step: float) -> jax.Array:
        """A leaf after a step. Without a direction, it is only cast to these dtypes."""
        x, exact_step = self.xs[leaf], np.asarray(step, self.dtype(self.xs[leaf].dtype))
        direction = None if direction is None else self.as_direction(leaf, direction)
        layout = x.shape, exact_step.dtype, x.sharding
        alike = (k for k, y in enumerate(self._spent) if (y.shape, y.dtype, y.sharding) == layout)
        spent = None if (k := next(alike, None)) is None else self._spent.pop(k)
        return self.placed(leaf, self.apply(leafwise.moved, x, direction, exact_step, spent))

    def recycle(self, arrays: Sequence[jax.Array]) -> None:
        """Let `moved` write over these, since fresh pages cost more than its arithmetic."""
        self._spent += arrays
        limit = max(SPENT_IN_LARGEST_LEAVES * self._largest, sum(x.size for x in arrays))
        held = sum(x.size for x in self._spent) if arrays else 0
        while held > limit:
            held -= self._spent.pop(0).size

    def as_direction(self, leaf: int, values: Any) -> jax.Array:
        return self.placed(leaf, values, leafwise.direction_dtype(self.xs[leaf].dtype))

    def placed(self, leaf: int, values: Any, dtype: Any = None) -> jax.Array:
        """A device array that can take a leaf's place: from its reals, or from an array like it."""
        x = self.xs[leaf]
        dtype = dtype or self.dtype(x.dtype)
        if isinstance(values, jax.Array) and values.dtype == dtype:
            return values
        with self.scope():
            if isinstance(values, jax.Array):
                return values.astype(dtype)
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
        exponents, count, largest = self._sizes[leaf]
        return 2.0 ** (exponents / count) if count else 1.0, largest

    @cached_property
    def _sizes(self) -> list[list[float]]:
        started = [self.apply(leafwise.sizes, x) for x in self.xs]
        return list(map(floats, started))

    def scale_of_zero(self, leaf: int) -> float:
        """A zero beside 1e8 may be in other units, so only absolute steps take it that far."""
        return min(self.sizes(leaf)[0], 1.0)

    def scale(self, leaf: int, least: float = 0.0) -> np.ndarray:
        """On the host: the scale on which `draw` moves each of a leaf's reals."""
        x = self.xs[leaf]
        scale = leafwise.on_host(leafwise.scale, x, self.scale_of_zero(leaf), least)
        return np.repeat(scale, width(x.dtype))

    def draw(
        self,
        leaf: int,
        purpose: Sequence[int],
        *,
        least: float = 0.0,
        weighted: bool = False,
        signs: Sequence[Any] | None = None,
    ) -> Any:
        """One leaf's part of a random direction. Every random direction of a check comes from here.

        Args:
            leaf: Each entry moves on the scale of its own size, so that no step crosses zero.
            purpose: A `Stream`, and any further numbers. With the check's seed, they fix the draw.
            least: No entry has a smaller scale.
            weighted: Whether the leaf gets a random factor and sign of its own. That keeps the
                errors of two leaves that move together from cancelling.
            signs: Those that the entries take in place of random ones, from `leafwise.signs`.
        """
        key, weight = _key_and_weight(self._seed, *purpose, leaf)
        x, typical, factor = self.xs[leaf], self.scale_of_zero(leaf), weight if weighted else 1.0
        drawn = self.apply(leafwise.drawn, x, key, typical, least, factor, signs)
        return drawn if self.large else reals(drawn)

    def start_distance(self, leaf: int, found: Any, true: Any) -> Callable[[], Distance]:
        """Between two gradients of a leaf, of which `true` is in these dtypes. Call it to wait."""
        sums = self.apply(leafwise.distances, found, true, self.xs[leaf], self.scale_of_zero(leaf))
        return cache(lambda: Distance.of_squares(*floats(sums)))

    def has_entry_beyond(
        self, leaf: int, gradients: Iterable[Any], distance: Distance, share: float, floor: float
    ) -> bool:
        """Whether some entry is off by a `share` of itself, and by `floor` times a typical one.

        `gradients` gives the one that was found and then the true one. They are taken only if
        their `distance` leaves the question open, since that may cost a run.
        """
        x, typical = self.xs[leaf], self.scale_of_zero(leaf)
        least = [floor * size / x.size**0.5 for size in (distance.size, distance.scaled_size)]
        if distance.rules_out_entry(floor, x.size):
            return False
        return bool(to_host(self.apply(leafwise.count_lost, *gradients, x, typical, share, least)))
