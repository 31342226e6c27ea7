"""A trial, summed up as a finding."""

import numpy as np

from jgradcheck._report.results import Cause
from jgradcheck._study.finding import Evidence, Finding, Outcome
from jgradcheck._study.trial import Probe, Trial

# A random direction's gap is within this factor of the aligned one's if the error is uniform.
_UNIFORM = 3


def summarise(
    trial: Trial, outcome: Outcome, probe: Probe | None = None, entry: int | None = None
) -> Finding:
    comparisons = trial.comparisons
    aligned = comparisons["aligned"]
    # The aligned probe measures a uniform error exactly; the others see what it averages away.
    others = [c.gap / c.scale for c in comparisons.values() if c.gap > c.bar]
    uniform = _UNIFORM * aligned.gap / (aligned.scale or 1.0) >= max(others, default=0.0)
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


def non_finite(trial: Trial) -> Finding:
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
