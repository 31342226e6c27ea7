"""Tell from the size of a program, before it is compiled, whether a search can afford it.

Neither tracing nor compiling can be interrupted. And JAX unrolls Python loops, so a double loop
over an axis has 4 trips at length 2 and a million at length 1,025. The estimates here count
equations and entries, and so are the same on every machine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jgradcheck._explore.readings import EVALUATIONS_PER_POINT
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._problem.problem import Traces
from jgradcheck._program.analyses.cost import compilation_cost, footprint
from jgradcheck._program.core.trace import Program
from jgradcheck._program.interpreters.stepwise import LoopLimiter
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.scope import no_warnings

_ENTRIES_PER_SECOND = 1e9  # The unit of the costs in `cost.py` takes about a nanosecond.
_SECONDS_PER_OPERATION = 1e-4  # Outside `jit`, where each one is dispatched from Python.
# One other shape may cost this long, since a search tries sixteen of them in a minute.
_MAX_SECONDS_PER_SHAPE = 4.0
# However costly the example is, a shape may cost this many times as much. That admits twice the
# length under a double loop.
_MAX_GROWTH_OF_COST = 4
# A program whose cost grows by less than this from one length to the next is not being unrolled.
_MIN_GROWTH_OF_UNROLLING = 1.05
# The next length is then this many doublings further. Even a double loop over blocks that was still
# hidden grows only 64 times on the way.
_DOUBLINGS_WHILE_CONSTANT = 3


def seconds_to_compile(programs: Sequence[Program]) -> float:
    return sum(map(compilation_cost, programs)) / _ENTRIES_PER_SECOND


def seconds_to_screen(subject: SearchSubject) -> float:
    """The cost of screening one point. Code that cannot be traced is not compiled."""
    return sum(_seconds_to_screen(side.traces) for side in subject.sides if side.traces)


def _seconds_to_screen(traces: Traces) -> float:
    """The screen's kernel holds the derivative twice, and the function once."""
    computed = EVALUATIONS_PER_POINT * footprint(traces.values)[1]
    programs = [traces.derivative, traces.derivative, traces.values]
    return seconds_to_compile(programs) + computed / _ENTRIES_PER_SECOND


def seconds_for_shape(subject: SearchSubject, example: SearchSubject) -> float | None:
    """The cost of screening another shape than that of `example`. None if it is refused."""
    total = 0.0
    for side, usual in zip(subject.sides, example.sides, strict=True):
        if side.traces is not None:
            total += _seconds_to_screen(side.traces)
        elif side.primal is not None:  # Only its rule needs values, or refuses this shape.
            total += seconds_to_compile([side.primal])
        elif usual.primal is None:
            total += _count_operations(side) * EVALUATIONS_PER_POINT * _SECONDS_PER_OPERATION
    return total or None


class _OperationCounter(LoopLimiter):
    count = 0

    def _execute(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        self.count += 1
        return super()._execute(primitive, args, params)


def _count_operations(subject: SearchSubject) -> int:
    """How many operations a function runs that cannot be traced. Zero if it raises an error."""
    counter = _OperationCounter()
    with Attempt("count the operations at another shape"), no_warnings():
        counter(subject.fn, *map(jnp.asarray, subject.inputs(subject.space.example)))
        return counter.count
    return 0


def shape_limit(at_example: float) -> float:
    """The most seconds that another shape may be estimated to cost."""
    return max(_MAX_SECONDS_PER_SHAPE, _MAX_GROWTH_OF_COST * at_example)


def can_trace(
    length: int, start: int, cost_at: Callable[[int], float | None], limit: float
) -> bool:
    """Whether the program at `length` can be expected to cost no more than `limit`.

    We approach that length from the example's, `start`, by doubling it. Each doubling is assumed to
    multiply the cost as the last one did, and we stop before one that would pass the limit.
    `cost_at` traces the program at a length, and gives None if the function refuses it.
    """
    here, cost, growth, doublings = start, cost_at(start), 1.0, 1
    while cost is not None and cost * growth <= limit:
        if (here := here << doublings) >= length:
            return True
        if (next_cost := cost_at(here)) is not None:
            cost, growth = next_cost, (next_cost / cost) ** (1 / doublings)
            doublings = 1 if growth > _MIN_GROWTH_OF_UNROLLING else _DOUBLINGS_WHILE_CONSTANT
    return cost is None
