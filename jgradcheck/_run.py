"""The loop of a check: measure what the judge asks for until it decides, and then explain."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from jgradcheck._explain import culprits, notes, rules
from jgradcheck._explain.leaf import leaf_results, skipped_result
from jgradcheck._judge.evidence import Evidence, Need
from jgradcheck._judge.findings import Decision
from jgradcheck._judge.verdict import judge, overall
from jgradcheck._measure.leaf import Measurer
from jgradcheck._measure.rules import Inspector, innermost, shown
from jgradcheck._measure.stage import Judged, Stage, stages
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._program.core.source import defined_at
from jgradcheck._report.results import Culprit, LeafResult, Report, RuleResult, Verdict
from jgradcheck._runtime.progress import Meter, progress_bar

_JOINT_EVALUATIONS = 32  # About what a stage takes if all its leaves agree together.
_LEAF_EVALUATIONS = 24  # And a sound leaf that is measured alone.


def decide(stage: Stage, leaf: int, inspector: Inspector | None = None) -> Judged:
    """Judge one leaf."""
    measurer = Measurer(stage, leaf, inspector or _inspector(stage))
    evidence = Evidence(measurer.facts())
    while isinstance(answer := judge(evidence, stage.options), Need):
        evidence = evidence.adding(answer, measurer.measure(answer))
    return measurer.judged(answer)


def _decide_all(stage: Stage, inspector: Inspector) -> list[Judged]:
    """Judge every leaf, and keep the meter's estimate up to date."""
    meter, xs = stage.meter, stage.problem.xs
    swept = [2 * x.size * stage.options.exhaustive for x in xs]
    meter.expect(_JOINT_EVALUATIONS + sum(swept))
    leaves = [decide(stage, 0, inspector)]
    # Where the values at the point decide everything, no leaf moves, and no set is probed.
    settled = stage.settled if leaves[0].evaluator else {}
    alone = [leaf for leaf in range(1, len(xs)) if leaf not in settled]
    costs = [_LEAF_EVALUATIONS]
    for leaf in range(1, len(xs)):
        waiting = len(alone) - len(costs) + 1
        meter.expect(waiting * sum(costs) / len(costs) + sum(swept[leaf:]))
        before = meter.evaluations
        leaves.append(decide(stage, leaf, inspector))
        if leaf not in settled:
            costs.append(max(meter.evaluations - before - swept[leaf], 0))
    return leaves


def _inspector(stage: Stage) -> Inspector:
    """It judges the mathematics alone: a rule's rounding counts as it shows in the whole."""
    options = replace(stage.options, max_rounding=math.inf)
    # In a large model, a search for gauges would double the time of a failing check.
    gauges = stage.whole and not stage.routes.own.large
    return Inspector(stage.base, options, Meter(), decide, gauges=gauges)


@dataclass
class Tally:
    """The parts of a report, as they come in.

    Attributes:
        deliberate: The names, for `intended`, of the culprits that may well be meant.
    """

    problem: Problem
    options: Options
    leaves: list[LeafResult] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    rules: list[RuleResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    deliberate: list[str] = field(default_factory=list)
    routes: list[str] = field(default_factory=list)
    meter: Meter = field(default_factory=Meter)

    def add_rules(self, inspector: Inspector) -> None:
        inspections = [found for found in inspector.done.values() if found.suspect.kind]
        self.rules += [rules.rule_result(found) for found in inspections if found.operands]
        self.notes += notes.skipped_rules(inspections)

    def report(self, kind: str, name: str) -> Report:
        first_of_each = {(c.name, c.file, c.line): c for c in reversed(self.culprits)}
        to_paste = notes.line_to_paste(self.options.intended, self.deliberate)
        return Report(
            kind=kind,
            function=name,
            verdict=overall(leaf.verdict for leaf in self.leaves),
            leaves=tuple(self.leaves),
            culprits=tuple(reversed(first_of_each.values())),
            rules=tuple(self.rules),
            notes=tuple(dict.fromkeys([*to_paste, *self.problem.notes, *self.notes])),
            evaluations=self.meter.evaluations,
            seed=int(self.options.seed),
            backend=self.problem.backend,
            route=", and ".join(dict.fromkeys(self.routes)),
        )


def decisions(problem: Problem, options: Options, meter: Meter) -> list[Decision]:
    """Every verdict on the function as a whole, with nothing explained."""
    each = stages(problem, options, meter, whole=True)
    return [j.decision for stage in each for j in shown(_decide_all(stage, _inspector(stage)))]


def report_on(fn: Callable[..., Any], problem: Problem, options: Options, kind: str) -> Report:
    """The report of a check of `fn`, which `problem` poses."""
    tally = run(problem, options)
    if not tally.culprits and any(leaf.verdict is Verdict.FAIL for leaf in tally.leaves):
        tally.culprits += culprits.untraced_culprit(fn)
    return tally.report(kind, defined_at(fn).name)


def run(problem: Problem, options: Options) -> Tally:
    """Check the function as a whole."""
    waiting = options.order * len(options.modes)
    with progress_bar(_JOINT_EVALUATIONS, options.progress) as meter:
        tally = Tally(problem, options, meter=meter)
        for stage in stages(problem, options, meter, whole=True):
            waiting -= 1
            meter.doing, meter.later = "checking", {"stages": waiting * _JOINT_EVALUATIONS}
            inspector = _inspector(stage)
            leaves = shown(_decide_all(stage, inspector))
            # Every verdict of the stage is made. What follows only explains them.
            meter.doing = "diagnosing"
            tally.culprits += culprits.find(leaves, inspector, tally.notes, tally.deliberate)
            tally.leaves += leaf_results(leaves, inspector, tally.notes)
            tally.notes += [*notes.of_routes(stage.routes), *notes.gaps_within_tolerance(leaves)]
            tally.add_rules(inspector)
            routes = stage.routes
            used = [judged.evaluator for judged in leaves if judged.evaluator]
            tally.routes += map(routes.describe, used or [routes.widened or routes.own])
    return tally


def run_rules(problem: Problem, options: Options) -> Tally:
    """Check each custom rule of the function alone."""
    problem.require_program(
        "its rules cannot be found. Use `check`, which runs such a function step by step, on `fn` "
        "or on each rule."
    )
    tally = Tally(problem, options, routes=["each rule alone"])
    inspector = Inspector(problem, options, tally.meter, decide, gauges=True)
    inspections = inspector.inspect(inspector.rules)
    for found in inspections:
        name = found.suspect.definition.name
        results = leaf_results(found.operands, inspector, tally.notes)
        tally.leaves += [replace(leaf, path=f"{name}: {leaf.path}") for leaf in results]
        tally.leaves += [] if results else [skipped_result(name, options.modes[0])]
        tally.notes += notes.gaps_within_tolerance(found.operands, f"{name}: ")
    for found in innermost(inspections):
        tally.culprits += rules.culprits(found, inspector)
    tally.deliberate += rules.declarable(found.suspect for found in innermost(inspections))
    tally.add_rules(inspector)
    if not inspections:
        tally.notes.append("No custom rule was checked. Use `check` for the function as a whole.")
    return tally
