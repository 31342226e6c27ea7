"""The choice of the precision at which differences decide."""

import pytest
from evidence import (
    AT_SINGULARITY,
    IN_FLOAT32,
    IN_FLOAT64,
    slope,
)
from judge_cases import (
    AGREES,
    FLOAT32_ONLY,
    IN_BFLOAT16,
    NOISY,
    OBSERVED,
    OFF,
    OWN,
    PASS,
    RETRACED,
    ROUNDED_CONSTANTS,
    SMALL_GAP,
    UNTRACED,
    WIDENED,
    WRONG,
    WRONG_ENTRY,
    Cases,
    precisions,
)

from jgradcheck import Cause
from jgradcheck._judge.evidence import Singularity
from jgradcheck._judge.findings import Agreement, Doubt

CASES = Cases()
case = CASES.add

AT_OWN, AT_WIDENED, AT_RETRACED = ({"precision": at} for at in (OWN, WIDENED, RETRACED))
ALL_PRECISIONS = precisions(widened=IN_FLOAT64, retraced=IN_FLOAT64)
RETRACED_DIFFERS = {"same_values": {WIDENED: True, RETRACED: False}}
GAP_ONLY_WIDENED = {"differences": {WIDENED: OFF, OWN: AGREES}}
case("the widened trace is the default", PASS, ALL_PRECISIONS, expect=AT_WIDENED)
case("the own dtype is the last resort", PASS, FLOAT32_ONLY, expect=AT_OWN)
case(
    "a new trace is used where widening fails",
    PASS,
    precisions(retraced=IN_FLOAT64),
    expect=AT_RETRACED,
)

# An opaque operation keeps its dtype in the widened trace.
OPAQUE = precisions(widened=IN_FLOAT32, retraced=IN_FLOAT64)
case("a new trace is used if it widens an opaque operation", PASS, OPAQUE, expect=AT_RETRACED)
case("foreign code gets no new trace", PASS, OPAQUE, foreign=True, expect=AT_WIDENED)
case("a new trace with other values is not used", PASS, OPAQUE, RETRACED_DIFFERS, expect=AT_WIDENED)
case(
    "a new trace that is no wider is not used",
    PASS,
    precisions(widened=IN_FLOAT32, retraced=IN_FLOAT32),
    expect=AT_WIDENED,
)
case(
    "a new trace is used if it widens an opaque operation to float32",
    PASS,
    precisions(widened=IN_BFLOAT16, retraced=IN_FLOAT32),
    expect=AT_RETRACED,
)
case(
    "the own dtype decides if widening around an opaque operation changes the value",
    PASS,
    OPAQUE,
    same_values=False,
    expect=AT_OWN,
)
case(
    "a gap in the widened trace around an opaque operation fails",
    WRONG,
    OPAQUE,
    GAP_ONLY_WIDENED,
    foreign=True,
)
case(
    "widening around an opaque operation decides if it mends the gradient",
    PASS,
    OPAQUE,
    same_derivative=False,
    expect=AT_WIDENED,
)
case(
    "widening around an opaque operation is ignored if it breaks the gradient",
    PASS,
    OPAQUE,
    GAP_ONLY_WIDENED,
    same_derivative=False,
)

# Code that cannot be traced.
case("float64 inputs can pass untraced code", PASS, UNTRACED, expect=AT_RETRACED)
case(
    "float64 inputs that change untraced code's values are not used",
    PASS,
    UNTRACED,
    same_values=False,
    expect=AT_OWN,
)
case(
    "float64 inputs cannot fail untraced code",
    PASS,
    UNTRACED,
    differences={RETRACED: OFF, OWN: AGREES},
)

# Widening may change what the function computes.
OTHER_VALUES, OTHER_DERIVATIVE = {"same_values": False}, {"same_derivative": False}
OWN_IS_NOISY = {"differences": {WIDENED: OFF, OWN: NOISY}}
WIDENED_IS_NOISY = {"differences": {WIDENED: NOISY, OWN: AGREES}}
case("a widened gap fails if the trace matches the user's", WRONG, GAP_ONLY_WIDENED)
case(
    "a widened agreement needs no match with the user's values",
    PASS,
    OTHER_VALUES,
    expect=AT_WIDENED,
)
case(
    "code that rounds on purpose passes in its own dtype",
    PASS,
    OTHER_VALUES,
    GAP_ONLY_WIDENED,
    expect=AT_OWN,
)
case(
    "an own dtype that could not have seen a widened gap does not overrule it",
    WRONG,
    OTHER_VALUES,
    differences={WIDENED: slope(0.05), OWN: slope(bound=0.05)},
)
case(
    "a gap at both precisions is reported from the widened one",
    WRONG,
    OTHER_VALUES,
    differences=OFF,
    expect=AT_WIDENED,
)
case(
    "a widened gap with other values is undecided if the own dtype is noisy",
    Doubt.UNRESOLVED,
    OTHER_VALUES,
    OWN_IS_NOISY,
)
case(
    "a widened gap with the same values fails though the own dtype is noisy",
    WRONG,
    OTHER_DERIVATIVE,
    OWN_IS_NOISY,
)
case(
    "the own dtype can pass a leaf whose widened trace is noisy and has other values",
    PASS,
    OTHER_VALUES,
    WIDENED_IS_NOISY,
)
case(
    "the own dtype cannot pass a leaf whose widened trace is noisy and has the same values",
    Doubt.UNRESOLVED,
    OTHER_DERIVATIVE,
    WIDENED_IS_NOISY,
)
case(
    "the own dtype cannot fail a leaf whose widened trace is noisy",
    Doubt.UNRESOLVED,
    OTHER_VALUES,
    differences={WIDENED: NOISY, OWN: OFF},
)

# A new trace has exact constants.
GAP_UNTIL_RETRACED = {"differences": {WIDENED: SMALL_GAP, RETRACED: AGREES}}
EXCUSED = Agreement.ROUNDED_CONSTANTS
case(
    "a new trace closes a small gap that constants cause",
    PASS,
    ROUNDED_CONSTANTS,
    GAP_UNTIL_RETRACED,
)
case(
    "a small gap gets no new trace without rounded constants",
    EXCUSED,
    ALL_PRECISIONS,
    GAP_UNTIL_RETRACED,
)
case(
    "a new trace with other values closes no small gap",
    EXCUSED,
    ROUNDED_CONSTANTS,
    GAP_UNTIL_RETRACED,
    RETRACED_DIFFERS,
)
case(
    "a new trace in float32 closes no small gap",
    EXCUSED,
    ROUNDED_CONSTANTS,
    GAP_UNTIL_RETRACED,
    precisions(widened=IN_FLOAT64, retraced=IN_FLOAT32),
)
case("rounded constants without a gap get no new trace", PASS, ROUNDED_CONSTANTS, expect=AT_WIDENED)
case("a plain gap gets no new trace", WRONG, ROUNDED_CONSTANTS, differences=OFF, expect=AT_WIDENED)

# Foreign code that computes in half precision behind a float32 interface.
HIDES_HALF = precisions(widened=IN_FLOAT32, observed=IN_BFLOAT16) | {"foreign": True}
ONLY_OBSERVED_AGREES = {"differences": {WIDENED: OFF, OBSERVED: AGREES}}
case(
    "hidden rounding is allowed for",
    PASS,
    HIDES_HALF,
    ONLY_OBSERVED_AGREES,
    expect={"precision": OBSERVED},
)
case("hidden rounding excuses no wrong gradient", WRONG, HIDES_HALF, differences=OFF)
case(
    "steps that hidden rounding swallows cannot pass a gradient",
    WRONG,
    HIDES_HALF,
    differences={WIDENED: AGREES, OBSERVED: OFF},
)
case("only foreign code can hide rounding", WRONG, HIDES_HALF, ONLY_OBSERVED_AGREES, foreign=False)
case(
    "a wrong entry at a pole needs the user's own derivative",
    Doubt.JUMP,
    nondifferentiable=True,
    same_derivative=False,
    singularity={
        WIDENED: Singularity(Cause.JUMP, AT_SINGULARITY, WRONG_ENTRY),
        OWN: Singularity(Cause.JUMP, AT_SINGULARITY),
    },
)


@pytest.mark.parametrize("name", CASES)
def test_precision(name):
    CASES[name].check()
