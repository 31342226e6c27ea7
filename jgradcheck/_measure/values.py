"""Measurements that need no step: is the function repeatable, and do its evaluations agree?"""

from functools import cached_property, partial

import jax
import numpy as np

from jgradcheck._evaluate.evaluator import DerivativeRun, Evaluator
from jgradcheck._evaluate.evaluators import Evaluators, has_same_values
from jgradcheck._judge.evidence import Mismatch
from jgradcheck._judge.thresholds import NOISE_SAFETY_FACTOR
from jgradcheck._judge.tolerance import same_function_rtol, value_tolerance
from jgradcheck._numerics.arrays import close, distance, finite_sizes, rms
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._problem.vectors import Layout
from jgradcheck._program.core.trace import Program, evaluate

_REPEATS = 3  # Runs that must agree. A random mask of a few entries may come up twice by chance.


class ValueChecks:
    """Implements `ValueEvidence`.

    Args:
        evaluators: Those of the problem.
        with_reference: For `compare`, evaluators whose values are the reference's own.
        rtol: The user's.
    """

    def __init__(
        self, evaluators: Evaluators, with_reference: Evaluators | None, rtol: float | None
    ) -> None:
        self._evaluators, self._with_reference, self._rtol = evaluators, with_reference, rtol
        self._own, self._problem = evaluators.own, evaluators.problem
        self._same_function = same_function_rtol(self._own.working_roundoff)
        self._same_values: dict[Evaluator, bool] = {}
        self.finite_share = float(self._own.finite.mean()) if self._own.finite.size else 1.0

    @cached_property
    def is_repeatable(self) -> bool:
        """Only foreign code is tested. A scatter's order of sums may vary, so we allow rounding."""
        own = self._own
        if not any(flow.foreign for flow in own.flows):
            return True

        def results(run: DerivativeRun) -> list[np.ndarray]:
            if own.reverse:
                return [run.values(), np.concatenate(list(map(run.gradient, range(len(own.xs)))))]
            return [run.values(), run.tangent()]

        first = results(own.at_point)
        repeats = (zip(results(own.run()), first, strict=True) for _ in range(_REPEATS - 1))
        return all(close(a, b, self._same_function) for pairs in repeats for a, b in pairs)

    @cached_property
    def traces_alike(self) -> bool:
        problem = self._problem
        if problem.program is None or not problem.generic:
            return True
        programs = problem.program, Program.trace(problem.fn, problem.xs)
        runs = (jax.jit(partial(evaluate, p.jaxpr))([*p.consts, *problem.xs]) for p in programs)
        once, again = map(problem.outputs.pack, runs)
        return close(once, again, self._same_function)

    @cached_property
    def forward_mismatch(self) -> Mismatch | None:
        own, evaluator = self._own, self._evaluators.widened or self._own
        called = evaluator.called_values() if self._problem.values.is_surrogate else evaluator.base
        found = _mismatch(evaluator, evaluator.values_with_derivative, called, self._rtol)
        if found and evaluator is not own and any(f.opaque > FLOAT64 for f in evaluator.flows):
            # Widening around an opaque operation can change the function's meaning, so the mismatch
            # has to show in the user's dtypes too.
            return _mismatch(own, own.values_with_derivative, own.called_values(), None) and found
        return found

    @cached_property
    def reference_mismatch(self) -> Mismatch | None:
        if self._with_reference is None:
            return None
        for path, found, expected in self._problem.discrete:
            if (differ := np.argwhere(found != expected)).shape[0]:
                index = tuple(differ[0].tolist())
                name = path + (str(list(index)) if index else "")
                return Mismatch(name, float(found[index]), float(expected[index]), np.nan)
        evaluator = self._with_reference.widened or self._with_reference.own
        return _mismatch(evaluator, evaluator.called_values(), evaluator.base, self._rtol)

    def same_values(self, evaluator: Evaluator) -> bool:
        """Close to the user's in norm or, if they cancel, no further than rounding moves them."""
        if evaluator not in self._same_values:
            ours, theirs = self._own.values_with_derivative, evaluator.values_with_derivative
            is_close = has_same_values(evaluator, self._own)
            self._same_values[evaluator] = is_close or not _mismatch(evaluator, ours, theirs, None)
        return self._same_values[evaluator]


def _mismatch(
    evaluator: Evaluator, found: np.ndarray, expected: np.ndarray, rtol: float | None
) -> Mismatch | None:
    layout, relative = evaluator.outputs, value_tolerance(evaluator.flows, rtol)
    gap, size = distance(found, expected), _typical(expected, layout)
    if not (gap > relative * size).any():
        return None
    # An output that cancels has no size to go by, so we see how far it moves when the inputs are
    # rounded. In a flat tail it does not move, but it is as noisy as its intermediate results.
    roundoff = max(map(evaluator.value_roundoff, range(len(evaluator.xs))))
    noise = NOISE_SAFETY_FACTOR * evaluator.noise_floor(roundoff)
    here = evaluator.values_with_derivative
    for point in evaluator.neighbours(2 * evaluator.working_roundoff):
        noise = np.maximum(noise, finite_sizes(evaluator.run(point).values() - here))
    excess = gap / (relative * size + _typical(noise, layout) + np.finfo(float).tiny)
    worst = int(np.argmax(excess))
    if excess[worst] <= 1:
        return None
    error = float(gap[worst] / (size[worst] or gap[worst]))
    return Mismatch(layout.name(worst), float(found[worst]), float(expected[worst]), error, worst)


def _typical(values: np.ndarray, layout: Layout) -> np.ndarray:
    """Each entry's size, but no less than the root mean square of its array."""
    sizes = finite_sizes(values)
    for span in layout.spans:
        sizes[span] = np.maximum(sizes[span], rms(sizes[span]))
    return sizes
