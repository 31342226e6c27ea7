"""A leaf with no derivative in some entries: find one of them, and measure the rest."""

from collections.abc import Iterator

import numpy as np

from jgradcheck._evaluate.evaluator import NUDGE
from jgradcheck._judge.evidence import Roughness
from jgradcheck._judge.thresholds import MAX_SENSITIVITY_FOR_PASS
from jgradcheck._judge.verdict import is_plainly_wrong, is_wrong_entry
from jgradcheck._measure.probes import Probes
from jgradcheck._measure.search import rough_entry, widest_entry
from jgradcheck._measure.view import WIDER_NUDGE, Location
from jgradcheck._numerics.comparison import norm
from jgradcheck._numerics.dataflow import FLOAT16
from jgradcheck._report.results import Cause

_MASKING_ROUNDS = 3  # Kinks that autodiff does not show are found and set aside one at a time.


def is_rough(probes: Probes) -> bool:
    probe = probes.rough_probe()
    if probe is None:
        return _jumping(probes) is not None
    if probes.view.noise < FLOAT16 or probe.slopes.undefined.any():
        return True
    # Half precision cannot tell a kink from one that is a step away, and a few always are.
    return bool(probe.slopes.rough.mean() > MAX_SENSITIVITY_FOR_PASS)


def roughness(probes: Probes) -> tuple[Roughness, Location]:
    """Why there is no derivative, and whether an entry that does have one is wrong."""
    view = probes.view
    cause, location = _locate(probes)
    smooth = np.ones(view.relative.size, bool)
    if view.reverse:
        if (jumps := _jumping(probes)) is not None:
            smooth = ~jumps
        finite = np.isfinite(view.gradient(view.evaluator.weights))
        non_finite = smooth & ~finite & (view.relative > 0)
        if (
            non_finite.any()
            and not is_rough(alone := Probes(view, non_finite))
            and not alone.finite
        ):
            return Roughness(cause, non_finite_entry=True), alone.location()
        smooth &= ~non_finite

    for rest in _with_kinks_set_aside(probes, smooth, cause, location):
        if rest.finite and is_plainly_wrong(rest.differences()):
            found = widest_entry(view, rest.location())
            if found and is_wrong_entry(found[0], view.tolerance):
                return Roughness(cause, wrong_entry=found[0]), found[1]
    return Roughness(cause), location


def _with_kinks_set_aside(
    probes: Probes, smooth: np.ndarray, cause: Cause, location: Location
) -> Iterator[Probes]:
    """`probes`, and then new ones that leave out one more rough entry each."""
    yield probes
    for _ in range(_MASKING_ROUNDS):
        smooth[location.entry] = False
        if not smooth.any():
            return
        yield (probes := Probes(probes.view, smooth.copy()))
        if probes.rough_probe() is None or cause is Cause.UNDEFINED:
            return
        cause, location = _locate(probes)


def _jumping(probes: Probes) -> np.ndarray | None:
    """The terms of autodiff that jump between neighbouring points, if any do."""
    view, probe = probes.view, probes.made[0]
    if view.nudge != NUDGE or view.leaf not in view.evaluator.unsteady:
        return None
    weights, slopes = view.evaluator.weights, probe.slopes
    # A jump that differences could not have seen is the rounding of a zero gradient.
    least = norm(np.where(slopes.rough, 0.0, weights * slopes.bar))
    near = view.spread(probe.direction, weights, NUDGE)
    if norm(near) <= least:
        return None
    far = view.spread(probe.direction, weights, WIDER_NUDGE)
    same_at_both_distances = (2 * near > far) & (2 * far > near)
    jumps = (near > max(least, view.tolerance.relative * near.max())) & same_at_both_distances
    seams = near <= view.tolerance.seam * np.abs(view.terms(probe.direction, weights))
    jumps &= ~seams
    return jumps if jumps.any() else None


def _locate(probes: Probes) -> tuple[Cause, Location]:
    view, weights = probes.view, probes.view.evaluator.weights
    if (probe := probes.rough_probe()) is None:  # Only autodiff's jump shows the kink.
        direction = probes.made[0].direction
        term = int(np.argmax(view.spread(direction, weights, NUDGE)))
        if view.reverse:
            return Cause.KINK, Location(direction, weights, entry=term)
        return Cause.KINK, Location(direction, weights, int(np.argmax(direction != 0)), term)
    kinds = {
        Cause.UNDEFINED: probe.slopes.undefined,
        Cause.JUMP: probe.slopes.jump,
        Cause.KINK: probe.slopes.kink,
        Cause.UNRESOLVED: probe.slopes.too_fast,
    }
    cause = next(cause for cause, found in kinds.items() if found.any())
    output = int(np.argmax(kinds[cause]))
    entry = rough_entry(view, probe.direction, output)
    return cause, Location(probe.direction, weights, entry, output)
