"""One entry of the Jacobian: the output it belongs to, and both of its values."""

from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.leafwise import direction_dtype
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._measure.group import Group
from jgradcheck._numerics.arrays import changes, only
from jgradcheck._numerics.bisection import largest_share
from jgradcheck._numerics.slopes import Slopes


def describe(
    group: Group,
    tested: Evaluator,
    position: int,
    step: float,
    weights: np.ndarray,
    output: int | None,
) -> tuple[int, dict[str, Any]]:
    """The output that is quoted, and fields of a leaf's result, for the entry at `position`.

    Args:
        group: Takes the differences.
        tested: Gives the claimed derivative.
        position: Among the leaf's reals.
        step: How that entry moved when it was wrong.
        weights: Those under which the entry was wrong.
        output: The output to quote; None for the one that is most wrong.
    """
    entry = position // group.width
    # A rule may be right for positive tangents alone.
    sign, step = -1 if step < 0 else 1, abs(float(step)) or 1.0
    moves = [_unit(group, entry * group.width + k, step) for k in range(group.width)]
    values = [group.values(Direction.of(group.leaf, move), group.all_steps) for move in moves]
    own = position % group.width
    if output is None:
        slope = group.slopes(group.all_steps, values[own]).slope
        output = _worst_output(tested, group.leaf, moves[own], weights, slope)
    # The weight at which it was wrong: a rule may be right for a cotangent of 1 alone.
    is_exact = tested is group.evaluator and group.in_float64
    weight = float(weights[output]) if is_exact and weights[output] else 1.0
    column, seed = slice(output, output + 1), weight * _one_hot(weights.size, output)
    base = group.evaluator.base[column]
    found = [group.slope_of_output(group.all_steps, v, output) for v in values]
    sides = [
        _sides(group, s, changes(v[:, column], base)) for s, v in zip(found, values, strict=True)
    ]

    def number(parts: list[Any]) -> float | complex:
        # JAX's gradient of a real output is d/d(real) - i d/d(imaginary).
        reals = [float(part) / step for part in parts]
        return complex(reals[0], -reals[1]) if len(reals) == 2 else reals[0]

    analytic = [sign * tested.terms(group.leaf, sign * move, seed).sum() / weight for move in moves]
    return output, {
        "index": tuple(int(i) for i in np.unravel_index(entry, group.x.shape)),
        "output": group.evaluator.outputs.name(output),
        "analytic": number(analytic),
        "numeric": number([np.nan if s.undefined[0] or s.jump[0] else s.slope[0] for s in found]),
        "uncertainty": max(np.inf if s.undefined[0] else float(s.bound[0]) for s in found) / step,
        "slopes": tuple(number([side[k] for side in sides]) for k in (0, 1)),
    }


def _unit(group: Group, position: int, step: float) -> np.ndarray:
    dtype = np.finfo(direction_dtype(group.x.dtype)).dtype
    return _one_hot(group.x.size * group.width, position).astype(dtype) * step


def _one_hot(size: int, position: int) -> np.ndarray:
    vector = np.zeros(size)
    vector[position] = 1
    return vector


def _worst_output(
    tested: Evaluator, leaf: int, move: np.ndarray, weights: np.ndarray, slope: np.ndarray
) -> int:
    terms = tested.terms(leaf, move, weights)
    if not tested.reverse:
        return int(np.argmax(np.nan_to_num(np.abs(terms - weights * slope), nan=np.inf)))
    if not np.isfinite(terms).all():  # A NaN spreads through every output's zero cotangent.
        return int(np.argmax(np.abs(weights * slope)))

    def gap(outputs: range) -> float:
        some = only(weights, outputs)
        return float(tested.terms(leaf, move, some).sum() - some @ slope)

    return largest_share(weights.size, gap) or 0


def _sides(group: Group, found: Slopes, change: np.ndarray) -> tuple[float, float]:
    """The slopes from the left and from the right: infinite at a jump, NaN outside the domain."""
    if not (found.undefined[0] or found.jump[0]):
        half = found.bend[0] / 2 if found.kink[0] else 0.0
        return found.slope[0] - half, found.slope[0] + half
    right, left = np.split(change[:, 0], 2)
    middle = len(group.all_steps) // 2

    def slope(side: np.ndarray) -> float:
        # Over half of the steps a finite slope shrinks the change many times over.
        leaps = side[-1] != 0 and 2 * abs(side[-1]) > abs(side[middle])
        return np.copysign(np.inf, side[-1]) if leaps else side[middle] / group.all_steps[middle]

    return slope(-left), slope(right)
