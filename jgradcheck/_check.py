"""The pipeline: examine each order and mode, blame what is wrong, and gather the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from jgradcheck._diagnosis.blame import Blame, blame
from jgradcheck._diagnosis.rules import Inspector
from jgradcheck._differences.evaluator import Meter
from jgradcheck._options import Options
from jgradcheck._progress import progress_bar
from jgradcheck._report.results import Culprit, LeafResult, Report, RuleResult, Verdict, worst
from jgradcheck._results import in_doubt, leaf_result
from jgradcheck._study.examination import examine
from jgradcheck._study.finding import Finding, Outcome
from jgradcheck._study.routes import Routes, backend_of
from jgradcheck._subject import Subject


@dataclass
class Tally:
    """The parts of a report, as they come in."""

    leaves: list[LeafResult] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    rules: list[RuleResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    routes: list[str] = field(default_factory=list)
    meter: Meter = field(default_factory=Meter)

    def add_rules(self, inspector: Inspector) -> None:
        self.rules += [found.result() for suspect, found in inspector.done.items() if suspect.kind]
        names = dict.fromkeys(s.definition.name for s in inspector.skipped if s.kind)
        if names:
            self.notes.append(f"These rules could not be checked alone: {', '.join(names)}.")

    def report(self, kind: str, name: str, subject: Subject, options: Options) -> Report:
        culprits = {(c.name, c.file, c.line): c for c in reversed(self.culprits)}
        return Report(
            kind=kind,
            function=name,
            verdict=worst([leaf.verdict for leaf in self.leaves] or [Verdict.INCONCLUSIVE]),
            leaves=tuple(self.leaves),
            culprits=tuple(reversed(culprits.values())),
            rules=tuple(self.rules),
            notes=tuple(dict.fromkeys(self.notes)),
            evaluations=self.meter.evaluations,
            seed=int(options.seed),
            backend=backend_of(subject),
            route=", and ".join(dict.fromkeys(self.routes)),
        )


def run(subject: Subject, options: Options) -> Tally:
    # With a surrogate, a rule may be meant to differ from its function, so it settles no doubt.
    settles = subject.surrogate is None
    tally, count = Tally(), len(subject.xs)
    with progress_bar(count * options.order * len(options.modes), options.progress) as advance:
        for order, routes in stages(subject, options, tally.meter):
            leaves = range(len(routes.subject.xs))
            findings = examine(routes, leaves, partial(advance, count / len(leaves)))
            so_far = replace(options, order=order, modes=_modes(routes, options, order))
            doubtful = {i: f for i, f in findings.items() if in_doubt(routes, i, f)}
            proven = any(f.mismatch and not f.excused for f in doubtful.values())
            inspector = inspector_for(subject, so_far, Meter(), proven=proven)
            verdicts = Blame()
            if doubtful:
                own = _own_leaves(doubtful, count)
                mismatches = partial(_mismatches, so_far, routes.setting.mode)
                verdicts = blame(routes, own, inspector, mismatches)
            results = [
                leaf_result(routes, i, order, f, verdicts if settles else None, inspector)
                for i, f in findings.items()
            ]
            tally.leaves += _shown(results, count)
            if any(leaf.verdict is Verdict.FAIL for leaf in results):
                tally.culprits += verdicts.culprits
            tally.add_rules(inspector)
            tally.notes += routes.notes
            used = [f.bench for f in findings.values() if f.bench] or [routes.widened or routes.own]
            tally.routes += [bench.evaluator.route for bench in used]
    return tally


def stages(subject: Subject, options: Options, meter: Meter) -> Iterator[tuple[int, Routes]]:
    """Each order and mode. A higher order is a first-order check of the derivatives below it."""
    rng = np.random.default_rng([options.seed, 3])
    for order in range(1, options.order + 1):
        subject = subject if order == 1 else subject.derivative(options.modes, rng)
        for mode in options.modes:
            yield order, Routes(subject, mode, options, meter)


def inspector_for(
    subject: Subject,
    options: Options,
    meter: Meter,
    *,
    proven: bool = False,
    detailed: bool = False,
) -> Inspector:
    """`proven` says that a gap is beyond what curvature excuses, so it excuses no rule either.
    `detailed` asks for each rule's worst entries too."""

    def alone(
        rule: Subject, modes: Sequence[str], rtol: float | None
    ) -> list[tuple[int, LeafResult, bool]]:
        results = []
        for order, routes in stages(
            rule, replace(options, modes=modes, rtol=rtol or options.rtol), meter
        ):
            for i, f in examine(routes, range(len(routes.subject.xs))).items():
                if f.outcome is Outcome.GREY and f.excused and not proven:
                    f = replace(f, outcome=Outcome.AGREES)
                result = leaf_result(routes, i, order, f if detailed else replace(f, evidence=None))
                if i < len(rule.xs) or f.mismatch:
                    results.append((i, result, f.outcome is Outcome.DISAGREES))
        return results

    return Inspector(subject, alone, options.modes, options.seed)


def _modes(routes: Routes, options: Options, order: int) -> Sequence[str]:
    return options.modes if order > 1 else (routes.setting.mode,)


def _own_leaves(findings: dict[int, Finding], count: int) -> dict[int, Finding]:
    """The findings of the user's leaves. Trouble with a seed casts doubt on all of them."""
    seeds = [finding for leaf, finding in findings.items() if leaf >= count]
    own = {leaf: finding for leaf, finding in findings.items() if leaf < count}
    return own or dict.fromkeys(range(count), replace(seeds[0], bench=None))


def _shown(results: list[LeafResult], count: int) -> list[LeafResult]:
    """A higher order's seeds are checked as leaves too, and shown only if they alone are wrong."""
    if any(leaf.verdict is Verdict.FAIL for leaf in results[:count]):
        return results[:count]
    return results[:count] + [leaf for leaf in results[count:] if leaf.verdict is Verdict.FAIL]


def _mismatches(options: Options, mode: str, subject: Subject, leaves: Sequence[int]) -> set[int]:
    highest = (options.order, mode)
    found = stages(subject, replace(options, exhaustive=False), Meter())
    routes = next(r for order, r in found if (order, r.setting.mode) == highest)
    findings = examine(routes, leaves).items()
    return {i for i, f in findings if f.mismatch or f.outcome is Outcome.UNRESOLVED}
