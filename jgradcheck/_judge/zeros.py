"""Gradients that are zero or tiny. They pass only if differences could have seen a slope."""

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.classification import classify
from jgradcheck._judge.evidence import Evidence, Precision
from jgradcheck._judge.findings import Agreement, Doubt, Fault, SlopeFinding
from jgradcheck._judge.parts import all_pass


def judge_zero(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """The claimed gradient is zero, and differences see no slope."""
    facts, unresolved = evidence.facts, finding.because(Doubt.UNRESOLVED)
    if not finding.differences.in_float64:
        return finding if finding.at_precision.is_constant() else unresolved
    if not facts.traced:
        # A hidden cast would round away the fine steps that we take on float64 inputs.
        coarse = classify(evidence, evidence.own, long_steps=True)
        return coarse if _is_clear_disagreement(coarse) else finding
    may_have_dropped_slope = (facts.flow.rule or facts.flow.stop) and not facts.surrogate
    if not may_have_dropped_slope or finding.comparison.size != 0:
        return finding
    # A rule or a stop may have dropped a slope that is too small to show beside the value.
    plain, bound = evidence.rules.plain_slope(finding.locate()), finding.comparison.bound
    if plain is None or 0 < limits.MAX_SENSITIVITY_FOR_PASS * plain.change <= bound:
        return unresolved
    # A rule around foreign code stays in place under plain autodiff, so it has to pass alone.
    if facts.flow.foreign and not facts.judged_as_one_rule:
        return finding if all_pass(evidence.rules.checked_alone(irreplaceable=True)) else unresolved
    return finding


def is_forgotten_guess(evidence: Evidence, finding: SlopeFinding) -> bool:
    """Whether a rule's zero gradient is wrong only by what a solver retains of its starting guess.

    The true solution does not depend on the guess, but the iterate at which the loop stops does.
    """
    flow, comparisons = evidence.facts.flow, finding.differences.comparisons.values()
    if not (flow.starts_solver and flow.rule) or any(c.analytic for c in comparisons):
        return False
    return finding.at_precision.largest_effect() <= limits.MIN_SOLVER_TOLERANCE


def judge_tiny(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """The leaf's effect is lost in the value's rounding. Try longer steps, and then amplify it."""
    if not finding.differences.in_float64:
        longer = classify(evidence, finding.at_precision, long_steps=True)
        if longer.reason is Agreement.MEASURED or _is_clear_disagreement(longer):
            return longer
    amplified = evidence.at(Precision.AMPLIFIED)
    if amplified and amplified.same_derivative():
        sharper = classify(evidence, amplified)
        if sharper.reason in (Agreement.MEASURED, Fault.DISAGREES, Doubt.SMALL_GAP):
            return sharper
    return finding


def _is_clear_disagreement(finding: SlopeFinding) -> bool:
    """Long steps may overshoot the function's own scale, but then they find no clear slope."""
    worst = finding.comparison
    has_clear_slope = abs(worst.numeric) > limits.NOISE_SAFETY_FACTOR * worst.bound
    return finding.reason is Fault.DISAGREES and has_clear_slope
