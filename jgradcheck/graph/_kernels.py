"""JAX kernels for the built-in operator types, and the running of one operator."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from jgradcheck.graph._operator import Operator

Kernels = Mapping[str, Callable[..., Any]]
Blobs = dict[str, jax.Array]


def _elementwise(combine: Callable[[Any, Any], Any]) -> Callable[..., jax.Array]:
    def kernel(*terms: jax.Array) -> jax.Array:
        # The built-in makers never sum a gradient back down to the shape of a broadcast input.
        if len({term.shape for term in terms}) > 1:
            shapes = " and ".join(str(term.shape) for term in terms)
            raise ValueError(
                f"Built-in operators do not broadcast, but the inputs have shapes {shapes}. Give "
                "them one shape, or define an operator type that broadcasts."
            )
        return reduce(combine, terms)

    return kernel


def _concat(*pieces: jax.Array, axis: int = 0) -> tuple[jax.Array, jax.Array]:
    return jnp.concatenate(pieces, axis), jnp.array([piece.shape[axis] for piece in pieces])


def _constant_fill(
    like: jax.Array | None = None, *, value: float = 0.0, shape: tuple[int, ...] = ()
) -> jax.Array:
    return jnp.full(shape, value) if like is None else jnp.full_like(like, value)


def sparse_to_dense(indices: jax.Array, values: jax.Array, like: Any) -> jax.Array:
    return jnp.zeros(like.shape, values.dtype).at[indices].add(values)


_BUILT_IN: Kernels = {
    "Add": _elementwise(operator.add),
    "Concat": _concat,
    "ConstantFill": _constant_fill,
    "EnsureDense": lambda x: x,
    # Out of range, a row is NaN and not the nearest row, whose gradient the scatter would drop.
    "Gather": lambda data, indices: jnp.take(data, indices, axis=0),
    "Mul": _elementwise(operator.mul),
    "Negative": operator.neg,
    "SparseToDense": sparse_to_dense,
    "StopGradient": jax.lax.stop_gradient,
    "Sub": _elementwise(operator.sub),
    "Sum": _elementwise(operator.add),
}


def with_built_in(kernels: Any, operators: Iterable[Operator]) -> Kernels:
    """The user's kernels over the built-in ones, once they are known to cover `operators`."""
    kernels = {} if kernels is None else kernels
    if not isinstance(kernels, Mapping) or not all(map(callable, kernels.values())):
        raise TypeError(f"kernels must be a dict from operator type to function, not {kernels!r}.")
    kernels = {**_BUILT_IN, **kernels}
    if missing := sorted({op.type for op in operators if op.outputs} - kernels.keys()):
        raise ValueError(
            f"kernels has nothing for {', '.join(missing)}. Add a JAX function for each: it takes "
            "the operator's inputs by position and its arguments by keyword."
        )
    return kernels


def run(op: Operator, kernels: Kernels, blobs: Mapping[str, jax.Array]) -> Blobs:
    """What `op` writes. One that writes nothing needs no kernel."""
    if op.type not in kernels:
        return {}
    try:
        results = kernels[op.type](*(blobs[name] for name in op.inputs), **dict(op.arguments))
    except Exception as error:
        error.add_note(f"While running {op}")
        raise
    if not op.outputs:
        return {}
    if not isinstance(results, tuple | list):
        results = [] if results is None else [results]
    if len(results) != len(op.outputs):
        raise ValueError(
            f"kernels[{op.type!r}] returned {len(results)} array(s) for {op}. Return one for each "
            "output, as a tuple if there are several."
        )
    return dict(zip(op.outputs, map(jnp.asarray, results), strict=True))
