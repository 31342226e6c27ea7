"""Classify many points by a quick comparison of autodiff with finite differences.

This only chooses which points get a full check, and makes no verdict. A false alarm here costs
time, and a miss costs a find.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

# Relative steps. The first ones straddle a narrow branch, and the last fit inside most of those.
STEPS = 2.0 ** -np.array([3, 5, 7, 10, 13, 17, 22, 28])
# From this pair of steps on, the two one-sided slopes of a smooth function approach each other.
_FIRST_FINE_PAIR = 3
# From step to step, their distance must fall by this factor. At a kink it would stay the same.
_MIN_SHRINKAGE = 3
# A weighted sum of outputs may be off by this many units in its last place.
_ROUNDINGS_IN_SUM = 8
# A gap must be this many times its error bound to be worth a full check.
MIN_GAP_IN_BOUNDS = 4
# A slope counts as measured if its error bound is below this fraction of it.
_MAX_RELATIVE_BOUND = 1 / 16
# Coarse steps must differ from autodiff by this fraction to suggest a narrow branch.
_MIN_GAP_OF_NARROW_BRANCH = 1 / 16
# Where a function is continuous, the values at the finest steps are close to the point's own. One
# that is this many times larger than the values at every step is therefore on a pole.
_MIN_HEIGHT_OF_POLE = 16
# For a smooth function, the estimated height of a jump falls by thousands from one step to the
# next. If it stays within this factor, the function does jump, as far as the steps can tell.
_MAX_CHANGE_OF_JUMP = 2


class Symptom(IntEnum):
    """What the screen sees at a point. The last four are suspicious, in increasing order."""

    AGREES = 0  # Autodiff matches the differences.
    SKIPPED = 1  # It has no derivative, or none that differences resolve.
    ROUNDING = 2  # The gradient in the user's dtypes is far from the exact one.
    NARROW = 3  # Autodiff agrees with fine steps, and coarse ones agree on another slope.
    NOT_FINITE = 4  # The function is smooth, but autodiff gives a NaN or an infinity.
    GAP = 5  # Autodiff differs from the differences, or computes another value.


@dataclass(frozen=True)
class Readings:
    """The measurements at some points, with the outputs reduced to one weighted sum.

    The first axis of each array runs over the points. `sums`, `analytic` and `size` have a second
    axis for the two directions.

    Attributes:
        sums: The weighted sum at the point, after each of `STEPS`, and after each step backwards.
        analytic: Autodiff's slope of that sum, computed in float64.
        size: The norm of the terms that add up to that slope. Unlike the slope, it cannot cancel.
        magnitude: The sum of the absolute values of the weighted outputs.
        values: The weighted outputs themselves, in float64.
        ended: Whether the function ran to its end.
        defined: Whether the function ran to its end, with a value that is finite in its dtypes.
        forward_gap: The relative gap between the values under autodiff and the function's own.
        rounding: The relative error of the gradient in the user's dtypes.
        has_nan: Whether that gradient has a NaN, though the exact one is well within their range.
    """

    sums: np.ndarray
    analytic: np.ndarray
    size: np.ndarray
    magnitude: np.ndarray
    values: np.ndarray
    ended: np.ndarray
    defined: np.ndarray
    forward_gap: np.ndarray
    rounding: np.ndarray
    has_nan: np.ndarray


class MeasuredNoise(NamedTuple):
    """How far simulated rounding errors move the results at each point.

    Attributes:
        slopes: Autodiff's slope in each direction, by errors in arithmetic and in constants.
        sums: The weighted sum, by errors in float64 arithmetic. Constants are the same at every
            step, so their errors add no noise to a difference.
        values: The weighted output that moves most, by errors in arithmetic and in constants.
    """

    slopes: np.ndarray
    sums: np.ndarray
    values: np.ndarray

    @staticmethod
    def zeros(count: int) -> "MeasuredNoise":
        return MeasuredNoise(np.zeros((count, 2)), np.zeros(count), np.zeros(count))


@dataclass(frozen=True)
class ScreenTolerances:
    """How much disagreement the screen puts down to floating-point arithmetic.

    Attributes:
        noise: The unit roundoff of the values.
        floor: The size of intermediate results, whose noise remains where the outputs are tiny.
        constants: The unit roundoff of the program's constants.
        gap: The relative gap that is allowed between autodiff and differences.
        forward_gap: The most that `Readings.forward_gap` may be.
        rounding: The most that `Readings.rounding` may be.
    """

    noise: float
    floor: float
    constants: float
    gap: float
    forward_gap: float
    rounding: float


@dataclass(frozen=True)
class Classification:
    """The result of screening, with one entry for each point.

    Attributes:
        symptoms: Values of `Symptom`.
        scores: How severe each symptom is, as a relative error of at most 1.
        outer_slopes: For a point inside a narrow branch, the slope that the coarse steps measure.
        smooth: Whether the slopes from the two sides of the point converge.
    """

    symptoms: np.ndarray
    scores: np.ndarray
    outer_slopes: np.ndarray
    smooth: np.ndarray


@dataclass(frozen=True)
class BranchSlopes:
    """The slopes along a line that passes through a narrow branch.

    Attributes:
        inside: Autodiff's slope inside the branch.
        left: Its slope before the branch.
        right: Its slope after the branch.
        chord: The slope of the straight line between the values at those two places.
        edge_error: How far the slopes next to the branch's edges are from those of their own side.
    """

    inside: float
    left: float
    right: float
    chord: float
    edge_error: float


def classify(
    found: Readings, tolerances: ScreenTolerances, measured: MeasuredNoise | None = None
) -> Classification:
    """Give each point a symptom and a score.

    Most arrays below have the axes (point, direction, step), with the steps from coarse to fine.
    """
    measured = measured or MeasuredNoise.zeros(len(found.sums))
    up, down = np.split(found.sums[..., 1:] - found.sums[..., :1], 2, axis=-1)
    slopes = (up - down) / (2 * STEPS)
    # The distance between the slopes from the left and from the right.
    one_sided_gaps = np.abs(up + down) / STEPS
    # The inputs move in proportion to their own size. An error in their last place therefore moves
    # the sum by about `size` units of roundoff, which adds to the rounding of the sum itself.
    terms = found.magnitude[:, None] + tolerances.floor + np.nan_to_num(found.size, posinf=0)
    noise = _ROUNDINGS_IN_SUM * tolerances.noise * terms[..., None] / STEPS
    noise += measured.sums[:, None, None] / STEPS

    # From each pair of neighbouring steps we keep the finer one's slope. The difference between the
    # two slopes estimates its truncation error.
    bounds = 2 * np.abs(np.diff(slopes)) + (one_sided_gaps + noise)[..., 1:]
    slopes, analytic, size = slopes[..., 1:], found.analytic[..., None], found.size[..., None]
    gaps, scales = np.abs(slopes - analytic), np.maximum(size, np.abs(slopes))
    curvatures = (one_sided_gaps / STEPS)[..., 1:]
    allowed = tolerances.gap * size + tolerances.constants * curvatures
    allowed += MIN_GAP_IN_BOUNDS * measured.slopes[..., None]
    wrong = gaps > MIN_GAP_IN_BOUNDS * bounds + allowed
    right = gaps <= bounds + allowed

    # A gap at one step is overruled if a finer step agrees with autodiff, and is precise enough to
    # have shown that gap.
    agreeing_bounds = np.where(right, bounds, np.inf)
    overruled = MIN_GAP_IN_BOUNDS * _least_from_here_on(agreeing_bounds) < gaps
    # Coarse steps can also jump over the oscillations of a function such as sin(1000 x). Then a
    # finer step agrees with autodiff, on a slope outside the coarse step's error bound.
    overshoots = _least_from_here_on(np.where(right, gaps + bounds, np.inf)) + bounds < gaps
    scores = np.where(wrong, np.minimum(gaps / scales, 1.0), 0.0)
    unresolved = overshoots | _jumps(up - down, noise * STEPS)[..., None]
    gap = np.where(overruled | unresolved, 0.0, scores).max(axis=(1, 2))
    # A guard such as `where(abs(x) < eps, 0, ...)`, or a truncated series, may be flat at the
    # finest step while its rule gives the slope around it. That is no fault, so we drop a gap at
    # the finest step if a coarser step agrees precisely.
    coarser_bound = agreeing_bounds[..., :-1].min(axis=-1) + (noise[..., -1] + allowed[..., 0])
    gap[(MIN_GAP_IN_BOUNDS * coarser_bound < gaps[..., -1]).any(axis=1)] = 0

    # A large gap that was overruled suggests a narrow branch. We look along the second direction,
    # since only that one moves the special entries alone, and far enough to leave the branch.
    narrow = np.where(overruled & (scores > _MIN_GAP_OF_NARROW_BRANCH), scores, 0.0)[:, 1]
    finest = narrow.shape[1] - 1 - np.argmax(narrow[:, ::-1] > 0, axis=1)
    outer_slopes = np.take_along_axis(slopes[:, 1], finest[:, None], axis=1)[:, 0]

    smooth = _is_smooth(one_sided_gaps, noise)
    not_finite = found.has_nan | ~np.isfinite(found.analytic).all(axis=1)
    flat = (size == 0) & smooth[:, None, None]
    precise = bounds < _MAX_RELATIVE_BOUND * scales
    confirmed = (right & (precise | flat)).any(axis=(1, 2)) & smooth
    has_gap = (gap > 0) | (found.forward_gap > tolerances.forward_gap)
    # Each symptom has a condition and a score. A point gets the first whose condition holds.
    ranked = {
        Symptom.SKIPPED: (~found.defined | is_pole(found.sums), 0.0),
        Symptom.GAP: (has_gap, gap + found.forward_gap),
        Symptom.NOT_FINITE: (not_finite & smooth, 1.0),
        Symptom.NARROW: (narrow.any(axis=1), narrow.max(axis=1)),
        Symptom.ROUNDING: (confirmed & (found.rounding > tolerances.rounding), found.rounding),
        Symptom.AGREES: (confirmed & ~not_finite, 0.0),
    }
    conditions, sizes = zip(*ranked.values(), strict=True)
    symptoms = np.select(conditions, list(ranked), Symptom.SKIPPED)
    scores = np.minimum(np.select(conditions, sizes), 1.0)
    return Classification(symptoms, scores, outer_slopes, smooth)


def _jumps(across: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """For each point and direction, whether the values on its two sides fail to meet.

    That is also how a smooth transition looks if it is narrower than the steps, as in a softmax of
    scores near 1e11. Autodiff then gives its true, steep slope, and differences cannot measure it.
    """
    # The change across the point is `height + slope * step`, so each two steps give the height.
    shrink = STEPS[1:] / STEPS[:-1]
    heights = ((across[..., 1:] - shrink * across[..., :-1]) / (1 - shrink))[..., _FIRST_FINE_PAIR:]
    ratios = heights[..., :-1] / heights[..., 1:]
    stays = (ratios < _MAX_CHANGE_OF_JUMP) & (ratios > 1 / _MAX_CHANGE_OF_JUMP)
    return np.asarray((stays & (np.abs(heights[..., 1:]) > noise[..., -1:])).any(axis=-1))


def is_pole(sums: np.ndarray) -> np.ndarray:
    """For each point, whether its value towers over all those along one of the directions.

    Rounding can make the value at a pole finite. The last pivot of a singular matrix, for example,
    is often 1e-16 and not 0. The inverse and its derivative are then nothing but rounding error.
    """
    here, around = np.abs(sums[..., 0]), np.abs(sums[..., 1:]).max(axis=-1)
    return np.asarray((here > _MIN_HEIGHT_OF_POLE * around).any(axis=1))


def _is_smooth(one_sided_gaps: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """For each point, whether the slopes from its two sides converge at the fine steps."""
    coarser, finer = one_sided_gaps[..., :-1], one_sided_gaps[..., 1:]
    shrinks = _MIN_SHRINKAGE * finer <= coarser + _MIN_SHRINKAGE * noise[..., 1:]
    return np.asarray((shrinks & np.isfinite(finer))[..., _FIRST_FINE_PAIR:].all(axis=(1, 2)))


def _least_from_here_on(values: np.ndarray) -> np.ndarray:
    """For each step, the least value at it and at the finer ones."""
    return np.minimum.accumulate(values[..., ::-1], axis=-1)[..., ::-1]
