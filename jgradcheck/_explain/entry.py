"""One entry of the Jacobian: the output it belongs to, and both of its values."""

from typing import Any

import numpy as np

from jgradcheck._measure.search import bisect
from jgradcheck._measure.view import View
from jgradcheck._numerics.directions import part
from jgradcheck._numerics.ladder import Slopes, changes


def describe(
    view: View, tested: View, position: int, step: float, weights: np.ndarray, output: int | None
) -> tuple[int, dict[str, Any]]:
    """The output that is quoted, and fields of a leaf's result, for the entry at `position`.

    Args:
        view: Takes the differences.
        tested: Gives autodiff's answer.
        position: Among the leaf's reals.
        step: How that entry moved when it was wrong.
        weights: Those under which the entry was wrong.
        output: The output to quote; None for the one that is most wrong.
    """
    entry = position // view.width
    # A rule may be right for positive tangents alone.
    sign, step = -1 if step < 0 else 1, abs(float(step)) or 1.0
    moves = [_unit(view, entry * view.width + k, step) for k in range(view.width)]
    values = [view.values(move, view.full) for move in moves]
    own = position % view.width
    if output is None:
        slope = view.climb(view.full, values[own]).slope
        output = _worst_output(tested, moves[own], weights, slope)
    # The weight at which it was wrong: a rule may be right for a cotangent of 1 alone.
    weight = float(weights[output]) if tested is view and view.exact and weights[output] else 1.0
    column, only = slice(output, output + 1), weight * _only(weights.size, output)
    base = view.evaluator.base[column]
    found = [view.climb_output(view.full, v, output) for v in values]
    sides = [
        _sides(view, s, changes(v[:, column], base)) for s, v in zip(found, values, strict=True)
    ]

    def number(parts: list[Any]) -> float | complex:
        # JAX's gradient of a real output is d/d(real) - i d/d(imaginary).
        reals = [float(part) / step for part in parts]
        return complex(reals[0], -reals[1]) if len(reals) == 2 else reals[0]

    analytic = [sign * tested.terms(sign * move, only).sum() / weight for move in moves]
    return output, {
        "index": tuple(int(i) for i in np.unravel_index(entry, view.x.shape)),
        "output": view.outputs.name(output),
        "analytic": number(analytic),
        "numeric": number([np.nan if s.undefined[0] or s.jump[0] else s.slope[0] for s in found]),
        "uncertainty": max(np.inf if s.undefined[0] else float(s.bar[0]) for s in found) / step,
        "slopes": tuple(number([side[k] for side in sides]) for k in (0, 1)),
    }


def _unit(view: View, position: int, step: float) -> np.ndarray:
    return _only(view.relative.size, position).astype(view.relative.dtype) * step


def _only(size: int, position: int) -> np.ndarray:
    vector = np.zeros(size)
    vector[position] = 1
    return vector


def _worst_output(tested: View, move: np.ndarray, weights: np.ndarray, slope: np.ndarray) -> int:
    terms = tested.terms(move, weights)
    if not tested.reverse:
        return int(np.argmax(np.nan_to_num(np.abs(terms - weights * slope), nan=np.inf)))
    if not np.isfinite(terms).all():  # A NaN spreads through every output's zero cotangent.
        return int(np.argmax(np.abs(weights * slope)))

    def gap(start: int, stop: int) -> float:
        some = part(weights, start, stop)
        return float(tested.terms(move, some).sum() - some @ slope)

    return bisect(weights.size, gap) or 0


def _sides(view: View, found: Slopes, change: np.ndarray) -> tuple[float, float]:
    """The slopes from the left and from the right: infinite at a jump, NaN outside the domain."""
    if not (found.undefined[0] or found.jump[0]):
        half = found.bend[0] / 2 if found.kink[0] else 0.0
        return found.slope[0] - half, found.slope[0] + half
    right, left = np.split(change[:, 0], 2)
    middle = len(view.full) // 2

    def slope(side: np.ndarray) -> float:
        # Over half the ladder a finite slope shrinks the change many times over.
        leaps = side[-1] != 0 and 2 * abs(side[-1]) > abs(side[middle])
        return np.copysign(np.inf, side[-1]) if leaps else side[middle] / view.full[middle]

    return slope(-left), slope(right)
