"""What a program costs to compile and to run, in the entries that `footprint` counts."""

from typing import Any

import numpy as np

from jgradcheck._program.core.control_flow import known_trips
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import sites

# Fitted on a CPU, where an entry takes about a nanosecond, an empty program 30 ms to compile, and
# each equation 2 ms more.
_ENTRIES_PER_PROGRAM = 2**25
_ENTRIES_PER_EQUATION = 2**21
# An evaluation takes a quarter of a millisecond of our own time, and a little more for each array.
_ENTRIES_PER_CALL = 2**18
_ENTRIES_PER_ARRAY = 2**15
# Diagnosis gets some seconds, and never less than it takes to explain three large leaves. It is
# counted in work and not in time, so that the same seed gives the same report on every machine.
_DIAGNOSIS_ENTRIES = 2**32
_FEWEST_EVALUATIONS = 300


def compilation_cost(program: Program) -> int:
    """Roughly, how many entries could be computed in the time that one compilation takes."""
    return _ENTRIES_PER_PROGRAM + _ENTRIES_PER_EQUATION * sum(1 for _ in sites(program.jaxpr))


def affordable_evaluations(program: Program | None) -> int:
    """The budget for one step of diagnosis. A function without a trace counts as a small one."""
    each = _ENTRIES_PER_CALL
    if program is not None:
        each += sum(footprint(program)) + _ENTRIES_PER_ARRAY * len(program.jaxpr.invars)
    return max(_DIAGNOSIS_ENTRIES // each, _FEWEST_EVALUATIONS)


def footprint(program: Program) -> tuple[int, int]:
    """Roughly: the entries that one run must hold at once, and the entries that it computes."""
    held = sum(_size(var.aval) for var in program.jaxpr.invars[len(program.consts) :])
    largest = computed = 0
    for site in sites(program.jaxpr):
        size = sum(_size(var.aval) for var in site.eqn.outvars)
        largest = max(largest, size)
        computed += size * int(np.prod([known_trips(up.eqn) for up in site.ancestors()]))
    return held + 2 * largest, computed


def _size(aval: Any) -> int:
    return int(getattr(aval, "size", 0))
