"""The decision on one leaf, with what is kept of its measurements for the explanation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jgradcheck._judge.differences import Location
from jgradcheck._judge.findings import Decision, Finding
from jgradcheck._judge.verdict import overall
from jgradcheck._measure.group import Group
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._report.results import Verdict


@dataclass(frozen=True, eq=False)
class Judged:
    """The last four fields are set only if differences were taken."""

    subcheck: Subcheck
    leaf: int
    decision: Decision
    group: Group | None = None  # The leaf alone, on the evaluator that took the differences.
    locate: Callable[[], Location] | None = None
    error_by_step: tuple[tuple[float, float], ...] = ()
    by_autodiff: bool = False  # Whether it was compared with autodiff that had passed.

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    @property
    def finding(self) -> Finding:
        return self.decision.finding


def shown(leaves: Sequence[Judged]) -> list[Judged]:
    """A higher order's seeds are checked as leaves too, but are shown only if they fare worse."""
    count = len(leaves[0].subcheck.base.xs)
    own = overall(judged.verdict for judged in leaves[:count])
    return [*leaves[:count], *(j for j in leaves[count:] if overall([own, j.verdict]) is not own)]
