"""Compare a supplied gradient with autodiff that has passed, entry by entry."""

from dataclasses import replace

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.leafwise import stands_out
from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.differences import Differences, Effort, EntryGap, Kind, Location
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.leaf_slopes import SlopesAlone
from jgradcheck._measure.search import entry_alone
from jgradcheck._measure.sum_survey import WeightedSum
from jgradcheck._numerics.arrays import finite_sizes, norm
from jgradcheck._numerics.comparison import Comparison


class AgainstAutodiff(SlopesAlone):
    """Implements `AutodiffEvidence`.

    Args:
        group: The leaf alone, on the evaluator that gives the supplied gradient in float64.
        own: Gives the supplied gradient in the user's dtypes.
        autodiff: The pass of the same leaf under autodiff.
    """

    def __init__(self, group: Group, own: Evaluator, autodiff: Judged) -> None:
        super().__init__(group)
        assert autodiff.group is not None
        self._group, self._autodiff, self._leaf = group, autodiff, group.leaf
        self._exact = group.evaluator, autodiff.group.evaluator
        self._real = own, autodiff.subcheck.evaluators.own
        self._weights = WeightedSum(autodiff.group).weights  # So that small outputs count too.
        self._arrays = [side.pulled(self._weights).derivatives[self._leaf] for side in self._exact]
        self._distance = self._exact[1].leaves.start_distance(self._leaf, *self._arrays)()
        # Beyond its tolerance, autodiff's sensitivity is how closely differences confirmed it.
        self._accuracy = max(autodiff.finding.sensitivity - autodiff.group.tolerance.relative, 0.0)
        # An entry that is under this share of a typical one may be nothing but cancellation.
        self._floor = max(group.tolerance.of_curvature, group.tolerance.negligible(1))

    def differences(self, effort: Effort) -> Differences:
        gap, true, tolerance = self._distance.gap, self._distance.size, self._group.tolerance
        size = true or gap
        bound = self._accuracy * size + (norm(self._noise()) if effort else 0.0)
        unnoted = limits.MIN_NOTED_GAP_IN_TOLERANCES * tolerance.relative * size
        # The norms stand for slopes. As along an aligned direction, no errors cancel in them.
        found = Comparison(true + gap, true, bound, size, negligible=unnoted)
        return Differences({Kind.ALIGNED: found}, tolerance)

    def claims_zero(self) -> bool:
        """Where the true gradient is zero, both sides may be rounding errors of about one size."""
        is_zero = np.isinf(self._accuracy)
        return is_zero and self._distance.is_within(limits.NOISE_SAFETY_FACTOR)

    def has_outlier(self) -> bool:
        may_have = self._has_entry_beyond(self._group.tolerance.small_gap_limit)
        return may_have and bool(self._outlying_gaps().any())

    def _has_entry_beyond(self, share: float) -> bool:
        leaves, distance = self._exact[1].leaves, self._distance
        return leaves.has_entry_beyond(self._leaf, self._arrays, distance, share, self._floor)

    def _gradient(self, evaluator: Evaluator) -> np.ndarray:
        return evaluator.pulled(self._weights).gradient(self._leaf)

    def _noise(self) -> np.ndarray:
        """What rounded constants can do to each entry: about what other roundings as large do."""
        pairs = zip(self._real, self._exact, strict=True)
        errors = sum(finite_sizes(self._gradient(a) - self._gradient(b)) for a, b in pairs)
        flows = [side.flows[self._leaf] for side in self._real]
        share = max(flow.constants for flow in flows) / max(flow.working for flow in flows)
        return limits.NOISE_SAFETY_FACTOR * share * np.asarray(errors)

    def _outlying_gaps(self) -> np.ndarray:
        claimed, true = map(self._gradient, self._exact)
        gap, size, scale = np.abs(claimed - true), np.abs(true), self._group.scale(Kind.RELATIVE)
        outlying = stands_out(np, gap, self._noise() + self._floor * size, scale)
        return np.where(outlying & (gap > self._group.tolerance.small_gap_limit * size), gap, 0.0)

    def location(self) -> Location:
        vector = self._group.draw(Kind.RELATIVE, 0, self._weights).vector(self._leaf)
        return Location(vector, self._weights, int(np.argmax(self._outlying_gaps())))

    def dominant_entry(self) -> EntryGap | None:
        # An entry near zero needs a step on the leaf's scale. One beside a pole needs a short one.
        at = self.location()
        longer = self._group.draw(Kind.ABSOLUTE, 0, self._weights).vector(self._leaf)
        found = entry_alone(self._group, replace(at, direction=longer), 0.0)
        return found or entry_alone(self._group, at, 0.0)

    def worst_entry(self) -> EntryGap | None:
        """Autodiff has been swept already, and so has a gradient that equals it in every entry."""
        differs = self._has_entry_beyond(self._group.tolerance.relative)
        return super().worst_entry() if differs and not self.claims_zero() else None

    def error_by_step(self) -> tuple[tuple[float, float], ...]:
        return self._autodiff.error_by_step

    def coarse_steps(self, kind: Kind) -> None:
        """Autodiff has passed at those steps too."""
