"""Hand values from a running program to Python."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

_record_p = core.Primitive("jgradcheck_record")
_record_p.multiple_results = True


def record(receiver: Callable[[Any], object], values: Any) -> None:
    """Inside `jit`: call `receiver` with `values`, a pytree, as NumPy arrays.

    It is `jax.debug.callback`, but for needing no CPU device, which `JAX_PLATFORMS` may rule out.
    """
    leaves, structure = jax.tree.flatten(values)

    def receive(*arrays: Any) -> tuple[()]:
        receiver(jax.tree.unflatten(structure, [np.array(x) for x in arrays]))
        return ()

    _record_p.bind(*leaves, receive=receive)


@cache
def _effects() -> Any:
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _lowering(context: Any, *operands: Any, receive: Callable[..., Any]) -> Any:
    if getattr(context.module_context.axis_context, "num_devices", None) != 1:
        # JAX knows where a callback must run among several devices.
        return mlir.lower_fun(partial(_debug_callback, receive))(context, *operands)
    avals = list(context.avals_in)
    mlir.emit_python_callback(context, receive, None, operands, avals, [], has_side_effect=True)
    return []


def _debug_callback(receive: Callable[..., Any], *values: Any) -> list[Any]:
    jax.debug.callback(receive, *values)
    return []


def _batched(operands: Any, axes: Any, *, receive: Callable[..., Any]) -> Any:
    """Under `vmap`, the first lane is recorded and then the last."""
    for end in (0, -1):
        pairs = zip(operands, axes, strict=True)
        lane = [
            x if axis is None else jax.lax.index_in_dim(x, end, axis, False) for x, axis in pairs
        ]
        _record_p.bind(*lane, receive=receive)
    return [], []


batching.primitive_batchers[_record_p] = _batched
_record_p.def_effectful_abstract_eval(lambda *avals, receive: ([], _effects()))
mlir.register_lowering(_record_p, _lowering)
