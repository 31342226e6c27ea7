"""For each reason of the judge: the cause that a report gives, and what it says to try."""

from jgradcheck._judge.findings import Agreement, Doubt, Fault, Reason
from jgradcheck._report.results import Cause

MOVE = "Check at a point a little way off, or leave this leaf out with `wrt`."

# A sentence may quote the leaf's `{error}`, and use the placeholders of `wording.py`. Reasons that
# are not listed here are explained from further measurements.
SENTENCES: dict[Reason, tuple[Cause | None, str]] = {
    Agreement.STATIONARY_POINT: (
        None,
        "The slope is zero to within the rounding of the function's constants.",
    ),
    Agreement.ROUNDED_CONSTANTS: (
        None,
        "A small gap remains without any custom rule or stop, so it comes from rounded constants.",
    ),
    Agreement.IN_PARTS: (
        None,
        "A kernel that cannot be widened limits what differences resolve through the whole "
        "function. So its rule was judged alone, and the code around it without it.",
    ),
    Fault.NON_FINITE: (
        Cause.NON_FINITE,
        "{Claim} gives a NaN or an infinity here, though {truth} is finite.",
    ),
    Fault.MISSES_SLOPE: (
        None,
        "The function moves in tiny steps, as a search or a truncated series does. Over a few of "
        "them it follows a steady slope, and {claim} is off from that by {error}.",
    ),
    Fault.LOST_IN_DTYPE: (
        Cause.LOST_IN_DTYPE,
        "The rules are right in float64, but in its own dtype the gradient is off by more than "
        "ordinary rounding. Look for an overflow, an underflow or a stalled sum.",
    ),
    Fault.IMPRECISE_RULE: (
        Cause.LOST_IN_DTYPE,
        "The rules are right in float64, but in its own dtype the gradient is off by {error}, far "
        "more than plain autodiff loses. Look for a narrow accumulator or residual in a rule.",
    ),
    Fault.OVER_MAX_ROUNDING: (
        Cause.LOST_IN_DTYPE,
        "The rules are right in float64, but rounding in your dtypes moves the gradient by "
        "{error}, which is more than `max_rounding`.",
    ),
    Doubt.SKIPPED: (
        Cause.UNRESOLVED,
        "The rule could not run alone: it needs its surroundings, or more than `max_memory`. "
        "Use `check` for the function as a whole.",
    ),
    Doubt.INPUT_OVERFLOWS: (
        Cause.UNDEFINED,
        "An argument is beyond the range of float32, so the function never ran at this point.",
    ),
    Doubt.NOT_REPEATABLE: (
        Cause.NOT_REPEATABLE,
        "The function gives different answers for the same arguments, so it has no one derivative. "
        "Pass its randomness in as a key, and keep state out of it.",
    ),
    Doubt.KINK: (Cause.KINK, f"The one-sided slopes differ, so there is no derivative. {MOVE}"),
    Doubt.JUMP: (Cause.JUMP, f"The function jumps here, so it has no derivative. {MOVE}"),
    Doubt.UNDEFINED: (
        Cause.UNDEFINED,
        "The function is NaN or infinite here, or on one side, so it has no derivative. Check at "
        "a point inside its domain.",
    ),
    Doubt.TOO_FAST: (
        Cause.UNRESOLVED,
        "The function varies faster than the finest step that its arithmetic allows. Shift or "
        "rescale the input, or use a wider dtype.",
    ),
    Doubt.UNRESOLVED: (
        Cause.UNRESOLVED,
        "The function's change is lost in its own rounding, so differences cannot resolve the "
        "gradient. Move away from a minimum, remove any large constant offset, check a smaller "
        "part, or use a wider dtype.",
    ),
    Doubt.SMALL_GAP: (
        Cause.UNRESOLVED,
        "Autodiff is off by {error} of the gradient. Rounded constants might explain that, but not "
        "every rule could be checked that closely. Use `compare` with a plain version, or a wider "
        "dtype.",
    ),
    Doubt.LOOSE_SOLVER: (
        Cause.UNRESOLVED,
        "{Claim} is off by {error} of the gradient, which a loop that stops at a tolerance can "
        "explain. Tighten the solver's tolerance, or allow the gap with `rtol`.",
    ),
    Doubt.STARTING_GUESS: (
        Cause.UNRESOLVED,
        "This only starts a loop that stops at a tolerance, and it moves the result by no more "
        "than such a tolerance. {Claim} gives zero, which is right if it is a starting guess. "
        "There is then no need to check it.",
    ),
    Doubt.SAMPLER: (
        Cause.UNRESOLVED,
        "The gradient passes through a rejection sampler. It is the distribution's, not that of "
        "one draw, so differences cannot judge it. To have the rest judged, list the sampler in "
        '`intended`, as in intended=["gamma"], or judge the mean with `average_over`.',
    ),
    Doubt.CANCELS_IN_USE: (
        Cause.UNRESOLVED,
        "Alone, the rule is off by {error}, but the function's result does not depend on that "
        "difference. It may be an arbitrary choice, such as an offset or a phase. Use `check` for "
        "the function as a whole, or list the rule in `intended`.",
    ),
    Doubt.OPERAND_AT_REST: (
        Cause.UNRESOLVED,
        "Alone, the rule is off for this operand, but the function does not move it at this call. "
        "The rule may rely on how it is used, as a solve does that gets a matrix and its factors. "
        "Use `check` for the function as a whole.",
    ),
    Doubt.STAIRCASE: (
        Cause.UNRESOLVED,
        "{Claim} is right between the function's tiny steps, but over a few of them the function "
        "follows another slope, as a bisection does. To get that slope, give it a rule, such as "
        "with `jax.lax.custom_root`.",
    ),
    Doubt.GUARD: (
        Cause.UNRESOLVED,
        "The point lies in a narrow band with a slope of its own, as under a guard such as "
        "`where(abs(x) < eps, constant, f(x))`. Just outside it the function has another slope, "
        "the same on both sides, and the gradient here is off from that by {error}. If the guard "
        "stands for that function, return the first two terms of its series and not a constant.",
    ),
    Doubt.VALUE_OVERFLOWS: (
        Cause.UNDEFINED,
        "The value is finite in float64, but not in its own dtype. Rescale the inputs.",
    ),
    Doubt.FLAT_IN_DTYPE: (
        Cause.UNRESOLVED,
        "The rules are right in float64. But in its own dtype the function is flat or mostly noise "
        "here, and so its gradient is off by {error}. Check away from saturation, or pass "
        "max_rounding=math.inf to judge the mathematics alone.",
    ),
    Doubt.ROUNDING_UNKNOWN: (
        Cause.UNRESOLVED,
        "Autodiff agrees with differences, but its rounding could not be measured closely enough. "
        "Pass a larger `max_rounding`, or math.inf to judge the mathematics alone.",
    ),
}
