"""Functions that are flat at tiny steps, but follow a steady slope at longer ones.

Bisection returns the same value for all inputs within its final bracket, so tiny steps measure a
slope of zero, and so does autodiff. We therefore also try steps of about 0.1%.
"""

from dataclasses import replace

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.evidence import Evidence
from jgradcheck._judge.findings import Doubt, Fault, SlopeFinding
from jgradcheck._judge.parts import has_wrong_rule


def judge_staircase(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    facts = evidence.facts
    if not facts.flow.stepped or not (coarse := finding.probes.coarse_gaps()):
        return finding
    # Only a missed slope leaves the same gap everywhere. Curvature changes the gap's sign from one
    # side to the other, and a single jump doubles it each time that the step is halved.
    gaps = [c.numeric - c.analytic for c in coarse]
    mean = sum(gaps) / len(gaps)
    max_spread = limits.MAX_SPREAD_OF_STEADY_GAP * abs(mean)
    is_steady = all(abs(gap - mean) <= max_spread for gap in gaps)
    least = max(limits.MAX_SENSITIVITY_FOR_PASS, finding.differences.tolerance.small_gap_limit)
    if not is_steady or not all(c.exceeds(least) for c in coarse):
        return finding
    # A wave that is far shorter than the steps leaves a steady gap too. But then the claimed slope
    # varies widely along the step, and its mean may well be the slope that we measured.
    if finding.evaluation.slope_variation() * coarse[0].size > max_spread:
        return finding.because(Doubt.UNRESOLVED)
    # The author of a quantiser means its steps. A solver or a rule stands for the smooth function.
    meant_to_be_smooth = not facts.flow.quantised and (
        facts.flow.solver or facts.single_rule or has_wrong_rule(evidence)
    )
    reason = Fault.MISSES_SLOPE if meant_to_be_smooth else Doubt.STAIRCASE
    return replace(finding, reason=reason, error=coarse[0].error)
