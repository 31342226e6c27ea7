"""Which executions of a function or a rule are sampled: 1, 2, 4, 8 and so on.

A million steps then leave twenty samples, which reach from the first step to the second half.
"""

from dataclasses import dataclass


@dataclass(eq=False)
class Executions:
    """How often one jitted or compiled function has run."""

    count: int = 0


def is_sampled(step: int) -> bool:
    return step.bit_count() == 1
