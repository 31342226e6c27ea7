"""What counts as a find in a search."""

from collections.abc import Sequence

from jgradcheck._explore.screening import Crossing
from jgradcheck._judge.findings import LOSSES, Decision
from jgradcheck._judge.thresholds import MAX_SENSITIVITY_FOR_PASS, MIN_ERROR_OF_LOST_ENTRY
from jgradcheck._report.results import Verdict

# The mean of the slopes on the two sides of a narrow branch is the one inside to about this share.
BRIDGE_RTOL = 0.01


def is_find(decisions: Sequence[Decision], *, rounding_counts: bool) -> bool:
    """Whether a search has found a fault. Unless rounding counts, it must be one of mathematics."""
    faults = [d.finding.reason for d in decisions if d.verdict is Verdict.FAIL]
    return any(rounding_counts or fault not in LOSSES for fault in faults)


def is_bridged(crossing: Crossing) -> bool:
    """Whether one smooth function runs on both sides of a narrow branch, with another slope.

    Then the value jumps at the edges. Across a narrow clip it does not, and the chord is flatter.
    Beside a pole or a bump, the slope changes gradually and has no edge.
    """
    outer = (crossing.left + crossing.right) / 2
    gap = abs(crossing.inside - outer)
    sides_agree = abs(crossing.left - crossing.right) < MIN_ERROR_OF_LOST_ENTRY * gap
    has_edges = crossing.blur < MIN_ERROR_OF_LOST_ENTRY * gap
    return (
        sides_agree and has_edges and abs(crossing.chord - outer) < MAX_SENSITIVITY_FOR_PASS * gap
    )
