"""Verdicts that rest on custom rules which were checked alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.evidence import Evidence, PartResult
from jgradcheck._judge.findings import Agreement, Decision, Doubt, Fault, SlopeFinding
from jgradcheck._judge.tolerance import allowance
from jgradcheck._numerics.dataflow import FLOAT32, FLOAT64
from jgradcheck._report.results import Verdict


def judge_in_parts(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """Through a whole model, a half-precision kernel's noise hides errors that show in it alone."""
    flow, roundoffs = evidence.facts.flow, finding.at_precision.roundoffs
    has_opaque_rule = evidence.facts.traced and flow.rule and flow.opaque_in_derivative > FLOAT64
    unresolved = finding.reason is Doubt.UNRESOLVED
    may_hide_errors = unresolved or roundoffs.values > FLOAT32
    if not (has_opaque_rule and may_hide_errors and can_blame_rules(evidence)):
        return finding
    # A gap that only the kernel's noise excuses may come from any rule, and not just the kernel's.
    has_gap = finding.error > allowance(roundoffs.derivative)
    suspects = evidence.rules.checked_alone(irreplaceable=not has_gap)
    if errors := [rule.error for rule in suspects if rule.verdict is Verdict.FAIL]:
        return replace(finding, reason=Fault.WRONG_RULE, error=max(errors))
    kernels = evidence.rules.checked_alone(irreplaceable=True)
    if not (unresolved and kernels and all_pass(kernels)):
        return finding
    # Sound kernels say nothing about the code around them, which needs a check of its own.
    around = evidence.rules.code_around()
    if around.verdict is Verdict.PASS:
        weakest = max(part.sensitivity for part in (*kernels, around))
        return replace(finding, reason=Agreement.IN_PARTS, sensitivity=weakest)
    if around.verdict is Verdict.FAIL and has_wrong_rule(evidence):
        return replace(finding, reason=Fault.WRONG_RULE, error=around.error)
    return finding


def can_blame_rules(evidence: Evidence) -> bool:
    """Whether a rule that fails alone counts against the leaf. With a surrogate it may be meant."""
    return not evidence.facts.judged_as_one_rule and not evidence.facts.surrogate


def has_wrong_rule(evidence: Evidence) -> bool:
    return can_blame_rules(evidence) and any_fails(evidence.rules.checked_alone())


def any_fails(parts: Sequence[PartResult | Decision]) -> bool:
    return any(part.verdict is Verdict.FAIL for part in parts)


def all_pass(parts: Sequence[PartResult | Decision]) -> bool:
    return all(part.verdict is Verdict.PASS for part in parts)


def is_cleared(tied: Sequence[Decision], rtol: float) -> bool:
    """Whether a rule's fault is gone when its operands move together, as the program moves them."""
    sharp = limits.MAX_SENSITIVITY_IN_RTOLS_TO_CLEAR * rtol
    return all_pass(tied) and all(decision.finding.sensitivity <= sharp for decision in tied)


def cancels_in_use(as_used: Sequence[Decision], scrambled: Sequence[Decision]) -> bool:
    """Whether a rule's fault cancels in the cotangent that it gets, and shows in a scrambled copy.

    An example is a constant offset between two potentials, of which only the sum is used. A fault
    that the copy hides too lies in entries that are merely unused, and does not count.
    """
    measured = any(math.isfinite(decision.finding.sensitivity) for decision in as_used)
    return measured and not any_fails(as_used) and any_fails(scrambled)


def as_doubted(decision: Decision, doubt: Doubt) -> Decision:
    """A fault that this program may not feel is undecided, since it may show in the next one."""
    if decision.verdict is not Verdict.FAIL:
        return decision
    return Decision(Verdict.INCONCLUSIVE, decision.finding.because(doubt))
