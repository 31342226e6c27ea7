"""All-close for pytrees, in which a NaN matches nothing."""

import math
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# TensorFlow's assertAllClose default, so that ported tests keep their meaning: 8 float32 ulps.
DEFAULT_TOLERANCE = 1e-6
# Enough leaves to show a pattern, and few enough that a whole model's failure fits a screen.
_LEAVES_SHOWN = 10


def assert_trees_close(
    actual: Any, expected: Any, *, rtol: float = DEFAULT_TOLERANCE, atol: float = DEFAULT_TOLERANCE
) -> None:
    """Assert that `|actual - expected| <= atol + rtol * |expected|` in every entry of every leaf.

    Structures and shapes must be equal; dtypes need not be. A NaN matches nothing, not even
    another NaN, and an infinity only itself. Random keys and leaves that are not numbers must be
    equal.

    Raises:
        AssertionError: It names the leaves that differ, and the worst entry of each.
    """
    __tracebackhide__ = True
    require_tolerances(rtol, atol)
    structure: object
    ours, structure = jax.tree.flatten_with_path(actual)
    theirs, expected_structure = jax.tree.flatten(expected)
    if structure != expected_structure:
        raise AssertionError(
            f"The structures differ.\n  actual:   {structure}\n  expected: {expected_structure}"
        )
    problems = [
        f"  actual{jax.tree_util.keystr(path)}: {problem}"
        for (path, leaf), other in zip(ours, theirs, strict=True)
        if (problem := _difference(leaf, other, rtol, atol))
    ]
    if problems:
        heading = f"Not close in {len(problems)} of {len(ours)} leaves (rtol={rtol}, atol={atol})."
        hidden = len(problems) - _LEAVES_SHOWN
        rest = [f"  and {hidden} more"] if hidden > 0 else []
        raise AssertionError("\n".join([heading, *problems[:_LEAVES_SHOWN], *rest]))


def require_tolerances(rtol: Any, atol: Any) -> None:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not isinstance(value, Real):
            raise TypeError(f"`{name}` must be a real number, not {value!r}.")
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"`{name}` must be finite and not negative, not {value}.")


def _difference(actual: Any, expected: Any, rtol: float, atol: float) -> str | None:
    """How two leaves differ, or None if they match."""
    if _has_dtype(actual, jax.dtypes.prng_key) and _has_dtype(expected, jax.dtypes.prng_key):
        return _difference(jax.random.key_data(actual), jax.random.key_data(expected), 0, 0)
    a, b = _numbers(actual), _numbers(expected)
    if a is None or b is None:
        equal = type(actual) is type(expected) and np.array_equal(actual, expected)
        return None if equal else f"{actual!r}, expected {expected!r}"
    if a.shape != b.shape:
        return f"shape {a.shape}, expected {b.shape}"
    with np.errstate(invalid="ignore", over="ignore"):
        wrong = ~np.isclose(a, b, rtol=rtol, atol=atol)
        gaps = np.where(wrong, np.abs(a - b), 0)
    if not wrong.any():
        return None
    index = np.unravel_index(np.argmax(gaps), a.shape)  # argmax takes a NaN as the largest.
    text = f"{a[index]:.9g}, expected {b[index]:.9g}"
    text += " (a NaN never matches)" if np.isnan(gaps[index]) else f" (off by {gaps[index]:.3g})"
    if not a.ndim:
        return text
    return f"{wrong.sum()} of {a.size} entries differ; at {[int(i) for i in index]}, {text}"


def _numbers(leaf: Any) -> np.ndarray | None:
    """A leaf in double precision, where a narrow dtype cannot round or wrap the difference."""
    if _has_dtype(leaf, jax.dtypes.float0):
        return np.zeros(leaf.shape)
    if isinstance(leaf, int | float | complex) or _has_dtype(leaf, jnp.number, jnp.bool_):
        return np.asarray(leaf).astype(np.complex128 if np.iscomplexobj(leaf) else np.float64)
    return None


def _has_dtype(leaf: Any, *kinds: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    return is_array and any(jnp.issubdtype(leaf.dtype, kind) for kind in kinds)
