"""The tolerances, which follow from the dtypes that a leaf passes through."""

from collections.abc import Sequence
from dataclasses import dataclass

from jgradcheck._judge import thresholds as limits
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Dataflow


@dataclass(frozen=True)
class Tolerance:
    """What one leaf's gradient is allowed, relative to its size."""

    relative: float  # A gap within this is agreement.
    small_gap_limit: float  # No rounded constant can explain a gap beyond this.
    constants: float = 0.0  # The unit roundoff of the narrowest constants.
    derivative_rounding: float = 0.0  # The derivative's own, which averages out over entries.
    max_smooth_bend: float = 0.0  # How far the slopes of two pieces of an approximation may differ.
    is_rtol: bool = False  # The user gave `relative`, so it is exact and there are no small gaps.

    @property
    def of_curvature(self) -> float:
        """What a rounded constant in the function and one in its rule may cost, per curvature."""
        return 2 * self.constants

    def negligible(self, entries: int) -> float:
        """The largest gap that needs no closer look, when `entries` move with random signs.

        One wrong entry adds only about 1 / sqrt(entries) of its error to such a gap.
        """
        one_wrong_entry = limits.MAX_SMALL_GAP_IN_TOLERANCES / entries**0.5
        return self.relative * min(limits.MAX_NEGLIGIBLE_GAP_IN_TOLERANCES, one_wrong_entry)


def allowance(u: float) -> float:
    """The relative error allowed to a gradient whose constants have unit roundoff `u`."""
    if u >= BFLOAT16:  # Even in 8 bits, the tolerance must leave a pass possible.
        return min(limits.TOLERANCE_IN_BFLOAT16_ROUNDOFFS * u, limits.MAX_SENSITIVITY_FOR_PASS / 2)
    if u >= FLOAT16:
        return limits.TOLERANCE_IN_FLOAT16_ROUNDOFFS * u
    return max(limits.TOLERANCE_IN_WIDER_ROUNDOFFS * u, limits.MIN_TOLERANCE)


def tolerance_for(
    u: float, flow: Dataflow, derivative_roundoff: float, rtol: float | None
) -> Tolerance:
    """For a leaf whose dtype has roundoff `u`, and whose derivative has the other roundoff."""
    relative = allowance(max(u, flow.constants, derivative_roundoff))
    relative = max(relative, limits.MIN_SOLVER_TOLERANCE) if flow.solver else relative
    return Tolerance(
        relative=rtol or relative,
        small_gap_limit=rtol or limits.MAX_SMALL_GAP_IN_TOLERANCES * relative,
        constants=flow.constants,
        derivative_rounding=limits.MAX_ROUNDINGS_PER_PASS * derivative_roundoff,
        # Polynomials that were fitted for float32 meet at a slight angle that the function lacks.
        max_smooth_bend=allowance(FLOAT32) if flow.constants > FLOAT64 else 0.0,
        is_rtol=rtol is not None,
    )


def value_tolerance(flows: Sequence[Dataflow], rtol: float | None) -> float:
    """How far apart an entry of two versions of a function's value may be, relatively."""
    rounding = limits.MAX_SMALL_GAP_IN_TOLERANCES * allowance(max(flow.working for flow in flows))
    solver = limits.MIN_SOLVER_TOLERANCE if any(flow.solver for flow in flows) else 0.0
    return max(rounding, solver, rtol or 0.0)


def same_function_rtol(u: float) -> float:
    """How close in norm two evaluations of one function are, when one has unit roundoff `u`."""
    return max(limits.MAX_ROUNDINGS_OF_SAME_FUNCTION * u, limits.MIN_RTOL_OF_SAME_FUNCTION)
