"""The problems that one rule of a program poses: alone, and as its program uses it.

A rule may be wrong alone, and right for all that its program asks of it. Its operands may be tied
together, as `x` is to its precomputed logsumexp. Or its results may have a freedom that the program
ignores, as two potentials do if only their sum is used.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._numerics.arrays import signed
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import from_vector, to_host, width
from jgradcheck._program.analyses.cotangents import received
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.core.dtypes import roundoff
from jgradcheck._program.core.isolate import isolated
from jgradcheck._program.core.walk import is_float

_DIRECTIONS = 4  # A real fault does not all but vanish along this many.


def alone(suspect: Suspect, operands: Sequence[Any]) -> Problem:
    """The suspect as a function of those of its operands that are differentiated."""
    xs = [operands[i] for i in suspect.moving]
    return Problem(suspect.alone(operands), xs, suspect.names, suspect.output_names, generic=False)


def operand_motions(
    problem: Problem,
    leaves: Sequence[int],
    operands_at: Callable[[Sequence[Any]], list[Any]],
    moved: Callable[[int, int, float], Any],
) -> list[dict[int, np.ndarray]]:
    """For a few directions of `leaves`: how fast each float operand of a call moves.

    `moved(leaf, k, step)` gives a leaf after a step along its k-th direction.
    """
    motions = []
    for k in range(max(_DIRECTIONS, min(len(leaves), 2 * _DIRECTIONS))):
        leaf = leaves[k % len(leaves)]
        step = roundoff(problem.xs[leaf].dtype) ** (1 / 3)  # Balances truncation and rounding.
        sides = (moved(leaf, k, h) for h in (step, -step))
        up, down = (operands_at([*problem.xs[:leaf], x, *problem.xs[leaf + 1 :]]) for x in sides)
        floats = [i for i, value in enumerate(up) if is_float(value)]
        motions.append({i: (np.asarray(up[i]) - np.asarray(down[i])) / (2 * step) for i in floats})
    return motions


def in_context(suspect: Suspect, here: list[Any], motions: list[dict[int, np.ndarray]]) -> Problem:
    """The suspect as a function of how far its operands move from `here` along those motions."""
    floats = list(motions[0])
    rule = isolated(suspect.site, here, floats, suspect.live)

    def along(distances: Any) -> Sequence[Any]:
        operands = []
        for i in floats:
            shift = sum(t * motion[i] for t, motion in zip(distances, motions, strict=True))
            shift = shift if i in suspect.moving else jax.lax.stop_gradient(shift)
            operands.append(here[i] + jnp.asarray(shift).astype(here[i].dtype))
        return rule(*operands)

    origin = jax.device_put(np.zeros(len(motions), np.float32))
    return Problem(along, [origin], ["distance"], suspect.output_names, generic=False)


def as_used(problem: Problem, suspect: Suspect, seed: int) -> Iterator[tuple[Problem, Problem]]:
    """For each call: the rule's results weighted by their real cotangents, and by scrambled ones.

    A plain sum of one result is left out. It hides many faults, and is how a test makes a scalar.
    """
    assert problem.program is not None
    rng, outputs = np.random.default_rng([seed, 5]), problem.outputs
    weights = signed(rng, outputs.size)
    seeds = outputs.cotangents(weights, [y.dtype for y in outputs.arrays])

    def scrambled(cotangent: jax.Array) -> jax.Array:
        factors = signed(rng, cotangent.size * width(cotangent.dtype))
        return cotangent * from_vector(factors, cotangent.shape, cotangent.dtype)

    for operands, cotangents in received(problem.program, suspect, problem.xs, seeds):
        first = to_host(cotangents[0]).reshape(-1)
        if len(cotangents) > 1 or (first != first[:1]).any():
            others = list(map(scrambled, cotangents))
            yield _weighted(suspect, operands, cotangents), _weighted(suspect, operands, others)


def _weighted(suspect: Suspect, operands: list[Any], cotangents: Sequence[Any]) -> Problem:
    rule = alone(suspect, operands)

    def total(*xs: Any) -> list[Any]:
        return [sum((c * y).sum().real for c, y in zip(cotangents, rule.fn(*xs), strict=True))]

    return replace(rule, fn=total, output_paths=lambda: ["output"])
