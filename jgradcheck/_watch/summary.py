"""One report from the findings of all processes, with each rule in it once."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jgradcheck._report.results import Report, RuleResult, Verdict
from jgradcheck._watch.declared import objections, to_paste, with_declarations
from jgradcheck._watch.definitions import Definition, definitions
from jgradcheck._watch.findings import CalledRule, Findings, Outcome
from jgradcheck._watch.policy import verdict_of_rule, verdict_of_watch
from jgradcheck._watch.settings import Settings, loss_in, matches

_NEVER_RAN = (
    "it got no values: it was only traced, or lay in a branch that was not taken, in a kernel, or "
    "in a library's own primitive"
)


@dataclass(frozen=True)
class Heading:
    """What a report needs beside the findings.

    Attributes:
        subject: What was watched.
        replay: The command that shows a test's fault again, given the test.
        lost: Notes on findings that are missing.
        gradients: Whether gradients were watched too.
    """

    subject: str
    settings: Settings
    seed: int
    replay: Callable[[str], str]
    lost: Sequence[str] = ()
    gradients: bool = False


def summarised(found: Sequence[Findings], heading: Heading) -> Report:
    same_rule = defaultdict(list)
    for rule in (rule for findings in found for rule in findings.rules):
        same_rule[rule.file, rule.line, rule.name, rule.derivative].append(rule)
    rows = [_called(parts, heading) for _, parts in sorted(same_rule.items())]
    lost = [*heading.lost, *(note for findings in found for note in findings.lost)]
    notes = list(dict.fromkeys([*lost, *(note for findings in found for note in findings.notes)]))
    declared = [parts[0].declared for _, parts in sorted(same_rule.items())]
    settings, uncalled = heading.settings, list(_never_called(found, rows, notes))
    items = settings.declared
    declared += [tuple(x for x in items if matches(x, [d.name], d.file)) for d in uncalled]
    rows = with_declarations([*rows, *map(_uncalled, uncalled)], declared, settings)
    matches_found = [*declared, *(findings.trusted for findings in found)]
    unmatched = [item for item in items if not any(item in each for each in matches_found)]
    # No source shows that a loss is one, so a gradient that was not taken cannot be called gone.
    unmatched = [item for item in unmatched if not loss_in(item)]
    notes += [
        f"`intended` item {x!r} matches no rule." for x in unmatched if x in settings.intended
    ]
    unwatched = {item for findings in found for item in findings.unwatched}
    gone = [
        x for x in unmatched if x in settings.known_failures and x not in unwatched and not lost
    ]
    reasons = objections(rows, gone, settings.fail_on)
    if heading.gradients and not any(row.kind == "grad" for row in rows):
        notes.append(f"No `jax.grad` or `jax.value_and_grad` of {heading.subject} was called.")
    elif not any(row.calls for row in rows):
        notes.append(f"No custom rule of {heading.subject} was called.")

    checked = [(row, row.report) for row in rows if row.report is not None]
    reports = _reports(o for rules in same_rule.values() for rule in rules for o in rule.outcomes)
    wrong = [report for row, report in checked if row.verdict is Verdict.FAIL]
    culprits = {(c.name, c.file, c.line): c for report in wrong for c in report.culprits}
    of_gradients = (report for row, report in checked if row.kind == "grad")
    by_severity = sorted(of_gradients, key=lambda report: report.verdict is not Verdict.FAIL)
    return Report(
        kind="watch",
        function=heading.subject,
        verdict=verdict_of_watch(rows, complete=not lost, has_objections=bool(reasons)),
        objections=tuple(reasons),
        known_failures=to_paste(rows, declared, gone, settings),
        leaves=tuple(
            replace(leaf, path=f"{row.name}: {leaf.path}")
            for row, report in checked
            if report.verdict is row.verdict
            for leaf in report.leaves
        ),
        culprits=tuple(culprits.values()),
        rules=tuple(rows),
        witness=next((report.witness for report in by_severity if report.witness), None),
        notes=tuple(notes),
        evaluations=sum(report.evaluations for report in reports),
        seed=heading.seed,
        backend=reports[0].backend if reports else "cpu",
        route="each rule alone",
    )


def _called(parts: Sequence[CalledRule], heading: Heading) -> RuleResult:
    """The row of a rule that was called. `parts` has an item for each process that called it."""
    rule = min(parts, key=lambda part: part.test)
    outcomes = sorted((o for part in parts for o in part.outcomes), key=lambda o: o.test)
    # As in a search, the points without a derivative are skipped.
    outcomes = [outcome for outcome in outcomes if outcome.has_derivative] or outcomes
    verdicts = defaultdict(list)
    for outcome in outcomes:
        verdicts[outcome.signature, outcome.was_non_finite].append(outcome.verdict)
    verdict = verdict_of_rule(verdicts.values())
    row = RuleResult(
        name=rule.name,
        kind=rule.kind,
        file=rule.file,
        line=rule.line,
        call_site=rule.call_site or None,
        verdict=verdict,
        error=math.nan,
        sensitivity=math.inf,
        calls=sum(part.calls for part in parts),
        test=rule.test,
        executions=sum(part.executions for part in parts),
    )
    trouble = next((part.trouble for part in parts if part.trouble), "")
    if not outcomes:
        sentences = [f"It was called, but {trouble or _NEVER_RAN}.", *rule.remarks]
        return replace(row, detail=" ".join(sentences))

    def explains_verdict(outcome: Outcome) -> bool:
        """Whether it has the rule's verdict, and is not outweighed by a pass at its signature."""
        alike = verdicts[outcome.signature, outcome.was_non_finite]
        is_settled = verdict is Verdict.INCONCLUSIVE and Verdict.PASS in alike
        return outcome.verdict is verdict and not is_settled

    deciding = list(filter(explains_verdict, outcomes))
    shown = min(deciding, key=lambda outcome: not outcome.was_non_finite)
    leaves = [leaf for report in _reports(deciding) for leaf in report.leaves]
    sentences = [shown.detail, *(o.detail for o in outcomes if o.was_non_finite and o is not shown)]
    if trouble and verdict is not Verdict.FAIL:
        which = "Another call" if _reports(outcomes) else "It"
        sentences.append(f"{which} was not checked: {trouble}.")
    own_bugs = {outcome.detail for outcome in outcomes if outcome.hit_own_bug} - {shown.detail}
    sentences += [f"There was another call. {detail}" for detail in sorted(own_bugs)]
    sentences += dict.fromkeys(sentence for part in parts for sentence in part.remarks)
    return replace(
        row,
        error=max((x.error for x in leaves if not math.isnan(x.error)), default=math.nan),
        sensitivity=max(
            (x.sensitivity for x in leaves if x.sensitivity < math.inf), default=math.inf
        ),
        test=shown.test,
        step=shown.step,
        checked=len(
            {
                (o.test, o.signature, o.step)
                for p in parts
                for o in p.outcomes
                if o.report is not None
            }
        ),
        executions=row.executions * max(outcome.trips for outcome in outcomes),
        signatures=tuple(dict.fromkeys(signature for signature, _ in verdicts if signature)),
        detail=" ".join(filter(None, sentences)),
        replay=heading.replay(shown.test) if verdict is Verdict.FAIL else "",
        report=shown.report,
    )


def _reports(outcomes: Iterable[Outcome]) -> list[Report]:
    return [outcome.report for outcome in outcomes if outcome.report is not None]


def _never_called(
    found: Sequence[Findings], called: Sequence[RuleResult], notes: list[str]
) -> Iterator[Definition]:
    """The rules in the source that no process called. Unreadable files are added to `notes`."""
    touched = {place for findings in found for place in findings.touched}
    names = {row.name for row in called}
    for file in sorted({file for findings in found for file in findings.files}):
        try:
            defined = definitions(file)
        except (OSError, SyntaxError, ValueError) as error:
            notes.append(f"{file} could not be searched for rules: {error}.")
            continue
        for each in defined:
            # If all the functions of a rule are in other files, we can match it only by its name.
            by_name = not each.lines and each.wraps in names
            if not by_name and touched.isdisjoint((file, line) for line in each.lines):
                yield each


def _uncalled(definition: Definition) -> RuleResult:
    """The row of a rule that was never called."""
    return RuleResult(
        name=definition.name,
        kind=definition.kind,
        file=definition.file,
        line=definition.line,
        call_site=None,
        verdict=verdict_of_rule([]),
        error=math.nan,
        sensitivity=math.inf,
        calls=0,
    )
