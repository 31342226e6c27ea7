"""Slopes with error bars, from values on a ladder of steps. Autodiff plays no part here."""

from dataclasses import dataclass, fields

import numpy as np

from jgradcheck._numerics.dataflow import FLOAT64

# A residual between rungs is one sample of the error, so a bar is this multiple of it.
_SAFETY = 2.0
# A rung is refuted, or a kink real, only when a difference exceeds its bars by this factor.
_SIGNIFICANT = 3.0
# A coarse plateau this exact, above fine steps that disagree, marks a staircase of rounding.
_STAIRCASE = 2.0**-10
# An estimate whose bar is under this share of it has at least seen the slope.
_CONVERGED = 1 / 8
# A short ladder ends where rounding costs this share of the tolerance, leaving room for outputs
# that are thousands of times larger than their change.
_HEADROOM = 2.0**-12
_SHORT_RUNGS = 4  # The fewest that give two residuals.
_FINEST_SHORT = 27  # Finer steps would be absorbed by ordinary cancellation.
_COLUMNS = 2**12  # Outputs handled at a time, so that temporaries stay in the cache.


def full_ladder(noise: float) -> np.ndarray:
    """Relative steps from a sizeable share of the input down to a few units in its last place."""
    bits = round(-np.log2(noise))
    stride = 3 if noise <= FLOAT64 else 2 if bits > 16 else 1
    return 2.0 ** -np.arange(stride, max(bits - stride, stride * _SHORT_RUNGS + 1), stride)


def short_ladder(noise: float, tolerance: float) -> np.ndarray:
    """The few rungs that settle an ordinary function. In narrow arithmetic all are needed."""
    steps = full_ladder(noise)
    if noise > FLOAT64:
        return steps
    return steps[steps >= max(noise / (tolerance * _HEADROOM), 2.0**-_FINEST_SHORT)][-_SHORT_RUNGS:]


@dataclass(frozen=True)
class Conditions:
    """What is known about the values on a ladder."""

    noise: float  # The unit roundoff of the evaluations.
    scale: float = 1.0  # The size of the terms in which a step may have been absorbed.
    quantised: bool = False  # The program rounds on purpose, so that a staircase is real.
    seam: float = 0.0  # A bend under this share of the slope is no kink.
    solver: bool = False  # It has a loop whose tolerance can make a staircase too.


@dataclass(frozen=True)
class Slopes:
    """For each output, along one direction."""

    slope: np.ndarray
    bar: np.ndarray  # The most that the slope may be off.
    drift: np.ndarray  # The signed change to the next rung: truncation, which adds up coherently.
    bend: np.ndarray  # The slope from the right, less the slope from the left.
    curvature: np.ndarray  # The size of the second derivative.
    coarse: np.ndarray  # The slope above a staircase of rounding; `slope` where there is none.
    coarse_bar: np.ndarray
    rung: np.ndarray  # The first of the three rungs that gave the slope.
    kink: np.ndarray  # Masks of the outputs that have no derivative.
    jump: np.ndarray
    undefined: np.ndarray
    too_fast: np.ndarray  # It varies on a scale that the ladder does not get below.

    @property
    def rough(self) -> np.ndarray:
        return self.kink | self.jump | self.undefined | self.too_fast

    @property
    def converged(self) -> np.ndarray:
        return ~self.rough & (self.bar < _CONVERGED * np.abs(self.slope))


def changes(values: np.ndarray, base: np.ndarray) -> np.ndarray:
    """`values - base`, where an infinity that stays put has not changed."""
    return np.where(values == base, 0.0, values - base)


def richardson(central: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Central slopes on neighbouring rungs, combined to cancel the error of order h^2."""
    squared = (steps[0] / steps[1]) ** 2
    return (squared * central[1:] - central[:-1]) / (squared - 1)


def one_difference(step: float, up: float, down: float) -> tuple[float, float]:
    """From the changes on both sides: the central slope, and the gap between one-sided ones."""
    return float((up - down) / (2 * step)), float(abs(up + down) / step)


def one_rung(step: float, values: np.ndarray, base: np.ndarray, noise: float) -> Slopes:
    """Slopes from one central difference, for outputs that are known to be smooth at that step.

    The bar is that of rounding alone. `values` are the outputs at `+step` and at `-step`. They are
    overwritten, since there may be millions.
    """
    for row in values:
        unchanged = row == base
        row -= base
        row[unchanged] = 0
    up, down = values
    up -= down
    down *= 2
    down += up  # The sum of the two changes, made without a third array.
    slope, curvature = np.divide(up, 2 * step, out=up), np.abs(down, out=down)
    curvature /= step**2
    bar = np.abs(base)
    bar *= _SAFETY * noise / step
    zero, never = np.broadcast_to(0.0, base.shape), np.broadcast_to(False, base.shape)
    undefined = ~np.isfinite(slope)
    for numbers in (slope, curvature, bar):
        numbers[~np.isfinite(numbers)] = 0
    return Slopes(
        slope, bar, zero, zero, curvature, slope, bar, zero, never, never, undefined, never
    )


def climb(
    steps: np.ndarray, values: np.ndarray, base: np.ndarray, floor: np.ndarray, known: Conditions
) -> Slopes:
    """The best slope of each output.

    Args:
        steps: A geometric sequence, coarse to fine.
        values: The outputs at each `+step`, then at each `-step`.
        base: The outputs at the point.
        floor: The least noise in each output, where intermediate results add to its own.
        known: What holds for all the outputs.
    """
    blocks = (slice(i, i + _COLUMNS) for i in range(0, max(base.size, 1), _COLUMNS))
    parts = [_climb(steps, values[:, b], base[b], floor[b], known) for b in blocks]
    return Slopes(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Slopes)))


def _climb(
    steps: np.ndarray, values: np.ndarray, base: np.ndarray, floor: np.ndarray, known: Conditions
) -> Slopes:
    noise, scale = known.noise, known.scale
    h, ratio = steps[:, None], steps[0] / steps[1]
    up, down = np.split(changes(values, base), 2)
    moved = np.maximum(np.abs(up), np.abs(down))
    # The odd part of the change gives the slope. The even part, over h, tends to the bend.
    slopes, even = richardson((up - down) / (2 * h), steps), (up + down) / h
    bends = (ratio * even[1:] - even[:-1]) / (ratio - 1)
    drifts = slopes[:-1] - slopes[1:]
    residuals = np.maximum(np.abs(drifts), np.abs(bends[:-1] - bends[1:]) / 2)
    size = np.where(np.isfinite(base), np.abs(base), 0.0)
    # An output that fine steps leave unchanged may have absorbed them in a term of size `scale`.
    responds = moved[-max(3, len(steps) // 3) :].any(axis=0)
    rounding = np.maximum(floor, noise * (size + np.where(responds, 0.0, scale)))
    scatter = np.maximum(_scatter(residuals * h[2:]), rounding + noise * moved[1:-1])
    # Noise on the finest of a residual's three rungs can hide as much truncation from it.
    bars = _SAFETY * residuals + scatter / h[2:]
    bars[np.isnan(bars)] = np.inf
    slopes, bends = slopes[:-1], bends[:-1]

    refuted = _refuted(slopes, bars) | _refuted(bends / 2, bars)
    best = np.argmin(np.where(refuted, np.inf, bars), axis=0)[None]
    slope, bar, drift, bend, curvature, value_noise = (
        np.take_along_axis(rows, best, axis=0)[0]
        for rows in (slopes, bars, drifts, bends, np.abs(even[:-2]) / h[:-2], scatter)
    )
    # What an oscillation shows at fine steps does not build up over the size of the input.
    curvature = np.clip(curvature - bar / steps[best[0]], 0.0, None)
    curvature = np.fmin(curvature, 2 * moved[0] / steps[0] ** 2)
    undefined = ~np.isfinite(bar)
    kink = np.abs(bend) / 2 > _SIGNIFICANT * bar + max(noise**0.5, known.seam) * np.abs(slope)
    above_floor = _SIGNIFICANT * floor
    jump = _jumps(up, down, np.maximum(_visible(noise, size, scale), above_floor))
    kink |= _cusps(moved, h) & (moved[-1] > np.maximum(_visible(noise, size, 0.0), above_floor))
    # Noise as large as the change itself, yet with half the digits, is the function's own doing.
    least = np.maximum(noise**0.5 * np.maximum(size, scale), _CONVERGED * np.fmax.reduce(moved))
    too_fast = (value_noise > np.maximum(least, above_floor)) & (bar > _CONVERGED * np.abs(slope))
    bar = bar + np.abs(bend) / 2

    coarse, coarse_bar = slope, bar
    if (known.solver or not known.quantised) and refuted.any():
        rungs = slopes, bars + np.abs(bends), refuted
        coarse, coarse_bar, bar = _second_plateau(*rungs, slope, bar, known)
    numbers = (slope, bar, drift, bend, curvature, coarse, coarse_bar)
    defined = [np.where(undefined, 0.0, x) for x in numbers]
    return Slopes(*[*defined, best[0].astype(np.int8), kink, jump, undefined, too_fast])


def _scatter(residuals: np.ndarray) -> np.ndarray:
    """The noise in one value, for each rung: what no finer rung gets rid of.

    The finest residuals are nothing but noise, so they count for every rung.
    """
    finer = _over_finer(np.fmax, residuals)
    finest = len(residuals) - max(2, len(residuals) // 3)
    return finer[np.minimum(np.arange(1, len(residuals) + 1), finest)]


def _refuted(estimates: np.ndarray, bars: np.ndarray) -> np.ndarray:
    """The rungs that a finer one contradicts: they only looked converged."""
    low, high = estimates - _SIGNIFICANT * bars, estimates + _SIGNIFICANT * bars
    return (high < _over_finer(np.fmax, low)) | (low > _over_finer(np.fmin, high))


def _over_finer(extreme: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """For each rung, the extreme over it and all finer ones. `accumulate` is ten times slower."""
    result = rows.copy()
    for rung in reversed(range(len(rows) - 1)):
        extreme(result[rung], result[rung + 1], out=result[rung])
    return result


def _visible(noise: float, size: np.ndarray, scale: float) -> np.ndarray:
    """A change that reaches a quarter of the digits above the last: too large for rounding."""
    return noise**0.75 * np.maximum(size, scale)


def _jumps(up: np.ndarray, down: np.ndarray, least: np.ndarray) -> np.ndarray:
    """The outputs whose change on one side does not shrink with the step."""
    found = np.zeros(least.shape, bool)
    for side in (up, down):
        fine = side[-max(3, len(side) // 2) :]
        found |= (np.abs(fine[-1]) > least) & (np.ptp(fine, axis=0) < _CONVERGED * np.abs(fine[-1]))
    return found


def _cusps(moved: np.ndarray, h: np.ndarray) -> np.ndarray:
    """The outputs with an infinite slope: the change falls steadily, but more slowly than h."""
    fine = slice(-max(_SHORT_RUNGS, len(h) // 2), None)
    shrink = moved[fine][:-1] / moved[fine][1:]
    steady = np.ptp(shrink, axis=0) < _CONVERGED**2 * shrink[-1]
    return (
        steady & (shrink[-1] > 1 + _CONVERGED) & (shrink[-1] < h[0] / h[1] * (1 - 2 * _CONVERGED))
    )


def _second_plateau(
    slopes: np.ndarray,
    bars: np.ndarray,
    refuted: np.ndarray,
    slope: np.ndarray,
    bar: np.ndarray,
    known: Conditions,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The coarse slope and its bar, and the fine slope's bar in the light of it.

    Where rounding or a solver's tolerance absorbs the fine steps, those converge to a wrong slope
    and refute the right one. Differences cannot tell that from a real feature of the same size.
    So a sharp coarse plateau is kept as a second answer, and with a blurred one both bars widen to
    span the two. Fine steps that change nothing in exact arithmetic are no feature: they fall
    within one step of a search. Beside a quantiser, which may be their cause, no plateau is sharp.
    """
    best = np.argmin(np.where(refuted, bars, np.inf), axis=0)[None]
    other, other_bar, exists = (np.take_along_axis(x, best, 0)[0] for x in (slopes, bars, refuted))
    distance = np.abs(other - slope)
    sharpness = np.where((known.noise <= FLOAT64) & (slope == 0), _CONVERGED, _STAIRCASE)
    sharp = exists & (other_bar < sharpness * np.abs(other)) & (not known.quantised)
    blurred = exists & ~sharp & (other_bar < _CONVERGED * np.minimum(distance, np.abs(other)))
    bar = np.where(blurred, distance + other_bar, bar)
    return np.where(sharp | blurred, other, slope), np.where(sharp, other_bar, bar), bar
