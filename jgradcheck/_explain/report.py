"""Put a report together from the judged leaves of each order and mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._explain import culprits, notes, rules
from jgradcheck._explain.leaf import leaf_results, skipped_result
from jgradcheck._judge.verdict import overall
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.rules import Inspection, Inspector
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._program.core.source import defined_at
from jgradcheck._report.figures import count
from jgradcheck._report.phrases import location
from jgradcheck._report.results import Culprit, LeafResult, Report, RuleResult, Verdict
from jgradcheck._runtime.progress import Meter


@dataclass
class ReportBuilder:
    """Collects the parts of a report while a check runs.

    Attributes:
        fn: The user's function.
        deliberate: The culprits that look deliberate, by the names that `intended` takes.
        precisions: Words for each precision at which differences were taken.
    """

    fn: Callable[..., Any]
    problem: Problem
    options: Options
    meter: Meter
    leaves: list[LeafResult] = field(default_factory=list)
    culprits: list[Culprit] = field(default_factory=list)
    rules: list[RuleResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    deliberate: list[str] = field(default_factory=list)
    precisions: list[str] = field(default_factory=list)

    def announce_early(self, inspector: Inspector, so_far: Sequence[Judged]) -> None:
        """Give the verdict, and the culprits of the leaves that are judged, ahead of the rest."""
        wrong = next(judged for judged in so_far if judged.verdict is Verdict.FAIL)
        name, path = defined_at(self.fn).name, wrong.subcheck.problem.paths[wrong.leaf]
        self.meter.announce(f"`{name}` fails, in {path}. Other leaves are still being judged.")
        if self.problem.claim.author is None:  # In a supplied gradient, it takes all the verdicts.
            self._announce_culprits(culprits.find(so_far, inspector, [], []))

    def _announce_culprits(self, found: Sequence[Culprit]) -> None:
        for words in dict.fromkeys(f"`{x.name}` at {location(x)}" for x in found):
            self.meter.announce(f"Culprit: {words}.")

    def add_leaves(self, leaves: Sequence[Judged], inspector: Inspector) -> None:
        """Explain and add the leaves of one order and mode of the whole function."""
        evaluators = leaves[0].subcheck.evaluators
        if wrong := sum(judged.verdict is Verdict.FAIL for judged in leaves):
            share = f"{wrong:,} of {count(len(leaves), 'leaf', 'leaves')}"
            self.meter.announce(f"`{defined_at(self.fn).name}` fails, in {share}.")
        found = culprits.find(leaves, inspector, self.notes, self.deliberate)
        self._announce_culprits(found)
        self.culprits += found
        self.leaves += leaf_results(leaves, inspector, self.notes)
        self.notes += [*notes.of_evaluators(evaluators), *notes.gaps_within_tolerance(leaves)]
        self.notes += notes.of_non_finite_value(leaves)
        self._add_rules(inspector)
        used = [judged.group.evaluator for judged in leaves if judged.group]
        self.precisions += map(_precision_of, used or [evaluators.widened or evaluators.own])

    def add_audit(self, inspections: Sequence[Inspection], inspector: Inspector) -> None:
        """Add rules that were checked alone. Their operands are listed in place of leaves."""
        self.precisions.append("each rule alone")
        for found in inspections:
            name = found.suspect.definition.name
            results = leaf_results(found.operands, inspector, self.notes)
            self.leaves += [replace(leaf, path=f"{name}: {leaf.path}") for leaf in results]
            self.leaves += [] if results else [skipped_result(name, self.options.modes[0])]
            self.notes += notes.gaps_within_tolerance(found.operands, f"{name}: ")
        for found in rules.innermost(inspections):
            self.culprits += rules.culprits(found, inspector)
        self.deliberate += rules.declarable(found.suspect for found in rules.innermost(inspections))
        self._add_rules(inspector)
        if not inspections:
            self.notes.append(
                "No custom rule was checked. Use `check` for the function as a whole."
            )

    def _add_rules(self, inspector: Inspector) -> None:
        inspections = [found for found in inspector.done.values() if found.suspect.kind]
        self.rules += [rules.rule_result(found) for found in inspections if found.operands]
        self.notes += notes.skipped_rules(inspections)

    def build(self, kind: str) -> Report:
        verdict = overall(leaf.verdict for leaf in self.leaves)
        found = self.culprits
        if verdict is Verdict.FAIL and not found and kind not in ("compare", "audit"):
            found = culprits.untraced_culprit(self.fn)
        first_of_each = {(c.name, c.file, c.line): c for c in reversed(found)}
        deliberate = self.deliberate if self.problem.claim.takes_options else []
        to_paste = notes.line_to_paste(self.options.intended, deliberate)
        given = notes.of_non_finite_arguments(self.problem, self.leaves)
        is_plain_check = kind == "check" and self.problem.claim.takes_options
        random = notes.of_one_draw(self.problem) if is_plain_check else ()
        return Report(
            kind=kind,
            function=defined_at(self.fn).name,
            verdict=verdict,
            preface="" if kind == "audit" else notes.preface(self.fn, self.problem),
            leaves=tuple(self.leaves),
            culprits=tuple(reversed(first_of_each.values())),
            rules=tuple(self.rules),
            notes=tuple(
                dict.fromkeys([*to_paste, *given, *random, *self.problem.notes, *self.notes])
            ),
            evaluations=self.meter.evaluations,
            seed=int(self.options.seed),
            backend=self.problem.backend,
            route=", and ".join(dict.fromkeys(self.precisions)),
        )


def _precision_of(evaluator: Evaluator) -> str:
    backend = evaluator.setting.problem.backend
    if not evaluator.widened:
        return f"the function's own dtype on {backend}"
    return f"float64 on {backend if evaluator.device is None else 'the host cpu'}"
