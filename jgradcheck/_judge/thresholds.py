"""The thresholds that verdicts rest on."""

# A check that would have missed an error larger than this decides nothing.
MAX_SENSITIVITY_FOR_PASS = 1 / 16
# A sensitivity is the allowed gap, plus the observed one, plus the bar. Each may reach `rtol`.
RTOLS_IN_SENSITIVITY = 3
# Several rounded constants can add up to this multiple of the tolerance: the grey band.
SMALL_GAP_FACTOR = 8
# A loop that stops at a tolerance is differentiated as if it had converged. Usual tolerances are
# 1e-4 to 1e-6, and the derivative of the iterate lags the iterate by a factor of ten or so.
MIN_SOLVER_TOLERANCE = 1e-3
# A gap under this share of the tolerance is unlikely to be an error that one direction half missed.
MAX_NEGLIGIBLE_GAP = 1 / 64
# A real gap above this share of the tolerance is worth a note.
MIN_GAP_FOR_NOTE = 1 / 16
# One pass of narrow arithmetic costs up to this many roundings: "about one rounding".
MAX_ROUNDINGS_PER_PASS = 4
# An estimate of rounding is a sample, so a real error must be this multiple of it to count.
NOISE_SAFETY_FACTOR = 4
# A gradient or a change that is off by this share is largely lost.
MIN_ERROR_OF_LOST_ENTRY = 1 / 4
# A gradient that is off by this share has no correct bit.
MAX_ROUNDING_WHERE_FLAT = 1 / 2
# A rule may lose this much for free: a GPU's default float32 product loses as much.
MAX_FREE_ROUNDING = 2.0**-10
# A slope that holds at these relative steps is not that of `round`, an argmax or 8-bit levels.
STAIRCASE_STEPS = (2.0**-8, 2.0**-9, 2.0**-10)
# A real fault is seldom this much diluted by the sound operands that move with it.
MAX_FAULT_DILUTION = 64
