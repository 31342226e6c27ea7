"""Find out whether foreign code computes in a narrow dtype behind a wider interface.

Such code does not respond at all to a step below its own rounding, though it follows longer steps.
Differences would take that for a slope of zero.
"""

from collections.abc import Iterator, Sequence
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
from jgradcheck._numerics.slopes import both_sides
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import from_vector, place, to_vector
from jgradcheck._program.analyses.suspects import operand_watcher, reached
from jgradcheck._program.core.dtypes import narrowest
from jgradcheck._program.core.primitives import is_opaque
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._program.core.walk import WIDENED_KERNELS, in_kernel
from jgradcheck._runtime.errors import Attempt

_LONG_STEP = 2.0**-5  # Eight roundings of bfloat16, so that even that responds.
# From a number that a dtype holds exactly, a step of a quarter of a rounding changes no rounded
# input, and about one in six of the results that are rounded later. The other two steps move all.
_STEPS_IN_ROUNDINGS = np.array([1 / 4, 8, 16])
# A missing change counts only if it should have been this many roundings of the declared dtype.
_MIN_VISIBLE_ROUNDINGS = 16
_DIRECTIONS = 4  # So that a function with one output has several samples too.


def with_hidden_rounding(evaluators: Evaluators) -> Evaluator | None:
    """The widest evaluator, with the roundoffs that foreign code shows. None if it hides none."""
    own, traces, problem = evaluators.own, evaluators.traces, evaluators.problem
    if traces is None:
        in_values = in_derivative = _roundoff(problem.fn, problem.xs, own)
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
    found = reached(
        program,
        range(len(args)),
        lambda site: (
            is_opaque(site.eqn) and site.name not in WIDENED_KERNELS and not in_kernel(site)
        ),
    )
    with Attempt("record the operands of opaque operations"):
        calls = operand_watcher(program, [suspect for suspect in found if suspect.moving])(args)
        return ((s.alone(xs[0]), [xs[0][i] for i in s.moving]) for s, xs in calls.items() if xs)
    return iter(())


def _coarsest(calls: Iterator[tuple[Flat, list[Any]]], own: Evaluator) -> float:
    return max((_roundoff(fn, xs, own) for fn, xs in calls), default=FLOAT64)


def _roundoff(fn: Flat, xs: Sequence[Any], own: Evaluator) -> float:
    """That of the narrowest dtype whose short steps most of the outputs fail to follow."""
    roundoffs = [u for u in (BFLOAT16, FLOAT16, FLOAT32) if u > narrowest(xs)]
    if not roundoffs:
        return FLOAT64
    with Attempt("run foreign code alone"):
        if (evaluator := _at_exact_operands(fn, xs, own)) is None:
            return FLOAT64
        group = Group(evaluator, [leaf for leaf, x in enumerate(xs) if x.size])
        directions = [group.draw(Kind.RELATIVE, k, evaluator.weights) for k in range(_DIRECTIONS)]

        def moved(steps: np.ndarray) -> np.ndarray:
            each = (evaluator.along(direction, steps) for direction in directions)
            return np.concatenate([changes(rows, evaluator.base) for rows in each], axis=1)

        long, longer = np.abs(moved(np.array([_LONG_STEP, 2 * _LONG_STEP])))
        follows = longer > long  # A single jump, as `floor` makes, is the same after both steps.
        values = np.tile(np.abs(evaluator.base), _DIRECTIONS)
        least = _MIN_VISIBLE_ROUNDINGS * evaluator.working_roundoff * values
        sizes = values + long / _LONG_STEP  # A result that cancels has the noise of its terms.
        for u in roundoffs:
            steps = u * _STEPS_IN_ROUNDINGS
            up, down = np.split(moved(both_sides(steps)), 2)
            expected = long * (steps[0] / _LONG_STEP)
            should_respond = follows & (expected > least)
            # Code that is hidden in float32 must not be taken for half precision by its noise.
            noise = _MIN_VISIBLE_ROUNDINGS * (FLOAT32 if u > FLOAT32 else FLOAT64) * sizes
            falls_short = (up[0] == 0) | _misses_a_term(steps, up, down, noise)
            if 2 * np.count_nonzero(should_respond & falls_short) > should_respond.sum():
                return u
    return FLOAT64


def _at_exact_operands(fn: Flat, xs: Sequence[Any], own: Evaluator) -> Evaluator | None:
    """The code alone, at the nearest operands that bfloat16 holds. None if it has no value there.

    An evaluator trusts its own point. So we first go there by a step, which has a time limit.
    """

    def evaluator_at(point: Sequence[Any]) -> Evaluator:
        names, eager = [""] * len(xs), isinstance(own, Eager)
        problem = Problem(fn, point, names, lambda: [], generic=False, eager=eager)
        evaluator = Evaluators(problem, "values", Options(seed=own.seed), own.meter).own
        _ = evaluator.base  # The first run has no time limit, and sets that of the others.
        return evaluator

    exact = [to_vector(x).astype(jnp.bfloat16).astype(np.float64) for x in xs]
    moves = [changes(v, to_vector(x)) for v, x in zip(exact, xs, strict=True)]
    there = Direction(moves.__getitem__, dict.fromkeys(range(len(xs)), 1.0))
    if not np.isfinite(evaluator_at(xs).along(there, np.ones(1))).any():
        return None
    pairs = zip(exact, xs, strict=True)
    return evaluator_at([place(from_vector(v, x.shape, x.dtype), x) for v, x in pairs])


def _misses_a_term(
    steps: np.ndarray, up: np.ndarray, down: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """The outputs whose slope at the first step is not the one on which the other two agree.

    That happens if only one term is rounded, as in `x + half_precision(x)`. Kinks would set the two
    longer steps apart too, and a fast wave would show its curvature at the short step.
    """
    short, long, longer = (up - down) / (2 * steps[:, None])
    curvature = np.abs(up[0] + down[0]) / steps[0] ** 2
    explained = NOISE_SAFETY_FACTOR * np.abs(long - longer) + curvature * steps[1]
    return np.abs(short - long) > explained + noise / steps[0]
