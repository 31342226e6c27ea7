"""Show that a stop or a rule is at fault, by checking a copy of the function with it edited."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from jgradcheck._measure.rules import JudgeLeaf
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._program.analyses.cost import evaluations_for_culprit
from jgradcheck._program.core.trace import Flat
from jgradcheck._program.core.walk import Site
from jgradcheck._report.results import Verdict
from jgradcheck._runtime.errors import Attempt

T = TypeVar("T")

_EVALUATIONS_PER_COPY = 32  # For the progress bar: about what the check of one copy takes.


class Experiments:
    """Checks edited copies of one function, within a budget.

    Attributes:
        out_of_budget: Whether a copy was left unchecked because the budget was spent.
    """

    def __init__(self, subcheck: Subcheck, judge_leaf: JudgeLeaf) -> None:
        self._subcheck, self._judge_leaf = subcheck, judge_leaf
        budget = evaluations_for_culprit(subcheck.affordable)
        self._last_evaluation = subcheck.meter.evaluations + budget
        self.out_of_budget = False

    def needed_edits(
        self,
        edit: Callable[[set[Site]], Flat],
        groups: Mapping[T, set[Site]],
        leaves: Sequence[int],
    ) -> tuple[list[T], list[int]]:
        """The groups of equations that must be edited for some `leaves` to pass, and those leaves.

        We first edit all the groups, and see which leaves then pass. A group is needed if some of
        those fail again when it alone is left unedited.
        """

        def passing(edited: Sequence[T], leaves: Sequence[int]) -> list[int]:
            return self.passing(edit(set().union(*(groups[key] for key in edited))), leaves)

        def is_needed(key: T) -> bool:
            rest = [other for other in groups if other != key]
            return not rest or passing(rest, mended) != mended

        mended = passing(list(groups), leaves) if groups and leaves else []
        needed = list(filter(is_needed, groups)) if mended else []
        # An unchecked copy looks like one that failed, so a harmless group could seem needed.
        return ([], []) if self.out_of_budget else (needed, mended)

    def passing(self, variant: Flat, leaves: Sequence[int]) -> list[int]:
        """Those of `leaves` that pass in an edited copy of the function."""
        subcheck = self._subcheck
        if subcheck.meter.evaluations >= self._last_evaluation:
            self.out_of_budget = True
            return []
        subcheck.meter.expect(_EVALUATIONS_PER_COPY + 2 * len(leaves))
        options = replace(subcheck.options, exhaustive=False, max_rounding=math.inf)
        # The rule or stop that was taken out may have hidden something that has no derivative.
        with Attempt("check an edited copy of the function"):
            copy = subcheck.of_copy(variant, options)
            verdicts = {
                leaf: self._judge_leaf(copy, leaf).verdict for leaf in copy.in_order(leaves)
            }
            return [leaf for leaf in leaves if verdicts[leaf] is Verdict.PASS]
        return []
