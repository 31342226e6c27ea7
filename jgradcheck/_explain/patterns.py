"""Name the mistake, where the error of the claimed derivative fits a known pattern.

A hint sends the user looking for something, so each one is given only if the measurements fit it,
and if the program contains the thing to look for.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from jgradcheck._explain import training_step
from jgradcheck._explain.fault_search import FaultSearch
from jgradcheck._explain.triangles import unread_triangle
from jgradcheck._explain.wording import Wording
from jgradcheck._judge.thresholds import NOISE_SAFETY_FACTOR
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.probe import Probe
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.dataflow import Dataflow
from jgradcheck._program.analyses.forensics import lengths_of_sums
from jgradcheck._report.results import Cause

_FIT = 1 / 16  # A pattern fits if no more than this share of the gap remains unexplained.
# A pattern must fit along this many new directions. Along one, it fits by chance once in 16 times.
_CONFIRMATIONS = 3

# Undoes one kind of mistake. Given a direction and weights, it returns those for which a derivative
# with that mistake gives the true slope.
Undo = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

NO_PATTERN = "The error fits no known pattern."
_SENTENCES = {
    Cause.MISSING_CONJUGATE: "It is right but for a missing conjugate. In JAX the gradient of "
    "|z|^2 is 2 conj(z), and a holomorphic rule multiplies by f'(z) as it is.",
    Cause.TRANSPOSED: "It is right but for a transpose: look for swapped axes in {rule}.",
    Cause.FLIPPED_SIGN: "Equal size, opposite sign: look for a missing minus in {rule}.",
}
_WITHOUT_A_RULE = {
    Cause.TRANSPOSED: "It is right but for a transpose.",
    Cause.FLIPPED_SIGN: "Equal size, opposite sign.",
}
_NOT_LINEAR = (
    "{Claim}'s answer is not proportional to the {seed} that it is given. Look for code that "
    "ignores the {seed}, or clips it."
)
_STRAIGHT_THROUGH = (
    "The function is flat here and {claim} is not, as with a straight-through estimator."
)
_DECLARE_IT = (
    " If that is meant, list its rule or stop in `intended`, or pass the function that it stands "
    "for as `surrogate`."
)


def recognise(
    judged: Judged, search: FaultSearch, wrong: Mapping[int, Comparison], *, linear: bool
) -> tuple[Cause | None, str]:
    """The cause of a wrong formula, and a sentence about it.

    Args:
        judged: The leaf.
        search: Measures along the direction in which it is wrong.
        wrong: By position, the entries that were measured alone and are wrong.
        linear: The result of `is_linear`.
    """
    subcheck, flow = judged.subcheck, search.group.flow
    if subcheck.evaluators.traces is None:  # We cannot see what the function holds.
        flow = replace(flow, rule=True, stop=True)
    wording = Wording.of(subcheck.base)

    def named(cause: Cause) -> tuple[Cause, str]:
        sentences = _SENTENCES if flow.rule else _SENTENCES | _WITHOUT_A_RULE
        return cause, wording.fill(sentences[cause])

    if not linear:
        seed = "cotangent" if search.group.evaluator.reverse else "tangent"
        return None, wording.fill(_NOT_LINEAR, seed=seed)
    if cause := rearrangement(search):
        return named(cause)
    is_argument = subcheck.whole and judged.leaf < len(subcheck.base.xs)
    path = subcheck.base.paths[judged.leaf] if is_argument else None
    if sentence := unread_triangle(search, path, wording):
        return None, sentence
    analytic, numeric, bound, gap = (
        np.array([getattr(c, name) for c in wrong.values()])
        for name in ("analytic", "numeric", "bound", "gap")
    )

    def fits(predicted: np.ndarray) -> bool:
        # Beside a claim near zero the gap is the whole slope, and any small factor would fit that.
        allowed = bound + _FIT * np.minimum(gap, np.abs(predicted))
        return bool((np.abs(analytic - predicted) <= allowed).all() & (gap > bound).all())

    if not analytic.any():
        return Cause.ZERO, wording.fill(_zero_sentence(flow, wording))
    if not wording.compared_with and _is_straight_through(search, flow):
        advice = _DECLARE_IT if wording.takes_options else ""
        return Cause.STRAIGHT_THROUGH, wording.fill(_STRAIGHT_THROUGH + advice)
    if (np.abs(numeric) <= bound).all() and (gap > bound).all():
        return None, NO_PATTERN  # Every factor and every sign fits a slope of zero.
    if fits(-numeric):
        return named(Cause.FLIPPED_SIGN)
    factor = analytic @ numeric / (numeric @ numeric) if numeric.any() else 0.0
    # Any one entry is off by some factor, so it takes two entries to make that a pattern.
    if len({i // search.group.width for i in wrong}) > 1 and factor and fits(factor * numeric):
        digits = 3 + max(0, int(-np.log10(abs(factor - 1) or 1)))
        sentence = f"{{Claim}} is {float(f'{factor:.{digits}g}'):.15g} times {{truth}}."
        if flow.rule:
            sentence += " " + _hint_for_factor(judged, fits, numeric, factor)
        return Cause.CONSTANT_FACTOR, wording.fill(sentence)
    return None, NO_PATTERN


def _zero_sentence(flow: Dataflow, wording: Wording) -> str:
    """For a claimed derivative of zero. It lists those causes that the program could have."""
    is_autodiff = not wording.supplied_by
    causes = {
        "a stop_gradient": is_autodiff and flow.stop,
        "a mask or a branch that returns a constant": is_autodiff and flow.stepped,
        "a term that {rule} leaves out": flow.rule,
    }
    hint = ", or for ".join(cause for cause, is_possible in causes.items() if is_possible)
    return "{Claim} gives zero here, though {truth} is not zero." + (
        f" Look for {hint}." if hint else ""
    )


def _hint_for_factor(
    judged: Judged, fits: Callable[[np.ndarray], bool], numeric: np.ndarray, factor: float
) -> str:
    """A mean and a sum differ by the number of terms, so the factor must be such a number."""
    traces, is_supplied = judged.subcheck.evaluators.traces, judged.subcheck.base.claim.author
    for ratio, sentence in training_step.mistakes_by_factor(judged, factor) if is_supplied else ():
        if math.isclose(factor, ratio, rel_tol=_FIT / max(ratio, 1 / ratio)):
            return sentence
    lengths = lengths_of_sums(traces.primal) | lengths_of_sums(traces.derivative) if traces else {1}
    for length in sorted(lengths - {0, 1}):
        ratio = length if factor > 1 else 1 / length
        if math.isclose(factor, ratio, rel_tol=_FIT / length) and fits(ratio * numeric):
            mistake = "a sum in place of a mean" if factor > 1 else "a mean in place of a sum"
            return f"The function has a sum of {length:,} terms, so look for {mistake}."
    return "Look for a missing or extra scale."


def _is_straight_through(search: FaultSearch, flow: Dataflow) -> bool:
    """Whether the function is constant around the point, and a rule or a stop gives it a slope.

    A slope of zero is not enough. `x * abs(x)` has one at zero, but is not constant there.
    """
    group = search.group
    is_overridden = flow.rule or flow.stop
    if not (flow.stepped and is_overridden and abs(search.whole.numeric) <= search.whole.bound):
        return False
    probe = Probe.along(group, search.direction, search.weights)
    reading = probe.measure(group.all_steps)
    slope, bend = probe.central(reading.step)
    return max(abs(slope), bend) <= NOISE_SAFETY_FACTOR * reading.comparison.bound


def rearrangement(search: FaultSearch) -> Cause | None:
    """The conjugate or transpose that would make the claimed derivative right, if there is one."""
    for cause, undo in _rearrangements(search):
        if all(_undoes(search, undo) for _ in range(_CONFIRMATIONS)):
            return cause
    return None


def is_linear(search: FaultSearch) -> bool:
    """Whether the claimed derivative is proportional to its cotangent or tangent, as it must be."""
    group, direction, weights = search.group, search.direction, search.weights
    # We divide by a power of two, because that scales a linear rule's answer exactly in any dtype.
    seeds = (direction, weights / -4) if group.evaluator.reverse else (direction / -4, weights)
    quarter = search.claimed(*seeds)
    return bool(
        abs(4 * quarter + search.whole.analytic) <= search.whole.bound + _FIT * search.whole.gap
    )


def _rearrangements(search: FaultSearch) -> Iterator[tuple[Cause, Undo]]:
    """The conjugates and transposes that the shapes and dtypes allow, each with its undoing."""
    group = search.group
    shape, outputs = group.x.shape, group.evaluator.outputs
    mirror_in = np.tile([1.0, -1.0][: group.width], group.x.size)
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
    if outputs.size == search.direction.size > 1:
        # The rule may apply the Jacobian where it should apply its transpose.
        yield Cause.TRANSPOSED, lambda v, w: (w, v.astype(np.float64))


def _undoes(search: FaultSearch, undo: Undo) -> bool:
    """Whether the claim is wrong along a new direction, and right once the mistake is undone."""
    direction = search.redrawn()
    found = search.compare(direction)
    mended = search.claimed(*undo(direction, search.weights))
    return bool(
        found.gap > found.bound and abs(mended - found.numeric) <= found.bound + _FIT * found.gap
    )
