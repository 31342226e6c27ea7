"""The points that a search may try: which leaves vary, and inside what limits."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._explore.bounds import Bounds, bounds_by_leaf
from jgradcheck._options import Options
from jgradcheck._problem.arguments import Arguments, has_prefix, is_floating
from jgradcheck._problem.constraints import Projection, projections
from jgradcheck._problem.static import hold_settings
from jgradcheck._problem.vectors import place, to_host
from jgradcheck._program.interpreters.widen import wide
from jgradcheck._runtime.x64 import enable_x64

# A point has one array for each slot of a space. Floats are stored in float64, but at values that
# the leaf's own dtype can represent.
Point = list[np.ndarray]
# Several points: each array has a leading axis.
Points = list[np.ndarray]


@dataclass(frozen=True)
class Slot:
    """A leaf of the arguments that varies, or whose gradient is checked."""

    position: int  # Among all the leaves.
    path: str
    dtype: Any
    weak: bool = False
    bounds: Bounds | None = None
    constraint: Any = None  # As the user gave it.
    projection: Projection | None = None

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)

    def representable(self, values: np.ndarray) -> np.ndarray:
        """The nearest values that the leaf's dtype and bounds allow."""
        values = self.bounds.clip(values) if self.bounds else values
        return values.astype(self.dtype).astype(wide(self.dtype) if self.is_float else self.dtype)


class Space:
    """The leaves that a search may vary, called slots. Those that are differentiated come first.

    Attributes:
        example: The point that the user gave, brought inside its bounds.
        checked: How many of the slots are differentiated.
        plain_version: The `reference` that the user gave, if any.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        options: Options,
        within: Mapping[str, Any],
        *,
        integers: bool,
        plain_version: Callable[..., Any] | None = None,
    ) -> None:
        self.plain_version = plain_version
        self.fn, self.options, self.within, self._integers = fn, options, within, integers
        self.arguments = given = hold_settings(Arguments.split(fn, args, options.wrt), fn, options)
        self.checked = len(given.chosen)
        bounds = bounds_by_leaf(within, given.leaves, given.all_paths)
        kept = projections(options.constrain or {}, given.values, given.paths)
        arrays = dict(zip(given.chosen, given.values, strict=True))
        for i, leaf in enumerate(given.leaves):
            # A float that `wrt` leaves out is data. It varies only if it is given a range.
            varies = i in bounds if is_floating(leaf) else integers and _is_ints(leaf)
            if varies and i not in arrays:
                arrays[i] = jnp.asarray(leaf)
        self.slots = [
            Slot(i, given.all_paths[i], x.dtype, x.weak_type, bounds.get(i))
            for i, x in arrays.items()
        ]
        for k, projection in kept.items():
            pairs = (options.constrain or {}).items()
            kind = [kind for prefix, kind in pairs if has_prefix(given.paths[k], prefix)][-1]
            self.slots[k] = replace(self.slots[k], constraint=kind, projection=projection)
        self._given = [_on_host(x) for x in arrays.values()]
        self.example = self._inside_bounds(np.random.default_rng([options.seed, 6]))

    def around(self, args: Sequence[Any], *, integers: bool = True) -> "Space":
        """The same space, with another example. Its shapes may differ."""
        return Space(
            self.fn,
            args,
            self.options,
            self.within,
            integers=integers and self._integers,
            plain_version=self.plain_version,
        )

    def without_integers(self) -> "Space":
        return self.around(self.args(self.example), integers=False)

    def of_plain_version(self) -> "Space | None":
        """The same points, for the plain version. It need not have what `intended` names."""
        if self.plain_version is None:
            return None
        other = copy(self)
        other.fn, other.plain_version = self.plain_version, None
        other.options = replace(self.options, intended=())
        return other

    def _inside_bounds(self, rng: np.random.Generator) -> Point:
        """The example, with the entries that are outside `within` moved to random places inside.

        Clipping them would put them all exactly on the edge, which makes ties and so a special
        point.
        """
        self.example = self._given
        drawn = [
            slot.bounds.redrawn(x, rng) if slot.bounds else x
            for slot, x in zip(self.slots, self._given, strict=True)
        ]
        if all(map(np.array_equal, drawn, self._given)):
            return self._given
        points, allowed = self.admitted([x[None] for x in drawn])
        if not allowed[0]:
            raise ValueError(
                "The example lies outside `within`, and could not be moved inside without breaking "
                "`constrain`. Pass an example that meets both."
            )
        return row(points, 0)

    def repeated(self, count: int) -> Points:
        return [np.repeat(x[None], count, axis=0) for x in self.example]

    def admitted(self, points: Points, *, exact: bool = False) -> tuple[Points, np.ndarray]:
        """Adjust points to respect dtypes, bounds and constraints.

        Returns the adjusted points, and a mask of those for which that worked. With `exact`, floats
        are not rounded to their dtypes.
        """
        allowed, result = np.ones(len(points[0]), bool), []
        for k, (slot, values) in enumerate(zip(self.slots, points, strict=True)):
            slot = replace(slot, dtype=wide(slot.dtype)) if exact and slot.is_float else slot
            values, example = slot.representable(values), self.example[k]
            if slot.projection is not None:
                values = self._projected(k, values)
                allowed &= _each(values == slot.bounds.clip(values)) if slot.bounds else True
                values = slot.representable(values)
            # An infinity in the example is a mask, as in attention, so every point keeps it. An
            # infinity anywhere else is an overflow, and rules the point out.
            values = np.where(np.isfinite(example), values, example)
            allowed &= _each(np.isfinite(values) | ~np.isfinite(example))
            result.append(values)
        return result, allowed

    def _projected(self, k: int, values: np.ndarray) -> np.ndarray:
        origin = np.nan_to_num(self.example[k], posinf=0, neginf=0)
        moves = np.where(np.isfinite(self.example[k]), values - origin, 0)
        if self.slots[k].constraint in ("symmetric", "hermitian"):
            # We copy a change on one side of the diagonal to the other. The projection alone would
            # average the two sides, which halves the change and loses an exact zero.
            mirrored = moves.mT.conj() if self.slots[k].constraint == "hermitian" else moves.mT
            moves = np.where(moves == 0, mirrored, moves)
        # Pad the batch to a power of two, so that few sizes need to be compiled.
        size = 1 << (len(moves) - 1).bit_length()
        with enable_x64(True):
            projected = self._projectors[k](np.resize(moves, (size, *origin.shape)))
        return origin + np.asarray(projected)[: len(moves)]

    @cached_property
    def _projectors(self) -> dict[int, Any]:
        slots = enumerate(self.slots)
        return {k: jax.jit(jax.vmap(slot.projection)) for k, slot in slots if slot.projection}

    def args(self, point: Point) -> tuple[Any, ...]:
        """The arguments at a point. Each leaf has the type that the user gave it in."""
        leaves = list(self.arguments.leaves)
        for slot, values, given in zip(self.slots, point, self._given, strict=True):
            if not np.array_equal(values, given):
                leaves[slot.position] = like(leaves[slot.position], values)
        return self.arguments.tree.unflatten(leaves)


def like(leaf: Any, values: np.ndarray) -> Any:
    """`values` in the same type as `leaf`, and where possible on the same devices."""
    if isinstance(leaf, float | complex):
        return type(leaf)(values)
    values = np.asarray(values).astype(leaf.dtype)
    if isinstance(leaf, jax.Ref):
        return jax.new_ref(values)
    if not isinstance(leaf, jax.Array):
        return values if isinstance(leaf, np.ndarray) else values[()]
    return place(values, leaf)


def row(points: Points, index: Any) -> Points:
    """One of some points, or with a slice or mask several."""
    return [np.asarray(x[index]) for x in points]


def joined(parts: Sequence[Points]) -> Points:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def stacked(points: Sequence[Point]) -> Points:
    return [np.stack(arrays) for arrays in zip(*points, strict=True)]


def differs(values: np.ndarray, example: np.ndarray) -> np.ndarray:
    return (values != example) & ~np.isnan(example)


def _each(flags: np.ndarray) -> np.ndarray:
    return np.asarray(flags.all(axis=tuple(range(1, flags.ndim))))


def _is_ints(leaf: Any) -> bool:
    """A Python integer is a setting, such as a size, and does not vary."""
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return is_array and (jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool)


def _on_host(x: jax.Array) -> np.ndarray:
    return to_host(x).astype(wide(x.dtype) if is_floating(x) else x.dtype)
