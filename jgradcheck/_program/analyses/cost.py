"""Estimate what a program costs to compile and to run.

The unit of all costs is the time that it takes to compute one entry of an array. We count work and
do not measure time, so that the same seed gives the same report on every machine.
"""

import math
from typing import Any

from jgradcheck._program.core.control_flow import known_trips
from jgradcheck._program.core.primitives import STEPS
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, is_float, sites

# The cost of compiling. It was fitted on a CPU, where an entry takes about a nanosecond, an empty
# program takes 30 ms to compile, and each equation adds 2 ms.
_ENTRIES_PER_PROGRAM = 2**25
_ENTRIES_PER_EQUATION = 2**21
# Our own overhead for one evaluation: a quarter of a millisecond, and a little for each array.
_ENTRIES_PER_CALL = 2**18
_ENTRIES_PER_ARRAY = 2**15
# One step of diagnosing a failure may take a few seconds. However costly the function is, it gets
# enough evaluations to explain its worst leaf.
_MAX_DIAGNOSIS_ENTRIES = 2**32
_MIN_DIAGNOSIS_EVALUATIONS = 100
# A culprit tells the user more than an entry does, so its search gets this many times as much, and
# always enough to check some dozens of edited copies of the function.
_CULPRIT_FACTOR = 4
_MIN_CULPRIT_EVALUATIONS = 1200


def compilation_cost(program: Program) -> int:
    """Roughly, how many entries could be computed in the time that one compilation takes."""
    return _ENTRIES_PER_PROGRAM + _ENTRIES_PER_EQUATION * sum(1 for _ in sites(program.jaxpr))


def affordable_evaluations(program: Program | None) -> int:
    """How many evaluations one step of diagnosis may spend.

    A function that cannot be traced, for which `program` is None, is taken to be a small one.
    """
    each = _ENTRIES_PER_CALL
    if program is not None:
        held, computed = footprint(program)  # What it holds is first widened, and then read.
        each += 2 * held + computed + _ENTRIES_PER_ARRAY * len(program.jaxpr.invars)
    return max(_MAX_DIAGNOSIS_ENTRIES // each, _MIN_DIAGNOSIS_EVALUATIONS)


def evaluations_for_culprit(affordable: int) -> int:
    """How many the experiments may spend, given the result of `affordable_evaluations`."""
    return max(_CULPRIT_FACTOR * affordable, _MIN_CULPRIT_EVALUATIONS)


def footprint(program: Program) -> tuple[int, int]:
    """Roughly how many entries one run holds in memory at once, and how many it computes in all."""
    held = sum(_size(var.aval) for var in program.jaxpr.invars[len(program.consts) :])
    largest = computed = 0
    for site in sites(program.jaxpr):
        size = sum(_size(var.aval) for var in site.eqn.outvars)
        largest = max(largest, size)
        computed += size * math.prod(known_trips(up.eqn) for up in site.ancestors())
    return held + 2 * largest, computed


def kink_count(derivative: Program) -> int:
    """How many entries one run compares or rounds, each of which may make the derivative jump."""

    def count(site: Site) -> int:
        trips = math.prod(known_trips(up.eqn) for up in site.ancestors())
        return trips * sum(_size(var.aval) for var in site.eqn.outvars)

    steps = (site for site in sites(derivative.pruned.jaxpr) if site.name in STEPS)
    return sum(count(site) for site in steps if is_float(site.eqn.invars[0].aval))


def has_long_kernel(program: Program) -> bool:
    """Whether Pallas's interpreter would spend its time on copies, and not on the kernel's work.

    Compiled as usual, it copies a kernel's whole arrays at each step of the grid. Under `vmap`,
    both the grid and the arrays grow with the batch, so eight together cost more than eight calls.
    """

    def copied(site: Site) -> int:
        grid = [size for size in site.eqn.params["grid_mapping"].grid if isinstance(size, int)]
        return math.prod(grid) * sum(_size(var.aval) for var in site.eqn.outvars)

    kernels = (site for site in sites(program.jaxpr) if site.name == "pallas_call")
    return any(copied(site) > _ENTRIES_PER_CALL for site in kernels)


def _size(aval: Any) -> int:
    return int(getattr(aval, "size", 0))
