"""Find out whether foreign code computes in a narrow dtype behind a wider interface.

Such code does not respond at all to a step below its own rounding, though it follows longer steps.
Differences would take that for a slope of zero.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgradcheck._evaluate.eager import Eager
from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.evaluators import Evaluators
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._judge.differences import Kind
from jgradcheck._judge.thresholds import NOISE_SAFETY_FACTOR
from jgradcheck._measure.group import Group
from jgradcheck._numerics.arrays import changes
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from jgradcheck._numerics.slopes import richardson
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import from_vector, place, to_vector
from jgradcheck._program.analyses.suspects import operand_watcher, reached
from jgradcheck._program.core.dtypes import narrowest
from jgradcheck._program.core.primitives import is_foreign
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._runtime.errors import Attempt

# From a number that a dtype holds exactly, a step of a quarter of a rounding changes no rounded
# input, and about one in six of the results that are rounded later. The other three steps move all.
_STEPS_IN_ROUNDINGS = np.array([1 / 4, 8, 16, 32])
# A missing change counts only if it should have been this many roundings of the declared dtype.
_MIN_VISIBLE_ROUNDINGS = 16
_FLOAT64_NOISE = 256 * FLOAT64  # Ordinary cancellation. A term that it hides is nearly harmless.
# A function with one output needs several samples too. Most code is cleared by the first two.
_DIRECTIONS = (2, 4)


def with_hidden_rounding(evaluators: Evaluators) -> Evaluator | None:
    """The widest evaluator, with the roundoffs that foreign code shows. None if it hides none."""
    own, traces, problem = evaluators.own, evaluators.traces, evaluators.problem
    if traces is None:
        in_values = in_derivative = _roundoff(problem.fn, problem.xs, own)
        if problem.claim.author and own.working_roundoff > FLOAT64:
            claim = problem.claim.derivative(problem.fn, evaluators.mode, len(own.xs))
            in_claim = _roundoff(lambda *xs: claim(*xs, *_seeds(own)), problem.xs, own)
            in_derivative = max(in_values, in_claim)
    else:
        in_values = _coarsest(_foreign_calls(traces.values, own.xs), own)
        in_derivative = _coarsest(_foreign_calls(traces.derivative, [*own.xs, *_seeds(own)]), own)
    if max(in_values, in_derivative) <= FLOAT64:
        return None
    return (evaluators.widened or own).with_foreign_roundoffs(in_values, in_derivative)


def _seeds(own: Evaluator) -> Sequence[Any]:
    if own.reverse:
        return own.cotangents(own.weights)
    return [own.leaves.placed(leaf, own.default_tangent(leaf)) for leaf in range(len(own.xs))]


def _foreign_calls(program: Program, args: Sequence[Any]) -> Iterator[tuple[Flat, list[Any]]]:
    """Each opaque operation as a function of its own, with the operands of its first call."""
    found = reached(program, range(len(args)), is_foreign)
    with Attempt("record the operands of opaque operations"):
        calls = operand_watcher(program, [suspect for suspect in found if suspect.moving])(args)
        return ((s.alone(xs[0]), [xs[0][i] for i in s.moving]) for s, xs in calls.items() if xs)
    return iter(())


def _coarsest(calls: Iterator[tuple[Flat, list[Any]]], own: Evaluator) -> float:
    return max((_roundoff(fn, xs, own) for fn, xs in calls), default=FLOAT64)


def _roundoff(fn: Flat, xs: Sequence[Any], own: Evaluator) -> float:
    """That of the narrowest dtype whose short steps most entries of some output fail to follow."""
    found = FLOAT64
    with Attempt("run foreign code alone"):
        if narrowest(xs) >= BFLOAT16 or (evaluator := _at_exact_operands(fn, xs, own)) is None:
            return found
        group = Group(evaluator, [leaf for leaf, x in enumerate(xs) if x.size])
        # Code that only moves values does no rounding, but the steps in its operands are rounded.
        declared = max(evaluator.working_roundoff, narrowest(xs))

        @cache
        def along(k: int, u: float) -> np.ndarray:
            direction = group.draw(Kind.RELATIVE, k, evaluator.weights)
            return changes(group.values(direction, u * _STEPS_IN_ROUNDINGS), evaluator.base)

        def moved(u: float, directions: int) -> np.ndarray:
            return np.stack([along(k, u) for k in range(directions)], axis=1)

        def share_missed(u: float, directions: int) -> float:
            _, long, longer, *_ = np.abs(moved(BFLOAT16, directions))
            values, slopes = np.abs(evaluator.base), long / (BFLOAT16 * _STEPS_IN_ROUNDINGS[1])
            least = _MIN_VISIBLE_ROUNDINGS * declared * values
            # A single jump, as `floor` makes, is the same after both of the long steps.
            should_respond = (longer > long) & (slopes * u * _STEPS_IN_ROUNDINGS[0] > least)
            # Code that runs in float32 must not be taken for half precision by its noise. A result
            # that cancels has the noise of its terms. Any further noise shows in the curvature.
            known = min(max(found, declared, _FLOAT64_NOISE), FLOAT32)
            noise = known * (values + slopes)
            missed = should_respond & _falls_short(moved(u, directions), u, noise)
            spans = evaluator.outputs.spans
            return max(missed[:, s].sum() / max(should_respond[:, s].sum(), 1) for s in spans)

        for u in (u for u in (FLOAT32, FLOAT16, BFLOAT16) if u > narrowest(xs)):
            if share_missed(u, _DIRECTIONS[0]) >= 1 / 2 and share_missed(u, _DIRECTIONS[1]) > 1 / 2:
                found = u
    return found


def _at_exact_operands(fn: Flat, xs: Sequence[Any], own: Evaluator) -> Evaluator | None:
    """The code alone, at the nearest operands that bfloat16 holds. None if it has no value there.

    An evaluator trusts its own point. So we first go there by a step, which has a time limit.
    """

    def evaluator_at(point: Sequence[Any]) -> Evaluator:
        names, eager = [""] * len(xs), isinstance(own, Eager)
        problem = Problem(fn, point, names, lambda: [], generic=False, eager=eager)
        evaluator = Evaluators(problem, "values", Options(seed=own.seed), own.meter, {}).own
        _ = evaluator.base  # The first run has no time limit, and sets that of the others.
        return evaluator

    exact = [to_vector(x).astype(jnp.bfloat16).astype(np.float64) for x in xs]
    moves = [changes(v, to_vector(x)) for v, x in zip(exact, xs, strict=True)]
    there = Direction(moves.__getitem__, dict.fromkeys(range(len(xs)), 1.0))
    if not np.isfinite(evaluator_at(xs).along(there, np.ones(1))).any():
        return None
    pairs = zip(exact, xs, strict=True)
    return evaluator_at([place(from_vector(v, x.shape, x.dtype), x) for v, x in pairs])


def _falls_short(moved: np.ndarray, u: float, noise: np.ndarray) -> np.ndarray:
    """The outputs whose slope at the short step is zero, or not what long steps converge to.

    The second happens if only one term is rounded, as in `x + half_precision(x)`. A kink or a fast
    wave sets the slopes apart too, but it also gives the short step another curvature.
    """
    steps, (up, down) = u * _STEPS_IN_ROUNDINGS[:, None, None], np.split(moved, 2)
    slopes, curvatures = (up - down) / (2 * steps), (up + down) / steps**2
    coarse, fine = richardson(slopes[:0:-1], steps[:0:-1])
    unseen_curvature = np.abs(curvatures[0] - curvatures[1]) - 2 * noise / steps[0] ** 2
    truncation = np.abs(coarse - fine) + np.abs(slopes[1] - fine) * (steps[0] / steps[1]) ** 2
    explained = NOISE_SAFETY_FACTOR * truncation + unseen_curvature.clip(0) * steps[1]
    return (up[0] == 0) | (np.abs(slopes[0] - fine) > explained + noise / steps[0])
