"""Row-sparse gradients."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True, eq=False, init=False)
class IndexedSlices:
    """A gradient that is zero outside some rows, such as that of an embedding table.

    It is a pytree whose shape is static, so it passes in and out of `jax.jit`.

    Attributes:
        values: The rows: `values[k]` belongs to row `indices[k]`.
        indices: Integer row numbers. The values of a repeated row add up.
        dense_shape: The shape of the whole gradient, as a tuple, or None if it is unknown.
    """

    values: Any
    indices: Any
    dense_shape: tuple[int, ...] | None

    def __init__(self, values: Any, indices: Any, dense_shape: Iterable[int] | None) -> None:
        try:
            shape = None if dense_shape is None else tuple(map(operator.index, dense_shape))
        except TypeError:
            raise TypeError(
                "`dense_shape` must be a sequence of integers that are not traced, such as "
                f"`table.shape`, not {dense_shape!r}."
            ) from None
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "indices", indices)
        object.__setattr__(self, "dense_shape", shape)


jax.tree_util.register_dataclass(IndexedSlices, ["values", "indices"], ["dense_shape"])


def is_whole_gradient(node: Any) -> bool:
    """The `is_leaf` that keeps slices in one piece and absent gradients in sight."""
    return node is None or isinstance(node, IndexedSlices)


def densify(grad: Any, like: Any = None) -> Any:
    """`grad` with each `IndexedSlices` as an array, in which repeated rows are added.

    Args:
        grad: `IndexedSlices`, an array, None, or a pytree of those. Arrays and None are returned
            as they are.
        like: The variable, or a pytree of them like `grad`. Its shape overrides `dense_shape`.

    Raises:
        ValueError: The slices do not fit the shape, or an index is negative or too large. Traced
            indices cannot be inspected, so under `jax.jit` such a row is dropped.
    """
    trees = (grad,) if like is None else (grad, like)
    return jax.tree.map(_dense, *trees, is_leaf=is_whole_gradient)


def _dense(grad: Any, like: Any = None) -> Any:
    if not isinstance(grad, IndexedSlices):
        return grad
    if like is not None and not hasattr(like, "shape"):
        raise TypeError(f"`like` must be the variable's array, not {type(like).__name__}.")
    shape = grad.dense_shape if like is None else tuple(like.shape)
    if not shape:
        raise ValueError(
            f"`grad` needs a shape with rows, not {shape}. Set `dense_shape` or pass `like`."
        )
    values, indices = jnp.asarray(grad.values), jnp.asarray(grad.indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"`grad.indices` must be integers, not {indices.dtype}.")
    if values.shape != indices.shape + shape[1:]:
        raise ValueError(
            f"`grad.values` must have shape {indices.shape + shape[1:]}, one row of {shape} for "
            f"each index, not {values.shape}."
        )
    if not isinstance(indices, jax.core.Tracer):
        rows = np.asarray(indices)
        if (outside := rows[(rows < 0) | (rows >= shape[0])]).size:
            raise ValueError(f"`grad.indices` must lie in [0, {shape[0]}), but holds {outside[0]}.")
    zeros = jnp.zeros(shape, values.dtype)
    return zeros.at[indices].add(values, mode="drop", wrap_negative_indices=False)
