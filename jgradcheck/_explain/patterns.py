"""Name the mistake, where autodiff's error fits a known pattern."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jgradcheck._explain.triangles import unread_triangle
from jgradcheck._measure.search import EntrySearch
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._report.results import Cause

_FIT = 1 / 16  # A pattern fits if it leaves no more than this share of the gap.
_CONFIRMATIONS = 3  # Fresh directions that must all fit. One does by chance once in sixteen times.

# Rewrites a direction and weights so that autodiff, if it has this mistake, gives the true slope.
Undo = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_SENTENCES = {
    Cause.MISSING_CONJUGATE: "It is right but for a missing conjugate. In JAX the gradient of "
    "|z|^2 is 2 conj(z), and a holomorphic rule multiplies by f'(z) as it is.",
    Cause.TRANSPOSED: "It is right but for a transpose: look for swapped axes in the rule.",
}


def recognise(
    search: EntrySearch, wrong: Mapping[int, Comparison], path: str | None
) -> tuple[Cause | None, str]:
    """The cause and a sentence about it, from the entries that were measured and are wrong.

    `path` is the leaf's, if it is an argument of the user's.
    """
    if not _is_linear(search):
        return None, (
            "Autodiff's answer is not proportional to the cotangent or tangent that it is given. "
            "Look for a rule that ignores it, or clips it."
        )
    if cause := rearrangement(search):
        return cause, _SENTENCES[cause]
    if sentence := unread_triangle(search, path):
        return None, sentence
    analytic, numeric, bound, gap = (
        np.array([getattr(c, name) for c in wrong.values()])
        for name in ("analytic", "numeric", "bound", "gap")
    )

    def fits(predicted: np.ndarray) -> bool:
        return bool(
            (np.abs(analytic - predicted) <= bound + _FIT * gap).all() & (gap > bound).all()
        )

    if not analytic.any():
        return Cause.ZERO, (
            "Autodiff gives zero where the function does change: look for a stop_gradient, "
            "a mask, or a term that the rule leaves out."
        )
    if search.group.flow.stepped and abs(search.whole.numeric) <= search.whole.bound:
        return Cause.STRAIGHT_THROUGH, (
            "The function is flat here and autodiff is not, as with a straight-through estimator. "
            "If that is meant, list its rule or stop in `intended`, or pass the function that it "
            "stands for as `surrogate`."
        )
    if fits(-numeric):
        return (
            Cause.FLIPPED_SIGN,
            "Equal size, opposite sign: look for a missing minus in the rule.",
        )
    factor = analytic @ numeric / (numeric @ numeric) if numeric.any() else 0.0
    # Any one entry is off by some factor; it takes two different ones to make it a pattern.
    if len({i // search.group.width for i in wrong}) > 1 and factor and fits(factor * numeric):
        digits = 3 + max(0, int(-np.log10(abs(factor - 1) or 1)))
        return Cause.CONSTANT_FACTOR, (
            f"Autodiff is {factor:.{digits}g} times the true derivative: look for a missing or "
            "extra scale, or a mean in place of a sum."
        )
    return None, "The error fits no known pattern."


def rearrangement(search: EntrySearch) -> Cause | None:
    """The conjugate or transpose that would make autodiff right, if there is one."""
    for cause, undo in _rearrangements(search):
        if all(_undoes(search, undo) for _ in range(_CONFIRMATIONS)):
            return cause
    return None


def _is_linear(search: EntrySearch) -> bool:
    group, direction, weights = search.group, search.direction, search.weights
    # A power of two scales a linear rule's answer exactly, in any dtype.
    seeds = (direction, weights / -4) if group.evaluator.reverse else (direction / -4, weights)
    quarter = search.claimed(*seeds)
    return bool(
        abs(4 * quarter + search.whole.analytic) <= search.whole.bound + _FIT * search.whole.gap
    )


def _rearrangements(search: EntrySearch) -> Iterator[tuple[Cause, Undo]]:
    group = search.group
    shape, outputs = group.x.shape, group.evaluator.outputs
    mirror_in = np.resize([1.0, -1.0] if group.width == 2 else [1.0], search.direction.size)
    mirror_out = np.ones(outputs.size)
    for array, span in zip(outputs.arrays, outputs.spans, strict=True):
        if np.issubdtype(array.dtype, np.complexfloating):
            mirror_out[span][1::2] = -1
    if group.width == 2:
        yield Cause.MISSING_CONJUGATE, lambda v, w: (v * mirror_in, w)
    if (mirror_out < 0).any():
        yield Cause.MISSING_CONJUGATE, lambda v, w: (v, w * mirror_out)
        yield Cause.MISSING_CONJUGATE, lambda v, w: (v * mirror_in, w * mirror_out)
    if len(shape) >= 2 and min(shape[-2:]) > 1:
        order = (
            np.arange(search.direction.size).reshape(*shape, group.width).swapaxes(-2, -3).ravel()
        )
        yield Cause.TRANSPOSED, lambda v, w: (v[order], w)
    if outputs.size == search.direction.size > 1:  # The Jacobian, where its transpose belongs.
        yield Cause.TRANSPOSED, lambda v, w: (w, v.astype(np.float64))


def _undoes(search: EntrySearch, undo: Undo) -> bool:
    direction = search.redrawn()
    found = search.compare(direction)
    mended = search.claimed(*undo(direction, search.weights))
    return bool(
        found.gap > found.bound and abs(mended - found.numeric) <= found.bound + _FIT * found.gap
    )
