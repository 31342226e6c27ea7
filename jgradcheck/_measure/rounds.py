"""Draw in doubling rounds, until the judge has decided every leaf or the draws run out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jgradcheck._evaluate.draws import Sampler
from jgradcheck._judge import expectation as stages
from jgradcheck._judge.expectation import BiasBounds, Confirmation, SlopeSample
from jgradcheck._judge.findings import Agreement, Doubt, Fault, Finding
from jgradcheck._judge.thresholds import MAX_ROUNDINGS_OF_SAME_FUNCTION
from jgradcheck._judge.verdict import decision_on
from jgradcheck._measure.segments import SHORTEST_STEP, AtPoint, Segments, jumps_by_branch, scale_of
from jgradcheck._numerics.arrays import norm
from jgradcheck._numerics.dataflow import FLOAT32
from jgradcheck._options import Options
from jgradcheck._program.core.dtypes import narrowest
from jgradcheck._program.core.walk import sites
from jgradcheck._report.results import Verdict

_FIRST_ROUND = 4096  # Enough for the 128 largest values to be the tail.
_FIRST_ROUNDS_IN_BUDGET = 8
_LEAST_LAST_ROUND = 1 / 8  # Of a full one. A smaller one would hardly change the error.
_SHORTENING = 4  # See `MAX_CHANGE_OF_REAL_BIAS`.
# Once a leaf has failed, the verdict is known. The others get this many times the draws so far.
_PATIENCE_AFTER_FAILURE = 2


@dataclass
class Suspicion:
    """A bias along one direction, and the draws on a shorter segment that are to confirm it."""

    direction: np.ndarray
    longer: SlopeSample
    shorter: SlopeSample


@dataclass(eq=False)
class LeafRounds:
    """The draws for one leaf so far.

    Attributes:
        aligned: All draws along the estimator's mean, which is known better in each round.
        gap_by_entry: From draws with random signs: a multiple of the bias, times the scale.
        history: After each round: the draws, and each slope and its error, per unit length.
        looks: How often it has been judged.
        size: The draws of its next round.
    """

    segments: Segments
    at_point: AtPoint
    size: int
    finding: Finding = field(default_factory=lambda: Finding(Doubt.TOO_FEW_DRAWS))
    aligned: SlopeSample = field(default_factory=lambda: SlopeSample(0.0))
    suspicion: Suspicion | None = None
    gap_by_entry: np.ndarray | float = 0.0
    history: list[tuple[int, float, float, float, float]] = field(default_factory=list)
    looks: int = 0
    draws: int = 0
    is_done: bool = False

    @property
    def verdict(self) -> Verdict:
        return decision_on(self.finding).verdict

    @property
    def cost(self) -> int:
        """The draws that its next round takes."""
        has_one_direction = self.suspicion or self.segments.scale.size == 1
        return self.size if has_one_direction else self.size + 2 * self._half

    @property
    def _half(self) -> int:
        return self.segments.sampler.rounded(self.size / 2)

    def start(self) -> None:
        self.aligned = SlopeSample(self.segments.best_step(self.at_point.mean(self.segments.leaf)))

    def end(self, finding: Finding) -> None:
        self.finding, self.is_done = finding, True

    def play(self) -> None:
        """One more round."""
        self.looks += 1
        self.draws += self.cost
        sample = self._confirm(self.suspicion) if self.suspicion else self._search()
        self.size = max(self.size, self.segments.sampler.rounded(sample.gap.count))
        if not self.is_done and stages.is_too_often(sample.non_finite, sample.gap.count):
            self._start_again(sample.step / _SHORTENING, Doubt.UNDEFINED)

    def _search(self) -> SlopeSample:
        segments, bounds, step = self.segments, self.segments.bounds, self.aligned.step
        direction = segments.towards(self.at_point.mean(segments.leaf))
        pooled, latest, across = self.aligned, SlopeSample(step), None
        for draws in self._parts():
            segments.add([pooled, latest], direction, draws)
            self._note(pooled, float(np.linalg.norm(direction * segments.scale)))
        suspects = [(pooled, direction, latest)]
        if direction.size > 1:
            ones = np.ones(direction.size)
            self.gap_by_entry += segments.add(
                [SlopeSample(step)], ones, self._half, random_signs=True
            )
            direction = segments.towards(self.gap_by_entry / segments.scale)
            across = segments.sample(direction, step, self._half)
            suspects.append((across, direction, across))
        for sample, direction, of_direction in suspects:
            if stages.is_biased(sample, bounds, self.looks):
                self._suspect(direction, of_direction)
                return pooled
        self.finding = stages.judge_draws(
            pooled, across, bounds, self.looks, lambda: self._is_constant
        )
        reason = self.finding.reason
        self.is_done = isinstance(reason, Agreement) or reason is Doubt.UNRESOLVED
        return pooled

    @cached_property
    def _is_constant(self) -> bool:
        segments = self.segments
        step = min(self.aligned.step, 1.0) * segments.scale * segments.random_signs()
        return segments.sampler.is_constant(segments.leaf, step)

    def _parts(self) -> list[int]:
        """The first round is drawn in doubling parts, so that a plot has a course to show."""
        eighth, batch = self.size // 8, self.segments.sampler.batch
        can_split = not self.history and eighth > 0 and eighth % batch == 0
        return [eighth, eighth, 2 * eighth, 4 * eighth] if can_split else [self.size]

    def _note(self, sample: SlopeSample, length: float) -> None:
        claimed, true = sample.claimed, sample.true
        of_claimed = claimed.mean / length, claimed.error / length
        self.history.append((claimed.count, *of_claimed, true.mean / length, true.error / length))

    def _suspect(self, direction: np.ndarray, longer: SlopeSample) -> None:
        self.suspicion = Suspicion(direction, longer, SlopeSample(longer.step / _SHORTENING))
        self.finding = Finding(Doubt.UNCONFIRMED_BIAS)
        self.is_done = longer.step <= SHORTEST_STEP

    def _confirm(self, suspicion: Suspicion) -> SlopeSample:
        shorter = suspicion.shorter
        self.segments.add([shorter], suspicion.direction, self.size)
        outcome = stages.confirmation(suspicion.longer, shorter, self.segments.bounds, self.looks)
        if outcome is Confirmation.CONFIRMED:
            self.end(stages.finding_of_bias(shorter))
        elif outcome is Confirmation.CHANGED:
            self._suspect(suspicion.direction, shorter)
        elif outcome is Confirmation.REFUTED:
            self._start_again(shorter.step, Doubt.TOO_FEW_DRAWS)
        return shorter

    def _start_again(self, step: float, doubt: Doubt) -> None:
        """On a shorter segment, since the longer one did not stand for the point."""
        self.aligned, self.suspicion, self.gap_by_entry = SlopeSample(step), None, 0.0
        self.finding, self.history, self.is_done = Finding(doubt), [], step < SHORTEST_STEP


def play_rounds(sampler: Sampler, options: Options) -> list[LeafRounds]:
    """The rounds of every leaf, each with its last finding."""
    at_point, count = AtPoint(sampler), len(sampler.point)
    first = sampler.rounded(min(_FIRST_ROUND, sampler.budget / (_FIRST_ROUNDS_IN_BUDGET * count)))
    at_point.add(first)
    bounds = _bounds(sampler, at_point, options)
    segments = [Segments(sampler, leaf, each) for leaf, each in enumerate(bounds)]
    leaves = [LeafRounds(each, at_point, first) for each in segments]
    limit, has_failed = sampler.budget, False
    while waiting := _undecided(leaves, at_point):
        if not has_failed and any(isinstance(leaf.finding.reason, Fault) for leaf in leaves):
            limit, has_failed = min(limit, sampler.spent * (1 + _PATIENCE_AFTER_FAILURE)), True
        for leaf in (leaf for leaf in waiting if not leaf.aligned.step):
            leaf.start()
        # The cheapest round goes next, so that a noisy leaf cannot starve the rest.
        leaf = min(waiting, key=lambda leaf: leaf.size)
        for_point = max(leaf.size - at_point.count, 0)
        sampler.meter.expect(sum(each.cost for each in waiting))
        if sampler.spent + leaf.cost + for_point > limit:  # A last, smaller round may still fit.
            fitting = leaf.size * (limit - sampler.spent - 2 * sampler.batch) / leaf.cost
            if fitting < max(_LEAST_LAST_ROUND * leaf.size, sampler.batch):
                break
            leaf.size, for_point = sampler.rounded(fitting), 0
        if for_point:
            at_point.add(for_point)
        leaf.play()
    return leaves


def _undecided(leaves: list[LeafRounds], at_point: AtPoint) -> list[LeafRounds]:
    """Those that are left, once the draws at the point itself have had their say."""
    for leaf in (leaf for leaf in leaves if not isinstance(leaf.finding.reason, Fault)):
        non_finite = at_point.non_finite[leaf.segments.leaf]
        size = leaf.segments.scale.size
        if finding := stages.judge_point(size, at_point.count, at_point.undefined, non_finite):
            leaf.end(finding)
    return [leaf for leaf in leaves if not leaf.is_done]


def _bounds(sampler: Sampler, at_point: AtPoint, options: Options) -> Iterator[BiasBounds]:
    problem = sampler.problem
    of_values, of_estimator = (
        narrowest(var.aval for site in sites(program.jaxpr) for var in site.eqn.outvars)
        for program in (problem.values, problem.estimator)
    )
    of_values = min(of_values, FLOAT32)  # They are computed in at least float32.
    jumps, count = jumps_by_branch(sampler), len(problem.xs)
    masks = problem.draws.branches | problem.draws.samplers
    whole = norm(
        np.array([(at_point.size_of_mean(k), at_point.noise(k)) for k in range(count)]).ravel()
    )
    for leaf, x in enumerate(sampler.point):
        jump = max((size for site, size in jumps.items() if masks[site] >> leaf & 1), default=None)
        cancellation = MAX_ROUNDINGS_OF_SAME_FUNCTION * of_estimator * whole * norm(scale_of(x))
        yield BiasBounds(jump, of_values, of_estimator, cancellation, options.rtol, count)
