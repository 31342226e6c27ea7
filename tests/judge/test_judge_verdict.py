"""The first stage, the sweep of every entry, and what holds for all verdicts."""

import pytest
from evidence import (
    AT_DIRECTION,
    AT_ENTRY,
    FakeLeaf,
    slope,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from judge_cases import (
    KINK,
    OFF,
    PASS,
    RULES_CAUSE_GAP,
    SLIGHTLY_OFF_ENTRY,
    SMALL_GAP,
    STATIONARY,
    SWEEP,
    WRONG,
    WRONG_ENTRY,
    WRONG_RULE,
    ZERO,
    Cases,
    rules,
)

from jgradcheck import Verdict
from jgradcheck._judge.differences import Effort
from jgradcheck._judge.evidence import Mismatch
from jgradcheck._judge.findings import Agreement, Doubt, Fault, Finding
from jgradcheck._judge.verdict import overall
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT32, FLOAT64

CASES = Cases()
case = CASES.add

# The values at the point.
MISMATCH = Mismatch("out", found=1.1, expected=1.0, error=0.1)
case(
    "a sound leaf passes with the least effort",
    PASS,
    expect={"effort": Effort.QUICK, "sensitivity": 7.63e-6, "rounding": 1e-7},
)
case(
    "an empty leaf passes without a sweep",
    Agreement.EMPTY,
    empty=True,
    exhaustive=True,
    not_measured="worst_entry",
)
case("an input that overflowed is undecided", Doubt.INPUT_OVERFLOWS, overflowed=True)
case("a function whose runs differ is undecided", Doubt.NOT_REPEATABLE, is_repeatable=False)
case(
    "a value that differs from the reference fails",
    Fault.REFERENCE_DIFFERS,
    reference_mismatch=MISMATCH,
    expect={"error": 0.1},
)
case(
    "a forward rule with another value fails",
    Fault.FORWARD_DIFFERS,
    forward_mismatch=MISMATCH,
    expect={"error": 0.1},
)
case(
    "a forward rule with another value is excused if two traces differ",
    Doubt.NOT_REPEATABLE,
    forward_mismatch=MISMATCH,
    traces_alike=False,
)

# Rejection samplers.
case("a gap behind a sampler is undecided", Doubt.SAMPLER, sampler=True, differences=OFF)
case("a wrong rule beside a sampler fails", WRONG, rules(WRONG_RULE), sampler=True, differences=OFF)
case("a sampler that agrees passes", PASS, sampler=True)

# The sweep.
case("an agreement is not swept unless asked", PASS, SWEEP, exhaustive=False)
case("a doubt is not swept unless asked", Doubt.KINK, SWEEP, KINK, exhaustive=False)
case("a sweep that finds nothing leaves a pass", PASS, exhaustive=True)
case("a sweep finds a wrong entry", WRONG, SWEEP, expect={"error": 1 / 3, "location": AT_ENTRY})
case("a sweep finds a wrong entry in a zero gradient", WRONG, SWEEP, ZERO)
case("a sweep finds a wrong entry in a leaf with a small gap", WRONG, SWEEP, differences=SMALL_GAP)
case("a sweep finds a wrong entry beside a kink", WRONG, SWEEP, KINK)
case(
    "a swept entry with a small gap is judged as a leaf with one is",
    Fault.SLIGHTLY_OFF,
    SWEEP,
    RULES_CAUSE_GAP,
    worst_entry=SLIGHTLY_OFF_ENTRY,
)
case(
    "a swept entry with a small gap settles no doubt",
    Doubt.KINK,
    SWEEP,
    KINK,
    worst_entry=SLIGHTLY_OFF_ENTRY,
)
case("a gap behind a sampler is not swept", Doubt.SAMPLER, SWEEP, sampler=True, differences=OFF)
case(
    "a swept entry that has a slope is not excused by a stationary point",
    Fault.SLIGHTLY_OFF,
    SWEEP,
    RULES_CAUSE_GAP,
    constants=FLOAT32,
    differences=STATIONARY,
    worst_entry=SLIGHTLY_OFF_ENTRY,
)


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    CASES[name].check()


def test_nothing_checked_is_no_pass():
    assert overall([]) == "inconclusive"
    assert overall([Verdict.PASS]) == "pass"
    assert overall([Verdict.PASS, Verdict.FAIL, Verdict.INCONCLUSIVE]) == "fail"


def test_a_finding_without_measurements_keeps_its_figures():
    finding = FakeLeaf(differences=slope(4e-6)).decide().finding
    figures = finding.error, finding.sensitivity, finding.rounding, finding.failing_rtol
    assert finding.without_measurements() == Finding(PASS, *figures)


def test_a_finding_is_located_at_its_entry_or_else_along_its_direction():
    assert FakeLeaf(dominant_entry=WRONG_ENTRY).decide().finding.locate() is AT_ENTRY
    assert FakeLeaf(differences=OFF).decide().finding.locate() is AT_DIRECTION


SIZES = st.floats(-12, 2).map(lambda digits: 10.0**digits)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(gap=SIZES, bound=SIZES, curvature=SIZES, u=st.sampled_from([FLOAT64, FLOAT32, BFLOAT16]))
def test_a_pass_is_sensitive_or_named_and_a_failure_is_beyond_the_bound(gap, bound, curvature, u):
    found = slope(gap, bound=bound, curvature=curvature)
    decision = FakeLeaf(differences=found, working=u, constants=u).decide()
    if decision.finding.reason is PASS:
        assert gap <= decision.finding.sensitivity <= 1 / 16
    if decision.verdict == "fail":
        assert gap > bound
