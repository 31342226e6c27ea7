"""The judge's `SlopeEvidence`, for a leaf that is measured alone and for one in a group."""

from dataclasses import replace
from functools import cached_property

from jgradcheck._evaluate.evaluator import NUDGE
from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.differences import Differences, Effort, EntryGap, Kind, Location
from jgradcheck._judge.evidence import Singularity
from jgradcheck._measure import entries, singularities
from jgradcheck._measure.coarse import CoarseScreen, CoarseSlope
from jgradcheck._measure.group import Group
from jgradcheck._measure.group_measurement import GroupMeasurement
from jgradcheck._measure.noise import relative_scatter
from jgradcheck._measure.output_survey import OutputSurvey
from jgradcheck._measure.probe import Probe, Reading
from jgradcheck._measure.search import widest_entry
from jgradcheck._measure.sum_survey import share_size, with_whole_gap
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._problem.vectors import to_vector


class SlopesAlone:
    """It keeps one survey, which each call of `differences` extends or repeats."""

    def __init__(self, group: Group) -> None:
        self._survey = OutputSurvey(group)

    def differences(self, effort: Effort) -> Differences:
        found = self._survey.measure(effort)
        vars(self).pop("_dominant_entry", None)  # It belonged to the earlier readings.
        return replace(found, nondifferentiable=singularities.is_nondifferentiable(self._survey))

    def claims_zero(self) -> bool:
        probe, group = self._survey.aligned.probe, self._survey.group
        # A zero has no rounding for a nudge to stand for, and a nudge may be far beyond its scale.
        # So its slope is noise only if a nudge would not even change the value by that slope.
        of_zeros = probe.vector * (to_vector(group.x) == 0)
        slope = Probe.along(group, of_zeros, probe.weights).total.size if of_zeros.any() else 0.0
        is_unseen = slope * NUDGE <= group.roundoff * group.size_of_sum(probe.weights)
        return is_unseen and group.derivative_noise.is_all_noise(probe.vector, probe.weights)

    def location(self) -> Location:
        return self._survey.location()

    def error_by_step(self) -> tuple[tuple[float, float], ...]:
        return self._survey.aligned.error_by_step(self._survey.aligned.comparison.scale)

    def dominant_entry(self) -> EntryGap | None:
        return self._dominant_entry

    @cached_property
    def _dominant_entry(self) -> EntryGap | None:
        survey, tolerance = self._survey, self._survey.group.tolerance
        reading, found = survey.widest([r for r in survey.readings if not r.probe.is_aligned])
        # A gap below that of one plainly wrong entry among all of them needs no search.
        least = limits.MAX_SMALL_GAP_IN_TOLERANCES * tolerance.relative
        least /= reading.probe.direction.entries**0.5
        if not found.exceeds(least, tolerance.of_curvature):
            return None
        at = Location(reading.probe.vector, reading.probe.weights)
        return widest_entry(survey.group, at, least * found.size)

    def worst_entry(self) -> EntryGap | None:
        return entries.sweep(self._survey.group, self._survey.weights)

    def singularity(self) -> Singularity:
        return singularities.singularity(self._survey)

    def coarse_steps(self, kind: Kind) -> CoarseSlope | None:
        group = self._survey.group
        direction = group.draw(kind, 0, self._survey.weights)
        weights = self._survey.weights_at(limits.STAIRCASE_STEPS[-1], direction)
        return CoarseScreen(Probe(group, direction, weights)).of(group.leaf)


class SlopesInGroup(SlopesAlone):
    """The judge asks for no single entry of such a leaf, only for what its group has shown."""

    def __init__(self, group: Group, measurement: GroupMeasurement) -> None:
        super().__init__(group)
        self._group, self._measurement = group, measurement

    def differences(self, effort: Effort) -> Differences:
        group, measurement = self._group, self._measurement
        kind, careful = measurement.reading.probe.kind, Effort.MEASURED_NOISE in effort
        if measurement.agreed:
            share = self._share(measurement.reading)
            return Differences({kind: share}, group.tolerance, in_group=True)
        measurement = self._measurement = measurement.with_care if careful else measurement
        found = measurement.compare(group.leaves)
        if careful and found.size:
            scatter = limits.NOISE_SAFETY_FACTOR * relative_scatter(group.evaluator, group.leaf)
            found = replace(found, bound=found.bound + scatter * found.size)
        # The step is no good without a derivative, nor if coarse and fine steps give two answers.
        slopes = measurement.reading.slopes
        unusable = bool(slopes.nondifferentiable[0] or slopes.coarse_slope[0] != slopes.slope[0])
        differences = Differences({kind: found}, group.tolerance, effort, in_group=True)
        return replace(differences, nondifferentiable=unusable)

    def _share(self, reading: Reading) -> Comparison:
        probe, leaf = reading.probe, self._group.leaf
        return with_whole_gap(reading, probe.claimed(leaf).slope, share_size(probe, leaf))

    def claims_zero(self) -> bool:
        return self._measurement.weighted_sum.claims_zero

    def location(self) -> Location:
        probe, leaf = self._measurement.reading.probe, self._group.leaf
        size = share_size(probe, leaf) / probe.direction.factors[leaf]
        return Location(probe.direction.vector(leaf), probe.weights, size=size)

    def error_by_step(self) -> tuple[tuple[float, float], ...]:
        reading = self._measurement.plotted
        return reading.error_by_step(self._share(reading).scale)

    def coarse_steps(self, kind: Kind) -> CoarseSlope | None:
        return self._measurement.coarse_screens[kind].of(self._group.leaf)
