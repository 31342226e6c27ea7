"""What a group of leaves that moved together shows, about the group and about each of its leaves.

We cannot tell which leaf of a group caused a gap. So a group agrees only if every leaf would agree
with the whole gap and the whole error bound as its own.
"""

from enum import Enum, auto

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.classification import unclassified
from jgradcheck._judge.differences import Differences, Effort
from jgradcheck._judge.escalation import is_within_float32_constants
from jgradcheck._judge.evidence import Evidence, GroupResult, Precision
from jgradcheck._judge.findings import Agreement, Fault, SlopeFinding
from jgradcheck._judge.parts import any_fails, can_blame_rules
from jgradcheck._judge.precision import matches_user


class GroupOutcome(Enum):
    AGREES = auto()
    DIFFERS = auto()
    CONSTANTS_MAY_DIFFER = auto()  # A new trace, whose constants are exact, may agree.
    UNRESOLVED = auto()
    NONDIFFERENTIABLE = auto()


def judge_group(found: Differences) -> GroupOutcome:
    """For differences that have had all the effort that they call for."""
    if found.nondifferentiable:
        return GroupOutcome.NONDIFFERENTIABLE
    if found.has_wide_bound:
        return GroupOutcome.UNRESOLVED
    if found.is_negligible or is_within_float32_constants(found):
        return GroupOutcome.AGREES
    constants = limits.MAX_ROUNDINGS_PER_PASS * found.tolerance.constants
    explained = all(c.gap <= c.bound + constants * c.group_size for c in found.comparisons.values())
    return GroupOutcome.CONSTANTS_MAY_DIFFER if explained else GroupOutcome.DIFFERS


def judge_in_group(evidence: Evidence) -> SlopeFinding | None:
    """What the leaf's group shows about it. None if it has to be measured alone."""
    group = evidence.group()
    if group is None or evidence.values.finite_share == 0:
        return None
    # As for a leaf alone, only an agreement of the widened trace needs no match with the user's.
    needs_match = not group.agreed or group.at_precision.precision is Precision.RETRACED
    if needs_match and not matches_user(group.at_precision):
        return None
    finding = _measured(group, Effort.QUICK)
    if not group.agreed:
        return _judge_suspect(evidence, group, finding)
    if finding.differences.is_resolved:
        return finding.because(Agreement.MEASURED)
    return finding.as_zero_gradient() if group.slopes.claims_zero() else None


def _judge_suspect(
    evidence: Evidence, group: GroupResult, finding: SlopeFinding
) -> SlopeFinding | None:
    """One central difference can fail a leaf, at the step that its group found to be good.

    That takes a second witness: a rule that fails alone, or the same gap with all noise measured.
    """
    found = finding.differences
    if found.nondifferentiable or not found.is_beyond_tolerance:
        return None
    if can_blame_rules(evidence) and any_fails(evidence.rules.first_calls_alone()):
        return finding.because(Fault.DISAGREES if found.is_plainly_wrong else Fault.SLIGHTLY_OFF)
    careful = _measured(group, Effort.CAREFUL)
    confirmed = careful.differences.is_plainly_wrong and not careful.differences.nondifferentiable
    return careful.because(Fault.DISAGREES) if confirmed else None


def _measured(group: GroupResult, effort: Effort) -> SlopeFinding:
    return unclassified(group.at_precision, group.slopes, group.slopes.differences(effort))
