"""Run a program that was traced for a mesh of devices on one device, with every array whole."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._program.core import primitives
from jgradcheck._program.core.walk import Site, is_ref, manual_axes
from jgradcheck._program.interpreters.interpret import Interpreter

# These say where or how an array is laid out, and leave its value alone.
_PLACEMENTS = {"sharding_constraint", "reshard", "device_put", "layout_constraint", "relayout"}
_PLACEMENTS |= {"pvary"}
NO_MESH = jax.sharding.AbstractMesh((), ())


class Unsharded(Interpreter):
    """An interpreter that drops shardings, and runs each `shard_map` as a `vmap`.

    Unlike its base class, it does not guard loops and callbacks. It is traced to make a new
    program, and the interpreter that later runs that program adds the guards.
    """

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        with jax.sharding.use_abstract_mesh(NO_MESH):
            if site.name in _PLACEMENTS:
                return operands
            if site.name == "shard_map":
                return self._device_by_device(site, operands)
            if site.name == "psum_invariant":
                return jax.lax.psum(operands, site.eqn.params["axes"])
            if site.name == "while" or site.name in primitives.CALLBACKS:
                return self.bind(site, operands)
            return super().apply(site, operands)

    def parameter(self, site: Site, name: str, value: Any) -> Any:
        return None if name.endswith("sharding") else super().parameter(site, name, value)

    def aval(self, aval: Any) -> Any:
        if is_ref(aval):
            return super().aval(aval)
        return jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)

    def _device_by_device(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        """Run a `shard_map` as nested `vmap`s, one for each mesh axis and with that axis's name.

        Collectives such as `psum` mean the same over a named `vmap` as they do over a mesh axis.
        """
        params = site.eqn.params
        mesh, manual = params["mesh"], manual_axes(site.eqn)
        sizes = {name: mesh.shape[name] for name in mesh.axis_names if name in manual}

        def body(*blocks: Any) -> list[Any]:
            return self.run(params["jaxpr"], blocks, site)

        mapped = body
        for name in reversed(sizes):
            mapped = jax.vmap(mapped, axis_name=name, axis_size=sizes[name])
        pairs = zip(operands, params["in_specs"], strict=True)
        results = mapped(*(_split(x, spec, sizes) for x, spec in pairs))
        pairs = zip(results, params["out_specs"], strict=True)
        return [_joined(y, spec, sizes) for y, spec in pairs]


def _axes_of(spec: Any, rank: int, sizes: dict[str, int]) -> list[list[str]]:
    """For each dimension, the mapped mesh axes that it is split over, the major one first."""
    parts = [*getattr(spec, "partitions", spec), *[None] * rank][:rank]
    groups = (part if isinstance(part, tuple) else (part,) for part in parts)
    return [[name for name in group if name in sizes] for group in groups]


def _block_counts(spec: Any, rank: int, sizes: dict[str, int]) -> np.ndarray:
    axes = _axes_of(spec, rank, sizes)
    return np.array([np.prod([sizes[name] for name in names]) for names in axes], int)


def _layout(spec: Any, rank: int, sizes: dict[str, int]) -> list[str | int]:
    """The axes that a whole array has once each dimension is reshaped into its blocks.

    A mesh axis is given by its name and a dimension by its number. For a matrix whose rows are
    split over "x", the layout is `["x", 0, 1]`.
    """
    axes = _axes_of(spec, rank, sizes)
    layout: list[str | int] = []
    for dimension, names in enumerate(axes):
        layout += [*names, dimension]
    return layout


def _split(x: Any, spec: Any, sizes: dict[str, int]) -> Any:
    """Each device's block of `x`, with a leading axis for each mesh axis."""
    block = (np.array(x.shape, int) // _block_counts(spec, x.ndim, sizes)).tolist()
    lengths: dict[Any, int] = {**sizes, **dict(enumerate(block))}
    layout = _layout(spec, x.ndim, sizes)
    layout = [*(name for name in sizes if name not in layout), *layout]
    whole = x.reshape([lengths[axis] for axis in _layout(spec, x.ndim, sizes)])
    copies = jnp.broadcast_to(whole, [lengths[axis] for axis in layout])
    return copies.transpose([layout.index(axis) for axis in lengths])


def _joined(blocks: Any, spec: Any, sizes: dict[str, int]) -> Any:
    """Undo `_split`. Along a mesh axis that `spec` leaves out, all devices hold the same block."""
    rank = blocks.ndim - len(sizes)
    layout = _layout(spec, rank, sizes)
    distinct = blocks[tuple(slice(None) if name in layout else 0 for name in sizes)]
    present: list[str | int] = [*(name for name in sizes if name in layout), *range(rank)]
    shape = (np.array(blocks.shape[len(sizes) :], int) * _block_counts(spec, rank, sizes)).tolist()
    return distinct.transpose([present.index(axis) for axis in layout]).reshape(shape)
