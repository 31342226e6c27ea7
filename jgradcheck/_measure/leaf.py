"""Judge one leaf: give the judge its `Evidence`, and keep what the explanation will need."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._judge.differences import Effort, Kind, Location
from jgradcheck._judge.evidence import Evidence, Facts, GroupResult, Precision, Roundoffs
from jgradcheck._judge.findings import GAPS, Agreement, SlopeFinding
from jgradcheck._judge.thresholds import STAIRCASE_STEPS
from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._judge.verdict import judge
from jgradcheck._measure.autodiff import AgainstAutodiff
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.leaf_rules import LeafRules
from jgradcheck._measure.leaf_slopes import SlopesAlone, SlopesInGroup
from jgradcheck._measure.rounding import Rounding
from jgradcheck._measure.rules import Inspector
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._numerics.arrays import changes, close, norm, only, size_of
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._runtime.errors import Attempt, log


def judge_leaf(subcheck: Subcheck, leaf: int, inspector: Inspector | None = None) -> Judged:
    """`inspector` remembers the rules that were checked alone, so that leaves can share them."""
    evaluators, problem = subcheck.evaluators, subcheck.problem
    rules = LeafRules(subcheck, leaf, inspector or Inspector.of(subcheck, judge_leaf))
    ways: dict[Precision, Callable[[], Evaluator | None]] = {
        Precision.OWN: lambda: evaluators.own,
        Precision.WIDENED: lambda: evaluators.widened,
        Precision.RETRACED: lambda: evaluators.retraced,
        Precision.OBSERVED: lambda: subcheck.observed,
        Precision.AMPLIFIED: cache(lambda: subcheck.amplified(leaf)),
    }

    def at(precision: Precision) -> LeafAtPrecision | None:
        evaluator = ways[precision]()
        return LeafAtPrecision(subcheck, rules, precision, evaluator) if evaluator else None

    def group() -> GroupResult | None:
        measurement = subcheck.in_groups.get(leaf)
        if measurement is None or (at_precision := at(measurement.precision)) is None:
            return None
        slopes = SlopesInGroup(at_precision.group, measurement)
        return GroupResult(at_precision, slopes, measurement.agreed)

    def autodiff() -> tuple[LeafAtPrecision, AgainstAutodiff] | None:
        passed = of_autodiff(subcheck, leaf) if subcheck.mode == "rev" else None
        if passed is None or not _can_stand_for_truth(passed):
            return None
        is_plain_float64 = problem.claim.in_numpy and problem.claim.roundoff <= FLOAT64
        exact = at(Precision.RETRACED if is_plain_float64 else Precision.WIDENED)
        if exact is None or exact.roundoffs.derivative > FLOAT64:
            return None
        return exact, AgainstAutodiff(exact.group, evaluators.own, passed)

    own = LeafAtPrecision(subcheck, rules, Precision.OWN, evaluators.own)
    facts = Facts(
        evaluators.own.flows[leaf],
        empty=problem.xs[leaf].size == 0 or problem.outputs.size == 0,
        traced=evaluators.traces is not None,
        surrogate=problem.values.is_surrogate,
        overflowed=problem.overflowed,
        judged_as_one_rule=not subcheck.whole or subcheck.base.claim.author is not None,
    )
    evidence = Evidence(facts, subcheck.values, rules, at, own, group, autodiff)
    decision = judge(evidence, subcheck.options)
    finding = decision.finding
    judged = Judged(subcheck, leaf, replace(decision, finding=finding.without_measurements()))
    precision = (finding.at_precision if isinstance(finding, SlopeFinding) else own).precision
    name = problem.paths[leaf] if subcheck.whole else f"{problem.paths[leaf]} of a rule or a copy"
    level = logging.INFO if subcheck.whole else logging.DEBUG
    log.log(level, "%s: %s, at %s precision", name, finding.reason, precision.name.lower())
    if not isinstance(finding, SlopeFinding):
        return judged

    found = finding.differences
    assert isinstance(finding.at_precision, LeafAtPrecision)
    careful = Effort.MEASURED_NOISE in found.effort
    judged = replace(judged, group=replace(finding.at_precision.group, careful=careful))
    by_autodiff = isinstance(finding.slopes, AgainstAutodiff)
    judged = replace(judged, error_by_step=finding.slopes.error_by_step(), by_autodiff=by_autodiff)
    if found.in_group and not finding.location:
        # Only the few leaves of a large input that get explained are ever brought to the host.
        return replace(judged, locate=finding.slopes.location)
    location = finding.locate() if finding.reason in GAPS else finding.location
    return replace(judged, locate=lambda: location) if location else judged


def of_autodiff(subcheck: Subcheck, leaf: int) -> Judged | None:
    """For a supplied derivative: the decision on autodiff of the same function, if that can run."""
    if subcheck.autodiff is not None and leaf not in subcheck.judged:
        with Attempt("check autodiff of the function"):
            subcheck.judged[leaf] = judge_leaf(subcheck.autodiff, leaf)
    return subcheck.judged.get(leaf)


def _can_stand_for_truth(autodiff: Judged) -> bool:
    """Whether its widened gradient is exact, and was confirmed with no gap to explain away."""
    finding, widened = autodiff.finding, autodiff.subcheck.evaluators.widened
    if not autodiff.group or autodiff.group.evaluator is not widened or finding.failing_rtol:
        return False
    is_exact = autodiff.group.evaluator.derivative_roundoff(autodiff.leaf) <= FLOAT64
    return is_exact and finding.reason in (Agreement.MEASURED, Agreement.ZERO_GRADIENT)


class LeafAtPrecision:
    """Implements `PrecisionEvidence`."""

    def __init__(
        self, subcheck: Subcheck, rules: LeafRules, precision: Precision, evaluator: Evaluator
    ) -> None:
        self._subcheck, self._rules, self._evaluator = subcheck, rules, evaluator
        leaf = self._leaf = rules.leaf
        self.precision, self.group = precision, Group(evaluator, [leaf], subcheck.options.rtol)
        of_values, of_derivative = self.group.roundoff, evaluator.derivative_roundoff(leaf)
        self.roundoffs = Roundoffs(of_values, of_derivative, self.group.flow.constants)

    def same_values(self) -> bool:
        return self._subcheck.values.same_values(self._evaluator)

    def same_derivative(self) -> bool:
        evaluators, evaluator, leaf = self._subcheck.evaluators, self._evaluator, self._leaf
        original = evaluators.own
        if self.precision is Precision.AMPLIFIED:  # The user's dtype may lose so tiny a gradient.
            original = evaluators.widened or original
        rtol = same_function_rtol(evaluators.own.flows[leaf].working)
        if (found := evaluator.distance(leaf, original)) is not None:
            return found.is_within(rtol)
        return close(evaluator.derivative(leaf), original.derivative(leaf), rtol)

    def slopes(self, *, long_steps: bool = False) -> SlopesAlone:
        return SlopesAlone(replace(self.group, long_steps=long_steps))

    def is_constant(self) -> bool:
        group = replace(self.group, long_steps=True)
        direction = group.draw(Kind.RELATIVE, 0, self._evaluator.weights)
        return bool((group.values(direction, group.all_steps) == self._evaluator.base).all())

    def largest_effect(self) -> float:
        evaluator = self._evaluator
        direction = self.group.draw(Kind.ABSOLUTE, 0, evaluator.weights)
        moves = changes(self.group.values(direction, np.array([1 / 2])), evaluator.base)
        spans = evaluator.outputs.spans
        effects = [np.float64(norm(moves[:, s].ravel())) / norm(evaluator.base[s]) for s in spans]
        return float(np.max(effects, where=[moves[:, s].any() for s in spans], initial=0.0))

    def slope_variation(self) -> float:
        weights = self._evaluator.weights
        vector = self.group.draw(Kind.RELATIVE, 0, weights).vector(self._leaf)
        ranges = self.group.derivative_noise.term_ranges(vector, weights, STAIRCASE_STEPS[0])
        slope = size_of(self._evaluator.terms(self._leaf, vector, weights))
        return size_of(ranges) / (slope or 1.0)

    def has_infinite_slope_elsewhere(self) -> bool:
        evaluator = self._evaluator
        if evaluator.reverse or np.isfinite(evaluator.push({}).tangent()).all():
            return False
        others = ([i] for i, x in enumerate(evaluator.xs) if i != self._leaf and x.size)
        each = (SlopesAlone(replace(self.group, leaves=leaves)) for leaves in others)
        return any(slopes.differences(Effort.ALL_STEPS).nondifferentiable for slopes in each)

    def cancellation(self, at: Location) -> float:
        vector = at.direction if at.entry is None else only(at.direction, at.entry)
        return self.group.derivative_noise.of_cancellation(vector, at.weights)

    def rounding(self) -> Rounding:
        # The widened trace has the user's own constants, so only rounding sets it apart.
        exact = self._subcheck.evaluators.widened
        is_partly_narrow = exact is None or exact.derivative_roundoff(self._leaf) > FLOAT64
        if exact is None or (is_partly_narrow and self.precision is Precision.RETRACED):
            exact = self._evaluator
        return Rounding(self._subcheck, exact, self._leaf, self._rules.plain_autodiff)
