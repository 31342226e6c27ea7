"""Find where the value of an argument comes from, behind the tracers of JAX's transformations."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype != jax.dtypes.float0 and leaf.dtype.kind not in "OUSMm"
    return is_tracer(leaf) or isinstance(leaf, jax.Array | jax.Ref)


class Unrecordable(Exception):
    """A value cannot be recorded. The message completes "It was called, but ..."."""


@dataclass(frozen=True, eq=False)
class Source:
    """Where the value of an array comes from.

    Attributes:
        value: A concrete array, or a variable of a jaxpr that is being traced.
        aval: The array's shape and dtype.
        batch_axes: The axes of `value` that `vmap` or `shard_map` hides, outermost first.
        differentiated: Whether autodiff is seen to follow it.
    """

    value: Any
    aval: Any
    batch_axes: tuple[int, ...]
    differentiated: bool

    @property
    def is_staged(self) -> bool:
        return isinstance(self.value, core.Var)


def source_of(array: Any) -> Source:
    """Unwrap the tracers around an array, down to a concrete value or a variable of a jaxpr."""
    aval, batch_axes, differentiated = jax.typeof(array), list[int](), False
    if not isinstance(aval, jax.core.ShapedArray):
        raise Unrecordable("it got a Ref or another value that is not an array")
    while is_tracer(array):
        kind = type(array).__name__
        if kind in ("JVPTracer", "LinearizeTracer"):
            differentiated |= not isinstance(array.tangent, ad.Zero)
            array = array.primal
        elif kind in ("BatchTracer", "ShardMapTracer"):
            axis = array.batch_dim if kind == "BatchTracer" else 0
            batch_axes, array = batch_axes if axis is None else [axis, *batch_axes], array.val
        elif kind in ("DynamicJaxprTracer", "RematTracer"):
            array = array.val.val if isinstance(array.val, core.Literal) else array.val
        else:
            raise Unrecordable(f"a transformation hid its arguments ({kind})")
    is_plain = aval.sharding.mesh.empty
    plain = aval if is_plain else jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)
    return Source(array, plain, tuple(batch_axes), differentiated)
