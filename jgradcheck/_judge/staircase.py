"""Functions that agree with the claim at tiny steps, but follow another slope at longer ones.

Bisection returns the same value for all inputs within its final bracket, so tiny steps measure a
slope of zero, and so does autodiff. A guard such as `where(abs(x) < 1e-10, 1, f(x))` does the same
within its band. We therefore also try steps of about 0.1%.
"""

from dataclasses import replace

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.differences import Kind
from jgradcheck._judge.evidence import CoarseEvidence, Evidence
from jgradcheck._judge.findings import Agreement, Doubt, Fault, SlopeFinding
from jgradcheck._judge.parts import has_wrong_rule


def judge_staircase(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    flow = evidence.facts.flow
    if flow.stepped and (coarse := _with_steady_gap(finding, Kind.RELATIVE)):
        stage = _judge_feature if _claim_holds_further_out(coarse) else _judge_steps
        finding = stage(evidence, finding, coarse)
    if not (flow.threshold and isinstance(finding.reason, Agreement)):
        return finding
    # Relative steps never take a tiny entry out of a guard's band, so absolute ones must. Those may
    # overshoot the function's own scale, and so they count for nothing else.
    coarse = _with_steady_gap(finding, Kind.ABSOLUTE)
    if coarse and _claim_holds_further_out(coarse):
        return _judge_feature(evidence, finding, coarse)
    return finding


def _mean_gap(coarse: CoarseEvidence) -> float:
    return sum(c.numeric - c.analytic for c in coarse.gaps) / len(coarse.gaps)


def _with_steady_gap(finding: SlopeFinding, kind: Kind) -> CoarseEvidence | None:
    """Only a missed slope leaves the same gap at every step and on both sides.

    Curvature changes the gap's sign from one side to the other, and a single jump doubles the gap
    each time that the step is halved.
    """
    if (coarse := finding.slopes.coarse_steps(kind)) is None:
        return None
    mean = _mean_gap(coarse)
    max_spread = limits.MAX_SPREAD_OF_STEADY_GAP * abs(mean)
    is_steady = all(abs(c.numeric - c.analytic - mean) <= max_spread for c in coarse.gaps)
    least = max(limits.MAX_SENSITIVITY_FOR_PASS, finding.differences.tolerance.small_gap_limit)
    return coarse if is_steady and all(c.exceeds(least) for c in coarse.gaps) else None


def _claim_holds_further_out(coarse: CoarseEvidence) -> bool:
    """Whether the claim matches the coarse slope away from the point, unlike on a staircase."""
    max_gap = limits.MAX_SPREAD_OF_STEADY_GAP * abs(_mean_gap(coarse))
    return all(abs(gap) <= max_gap for gap in coarse.gaps_further_out())


def _judge_feature(
    evidence: Evidence, finding: SlopeFinding, coarse: CoarseEvidence
) -> SlopeFinding:
    """The point lies in a feature that is narrower than the steps.

    A narrow peak or a clip is continuous, and its own slope is the true one. A guard's value jumps
    at the edge of its band, because it only approximates the function around it. Unless the code
    stands for a smooth function, its author may mean the jump, so that is only a doubt.
    """
    if coarse.jump_at_edge() < limits.MIN_JUMP_OF_GUARD * abs(_mean_gap(coarse)):
        return finding
    return replace(finding, reason=_fault_or(Doubt.GUARD, evidence), error=coarse.gaps[0].error)


def _judge_steps(evidence: Evidence, finding: SlopeFinding, coarse: CoarseEvidence) -> SlopeFinding:
    # A wave that is far shorter than the steps leaves a steady gap too. But then the claimed slope
    # varies widely along the step, and its mean may well be the slope that we measured.
    variation = finding.at_precision.slope_variation() * coarse.gaps[0].size
    if variation > limits.MAX_SPREAD_OF_STEADY_GAP * abs(_mean_gap(coarse)):
        return finding.because(Doubt.UNRESOLVED)
    return replace(finding, reason=_fault_or(Doubt.STAIRCASE, evidence), error=coarse.gaps[0].error)


def _fault_or(doubt: Doubt, evidence: Evidence) -> Fault | Doubt:
    """A quantiser's author means its steps. A solver or a rule stands for a smooth function."""
    facts = evidence.facts
    if facts.flow.quantised:
        return doubt
    stands_for_smooth = facts.flow.solver or facts.judged_as_one_rule or has_wrong_rule(evidence)
    return Fault.MISSES_SLOPE if stands_for_smooth else doubt
