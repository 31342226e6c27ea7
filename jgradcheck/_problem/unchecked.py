"""Write the report's notes on parts of the arguments that cannot be checked as they were given.

These are arrays hidden in an object that is not a pytree, float64 numbers that do not survive
JAX's cast to float32, and entries that are not finite.
"""

import gc
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._report.figures import count
from jgradcheck._report.phrases import indexed
from jgradcheck._runtime.host import to_host
from jgradcheck._runtime.x64 import ENABLE_X64_NAME

# This is enough to reach the parameters of a model, and still takes no noticeable time.
_MAX_OBJECTS_SEARCHED = 1000
_MAX_LEAVES_NAMED = 3
_NOT_SEARCHED = (type, ModuleType, FunctionType, jax.Array, np.ndarray)


def hidden_arrays(paths: Sequence[str], leaves: Sequence[Any]) -> list[str]:
    """A note for each leaf that is an object with floating-point arrays inside it."""
    return [
        _hidden_note(path, leaf)
        for path, leaf in zip(paths, leaves, strict=True)
        if any(map(_is_float_array, _contents(leaf)))
    ]


def _hidden_note(path: str, leaf: Any) -> str:
    if isinstance(leaf, jax.Ref):
        return f"{path} is a Ref, so it was taken for state and not checked. `wrt` can name it."
    return (
        f"{path} holds arrays, but {type(leaf).__name__} is not a pytree, so they were not "
        "checked. Register the class, as with jax.tree_util.register_dataclass, or pass the arrays."
    )


def _contents(value: Any) -> list[Any]:
    """The objects that `value` refers to, directly or through others, with the nearest first."""
    found = [value]
    for item in found:
        if len(found) < _MAX_OBJECTS_SEARCHED and not isinstance(item, _NOT_SEARCHED):
            found += gc.get_referents(item)[:_MAX_OBJECTS_SEARCHED]
    return found[1:]


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.inexact)


def non_finite_entries(paths: Sequence[str], leaves: Sequence[Any]) -> str:
    """Words for the NaNs among some leaves, or else for their infinities. Empty if it has none."""
    floats = [(path, x) for path, x in zip(paths, leaves, strict=True) if _is_float(x)]
    for test in (np.isnan, np.isinf):
        found = [_entries(path, x, test) for path, x in floats if test(to_host(x)).any()]
        if more := len(found[_MAX_LEAVES_NAMED:]):
            found[_MAX_LEAVES_NAMED:] = [f"and so on in {count(more, 'more leaf', 'more leaves')}"]
        if found:
            return "; ".join(found)
    return ""


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | complex | np.inexact) or _is_float_array(leaf)


def _entries(path: str, leaf: Any, test: Any) -> str:
    x = to_host(leaf)
    where = test(x)
    first = tuple(map(int, np.unravel_index(np.argmax(where), x.shape)))
    word, more = "NaN" if test is np.isnan else str(x[first]), np.count_nonzero(where) - 1
    others = f", as {'is' if more == 1 else 'are'} {more:,} more of its entries" if more else ""
    return f"{indexed(path, first)} is {word}{others}"


def overflow(path: str, leaf: Any) -> Iterator[str]:
    """Yields a note if a finite entry of the leaf becomes infinite in float32."""
    sizes = _sizes_before_cast(leaf)
    if (lost := sizes[np.isfinite(sizes) & np.isinf(sizes.astype(np.float32))]).size:
        yield _cast_note(path, lost.max(), "infinite")


def underflow(path: str, leaf: Any) -> Iterator[str]:
    """Yields a note if a nonzero entry of the leaf becomes zero or subnormal in float32."""
    sizes = _sizes_before_cast(leaf)
    if (lost := sizes[(sizes > 0) & (sizes < np.finfo(np.float32).tiny)]).size:
        yield _cast_note(path, lost.min(), "zero, or nearly so,")


def _sizes_before_cast(leaf: Any) -> np.ndarray:
    """The absolute values of a leaf's entries if JAX will cast it to float32. Otherwise empty."""
    if isinstance(leaf, jax.Array | jax.Ref):
        return np.zeros(0)
    given = np.atleast_1d(leaf)
    return np.zeros(0) if jax.dtypes.canonicalize_dtype(given.dtype) == given.dtype else abs(given)


def _cast_note(path: str, size: float, outcome: str) -> str:
    return (
        f"{path} has an entry of size {size:.3g}, which is {outcome} once JAX casts it from "
        "float64 to float32. So the point that you gave was not checked. "
        f"Use {ENABLE_X64_NAME}(True)."
    )
