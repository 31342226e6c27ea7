"""What the differences at one precision show: agreement, a gap, no derivative, or nothing."""

import math
from dataclasses import replace

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.differences import Differences, EntryGap
from jgradcheck._judge.escalation import escalate
from jgradcheck._judge.evidence import Evaluation, Evidence, Precision, Probes
from jgradcheck._judge.findings import Agreement, Doubt, Fault, SlopeFinding
from jgradcheck._report.results import Cause

_SINGULARITIES = {
    Cause.KINK: Doubt.KINK,
    Cause.JUMP: Doubt.JUMP,
    Cause.UNDEFINED: Doubt.UNDEFINED,
    Cause.UNRESOLVED: Doubt.TOO_FAST,
}


def classify(evidence: Evidence, at: Evaluation, *, long_steps: bool = False) -> SlopeFinding:
    """Measure the leaf alone, with all the effort that it calls for, and say what that shows."""
    probes = at.probes(long_steps=long_steps)

    def has_wrong_entry(found: Differences) -> bool:
        entry = probes.dominant_entry()
        return entry is not None and entry.is_wrong(found.tolerance)

    found = escalate(probes.differences, is_decided=has_wrong_entry)
    finding = unclassified(at, probes, found)
    without_figures = replace(finding, error=math.nan, sensitivity=math.inf)
    if found.nondifferentiable:
        return _judge_singularity(evidence, without_figures)
    if evidence.values.finite_share == 0:
        overflows = at.precision is not Precision.OWN and at.rounding().value_overflows
        return without_figures.because(Doubt.VALUE_OVERFLOWS if overflows else Doubt.UNDEFINED)
    if not found.is_finite:
        return _judge_non_finite(evidence, without_figures)

    if found.is_plainly_wrong:
        return finding.because(Fault.DISAGREES)
    # In a large leaf, a gap inside the tolerance may still come from one very wrong entry.
    if (entry := probes.dominant_entry()) and entry.is_wrong(found.tolerance):
        return replace(at_entry(finding, entry), error=finding.error)
    if found.is_beyond_tolerance:
        return finding.because(Doubt.SMALL_GAP)
    if found.is_resolved:
        return _with_failing_rtol(evidence, finding.because(Agreement.MEASURED))
    return finding.as_zero_gradient() if probes.claims_zero() else finding


def unclassified(at: Evaluation, probes: Probes, found: Differences) -> SlopeFinding:
    """The figures of a measurement, as a finding that is unresolved until a stage says more."""
    figures = Doubt.UNRESOLVED, found.error, found.sensitivity
    return SlopeFinding(*figures, evaluation=at, probes=probes, differences=found, gap=found.widest)


def at_entry(finding: SlopeFinding, entry: EntryGap) -> SlopeFinding:
    """A disagreement that one entry shows."""
    gap, location = entry.comparison, entry.location
    return replace(finding, reason=Fault.DISAGREES, error=gap.error, gap=gap, location=location)


def has_notable_gap(evidence: Evidence, finding: SlopeFinding) -> bool:
    """Whether a gap is real, and a fair share of a tolerance that we chose and not the user."""
    tolerance, gap = finding.differences.tolerance, finding.gap
    if tolerance.is_rtol or evidence.facts.flow.solver:
        return False
    noted = limits.MIN_NOTED_GAP_IN_TOLERANCES * tolerance.relative * gap.size
    return gap.gap > limits.NOISE_SAFETY_FACTOR * gap.bound + noted


def _with_failing_rtol(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """Mark a gap that passes, though no constant that remains at this precision can explain it."""
    gap = finding.gap
    constants = limits.MAX_SMALL_GAP_IN_TOLERANCES * finding.evaluation.roundoffs.constants
    explained = gap.gap <= constants * max(gap.size, gap.curvature)
    if explained or not has_notable_gap(evidence, finding):
        return finding
    # Half of the gap leaves room for the error bound, and for the directions of another seed.
    return replace(finding, failing_rtol=gap.gap / gap.size / 2)


def _judge_singularity(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """A leaf with no derivative is undecided, unless an entry that does have one is wrong."""
    found = finding.probes.singularity()
    finding = replace(finding, location=found.location)
    if found.non_finite_entry:
        return _judge_non_finite(evidence, finding)
    if found.wrong_entry and found.wrong_entry.is_wrong(finding.differences.tolerance):
        return at_entry(finding, found.wrong_entry)
    return finding.because(_SINGULARITIES[found.cause])


def _judge_non_finite(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """A NaN gradient is a fault, unless it is zero times an infinity of the function's own."""
    finding = replace(finding, location=finding.locate())
    if evidence.values.finite_share < 1 or finding.evaluation.has_infinite_slope_elsewhere():
        return finding.because(Doubt.UNDEFINED)
    return replace(finding, reason=Fault.NON_FINITE, error=math.inf)
