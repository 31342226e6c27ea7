"""Move all the leaves together, and split the group only where it shows trouble.

This is why a check of 400 leaves takes no more evaluations than one of 4. A leaf that ends up in
no group is measured alone afterwards.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from jgradcheck._evaluate import leafwise
from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.evaluators import Evaluators
from jgradcheck._judge.differences import Kind
from jgradcheck._judge.escalation import escalate
from jgradcheck._judge.evidence import Precision
from jgradcheck._judge.groups import GroupOutcome, judge_group
from jgradcheck._measure.group import Group
from jgradcheck._measure.group_measurement import GroupMeasurement
from jgradcheck._measure.noise import relative_scatter
from jgradcheck._measure.plain_shares import PlainShares
from jgradcheck._measure.search import WAYS_TO_SPLIT, suspect_leaves
from jgradcheck._measure.sum_survey import SumSurvey, WeightedSum, allowed_gap
from jgradcheck._numerics.bisection import split
from jgradcheck._numerics.dataflow import FLOAT64

_EVALUATIONS_TO_SPLIT = 2.3  # For each leaf, where all of them differ.
_EVALUATIONS_TO_FAIL = 100  # About what a leaf takes that fails alone.
_LONGEST_USEFUL_STEP = 2.0**-8  # No error bound comes from a longer step.


class Grouping:
    """Measures as many leaves as it can in groups.

    Args:
        evaluators: Those of the problem.
        rtol: The user's.
        affordable: The evaluations that may be spent on failing leaves alone, which says more about
            each than a single difference does.
        plain: Gives the widened evaluator of plain autodiff, if that may find the leaves at fault.
    """

    def __init__(
        self,
        evaluators: Evaluators,
        rtol: float | None,
        affordable: int,
        plain: Callable[[], Evaluator | None],
    ) -> None:
        self._evaluators, self._rtol, self._affordable = evaluators, rtol, affordable
        self._plain = cache(plain)
        own = evaluators.own
        # Summing the outputs first pays off for a single leaf only if it or its outputs are large.
        self._is_large = own.large or own.outputs.size > leafwise.LARGE
        self._fewest = 1 if self._is_large else 2
        self._by_leaf: dict[int, GroupMeasurement] = {}

    def measure(self) -> dict[int, GroupMeasurement]:
        """For each leaf that a group cleared or found to hold its gap: that group's measurement."""
        evaluator = self._evaluators.widened
        if evaluator is None or len(leaves := _in_float64(evaluator)) < self._fewest:
            return {}
        kinked = _at_kinks(evaluator)
        if len(smooth := [leaf for leaf in leaves if leaf not in kinked]) < self._fewest:
            return {}
        weighted_sum = WeightedSum(Group(evaluator, smooth, self._rtol))
        # A large input's gradient comes a few leaves at a time, so we take all we need of each.
        for leaf in evaluator.in_order(smooth):
            for kind in (Kind.ALIGNED, Kind.ABSOLUTE):
                weighted_sum.probe(kind).start_share(leaf)
            if weighted_sum.weights is evaluator.weights:
                evaluator.start_distance(leaf, self._evaluators.own)  # The judge will ask for it.
        strong = {leaf for leaf in smooth if _can_resolve(weighted_sum, leaf)}
        zeros = [leaf for leaf in smooth if leaf not in strong and _claims_zero(weighted_sum, leaf)]
        self._narrow_down(weighted_sum, sorted(strong))
        if zeros:
            of_zeros = WeightedSum(Group(evaluator, zeros, self._rtol), claims_zero=True)
            self._narrow_down(of_zeros, zeros)
        return self._by_leaf

    def _narrow_down(
        self, weighted_sum: WeightedSum, leaves: list[int], *, split_up: bool = True
    ) -> None:
        """Take the troubled leaves out of a group, until the rest agree."""
        while len(leaves) >= (1 if weighted_sum.claims_zero else self._fewest):
            outcome, measurement = _survey(Precision.WIDENED, weighted_sum, leaves)
            if outcome is GroupOutcome.CONSTANTS_MAY_DIFFER:
                measurement = self._agreement_when_retraced(leaves) or measurement
            if measurement.agreed:
                self._by_leaf |= dict.fromkeys(leaves, measurement)
                return
            if outcome is GroupOutcome.UNRESOLVED:
                # Fewer leaves cross fewer kinks, and strong ones are not held back by weak ones.
                kind = measurement.reading.probe.kind
                ranked = sorted(leaves, key=partial(allowed_gap, weighted_sum.probe(kind)))
                parts = split(range(len(leaves)), WAYS_TO_SPLIT)
                for part in parts if split_up and len(parts) > 1 else ():
                    self._narrow_down(weighted_sum, ranked[part.start : part.stop], split_up=False)
                return
            if not (troubled := self._troubled(outcome, measurement)):
                return
            leaves = [leaf for leaf in leaves if leaf not in troubled]

    def _agreement_when_retraced(self, leaves: Sequence[int]) -> GroupMeasurement | None:
        evaluator = self._evaluators.retraced
        if evaluator is None or not set(leaves) <= set(_in_float64(evaluator)):
            return None
        weighted_sum = WeightedSum(Group(evaluator, leaves, self._rtol))
        if not all(_can_resolve(weighted_sum, leaf) for leaf in leaves):
            return None
        _, measurement = _survey(Precision.RETRACED, weighted_sum, leaves)
        return measurement if measurement.agreed else None

    def _troubled(self, outcome: GroupOutcome, measurement: GroupMeasurement) -> set[int]:
        """The leaves to take out of a group, so that the rest may agree."""
        probe, meter = measurement.reading.probe, self._evaluators.own.meter
        leaves = probe.group.leaves
        if meter.doing == "checking":  # The progress bar falls back now, so it says why.
            meter.doing = "narrowing down"
        meter.expect(to_split := _EVALUATIONS_TO_SPLIT * len(leaves))

        def lacks_derivative(part: Sequence[int]) -> float:
            found = probe.part(part).measure(probe.group.quick_steps)
            return 0.0 if found.slopes.nondifferentiable[0] else -1.0

        if outcome is GroupOutcome.NONDIFFERENTIABLE:
            return suspect_leaves(leaves, lacks_derivative)
        meter.later["diagnosis"] = min(self._affordable, _EVALUATIONS_TO_FAIL * len(leaves))
        # Plain autodiff has to be compiled, which takes about as long as all that is affordable.
        measurement = self._with_plain(measurement) if to_split > self._affordable else measurement
        suspects = measurement.suspects()
        if self._is_large or self._is_too_costly_alone(suspects):
            self._by_leaf |= dict.fromkeys(suspects, measurement)
            if probe.is_aligned:
                self._look_again(measurement, suspects)
        return suspects

    def _is_too_costly_alone(self, leaves: Collection[int]) -> bool:
        return _EVALUATIONS_TO_FAIL * len(leaves) > self._affordable

    def _with_plain(self, measurement: GroupMeasurement) -> GroupMeasurement:
        plain = self._plain()
        shares = PlainShares.confirmed_by(measurement.reading, plain) if plain else None
        return replace(measurement, plain=shares)

    def _look_again(self, first: GroupMeasurement, suspects: set[int]) -> None:
        """The aligned direction averages an uneven error, and may leave it within the tolerance.

        A random direction shows its full size, which saves measuring those leaves alone.
        """
        probe, weighted_sum = first.reading.probe, first.weighted_sum
        tolerances = {leaf: probe.group.tolerances[leaf].relative for leaf in sorted(suspects)}
        unclear = [i for i, limit in tolerances.items() if not first.compare([i]).exceeds(limit)]
        if self._is_too_costly_alone(unclear):
            outcome, second = _survey(first.precision, weighted_sum, unclear, [Kind.ABSOLUTE])
            if outcome is GroupOutcome.DIFFERS:
                second = self._with_plain(second)
                self._by_leaf |= dict.fromkeys(second.suspects(), second)


def _kinds_to_try(weighted_sum: WeightedSum) -> list[Kind]:
    if weighted_sum.claims_zero:
        return [Kind.ABSOLUTE]
    if weighted_sum.weights.size == 1:
        return [Kind.ALIGNED, Kind.ABSOLUTE]
    # A leaf that moves little because it is strong in one output may be wrong in another.
    return [Kind.ALIGNED, Kind.ABSOLUTE, Kind.RELATIVE]


def _survey(
    precision: Precision,
    weighted_sum: WeightedSum,
    leaves: Sequence[int],
    kinds: Sequence[Kind] = (),
) -> tuple[GroupOutcome, GroupMeasurement]:
    """Try one kind of direction after another, as far as the first that does not agree."""
    kinds = kinds or _kinds_to_try(weighted_sum)
    surveys = [SumSurvey(weighted_sum, leaves, kind) for kind in kinds]
    for survey in surveys:
        outcome = judge_group(escalate(survey.measure))
        if outcome is not GroupOutcome.AGREES:
            reading = survey.widest(survey.readings)[0]
            return outcome, GroupMeasurement(precision, False, weighted_sum, reading, reading)
    firsts = [survey.readings[0] for survey in surveys]
    plotted = next(reading for reading in firsts if len(reading.steps) > 1)
    return GroupOutcome.AGREES, GroupMeasurement(precision, True, weighted_sum, firsts[0], plotted)


def _in_float64(evaluator: Evaluator) -> list[int]:
    """The leaves that meet no opaque operation, whose noise would drown those that move along."""
    sized = (leaf for leaf, x in enumerate(evaluator.xs) if x.size and evaluator.outputs.size)
    return [leaf for leaf in sized if evaluator.derivative_roundoff(leaf) <= FLOAT64]


def _at_kinks(evaluator: Evaluator) -> set[int]:
    """Where the gradient jumps. A zero one scatters too, but by less than a step could show."""
    leaves = evaluator.discontinuous
    if not (evaluator.reverse and leaves):
        return leaves
    size = Group(evaluator, sorted(leaves)).size_of_sum(evaluator.weights)
    jumps = {i: evaluator.gradient_scatter[i].gap * evaluator.leaves.sizes(i)[0] for i in leaves}
    return {i for i, jump in jumps.items() if not jump <= FLOAT64 * size / _LONGEST_USEFUL_STEP}


def _can_resolve(weighted_sum: WeightedSum, leaf: int) -> bool:
    """Whether a leaf's slope is large enough to be judged beside the noise of the whole sum."""
    gaps = (allowed_gap(weighted_sum.probe(kind), leaf) for kind in (Kind.ALIGNED, Kind.ABSOLUTE))
    return all(gap > 0 and weighted_sum.steps_to_resolve(gap) is not None for gap in gaps)


def _claims_zero(weighted_sum: WeightedSum, leaf: int) -> bool:
    """Whether a leaf's gradient is zero, or nothing but rounding."""
    aligned, group = weighted_sum.probe(Kind.ALIGNED).claimed(leaf), weighted_sum.group
    if aligned.slope == 0:
        return weighted_sum.probe(Kind.ABSOLUTE).claimed(leaf).size == 0
    too_small_to_see = aligned.norm <= weighted_sum.noise / group.all_steps[0]
    return too_small_to_see and 2 * relative_scatter(group.evaluator, leaf) >= 1
