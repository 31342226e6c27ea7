"""Slopes with error bounds, from a function's values at a sequence of steps.

No single step suits every function: a long one has truncation error, and a short one amplifies
rounding. So we take central differences at a geometric sequence of steps, extrapolate neighbouring
ones, and use the disagreement between neighbouring estimates as their error bound. The estimate
with the smallest bound wins. The derivative under test plays no part in that choice.

Throughout, `u` is the unit roundoff of the arithmetic that gave the values.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from jgradcheck._numerics.arrays import changes, finite_sizes
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._numerics.steps import MIN_STEPS

# The difference of two estimates is only one sample of their error, so a bound is this multiple.
# `Probe.compare` adds it once more, as truncation that adds up over the outputs.
_BOUND_PER_RESIDUAL = 2.0
# Coarse steps that agree to this share, above fine steps that disagree, mark a staircase.
_MAX_PLATEAU_ERROR = 2.0**-10
# An estimate whose bound is under this share of it has at least found the slope's size and sign.
_MAX_CONVERGED_ERROR = 1 / 8
# Across a jump, the change stays the same at all fine steps, to within this share of it.
_MAX_SPREAD_OF_JUMP = 1 / 8
# At a cusp such as that of sqrt(|x|), the change shrinks by the same factor from each step to the
# next, to within the first share. Noise is not so regular. That factor is under the second share
# of the factor between the steps, by which a smooth function's change would shrink.
_MAX_SPREAD_OF_POWER_LAW, _MAX_RATE_OF_CUSP = 1 / 64, 3 / 4
_OUTPUTS_AT_ONCE = 2**12  # So that the temporary arrays stay in the cache.


@dataclass(frozen=True)
class Conditions:
    """What is known about the function whose values are given."""

    roundoff: float  # The unit roundoff of its evaluation.
    significance: float  # A contradiction or a kink is real only beyond this many error bounds.
    scale: float = 1.0  # The size of the terms in which a tiny step may be rounded away.
    quantised: bool = False  # It rounds on purpose, so a staircase is its real shape.
    max_smooth_bend: float = 0.0  # A bend under this share of the slope is not a kink.
    solver: bool = False  # It has a loop whose stopping tolerance can make a staircase too.


@dataclass(frozen=True)
class Slopes:
    """The slope along one direction. Each array has an entry for each output."""

    slope: np.ndarray
    bound: np.ndarray  # The most that the slope may be off.
    truncation: np.ndarray  # The signed change to the next estimate, which adds up over outputs.
    bend: np.ndarray  # The slope from the right, less the slope from the left.
    curvature: np.ndarray  # The size of the second derivative.
    coarse_slope: np.ndarray  # Over many treads of a fine staircase; `slope` if there is none.
    coarse_bound: np.ndarray
    best: np.ndarray  # The index of the first of the three steps that gave the slope.
    kink: np.ndarray  # The last four are masks of the outputs that have no derivative.
    jump: np.ndarray
    undefined: np.ndarray
    too_fast: np.ndarray  # It varies on a scale below the finest step.

    @property
    def nondifferentiable(self) -> np.ndarray:
        return self.kink | self.jump | self.undefined | self.too_fast

    @property
    def converged(self) -> np.ndarray:
        return ~self.nondifferentiable & (self.bound < _MAX_CONVERGED_ERROR * np.abs(self.slope))


def richardson(central: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Central differences at neighbouring steps, combined to cancel the error of order h^2."""
    squared = (steps[0] / steps[1]) ** 2
    return (squared * central[1:] - central[:-1]) / (squared - 1)


def one_step_estimates(step: float, values: np.ndarray, base: np.ndarray, u: float) -> Slopes:
    """Slopes from a single central difference, with a bound that covers rounding alone.

    `values` are the outputs at `+step` and at `-step`. We overwrite them, to save memory where
    there are millions of outputs.
    """
    for row in values:
        row[:] = changes(row, base)
    up, down = values
    up[:], down[:] = (up - down) / (2 * step), np.abs(up + down) / step**2
    bound, undefined = np.abs(base) * (_BOUND_PER_RESIDUAL * u / step), ~np.isfinite(up)
    for numbers in (up, down, bound):
        numbers[~np.isfinite(numbers)] = 0
    zero, never = np.broadcast_to(0.0, base.shape), np.broadcast_to(False, base.shape)
    return Slopes(up, bound, zero, zero, down, up, bound, zero, never, never, undefined, never)


def best_estimates(
    steps: np.ndarray, values: np.ndarray, base: np.ndarray, floor: np.ndarray, known: Conditions
) -> Slopes:
    """The slope of each output, at the steps that suit that output best.

    Args:
        steps: A geometric sequence, from coarse to fine.
        values: A row of outputs for each of `both_sides(steps)`.
        base: The outputs at the point.
        floor: The least noise in each output, where intermediate results add to its own rounding.
        known: What holds for all the outputs.
    """
    starts = range(0, max(base.size, 1), _OUTPUTS_AT_ONCE)
    blocks = (slice(start, start + _OUTPUTS_AT_ONCE) for start in starts)
    parts = [_best_estimates(steps, values[:, b], base[b], floor[b], known) for b in blocks]
    return Slopes(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(Slopes)))


def _best_estimates(
    steps: np.ndarray, values: np.ndarray, base: np.ndarray, floor: np.ndarray, known: Conditions
) -> Slopes:
    """In the arrays of two dimensions here and below, rows are steps and columns are outputs."""
    h, size = steps[:, None], finite_sizes(base)
    up, down = np.split(changes(values, base), 2)
    moved = np.maximum(np.abs(up), np.abs(down))
    each = _estimates(steps, up, down, _rounding(moved, size, floor, known))

    # Choose the smallest bound among the estimates that no finer step contradicts.
    reach = known.significance * each.bound
    refuted = _refuted(each.slope, reach) | _refuted(each.bend / 2, reach)
    best = np.argmin(np.where(refuted, np.inf, each.bound), axis=0)
    chosen = _Estimates(*(np.take_along_axis(rows, best[None], axis=0)[0] for rows in each))
    slope, bound = chosen.slope, chosen.bound + np.abs(chosen.bend) / 2

    # A fast oscillation has a huge curvature at fine steps, which does not build up over the size
    # of the input. So the change at the longest step limits the curvature that we quote.
    curvature = np.clip(chosen.curvature - chosen.bound / steps[best], 0.0, None)
    curvature = np.fmin(curvature, 2 * moved[0] / steps[0] ** 2)

    # Find the outputs that have no derivative. A change in the last quarter of the digits may be
    # rounding, and anything larger is real.
    u, above_floor = known.roundoff, known.significance * floor
    of_terms = np.maximum(size, known.scale)
    undefined = ~np.isfinite(chosen.bound)
    smooth_bend = max(u**0.5, known.max_smooth_bend) * np.abs(slope)
    kink = np.abs(chosen.bend) / 2 > known.significance * chosen.bound + smooth_bend
    kink |= _cusps(moved, h) & (moved[-1] > np.maximum(u**0.75 * size, above_floor))
    jump = _jumps(up, down, np.maximum(u**0.75 * of_terms, above_floor))
    too_fast = _is_erratic(chosen, moved, np.maximum(u**0.5 * of_terms, above_floor))

    coarse_slope, coarse_bound = slope, bound
    if (known.solver or not known.quantised) and refuted.any():
        coarse_slope, coarse_bound, bound = _coarse_plateau(each, refuted, slope, bound, known)
    numbers = (slope, bound, chosen.truncation, chosen.bend, curvature, coarse_slope, coarse_bound)
    defined = [np.where(undefined, 0.0, x) for x in numbers]
    return Slopes(*[*defined, best.astype(np.int8), kink, jump, undefined, too_fast])


class _Estimates(NamedTuple):
    """Row k rests on the steps k, k + 1 and k + 2. The fields are as in `Slopes`."""

    slope: np.ndarray
    bound: np.ndarray
    truncation: np.ndarray
    bend: np.ndarray
    curvature: np.ndarray
    value_noise: np.ndarray  # The noise in one value of the function.


def _estimates(
    steps: np.ndarray, up: np.ndarray, down: np.ndarray, rounding: np.ndarray
) -> _Estimates:
    """Each estimate is extrapolated from two steps, and compared with the next one.

    Its bound is twice the residual of that comparison, plus the noise in a value over the step.
    """
    h, ratio = steps[:, None], steps[0] / steps[1]
    # The odd part of the change gives the slope. The even part, over h, tends to the bend.
    slopes, even = richardson((up - down) / (2 * h), steps), (up + down) / h
    bends = (ratio * even[1:] - even[:-1]) / (ratio - 1)
    truncations = slopes[:-1] - slopes[1:]
    residuals = np.maximum(np.abs(truncations), np.abs(bends[:-1] - bends[1:]) / 2)
    value_noises = np.maximum(_observed_noise(residuals * h[2:]), rounding[1:-1])
    # Noise at the finest of a residual's three steps can hide that much truncation error from it.
    bounds = _BOUND_PER_RESIDUAL * residuals + value_noises / h[2:]
    bounds[np.isnan(bounds)] = np.inf
    curvatures = np.abs(even[:-2]) / h[:-2]
    return _Estimates(slopes[:-1], bounds, truncations, bends[:-1], curvatures, value_noises)


def _rounding(
    moved: np.ndarray, size: np.ndarray, floor: np.ndarray, known: Conditions
) -> np.ndarray:
    """For each step, the rounding error to expect in a value, from its size and its change."""
    # If the fine steps leave an output unchanged, they may have been rounded away in a larger term.
    responds = moved[-max(3, len(moved) // 3) :].any(axis=0)
    at_point = np.maximum(floor, known.roundoff * (size + np.where(responds, 0.0, known.scale)))
    return at_point + known.roundoff * moved


def _observed_noise(residuals: np.ndarray) -> np.ndarray:
    """For each step, the noise in one value: the largest residual that finer steps still have.

    The residuals of the finest third are nothing but noise, so they count for every step.
    """
    finer = _over_finer(np.fmax, residuals)
    finest = len(residuals) - max(2, len(residuals) // 3)
    return finer[np.minimum(np.arange(1, len(residuals) + 1), finest)]


def _refuted(estimates: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """The estimates that a finer step contradicts, so that they only seemed to have converged."""
    low, high = estimates - reach, estimates + reach
    return (high < _over_finer(np.fmax, low)) | (low > _over_finer(np.fmin, high))


def _over_finer(extreme: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """For each step, the extreme over it and all finer ones. `accumulate` is ten times slower."""
    result = rows.copy()
    for row in reversed(range(len(rows) - 1)):
        extreme(result[row], result[row + 1], out=result[row])
    return result


def _jumps(up: np.ndarray, down: np.ndarray, least: np.ndarray) -> np.ndarray:
    """The outputs whose change on one side is over `least`, and does not shrink with the step."""
    found = np.zeros(least.shape, bool)
    for side in (up, down):
        fine, change = side[-max(3, len(side) // 2) :], np.abs(side[-1])
        found |= (change > least) & (np.ptp(fine, axis=0) < _MAX_SPREAD_OF_JUMP * change)
    return found


def _is_erratic(chosen: _Estimates, moved: np.ndarray, least: np.ndarray) -> np.ndarray:
    """The outputs whose noise is over `least`, and so near their change that it hides the slope.

    Rounding does not do that if `least` is half of the digits.
    """
    of_change = _MAX_CONVERGED_ERROR * np.fmax.reduce(moved)
    hides_slope = chosen.bound > _MAX_CONVERGED_ERROR * np.abs(chosen.slope)
    return (chosen.value_noise > np.maximum(least, of_change)) & hides_slope


def _cusps(moved: np.ndarray, h: np.ndarray) -> np.ndarray:
    """The outputs with an infinite slope: their change falls steadily, but more slowly than h."""
    fine = moved[-max(MIN_STEPS, len(h) // 2) :]
    shrink = fine[:-1] / fine[1:]
    is_power_law = np.ptp(shrink, axis=0) < _MAX_SPREAD_OF_POWER_LAW * shrink[-1]
    falls = shrink[-1] > 1 + _MAX_SPREAD_OF_JUMP
    return is_power_law & falls & (shrink[-1] < _MAX_RATE_OF_CUSP * h[0] / h[1])


def _coarse_plateau(
    each: _Estimates, refuted: np.ndarray, slope: np.ndarray, bound: np.ndarray, known: Conditions
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slope that coarse steps agree on, its bound, and a revised bound for the fine `slope`.

    Where a hidden cast or a solver's tolerance absorbs the fine steps, those converge to a wrong
    slope and refute the right one. Differences cannot tell that from a real feature of the same
    size. So if the coarse steps agree sharply, we keep their slope as a second answer. If they
    agree only loosely, both bounds widen to span the two answers.

    A fine slope of exactly zero in float64 means that the steps fell within one bracket of a search
    such as bisection, and then loose agreement is enough. In a function that rounds on purpose, the
    rounding may be the cause, so no agreement counts as sharp.
    """
    slopes, bounds = each.slope, each.bound + np.abs(each.bend)
    best = np.argmin(np.where(refuted, bounds, np.inf), axis=0)[None]
    other, error, exists = (np.take_along_axis(x, best, 0)[0] for x in (slopes, bounds, refuted))
    distance, is_flat = np.abs(other - slope), (known.roundoff <= FLOAT64) & (slope == 0)
    max_error = np.where(is_flat, _MAX_CONVERGED_ERROR, _MAX_PLATEAU_ERROR) * np.abs(other)
    sharp = exists & (error < max_error) & (not known.quantised)
    loose = exists & ~sharp & (error < _MAX_CONVERGED_ERROR * np.minimum(distance, np.abs(other)))
    bound = np.where(loose, distance + error, bound)
    return np.where(sharp | loose, other, slope), np.where(sharp, error, bound), bound
