"""The choice of precision: we take differences in the widest that keeps the function's meaning.

Float64 resolves far more than the user's dtype, but it changes code that rounds on purpose. So a
wide evaluation may pass a leaf, but fails one only if it also gives the user's own results.
"""

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.classification import classify, has_notable_gap
from jgradcheck._judge.evidence import Evidence, Precision, PrecisionEvidence
from jgradcheck._judge.findings import Agreement, Doubt, Fault, SlopeFinding
from jgradcheck._numerics.dataflow import FLOAT64

_DISAGREEMENTS = (Fault.DISAGREES, Fault.NON_FINITE, Doubt.SMALL_GAP)


def judge_hidden_rounding(evidence: Evidence) -> SlopeFinding | None:
    """For foreign code that computes in a narrower dtype than it takes. Otherwise None.

    Fine steps do not move such code, so they would agree with a gradient that leaves it out.
    """
    observed = evidence.at(Precision.OBSERVED) if evidence.facts.flow.foreign else None
    return classify(evidence, observed) if observed else None


def judge_at_best_precision(evidence: Evidence) -> SlopeFinding:
    if not evidence.facts.traced:
        return _judge_untraced(evidence)
    widened = evidence.at(Precision.WIDENED)
    if widened is None or widened.roundoffs.derivative > FLOAT64:
        return _judge_partly_narrow(evidence, widened)
    return _judge_widened(evidence, widened)


def matches_user(at: PrecisionEvidence) -> bool:
    """Whether an evaluation gives the user's values and derivative, to within their rounding."""
    return at.same_values() and at.same_derivative()


def _judge_widened(evidence: Evidence, widened: PrecisionEvidence) -> SlopeFinding:
    """The usual case: the whole trace runs in float64."""
    finding = classify(evidence, widened)
    retraced = evidence.at(Precision.RETRACED) if _may_be_constants(evidence, finding) else None
    if retraced and matches_user(retraced) and retraced.roundoffs.derivative <= FLOAT64:
        return classify(evidence, retraced)
    if isinstance(finding.reason, Agreement) or matches_user(widened):
        return finding
    return _reconciled(finding, classify(evidence, evidence.own))


def _may_be_constants(evidence: Evidence, finding: SlopeFinding) -> bool:
    """Whether there is a slight gap, and the trace holds rounded constants that might cause it."""
    notable = finding.reason is Agreement.MEASURED and has_notable_gap(evidence, finding)
    slight = finding.reason is Doubt.SMALL_GAP or (notable and finding.failing_rtol is None)
    return slight and evidence.facts.flow.constants > FLOAT64


def _reconciled(widened: SlopeFinding, own: SlopeFinding) -> SlopeFinding:
    """Choose between two findings, where widening may have changed what the function computes."""
    same_values = widened.at_precision.same_values()
    if widened.reason not in _DISAGREEMENTS:
        return own if own.reason is Agreement.MEASURED and not same_values else widened
    if own.reason is Agreement.MEASURED:
        sure_to_be_seen = limits.MIN_SENSITIVITIES_OF_REFUTED_GAP * own.sensitivity
        return own if widened.error > sure_to_be_seen else widened
    # At a pole that only rounding keeps finite, as for the inverse of a singular matrix, each
    # precision has a derivative of its own, and none of them means anything.
    is_same_smooth_function = same_values and not widened.differences.nondifferentiable
    return widened if is_same_smooth_function or own.reason in _DISAGREEMENTS else own


def _judge_partly_narrow(evidence: Evidence, widened: PrecisionEvidence | None) -> SlopeFinding:
    """An opaque operation keeps its dtype in the widened trace, or widening failed altogether."""
    flow = evidence.facts.flow
    # A kernel that accepts any dtype is wider in a new trace. We do not try that with foreign code,
    # which may take float64 and still compute in less.
    retraced = None if flow.foreign else evidence.at(Precision.RETRACED)
    noise = widened.roundoffs.derivative if widened else flow.working
    if retraced and retraced.roundoffs.derivative < noise and matches_user(retraced):
        return classify(evidence, retraced)
    if widened and widened.same_values():
        finding = classify(evidence, widened)
        # If the widened gradient is right and the user's is another, the last stage will see that.
        if finding.reason is Agreement.MEASURED or widened.same_derivative():
            return finding
    return classify(evidence, evidence.own)


def _judge_untraced(evidence: Evidence) -> SlopeFinding:
    """Code that we cannot trace may hide a cast, so float64 inputs can pass it but not fail it."""
    wide = evidence.at(Precision.RETRACED)
    if wide and matches_user(wide):
        finding = classify(evidence, wide)
        if isinstance(finding.reason, Agreement):
            return finding
    return classify(evidence, evidence.own)
