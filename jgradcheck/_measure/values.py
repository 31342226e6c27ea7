"""Measurements that need no step: is the function repeatable, and do its evaluations agree?"""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from jgradcheck._evaluate.evaluator import Derived, Evaluator
from jgradcheck._evaluate.routes import Routes, has_same_values
from jgradcheck._judge.thresholds import NOISE_SAFETY_FACTOR
from jgradcheck._judge.tolerance import same_function_rtol, value_tolerance
from jgradcheck._numerics.comparison import close, distance, finite_sizes, rms
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import Layout
from jgradcheck._program.core.trace import Program, evaluate

_REPEATS = 3  # Runs that must agree. A random mask of a few entries may come up twice by chance.


@dataclass(frozen=True)
class Mismatch:
    """The output entry where two evaluations of the value differ most."""

    output: str
    found: float
    expected: float
    error: float


def is_repeatable(own: Evaluator) -> bool:
    """Whether foreign code gives the same answers twice. A scatter's order of sums may vary."""
    if not any(path.foreign for path in own.flows):
        return True

    def results(run: Derived) -> list[np.ndarray]:
        if own.reverse:
            return [run.values(), np.concatenate([run.gradient(i) for i in range(len(own.xs))])]
        return [run.values(), run.tangent()]

    relative, first = same_function_rtol(_narrowest(own)), results(own.at_point)
    repeats = (zip(results(own.run()), first, strict=True) for _ in range(_REPEATS - 1))
    return all(close(a, b, relative) for pairs in repeats for a, b in pairs)


def traces_alike(problem: Problem, own: Evaluator) -> bool:
    first, xs = problem.program, problem.xs
    if first is None or not problem.generic:
        return True
    second = Program.trace(problem.fn, xs)
    runs = (jax.jit(partial(evaluate, p.jaxpr))([*p.consts, *xs]) for p in (first, second))
    once, again = map(problem.outputs.pack, runs)
    return close(once, again, same_function_rtol(_narrowest(own)))


def same_values(evaluator: Evaluator, own: Evaluator) -> bool:
    """Close in norm or, for a value that cancels, no further apart than rounding moves it."""
    ours, theirs = own.values, evaluator.at_point.values()
    return has_same_values(evaluator, own) or _mismatch(evaluator, ours, theirs, None) is None


def forward_mismatch(routes: Routes, rtol: float | None) -> Mismatch | None:
    """Between the values under autodiff, where forward rules run, and those of a plain call."""
    own, evaluator = routes.own, routes.widened or routes.own
    plain = evaluator.plain_values() if routes.problem.surrogate else evaluator.base
    found = _mismatch(evaluator, evaluator.values, plain, rtol)
    if found and evaluator is not own and any(path.opaque > FLOAT64 for path in evaluator.flows):
        # Widening around an island can change the meaning, so the user's dtypes must confirm it.
        return _mismatch(own, own.values, own.plain_values(), None) and found
    return found


def reference_mismatch(routes: Routes, rtol: float | None) -> Mismatch | None:
    """Between the function's values and its surrogate's."""
    for path, found, expected in routes.problem.discrete:
        if (differ := np.argwhere(found != expected)).shape[0]:
            index = tuple(differ[0].tolist())
            name = path + (str(list(index)) if index else "")
            return Mismatch(name, float(found[index]), float(expected[index]), np.nan)
    evaluator = routes.widened or routes.own
    return _mismatch(evaluator, evaluator.plain_values(), evaluator.base, rtol)


def _mismatch(
    evaluator: Evaluator, found: np.ndarray, expected: np.ndarray, rtol: float | None
) -> Mismatch | None:
    layout, relative = evaluator.outputs, value_tolerance(evaluator.flows, rtol)
    gap, size = distance(found, expected), _typical(expected, layout)
    if not (gap > relative * size).any():
        return None
    # An output that cancels has no size to go by, but it changes as much when the inputs round.
    # In a flat tail it does not, but it is as noisy as its intermediate results.
    reach, here = NOISE_SAFETY_FACTOR * evaluator.noise_floor(0), evaluator.values
    for point in evaluator.neighbours(2 * _narrowest(evaluator)):
        reach = np.maximum(reach, finite_sizes(evaluator.run(point).values() - here))
    excess = gap / (relative * size + _typical(reach, layout) + np.finfo(float).tiny)
    worst = int(np.argmax(excess))
    if excess[worst] <= 1:
        return None
    error = float(gap[worst] / (size[worst] or gap[worst]))
    return Mismatch(layout.name(worst), float(found[worst]), float(expected[worst]), error)


def _narrowest(evaluator: Evaluator) -> float:
    return max(path.working for path in evaluator.flows)


def _typical(values: np.ndarray, layout: Layout) -> np.ndarray:
    """Each entry's size, but no less than the root mean square of its array."""
    sizes = finite_sizes(values)
    for span in layout.spans:
        sizes[span] = np.maximum(sizes[span], rms(sizes[span]))
    return sizes
