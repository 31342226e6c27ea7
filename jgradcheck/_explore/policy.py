"""Which failures a search reports to the user."""

from collections.abc import Sequence

from jgradcheck._explore.screening import BranchSlopes
from jgradcheck._judge.findings import LOSSES, Decision
from jgradcheck._report.results import Verdict

# The tolerance for the slope inside a narrow branch. It is compared with the mean of the slopes on
# the branch's two sides, and for a smooth function that mean is accurate to about 1%.
NARROW_BRANCH_RTOL = 0.01

# The next three limits are fractions of the gap between the slope inside a branch and that mean.
# The slopes on the two sides may differ by this much. If they differ more, the point is a kink.
_MAX_DIFFERENCE_OF_SIDES = 1 / 4
# Next to an edge of the branch, the slope may differ by this much from the rest of its own side.
# If it differs more, the slope changes gradually, as it does beside a pole or a bump.
_MAX_EDGE_ERROR = 1 / 4
# The chord across the branch may differ by this much from the slope outside. This limit is tighter,
# because the branch fills only part of the chord's span and so moves it by only part of the gap.
_MAX_CHORD_ERROR = 1 / 16


def is_find(decisions: Sequence[Decision], *, rounding_counts: bool) -> bool:
    """Whether a check at a candidate found a fault that the search should report.

    Args:
        decisions: The judge's decision on each leaf.
        rounding_counts: Whether to report a gradient whose formula is right, but which is lost to
            rounding in the user's dtypes. Callers turn this off where any code would lose digits,
            such as at extreme values.
    """
    failures = [d.finding for d in decisions if d.verdict is Verdict.FAIL]
    # Far enough from the example, even float64 loses any gradient to cancellation.
    faults = [finding.reason for finding in failures if not finding.by_cancellation]
    return any(rounding_counts or fault not in LOSSES for fault in faults)


def is_wrong_narrow_branch(branch: BranchSlopes) -> bool:
    """Whether a narrow branch interrupts one smooth function with a piece of another slope.

    An example is `where(abs(x) < 1e-3, 2 * x, sin(x))`. Its slope is 1 on both sides and 2 inside.
    The value jumps back at the edges, so the chord from one side to the other also has slope 1.

    A narrow clip or dead zone is not a fault. Its value is continuous, so the flat part makes the
    chord flatter than the sides.
    """
    outer_slope = (branch.left + branch.right) / 2
    gap = abs(branch.inside - outer_slope)
    sides_agree = abs(branch.left - branch.right) < _MAX_DIFFERENCE_OF_SIDES * gap
    has_sharp_edges = branch.edge_error < _MAX_EDGE_ERROR * gap
    chord_follows_sides = abs(branch.chord - outer_slope) < _MAX_CHORD_ERROR * gap
    return sides_agree and has_sharp_edges and chord_follows_sides
