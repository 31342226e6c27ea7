"""What a leaf passes through on its way to the outputs. Its tolerance follows from this."""

from dataclasses import dataclass

# Unit roundoffs: the largest relative error of rounding to each dtype.
FLOAT64 = 2.0**-53
FLOAT32 = 2.0**-24
FLOAT16 = 2.0**-11
BFLOAT16 = 2.0**-8


@dataclass(frozen=True)
class Dataflow:
    """The operations that depend on one leaf. The first four fields are unit roundoffs.

    An opaque operation is one that we cannot rewrite in float64, so it keeps its dtype in a widened
    trace. There are two kinds. Foreign code, such as a callback or an FFI call, has no jaxpr to
    read. A Pallas kernel has one, and some kernels can be widened after all. Where a leaf meets
    none, the two `opaque` roundoffs are `FLOAT64`.
    """

    working: float  # of the narrowest arithmetic, as the user runs it
    constants: float  # of the narrowest constants, which were rounded when they were traced
    opaque: float  # of the narrowest opaque operation in the function
    opaque_in_derivative: float  # the same, counting those that only the derivative has
    foreign: bool = False  # through code that we cannot see into, such as a callback
    only_kernels: bool = False  # its opaque operations, if any, are all Pallas kernels
    rule: bool = False  # through a derivative that was written by hand
    stop: bool = False  # through a stop_gradient
    solver: bool = False  # through a loop that stops at a tolerance
    starts_solver: bool = False  # into such a loop, but only as the state that it starts from
    sampler: bool = False  # through a rejection sampler
    quantised: bool = False  # through round, floor or a cast to integers
    stepped: bool = False  # through any piecewise-constant operation, which foreign code may hold
    threshold: bool = False  # through a comparison with something other than zero; likewise
    piecewise: bool = True  # through a kink or a step at which the derivative may jump
