"""How much effort a measurement needs. Differences start cheap, and get more only for a reason."""

from collections.abc import Callable

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.differences import Differences, Effort, Kind
from jgradcheck._numerics.dataflow import FLOAT32


def escalate(
    measure: Callable[[Effort], Differences],
    is_decided: Callable[[Differences], bool] = lambda found: False,
) -> Differences:
    """Measure a leaf or a group again and again, until the result calls for no further effort.

    Better steps come before more directions, which cost the most. `is_decided` can spare those.
    """
    found = measure(Effort.QUICK)
    while True:
        if (needed := _steps_needed(found)) in found.effort:
            needed = _directions_needed(found)
            if needed in found.effort or is_decided(found):
                return found
        found = measure(found.effort | needed)


def _steps_needed(found: Differences) -> Effort:
    # A leaf alone is about to get its verdict, so noise must be ruled out first. A group with a
    # clear gap is not worth that, because we split it anyway.
    is_suspect = found.nondifferentiable or (found.is_finite and found.is_beyond_tolerance)
    if is_suspect and not found.in_group:
        return Effort.CAREFUL
    if found.nondifferentiable and found.is_plainly_wrong:
        return Effort.CAREFUL
    if found.nondifferentiable or found.incomplete or not found.is_finite:
        return Effort.ALL_STEPS
    if found.claims_zero:
        # There is no tolerance to measure to, and longer steps may yet show a tiny slope.
        return Effort.COARSE_STEPS
    if not found.has_wide_bound:
        return Effort.QUICK
    if Effort.ALL_STEPS not in found.effort:
        # Finer steps may be rounded away, so they overrule a plain gap only if the noise is known.
        return Effort.CAREFUL if found.is_plainly_wrong else Effort.ALL_STEPS
    # Among many kinks only the fine steps cross no kink, and the next one is mostly noise.
    return Effort.CLOSE_STEPS if found.in_group else Effort.QUICK


def _directions_needed(found: Differences) -> Effort:
    if found.nondifferentiable or not found.is_finite or found.is_plainly_wrong:
        return Effort.QUICK
    # One direction may have missed most of an error. In a group, more of them are worth taking
    # only if the group can still agree.
    may_hide_error = not found.is_negligible
    if found.in_group:
        helps = may_hide_error and is_within_float32_constants(found)
    else:
        # More directions also average out narrow arithmetic's noise, and chance cancellation.
        relative = found.tolerance.relative
        has_sharp_direction = any(c.bound < relative * c.size for c in found.comparisons.values())
        can_be_sharpened = not found.in_float64 or found.tolerance.is_rtol or has_sharp_direction
        helps = may_hide_error or (can_be_sharpened and not found.is_resolved)
    return Effort.MORE_DIRECTIONS if helps else Effort.QUICK


def is_within_float32_constants(found: Differences) -> bool:
    """Whether a group's gap is within every leaf's tolerance, and constants can explain it.

    The leaves move with random signs, so the gaps that constants cause add up as a norm does.
    """
    constants = limits.MAX_ROUNDINGS_PER_PASS * min(found.tolerance.constants, FLOAT32)
    comparisons = found.comparisons.values()
    explained = all(c.gap <= c.bound + c.negligible + constants * c.group_size for c in comparisons)
    # Along the relative direction the strong leaves dominate, and their constants could excuse an
    # error that is large for a weak one.
    relative = found.comparisons.get(Kind.RELATIVE)
    slack = limits.MAX_RELATIVE_GAP_IN_NEGLIGIBLE_GAPS
    may_hide_error = relative and relative.gap > relative.bound + slack * relative.negligible
    return explained and not may_hide_error and not found.is_beyond_tolerance
