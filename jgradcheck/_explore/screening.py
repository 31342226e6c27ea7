"""Sort many points at a glance. This only chooses what the judge sees, and decides nothing."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

# Relative steps. The first ones straddle a narrow branch, and the last fit inside most of those.
STEPS = 2.0 ** -np.array([3, 5, 7, 10, 13, 17, 22, 28])
_FINE = 3  # From this pair of steps on, a smooth function's bend shrinks with the step.
_ROUNDINGS = 8  # Of its last place, by which a weighted sum of outputs may be off.
_CLEAR = 4  # A gap must be this many bars to be worth the judge's time.
_RESOLVED = 1 / 16  # A bar under this share of the slope has measured it, and a gap above is plain.


class Symptom(IntEnum):
    """What a point looks like. The last four are suspicious, the last most of all."""

    AGREES = 0
    SKIPPED = 1  # It has no derivative, or none that differences resolve.
    ROUNDING = 2  # The gradient in the user's dtypes is far from the exact one.
    NARROW = 3  # Autodiff agrees with fine steps, and coarse ones agree on another slope.
    NOT_FINITE = 4
    GAP = 5


@dataclass(frozen=True)
class Readings:
    """What the kernel gives. The first axis is that of the points, and a second that of directions.

    Attributes:
        sums: The weighted outputs: at the point, after each step, and after each step back.
        analytic: Autodiff's slope of that sum, in exact arithmetic.
        size: The norm of that slope's terms.
        magnitude: The sum of the weighted outputs' sizes.
        defined: Whether the function ran to its end, and its own dtypes hold its value.
        forward_gap: How far the values under autodiff are from the function's, relatively.
        rounding: The relative error of the gradient in the user's dtypes.
        has_nan: Whether that gradient has a NaN, though the exact one is well within their range.
    """

    sums: np.ndarray
    analytic: np.ndarray
    size: np.ndarray
    magnitude: np.ndarray
    defined: np.ndarray
    forward_gap: np.ndarray
    rounding: np.ndarray
    has_nan: np.ndarray


@dataclass(frozen=True)
class ScreenTolerances:
    """What to put down to arithmetic.

    Attributes:
        noise: The unit roundoff of the values.
        floor: The size of intermediate results, whose noise remains where the outputs are tiny.
        constants: The unit roundoff of the program's constants.
    """

    noise: float
    floor: float
    constants: float
    gap: float
    forward_gap: float
    rounding: float


@dataclass(frozen=True)
class Classification:
    """For each point: its sign, its relative gap, and the slope that coarse steps agree on."""

    symptoms: np.ndarray
    scores: np.ndarray
    outer_slopes: np.ndarray


@dataclass(frozen=True)
class BranchSlopes:
    """The slopes through a narrow branch: inside it, on each side, and from side to side.

    Attributes:
        blur: How far the slopes next to its edges are from those of their own side.
    """

    inside: float
    left: float
    right: float
    chord: float
    edge_error: float


def classify(
    found: Readings, limits: ScreenTolerances, slope_noise: np.ndarray | float = 0.0
) -> Classification:
    """`wobble` is how far rounding can move autodiff's slopes, where that has been measured."""
    up, down = np.split(found.sums[..., 1:] - found.sums[..., :1], 2, axis=-1)
    slopes, bends = (up - down) / (2 * STEPS), np.abs(up + down) / STEPS
    # A step moves the inputs by their own size, so their rounding moves the sum by about `size`.
    terms = found.magnitude[:, None] + limits.floor + np.nan_to_num(found.size, posinf=0)
    noise = _ROUNDINGS * limits.noise * terms[..., None] / STEPS
    # Each pair of neighbouring steps gives the finer one's slope, with a bar.
    bars = 2 * np.abs(np.diff(slopes)) + (bends + noise)[..., 1:]
    slopes, analytic, size = slopes[..., 1:], found.analytic[..., None], found.size[..., None]
    gaps, scales = np.abs(slopes - analytic), np.maximum(size, np.abs(slopes))
    allowed = limits.gap * size + limits.constants * (bends / STEPS)[..., 1:]
    allowed += _CLEAR * np.asarray(slope_noise)[..., None]

    wrong = gaps > _CLEAR * bars + allowed
    right = gaps <= bars + allowed
    agreeing_bars = np.where(right, bars, np.inf)
    overruled = _CLEAR * _least_from_here_on(agreeing_bars) < gaps
    # Coarse steps also overshoot a fast wave. Then a finer step finds quite another slope.
    overshoots = _least_from_here_on(np.where(right, gaps + bars, np.inf)) + bars < gaps
    scores = np.where(wrong, np.minimum(gaps / scales, 1.0), 0.0)
    gap = np.where(overruled | overshoots, 0.0, scores).max(axis=(1, 2))
    # A series or a guard may be flat for tiny steps, while its rule gives the slope around it.
    settled = agreeing_bars[..., :-1].min(axis=-1) + (noise[..., -1] + allowed[..., 0])
    gap[(_CLEAR * settled < gaps[..., -1]).any(axis=1)] = 0
    # Only the second direction moves the special entries alone, and far enough.
    narrow = np.where(overruled & (scores > _RESOLVED), scores, 0.0)[:, 1]
    finest = narrow.shape[1] - 1 - np.argmax(narrow[:, ::-1] > 0, axis=1)
    outer = np.take_along_axis(slopes[:, 1], finest[:, None], axis=1)[:, 0]

    shrinks = 3 * bends[..., 1:] <= bends[..., :-1] + 3 * noise[..., 1:]
    smooth = (shrinks & np.isfinite(bends[..., 1:]))[..., _FINE:].all(axis=(1, 2))
    not_finite = found.has_nan | ~np.isfinite(found.analytic).all(axis=1)
    flat = (size == 0) & smooth[:, None, None]
    measured = (right & ((bars < _RESOLVED * scales) | flat)).any(axis=2).any(axis=1)
    ranked = {
        Symptom.SKIPPED: (~found.defined, 0.0),
        Symptom.GAP: (
            (gap > 0) | (found.forward_gap > limits.forward_gap),
            gap + found.forward_gap,
        ),
        Symptom.NOT_FINITE: (not_finite & smooth, 1.0),
        Symptom.NARROW: (narrow.any(axis=1), narrow.max(axis=1)),
        Symptom.ROUNDING: (measured & smooth & (found.rounding > limits.rounding), found.rounding),
        Symptom.AGREES: (measured & smooth & ~not_finite, 0.0),
    }
    conditions, sizes = zip(*ranked.values(), strict=True)
    symptoms = np.select(conditions, list(ranked), Symptom.SKIPPED)
    return Classification(symptoms, np.minimum(np.select(conditions, sizes), 1.0), outer)


def _least_from_here_on(values: np.ndarray) -> np.ndarray:
    """For each step, the least value at it and at the finer ones."""
    return np.minimum.accumulate(values[..., ::-1], axis=-1)[..., ::-1]
