"""Call plain NumPy and SciPy code as SciPy's own optimisers would.

Such code gets fresh float64 arrays, so it may work in place. What it returns is copied, so it may
return the same buffer each time.
"""

from collections.abc import Callable
from functools import wraps
from numbers import Number
from typing import Any

import jax
import numpy as np

from jgradcheck._numerics.dataflow import FLOAT32, FLOAT64
from jgradcheck._problem.arguments import dtype_of_leaf, is_floating
from jgradcheck._program.analyses.suspects import is_key
from jgradcheck._program.core.dtypes import narrowest
from jgradcheck._program.interpreters.widen import wide
from jgradcheck._runtime.errors import call_user
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

# A number such as 400.25 fits in this many bits. One that needs more was probably rounded to fit.
_BITS_OF_ROUND_NUMBER = 16


def on_numpy(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as a function that takes JAX's arrays too. JAX inside it keeps its present dtypes."""
    x64 = x64_enabled()

    @wraps(fn, updated=())
    def called(*args: Any) -> Any:
        __tracebackhide__ = True
        copies = in_float64(args)
        with enable_x64(x64):
            result = call_user(fn, *copies)
        return jax.tree.map(_copied, result, is_leaf=is_list_of_numbers)

    return called


def in_float64(tree: Any) -> Any:
    """A copy with NumPy arrays in place of JAX's, and with every float in float64."""

    def converted(leaf: Any) -> Any:
        if is_floating(leaf):
            return np.array(leaf, wide(dtype_of_leaf(leaf)))[()]
        return np.array(leaf) if isinstance(leaf, jax.Array) and not is_key(leaf.dtype) else leaf

    return jax.tree.map(converted, tree)


def _copied(leaf: Any) -> Any:
    return np.array(leaf) if isinstance(leaf, np.ndarray | list) else leaf


def is_list_of_numbers(node: Any) -> bool:
    """Whether it is a list, perhaps nested, that SciPy would take for an array."""

    def is_entry(item: Any) -> bool:
        return isinstance(item, Number) or is_list_of_numbers(item)

    return isinstance(node, list) and bool(node) and all(map(is_entry, node))


def is_float64(leaf: Any) -> bool:
    """Whether a leaf is a float64 number or array that does not belong to JAX."""
    return not isinstance(leaf, jax.Array) and dtype_of_leaf(leaf) in (np.float64, np.complex128)


def apparent_roundoff(result: Any) -> float:
    """The unit roundoff of the arithmetic that gave some arrays, even if they were widened since.

    `np.asarray(jax.grad(f)(x), float)` is in float64, but all its entries fit in float32.
    """
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(result) if is_floating(leaf)]
    reals = np.concatenate([[], *(array.real.ravel().astype(float) for array in arrays)])
    mantissas = np.frexp(reals[np.isfinite(reals)])[0]

    def fit_in(bits: int) -> bool:
        return not (np.ldexp(mantissas, bits) % 1).any()

    was_float32 = fit_in(np.finfo(np.float32).nmant + 1) and not fit_in(_BITS_OF_ROUND_NUMBER)
    return max(narrowest(arrays), FLOAT32 if was_float32 else FLOAT64)
