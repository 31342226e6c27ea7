"""Hand values from a running program to Python."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import batching, mlir

_record_p = core.Primitive("jgradcheck_record")
_record_p.multiple_results = True
_ask_p = core.Primitive("jgradcheck_ask")
_ANSWER = jax.core.ShapedArray((), np.dtype("int32"))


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


def ask(question: Callable[[np.ndarray], int], value: Any) -> Any:
    """From inside `jit`, call `question` with one array, and get its answer as an integer."""
    return _ask_p.bind(value, answer=lambda array: [np.int32(question(np.asarray(array)))])


@cache
def effects() -> Any:
    """The effects of a debug callback. They keep JAX from removing an equation without results."""
    return jax.make_jaxpr(lambda: jax.debug.callback(print))().effects


def _lowering(context: Any, *operands: Any, receive: Callable[..., Any]) -> Any:
    if _has_several_devices(context):
        return mlir.lower_fun(partial(_debug_callback, receive))(context, *operands)
    avals = list(context.avals_in)
    mlir.emit_python_callback(context, receive, None, operands, avals, [], has_side_effect=True)
    return []


def _ask_lowering(context: Any, operand: Any, *, answer: Callable[..., Any]) -> Any:
    if _has_several_devices(context):
        callback = partial(io_callback, answer, [jax.ShapeDtypeStruct((), _ANSWER.dtype)])
        return mlir.lower_fun(callback)(context, operand)
    avals = list(context.avals_in), [_ANSWER]
    return mlir.emit_python_callback(
        context, answer, None, [operand], *avals, has_side_effect=True
    )[0]


def _has_several_devices(context: Any) -> bool:
    """Then we leave it to JAX to decide on which of them a callback runs."""
    return getattr(context.module_context.axis_context, "num_devices", None) != 1


def _debug_callback(receive: Callable[..., Any], *values: Any) -> list[Any]:
    jax.debug.callback(receive, *map(_gathered, values))
    return []


def _gathered(x: Any) -> Any:
    """XLA warns if it has to gather a sharded array for a callback by itself."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or mesh.manual_axes:
        return x
    gather = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    return gather(x, jax.NamedSharding(mesh, jax.P()))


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
_record_p.def_effectful_abstract_eval(lambda *avals, receive: ([], effects()))
mlir.register_lowering(_record_p, _lowering)
_ask_p.def_effectful_abstract_eval(lambda aval, answer: (_ANSWER, effects()))
mlir.register_lowering(_ask_p, _ask_lowering)
