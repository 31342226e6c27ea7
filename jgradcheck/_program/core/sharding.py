"""Handle arrays on an explicit mesh, whose sharding is part of their type.

The gradient of a `reduced` array is `unreduced`: each device holds a partial sum, so it cannot be
read or compared. We call an array *plain* if it is neither. The functions that we check take and
return plain arrays, and convert to and from those two types inside themselves.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def _explicit(aval: Any) -> Any:
    """An abstract value's sharding, if that is on an explicit mesh and outside any `shard_map`."""
    mesh = aval.sharding.mesh if isinstance(aval, jax.core.ShapedArray) else None
    return aval.sharding if mesh and mesh.explicit_axes and not mesh.manual_axes else None


def _plain_spec(spec: Any) -> Any:
    return jax.P(*getattr(spec, "partitions", spec))


def _with_spec(x: Any, spec: Any) -> Any:
    sharding = (jax.typeof(x) if isinstance(x, jax.core.Tracer) else x).sharding
    if sharding.spec == spec:
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(sharding.mesh, spec))


def plain(x: Any) -> Any:
    """The same value, neither `reduced` nor `unreduced`."""
    sharding = _explicit(jax.typeof(x))
    if sharding is None or not (sharding.spec.reduced or sharding.spec.unreduced):
        return x
    return _with_spec(x, _plain_spec(sharding.spec))


def typed_as(x: Any, aval: Any) -> Any:
    """Undo `plain`: make `x` a `reduced` array again if `aval` is one."""
    sharding = _explicit(aval)
    return _with_spec(x, sharding.spec) if sharding and sharding.spec.reduced else x


def replicated(x: Any) -> Any:
    """`x`, held whole on every device. From there it can go to the host without an XLA warning."""
    aval = jax.typeof(x)
    if _explicit(aval):
        x = _with_spec(x, jax.P(*[None] * x.ndim))
    mesh = aval.sharding.mesh if isinstance(aval, jax.core.ShapedArray) else None
    # Along automatic axes the compiler chooses the layout, which the type does not show.
    if mesh and mesh.auto_axes and not mesh.manual_axes:
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
    return x


def placed_as(values: np.ndarray, aval: Any, others: Sequence[Any]) -> jax.Array:
    """Host values as a plain device array, sharded as `aval` says.

    An abstract value knows only the shape of its mesh, and not the devices. We take those from one
    of the `others` that has such a mesh, or else from the current mesh.
    """
    if (sharding := _explicit(aval)) is None:
        return jax.device_put(values)
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in others)
    alike = (mesh for mesh in meshes if mesh and mesh.abstract_mesh == sharding.mesh)
    mesh = next(alike, None) or jax.sharding.get_mesh()
    return jax.device_put(values, jax.NamedSharding(mesh, _plain_spec(sharding.spec)))
