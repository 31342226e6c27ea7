"""What a leaf meets on its way through a program, and the allowances that follow from it."""

from dataclasses import dataclass

# Unit roundoffs: the largest relative error of rounding to each dtype.
FLOAT64 = 2.0**-53
FLOAT32 = 2.0**-24
FLOAT16 = 2.0**-11
BFLOAT16 = 2.0**-8


@dataclass(frozen=True)
class Dataflow:
    """One leaf's way through a program. The first four are unit roundoffs.

    An island is an operation that keeps its dtype when the rest is widened, such as a callback.
    """

    working: float  # of the narrowest arithmetic, as the user runs it
    constants: float  # of the narrowest constants, which were rounded when they were traced
    opaque: float  # of the narrowest island
    opaque_in_derivative: float  # the same, with those that only the derivative has
    foreign: bool = False  # through code that we cannot see into, such as a callback
    only_kernels: bool = False  # its islands, if any, are all Pallas kernels
    rule: bool = False  # through a custom rule
    stop: bool = False  # through a stop_gradient
    solver: bool = False  # through a loop that stops at a tolerance
    sampler: bool = False  # through a rejection sampler
    quantised: bool = False  # through round, floor or a cast to integers
    stepped: bool = False  # through any piecewise-constant operation
    piecewise: bool = True  # through a kink or a step at which the derivative may jump


@dataclass(frozen=True)
class Tolerance:
    """The allowances for one leaf, relative to its gradient. The judge sets them."""

    relative: float
    grey: float  # Beyond this no rounded constant explains a gap.
    constants: float = 0.0  # What rounded constants may cost, relative to the curvature.
    scatter: float = 0.0  # The rounding of the derivative itself, which averages out over entries.
    seam: float = 0.0  # How far the slopes of two pieces of an approximation may be apart.
    stated: bool = False  # Whether `relative` is the user's `rtol`, which has no grey band.
