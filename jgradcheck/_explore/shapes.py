"""Other shapes for the arguments: an axis, or some equal axes, at another length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from typing import Any

import jax
import numpy as np

from jgradcheck._explore.candidates import jittered
from jgradcheck._explore.space import Space, like
from jgradcheck._problem.arguments import is_floating
from jgradcheck._problem.vectors import to_host

Axis = tuple[int, int]  # A leaf's position among all the leaves, and one of its axes.

# Kernels often work in blocks and mishandle a partial last block. One more than a power of two
# leaves such a block for every smaller power of two.
LENGTHS_PAST_A_BLOCK = (1025, 257, 129, 33, 17, 9)
# The most entries that resized arguments may have in all, unless the example is large already.
_MOST_ENTRIES = 2**14
# If more axes than this have one length, we try them singly and not in every subset.
_MOST_SPLIT = 5


@dataclass(frozen=True)
class Resize:
    """Some axes that had one length, and their new length."""

    axes: tuple[Axis, ...]
    length: int


class Shapes:
    """Makes the arguments of a space in other shapes."""

    def __init__(self, space: Space) -> None:
        self._space, self.paths = space, space.arguments.all_paths
        self._leaves = jax.tree.leaves(space.args(space.example))
        # A projection that the user wrote may be for one shape only.
        fixed = {slot.position for slot in space.slots if callable(slot.constraint)}
        self.arrays = {
            k: to_host(x)
            for k, x in enumerate(self._leaves)
            if _is_plain_array(x) and k not in fixed
        }
        self.lengths = {
            (k, a): n for k, x in self.arrays.items() for a, n in enumerate(x.shape) if n
        }

    @property
    def groups(self) -> list[tuple[Axis, ...]]:
        """The axes, grouped by length. Axes of equal length often have to change together."""
        lengths = dict.fromkeys(self.lengths.values())
        return [
            tuple(axis for axis, n in self.lengths.items() if n == length) for length in lengths
        ]

    def resizes(self) -> Iterator[Resize]:
        """The changes to try, most promising first.

        Every group, and then every subset of a group, gets its first new length before any gets a
        second.
        """
        split = [list(parts(group)) for group in self.groups]
        sets = [
            *self.groups,
            *filter(None, (part for turn in zip_longest(*split) for part in turn)),
        ]
        options = [[Resize(axes, n) for n in self._lengths_for(axes)] for axes in sets]
        return filter(None, (resize for turn in zip_longest(*options) for resize in turn))

    def _lengths_for(self, axes: Sequence[Axis]) -> list[int]:
        n = self.lengths[axes[0]]
        long = next(
            (m for m in LENGTHS_PAST_A_BLOCK if m > 2 * n and self.fits(axes, m)), 2 * n + 1
        )
        lengths = [n + 1, 1, long, 2 * n, n - 1, n + 2, long - 1, 2, 3 * n]
        return [m for m in dict.fromkeys(lengths) if m not in (0, n) and self.fits(axes, m)]

    def fits(self, axes: Sequence[Axis], length: int) -> bool:
        def size(k: int, x: np.ndarray) -> int:
            return int(np.prod([length if (k, a) in axes else n for a, n in enumerate(x.shape)]))

        before = sum(x.size for x in self.arrays.values())
        return sum(size(*pair) for pair in self.arrays.items()) <= max(_MOST_ENTRIES, 4 * before)

    def relies_on_broadcasting(self, resize: Resize) -> bool:
        """Whether it leaves axes of length 1 beside longer ones that had the same length."""
        equal = next(group for group in self.groups if resize.axes[0] in group)
        return len(resize.axes) < len(equal) and 1 in (resize.length, self.lengths[equal[0]])

    def resized(self, resize: Resize) -> Space:
        old = self.lengths[resize.axes[0]]
        return self.taken(dict.fromkeys(resize.axes, np.arange(resize.length) % old))

    def taken(self, kept: Mapping[Axis, np.ndarray]) -> Space:
        """The space whose example has only the given positions along some axes.

        An axis grows by repeating positions. The repeated floats are changed a little, to avoid
        ties.
        """
        rng, leaves = np.random.default_rng([self._space.options.seed, 12]), list(self._leaves)
        shrunk = [
            (self.lengths[axis], len(at))
            for axis, at in kept.items()
            if len(at) < self.lengths[axis]
        ]
        for k, x in self.arrays.items():
            values = x
            for a in (a for a in range(x.ndim) if (k, a) in kept):
                values = np.take(values, kept[k, a], axis=a)
                if is_floating(x):
                    repeats = (slice(None),) * a + (slice(x.shape[a], None),)
                    values[repeats] = jittered(values[repeats], rng)
            if is_floating(x):
                values = _as_symmetric_as(x, values)
            elif x.dtype != bool:
                values = _in_range(values, x, shrunk)
            if not np.array_equal(values, x):
                leaves[k] = like(leaves[k], values)
        return self._space.around(self._space.arguments.tree.unflatten(leaves))


def _is_plain_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return (
        is_array
        and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        and leaf.dtype != object
    )


def parts(group: Sequence[Axis]) -> Iterator[tuple[Axis, ...]]:
    """The proper subsets of some equal axes, smallest first."""
    for size in range(1, len(group) if len(group) <= _MOST_SPLIT else 2):
        yield from combinations(group, size)


def _as_symmetric_as(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    square = old.ndim > 1 and old.shape[-1] == old.shape[-2] > 1 and new.shape[-1] == new.shape[-2]
    if not (square and np.array_equal(old, old.mT.conj())):
        return new
    return ((new + new.mT.conj()) / 2).astype(new.dtype)


def _in_range(values: np.ndarray, old: np.ndarray, shrunk: Sequence[tuple[int, int]]) -> np.ndarray:
    """Wrap integers that could index an axis before it shrank, so that they still can.

    `shrunk` holds pairs of lengths, before and after. Negative values, such as -100 for an ignored
    label, are kept.
    """
    for before, after in shrunk:
        # If all are below `after`, nothing needs to wrap, and `after` may not fit in their dtype.
        if after <= int(old.max(initial=0)) < before:
            values = np.where(values < 0, values, values % after).astype(values.dtype)
    return values
