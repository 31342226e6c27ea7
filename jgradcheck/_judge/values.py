"""The first stage: the values at the point may decide a leaf before any step is taken."""

from jgradcheck._judge.evidence import Evidence
from jgradcheck._judge.findings import Agreement, Doubt, Fault, Finding


def judge_values(evidence: Evidence) -> Finding | None:
    """None if the values are in order, so that the derivative has to be measured."""
    values = evidence.values
    if evidence.facts.overflowed:
        return Finding(Doubt.INPUT_OVERFLOWS)
    if not values.is_repeatable:
        return Finding(Doubt.NOT_REPEATABLE)
    if mismatch := values.reference_mismatch:
        return Finding(Fault.REFERENCE_DIFFERS, mismatch.error)
    if mismatch := values.forward_mismatch:
        # A function that draws random numbers on the host differs from its forward rule too.
        if not values.traces_alike:
            return Finding(Doubt.NOT_REPEATABLE)
        return Finding(Fault.FORWARD_DIFFERS, mismatch.error)
    if evidence.facts.empty:
        return Finding(Agreement.EMPTY, error=0.0)
    return None
