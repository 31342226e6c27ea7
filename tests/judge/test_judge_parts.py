"""Verdicts that rest on custom rules which were checked alone."""

import pytest
from evidence import (
    IN_FLOAT32,
    slope,
)
from judge_cases import (
    IN_BFLOAT16,
    NOISY,
    OFF,
    PASS,
    SKIPPED_RULE,
    SOUND_RULE,
    WRONG,
    WRONG_RULE,
    Cases,
    precisions,
    rules,
)

from jgradcheck import Verdict
from jgradcheck._judge.findings import Agreement, Decision, Doubt, Fault, Finding
from jgradcheck._judge.parts import as_doubted, cancels_in_use, is_cleared
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT64

CASES = Cases()
case = CASES.add


def wrong_rule_around_kernel(irreplaceable):
    return (SOUND_RULE,) if irreplaceable else (SOUND_RULE, WRONG_RULE)


# A kernel is an opaque operation with a rule. This one computes in bfloat16.
KERNEL = precisions(widened=IN_BFLOAT16) | {"opaque_in_derivative": BFLOAT16}
NOISY_KERNEL = KERNEL | {"differences": NOISY}
IN_FLOAT32_INSTEAD = precisions(widened=IN_FLOAT32)
WRONG_AROUND = {"rule": True, "checked_alone": wrong_rule_around_kernel}
case(
    "a wrong bfloat16 kernel fails though the whole function agrees",
    Fault.WRONG_RULE,
    KERNEL,
    rules(WRONG_RULE),
    expect={"error": 0.5},
)
case("a sound kernel leaves an agreement as it is", PASS, KERNEL, rules(SOUND_RULE))
case(
    "a float32 kernel is not checked alone if the whole function agrees",
    PASS,
    KERNEL,
    IN_FLOAT32_INSTEAD,
    rules(WRONG_RULE),
)
case(
    "a float32 kernel is checked alone if the whole function is unresolved",
    Fault.WRONG_RULE,
    NOISY_KERNEL,
    IN_FLOAT32_INSTEAD,
    rules(WRONG_RULE),
)
case(
    "a wrong kernel that shows in the whole function is a plain gap",
    WRONG,
    KERNEL,
    rules(WRONG_RULE),
    differences=OFF,
)
case(
    "an unresolved function passes if all its parts do",
    Agreement.IN_PARTS,
    NOISY_KERNEL,
    rules(SOUND_RULE),
    expect={"sensitivity": 1e-5},
)
case("a skipped kernel gives no pass in parts", Doubt.UNRESOLVED, NOISY_KERNEL, rules(SKIPPED_RULE))
case(
    "an opaque operation without a rule of its own gives no pass in parts",
    Doubt.UNRESOLVED,
    NOISY_KERNEL,
    rules(),
)
case(
    "a sound kernel does not pass wrong code around it",
    Doubt.UNRESOLVED,
    NOISY_KERNEL,
    rules(SOUND_RULE),
    code_around=WRONG_RULE,
)
case(
    "a wrong rule around a sound kernel fails",
    Fault.WRONG_RULE,
    NOISY_KERNEL,
    WRONG_AROUND,
    code_around=WRONG_RULE,
)
case(
    "a gap that only a kernel's noise excuses has every rule checked alone",
    Fault.WRONG_RULE,
    KERNEL,
    WRONG_AROUND,
    differences=slope(0.02, bound=0.02),
)
case("without a gap only the kernel is checked alone", PASS, KERNEL, WRONG_AROUND)
case(
    "a wrong rule around a kernel is undecided if the code around it is",
    Doubt.UNRESOLVED,
    NOISY_KERNEL,
    WRONG_AROUND,
    code_around=SKIPPED_RULE,
)
for words, change in {
    "a single rule": {"judged_as_one_rule": True},
    "untraced code": {"traced": False},
    "a function without rules": {"rule": False},
    "a function with a surrogate": {"surrogate": True},
    "a function without opaque operations": {"opaque_in_derivative": FLOAT64},
}.items():
    case(
        f"{words} is not judged in parts", Doubt.UNRESOLVED, NOISY_KERNEL, rules(SOUND_RULE), change
    )
case("a kink is not judged in parts", Doubt.KINK, KERNEL, rules(WRONG_RULE), nondifferentiable=True)


@pytest.mark.parametrize("name", CASES)
def test_parts(name):
    CASES[name].check()


def test_only_a_sensitive_pass_clears_a_rule():
    def clears(verdict, sensitivity):
        return is_cleared([Decision(verdict, Finding(PASS, 0.0, sensitivity))], rtol=1e-3)

    assert clears(Verdict.PASS, 1e-3)
    assert not clears(Verdict.PASS, 0.05)
    assert not clears(Verdict.FAIL, 1e-3)


def test_a_fault_cancels_in_use_if_only_a_scrambled_cotangent_shows_it():
    passed = Decision(Verdict.PASS, Finding(PASS, 0.0, 1e-5))
    unmeasured = Decision(Verdict.PASS, Finding(Agreement.ZERO_GRADIENT))
    failed = Decision(Verdict.FAIL, Finding(WRONG, 0.5, 0.5))
    assert cancels_in_use([passed], [failed])
    assert not cancels_in_use([passed, failed], [failed])
    assert not cancels_in_use([unmeasured], [failed])
    assert not cancels_in_use([passed], [passed])
    assert as_doubted(failed, Doubt.CANCELS_IN_USE).verdict == "inconclusive"
    assert as_doubted(passed, Doubt.CANCELS_IN_USE) == passed
