"""Turn a function into one of flat lists of arrays, which `jax.custom_vjp` can wrap safely."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._program.core.walk import is_float

Arrays = list[jax.Array]
Gradients = list[jax.Array | None]
Staged = Callable[[Arrays, Arrays], Arrays]


def as_arrays(tree: Any, name: str) -> Any:
    """`tree` with a JAX array for every leaf. `name` is what an error calls the tree."""

    def convert(path: Any, leaf: Any) -> jax.Array:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise ValueError(
                f"`{name}{jax.tree_util.keystr(path)}` must be an array, not "
                f"{type(leaf).__name__}. Bind other values to the function with functools.partial."
            )
        return jnp.asarray(leaf)

    return jax.tree.map_with_path(convert, tree)


def require_callable(value: Any, name: str) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be a function, not {type(value).__name__}.")


def stage(fn: Callable[..., Any], *args: Any) -> tuple[Staged, Arrays, Any]:
    """Trace `fn(*args)` into `(run, captured, output_shapes)`.

    `captured` holds the tracers that `fn` closes over, and `run(leaves_of_args, captured)` returns
    the leaves of its output. `jax.closure_convert` leaves traced integers and keys in the closure,
    where they have expired by the time the backward pass of a jitted or scanned function runs.
    """
    # JAX caches traces by function. A new lambda forces a new trace, which sees the closure as it
    # is now.
    closed, shapes = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
    fixed = [None if isinstance(const, jax.core.Tracer) else const for const in closed.consts]
    captured: Arrays = [const for const in closed.consts if isinstance(const, jax.core.Tracer)]

    # In newer JAX a jaxpr holds its constants. Trace it again, to one that holds no tracer.
    hoisted = jax.make_jaxpr(
        lambda leaves, captured: jax.core.eval_jaxpr(closed.jaxpr, filled(fixed, captured), *leaves)
    )(jax.tree.leaves(args), captured)

    def run(leaves: Arrays, captured: Arrays) -> Arrays:
        return jax.core.eval_jaxpr(hoisted.jaxpr, hoisted.consts, *leaves, *captured)

    return run, captured, shapes


def filled(slots: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`slots` with each None replaced by the next of `values`."""
    remaining = iter(values)
    return [next(remaining) if slot is None else slot for slot in slots]


def staged_vjp(
    run: Staged, leaves: Arrays, captured: Arrays
) -> tuple[Arrays, Callable[[Arrays], tuple[Gradients, Gradients]]]:
    """`jax.vjp`, but the gradient of an integer or key is None: a loop cannot carry `float0`."""
    outputs, pullback = jax.vjp(run, leaves, captured)
    return outputs, lambda cotangents: jax.tree.map(floats_only, pullback(cotangents))


def floats_only(array: jax.Array) -> jax.Array | None:
    return array if is_float(array) else None
