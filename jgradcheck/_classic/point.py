"""The argument `x` of the classic checkers, as a point at which to study a function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._options import Options
from jgradcheck._problem import pose
from jgradcheck._problem.arguments import is_floating
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import width

_SAMPLE_SEED = 0  # With RandomState, it gives TensorFlow's point after `numpy.random.seed(0)`.


def problem_at(fn: Callable[..., Any], args: Sequence[Any]) -> Problem:
    leaves = jax.tree.leaves(args)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "`x` holds a tracer. Call this outside jit, vmap and grad, with concrete arrays."
        )
    if not any(map(is_floating, leaves)):
        raise ValueError(
            "`x` holds nothing to differentiate. Pass at least one floating-point array or "
            "number (2.0, not 2)."
        )
    return pose.check(fn, args, Options(), every_float=True)


def describe_outputs(problem: Problem) -> str:
    return ", ".join(f"{y.dtype}{list(y.shape)}" for y in problem.outputs.arrays)


def arrays(x: Any) -> list[Any]:
    """One array or a list of them, as a list, with a sample for each `jax.ShapeDtypeStruct`."""
    several = isinstance(x, list | tuple)
    rng = np.random.RandomState(_SAMPLE_SEED)
    found = []
    for i, item in enumerate(x if several else [x]):
        if isinstance(item, jax.ShapeDtypeStruct) and jnp.issubdtype(item.dtype, jnp.inexact):
            item = _uniform(rng, item.shape, jax.dtypes.canonicalize_dtype(item.dtype))
        if not is_floating(item):
            kind = getattr(item, "dtype", type(item).__name__)
            raise TypeError(
                f"`x{f'[{i}]' if several else ''}` must be a floating-point or complex array, not "
                f"{kind}. Bind other arguments with functools.partial, or use jgradcheck.check, "
                "which takes any pytrees."
            )
        found.append(item)
    return found


def _uniform(rng: np.random.RandomState, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    below_one = 1 - float(jnp.finfo(dtype).epsneg)  # In half precision a sample can round up to 1.
    parts = np.minimum(rng.random_sample((width(dtype), *shape)), below_one)
    return np.asarray(parts[0] if len(parts) == 1 else parts[0] + 1j * parts[1]).astype(dtype)
