"""Name the mistake, where autodiff's error fits a known pattern."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jgradcheck._explain.triangles import unread_triangle
from jgradcheck._measure.search import Search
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
    search: Search, wrong: Mapping[int, Comparison], path: str | None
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
    analytic, numeric, bar, gap = (
        np.array([getattr(c, name) for c in wrong.values()])
        for name in ("analytic", "numeric", "bar", "gap")
    )

    def fits(predicted: np.ndarray) -> bool:
        return bool((np.abs(analytic - predicted) <= bar + _FIT * gap).all() & (gap > bar).all())

    if not analytic.any():
        return Cause.ZERO, (
            "Autodiff gives zero where the function does change: look for a stop_gradient, "
            "a mask, or a term that the rule leaves out."
        )
    if search.view.path.stepped and abs(search.whole.numeric) <= search.whole.bar:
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
    if len({i // search.view.width for i in wrong}) > 1 and factor and fits(factor * numeric):
        digits = 3 + max(0, int(-np.log10(abs(factor - 1) or 1)))
        return Cause.CONSTANT_FACTOR, (
            f"Autodiff is {factor:.{digits}g} times the true derivative: look for a missing or "
            "extra scale, or a mean in place of a sum."
        )
    return None, "The error fits no known pattern."


def rearrangement(search: Search) -> Cause | None:
    """The conjugate or transpose that would make autodiff right, if there is one."""
    for cause, undo in _rearrangements(search):
        if all(_undoes(search, undo) for _ in range(_CONFIRMATIONS)):
            return cause
    return None


def _is_linear(search: Search) -> bool:
    view, direction, weights = search.view, search.direction, search.weights
    # A power of two scales a linear rule's answer exactly, in any dtype.
    seeds = (direction, weights / -4) if view.reverse else (direction / -4, weights)
    quarter = view.terms(*seeds).sum()
    return bool(
        abs(4 * quarter + search.whole.analytic) <= search.whole.bar + _FIT * search.whole.gap
    )


def _rearrangements(search: Search) -> Iterator[tuple[Cause, Undo]]:
    view = search.view
    shape, outputs = view.x.shape, view.outputs
    mirror_in = np.resize([1.0, -1.0] if view.width == 2 else [1.0], view.relative.size)
    mirror_out = np.ones(outputs.size)
    for array, span in zip(outputs.arrays, outputs.spans, strict=True):
        if np.issubdtype(array.dtype, np.complexfloating):
            mirror_out[span][1::2] = -1
    if view.width == 2:
        yield Cause.MISSING_CONJUGATE, lambda v, w: (v * mirror_in, w)
    if (mirror_out < 0).any():
        yield Cause.MISSING_CONJUGATE, lambda v, w: (v, w * mirror_out)
        yield Cause.MISSING_CONJUGATE, lambda v, w: (v * mirror_in, w * mirror_out)
    if len(shape) >= 2 and min(shape[-2:]) > 1:
        order = np.arange(view.relative.size).reshape(*shape, view.width).swapaxes(-2, -3).ravel()
        yield Cause.TRANSPOSED, lambda v, w: (v[order], w)
    if outputs.size == view.relative.size > 1:  # The Jacobian, where its transpose belongs.
        yield Cause.TRANSPOSED, lambda v, w: (w, v.astype(np.float64))


def _undoes(search: Search, undo: Undo) -> bool:
    view, weights = search.view, search.weights
    direction = view.draw(np.abs(search.direction))
    found = search.compare(direction)
    mended = view.terms(*undo(direction, weights)).sum()
    return bool(
        found.gap > found.bar and abs(mended - found.numeric) <= found.bar + _FIT * found.gap
    )
