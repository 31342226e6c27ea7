"""Is the mathematics right? One leaf on one evaluator: a quick look, and a closer one if needed."""

from dataclasses import replace

import numpy as np

from jgradcheck._report.results import Cause
from jgradcheck._study.bench import NUDGE
from jgradcheck._study.finding import Evidence, Finding, Outcome
from jgradcheck._study.search import Search, rough_entry
from jgradcheck._study.trial import Probe, Trial
from jgradcheck._study.view import View
from jgradcheck._verdict.comparison import norm
from jgradcheck._verdict.tolerance import CLEAN, RESOLVED

_WIDER_NUDGE = 64  # A smooth derivative changes this many times more; a jump changes no more.
_MASKING_ROUNDS = 3  # Kinks that autodiff does not show are found and set aside one at a time.
_HALF_PRECISION = 2.0**-11


def study(view: View) -> Finding:
    trial = _measured(view)
    if _is_rough(trial) or (view.leaf in view.bench.unsteady and _jumping(trial) is not None):
        return _study_rough(trial)
    if not trial.finite:
        return _study_non_finite(trial)
    return _study_smooth(trial)


def _measured(view: View, mask: np.ndarray | None = None) -> Trial:
    """A trial on the short ladder if that settles the matter, else on the full one."""
    trial = Trial(view, view.short, mask)
    tolerance = view.tolerance
    settled = (
        trial.finite
        and not any(probe.slopes.rough.any() for probe in trial.probes)
        and not trial.strays(tolerance.relative)
        and all(c.bar <= tolerance.relative * c.scale for c in trial.comparisons.values())
    )
    if settled or len(view.short) == len(view.full):
        return trial
    del trial
    return Trial(view, view.full, mask)


def _is_rough(trial: Trial) -> bool:
    probe = trial.rough_probe()
    if probe is None or trial.view.noise < _HALF_PRECISION or probe.slopes.undefined.any():
        return probe is not None
    # Half precision cannot tell a kink from one that is a step away, and a few always are.
    return bool(probe.slopes.rough.mean() > RESOLVED)


def _study_smooth(trial: Trial) -> Finding:
    tolerance = trial.view.tolerance
    if trial.exceeds(tolerance.grey):
        trial.allow_for_jitter()
    if trial.exceeds(tolerance.grey):
        return _finding(trial, Outcome.DISAGREES, trial.worst())
    if trial.strays(tolerance.relative * CLEAN) or not (trial.resolved or trial.view.exact):
        trial.repeat()
    if trial.strays(tolerance.relative):
        trial.allow_for_jitter()
    if trial.exceeds(tolerance.grey):
        return _finding(trial, Outcome.DISAGREES, trial.worst())
    if trial.strays(tolerance.relative):
        grey = _lone_defect(trial) or _finding(trial, Outcome.GREY, trial.worst())
        return replace(grey, excused=not trial.exceeds(tolerance.relative))
    if (found := _lone_defect(trial)) is not None:
        return found
    if trial.resolved:
        return _finding(trial, Outcome.AGREES)
    if not trial.is_noise():
        return _finding(trial, Outcome.UNRESOLVED)
    # A zero gradient has no scale of its own. In float64 its bar is beyond any user's notice.
    outcome = Outcome.AGREES if trial.view.exact else Outcome.UNRESOLVED
    return replace(_finding(trial, outcome), zero=True, error=0.0, sensitivity=np.inf)


def _lone_defect(trial: Trial) -> Finding | None:
    """A gap within the tolerance of a large leaf may still come from one very wrong entry."""
    view = trial.view
    probe = max((p for p in trial.probes if p.kind != "aligned"), key=lambda p: p.comparison.error)
    found = probe.comparison
    least = view.tolerance.grey * found.size / np.sqrt(probe.direction.size)
    if found.gap <= found.bar + max(least, view.tolerance.constants * found.curvature):
        return None
    search = Search(view, probe.direction, probe.weights)
    entry = search.widest_gap(least)
    if entry is None or not search.confirms(entry):
        return None
    return _finding(trial, Outcome.DISAGREES, probe, entry)


def _jumping(trial: Trial) -> np.ndarray | None:
    """The terms of autodiff that jump between neighbouring points, if any do."""
    if trial.view.nudge != NUDGE:
        return None
    probe = trial.probes[0]
    near = trial.jitter(probe, NUDGE)
    if norm(near) <= probe.comparison.bar:
        return None
    jumps = (near > probe.comparison.bar) & (2 * near > trial.jitter(probe, _WIDER_NUDGE * NUDGE))
    return jumps if jumps.any() else None


def _study_non_finite(trial: Trial) -> Finding:
    """The function has a derivative here, and autodiff gives NaN or infinity for it."""
    probe = next(p for p in trial.probes if not np.isfinite(p.comparison.analytic))
    finite = np.isfinite(trial.view.terms(probe.direction, probe.weights))
    position = int(np.argmin(finite))
    if trial.view.bench.reverse:
        evidence = Evidence(
            probe.direction, probe.weights, position, errors=np.where(finite, 0, np.inf)
        )
    else:
        evidence = Evidence(probe.direction, probe.weights, output=position)
    return Finding(
        Outcome.DISAGREES, np.inf, cause=Cause.NON_FINITE, bench=trial.view.bench, evidence=evidence
    )


def _study_rough(trial: Trial) -> Finding:
    """Set the entries with no derivative aside, and fail if another entry is wrong."""
    view = trial.view
    rough = _locate_roughness(trial)
    mask = np.ones(view.relative.size, bool)
    for _ in range(_MASKING_ROUNDS):
        if view.bench.reverse:
            mask &= np.isfinite(view.gradient(trial.weights))
            if (jumps := _jumping(trial)) is not None:
                mask &= ~jumps
        if (wrong := _wrong_beside(trial)) is not None:
            return wrong
        if trial.mask is not None and trial.rough_probe() is None:
            break
        evidence = (rough if trial.mask is None else _locate_roughness(trial)).evidence
        assert evidence is not None and evidence.entry is not None
        mask[evidence.entry] = False
        if not mask.any() or np.isnan(view.evaluator.base).all():
            break
        trial = _measured(view, mask.copy())
    else:
        return _wrong_beside(trial) or rough
    return rough


def _wrong_beside(trial: Trial) -> Finding | None:
    if not trial.finite or not trial.exceeds(trial.view.tolerance.grey):
        return None
    trial.allow_for_jitter()
    if not trial.exceeds(trial.view.tolerance.grey):
        return None
    probe = trial.worst()
    search = Search(trial.view, probe.direction, probe.weights)
    entry = search.widest_gap()
    jumps = _jumping(trial)
    if entry is None or not search.confirms(entry):
        return None
    if jumps is not None and (not trial.view.bench.reverse or jumps[entry]):
        alone = np.where(np.arange(probe.direction.size) == entry, probe.direction, 0)
        gap = search.entry(entry).gap
        if 2 * norm(trial.view.jitter(alone, probe.weights, NUDGE)) > gap:
            return None  # Autodiff has no one answer for this entry either.
    return _finding(trial, Outcome.DISAGREES, probe, entry)


def _locate_roughness(trial: Trial) -> Finding:
    view = trial.view
    probe, entry, output, cause = trial.rough_probe(), None, None, Cause.KINK
    if probe is not None:
        slopes = probe.slopes
        kinds = {
            Cause.UNDEFINED: slopes.undefined,
            Cause.JUMP: slopes.jump,
            Cause.KINK: slopes.kink,
        }
        cause = next(cause for cause, found in kinds.items() if found.any())
        output = int(np.argmax(kinds[cause]))
        entry = rough_entry(view, probe.direction, output)
    else:
        probe = trial.probes[0]
        jitter = trial.jitter(probe, NUDGE)
        if view.bench.reverse:
            entry = int(np.argmax(jitter))
        else:
            output = int(np.argmax(jitter))
            entry = int(np.argmax(probe.direction != 0))
    evidence = Evidence(probe.direction, view.bench.weights, entry, output)
    return Finding(
        Outcome.ROUGH, cause=cause, curve=trial.curve, bench=view.bench, evidence=evidence
    )


def _finding(
    trial: Trial, outcome: Outcome, probe: Probe | None = None, entry: int | None = None
) -> Finding:
    comparisons = trial.comparisons
    aligned = comparisons["aligned"]
    # The aligned probe measures a uniform error exactly; the others see what it averages away.
    others = [c.gap / c.scale for c in comparisons.values() if c.gap > c.bar]
    uniform = 3 * aligned.gap / (aligned.scale or 1.0) >= max(others, default=0.0)
    return Finding(
        outcome,
        error=aligned.error if uniform else max(others),
        sensitivity=trial.sensitivity,
        signal=aligned.scale,
        bar=aligned.bar,
        curve=trial.curve,
        bench=trial.view.bench,
        evidence=Evidence(probe.direction, probe.weights, entry) if probe else None,
    )
