"""Screen for the points where a function departs from a plain version, in value or gradient.

As in `compare`, the plain version's values and its autodiff are taken to be right. But the search
goes to points that its author never thought of. Where the plain version overflows, has a kink or
loses its digits, it has no answer to give, and the point is no find.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from jgradcheck._explore.clock import Clock
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.screening import (
    MIN_GAP_IN_BOUNDS,
    Classification,
    MeasuredNoise,
    Readings,
    ScreenTolerances,
    Symptom,
    classify,
    is_pole,
)
from jgradcheck._explore.space import Points
from jgradcheck._explore.subject import SearchSubject


class ComparingScreen(Screen):
    """A screen of the function that runs a screen of the plain version at the same points."""

    def __init__(
        self,
        plain: Screen,
        subject: SearchSubject,
        batch: int,
        trip_limit: int | None,
        clock: Clock,
    ) -> None:
        super().__init__(subject, batch, trip_limit, clock)
        self.plain = plain

    @cached_property
    def tolerances(self) -> ScreenTolerances:
        ours, theirs = self.own_tolerances(), self.plain.tolerances
        return replace(
            ours,
            noise=max(ours.noise, theirs.noise),
            gap=max(ours.gap, theirs.gap),
            forward_gap=max(ours.forward_gap, theirs.forward_gap),
        )

    def classify_along(
        self,
        points: Points,
        directions: list[Points],
        weights: Points | None,
        tolerances: ScreenTolerances,
        *,
        measure_noise: bool = True,
    ) -> Classification:
        weights = weights or self.repeated_weights(len(points[0]))
        ours, theirs = (side.read(points, directions, weights) for side in (self, self.plain))
        intended, none = bool(self.space.options.intended), MeasuredNoise.zeros(len(points[0]))
        first = _departures(ours, theirs, tolerances, (none, none), intended)
        gaps = np.flatnonzero(first.symptoms == Symptom.GAP)
        if not (measure_noise and len(gaps)):
            return first
        rows = self.rows(points, directions, weights)
        noises = self.noise(rows, gaps), self.plain.noise(rows, gaps)
        return _departures(ours, theirs, tolerances, noises, intended)


def _departures(
    ours: Readings,
    theirs: Readings,
    tolerances: ScreenTolerances,
    noises: tuple[MeasuredNoise, MeasuredNoise],
    intended: bool,
) -> Classification:
    """Classify points by the readings of the function and of the plain version.

    With `intended` the plain version gives only the values, and differences judge the gradient.
    """
    own, plain = classify(ours, tolerances, noises[0]), classify(theirs, tolerances, noises[1])
    answers = ours.ended & theirs.defined & ~is_pole(theirs.sums)

    # Each output is measured against its own size, but no less than that of a typical one.
    typical = np.sqrt(np.mean(theirs.values**2, axis=1, keepdims=True))
    sizes = np.maximum(np.abs(theirs.values), typical)
    gaps = np.nan_to_num(np.abs(ours.values - theirs.values), nan=np.inf, posinf=np.inf)
    noise = MIN_GAP_IN_BOUNDS * (noises[0].values * ours.defined + noises[1].values)
    differs = gaps > tolerances.forward_gap * sizes + np.nan_to_num(noise, posinf=np.inf)[:, None]
    value_gap = np.where(differs, np.fmin(gaps / sizes, 1.0), 0.0).max(axis=1, initial=0)
    value_gap += (ours.forward_gap > tolerances.forward_gap) * ours.defined * ours.forward_gap

    gaps = np.abs(ours.analytic - theirs.analytic)
    noise = MIN_GAP_IN_BOUNDS * (noises[0].slopes + noises[1].slopes)
    differs = gaps > tolerances.gap * theirs.size + noise
    slope_gap = np.where(differs, gaps / np.maximum(ours.size, theirs.size), 0.0).max(axis=1)
    # At a kink, two versions may choose different slopes, and neither is wrong.
    has_slope = plain.smooth & np.isfinite(theirs.analytic).all(axis=1) & ~theirs.has_nan
    if intended:
        slope_gap, has_slope = own.scores * (own.symptoms == Symptom.GAP), own.smooth

    not_finite = ours.has_nan | ~np.isfinite(ours.analytic).all(axis=1)
    ranked = [
        (Symptom.SKIPPED, ~answers, 0.0),
        (Symptom.GAP, value_gap > 0, value_gap),
        (Symptom.SKIPPED, ~(has_slope & ours.defined), 0.0),
        (Symptom.NOT_FINITE, not_finite, 1.0),
        (Symptom.GAP, slope_gap > 0, slope_gap),
        (Symptom.ROUNDING, own.symptoms == Symptom.ROUNDING, own.scores),
    ]
    symptoms, conditions, scores = zip(*ranked, strict=True)
    return replace(
        own,
        symptoms=np.select(conditions, symptoms, Symptom.AGREES),
        scores=np.minimum(np.select(conditions, scores), 1.0),
    )
