"""The two numbers that a report quotes: one entry of the Jacobian, as claimed and as measured.

The user must be able to reproduce the claimed number. So it is computed in their own dtypes, with
a cotangent of 1, as `jax.grad` and `jax.jacobian` do. The check itself uses other cotangents, and
may find a fault that this number does not show: a rule that ignores its cotangent is right when
the cotangent is 1. We then quote the simplest cotangent that does show the fault, and say so.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.leafwise import direction_dtype
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._judge.differences import Location
from jgradcheck._judge.findings import GAPS, LOSSES
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._numerics.arrays import changes, masked_product, only
from jgradcheck._numerics.bisection import largest_share
from jgradcheck._numerics.slopes import Slopes
from jgradcheck._report.results import Verdict

# Two numbers show a fault if they are at least this share of the fault's size apart. The share is
# small because an error is spread unevenly over the entries.
_MIN_SHARE_OF_FAULT = 1 / 16
# Cotangents to try if 1 shows nothing. They are easy to reproduce, as the gradients of `-f` and of
# `2 * f`, and they expose a rule that drops the sign or that clips at 1.
_SIMPLE_COTANGENTS = (-1.0, 2.0)

_RIGHT_FOR_ONE = "With a {seed} of 1 this entry is right. The figures are for a {seed} of {size:g}."
_IN_A_SUM = "No single output was found to show the fault, so the figures are for {output}."
_HIDDEN_BY_ROUNDING = "The figures are from float64, as rounding hides the fault in this entry."
_IN_NO_ENTRY = "No entry was found that shows the fault alone. It shows when many move together."


@dataclass(frozen=True)
class Quotation:
    """What a report says about one entry.

    Attributes:
        output: The position of the output that the entry affects most.
        fields: Fields of the leaf's result.
        remark: A sentence for when the figures are not the usual ones. Otherwise it is empty.
    """

    output: int
    fields: dict[str, Any]
    remark: str = ""


@dataclass(frozen=True)
class _Figures:
    """A claimed and a measured derivative, each with one part for each real of the entry.

    Attributes:
        weights: The cotangent of the outputs. In forward mode it only selects an output.
        tangent: The tangent of the entry, which matters in forward mode only.
    """

    weights: np.ndarray
    tangent: float
    claimed: np.ndarray
    measured: np.ndarray
    bound: float

    @property
    def gap(self) -> float:
        return float(np.nan_to_num(np.abs(self.claimed - self.measured), nan=np.inf).max())

    def differ(self, relative: float) -> bool:
        return self.gap > self.bound + relative * np.abs(self.measured).max()

    def fields(self) -> dict[str, Any]:
        claimed, measured = as_number(self.claimed), as_number(self.measured)
        return {"analytic": claimed, "numeric": measured, "uncertainty": self.bound}


def quote(judged: Judged, at: Location, position: int) -> Quotation:
    """The figures for one entry of a leaf. `position` counts reals, so a complex entry has two."""
    group, finding, own = judged.group, judged.finding, judged.subcheck.evaluators.own
    assert group is not None
    # A wrong formula is sought where it was found, in float64 if possible. A loss to rounding
    # exists only in the user's dtypes.
    tested = own if finding.reason in LOSSES else group.evaluator
    # One entry of a large model changes the outputs so little that the finer half of the steps
    # gives only noise. Those are for finding out why there is no derivative.
    is_costly_gap = own.large and group.in_float64 and finding.reason in GAPS
    steps = group.all_steps[: len(group.all_steps) // 2] if is_costly_gap else group.all_steps
    entry = _Entry(group, tested, at, position, steps)
    usual = entry.of_output(own, 1.0)
    fields = entry.description() | usual.fields()
    if judged.verdict is not Verdict.FAIL:
        return Quotation(entry.output, fields)

    size = group.tolerance.relative if finding.reason in GAPS else 1.0
    least = _MIN_SHARE_OF_FAULT * min(size, finding.error)
    at_one = usual if tested is own else entry.of_output(tested, 1.0)

    def quotation(found: _Figures, remark: str = "", **changed: Any) -> Quotation:
        """The same derivative as the user gets it, unless their rounding hides the fault."""
        real = usual if found is at_one else entry.claimed_by(own, found)
        is_distorted = np.abs(real.claimed - found.claimed).max() > found.gap / 2
        if is_distorted or not real.differ(least):
            real, remark = found, f"{remark} {_HIDDEN_BY_ROUNDING}".strip()
        return Quotation(entry.output, fields | real.fields() | changed, remark)

    if at_one.differ(least):
        return quotation(at_one)
    for seed in (*_SIMPLE_COTANGENTS, entry.seed_of_the_check):
        found = entry.of_output(tested, seed)
        # The gap must be far larger than with a seed of 1, or else it is only noise.
        if found.differ(least) and abs(seed) * at_one.gap < _MIN_SHARE_OF_FAULT * found.gap:
            remark = _RIGHT_FOR_ONE.format(
                seed="cotangent" if own.reverse else "tangent", size=seed
            )
            return quotation(found, remark, cotangent=seed)
    for name, found in entry.of_sums(tested):
        if found.differ(least):
            return quotation(found, _IN_A_SUM.format(output=name), output=name)
    return Quotation(entry.output, fields | {"entry_shows_fault": False}, _IN_NO_ENTRY)


class _Entry:
    """Finite differences in one entry of a leaf, and the output that it affects most wrongly."""

    def __init__(
        self, group: Group, tested: Evaluator, at: Location, position: int, steps: np.ndarray
    ) -> None:
        self._group, self._weights, self._steps = group, at.weights, steps
        self._index, part = divmod(position, group.width)
        self._reals = range(self._index * group.width, (self._index + 1) * group.width)
        tangent = float(at.direction[position]) or 1.0
        self._step = abs(tangent)
        moves = [_unit(group, real, self._step) for real in self._reals]
        self._values = [group.values(Direction.of(group.leaf, v), self._steps) for v in moves]
        if at.output is None:
            slope = group.slopes(self._steps, self._values[part]).slope
            self.output = _worst_output(tested, group.leaf, moves[part], at.weights, slope)
        else:
            self.output = at.output
        self._slopes = [group.slope_of_output(self._steps, v, self.output) for v in self._values]
        weight = float(at.weights[self.output]) or 1.0
        self.seed_of_the_check = weight if tested.reverse else tangent

    def description(self) -> dict[str, Any]:
        """The fields of a result that do not depend on the claimed derivative."""
        group, column = self._group, slice(self.output, self.output + 1)
        moved = (changes(v[:, column], group.evaluator.base[column]) for v in self._values)
        sides = np.array(
            [_sides(self._steps, *pair) for pair in zip(self._slopes, moved, strict=True)]
        )
        return {
            "index": tuple(int(i) for i in np.unravel_index(self._index, group.x.shape)),
            "output": group.evaluator.outputs.name(self.output),
            "jacobian_entry": (self.output, self._index) if self._weights.size > 1 else None,
            "slopes": tuple(as_number(side / self._step) for side in sides.T),
        }

    def of_output(self, evaluator: Evaluator, seed: float) -> _Figures:
        """The derivative of the one output, for a cotangent or a tangent of `seed`."""
        weight, tangent = (seed, 1.0) if evaluator.reverse else (1.0, seed)
        weights = only(np.full(self._weights.size, weight), self.output)
        slopes = [np.nan if s.undefined[0] or s.jump[0] else s.slope[0] for s in self._slopes]
        bound = max(np.inf if s.undefined[0] else float(s.bound[0]) for s in self._slopes)
        claimed, scale = self._claimed(evaluator, weights, tangent), seed / self._step
        return _Figures(weights, tangent, claimed, scale * np.array(slopes), abs(scale) * bound)

    def of_sums(self, evaluator: Evaluator) -> Iterator[tuple[str, _Figures]]:
        """Derivatives of sums of the outputs, with their names.

        A rule that clips the norm of its cotangent, for example, is right for each output alone.
        """
        if not evaluator.reverse or np.count_nonzero(self._weights) < 2:
            return
        slopes = [self._group.slopes(self._steps, v) for v in self._values]
        sums = (
            {"the sum of the outputs": np.ones(self._weights.size)} if self._weights.all() else {}
        )
        sums["a random weighted sum of the outputs"] = self._weights / np.abs(self._weights).max()
        for name, weights in sums.items():
            measured = np.array([masked_product(s.slope, weights).sum() for s in slopes])
            bound = max(float(masked_product(s.bound, np.abs(weights)).sum()) for s in slopes)
            claimed = self._claimed(evaluator, weights, 1.0)
            yield name, _Figures(weights, 1.0, claimed, measured / self._step, bound / self._step)

    def claimed_by(self, evaluator: Evaluator, figures: _Figures) -> _Figures:
        """The same figures, with the claimed one computed by another evaluator."""
        return replace(figures, claimed=self._claimed(evaluator, figures.weights, figures.tangent))

    def _claimed(self, evaluator: Evaluator, weights: np.ndarray, tangent: float) -> np.ndarray:
        leaf = self._group.leaf
        if evaluator.reverse:
            return np.array(evaluator.pull(weights).gradient(leaf)[list(self._reals)], float)
        moves = (_unit(self._group, real, tangent) for real in self._reals)
        return np.array([evaluator.terms(leaf, move, weights).sum() for move in moves])


def as_number(parts: np.ndarray) -> float | complex:
    """JAX's gradient of a real output in a complex entry is d/d(real) - i d/d(imaginary)."""
    return complex(parts[0], -parts[1]) if len(parts) == 2 else float(parts[0])


def _unit(group: Group, position: int, step: float) -> np.ndarray:
    """A direction that moves one real of the leaf by `step`."""
    vector = np.zeros(group.x.size * group.width, np.finfo(direction_dtype(group.x.dtype)).dtype)
    vector[position] = step
    return vector


def _worst_output(
    tested: Evaluator, leaf: int, move: np.ndarray, weights: np.ndarray, slope: np.ndarray
) -> int:
    """The output whose claimed slope along `move` is furthest from its measured `slope`."""
    terms = tested.terms(leaf, move, weights)
    if not tested.reverse:
        return int(np.argmax(np.nan_to_num(np.abs(terms - weights * slope), nan=np.inf)))
    if not np.isfinite(terms).all():
        # Zero times NaN is NaN, so every output has this gradient. We quote the output that moves
        # most. If none moves, we quote the one in the entry's own position, if the sizes match.
        moved = np.abs(weights * slope)
        return int(np.argmax(moved if moved.any() or moved.size != move.size else np.abs(move)))

    def gap(outputs: range) -> float:
        some = only(weights, outputs)
        return float(tested.terms(leaf, move, some).sum() - some @ slope)

    return largest_share(weights.size, gap) or 0


def _sides(steps: np.ndarray, found: Slopes, change: np.ndarray) -> tuple[float, float]:
    """The slopes from the left and from the right: infinite at a jump, NaN outside the domain."""
    if not (found.undefined[0] or found.jump[0]):
        half = found.bend[0] / 2 if found.kink[0] else 0.0
        return found.slope[0] - half, found.slope[0] + half
    right, left = np.split(change[:, 0], 2)
    middle = len(steps) // 2

    def slope(side: np.ndarray) -> float:
        # With a finite slope, the change at the finest step is many times smaller than at the
        # middle one. If it is not even halved, the function jumps on this side.
        jumps = side[-1] != 0 and 2 * abs(side[-1]) > abs(side[middle])
        return np.copysign(np.inf, side[-1]) if jumps else side[middle] / steps[middle]

    return slope(-left), slope(right)
