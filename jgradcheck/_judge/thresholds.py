"""The thresholds that verdicts rest on, each with its reason. Errors and gaps are relative."""

# A check that would have missed a larger error than this decides nothing.
MAX_SENSITIVITY_FOR_PASS = 1 / 16
# A sensitivity is the tolerance, plus the observed gap, plus the error bound. With `rtol` each of
# the three may reach it, so a pass is also given at a sensitivity of this many times `rtol`.
MAX_SENSITIVITY_IN_RTOLS = 3

# The tolerance, in unit roundoffs of the narrowest constants. The function and its rule may each
# have one that is off by a roundoff, and bfloat16 has no digits to spare for more. Wider dtypes
# also get room for approximations that were fitted to them: a polynomial that is accurate to a
# roundoff has a slope that is accurate to some hundred.
TOLERANCE_IN_BFLOAT16_ROUNDOFFS = 2
TOLERANCE_IN_FLOAT16_ROUNDOFFS = 4
TOLERANCE_IN_WIDER_ROUNDOFFS = 128
# Several rounded constants can add up to this many tolerances. A gap between one tolerance and this
# is a "small gap": it fails only after constants have been ruled out as its cause.
MAX_SMALL_GAP_IN_TOLERANCES = 8
# A gap under this share of the tolerance is unlikely to be a real error that one random direction
# happened to miss most of, so it needs no further directions.
MAX_NEGLIGIBLE_GAP_IN_TOLERANCES = 1 / 64
# Along the relative direction, constants may explain a group's gap of up to this many negligible
# ones. That is at most an eighth of the weakest leaf's tolerance.
MAX_RELATIVE_GAP_IN_NEGLIGIBLE_GAPS = 8
# A real gap above this share of the tolerance passes, but the report mentions it.
MIN_NOTED_GAP_IN_TOLERANCES = 1 / 16
# A loop that stops at a tolerance is differentiated as if it had converged. Usual tolerances are
# 1e-4 to 1e-6, and the derivative of the iterate lags the iterate by a factor of ten or so.
MIN_SOLVER_TOLERANCE = 1e-3
# What differences in float64 resolve on ordinary functions.
MIN_TOLERANCE = 2.0**-23
# Two evaluations compute the same function if they are within this many roundings in norm, or
# within the floor, which allows for the cancellation in an ordinary float32 model.
MAX_ROUNDINGS_OF_SAME_FUNCTION = 16
MIN_RTOL_OF_SAME_FUNCTION = 2.0**-12

# One pass of narrow arithmetic costs up to this many roundings.
MAX_ROUNDINGS_PER_PASS = 4
# An estimate of noise or rounding is only a sample, so an error must be this multiple to count.
NOISE_SAFETY_FACTOR = 4
# A rule may always lose this much to rounding, because a GPU's default float32 product does.
MAX_FREE_ROUNDING = 2.0**-10
# An entry of a gradient, or a change in the value, that is off by this share counts as lost.
MIN_ERROR_OF_LOST_ENTRY = 1 / 4
# A gradient that is off by more has no correct bit, and cannot pass where the value is flat too.
MAX_ROUNDING_WHERE_FLAT = 1 / 2
# A function is saturated if its value changes by less than this share of a change in its input.
MAX_ELASTICITY_IN_SATURATION = 1 / 4

# Two estimates of a slope contradict each other, and a kink is real, only beyond this many bounds.
MIN_BOUNDS_OF_REAL_DIFFERENCE = 3.0
# A gradient that changes by more between neighbouring points has a kink there. A smooth one does
# only if its condition number is in the millions.
MAX_CHANGE_OF_SMOOTH_GRADIENT = 2.0**-24
# Half precision cannot tell a kink from one that is a step away, and a few outputs always have one.
MAX_SHARE_OF_HALF_PRECISION_KINKS = 1 / 16

# A slope that holds at these relative steps is not that of `round`, an argmax or 8-bit levels.
STAIRCASE_STEPS = (2.0**-8, 2.0**-9, 2.0**-10)
# The gaps at those steps count as one steady slope if they are within this share of their mean.
MAX_SPREAD_OF_STEADY_GAP = 1 / 4
# At the edge of a guard's band, at least this share of the gap appears at once.
MIN_JUMP_OF_GUARD = 1 / 64
# Agreement overrules an earlier gap only if that gap is this many times its sensitivity, since the
# size of the gap is itself known only along a few directions.
MIN_SENSITIVITIES_OF_REFUTED_GAP = 2
# A rule is cleared only at a sensitivity of this many times the `rtol` that it was given. That is
# sharper than a pass needs, because the rule has already failed once.
MAX_SENSITIVITY_IN_RTOLS_TO_CLEAR = 2
# A real fault seldom shrinks by more than this factor when sound operands move along with it.
MAX_FAULT_DILUTION = 64

# The rest is for estimators, which `average_over` judges.
# The chance that a check finds a bias where there is none. A test suite is then never flaky.
MAX_CHANCE_OF_FALSE_BIAS = 1e-6
# A pass must rule out this bias. A baseline that includes its own sample, among 16, makes 1/16.
MAX_BIAS_FOR_PASS = 0.05
# A smaller bias never fails, since the rounding of ordinary float32 code or a solver can cause it.
MIN_BIAS = 1e-3
# From this Pareto index on the variance is infinite, and a standard error means nothing.
MAX_TAIL_INDEX = 1 / 2
# On a segment of a quarter of the length, a bias that is not at the point itself shrinks at least
# fourfold. So one that changes by less than this factor is at the point.
MAX_CHANGE_OF_REAL_BIAS = 2
# A float32 uniform number is exactly zero once in 2^23 draws, and a function may draw dozens. Draws
# that are non-finite about that seldom are left out, and so are the first few of any kind.
MAX_FREAK_SHARE = 2.0**-18
MIN_NON_FINITE_DRAWS = 4
