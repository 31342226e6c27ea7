"""The course of a check: judge every leaf at every order and in every mode, and then explain."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from jgradcheck._evaluate.draws import Sampler
from jgradcheck._explain.expectation import report_of
from jgradcheck._explain.report import ReportBuilder
from jgradcheck._judge.findings import Decision
from jgradcheck._measure.judged import Judged, shown
from jgradcheck._measure.leaf import judge_leaf
from jgradcheck._measure.rounds import play_rounds
from jgradcheck._measure.rules import Inspector
from jgradcheck._measure.subcheck import Subcheck, subchecks
from jgradcheck._options import Options
from jgradcheck._problem.expectation import Expectation
from jgradcheck._problem.problem import Problem
from jgradcheck._program.analyses.suspects import rules_of
from jgradcheck._report.results import Report, Verdict
from jgradcheck._runtime.progress import Meter, progress_bar

# For the progress bar: about what a subcheck takes if all its leaves agree together, and what a
# sound leaf takes alone.
_GROUP_EVALUATIONS = 32
_LEAF_EVALUATIONS = 24


def report_on(fn: Callable[..., Any], problem: Problem, options: Options, kind: str) -> Report:
    """Check the function as a whole. `fn` is the user's own, from which `problem` was posed."""
    waiting = options.order * len(options.modes)
    with progress_bar(_GROUP_EVALUATIONS, options.progress) as meter:
        report = ReportBuilder(fn, problem, options, meter)
        for subcheck in subchecks(problem, options, meter, whole=True):
            waiting -= 1
            meter.doing, meter.later = "checking", {"subchecks": waiting * _GROUP_EVALUATIONS}
            inspector = Inspector.of(subcheck, judge_leaf)
            leaves = _judge_all(subcheck, inspector, partial(report.announce_early, inspector))
            meter.doing = "diagnosing"  # The verdicts are made. What follows only explains them.
            report.add_leaves(leaves, inspector)
    return report.build(kind)


def report_on_rules(fn: Callable[..., Any], problem: Problem, options: Options) -> Report:
    """Check each custom rule of the function alone."""
    program = problem.require_program(
        "its rules cannot be found. Use `check`, which runs such a function step by step, on `fn` "
        "or on each rule."
    )
    report = ReportBuilder(fn, problem, options, meter := Meter())
    inspector = Inspector(problem, options, meter, judge_leaf, tries_real_cotangents=True)
    report.add_audit(inspector.inspect(rules_of(program, of_every_kind=True)), inspector)
    return report.build("audit")


def report_on_expectation(fn: Callable[..., Any], problem: Expectation, options: Options) -> Report:
    """Check whether an estimator is unbiased."""
    with progress_bar(1, options.progress) as meter:
        meter.doing = "drawing"
        sampler = Sampler(problem, options, meter)
        leaves = play_rounds(sampler, options)
        meter.doing = "diagnosing"
        return report_of(fn, sampler, leaves, int(options.seed))


def decisions(problem: Problem, options: Options, meter: Meter) -> list[Decision]:
    """Every verdict on the function as a whole, with nothing explained."""
    each = subchecks(problem, options, meter, whole=True)
    return [leaf.decision for s in each for leaf in _judge_all(s, Inspector.of(s, judge_leaf))]


def _judge_all(
    subcheck: Subcheck,
    inspector: Inspector,
    announce: Callable[[list[Judged]], None] = lambda so_far: None,
) -> list[Judged]:
    """Judge every leaf, and keep the progress bar's estimate up to date.

    If one has failed and the rest are taking long, `announce` gets those that are judged so far.
    """
    meter, xs = subcheck.meter, subcheck.problem.xs
    swept = [2 * x.size * subcheck.options.exhaustive for x in xs]
    meter.expect(_GROUP_EVALUATIONS + sum(swept))
    first, *rest = order = subcheck.in_order(range(len(xs)))
    leaves = {first: judge_leaf(subcheck, first, inspector)}
    # Where the values at the point decide everything, no leaf moves and there are no groups.
    in_groups = (subcheck.autodiff or subcheck).in_groups if leaves[first].group else {}
    left_alone = sum(leaf not in in_groups for leaf in rest)
    costs = [_LEAF_EVALUATIONS]  # Of the leaves that were measured alone, after a first guess.
    to_sweep, has_failed, has_announced = sum(swept), False, False
    patience = meter.evaluations + subcheck.affordable
    for previous, leaf in pairwise(order):
        has_failed |= leaves[previous].verdict is Verdict.FAIL
        if has_failed and not has_announced and meter.evaluations > patience:
            announce(list(leaves.values()))
            has_announced = True
        to_sweep -= swept[previous]
        meter.expect(left_alone * sum(costs) / len(costs) + to_sweep)
        before = meter.evaluations
        leaves[leaf] = judge_leaf(subcheck, leaf, inspector)
        if leaf not in in_groups:
            left_alone -= 1
            costs.append(max(meter.evaluations - before - swept[leaf], 0))
    return shown([leaves[leaf] for leaf in range(len(xs))])
