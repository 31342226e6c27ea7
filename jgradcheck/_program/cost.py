"""What a program costs to compile, in the unit in which `footprint` counts its running."""

from jgradcheck._program.trace import Program
from jgradcheck._program.walk import sites

# Fitted on a CPU, where an entry takes about a nanosecond, an empty program 30 ms to compile, and
# each equation 2 ms more.
_ENTRIES_PER_PROGRAM = 2**25
_ENTRIES_PER_EQUATION = 2**21


def compilation_cost(program: Program) -> int:
    """Roughly, how many entries could be computed in the time that one compilation takes."""
    return _ENTRIES_PER_PROGRAM + _ENTRIES_PER_EQUATION * sum(1 for _ in sites(program.jaxpr))
