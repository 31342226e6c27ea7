"""Share out a group's gap among its leaves without a difference for each.

A wrong rule spoils every leaf before it, and a model has hundreds. But plain autodiff, without
the rules and stops, is then usually right, and the differences that the group has already taken
can show that. Its share of the slope then stands for each leaf's own difference.
"""

from dataclasses import dataclass, replace

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._judge.differences import Differences
from jgradcheck._judge.groups import GroupOutcome, judge_group
from jgradcheck._measure.probe import Probe, Reading
from jgradcheck._measure.sum_survey import for_strictest_leaf
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._runtime.errors import Attempt


@dataclass(frozen=True)
class PlainShares:
    """Plain autodiff along a group's direction, and the `bound` to which differences confirm it."""

    probe: Probe
    bound: float

    @staticmethod
    def confirmed_by(reading: Reading, plain: Evaluator) -> "PlainShares | None":
        """None unless `plain` agrees with the reading as closely as a group that passes must."""
        group, probe = replace(reading.probe.group, evaluator=plain), reading.probe
        probe = Probe(group, probe.direction, probe.weights, probe.kind)
        with Attempt("run the derivative without its rules") as attempt:
            found = probe.compare(reading.slopes, np.ones(1))
        if attempt.error:
            return None
        strictest = for_strictest_leaf(replace(reading, probe=probe, comparison=found))
        differences = Differences({probe.kind: strictest}, group.tolerance, in_group=True)
        agrees = judge_group(differences) is GroupOutcome.AGREES
        return PlainShares(probe, found.bound + found.gap) if agrees else None

    def compare(self, part: Probe) -> Comparison:
        """The claimed slope along a part of the direction, against the true one."""
        true = self.probe.part(part.direction.factors).total
        return Comparison(part.total.slope, true.slope, self.bound, part.total.size)
