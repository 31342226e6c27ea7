"""What a group showed, as its leaves need it for their own verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jgradcheck._judge.differences import Kind
from jgradcheck._judge.evidence import Precision
from jgradcheck._measure.coarse import CoarseScreen
from jgradcheck._measure.plain_shares import PlainShares
from jgradcheck._measure.probe import Reading
from jgradcheck._measure.search import suspect_leaves
from jgradcheck._measure.sum_survey import WeightedSum, negligible_gap
from jgradcheck._numerics.comparison import Comparison


@dataclass(frozen=True)
class GroupMeasurement:
    """What a group showed about some leaves.

    Attributes:
        agreed: If not, these are the leaves that the group's gap was narrowed down to.
        reading: The group's first if it agreed, and otherwise the one with the gap.
        plotted: The one whose steps a report shows. It is `reading`, unless that took only one.
        plain: If set, it gave each leaf's share of that gap, in place of a difference.
    """

    precision: Precision
    agreed: bool
    weighted_sum: WeightedSum
    reading: Reading
    plotted: Reading
    plain: PlainShares | None = None

    def compare(self, leaves: Sequence[int]) -> Comparison:
        """Some of the leaves alone, along the reading's direction."""
        part = self.reading.probe.part(leaves)
        return self.plain.compare(part) if self.plain else self.reading.at_one_step(part)

    def suspects(self) -> set[int]:
        """The leaves that hold some of the reading's gap."""
        probe = self.reading.probe
        bound = self.plain.bound if self.plain else self.reading.one_step_bound

        def excess_gap(part: Sequence[int]) -> float:
            negligible = min(negligible_gap(probe, leaf) for leaf in part)
            return self.compare(part).gap - bound - negligible

        return suspect_leaves(probe.group.leaves, excess_gap)

    @cached_property
    def with_care(self) -> "GroupMeasurement":
        """The same direction at all steps, with all noise measured, and by differences alone."""
        probe = replace(self.reading.probe, group=self.reading.probe.group.with_noise())
        reading = probe.measure(probe.group.all_steps)
        return replace(self, reading=reading, plotted=reading, plain=None)

    @cached_property
    def coarse_screens(self) -> dict[Kind, CoarseScreen]:
        leaves, kinds = self.reading.probe.group.leaves, (Kind.RELATIVE, Kind.ABSOLUTE)
        return {kind: CoarseScreen(self.weighted_sum.probe(kind).part(leaves)) for kind in kinds}
