"""Evaluate a widened program in which one entry of an input has changed, without redoing the rest.

Checking every entry of a weight matrix takes evaluations for each entry. But one entry of `W`
changes only one column of `x @ W`. An activation keeps the change in that column, and the next
product changes by a matrix of rank one.

So we represent a changed array as a `Patch`: the unchanged array, and the slice that differs. The
unchanged arrays are the same in every evaluation. Under `vmap` they are therefore computed once,
and no batch of whole matrices is ever made.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._program.core.primitives import ELEMENTWISE
from jgradcheck._program.core.trace import with_refs
from jgradcheck._program.core.walk import Site, is_call, is_float
from jgradcheck._program.interpreters.widen import Widened

# A slice, as a position along each of some axes: `{1: j}` is column j. Axes of length one are never
# listed.
Index = dict[int, Any]


@dataclass(frozen=True)
class Patch:
    """The array `base`, with `values` in the slice `at`. The sliced axes remain, of length one."""

    base: Any
    at: Index
    values: Any

    @staticmethod
    def of_entry(base: Any, entry: Any, change: Any) -> "Patch":
        """`base`, with `change` added to one entry of its flattened form."""
        at = {}
        for axis, length in reversed(list(enumerate(base.shape))):
            if length > 1:
                at[axis] = jax.lax.rem(entry, np.int32(length))
                entry = jax.lax.div(entry, np.int32(length))
        return Patch(base, at, _sliced(base, at) + change)

    def opened(self, axes: Sequence[int]) -> "Patch":
        """The same array, described by a larger slice that spans the whole of each of `axes`."""
        kept = {axis: i for axis, i in self.at.items() if axis not in axes}
        around, values = _sliced(self.base, kept), self.values
        for axis in self.at.keys() - kept.keys():
            shape = [n if i == axis else 1 for i, n in enumerate(around.shape)]
            inside = jax.lax.broadcasted_iota(np.int32, shape, axis) == self.at[axis]
            values = jnp.where(inside, values, around)
        return Patch(self.base, kept, values)


class Patched(Widened):
    """A widened interpreter whose inputs may be patches. Its outputs are whole arrays."""

    def __call__(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        inputs = [x if isinstance(x, Patch) else self.cast(x) for x in inputs]
        return [_whole(y) for y in self.run(jaxpr, with_refs(jaxpr, inputs), None)]

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        patches = [x for x in operands if isinstance(x, Patch)]
        if not patches or (is_call(site.eqn) and site.name != "shard_map"):
            return super().apply(site, operands)
        if (patch := self._carried(site, operands, patches)) is not None:
            return [patch if patch.at else patch.values]
        return super().apply(site, [_whole(x) for x in operands])

    def _carried(self, site: Site, operands: list[Any], patches: list[Patch]) -> Patch | None:
        """The result as a patch, or None if the equation spreads the change beyond a slice."""
        first, params = patches[0], site.eqn.params
        if not all(_same(patch.at, first.at) for patch in patches) or _on_mesh(site):
            return None
        if site.name in ELEMENTWISE:
            parts = [x.values if isinstance(x, Patch) else _sliced(x, first.at) for x in operands]
            return Patch(self._base(site, operands), first.at, self.bind(site, parts)[0])
        if site.name == "transpose":
            at = {params["permutation"].index(axis): i for axis, i in first.at.items()}
            return Patch(self._base(site, operands), at, self.bind(site, [first.values])[0])
        if site.name == "dot_general" and len(patches) == 1 and is_float(first.values):
            return self._product(site, operands, side=int(operands[1] is first))
        return None

    def _base(self, site: Site, operands: list[Any]) -> Any:
        """The equation's result for the unchanged arrays."""
        return self.bind(site, [x.base if isinstance(x, Patch) else x for x in operands])[0]

    def _product(self, site: Site, operands: list[Any], side: int) -> Patch:
        """The result of a `dot_general` whose left (`side` 0) or right (1) operand is a patch."""
        summed, batched = site.eqn.params["dimension_numbers"]
        patch, other, base = operands[side], operands[1 - side], self._base(site, operands)

        def times(ours: Any, at: Index) -> Any:
            pairs = [*zip(summed[side], summed[1 - side], strict=True)]
            pairs += zip(batched[side], batched[1 - side], strict=True)
            theirs = _sliced(other, {theirs: at[axis] for axis, theirs in pairs if axis in at})
            return self.bind(site, [theirs, ours] if side else [ours, theirs])[0]

        if patch.at.keys() <= set(summed[side]):
            # The slice lies along summed axes only, so every entry of the result can change. We add
            # the product of the change alone to the unchanged result.
            before = _sliced(patch.base, patch.at)
            update = times(jnp.where(patch.values == before, 0, patch.values - before), patch.at)
            # A small step leaves an infinite sum as it is, where the update would make it NaN.
            return Patch(base, {}, jnp.where(jnp.isfinite(base), base + update, base))
        patch = patch.opened(summed[side])
        # The result's axes are the batched ones, then the free ones of the left and of the right.
        free = [a for a in range(patch.base.ndim) if a not in (*summed[side], *batched[side])]
        start = base.ndim - len(free) if side else len(batched[side])
        places = {a: i for i, a in enumerate(batched[side])}
        places |= {a: i for i, a in enumerate(free, start)}
        at = {places[axis]: i for axis, i in patch.at.items()}
        return Patch(base, at, times(patch.values, patch.at))


def _whole(value: Any) -> Any:
    return value.opened(list(value.at)).values if isinstance(value, Patch) else value


def _sliced(array: Any, at: Index) -> Any:
    """The slice of an operand, which may be a scalar or be broadcast along some of the axes."""
    at = {axis: i for axis, i in at.items() if array.ndim and array.shape[axis] > 1}
    if not at:
        return array
    starts = [at.get(axis, np.int32(0)) for axis in range(array.ndim)]
    sizes = [1 if axis in at else length for axis, length in enumerate(array.shape)]
    return jax.lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)


def _same(a: Index, b: Index) -> bool:
    """Whether two slices are surely the same. Positions are tracers, so we compare identity."""
    return a.keys() == b.keys() and all(a[axis] is b[axis] for axis in a)


def _on_mesh(site: Site) -> bool:
    """Whether an operand is laid out over a mesh, where a slice may lie on another device."""
    avals = (var.aval for var in site.eqn.invars)
    return any(hasattr(aval, "sharding") and not aval.sharding.mesh.empty for aval in avals)
