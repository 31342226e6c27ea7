"""The stages that a leaf goes through, in order. This is the only place that makes a pass."""

from collections.abc import Iterable

from jgradcheck._judge import classification, dtype, groups, parts, precision, small_gaps, zeros
from jgradcheck._judge.autodiff import judge_by_autodiff
from jgradcheck._judge.evidence import Evidence
from jgradcheck._judge.findings import Agreement, Decision, Doubt, Fault, Finding, SlopeFinding
from jgradcheck._judge.staircase import judge_staircase
from jgradcheck._judge.values import judge_values
from jgradcheck._options import Options
from jgradcheck._report.results import Verdict, worst

# Under these doubts about a whole leaf, a single entry can still be shown to be wrong.
_DOUBTS_TO_SWEEP = (Doubt.KINK, Doubt.JUMP, Doubt.UNRESOLVED, Doubt.SMALL_GAP, Doubt.LOOSE_SOLVER)
_VERDICTS = {Agreement: Verdict.PASS, Fault: Verdict.FAIL, Doubt: Verdict.INCONCLUSIVE}


def judge(evidence: Evidence, options: Options) -> Decision:
    """The decision on one leaf."""
    return decision_on(judge_values(evidence) or _judge_derivative(evidence, options))


def decision_on(finding: Finding) -> Decision:
    """For the last finding of these stages, or of those for an estimator in `expectation.py`."""
    return Decision(_VERDICTS[type(finding.reason)], finding)


def _judge_derivative(evidence: Evidence, options: Options) -> SlopeFinding:
    """A formula that agrees with differences still has to survive three more stages."""
    finding = judge_by_autodiff(evidence) or _judge_formula(evidence)
    if options.exhaustive:
        finding = _judge_every_entry(evidence, finding)
    if isinstance(finding.reason, Agreement):
        finding = judge_staircase(evidence, finding)
    if isinstance(finding.reason, Agreement):
        finding = dtype.judge_rounding(evidence, options, finding)
    return finding


def _judge_formula(evidence: Evidence) -> SlopeFinding:
    """Is the derivative right in exact arithmetic?"""
    finding = precision.judge_hidden_rounding(evidence) or groups.judge_in_group(evidence)
    finding = finding or precision.judge_at_best_precision(evidence)
    if finding.reason is Agreement.ZERO_GRADIENT:
        finding = zeros.judge_zero(evidence, finding)
    if finding.reason is Doubt.UNRESOLVED:
        finding = zeros.judge_tiny(evidence, finding)
    if evidence.facts.flow.sampler and finding.reason in (Fault.DISAGREES, Doubt.SMALL_GAP):
        # The gradient of a rejection sampler is the distribution's, and not that of one draw.
        return finding.because(Fault.DISAGREES if parts.has_wrong_rule(evidence) else Doubt.SAMPLER)
    if finding.reason is Fault.DISAGREES and zeros.is_forgotten_guess(evidence, finding):
        return finding.because(Doubt.STARTING_GUESS)
    if finding.reason is Fault.DISAGREES:
        return dtype.mark_cancellation(evidence, finding)
    if finding.reason is Doubt.SMALL_GAP:
        return small_gaps.judge_small_gap(evidence, finding)
    if finding.reason is Doubt.UNRESOLVED or isinstance(finding.reason, Agreement):
        return parts.judge_in_parts(evidence, finding)
    return finding


def _judge_every_entry(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """The sweep of `exhaustive=True`. It can overturn an agreement, or turn a doubt to a fault."""
    agrees = isinstance(finding.reason, Agreement)
    entry = finding.slopes.worst_entry() if agrees or finding.reason in _DOUBTS_TO_SWEEP else None
    if entry is None:
        return finding
    at_entry = classification.at_entry(finding, entry)
    if entry.is_wrong(finding.differences.tolerance):
        return at_entry
    return small_gaps.judge_small_gap(evidence, at_entry) if agrees else finding


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst of the verdicts. Where nothing was checked, nothing has passed."""
    return worst(list(verdicts) or [Verdict.INCONCLUSIVE])
