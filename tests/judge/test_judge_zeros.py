"""Gradients that are zero or tiny, and functions that are flat only at tiny steps."""

import math

import pytest
from evidence import (
    IN_FLOAT64,
    slope,
)
from judge_cases import (
    AGREES,
    AMPLIFIED,
    FLAT,
    FLOAT32_ONLY,
    NOISY,
    OFF,
    OWN,
    PASS,
    RETRACED,
    SMALL_GAP,
    SOUND_RULE,
    SWEEP,
    UNTRACED,
    WIDENED,
    WRONG,
    WRONG_RULE,
    ZERO,
    Cases,
    precisions,
    rules,
)

from jgradcheck._judge.evidence import PlainSlope
from jgradcheck._judge.findings import Agreement, Doubt, Fault

CASES = Cases()
case = CASES.add

# A solver's starting guess.
DROPPED = {"differences": slope(1e-6, analytic=0.0)}
GUESS = {"largest_effect": 1e-6, "starts_solver": True, "rule": True}
case("a guess that the solver all but forgets is undecided", Doubt.STARTING_GUESS, DROPPED, GUESS)
case("a guess that it does not forget fails", WRONG, DROPPED, GUESS, largest_effect=0.1)
case("a weak parameter of a solver is no guess", WRONG, DROPPED, GUESS, starts_solver=False)
case("a guess with no rule behind it fails", WRONG, DROPPED, GUESS, rule=False)
case("a guess with a wrong slope fails", WRONG, GUESS, differences=slope(0.5))
case("a guess with no effect at all passes", Agreement.ZERO_GRADIENT, ZERO, GUESS)

# Zero gradients.
IS_ZERO, UNRESOLVED = Agreement.ZERO_GRADIENT, Doubt.UNRESOLVED
HIDDEN_SLOPE = {"plain_slope": PlainSlope(change=1e-12, size=0.0)}
case(
    "a zero gradient with no rule or stop passes",
    IS_ZERO,
    ZERO,
    HIDDEN_SLOPE,
    expect={"rounding": math.nan},
)
case(
    "a zero from a stop that hides a tiny slope is undecided",
    UNRESOLVED,
    ZERO,
    HIDDEN_SLOPE,
    stop=True,
)
case(
    "a zero from a rule that hides a tiny slope is undecided",
    UNRESOLVED,
    ZERO,
    HIDDEN_SLOPE,
    rule=True,
)
case("a zero from a stop that hides no slope passes", IS_ZERO, ZERO, stop=True)
case(
    "a zero from a stop that cannot be taken out is undecided",
    UNRESOLVED,
    ZERO,
    stop=True,
    plain_slope=None,
)
case(
    "a zero from a stop that a surrogate declares passes",
    IS_ZERO,
    ZERO,
    HIDDEN_SLOPE,
    stop=True,
    surrogate=True,
)
case(
    "a gradient that is all rounding is not blamed on a stop",
    IS_ZERO,
    ZERO,
    HIDDEN_SLOPE,
    stop=True,
    differences=slope(analytic=1e-17),
)
case(
    "a zero from a wrong rule around foreign code is undecided",
    UNRESOLVED,
    ZERO,
    rules(WRONG_RULE),
    foreign=True,
)
case(
    "a zero from a sound rule around foreign code passes",
    IS_ZERO,
    ZERO,
    rules(SOUND_RULE),
    foreign=True,
)
case(
    "a zero from a foreign rule alone needs no further check of it",
    IS_ZERO,
    ZERO,
    rule=True,
    foreign=True,
    judged_as_one_rule=True,
    not_measured="checked_alone",
)
case(
    "a zero that plain autodiff confirms passes beside a wrong rule",
    IS_ZERO,
    ZERO,
    rules(WRONG_RULE),
)
case("a zero in narrow arithmetic is undecided", UNRESOLVED, ZERO, FLOAT32_ONLY)
case(
    "a zero in narrow arithmetic passes if the function is constant",
    IS_ZERO,
    ZERO,
    FLOAT32_ONLY,
    is_constant=True,
)
case(
    "a zero in untraced code passes on float64 inputs",
    IS_ZERO,
    ZERO,
    UNTRACED,
    is_constant=True,
    expect={"precision": RETRACED},
)
case(
    "a zero in untraced code fails if long steps show a slope behind a hidden cast",
    WRONG,
    ZERO,
    UNTRACED,
    long_step_differences={OWN: slope(1.0, analytic=0.0)},
)


# Leaves whose effect is lost in the value's rounding.
def at_long_steps(comparison):
    return {"differences": NOISY, "long_step_differences": comparison}


def amplified(comparison):
    return CAN_AMPLIFY | {"differences": {WIDENED: NOISY, AMPLIFIED: comparison}}


CAN_AMPLIFY = precisions(widened=IN_FLOAT64, amplified=IN_FLOAT64)
case("long steps can pass a tiny leaf", PASS, FLOAT32_ONLY, at_long_steps(AGREES))
case("long steps can fail a tiny leaf", WRONG, FLOAT32_ONLY, at_long_steps(OFF))
case(
    "long steps that find no slope fail no tiny leaf",
    UNRESOLVED,
    FLOAT32_ONLY,
    at_long_steps(slope(-1.0)),
)
case(
    "long steps that leave a small gap decide no tiny leaf",
    UNRESOLVED,
    FLOAT32_ONLY,
    at_long_steps(SMALL_GAP),
)
case("a tiny leaf in float64 gets no long steps", UNRESOLVED, at_long_steps(AGREES))
case("an amplified leaf can pass", PASS, amplified(AGREES), expect={"precision": AMPLIFIED})
case("an amplified leaf can fail", WRONG, amplified(OFF))
case(
    "an amplified leaf with another gradient decides nothing",
    UNRESOLVED,
    amplified(AGREES),
    same_derivative={WIDENED: True, AMPLIFIED: False},
)
case(
    "a kink that only the amplified leaf has is not reported",
    UNRESOLVED,
    amplified(AGREES),
    nondifferentiable={AMPLIFIED: True},
)
case("a resolved leaf is not amplified", PASS, CAN_AMPLIFY, expect={"precision": WIDENED})

# Staircases.
SEARCH = ZERO | {"stepped": True, "coarse_gaps": (slope(0.3, analytic=0.0),) * 6}
WAVE = {"stepped": True, "coarse_gaps": (slope(-1.0),) * 6}
case("a staircase with a steady slope is undecided", Doubt.STAIRCASE, SEARCH)
case("a solver that misses its staircase's slope fails", Fault.MISSES_SLOPE, SEARCH, solver=True)
case(
    "a rule alone that misses its staircase's slope fails",
    Fault.MISSES_SLOPE,
    SEARCH,
    judged_as_one_rule=True,
)
case(
    "a staircase with a rule that fails alone fails", Fault.MISSES_SLOPE, SEARCH, rules(WRONG_RULE)
)
case(
    "a fine quantiser's staircase is undecided even in a rule",
    Doubt.STAIRCASE,
    SEARCH,
    judged_as_one_rule=True,
    quantised=True,
)
case("a fast wave is not taken for a staircase", UNRESOLVED, WAVE, slope_variation=2.0)
case("a staircase is seen beside a gentle wave", Doubt.STAIRCASE, WAVE, slope_variation=0.1)
case(
    "a staircase that is flat at coarse steps too passes", IS_ZERO, SEARCH, coarse_gaps=(FLAT,) * 6
)
case(
    "a single jump nearby is not taken for a staircase",
    IS_ZERO,
    SEARCH,
    coarse_gaps=tuple(slope(gap, analytic=0.0) for gap in (1, 2, 4)),
)
case(
    "a wrong entry is reported before a staircase or rounding",
    WRONG,
    SEARCH,
    SWEEP,
    not_measured="rounding_error",
)
case(
    "a function with no piecewise-constant operation gets no coarse steps",
    PASS,
    not_measured="coarse_gaps",
)

# Features that are narrower than the coarse steps. Further out, the claim is right.
NARROW = {"gaps_further_out": (0.0, 0.01)}
JUMPS = {"jump_at_edge": 0.1}
TINY_ENTRY = {"threshold": True, "absolute_coarse_gaps": SEARCH["coarse_gaps"]}
case("a narrow peak passes", PASS, WAVE, NARROW, slope_variation=2.0)
case("a guard is undecided", Doubt.GUARD, SEARCH, NARROW, JUMPS, expect={"error": 1.0})
case("a guard in a solver fails", Fault.MISSES_SLOPE, SEARCH, NARROW, JUMPS, solver=True)
case("a guard around a tiny entry is undecided", Doubt.GUARD, ZERO, TINY_ENTRY, NARROW, JUMPS)
case("a narrow clip around a tiny entry passes", IS_ZERO, ZERO, TINY_ENTRY, NARROW)
case("absolute steps show no staircase", IS_ZERO, ZERO, TINY_ENTRY, JUMPS)
case("a comparison with no gap behind it passes", PASS, NARROW, JUMPS, threshold=True)
case("absolute steps need a threshold", PASS, stepped=True, not_measured="absolute_coarse_gaps")
case(
    "a staircase is not replaced by a guard",
    Doubt.STAIRCASE,
    SEARCH,
    threshold=True,
    not_measured="absolute_coarse_gaps",
)


@pytest.mark.parametrize("name", CASES)
def test_zero_or_staircase(name):
    CASES[name].check()
