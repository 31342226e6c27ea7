"""A leaf that has no derivative in some entries: find one of those, and measure the rest."""

from collections.abc import Iterator

import numpy as np

from jgradcheck._evaluate.evaluator import NUDGE
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._judge.differences import Effort, Kind, Location
from jgradcheck._judge.evidence import Singularity
from jgradcheck._judge.thresholds import MAX_SHARE_OF_HALF_PRECISION_KINKS
from jgradcheck._measure.group import Group
from jgradcheck._measure.noise import WIDER_NUDGE
from jgradcheck._measure.output_survey import OutputSurvey
from jgradcheck._measure.search import widest_entry
from jgradcheck._numerics.arrays import norm, only
from jgradcheck._numerics.bisection import bisect
from jgradcheck._numerics.dataflow import FLOAT16
from jgradcheck._report.results import Cause

# Kinks that the gradient does not show are found one at a time. We leave out up to this many.
_MAX_KINKS_LEFT_OUT = 3


def is_nondifferentiable(survey: OutputSurvey) -> bool:
    reading = survey.nondifferentiable_reading()
    if reading is None:
        return _jumping_terms(survey) is not None
    if survey.group.roundoff < FLOAT16 or reading.slopes.undefined.any():
        return True
    return bool(reading.slopes.nondifferentiable.mean() > MAX_SHARE_OF_HALF_PRECISION_KINKS)


def singularity(survey: OutputSurvey) -> Singularity:
    group, evaluator = survey.group, survey.evaluator
    found, moves = _locate(survey), group.scale(Kind.RELATIVE) > 0
    smooth = np.ones(moves.size, bool)
    if evaluator.reverse:
        if (jumps := _jumping_terms(survey)) is not None:
            smooth = ~jumps
        non_finite = smooth & moves & ~np.isfinite(evaluator.derivative(group.leaf))
        alone = _masked(group, non_finite) if non_finite.any() else None
        if alone and not is_nondifferentiable(alone) and not alone.differences().is_finite:
            return Singularity(found.cause, alone.location(), non_finite_entry=True)
        smooth &= ~non_finite

    for rest in _with_kinks_left_out(survey, smooth, found):
        differences = rest.differences()
        if differences.is_finite and differences.is_plainly_wrong:
            entry = widest_entry(group, rest.location())
            if entry and entry.is_wrong(group.tolerance):
                return Singularity(found.cause, found.location, wrong_entry=entry)
    return found


def _masked(group: Group, mask: np.ndarray) -> OutputSurvey:
    survey = OutputSurvey(group, mask.copy())
    survey.measure(Effort.CAREFUL)
    return survey


def _with_kinks_left_out(
    survey: OutputSurvey, smooth: np.ndarray, found: Singularity
) -> Iterator[OutputSurvey]:
    """`survey`, and then new ones, each of which leaves out one more entry with no derivative."""
    yield survey
    for _ in range(_MAX_KINKS_LEFT_OUT):
        smooth[found.location.entry] = False
        if not smooth.any():
            return
        yield (survey := _masked(survey.group, smooth))
        if survey.nondifferentiable_reading() is None or found.cause is Cause.UNDEFINED:
            return
        found = _locate(survey)


def _jumping_terms(survey: OutputSurvey) -> np.ndarray | None:
    """A mask of the claimed slope's terms that jump between neighbouring points, if any do."""
    group, noise, first = survey.group, survey.group.derivative_noise, survey.readings[0]
    if not noise.may_jump:
        return None
    vector, weights, slopes = first.probe.vector, survey.evaluator.weights, first.slopes
    # A jump that differences could not have seen is only the rounding of a zero gradient.
    visible = norm(np.where(slopes.nondifferentiable, 0.0, weights * slopes.bound))
    near = noise.term_ranges(vector, weights, NUDGE)
    if norm(near) <= visible:
        return None
    far = noise.term_ranges(vector, weights, WIDER_NUDGE)
    same_at_both_distances = (2 * near > far) & (2 * far > near)
    significant = near > max(visible, group.tolerance.relative * near.max())
    terms = survey.evaluator.terms(group.leaf, vector, weights)
    only_bends = near <= group.tolerance.max_smooth_bend * np.abs(terms)
    jumps = significant & same_at_both_distances & ~only_bends
    return jumps if jumps.any() else None


def _locate(survey: OutputSurvey) -> Singularity:
    group, weights = survey.group, survey.evaluator.weights
    if (reading := survey.nondifferentiable_reading()) is None:  # Only the gradient shows the kink.
        vector = survey.readings[0].probe.vector
        term = int(np.argmax(group.derivative_noise.term_ranges(vector, weights, NUDGE)))
        if survey.evaluator.reverse:
            return Singularity(Cause.KINK, Location(vector, weights, entry=term))
        return Singularity(Cause.KINK, Location(vector, weights, int(np.argmax(vector != 0)), term))
    masks = {
        Cause.UNDEFINED: reading.slopes.undefined,
        Cause.JUMP: reading.slopes.jump,
        Cause.KINK: reading.slopes.kink,
        Cause.UNRESOLVED: reading.slopes.too_fast,
    }
    cause = next(cause for cause, mask in masks.items() if mask.any())
    vector, output = reading.probe.vector, int(np.argmax(masks[cause]))
    entry = _entry_behind(group, vector, output)
    return Singularity(cause, Location(vector, weights, entry, output))


def _entry_behind(group: Group, vector: np.ndarray, output: int) -> int:
    """An entry that takes away an output's derivative, alone or with its neighbours."""
    if np.isnan(group.evaluator.base[output]):  # It is undefined wherever any entry goes.
        same_shape = group.evaluator.outputs.size == vector.size
        return output if same_shape else int(np.argmax(np.isnan(vector)))

    def lacks_derivative(positions: range) -> float:
        values = group.values(Direction.of(group.leaf, only(vector, positions)), group.quick_steps)
        found = group.slope_of_output(group.quick_steps, values, output)
        return 0.0 if found.nondifferentiable[0] else -1.0

    part = next(bisect(range(vector.size), lacks_derivative))
    return part.start + int(np.argmax(vector[part.start : part.stop] != 0))
