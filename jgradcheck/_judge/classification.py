"""What the differences at one precision show: agreement, a gap, no derivative, or nothing."""

import math
from dataclasses import replace

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.differences import Differences, EntryGap
from jgradcheck._judge.escalation import escalate
from jgradcheck._judge.evidence import Evidence, Precision, PrecisionEvidence, SlopeEvidence
from jgradcheck._judge.findings import Agreement, Doubt, Fault, SlopeFinding
from jgradcheck._report.results import Cause

_SINGULARITIES = {
    Cause.KINK: Doubt.KINK,
    Cause.JUMP: Doubt.JUMP,
    Cause.UNDEFINED: Doubt.UNDEFINED,
    Cause.UNRESOLVED: Doubt.TOO_FAST,  # A report has one cause for this and for a wide bound.
}


def classify(
    evidence: Evidence, at: PrecisionEvidence, *, long_steps: bool = False
) -> SlopeFinding:
    """Measure the leaf alone, with all the effort that it calls for, and say what that shows."""
    slopes = at.slopes(long_steps=long_steps)

    def has_wrong_entry(found: Differences) -> bool:
        entry = slopes.dominant_entry()
        return entry is not None and entry.is_wrong(found.tolerance)

    found = escalate(slopes.differences, is_decided=has_wrong_entry)
    finding = unclassified(at, slopes, found)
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
    if (entry := slopes.dominant_entry()) and entry.is_wrong(found.tolerance):
        return replace(at_entry(finding, entry), error=finding.error)
    if found.is_beyond_tolerance:
        return finding.because(Doubt.SMALL_GAP)
    if found.is_resolved:
        return _with_failing_rtol(evidence, finding.because(Agreement.MEASURED))
    return finding.as_zero_gradient() if slopes.claims_zero() else finding


def unclassified(at: PrecisionEvidence, slopes: SlopeEvidence, found: Differences) -> SlopeFinding:
    """The figures of a measurement, as a finding that is unresolved until a stage says more."""
    figures = Doubt.UNRESOLVED, found.error, found.sensitivity
    return SlopeFinding(
        *figures, at_precision=at, slopes=slopes, differences=found, comparison=found.widest
    )


def at_entry(finding: SlopeFinding, entry: EntryGap) -> SlopeFinding:
    """A disagreement that one entry shows."""
    finding = replace(finding, comparison=entry.comparison, location=entry.location)
    return replace(finding, reason=Fault.DISAGREES, error=entry.comparison.error)


def has_notable_gap(evidence: Evidence, finding: SlopeFinding) -> bool:
    """Whether a gap is real, and a fair share of a tolerance that we chose and not the user."""
    tolerance, worst = finding.differences.tolerance, finding.comparison
    if tolerance.is_rtol or evidence.facts.flow.solver:
        return False
    noted = limits.MIN_NOTED_GAP_IN_TOLERANCES * tolerance.relative * worst.size
    return worst.gap > limits.NOISE_SAFETY_FACTOR * worst.bound + noted


def _with_failing_rtol(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """Mark a gap that passes, though no constant that remains at this precision can explain it."""
    worst = finding.comparison
    constants = limits.MAX_SMALL_GAP_IN_TOLERANCES * finding.at_precision.roundoffs.constants
    explained = worst.gap <= constants * max(worst.size, worst.curvature)
    if explained or not has_notable_gap(evidence, finding):
        return finding
    # Half of the gap leaves room for the error bound, and for the directions of another seed.
    return replace(finding, failing_rtol=worst.gap / worst.size / 2)


def _judge_singularity(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """A leaf with no derivative is undecided, unless an entry that does have one is wrong."""
    found = finding.slopes.singularity()
    finding = replace(finding, location=found.location)
    if found.non_finite_entry:
        return _judge_non_finite(evidence, finding)
    if found.wrong_entry and found.wrong_entry.is_wrong(finding.differences.tolerance):
        return at_entry(finding, found.wrong_entry)
    return finding.because(_SINGULARITIES[found.cause])


def _judge_non_finite(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """A NaN gradient is a fault, unless it is zero times an infinity of the function's own."""
    finding = replace(finding, location=finding.locate())
    if evidence.values.finite_share < 1 or finding.at_precision.has_infinite_slope_elsewhere():
        return finding.because(Doubt.UNDEFINED)
    return replace(finding, reason=Fault.NON_FINITE, error=math.inf)
