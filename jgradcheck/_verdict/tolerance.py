"""How far autodiff may be from differences, from what the program is made of."""

from dataclasses import dataclass
from typing import Any

from jgradcheck._program.path import Path, roundoff

# A loop that stops at a tolerance is differentiated as if it had converged. Usual tolerances are
# 1e-4 to 1e-6, and the derivative of the iterate lags the iterate by a factor of ten or so.
SOLVER = 1e-3
# Several rounded constants can add up to this multiple of the tolerance. A gap within it is a
# failure only if a rule or line can be shown to cause it.
GREY = 8
# A gap under this share of the tolerance is unlikely to be an error that one direction half missed.
CLEAN = 1 / 64
# A check that would have missed an error larger than this decides nothing.
RESOLVED = 1 / 16
# A derivative computed in narrow arithmetic is off by a few roundings, in each entry.
_ROUNDINGS = 4


def allowance(u: float) -> float:
    """The relative error allowed to a gradient whose constants have unit roundoff `u`.

    A constant is off by at most u, and the function and its rule may each have one. Half precision
    has no digits to spare for more. Wider dtypes also get room for approximations that were fitted
    to them: a polynomial good to u has a slope good to some hundred u.
    """
    if u >= 2.0**-8:  # bfloat16 and narrower
        return 2 * u
    if u >= 2.0**-11:  # float16
        return 4 * u
    return max(128 * u, 2.0**-23)  # In float64, what differences resolve on ordinary functions.


def agreement(u: float) -> float:
    """How close, in norm, two evaluations of one function are when one has roundoff `u`."""
    return max(16 * u, 2.0**-12)


@dataclass(frozen=True)
class Tolerance:
    """The allowances for one leaf, relative to its gradient."""

    relative: float
    grey: float  # Beyond this no rounded constant explains a gap.
    constants: float  # What rounded constants may cost, relative to the curvature.
    scatter: float  # The rounding of the derivative itself, which averages out over entries.
    stated: bool  # Whether `relative` is the user's `rtol`, which has no grey band above it.

    @staticmethod
    def of(dtype: Any, path: Path, derivative_noise: float, rtol: float | None) -> "Tolerance":
        own = max(roundoff(dtype), path.constants, derivative_noise)
        relative, grey = allowance(own), GREY * allowance(own)
        if path.solver:
            relative, grey = max(relative, SOLVER), max(grey, GREY * SOLVER)
        if rtol is not None:
            relative = grey = rtol
        return Tolerance(
            relative, grey, 2 * path.constants, _ROUNDINGS * derivative_noise, rtol is not None
        )
