"""The tolerances that follow from the dtypes that a leaf meets."""

from collections.abc import Sequence

from jgradcheck._judge.thresholds import (
    MAX_ROUNDINGS_PER_PASS,
    MAX_SENSITIVITY_FOR_PASS,
    MIN_SOLVER_TOLERANCE,
    SMALL_GAP_FACTOR,
)
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Dataflow, Tolerance


def allowance(u: float) -> float:
    """The relative error allowed to a gradient whose constants have unit roundoff `u`.

    A constant is off by at most u, and the function and its rule may each have one. Half precision
    has no digits to spare for more. Wider dtypes also get room for approximations that were fitted
    to them: a polynomial good to u has a slope good to some hundred u.
    """
    if u >= BFLOAT16:
        return min(
            2 * u, MAX_SENSITIVITY_FOR_PASS / 2
        )  # Even in 8 bits, a pass must be able to be useful.
    if u >= FLOAT16:
        return 4 * u
    return max(128 * u, 2.0**-23)  # In float64, what differences resolve on ordinary functions.


def same_function_rtol(u: float) -> float:
    """How close, in norm, two evaluations of one function are when one has roundoff `u`."""
    return max(16 * u, 2.0**-12)


def tolerance_for(
    u: float, path: Dataflow, derivative_noise: float, rtol: float | None
) -> Tolerance:
    """For a leaf whose dtype has roundoff `u`, on a route whose derivative has that noise."""
    relative = allowance(max(u, path.constants, derivative_noise))
    relative = max(relative, MIN_SOLVER_TOLERANCE) if path.solver else relative
    constants, scatter = 2 * path.constants, MAX_ROUNDINGS_PER_PASS * derivative_noise
    # Polynomials that were fitted for float32 meet at a slight angle, where the function has none.
    seam = allowance(FLOAT32) if path.constants > FLOAT64 else 0.0
    if rtol is not None:
        return Tolerance(rtol, rtol, constants, scatter, seam, stated=True)
    return Tolerance(relative, SMALL_GAP_FACTOR * relative, constants, scatter, seam)


def value_tolerance(paths: Sequence[Dataflow], rtol: float | None) -> float:
    """How far two versions of a function's value may be apart, relatively."""
    solver = MIN_SOLVER_TOLERANCE if any(path.solver for path in paths) else 0.0
    return max(
        SMALL_GAP_FACTOR * allowance(max(path.working for path in paths)), solver, rtol or 0.0
    )
