"""A leaf with no derivative in some entries: find one of them, and judge the rest."""

import numpy as np

from jgradcheck._report.results import Cause
from jgradcheck._study.bench import NUDGE
from jgradcheck._study.finding import Evidence, Finding, Outcome
from jgradcheck._study.search import Search, part, rough_entry
from jgradcheck._study.summary import non_finite, summarise
from jgradcheck._study.trial import Trial, measure
from jgradcheck._verdict.comparison import norm
from jgradcheck._verdict.tolerance import RESOLVED

_WIDER_NUDGE = 64  # A smooth derivative changes this many times more; a jump changes no more.
_MASKING_ROUNDS = 3  # Kinks that autodiff does not show are found and set aside one at a time.
_HALF_PRECISION = 2.0**-11


def is_rough(trial: Trial) -> bool:
    probe = trial.rough_probe()
    if probe is None:
        return _jumping(trial) is not None
    if trial.view.noise < _HALF_PRECISION or probe.slopes.undefined.any():
        return True
    # Half precision cannot tell a kink from one that is a step away, and a few always are.
    return bool(probe.slopes.rough.mean() > RESOLVED)


def study_rough(trial: Trial) -> Finding:
    """Undecided, unless an entry that does have a derivative is wrong."""
    view = trial.view
    rough = found = _locate(trial)
    mask = np.ones(view.relative.size, bool)
    if view.bench.reverse:
        if (jumps := _jumping(trial)) is not None:
            mask = ~jumps
        spoilt = mask & ~np.isfinite(view.gradient(view.bench.weights)) & (view.relative > 0)
        if spoilt.any() and not is_rough(alone := measure(view, spoilt)) and not alone.finite:
            return non_finite(alone)
        mask &= ~spoilt
    for _ in range(_MASKING_ROUNDS):
        assert found.evidence is not None
        mask[found.evidence.entry] = False
        if (wrong := _wrong_beside(trial)) is not None or not mask.any():
            return wrong or rough
        trial = measure(view, mask.copy())
        if trial.rough_probe() is None or found.cause is Cause.UNDEFINED:
            break
        found = _locate(trial)
    return _wrong_beside(trial) or rough


def _jumping(trial: Trial) -> np.ndarray | None:
    """The terms of autodiff that jump between neighbouring points, if any do."""
    view, probe = trial.view, trial.probes[0]
    if view.nudge != NUDGE or view.leaf not in view.bench.unsteady:
        return None
    weights, slopes = view.bench.weights, probe.slopes
    # A jump that differences could not have seen is the rounding of a zero gradient.
    least = norm(np.where(slopes.rough, 0.0, weights * slopes.bar))
    near = view.jitter(probe.direction, weights, NUDGE)
    if norm(near) <= least:
        return None
    far = view.jitter(probe.direction, weights, _WIDER_NUDGE * NUDGE)
    jumps = (near > max(least, view.tolerance.relative * near.max())) & (2 * near > far)
    return jumps if jumps.any() else None


def _wrong_beside(trial: Trial) -> Finding | None:
    view = trial.view
    if not trial.finite or not trial.exceeds(view.tolerance.grey):
        return None
    trial.allow_for_jitter()
    if not trial.exceeds(view.tolerance.grey):
        return None
    probe = trial.worst()
    search = Search(view, probe.direction, probe.weights)
    entry = search.widest_gap()
    if entry is None or not search.confirms(entry):
        return None
    jitter = view.jitter(part(probe.direction, entry, entry + 1), probe.weights, view.nudge)
    if 2 * norm(jitter) > search.entry(entry).gap:
        return None  # Autodiff has no one answer for this entry either.
    return summarise(trial, Outcome.DISAGREES, probe, entry)


def _locate(trial: Trial) -> Finding:
    view = trial.view
    probe, output, cause = trial.rough_probe(), None, Cause.KINK
    if probe is not None:
        kinds = {
            Cause.UNDEFINED: probe.slopes.undefined,
            Cause.JUMP: probe.slopes.jump,
            Cause.KINK: probe.slopes.kink,
            Cause.UNRESOLVED: probe.slopes.blind,
        }
        cause = next(cause for cause, found in kinds.items() if found.any())
        output = int(np.argmax(kinds[cause]))
        entry = rough_entry(view, probe.direction, output)
    else:
        probe = trial.probes[0]
        entry = int(np.argmax(view.jitter(probe.direction, view.bench.weights, NUDGE)))
        if not view.bench.reverse:  # The terms are the outputs'.
            output, entry = entry, int(np.argmax(probe.direction != 0))
    evidence = Evidence(probe.direction, view.bench.weights, entry, output)
    return Finding(
        Outcome.ROUGH, cause=cause, curve=trial.curve, bench=view.bench, evidence=evidence
    )
