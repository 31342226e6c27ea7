"""Arrays whose type says how they lie on an explicit mesh.

The gradient of a `reduced` array is `unreduced`: partial sums, which cannot be read or compared. So
a function takes and gives plain arrays, and changes them to such types and back inside itself.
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
    """Undoes `plain`."""
    sharding = _explicit(aval)
    return _with_spec(x, sharding.spec) if sharding and sharding.spec.reduced else x


def replicated(x: Any) -> Any:
    """Whole on every device, from where it goes to the host without a warning from XLA."""
    return _with_spec(x, jax.P(*[None] * x.ndim)) if _explicit(jax.typeof(x)) else x


def placed_as(values: np.ndarray, aval: Any, others: Sequence[Any]) -> jax.Array:
    """A plain array on the mesh of `aval`, which is that of one of `others` or the current one."""
    if (sharding := _explicit(aval)) is None:
        return jax.device_put(values)
    meshes = (getattr(getattr(x, "sharding", None), "mesh", None) for x in others)
    alike = (mesh for mesh in meshes if mesh and mesh.abstract_mesh == sharding.mesh)
    mesh = next(alike, None) or jax.sharding.get_mesh()
    return jax.device_put(values, jax.NamedSharding(mesh, _plain_spec(sharding.spec)))
