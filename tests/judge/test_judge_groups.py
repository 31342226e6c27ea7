"""What a group shows about each of its leaves, and the effort and outcome of a whole group."""

import math

import pytest
from evidence import (
    IN_FLOAT64,
)
from judge_cases import (
    AGREES,
    FLAT,
    NOISY,
    OFF,
    PASS,
    RETRACED,
    SMALL_GAP,
    SOUND_RULE,
    WRONG,
    WRONG_RULE,
    Cases,
    precisions,
    with_effort,
)

from jgradcheck._judge.differences import Differences, Effort, Kind
from jgradcheck._judge.escalation import escalate
from jgradcheck._judge.findings import Agreement, Doubt, Fault
from jgradcheck._judge.groups import GroupOutcome, judge_group
from jgradcheck._judge.tolerance import (
    Tolerance,
)
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT32, FLOAT64

CASES = Cases()
case = CASES.add


def in_group(found, careful=None):
    """The leaf is noisy alone, so it is unresolved unless its group decides."""
    return {
        "differences": NOISY,
        "group_differences": with_effort(Effort.CAREFUL, careful or found, found),
    }


def nondifferentiable_at(effort):
    return {"group_nondifferentiable": lambda spent: spent == effort}


ALONE = Doubt.UNRESOLVED
RETRACED_GROUP = precisions(widened=IN_FLOAT64, retraced=IN_FLOAT64) | {"group_precision": RETRACED}
case("a leaf passes with its group", PASS, in_group(AGREES), expect={"sensitivity": 7.63e-6})
case(
    "a group that agrees passes no leaf without a finite value",
    Doubt.UNDEFINED,
    group_differences=AGREES,
    finite_share=0.0,
)
case(
    "a leaf is measured alone if its group's error bound is too wide for it", ALONE, in_group(NOISY)
)
case(
    "a leaf passes with a retraced group",
    PASS,
    in_group(AGREES),
    RETRACED_GROUP,
    expect={"precision": RETRACED},
)
case(
    "a leaf is measured alone if its retraced group has other values",
    ALONE,
    in_group(AGREES),
    RETRACED_GROUP,
    same_values=False,
)
case(
    "a widened group that agrees needs no match with the user's derivative",
    PASS,
    in_group(AGREES),
    same_derivative=False,
)
case(
    "a leaf passes with a group of zero gradients",
    Agreement.ZERO_GRADIENT,
    in_group(FLAT),
    claims_zero=True,
    expect={"effort": Effort.QUICK, "in_group": True},
)
case(
    "a stepped leaf passes if its group shows no staircase",
    PASS,
    in_group(AGREES),
    stepped=True,
    coarse_gaps=(),
)

# A suspect is a leaf that its group's gap was narrowed down to. It gets one central difference.
SUSPECT = {"group_agreed": False}
BLAMED = SUSPECT | {"first_calls_alone": (SOUND_RULE, WRONG_RULE)}
case("a suspect that agrees is measured alone", ALONE, in_group(AGREES), BLAMED)
case(
    "a suspect with a plain gap and a wrong rule fails",
    WRONG,
    in_group(OFF, NOISY),
    BLAMED,
    expect={"error": 1 / 3},
)
case(
    "a suspect with a small gap and a wrong rule fails",
    Fault.SLIGHTLY_OFF,
    in_group(SMALL_GAP),
    BLAMED,
)
case(
    "a suspect in a non-differentiable group is measured alone",
    ALONE,
    in_group(OFF),
    BLAMED,
    nondifferentiable_at(Effort.QUICK),
)
case(
    "a suspect whose group has other values is measured alone",
    ALONE,
    in_group(OFF),
    BLAMED,
    same_values=False,
)
case(
    "a wrong rule is no witness against a suspect with a surrogate",
    ALONE,
    in_group(OFF, NOISY),
    BLAMED,
    surrogate=True,
)
case(
    "a wrong rule is no witness against a suspect that is a single rule",
    ALONE,
    in_group(OFF, NOISY),
    BLAMED,
    judged_as_one_rule=True,
)
case("a suspect whose gap holds with the noise measured fails", WRONG, in_group(OFF), SUSPECT)
case("a suspect whose gap is noise is measured alone", ALONE, in_group(OFF, NOISY), SUSPECT)
case(
    "a suspect with a small gap and no wrong rule is measured alone",
    ALONE,
    in_group(SMALL_GAP),
    SUSPECT,
)
case(
    "a suspect that the whole step sequence shows to be non-differentiable is measured alone",
    ALONE,
    in_group(OFF),
    SUSPECT,
    nondifferentiable_at(Effort.CAREFUL),
)


@pytest.mark.parametrize("name", CASES)
def test_leaf_in_group(name):
    CASES[name].check()


QUICK, ALL_STEPS, MORE_DIRECTIONS = Effort.QUICK, Effort.ALL_STEPS, Effort.MORE_DIRECTIONS


def survey(gap=5e-8, bound=1e-9, group_size=10.0, constants=FLOAT64, kind=Kind.ALIGNED, **flags):
    """The outcome and the effort for a group that measures the same whatever the effort.

    Its strictest leaf allows a gap of 1e-5, and one of 1e-7 is negligible. A group of zero
    gradients has no size, and so allows none.
    """
    size, efforts = 0.0 if flags.get("claims_zero") else 1.0, []
    comparison = Comparison(size, size + gap, bound, size, negligible=1e-7, group_size=group_size)
    tolerance = Tolerance(relative=1e-5, small_gap_limit=8e-5, constants=constants)

    def measure(effort):
        assert effort not in efforts, "The same differences were asked for twice."
        efforts.append(effort)
        return Differences({kind: comparison}, tolerance, effort, in_group=True, **flags)

    found = escalate(measure)
    return judge_group(found), found.effort


def test_a_group_with_a_negligible_gap_agrees_at_once():
    assert survey() == (GroupOutcome.AGREES, QUICK)


def test_a_group_differs_even_by_a_gap_that_each_leaf_would_be_allowed():
    assert survey(gap=1e-6) == (GroupOutcome.DIFFERS, QUICK)


def test_a_group_with_a_plain_gap_or_a_nan_differs_without_more_effort():
    assert survey(gap=1.0) == survey(gap=math.nan) == (GroupOutcome.DIFFERS, QUICK)


def test_a_group_agrees_within_float32_constants_after_more_directions():
    assert survey(gap=1e-6, constants=FLOAT32) == (GroupOutcome.AGREES, MORE_DIRECTIONS)


def test_constants_do_not_let_a_group_agree_beyond_a_leafs_tolerance():
    found = survey(gap=2e-5, constants=FLOAT32, group_size=1e3)
    assert found == (GroupOutcome.CONSTANTS_MAY_DIFFER, QUICK)


def test_constants_narrower_than_float32_do_not_let_a_group_agree():
    assert survey(gap=5e-6, constants=BFLOAT16) == (GroupOutcome.CONSTANTS_MAY_DIFFER, QUICK)


def test_a_group_is_nondifferentiable_only_after_the_whole_step_sequence():
    assert survey(nondifferentiable=True) == (GroupOutcome.NONDIFFERENTIABLE, ALL_STEPS)


def test_a_group_with_a_wide_error_bound_is_unresolved_after_all_steps_and_close_ones():
    assert survey(bound=1e-4) == (GroupOutcome.UNRESOLVED, ALL_STEPS | Effort.CLOSE_STEPS)


def test_finer_steps_overrule_a_groups_plain_gap_only_with_the_noise_measured():
    found = survey(gap=1.0, bound=1e-4)
    assert found == (GroupOutcome.UNRESOLVED, Effort.CAREFUL | Effort.CLOSE_STEPS)


def test_a_group_of_zero_gradients_agrees_after_coarse_steps():
    assert survey(claims_zero=True) == (GroupOutcome.AGREES, Effort.COARSE_STEPS)


def test_constants_do_not_let_a_group_of_zero_gradients_agree():
    outcome, _ = survey(gap=1e-6, constants=FLOAT32, claims_zero=True)
    assert outcome is GroupOutcome.CONSTANTS_MAY_DIFFER


def test_a_plain_gap_beside_a_kink_has_its_noise_measured():
    assert survey(gap=1.0, nondifferentiable=True) == (
        GroupOutcome.NONDIFFERENTIABLE,
        Effort.CAREFUL,
    )


def test_a_large_gap_does_not_make_a_groups_bound_look_narrow():
    assert survey(gap=100.0, bound=1e-4)[0] is GroupOutcome.UNRESOLVED
    comparison, tolerance = Comparison(1.0, 101.0, 1e-4, 1.0), Tolerance(1e-5, 8e-5)
    assert not Differences({Kind.ALIGNED: comparison}, tolerance).has_wide_bound


def test_constants_excuse_less_along_the_relative_direction():
    assert survey(gap=2e-6, constants=FLOAT32)[0] is GroupOutcome.AGREES
    assert survey(gap=5e-7, constants=FLOAT32, kind=Kind.RELATIVE)[0] is GroupOutcome.AGREES
    outcome, _ = survey(gap=2e-6, constants=FLOAT32, kind=Kind.RELATIVE)
    assert outcome is GroupOutcome.CONSTANTS_MAY_DIFFER
