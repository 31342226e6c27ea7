"""A claimed slope against one measured by differences, along one direction or several."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from jgradcheck._numerics.arrays import MIN_SQUARABLE, norm, rms

# A gap over this many times the measured slope is quoted as a share of the claimed one instead.
_MAX_QUOTED_ERROR = 1e6


@dataclass(frozen=True)
class Distance:
    """The norm of a difference of two gradients, and of the true one. NaN if out of range.

    In the second pair of norms, each entry is multiplied by the scale on which it moves.
    """

    gap: float
    size: float
    scaled_gap: float
    scaled_size: float

    @staticmethod
    def of_squares(*sums: float) -> "Distance":
        """From the four sums of squares, and then a plain sum that shows if those underflowed."""
        *squares, total = sums
        return Distance(*(math.nan if 0 < total < MIN_SQUARABLE else x**0.5 for x in squares))

    def is_within(self, relative: float) -> bool:
        return self.gap <= relative * self.size < math.inf

    def rules_out_entry(self, share: float, entries: int) -> bool:
        """Whether no entry can be off by a `share` of a typical one, since the whole gap is not."""
        relative = share / entries**0.5
        return self.gap <= relative * self.size and self.scaled_gap <= relative * self.scaled_size


@dataclass(frozen=True)
class Comparison:
    """Two values for the slope of a weighted sum of the outputs.

    One that sums up several directions or several leaves has no single slope. Its `analytic` is
    then a typical size, and its `numeric` lies the gap away from that.

    Attributes:
        analytic: As the derivative under test claims it.
        numeric: By finite differences.
        bound: The error bound: the largest gap that noise and truncation can explain. It is the
            norm of the outputs' `Slopes.bound`, plus the sum of their `Slopes.truncation`, plus the
            rounding of the derivative itself. `Probe.compare` adds those up.
        size: How large the slope is expected to be. A sum of terms with random signs can be small
            by chance, so this is at least their norm. Tolerances are relative to it.
        curvature: The size of the second derivative.
        noise: The part of `bound` that is independent from one direction to the next.
        negligible: A gap of up to this much beyond the bound needs no closer look.
        group_size: The norm of the sizes of all the leaves that moved.
    """

    analytic: float
    numeric: float
    bound: float
    size: float
    curvature: float = 0.0
    noise: float = 0.0
    negligible: float = 0.0
    group_size: float = 0.0

    @property
    def gap(self) -> float:
        return abs(self.analytic - self.numeric)

    @property
    def scale(self) -> float:
        """The size of the claimed slope or of the measured one, whichever is larger."""
        return max(self.size, abs(self.numeric))

    @property
    def error(self) -> float:
        """The gap relative to the true slope, or to the claimed one where the true one is zero."""
        true = max(abs(self.numeric), self.size - self.gap)
        scale = true if true > max(self.bound, self.gap / _MAX_QUOTED_ERROR) else self.scale
        return self.gap / scale if self.gap else 0.0

    def excess(self, relative: float) -> float:
        """The gap, as a multiple of what the bound and a `relative` error allow."""
        return self.gap / (self.bound + relative * self.size + np.finfo(float).tiny)

    def exceeds(self, relative: float, of_curvature: float = 0.0) -> bool:
        """Whether the gap is beyond the bound by a share of the slope, and of the curvature.

        The second matters near a stationary point. There the slope is a small difference of terms
        as large as the curvature, and each of those terms may hold a rounded constant.
        """
        return self.gap > self.bound + max(relative * self.size, of_curvature * self.curvature)

    def sensitivity(self, relative: float) -> float:
        """The smallest uniform error in the gradient that is certain to exceed `relative`."""
        allowed = self.bound + relative * self.size
        # A gap that was allowed could cancel an error of the same size.
        seen, hidden = (self.analytic, self.gap) if self.gap <= allowed else (self.scale, 0.0)
        return (allowed + hidden) / abs(seen) if seen else np.inf


def pooled(comparisons: Sequence[Comparison]) -> Comparison:
    """The root mean square of comparisons along directions with random signs."""
    mean = Comparison(*map(rms, np.array([astuple(c) for c in comparisons]).T))
    gap = rms(np.array([c.gap for c in comparisons]))
    return replace(mean, numeric=mean.analytic + (gap if mean.numeric > mean.analytic else -gap))


def averaged(comparisons: Sequence[Comparison]) -> Comparison:
    """The mean of comparisons whose slopes have one sign, in which their noise averages out."""
    mean = Comparison(*np.mean([astuple(c) for c in comparisons], axis=0).tolist())
    noise = norm(np.array([c.noise for c in comparisons])) / len(comparisons)
    return replace(mean, bound=mean.bound - mean.noise + noise, noise=noise)
