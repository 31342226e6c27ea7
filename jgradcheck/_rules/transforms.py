"""Scale and clip gradients, one at a time."""

import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, SequenceKey, keystr
from jax.typing import ArrayLike

from jgradcheck._program.core.walk import is_float
from jgradcheck._rules.slices import IndexedSlices, is_whole_gradient

Pair = tuple[Any, Any]


def multiply_gradients(grads_and_vars: list[Pair], multipliers: Mapping[Any, Any]) -> list[Pair]:
    """Scale the gradients of some variables, and return the pairs in the same order.

    Args:
        grads_and_vars: A list of `(gradient, variable)`. A gradient is an array, `IndexedSlices`
            or None. A variable is a name, a path, any other hashable, or an object with a `name`.
        multipliers: Factors keyed by variable, or failing that by its `name`. Each may be traced,
            and is cast and broadcast to its gradient. Keys that match nothing are ignored.

    Raises:
        ValueError: `grads_and_vars` is not a list, `multipliers` is empty or not a dict, or the
            gradient of a matched variable is None.
    """
    if not isinstance(grads_and_vars, list):
        raise ValueError(
            "`grads_and_vars` must be a list of (gradient, variable) pairs, not "
            f"{type(grads_and_vars).__name__}. For a pytree, use transform_gradients."
        )
    if not hasattr(multipliers, "shape") and not multipliers:
        raise ValueError("`multipliers` is empty. Give at least one, or leave this call out.")
    _require_mapping(multipliers)
    result = []
    for grad, variable in _pairs(grads_and_vars):
        if keys := [key for key in _handles(variable) if key in multipliers]:
            grad = _multiplied(grad, multipliers[keys[0]], keys[0])
        result.append((grad, variable))
    return result


def clip_gradient_norms(grads_and_vars: Iterable[Pair], max_norm: ArrayLike) -> list[Pair]:
    """Shrink each gradient, separately, to an L2 norm of at most `max_norm`.

    The norm of `IndexedSlices` is that of the stored values, with repeated rows not merged. None
    passes through, and one NaN makes the whole of its gradient NaN.

    Args:
        grads_and_vars: `(gradient, variable)` pairs. The variables are only handed back.
        max_norm: A positive scalar, which may be traced.
    """
    _require_real_scalar(max_norm, "max_norm")
    if not isinstance(max_norm, jax.core.Tracer) and np.asarray(max_norm) <= 0:
        raise ValueError(f"`max_norm` must be positive, not {max_norm}.")
    return [(_clipped(grad, max_norm), variable) for grad, variable in _pairs(grads_and_vars)]


def transform_gradients(
    grads: Any, *, multipliers: Mapping[Any, Any] | None = None, clip_norm: ArrayLike | None = None
) -> Any:
    """Multiply a pytree of gradients, then clip each one separately.

    Args:
        grads: A pytree of arrays, `IndexedSlices` and None.
        multipliers: Factors keyed by path: `"dense/bias"`, `"['dense']['bias']"`,
            `("dense", "bias")` or a JAX key path. The path of a subtree covers every gradient in
            it, and the longest path wins. A key that matches nothing draws a warning.
        clip_norm: The largest L2 norm of any one gradient. Unless it is positive, nothing is
            clipped. It and the factors may be traced.
    """
    if multipliers is not None:
        _require_mapping(multipliers)
    if clip_norm is not None:
        _require_real_scalar(clip_norm, "clip_norm")
    if multipliers:
        grads = _multiplied_by_path(grads, multipliers)
    if clip_norm is None:
        return grads
    limit = jnp.where(jnp.greater(clip_norm, 0), clip_norm, jnp.inf)
    return jax.tree.map(lambda grad: _clipped(grad, limit), grads, is_leaf=is_whole_gradient)


def _multiplied_by_path(grads: Any, multipliers: Mapping[Any, Any]) -> Any:
    entries, structure = jax.tree.flatten_with_path(grads, is_leaf=is_whole_gradient)
    result, matched = [], set()
    for path, grad in entries:
        keys = [key for key in _covering_keys(path) if key in multipliers]
        matched.update(keys)
        # A subtree may hold frozen parameters; only naming an absent gradient itself is a mistake.
        if keys and (not _is_absent(grad) or keys[0] in _spellings(path)):
            grad = _multiplied(grad, multipliers[keys[0]], keys[0])
        result.append(grad)
    if unmatched := [key for key in multipliers if key not in matched]:
        example = f" Its paths look like {_spellings(entries[0][0])[0]!r}." if entries else ""
        warnings.warn(
            f"`multipliers` has keys that match nothing in `grads`: {unmatched}.{example}",
            stacklevel=3,
        )
    return jax.tree.unflatten(structure, result)


def _covering_keys(path: tuple[Any, ...]) -> list[Hashable]:
    """Every key that selects the leaf at `path`, the most specific first."""
    return [key for length in range(len(path), -1, -1) for key in _spellings(path[:length])]


def _spellings(path: tuple[Any, ...]) -> list[Hashable]:
    plain = tuple(
        k.idx if isinstance(k, SequenceKey) else k.name if isinstance(k, GetAttrKey) else k.key
        for k in path
    )
    return [keystr(path, simple=True, separator="/"), keystr(path), plain, path]


def _handles(variable: Any) -> list[Hashable]:
    """The keys that can stand for a variable, in order of precedence."""
    names = [variable.name] if hasattr(variable, "name") else []
    try:
        hash(variable)
    except TypeError:
        if not names:
            raise TypeError(
                f"`grads_and_vars` holds a variable of type {type(variable).__name__}, which "
                "cannot be a key of `multipliers`. Pair each gradient with a name or a path."
            ) from None
        return names
    return [variable, *names]


def _multiplied(grad: Any, multiplier: Any, key: Hashable) -> Any:
    if _is_absent(grad):
        raise ValueError(f"`multipliers[{key!r}]` scales a gradient that is None. Remove that key.")
    values = _stored_values(grad)
    try:
        # jnp.asarray alone would read the text "2" as a number.
        jax.tree.map(jax.typeof, multiplier)
        factor = jnp.broadcast_to(jnp.asarray(multiplier, values.dtype), values.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`multipliers[{key!r}]` must be a number, or an array that broadcasts to the "
            f"gradient's shape {values.shape}, not {multiplier!r}."
        ) from error
    return _with_values(grad, values * factor)


def _clipped(grad: Any, max_norm: ArrayLike) -> Any:
    if _is_absent(grad):
        return grad
    values = _stored_values(grad)
    wide = values if jnp.finfo(values.dtype).bits >= 32 else values.astype(jnp.float32)
    info = jnp.finfo(wide.dtype)
    limit = jnp.maximum(jnp.asarray(max_norm, info.dtype), 0)
    # The gradients most in need of clipping are those whose squares overflow, so divide by the
    # largest entry first. The bounds keep its reciprocal, which XLA may multiply by, from zero.
    peak = jnp.max(jnp.abs(jax.lax.stop_gradient(wide)), initial=0)
    scale = jnp.clip(peak, info.tiny, 1 / info.tiny)
    unit = wide / scale.astype(wide.dtype)
    squares = jnp.sum(jnp.real(unit * jnp.conj(unit)))
    # The inner `where`s keep the derivative finite at a zero gradient and at an infinite limit.
    length = jnp.sqrt(jnp.where(squares == 0, 1, squares))
    within = length * scale <= limit
    shrunk = unit * (jnp.where(within, 0, limit) / length).astype(wide.dtype)
    return _with_values(grad, jnp.where(within, values, shrunk.astype(values.dtype)))


def _is_absent(grad: Any) -> bool:
    """None, or what `jax.grad(..., allow_int=True)` gives an integer."""
    return grad is None or getattr(grad, "dtype", None) == jax.dtypes.float0


def _stored_values(grad: Any) -> jax.Array:
    values = jnp.asarray(grad.values if isinstance(grad, IndexedSlices) else grad)
    if not is_float(values):
        raise TypeError(f"A gradient must have a floating-point dtype, not {values.dtype}.")
    return values


def _with_values(grad: Any, values: jax.Array) -> Any:
    if isinstance(grad, IndexedSlices):
        return IndexedSlices(values, grad.indices, grad.dense_shape)
    return values


def _pairs(grads_and_vars: Iterable[Any]) -> Iterator[Pair]:
    for position, pair in enumerate(grads_and_vars):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                f"`grads_and_vars[{position}]` must be a (gradient, variable) pair. "
                "For a pytree of gradients, use transform_gradients."
            )
        yield pair[0], pair[1]


def _require_mapping(multipliers: Any) -> None:
    if not isinstance(multipliers, Mapping):
        raise ValueError(
            f"`multipliers` must be a dict such as {{'w': 0.1}}, not {type(multipliers).__name__}."
        )


def _require_real_scalar(value: Any, name: str) -> None:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.shape or not any(jnp.issubdtype(array.dtype, k) for k in (jnp.integer, jnp.floating)):
        raise TypeError(f"`{name}` must be one real number, not {value!r}.")
    if not isinstance(array, jax.core.Tracer) and np.isnan(array):
        raise ValueError(f"`{name}` must be a positive number, not NaN.")
