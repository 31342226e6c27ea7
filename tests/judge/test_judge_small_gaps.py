"""Gaps beyond the tolerance that rounded constants, a solver or a stationary point may explain."""

import math
from dataclasses import replace

import pytest
from evidence import (
    slope,
)
from judge_cases import (
    AGREES,
    RULES_CAUSE_GAP,
    SKIPPED_RULE,
    SMALL_GAP,
    SOUND_RULE,
    STATIONARY,
    WRONG_RULE,
    Cases,
    rules,
)

from jgradcheck._judge.differences import Effort, Kind
from jgradcheck._judge.evidence import PlainSlope
from jgradcheck._judge.findings import Agreement, Doubt, Fault
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT32

CASES = Cases()
case = CASES.add

EXCUSED, SLIGHTLY_OFF = Agreement.ROUNDED_CONSTANTS, Fault.SLIGHTLY_OFF
GAP = {"differences": SMALL_GAP}
case(
    "a small gap that plain autodiff has too is owed to constants",
    EXCUSED,
    GAP,
    expect={"sensitivity": 3.76e-5, "effort": Effort.CAREFUL | Effort.MORE_DIRECTIONS},
)
case("a small gap that rules cause fails", SLIGHTLY_OFF, GAP, RULES_CAUSE_GAP)
case("a small gap is undecided without plain autodiff", Doubt.SMALL_GAP, GAP, plain_slope=None)
case(
    "a small gap is undecided if plain autodiff is far off",
    Doubt.SMALL_GAP,
    GAP,
    plain_slope=PlainSlope(1.0, 1.0),
)
case(
    "a small gap beyond a wide error bound is undecided",
    Doubt.SMALL_GAP,
    differences=slope(0.10003, bound=0.1),
)
case("a small gap against a surrogate fails", SLIGHTLY_OFF, GAP, surrogate=True)
case(
    "a small gap that is too large for any remaining constant fails",
    SLIGHTLY_OFF,
    working=BFLOAT16,
    differences=slope(0.02),
)

# Rules that plain autodiff cannot replace.
IRREPLACEABLE = {"plain_slope": PlainSlope(change=0.0, size=1.0, complete=False)}
case(
    "a small gap beside a sound irreplaceable rule is owed to constants",
    EXCUSED,
    GAP,
    IRREPLACEABLE,
    rules(SOUND_RULE),
)
case(
    "a small gap beside a wrong irreplaceable rule fails",
    SLIGHTLY_OFF,
    GAP,
    IRREPLACEABLE,
    rules(WRONG_RULE),
)
case(
    "a small gap beside a skipped irreplaceable rule is undecided",
    Doubt.SMALL_GAP,
    GAP,
    IRREPLACEABLE,
    rules(SKIPPED_RULE),
)
case(
    "a small gap beside an undecided irreplaceable rule is undecided",
    Doubt.SMALL_GAP,
    GAP,
    IRREPLACEABLE,
    rules(replace(SKIPPED_RULE, sensitivity=0.0)),
)
case(
    "a small gap is undecided if an irreplaceable rule's check could not have seen it",
    Doubt.SMALL_GAP,
    GAP,
    IRREPLACEABLE,
    rules(replace(SOUND_RULE, sensitivity=0.01)),
)
case(
    "a small gap in an irreplaceable rule alone fails",
    SLIGHTLY_OFF,
    GAP,
    IRREPLACEABLE,
    judged_as_one_rule=True,
)
case(
    "a small gap in a rule alone is owed to constants if plain autodiff has it too",
    EXCUSED,
    GAP,
    judged_as_one_rule=True,
)

# Solvers.
SOLVER_GAP = {"solver": True, "differences": slope(3e-3)}
case("a solver's small gap is undecided", Doubt.LOOSE_SOLVER, SOLVER_GAP)
case(
    "a solver's small gap in an irreplaceable rule alone is undecided",
    Doubt.LOOSE_SOLVER,
    SOLVER_GAP,
    IRREPLACEABLE,
    judged_as_one_rule=True,
)
case(
    "a solver's small gap against a surrogate is undecided",
    Doubt.LOOSE_SOLVER,
    SOLVER_GAP,
    surrogate=True,
    not_measured="plain_slope",
)
case(
    "a small gap that a rule beside a solver causes fails",
    SLIGHTLY_OFF,
    SOLVER_GAP,
    plain_slope=PlainSlope(3e-3, 1.0),
)

# Near a stationary point, rounded constants cost a share of the curvature.
CURVED = {"constants": FLOAT32, "differences": slope(3e-5, curvature=1e3)} | RULES_CAUSE_GAP
case("a small gap that the curvature excuses is undecided", Doubt.SMALL_GAP, CURVED)
case(
    "a gap beyond rtol that the curvature excuses is undecided",
    Doubt.SMALL_GAP,
    CURVED,
    plain_slope=PlainSlope(0.0, 1.0),
    rtol=1e-5,
)
case(
    "the curvature excuses no small gap if a rule fails alone",
    SLIGHTLY_OFF,
    CURVED,
    rules(WRONG_RULE),
)
case(
    "a rule alone is no second witness to its own small gap",
    Doubt.SMALL_GAP,
    CURVED,
    rules(WRONG_RULE),
    judged_as_one_rule=True,
)
case(
    "a rule with a surrogate is no second witness to a small gap",
    Doubt.SMALL_GAP,
    CURVED,
    rules(WRONG_RULE),
    surrogate=True,
)
case(
    "a stationary point passes with no sensitivity",
    Agreement.STATIONARY_POINT,
    constants=FLOAT32,
    differences=STATIONARY,
    expect={"sensitivity": math.inf, "rounding": math.nan},
)
case(
    "a point that is stationary along one direction only is undecided",
    Doubt.SMALL_GAP,
    constants=FLOAT32,
    differences={Kind.ALIGNED: AGREES, Kind.RELATIVE: STATIONARY},
)


@pytest.mark.parametrize("name", CASES)
def test_small_gap(name):
    CASES[name].check()
