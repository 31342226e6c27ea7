"""Whole Jacobians, by reverse mode and by central differences."""

import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgradcheck._classic.point import arrays, describe_outputs, problem_at
from jgradcheck._classic.slopes import central_slopes
from jgradcheck._evaluate import memory
from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.evaluators import Evaluators
from jgradcheck._options import Options, require_positive
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import width
from jgradcheck._runtime.progress import Meter, progress_bar
from jgradcheck._runtime.scope import checking

Pair = tuple[np.ndarray, np.ndarray]

# How custom_vjp refuses a gradient of the wrong shape. It has no other way to tell us the shapes.
_REFUSED_SHAPE = re.compile(
    r"produced an output of [^\[]*\[([\d,]*)\].*? an input of [^\[]*\[([\d,]*)\]", re.DOTALL
)


def compute_gradient(
    fn: Callable[..., Any], x: Any, *, delta: float = 1e-3, layout: str = "xy"
) -> Any:
    """The Jacobian of `fn` at `x`, by `jax.vjp` and by central differences.

    Autodiff runs in the function's own dtypes, and the differences in float64. Arrays are flattened
    row by row, and a complex entry counts as two reals: its real part, then its imaginary part.

    Args:
        fn: Returns one floating-point array.
        x: One array, or a list or tuple of them, for `fn(*x)`. A `jax.ShapeDtypeStruct` stands for
            a uniform sample from [0, 1), which is the same in every call.
        delta: How far each entry moves, up and down.
        layout: `"xy"` for a row for each input entry, or `"yx"` for a row for each output entry.

    Returns:
        `(theoretical, numerical)`, two NumPy matrices in the real dtype of `x`. For a list or tuple
        of arrays, a list with such a pair for each.

    Raises:
        TypeError, ValueError: For bad arguments, for Jacobians too large for memory, and for an
            empty output whose gradient is not zeros of the right shape.
    """
    if layout not in ("xy", "yx"):
        raise ValueError(f'`layout` must be "xy" or "yx", not {layout!r}.')
    pairs = _jacobians(fn, x, delta)
    if layout == "yx":
        pairs = [(theoretical.T, numerical.T) for theoretical, numerical in pairs]
    return pairs if isinstance(x, list | tuple) else pairs[0]


def compute_gradient_error(fn: Callable[..., Any], x: Any, *, delta: float = 1e-3) -> float:
    """The largest absolute difference between the Jacobians of `compute_gradient`.

    It is 0 if they are empty, and NaN if any entry is NaN, so assert `error < bound`.
    """
    with np.errstate(all="ignore"):
        gaps = [
            np.abs(theoretical.astype(np.float64) - numerical.astype(np.float64)).max(initial=0.0)
            for pair in _jacobians(fn, x, delta)
            for theoretical, numerical in zip(*pair, strict=True)  # By rows, to make no large copy.
        ]
        return float(np.max(gaps, initial=0.0))


def _jacobians(fn: Callable[..., Any], x: Any, delta: float) -> list[Pair]:
    require_positive("delta", delta)
    with checking():
        problem = problem_at(fn, arrays(x))
        if len(problem.outputs.arrays) != 1:
            raise ValueError(
                f"`fn` must return one floating-point array, not {describe_outputs(problem)}. "
                "Choose one or join them, or use jgradcheck.check, which takes any pytrees."
            )
        pairs, outputs = _allocated(problem), problem.outputs.size
        reverse = _reverse_mode(problem)
        positions = [np.arange(len(numerical)) for _, numerical in pairs]
        with progress_bar(outputs + sum(map(len, positions)), None) as meter:
            for output in range(outputs):
                derived = reverse.pull(np.eye(1, outputs, output)[0])
                for leaf, (theoretical, _) in enumerate(pairs):
                    theoretical[:, output] = derived.gradient(leaf)
                meter.count(1)

            def store(leaf: int, at: np.ndarray, slopes: np.ndarray) -> None:
                pairs[leaf][1][at] = slopes
                meter.count(len(at))

            if outputs:
                central_slopes(problem, positions, float(delta), store)
    return pairs


def _allocated(problem: Problem) -> list[Pair]:
    outputs = problem.outputs.size
    kinds = [((x.size * width(x.dtype), outputs), jnp.finfo(x.dtype).dtype) for x in problem.xs]
    needed = sum(2 * inputs * outputs * dtype.itemsize for (inputs, _), dtype in kinds)
    if needed > (allowed := memory.host_budget()):
        raise memory.TooLargeError(
            f"The Jacobians of {outputs:,} outputs by {sum(shape[0] for shape, _ in kinds):,} "
            f"entries of `x` need {needed / 2**30:,.1f} GiB, and this machine can spare "
            f"{allowed / 2**30:,.1f} GiB. Use jgradcheck.check, which never forms a Jacobian."
        )
    return [(np.zeros(*kind), np.zeros(*kind)) for kind in kinds]


def _reverse_mode(problem: Problem) -> Evaluator:
    """The function as it stands, after one backward pass, which an empty output must have too."""
    empty = problem.outputs.size == 0
    try:
        own = Evaluators(problem, "rev", Options(), Meter(), {}).own
    except ValueError as error:
        if not (empty and (refused := _REFUSED_SHAPE.search(str(error)))):
            raise
        got, expected = (tuple(map(int, re.findall(r"\d+", dims))) for dims in refused.groups())
        raise ValueError(
            f"Empty gradient has wrong shape: expected {expected}, got {got}"
        ) from error
    for leaf, path in enumerate(problem.paths if empty else ()):
        if own.at_point.gradient(leaf).any():
            raise ValueError(
                f"Empty tensor with nonzero gradients: `fn` returns no entries, so the gradient "
                f"of {path} must be zero. Mend the backward rule."
            )
    return own
