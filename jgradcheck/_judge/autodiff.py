"""A supplied gradient, where autodiff of the function has passed and so can stand for the truth.

Comparing the two takes no further differences, and sees every entry. Only a clear agreement or a
clear gap is decided here. Anything between them is left to differences.
"""

from jgradcheck._judge.classification import at_entry, unclassified
from jgradcheck._judge.differences import Effort
from jgradcheck._judge.evidence import Evidence
from jgradcheck._judge.findings import Agreement, Fault, SlopeFinding
from jgradcheck._judge.precision import matches_user


def judge_by_autodiff(evidence: Evidence) -> SlopeFinding | None:
    if (against := evidence.autodiff()) is None:
        return None
    at_precision, autodiff = against
    finding = unclassified(at_precision, autodiff, autodiff.differences(Effort.QUICK))
    if autodiff.claims_zero():
        return finding.as_zero_gradient()
    if not autodiff.has_outlier():
        agrees = finding.differences.is_negligible and finding.differences.is_resolved
        return finding.because(Agreement.MEASURED) if agrees else None
    if not (finding.differences.is_finite and matches_user(at_precision)):
        return None
    if autodiff.differences(Effort.CAREFUL).is_plainly_wrong:
        return finding.because(Fault.DISAGREES)
    # Autodiff's own check could have missed so small a gap, so differences say which side is wrong.
    entry, tolerance = autodiff.dominant_entry(), finding.differences.tolerance
    if entry and entry.comparison.exceeds(tolerance.small_gap_limit, tolerance.of_curvature):
        return at_entry(finding, entry)
    return None
