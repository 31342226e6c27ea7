"""Which failures a search reports, on decisions and slopes that are built by hand."""

from dataclasses import replace

from mutants import assert_conditions_are_guarded

from jgradcheck import Verdict
from jgradcheck._explore import policy
from jgradcheck._explore.screening import BranchSlopes
from jgradcheck._judge.findings import Decision, Doubt, Fault, Finding


def test_a_loss_to_rounding_is_a_find_only_where_rounding_counts():
    lost = Decision(Verdict.FAIL, Finding(Fault.LOST_IN_DTYPE))
    wrong = Decision(Verdict.FAIL, Finding(Fault.DISAGREES))
    undecided = Decision(Verdict.INCONCLUSIVE, Finding(Doubt.KINK))
    assert policy.is_find([lost], rounding_counts=True)
    assert policy.is_find([lost, wrong], rounding_counts=False)
    assert not policy.is_find([lost], rounding_counts=False)
    cancelled = Decision(Verdict.FAIL, Finding(Fault.DISAGREES, by_cancellation=True))
    assert not policy.is_find([cancelled], rounding_counts=True)
    assert not policy.is_find([undecided], rounding_counts=True)


def test_only_a_branch_between_two_sides_of_one_function_is_wrong():
    branch = BranchSlopes(inside=1.0, left=0.5, right=0.5, chord=0.5, edge_error=0.0)
    assert policy.is_wrong_narrow_branch(branch)
    kink, clip, pole = {"left": 0.0, "right": 1.0}, {"chord": 0.75}, {"edge_error": 0.2}
    for other in (kink, clip, pole, {"left": 0.3, "right": 0.7}):
        assert not policy.is_wrong_narrow_branch(replace(branch, **other))


def test_every_condition_of_the_policy_is_guarded_by_a_test():
    tests = [
        test_a_loss_to_rounding_is_a_find_only_where_rounding_counts,
        test_only_a_branch_between_two_sides_of_one_function_is_wrong,
    ]
    assert_conditions_are_guarded(policy, tests)
