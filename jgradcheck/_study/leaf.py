"""Is the mathematics right? One leaf on one evaluator: a quick look, and a closer one if needed."""

from dataclasses import replace

import numpy as np

from jgradcheck._study.bench import NUDGE
from jgradcheck._study.finding import Finding, Outcome
from jgradcheck._study.rough import is_rough, study_rough
from jgradcheck._study.search import Search
from jgradcheck._study.summary import non_finite, summarise
from jgradcheck._study.trial import Probe, Trial, measure
from jgradcheck._study.view import View
from jgradcheck._verdict.tolerance import CLEAN, GREY


def study(view: View) -> Finding:
    trial = measure(view)
    if is_rough(trial):
        return study_rough(trial)
    return _study_smooth(trial) if trial.finite else non_finite(trial)


def _study_smooth(trial: Trial) -> Finding:
    tolerance = trial.view.tolerance
    if trial.exceeds(tolerance.grey):
        trial.allow_for_jitter()
    if trial.exceeds(tolerance.grey):
        return summarise(trial, Outcome.DISAGREES, trial.worst())
    if (found := _lone_defect(trial)) is not None:
        return found
    if trial.strays(tolerance.relative * CLEAN) or not (trial.resolved or trial.view.exact):
        tried = _widest(trial)
        trial.repeat()
        if _widest(trial) is not tried and (found := _lone_defect(trial)) is not None:
            return found
    if trial.strays(tolerance.relative) or trial.view.nudge != NUDGE:
        trial.allow_for_jitter()
    if trial.exceeds(tolerance.grey):
        return summarise(trial, Outcome.DISAGREES, trial.worst())
    if trial.strays(tolerance.relative):
        grey = summarise(trial, Outcome.GREY, trial.worst())
        return replace(grey, excused=not trial.exceeds(tolerance.relative))
    if trial.resolved:
        return summarise(trial, Outcome.AGREES)
    if not trial.is_noise():
        return summarise(trial, Outcome.UNRESOLVED)
    # A zero gradient has no scale of its own. In float64 its bar is beyond any user's notice.
    outcome = Outcome.AGREES if trial.view.exact else Outcome.UNRESOLVED
    return replace(summarise(trial, outcome), zero=True, error=0.0, sensitivity=np.inf)


def _widest(trial: Trial) -> Probe:
    return max((p for p in trial.probes if p.kind != "aligned"), key=lambda p: p.comparison.error)


def _lone_defect(trial: Trial) -> Finding | None:
    """A gap within the tolerance of a large leaf may still come from one very wrong entry."""
    view = trial.view
    probe = _widest(trial)
    found = probe.comparison
    least = GREY * view.tolerance.relative * found.size / np.sqrt(probe.direction.size)
    if found.gap <= found.bar + max(least, view.tolerance.constants * found.curvature):
        return None
    search = Search(view, probe.direction, probe.weights)
    entry = search.widest_gap(least)
    if entry is None or not search.confirms(entry):
        return None
    return summarise(trial, Outcome.DISAGREES, probe, entry)
