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
    """From inside `jit`, call `receiver` with the pytree `values` as NumPy arrays.

    This does what `jax.debug.callback` does. But that needs a CPU device, and there is none if
    `JAX_PLATFORMS` names only an accelerator.
    """
    leaves, structure = jax.tree.flatten(values)

    def receive(*arrays: Any) -> tuple[()]:
        receiver(jax.tree.unflatten(structure, [np.array(x) for x in arrays]))
        return ()

    _record_p.bind(*leaves, receive=receive)


@cache
def _effects() -> Any:
    """The effects of a debug callback. They keep JAX from removing an equation without results."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _lowering(context: Any, *operands: Any, receive: Callable[..., Any]) -> Any:
    if getattr(context.module_context.axis_context, "num_devices", None) != 1:
        # With several devices, we leave it to JAX to decide on which the callback runs.
        return mlir.lower_fun(partial(_debug_callback, receive))(context, *operands)
    avals = list(context.avals_in)
    mlir.emit_python_callback(context, receive, None, operands, avals, [], has_side_effect=True)
    return []


def _debug_callback(receive: Callable[..., Any], *values: Any) -> list[Any]:
    jax.debug.callback(receive, *values)
    return []


def _batched(operands: Any, axes: Any, *, receive: Callable[..., Any]) -> Any:
    """Under `vmap`, record only the first example of the batch and then the last."""
    for end in (0, -1):
        pairs = zip(operands, axes, strict=True)
        example = [
            x if axis is None else jax.lax.index_in_dim(x, end, axis, False) for x, axis in pairs
        ]
        _record_p.bind(*example, receive=receive)
    return [], []


batching.primitive_batchers[_record_p] = _batched
_record_p.def_effectful_abstract_eval(lambda *avals, receive: ([], _effects()))
mlir.register_lowering(_record_p, _lowering)
