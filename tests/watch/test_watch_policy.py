"""How the verdicts on calls add up to those of a rule and of a watch."""

from functools import partial
from types import SimpleNamespace

from mutants import assert_conditions_are_guarded

from jgradcheck import Cause, Verdict
from jgradcheck._watch import policy

PASSED, FAILED, UNDECIDED = Verdict


def test_a_call_in_doubt_is_undecided():
    assert policy.verdict_of_call(FAILED, in_doubt=False) is FAILED
    assert policy.verdict_of_call(FAILED, in_doubt=True) is UNDECIDED


def test_a_rule_needs_a_pass_for_each_signature():
    assert policy.verdict_of_rule([[UNDECIDED, PASSED], [PASSED]]) is PASSED
    assert policy.verdict_of_rule([[UNDECIDED], [PASSED]]) is UNDECIDED
    assert policy.verdict_of_rule([[PASSED, FAILED], [UNDECIDED]]) is FAILED


def test_the_verdicts_of_a_watch():
    intended = SimpleNamespace(verdict=UNDECIDED, calls=1, intended=True)
    uncalled = SimpleNamespace(verdict=UNDECIDED, calls=0, intended=False)
    wrong = SimpleNamespace(verdict=FAILED, calls=1, intended=False)
    undecided = SimpleNamespace(verdict=UNDECIDED, calls=1, intended=False)
    verdict = partial(policy.verdict_of_watch, complete=True, has_objections=False)
    assert verdict([intended, uncalled, wrong]) is PASSED  # Its failure must be a known one.
    assert verdict([intended], complete=False) is UNDECIDED
    assert verdict([intended, undecided]) is UNDECIDED
    assert verdict([intended], has_objections=True) is FAILED


def test_a_sample_has_a_derivative_unless_all_its_trouble_is_of_the_other_kind():
    def has_derivative(*causes):
        leaves = [SimpleNamespace(verdict=UNDECIDED if x else PASSED, cause=x) for x in causes]
        return policy.has_derivative(SimpleNamespace(ok=not any(causes), leaves=leaves))

    assert has_derivative(None) and has_derivative(Cause.KINK, Cause.UNRESOLVED)
    assert not has_derivative(None, Cause.KINK)


def test_every_condition_of_the_policy_is_guarded_by_a_test():
    tests = [
        test_a_call_in_doubt_is_undecided,
        test_a_rule_needs_a_pass_for_each_signature,
        test_the_verdicts_of_a_watch,
        test_a_sample_has_a_derivative_unless_all_its_trouble_is_of_the_other_kind,
    ]
    assert_conditions_are_guarded(policy, tests)
