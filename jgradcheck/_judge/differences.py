"""The result of probing a leaf, or a group of leaves, with finite differences."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto

import numpy as np

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.tolerance import Tolerance
from jgradcheck._numerics.comparison import Comparison


class Kind(Enum):
    """A kind of random direction. Each entry moves by between 1/2 and 1 times its scale.

    In a group, a leaf's moves also get a random factor, and those of a strong leaf are shortened.
    """

    RELATIVE = auto()  # Random signs, scale |x|. It shows a few wrong entries, whatever the units.
    ABSOLUTE = auto()  # The same with a floor under the scale, so that tiny entries move too.
    ALIGNED = auto()  # Scale |x| and the gradient's signs, so a uniform error cannot cancel.
    ALIGNED_OUTPUTS = auto()  # Relative, with weights that have the signs of the outputs' slopes.


class Effort(Flag):
    """The work that goes into differences, beyond a few directions at a few steps."""

    QUICK = 0  # No further work. As the empty set of flags, it is `in` every effort.
    ALL_STEPS = auto()
    COARSE_STEPS = auto()  # The quick steps, and all the longer ones.
    CLOSE_STEPS = auto()  # Steps that halve from the best one, where the usual ones divide by 8.
    MEASURED_NOISE = auto()  # The error bounds allow for the rounding of intermediate results.
    MORE_DIRECTIONS = auto()
    CAREFUL = ALL_STEPS | MEASURED_NOISE


@dataclass(frozen=True, eq=False)
class Location:
    """Where a measurement found its gap. The judge only passes it on, for the explanation.

    Attributes:
        direction: Over the leaf's entries.
        weights: Over the outputs.
        entry: The position in the leaf, if it is known already.
        output: The position among the outputs, if it is known already.
        errors: Each entry's relative error, zero for the sound ones, if all are known.
        size: How large a slope is along directions of this kind, if that is known.
    """

    direction: np.ndarray
    weights: np.ndarray
    entry: int | None = None
    output: int | None = None
    errors: np.ndarray | None = None
    size: float = 0.0


@dataclass(frozen=True)
class EntryGap:
    """The comparison for one entry that moved alone, at all steps."""

    comparison: Comparison
    typical: float  # The size of a typical entry's slope. One far below it is mostly cancellation.
    location: Location

    def is_wrong(self, tolerance: Tolerance) -> bool:
        """The error that a leaf is allowed may be spread unevenly, so one entry is allowed more."""
        limit = limits.MAX_SMALL_GAP_IN_TOLERANCES * tolerance.relative
        beyond_own_size = self.comparison.exceeds(limit, tolerance.of_curvature)
        return beyond_own_size and self.comparison.gap > limit * self.typical


@dataclass(frozen=True)
class Differences:
    """The claimed derivative against finite differences: one comparison for each kind of direction.

    A group is described as its strictest leaf sees it, as if the whole gap were that leaf's own.
    """

    comparisons: Mapping[Kind, Comparison]
    tolerance: Tolerance
    effort: Effort = Effort.QUICK
    in_float64: bool = True
    nondifferentiable: bool = False  # Some entry or output has no derivative.
    incomplete: bool = False  # Some output gave no slope along some direction.
    in_group: bool = False  # Trouble can still be narrowed down by splitting the group.
    claims_zero: bool = False  # It is a group of leaves whose gradient is zero.

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(c.analytic) for c in self.comparisons.values())

    @property
    def widest(self) -> Comparison:
        """The comparison whose gap is the largest multiple of what is allowed."""
        return max(self.comparisons.values(), key=lambda c: c.excess(self.tolerance.relative))

    @property
    def is_beyond_tolerance(self) -> bool:
        return self.widest.exceeds(self.tolerance.relative)

    @property
    def is_plainly_wrong(self) -> bool:
        """Whether a gap is larger than noise and any rounded constants can explain."""
        limit, of_curvature = self.tolerance.small_gap_limit, self.tolerance.of_curvature
        return any(c.exceeds(limit, of_curvature) for c in self.comparisons.values())

    @property
    def is_negligible(self) -> bool:
        return all(c.gap <= c.bound + c.negligible for c in self.comparisons.values())

    @property
    def has_wide_bound(self) -> bool:
        """Whether an error bound is wider than the tolerance. Zero gradients have no tolerance."""
        # In a group, the measured slope may be one wrong leaf's, and is no scale for the rest.
        pairs = ((c.bound, c.size if self.in_group else c.scale) for c in self.comparisons.values())
        wide = any(bound > self.tolerance.relative * size for bound, size in pairs)
        return wide and not self.claims_zero

    @property
    def sensitivity(self) -> float:
        return min(c.sensitivity(self.tolerance.relative) for c in self.comparisons.values())

    @property
    def is_resolved(self) -> bool:
        """Whether the measurement is sharp enough for agreement to mean something."""
        rtol = self.tolerance.relative if self.tolerance.is_rtol else 0.0
        useful = max(limits.MAX_SENSITIVITY_FOR_PASS, limits.MAX_SENSITIVITY_IN_RTOLS * rtol)
        return self.sensitivity <= useful

    @property
    def error(self) -> float:
        """The aligned direction measures a uniform error exactly, but averages an uneven one."""
        aligned = self.comparisons.get(Kind.ALIGNED, self.widest)
        real_gaps = [c.gap / c.scale for c in self.comparisons.values() if c.gap > c.bound]
        largest = max(real_gaps, default=0.0)
        is_uniform = limits.NOISE_SAFETY_FACTOR * aligned.gap / (aligned.scale or 1.0) >= largest
        return aligned.error if is_uniform else largest
