"""Verify JAX gradients in one call, in your own dtype, and find the line that is wrong."""

from typing import TYPE_CHECKING

from jgradcheck._lazy import lazy_exports

if TYPE_CHECKING:
    from jgradcheck._report.errors import GradientError as GradientError
    from jgradcheck._report.errors import InconclusiveError as InconclusiveError
    from jgradcheck._report.results import Cause as Cause
    from jgradcheck._report.results import Culprit as Culprit
    from jgradcheck._report.results import LeafResult as LeafResult
    from jgradcheck._report.results import Report as Report
    from jgradcheck._report.results import RuleResult as RuleResult
    from jgradcheck._report.results import Verdict as Verdict

__getattr__, __dir__, __all__ = lazy_exports(
    __name__,
    {
        "._report.errors": ["GradientError", "InconclusiveError"],
        "._report.results": ["Cause", "Culprit", "LeafResult", "Report", "RuleResult", "Verdict"],
    },
)
