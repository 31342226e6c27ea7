"""Record the cotangents that a rule receives in a program's backward pass.

A rule can be wrong for an arbitrary cotangent and yet right for every cotangent that its program
gives it. To tell, we need the real ones.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from jgradcheck._program.analyses.suspects import Suspect, recordable, restored, spread
from jgradcheck._program.core.isolate import run_equation
from jgradcheck._program.core.record import record
from jgradcheck._program.core.sharding import placed_as, replicated
from jgradcheck._program.core.trace import Program, differentiate, evaluate
from jgradcheck._program.interpreters.tap import recorded
from jgradcheck._program.transforms.variants import substituted


def received(
    program: Program, suspect: Suspect, point: Sequence[Any], seeds: Sequence[Any]
) -> list[tuple[list[Any], list[Any]]]:
    """For some of a suspect's calls, its operands and the cotangents of its live results.

    We pass the results through an identity whose backward function records what it is given, and
    then run the program's backward pass from `seeds`.
    """
    eqn, log = suspect.site.eqn, list[Any]()

    def backward(operands: list[Any], cotangents: list[Any]) -> tuple[None, list[Any]]:
        record(log.append, jax.tree.map(replicated, (operands, cotangents)))
        return None, cotangents

    recorder = jax.custom_vjp(lambda operands, results: results)
    recorder.defvjp(lambda operands, results: (results, operands), backward)

    def watched(*operands: Any) -> list[Any]:
        before, results = recordable(suspect.site, operands), run_equation(eqn, operands)
        seen = recorder(jax.lax.stop_gradient(before), [results[i] for i in suspect.live])
        return [dict(zip(suspect.live, seen, strict=True)).get(i, y) for i, y in enumerate(results)]

    edited = substituted(program, {suspect.site: watched})
    derivative = Program.trace(differentiate(edited, "rev", len(point)), [*point, *seeds])
    inputs = [*derivative.consts, *point, *seeds]
    calls = recorded(jax.jit(partial(evaluate, derivative.jaxpr)), inputs, log)
    avals = [eqn.outvars[i].aval for i in suspect.live]
    return [
        (
            restored(eqn.invars, operands, inputs),
            [placed_as(c, aval, inputs) for c, aval in zip(cotangents, avals, strict=True)],
        )
        for operands, cotangents in spread(calls)
    ]
