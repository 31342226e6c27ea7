"""What the differences at one precision show, and how much effort a leaf alone gets."""

import math
from dataclasses import replace

import pytest
from evidence import (
    AT_DIRECTION,
    AT_ENTRY,
    AT_SINGULARITY,
    slope,
)
from judge_cases import (
    AGREES,
    FLAT,
    FLOAT32_ONLY,
    KINK,
    NOISY,
    OFF,
    PASS,
    RETRACED,
    ROUNDED_CONSTANTS,
    SLIGHTLY_OFF_ENTRY,
    SMALL_GAP,
    VALUE_OVERFLOWS,
    WIDENED,
    WRONG,
    WRONG_ENTRY,
    Cases,
    with_effort,
)

from jgradcheck import Cause
from jgradcheck._judge.differences import Effort, Kind
from jgradcheck._judge.evidence import Singularity
from jgradcheck._judge.findings import Doubt, Fault

CASES = Cases()
case = CASES.add


def along(aligned, relative):
    return {"differences": {Kind.ALIGNED: aligned, Kind.RELATIVE: relative}}


# Gaps, and their size.
case(
    "a plain gap fails once the noise is measured",
    WRONG,
    differences=OFF,
    expect={"effort": Effort.CAREFUL, "error": 1 / 3},
)
case(
    "a gap that only one direction sees fails",
    WRONG,
    along(AGREES, slope(0.25)),
    expect={"error": 0.2},
)
case(
    "a uniform gap is sized by the aligned direction",
    WRONG,
    along(slope(-0.2), slope(-0.3)),
    expect={"error": 0.25},
)
case(
    "a gap is sized by another direction where the aligned slope is zero",
    WRONG,
    along(FLAT, slope(0.25)),
    expect={"error": 0.2},
)
case(
    "a uniform gap is sized by the aligned direction even if its slope is tiny",
    WRONG,
    along(slope(-2e-4, analytic=1e-3), slope(-0.3)),
    expect={"error": 0.25},
)
case(
    "a gap within its error bound does not size the error",
    PASS,
    along(AGREES, slope(0.25, bound=1.0)),
    expect={"error": 0.0},
)
case("a wide error bound decides nothing", Doubt.UNRESOLVED, differences=NOISY)
case("a sensitivity of 10% is no pass", Doubt.UNRESOLVED, differences=slope(bound=0.1))
case(
    "a sensitivity of 8% is no pass even in 8 bits",
    Doubt.UNRESOLVED,
    differences=slope(bound=0.05),
    working=2.0**-3,
)
case(
    "a sensitivity of 20% passes under an rtol of 10%", PASS, differences=slope(bound=0.1), rtol=0.1
)

# The entry that holds most of a gap.
case(
    "one very wrong entry fails a leaf",
    WRONG,
    dominant_entry=WRONG_ENTRY,
    expect={"location": AT_ENTRY},
)
case("one entry that is slightly off fails no leaf", PASS, dominant_entry=SLIGHTLY_OFF_ENTRY)
case(
    "one entry that is mostly cancellation fails no leaf",
    PASS,
    dominant_entry=replace(WRONG_ENTRY, typical=1e6),
)
case(
    "one large entry within its own tolerance fails no leaf",
    PASS,
    dominant_entry=replace(SLIGHTLY_OFF_ENTRY, typical=1e-3),
)

# Escalation.
AVERAGING_RESOLVES = {"differences": with_effort(Effort.MORE_DIRECTIONS, AGREES, NOISY)}
case(
    "a gap that measured noise explains passes",
    PASS,
    differences=with_effort(Effort.CAREFUL, slope(bound=1e-3), OFF),
)
case(
    "a wide error bound calls for the whole step sequence",
    PASS,
    differences=slope(bound=1e-4),
    expect={"effort": Effort.ALL_STEPS},
)
case(
    "an output with no slope calls for the whole step sequence",
    PASS,
    incomplete=True,
    expect={"effort": Effort.ALL_STEPS},
)
case(
    "a gap that is not negligible calls for more directions",
    WRONG,
    differences=with_effort(Effort.MORE_DIRECTIONS, OFF, slope(2e-7)),
)
case(
    "more directions average out the noise of narrow arithmetic",
    PASS,
    FLOAT32_ONLY,
    AVERAGING_RESOLVES,
)
case("more directions average out cancellation under rtol", PASS, AVERAGING_RESOLVES, rtol=1e-3)
case("a wide error bound in float64 gets no more directions", Doubt.UNRESOLVED, AVERAGING_RESOLVES)
case(
    "a resolved leaf in narrow arithmetic gets no more directions",
    PASS,
    FLOAT32_ONLY,
    expect={"effort": Effort.QUICK},
)


# Non-differentiable points, and gradients that are not finite.
def kink_with(**entries):
    return KINK | {"singularity": Singularity(Cause.KINK, AT_SINGULARITY, **entries)}


NAN = {"differences": slope(analytic=math.nan)}
case(
    "a kink is undecided once the noise is measured",
    Doubt.KINK,
    KINK,
    expect={"effort": Effort.CAREFUL, "location": AT_SINGULARITY, "error": math.nan},
)
case(
    "a small gap at a kink gets no more directions",
    Doubt.KINK,
    KINK,
    differences=SMALL_GAP,
    expect={"effort": Effort.CAREFUL},
)
case(
    "a gap beside a NaN slope is not worth measuring the noise",
    Fault.NON_FINITE,
    along(OFF, slope(analytic=math.nan)),
    expect={"effort": Effort.ALL_STEPS},
)
for cause, doubt in [
    (Cause.JUMP, Doubt.JUMP),
    (Cause.UNDEFINED, Doubt.UNDEFINED),
    (Cause.UNRESOLVED, Doubt.TOO_FAST),
]:
    case(
        f"a non-differentiable point is named by its cause: {cause.name}",
        doubt,
        KINK,
        singularity=Singularity(cause, AT_SINGULARITY),
    )
case(
    "a wrong entry beside a kink fails",
    WRONG,
    kink_with(wrong_entry=WRONG_ENTRY),
    expect={"location": AT_ENTRY},
)
case(
    "an entry with a small gap beside a kink is undecided",
    Doubt.KINK,
    kink_with(wrong_entry=SLIGHTLY_OFF_ENTRY),
)
case(
    "a NaN entry beside a kink fails",
    Fault.NON_FINITE,
    kink_with(non_finite_entry=True),
    expect={"location": AT_SINGULARITY},
)
case(
    "a NaN gradient fails after the whole step sequence",
    Fault.NON_FINITE,
    NAN,
    expect={"effort": Effort.ALL_STEPS, "location": AT_DIRECTION},
)
case("a NaN gradient beside an infinite value is undecided", Doubt.UNDEFINED, NAN, finite_share=0.5)
case(
    "a NaN gradient from another leaf's pole is undecided",
    Doubt.UNDEFINED,
    NAN,
    has_infinite_slope_elsewhere=True,
)
case("a function with no finite value is undefined", Doubt.UNDEFINED, finite_share=0.0)
case(
    "a value that is finite only in float64 overflows",
    Doubt.VALUE_OVERFLOWS,
    VALUE_OVERFLOWS,
    finite_share=0.0,
)
case(
    "a function with no finite value and no float64 is undefined",
    Doubt.UNDEFINED,
    FLOAT32_ONLY,
    VALUE_OVERFLOWS,
    finite_share=0.0,
)

# A real gap inside the tolerance.
NOTABLE, NOT_NOTED = {"differences": slope(4e-6)}, {"failing_rtol": None}
case("a real gap inside the tolerance is noted", PASS, NOTABLE, expect={"failing_rtol": 2e-6})
case("a negligible gap is not noted", PASS, differences=slope(1e-7), expect=NOT_NOTED)
case("a gap that rtol allows is not noted", PASS, NOTABLE, rtol=1e-5, expect=NOT_NOTED)
case("a solver's gap is not noted", PASS, differences=slope(5e-4), solver=True, expect=NOT_NOTED)
case(
    "a noted gap that constants cannot explain needs no new trace",
    PASS,
    ROUNDED_CONSTANTS,
    NOTABLE,
    expect={"precision": WIDENED},
)
case(
    "a notable gap that constants can explain is measured without them",
    PASS,
    ROUNDED_CONSTANTS,
    differences={WIDENED: slope(4e-6, curvature=100.0), RETRACED: AGREES},
    expect={"precision": RETRACED} | NOT_NOTED,
)
case(
    "a wrong entry spares further directions",
    WRONG,
    differences=slope(3e-5),
    dominant_entry=WRONG_ENTRY,
    expect={"effort": Effort.CAREFUL},
)
case(
    "an entry that is only slightly off does not",
    PASS,
    differences=slope(1e-6),
    dominant_entry=SLIGHTLY_OFF_ENTRY,
    expect={"effort": Effort.MORE_DIRECTIONS},
)


@pytest.mark.parametrize("name", CASES)
def test_classification(name):
    CASES[name].check()
