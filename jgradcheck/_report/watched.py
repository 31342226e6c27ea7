"""What the report of a watch says about its rules."""

import json
import os
from collections import Counter
from collections.abc import Iterable

from jgradcheck._report.data import ReportData, RuleData, Verdict
from jgradcheck._report.figures import count

COLUMNS = "verdict", "rule", "defined at", "calls", "checked", "test"
# Worst first, each with its word for the headline.
_STATES = {
    "fail": "wrong",
    "known failure": "known to be wrong",
    "inconclusive": "undecided",
    "pass": "right",
    "intended": "intended",
    "not called": "not called",
}


def state(rule: RuleData) -> str:
    """The word in a rule's first column: its verdict, or why it has none."""
    if rule.calls == 0:
        return "not called"
    if rule.known_failure and rule.verdict is Verdict.FAIL:
        return "known failure"
    return "intended" if rule.intended else str(rule.verdict)


def worst_first(rules: Iterable[RuleData]) -> list[RuleData]:
    return sorted(rules, key=lambda rule: list(_STATES).index(state(rule)))


def headline(report: ReportData) -> str:
    tally = Counter(map(state, report.rules))
    counts = ", ".join(f"{tally[each]:,} {word}" for each, word in _STATES.items() if tally[each])
    gradients = sum(rule.kind == "grad" for rule in report.rules)
    kinds = {"gradient": gradients, "custom rule": len(report.rules) - gradients}
    rows = " and ".join(count(n, noun) for noun, n in kinds.items() if n) or "0 custom rules"
    return f"{rows} in {report.function}" + (f": {counts}." if counts else ".")


def cells(rule: RuleData) -> tuple[str, ...]:
    """A rule's row in the table, with one cell for each of `COLUMNS`."""
    place = rule.call_site if rule.kind == "grad" else None
    place = (place or f"{rule.file}:{rule.line}").removeprefix(os.getcwd() + os.sep)
    place = place.rpartition("site-packages" + os.sep)[2]
    checked = f"{rule.checked:,} of {rule.executions:,}" if rule.executions else ""
    return state(rule), _name(rule), place, f"{rule.calls or 0:,}", checked, rule.test


def _name(rule: RuleData) -> str:
    return f"grad({rule.name})" if rule.kind == "grad" else rule.name


def remarks(report: ReportData) -> list[str]:
    names = Counter(map(_name, report.rules))

    def label(rule: RuleData) -> str:
        return f"`{_name(rule)}`" + f" at {cells(rule)[2]}" * (names[_name(rule)] > 1)

    return [f"{label(rule)}: {rule.detail}" for rule in worst_first(report.rules) if rule.detail]


def failures(report: ReportData) -> list[tuple[ReportData, list[str]]]:
    """The check of each wrong rule, and of each gradient that was not finite, and what to do."""

    def has_nan_from_arguments(rule: RuleData) -> bool:
        has_witness = rule.report is not None and rule.report.witness is not None
        return rule.kind == "grad" and state(rule) == "inconclusive" and has_witness

    wrong = [x for x in report.rules if state(x) == "fail" or has_nan_from_arguments(x)]
    return [(rule.report, _advice(rule)) for rule in wrong if rule.report is not None]


def _advice(rule: RuleData) -> list[str]:
    declare = (
        f'If the rule differs on purpose, add "{rule.name}" to `intended` in [tool.jgradcheck] of '
        "pyproject.toml."
    )
    whole = "its test" if rule.test else f"{rule.executions:,}"
    step = f"That was at step {rule.step:,} of {whole}." if rule.step else ""
    replay = f"Replay: {rule.replay}" if rule.replay else ""
    declare = "" if rule.kind == "grad" else declare
    return list(filter(None, [step * (rule.executions > 1), replay, declare]))


def settings_to_paste(report: ReportData) -> list[str]:
    """A sentence and then lines of TOML. Empty if `known_failures` matches the run."""
    if report.known_failures is None:
        return []
    names = json.dumps(list(report.known_failures), ensure_ascii=False)
    advice = (
        "To accept the wrong rules of this run until they are mended, put this in pyproject.toml:"
    )
    if not any(state(rule) == "fail" for rule in report.rules):
        advice = "To bring the known failures up to date, put this in pyproject.toml:"
    return [advice, "[tool.jgradcheck]", f"known_failures = {names}"]


def last_line(report: ReportData) -> str:
    """Why the run fails. Empty if it does not."""
    return f"gradcheck watch FAILED: {'; '.join(report.objections)}." if report.objections else ""
