"""Make the measurements that the judge asks for. Each public method answers one of `Evidence`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._judge.evidence import (
    Arithmetic,
    Differences,
    Effort,
    EntryGap,
    Facts,
    Membership,
    NearbyRounding,
    Need,
    PartResult,
    PlainSlope,
    Roughness,
    Rounding,
    Route,
)
from jgradcheck._judge.findings import Decision, Finding
from jgradcheck._judge.thresholds import MAX_SENSITIVITY_FOR_PASS, STAIRCASE_STEPS
from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._measure import entries, rough, search
from jgradcheck._measure.joint import Settled
from jgradcheck._measure.precision import Precision
from jgradcheck._measure.probes import Probes
from jgradcheck._measure.rules import Inspector, part_result
from jgradcheck._measure.stage import Judged, Stage
from jgradcheck._measure.view import Location, View
from jgradcheck._measure.weighted_sum import SILENT
from jgradcheck._numerics.comparison import Comparison, close, one_sided, size_of
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.core.walk import union
from jgradcheck._program.transforms import variants
from jgradcheck._report.results import Verdict


class Measurer:
    """Measures one leaf of a stage. It keeps the arrays, and gives the judge only numbers."""

    def __init__(self, stage: Stage, leaf: int, inspector: Inspector) -> None:
        self._stage, self._leaf, self._inspector = stage, leaf, inspector
        self._routes, self._own = stage.routes, stage.routes.own
        self._probes: dict[tuple[Route, Effort], Probes] = {}
        self._precisions: dict[Route, Precision] = {}
        self._locations: dict[Need, Location] = {}
        self._curves: dict[tuple[Route, Effort], tuple[tuple[float, float], ...]] = {}

    def facts(self) -> Facts:
        problem = self._stage.problem
        return Facts(
            self._own.flows[self._leaf],
            empty=problem.xs[self._leaf].size == 0 or problem.outputs.size == 0,
            traced=self._routes.traces is not None,
            surrogate=problem.surrogate is not None,
            overflowed=problem.overflowed,
            whole=self._stage.whole,
        )

    def measure(self, need: Need) -> Any:
        return getattr(self, need.name)(*need.arguments)

    def judged(self, decision: Decision) -> Judged:
        """The decision, with the little that its explanation needs."""
        finding = decision.finding
        if finding.basis is None:
            return Judged(self._stage, self._leaf, decision)
        evaluator = self._evaluator(finding.route)
        curve = self._curves[finding.route, finding.effort]
        locate = None if decision.verdict is Verdict.PASS else self._locator(finding)
        return Judged(self._stage, self._leaf, decision, evaluator, locate, curve)

    def _locator(self, finding: Finding) -> Callable[[], Location]:
        """It holds no probes. Only a few leaves of a large input are ever brought to the host."""
        basis = finding.basis
        assert basis is not None
        if basis.name == "differences" and Effort.JOINT in finding.effort:
            return partial(self._settled.line.location, self._leaf)
        location = self._location(basis)
        return lambda: location

    def _location(self, basis: Need) -> Location:
        if basis.name == "differences" and Effort.JOINT in basis.arguments[1]:
            return self._settled.line.location(self._leaf)
        if basis.name == "differences":
            return self._probes_of(*basis.arguments).location()
        if basis.name == "rounding":
            return self._precision(*basis.arguments).location()
        return self._locations[basis]

    def _evaluator(self, route: Route) -> Evaluator:
        evaluator = self._stage.evaluator(route, self._leaf)
        assert evaluator is not None, "The judge asks for a route's arithmetic before it uses it."
        return evaluator

    def _view(self, route: Route, effort: Effort) -> View:
        return View(self._evaluator(route), self._leaf, self._stage.options.rtol, effort)

    def _probes_of(self, route: Route, effort: Effort) -> Probes:
        """More directions are added to the probes that there are. Other efforts start anew."""
        effort &= ~Effort.MORE_DIRECTIONS
        if self._evaluator(route).noise(self._leaf) > FLOAT64:  # Narrow arithmetic has one ladder.
            effort |= Effort.FULL_LADDER
        if (route, effort) not in self._probes:
            # Probes that had less effort are of no further use, and they hold large arrays.
            outdone = [] if Effort.LONG_STEPS in effort else list(self._probes)
            for key in (key for key in outdone if key[0] is route):
                del self._probes[key]
            self._probes[route, effort] = Probes(self._view(route, effort))
        return self._probes[route, effort]

    # The values at the point.

    def repeatable(self) -> bool:
        return self._stage.repeatable

    def traces_alike(self) -> bool:
        return self._stage.traces_alike

    def reference_gap(self) -> float | None:
        mismatch = self._stage.reference_mismatch
        return mismatch.error if mismatch else None

    def forward_gap(self) -> float | None:
        mismatch = self._stage.forward_mismatch
        return mismatch.error if mismatch else None

    def finite_share(self) -> float:
        return self._stage.finite_share

    # The routes.

    def arithmetic(self, route: Route) -> Arithmetic | None:
        leaf = self._leaf
        if (evaluator := self._stage.evaluator(route, leaf)) is None:
            return None
        constants = evaluator.flows[leaf].constants
        return Arithmetic(evaluator.noise(leaf), evaluator.derivative_noise(leaf), constants)

    def same_values(self, route: Route) -> bool:
        return self._stage.same_values(self._evaluator(route))

    def same_derivative(self, route: Route) -> bool:
        leaf, original = self._leaf, self._own
        if route is Route.MAGNIFIED:  # The user's own dtype may well lose so tiny a gradient.
            original = self._routes.widened or original
        relative = same_function_rtol(self._own.flows[leaf].working)
        evaluator = self._evaluator(route)
        if (found := evaluator.distance(leaf, original)) is not None:
            return found.is_within(relative)
        return close(evaluator.derivative(leaf), original.derivative(leaf), relative)

    # Differences.

    def membership(self) -> Membership | None:
        return self._settled.membership if self._leaf in self._stage.settled else None

    @property
    def _settled(self) -> Settled:
        return self._stage.settled[self._leaf]

    def differences(self, route: Route, effort: Effort) -> Differences:
        if Effort.JOINT in effort:
            found = self._settled.differences(self._leaf, effort)
            self._curves[route, effort] = self._settled.line.error_by_step(self._leaf)
            return found
        probes = self._probes_of(route, effort)
        if Effort.MORE_DIRECTIONS in effort:
            probes.extend()
        self._curves[route, effort] = probes.error_by_step
        return replace(probes.differences(), rough=rough.is_rough(probes))

    def lone_defect(self, route: Route, effort: Effort) -> EntryGap | None:
        found = search.lone_defect(self._probes_of(route, effort))
        return self._located(Need("lone_defect", (route, effort)), found)

    def worst_entry(self, route: Route, effort: Effort) -> EntryGap | None:
        probes = self._probes_of(route, effort)
        found = entries.sweep(probes.view, probes.weights)
        return self._located(Need("worst_entry", (route, effort)), found)

    def roughness(self, route: Route, effort: Effort) -> Roughness:
        found = rough.roughness(self._probes_of(route, effort))
        return self._located(Need("roughness", (route, effort)), found)

    def _located(self, need: Need, found: tuple[Any, Location] | None) -> Any:
        if found is None:
            return None
        result, self._locations[need] = found
        return result

    def rough_elsewhere(self, route: Route) -> bool:
        evaluator, rtol = self._evaluator(route), self._stage.options.rtol
        if evaluator.reverse or np.isfinite(evaluator.push({}).tangent()).all():
            return False
        others = (i for i, x in enumerate(evaluator.xs) if i != self._leaf and x.size)
        views = (View(evaluator, i, rtol, Effort.FULL_LADDER) for i in others)
        return any(rough.is_rough(Probes(view)) for view in views)

    def is_noise(self, route: Route, effort: Effort) -> bool:
        if Effort.JOINT in effort:
            return self._settled.line.kind is SILENT
        return self._probes_of(route, effort).is_noise()

    def is_constant(self, route: Route) -> bool:
        view = self._view(route, Effort.LONG_STEPS)
        return bool((view.values(view.draw(view.relative), view.full) == view.evaluator.base).all())

    def coarse_gaps(self, route: Route, effort: Effort) -> tuple[Comparison, ...]:
        if Effort.JOINT in effort:
            return self._settled.coarse_gaps(self._leaf)
        probes, steps = self._probes_of(route, effort), np.array(STAIRCASE_STEPS)
        view, weights = probes.view, probes.weights
        direction = view.draw(view.relative)
        terms = view.terms(direction, weights)
        analytic, noise = float(terms.sum()), view.noise * view.weighted_size(weights)
        changes = view.weighted_changes(view.values(direction, steps), weights)
        return one_sided(analytic, size_of(terms), steps, changes, noise)

    def slope_swing(self, route: Route) -> float:
        view = self._view(route, Effort.QUICK)
        direction, weights = view.draw(view.relative), view.evaluator.weights
        swing = size_of(view.spread(direction, weights, STAIRCASE_STEPS[0]))
        return swing / (size_of(view.terms(direction, weights)) or 1.0)

    # Rules.

    def plain_slope(self, basis: Need) -> PlainSlope | None:
        at, plain = self._location(basis), self._stage.plain
        if plain is None or plain.widened is None or self._routes.widened is None:
            return None
        direction = at.direction if at.entry is None else at.entry_direction()
        sides = self._routes.widened, plain.widened
        view, plain_view = (View(side, self._leaf, None, Effort.QUICK) for side in sides)
        ours, theirs = view.terms(direction, at.weights), plain_view.terms(direction, at.weights)
        if not np.isfinite(theirs).all():  # A rule may be there because plain autodiff gives NaN.
            change = math.inf
        elif not ours.any() and plain_view.is_noise(direction, at.weights):
            change = 0.0
        else:
            change = size_of(ours - theirs)
        return PlainSlope(change, max(size_of(ours), at.size), complete=not self._opaque_rules)

    @cached_property
    def _mask(self) -> int:
        """The leaf among those of the base. A higher order's seed stands for all of them."""
        return 1 << self._leaf if self._leaf < len(self._stage.base.xs) else -1

    @cached_property
    def _rules(self) -> list[Suspect]:
        return [s for s in self._inspector.outermost if union(s.masks) & self._mask]

    @cached_property
    def _opaque_rules(self) -> list[Suspect]:
        return [suspect for suspect in self._rules if suspect.irreplaceable]

    def rules_alone(self, opaque: bool) -> tuple[PartResult, ...]:
        inspections = self._inspector.inspect(self._opaque_rules if opaque else self._rules)
        return tuple(found.result(self._mask) for found in inspections)

    def distinct_rules(self) -> tuple[PartResult, ...]:
        results = []
        for found in self._inspector.each(self._inspector.likeliest(self._rules), self._rules):
            results.append(found.result(self._mask))
            if results[-1].verdict is Verdict.FAIL:
                break
        return tuple(results)

    def around_rules(self) -> PartResult:
        stage, base = self._stage, self._stage.base
        assert base.program is not None
        cut = [suspect.site for suspect in self._opaque_rules]
        options = replace(stage.options, max_rounding=math.inf)
        try:
            part = stage.part(variants.around(base.program, base.xs, cut), options)
            return part_result([self._inspector.decide(part, self._leaf).decision])
        except Exception:  # A rule cannot be cut out where it stands, as in a linear solve.
            return part_result([])

    # Precision.

    def _precision(self, route: Route) -> Precision:
        if route not in self._precisions:
            # The widened trace has the user's own constants, so it differs by rounding alone.
            widened, leaf = self._routes.widened, self._leaf
            is_exact = widened is not None and widened.derivative_noise(leaf) <= FLOAT64
            retraced = route is Route.RETRACED and not is_exact
            exact = self._evaluator(Route.RETRACED if retraced else Route.WIDENED)
            self._precisions[route] = Precision(self._own, exact, leaf)
        return self._precisions[route]

    def rounding(self, route: Route) -> Rounding:
        self._probes.clear()  # Precision comes last, and a large leaf needs the room.
        return self._precision(route).rounding()

    def lost_beyond_rounding(self, route: Route) -> bool:
        precision = self._precision(route)
        return precision.lost_beyond(self._routes.rounded or precision.exact)

    def value_errors(self, route: Route) -> tuple[float, ...]:
        return self._precision(route).value_errors()

    def elasticity(self, route: Route) -> float:
        return self._precision(route).elasticity()

    def _baseline(self, route: Route) -> Evaluator | None:
        """Plain autodiff in the user's dtypes, or an emulation where that cannot stand in."""
        plain, error_of = self._stage.without_rules, self._precision(route).error_of
        if plain is None:
            return self._routes.rounded
        baseline = plain.rounded if self._opaque_rules else plain.own
        if baseline is None or math.isinf(error := error_of(baseline)):
            return self._routes.rounded
        # Without its rule, a straight-through estimator has another gradient altogether.
        other_gradient = error > MAX_SENSITIVITY_FOR_PASS and (
            not plain.widened or error_of(plain.widened) > MAX_SENSITIVITY_FOR_PASS
        )
        return self._routes.rounded if other_gradient else baseline

    def plain_rounding(self, route: Route) -> float | None:
        baseline = self._baseline(route)
        return self._precision(route).error_of(baseline) if baseline else None

    def rounding_nearby(self, route: Route) -> NearbyRounding:
        precision, baseline = self._precision(route), self._baseline(route)
        assert baseline is not None
        emulation = self._routes.rounded or precision.exact
        return NearbyRounding(*precision.errors_nearby([self._own, baseline, emulation]))
