"""A supplied gradient against autodiff that has passed."""

import math

import pytest
from evidence import AT_ENTRY, slope
from judge_cases import (
    AGREES,
    FLAT,
    NOISY,
    OFF,
    PASS,
    SLIGHTLY_OFF_ENTRY,
    SMALL_GAP,
    WRONG,
    WRONG_ENTRY,
    Cases,
    with_effort,
)

from jgradcheck._judge.differences import Effort
from jgradcheck._judge.findings import Agreement, Fault
from jgradcheck._numerics.comparison import Comparison

CASES = Cases()
add = CASES.add
NO_STEPS = {"not_measured": "differences"}
# Where the stage leaves the decision to differences, these give another verdict than it would.
DIFFERENCES_FAIL = {"differences": OFF}
OUTLIER = {"has_outlier": True}

add("equal in every entry", PASS, autodiff_differences=AGREES, **NO_STEPS)
add("both zero", Agreement.ZERO_GRADIENT, autodiff_differences=FLAT, claims_zero=True, **NO_STEPS)
add("a small gap with no outlier", WRONG, DIFFERENCES_FAIL, autodiff_differences=SMALL_GAP)
add("autodiff barely confirmed", WRONG, DIFFERENCES_FAIL, autodiff_differences=NOISY)
add("plainly apart", WRONG, OUTLIER, autodiff_differences=OFF, not_measured="dominant_entry")
add("apart only when widened", PASS, OUTLIER, autodiff_differences=OFF, same_derivative=False)
add("an infinite gradient", PASS, OUTLIER, autodiff_differences=Comparison(math.inf, 1, 0, 1))
add(
    "apart by what constants explain",
    PASS,
    OUTLIER,
    autodiff_differences=with_effort(Effort.MEASURED_NOISE, slope(0.5, bound=1.0), OFF),
)
add(
    "one entry that differences confirm",
    WRONG,
    OUTLIER,
    autodiff_differences=AGREES,
    dominant_entry=WRONG_ENTRY,
    expect={"location": AT_ENTRY},
    **NO_STEPS,
)
add(
    "one entry in which autodiff is the wrong one",
    PASS,
    OUTLIER,
    autodiff_differences=AGREES,
    dominant_entry=SLIGHTLY_OFF_ENTRY,
)
add("one entry with no derivative", PASS, OUTLIER, autodiff_differences=AGREES)
add(
    "rounding is still judged",
    Fault.LOST_IN_DTYPE,
    autodiff_differences=AGREES,
    rounding_error=math.inf,
)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    CASES[name].check()
