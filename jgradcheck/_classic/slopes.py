"""Central differences at a fixed step, in the widest precision that keeps the function's meaning.

No derivative is traced here, so the function need not have one.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.evaluators import Evaluators, has_same_values
from jgradcheck._evaluate.memory import TooLargeError
from jgradcheck._evaluate.sweep import columns
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import to_vector
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter

_MAX_ROUNDING_OF_STEP = (
    1 / 16
)  # A step that rounding can change by this share leaves barely one digit.

# (leaf, some of its positions, a row of the outputs' slopes for each)
Store = Callable[[int, np.ndarray, np.ndarray], None]


def central_slopes(
    problem: Problem, positions: Sequence[np.ndarray], delta: float, store: Store
) -> None:
    """Give `store` the slopes at `positions`, which has an array for each leaf."""
    evaluators = Evaluators(problem, "values", Options(), Meter(), {})
    for evaluator in _wide_forms(evaluators):
        # An error rules out only this precision. The function's own errors are raised below.
        with Attempt("take differences in float64", unless=(TooLargeError,)):
            _sweep(evaluator, positions, delta, store)
            break
    else:
        evaluator = evaluators.own
        _sweep(evaluator, positions, delta, store)
    for leaf, x in enumerate(problem.xs):
        sizes = np.abs(to_vector(x)[positions[leaf]])
        rounding = evaluator.value_roundoff(leaf) * sizes.max(initial=0.0, where=np.isfinite(sizes))
        if rounding > _MAX_ROUNDING_OF_STEP * delta:
            warnings.warn(
                f"`delta` is {delta:g}, but the function rounds {problem.paths[leaf]} by up to "
                f"{rounding:.1g}, so the differences are mostly noise. Raise `delta`, or use "
                "jgradcheck.check, which chooses its own steps.",
                RuntimeWarning,
                stacklevel=3,
            )
            return


def _sweep(
    evaluator: Evaluator, positions: Sequence[np.ndarray], delta: float, store: Store
) -> None:
    for leaf, chosen in enumerate(positions):
        for rows, up, down in columns(evaluator, leaf, chosen, np.full(len(chosen), delta)):
            store(leaf, chosen[rows], (up - down) / (2 * delta))


def _wide_forms(evaluators: Evaluators) -> Iterator[Evaluator]:
    """The float64 evaluators, best first."""
    widened = evaluators.widened
    partly_narrow = widened is None or any(path.opaque > FLOAT64 for path in widened.flows)
    # Called anew in float64, it may be another function: its random bits differ.
    if (
        partly_narrow
        and evaluators.retraced
        and has_same_values(evaluators.retraced, evaluators.own)
    ):
        yield evaluators.retraced
    if widened is not None:
        yield widened
