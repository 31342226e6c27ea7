"""The gradient of a scalar function by central differences alone."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jgradcheck._classic.point import describe_outputs, problem_at
from jgradcheck._classic.slopes import central_slopes
from jgradcheck._options import require_integer, require_positive
from jgradcheck._problem.arguments import is_floating
from jgradcheck._problem.vectors import from_vector, width
from jgradcheck._runtime.progress import progress_bar
from jgradcheck._runtime.scope import checking


def compute_numeric_gradient(
    fn: Callable[[Any], Any], x: Any, *, delta: float = 1e-4, step: int = 1
) -> Any:
    """The gradient of `fn` at `x` by central differences, to compare with `jax.grad(fn)(x)`.

    The differences are taken in float64, whatever the dtype of `x`. Autodiff is not used, so `fn`
    need not support it.

    Args:
        fn: From `x` to a real scalar.
        x: An array or any pytree. Leaves that are not floating-point stay fixed.
        delta: How far each entry moves, up and down.
        step: Only the entries `flat[::step]` of each leaf are computed. The others are 0.

    Returns:
        A pytree like `x`, of NumPy arrays with the shapes and dtypes that `jax.grad` gives, and
        None for the leaves that stay fixed. A complex entry is d/d(real) - i d/d(imaginary).

    Raises:
        TypeError, ValueError: For bad arguments. What `fn` itself raises comes through unchanged.
    """
    require_positive("delta", delta)
    require_integer("step", step, least=1)
    with checking():
        problem = problem_at(fn, [x])
        if [(y.shape, width(y.dtype)) for y in problem.outputs.arrays] != [((), 1)]:
            raise ValueError(
                f"`fn` must return one real scalar, not {describe_outputs(problem)}. "
                "Reduce its result to a loss, or use compute_gradient for a Jacobian."
            )
        reals = [np.zeros((leaf.size, width(leaf.dtype))) for leaf in problem.xs]
        positions = [np.arange(r.size).reshape(r.shape)[::step].reshape(-1) for r in reals]
        with progress_bar(sum(map(len, positions)), None) as meter:

            def store(leaf: int, at: np.ndarray, slopes: np.ndarray) -> None:
                reals[leaf].flat[at] = slopes[:, 0]
                meter.count(len(at))

            central_slopes(problem, positions, float(delta), store)
        gradients = []
        for parts, leaf in zip(reals, problem.xs, strict=True):
            parts[:, 1:] *= -1
            gradients.append(from_vector(parts.reshape(-1), leaf.shape, leaf.dtype))
    remaining = iter(gradients)
    return jax.tree.map(lambda leaf: next(remaining) if is_floating(leaf) else None, x)
