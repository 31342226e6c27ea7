"""A report as plain text: the worst first, and about a screen long whatever the model's size."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from jgradcheck._report import figures, phrases, watched
from jgradcheck._report.data import LeafResult, ReportData, Verdict

_WIDTH = 100
_IN_FULL = 3
_LISTED = 5


def render(report: ReportData) -> str:
    """The text of `report`."""
    if report.kind == "watch":
        return _watch(report)
    troubled = phrases.troubles(report)
    sections = [
        [
            *_wrap(report.preface, ""),
            phrases.headline(report),
            *_search(report),
            *phrases.assurance(report),
        ],
        *_worst_leaves(troubled[:_IN_FULL]),
        list(_other_leaves(troubled[_IN_FULL:])),
        _wrap(phrases.right_leaves(report), ""),
        list(_culprits(report)),
        _noise(report),
        ["To reproduce:", "", textwrap.indent(report.witness.code, "    ")]
        if report.witness
        else [],
        [*_rules(report), *_notes(report), phrases.footer(report)],
    ]
    gap = "\n" if report.ok else "\n\n"
    return gap.join("\n".join(lines) for lines in sections if lines)


def _watch(report: ReportData) -> str:
    """The text of a watch. The table follows the diagnoses, so that it stays on the screen."""
    rows = [watched.COLUMNS, *map(watched.cells, watched.worst_first(report.rules))]
    remarks = [*watched.remarks(report), *(f"Note: {note}" for note in report.notes)]
    sections = [
        *([render(check), *advice] for check, advice in watched.failures(report)),
        [watched.headline(report)],
        _table(rows),
        [line for remark in remarks for line in _wrap(remark, "")],
        watched.settings_to_paste(report),
        list(filter(None, [watched.last_line(report)])),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first row is the heading. A column with nothing under that is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _noise(report: ReportData) -> list[str]:
    if not (rows := phrases.noise(report)):
        return []
    table = (f"  {line}" for line in _table(rows[: 1 + _LISTED]))
    return ["The estimator's noise:", *table, *_more(rows[1:], "leaves")]


def _search(report: ReportData) -> Iterator[str]:
    branches = phrases.unreached(report)
    for sentence in [*phrases.findings(report), *branches[:_LISTED]]:
        yield from _wrap(sentence, "")
    yield from _more(branches, "search.unreached")


def _worst_leaves(leaves: Sequence[LeafResult]) -> Iterator[list[str]]:
    explained = set()
    for leaf in leaves:
        rows = phrases.evidence(leaf)
        lines = [_one_line(leaf, name_mode=not any(phrases.derivative(leaf) in r for r in rows))]
        width = max((len(label) for label, _ in rows), default=0)
        for label, value in rows:
            sign_column = "" if value.startswith("-") else " "
            lines.append(f"  {label:<{width}}  {sign_column}{value}")
        if leaf.detail not in explained:
            lines += _wrap(leaf.detail, "  ")
        explained.add(leaf.detail)
        yield lines


def _other_leaves(leaves: Sequence[LeafResult]) -> Iterator[str]:
    yield from (_one_line(leaf, name_mode=True) for leaf in leaves[:_LISTED])
    if rest := Counter(leaf.verdict for leaf in leaves[_LISTED:]):
        words = {Verdict.FAIL: "wrong", Verdict.INCONCLUSIVE: "undecided"}
        tally = " and ".join(f"{n:,} more {words[verdict]}" for verdict, n in rest.items())
        yield f"... and {tally}; see report.leaves."


def _one_line(leaf: LeafResult, *, name_mode: bool) -> str:
    has_choice = not (leaf.supplied_by or leaf.estimator)
    has_mode = name_mode and has_choice and not phrases.is_reference_value(leaf)
    mode = f" ({phrases.derivative(leaf)})" if has_mode else ""
    return f"{phrases.title(leaf)}: {phrases.finding(leaf)}{mode}"


def _culprits(report: ReportData) -> Iterator[str]:
    for culprit in report.culprits[:_LISTED]:
        yield f"Culprit: `{culprit.name}` at {phrases.location(culprit)}"
        yield from _wrap(culprit.why, "  ")
    yield from _more(report.culprits, "culprits")


def _rules(report: ReportData) -> Iterator[str]:
    if report.rules:
        yield f"{figures.count(len(report.rules), 'custom rule')} checked alone:"
    for rule in phrases.rules_worst_first(report.rules)[:_LISTED]:
        yield f"  {rule.verdict}: `{rule.name}` ({rule.kind}) at {rule.file}:{rule.line}"
    yield from _more(report.rules, "rules")


def _notes(report: ReportData) -> Iterator[str]:
    for note in report.notes[:_LISTED]:
        yield from _wrap(f"Note: {note}", "")
    yield from _more(report.notes, "notes")


def _more(items: Sequence[object], field: str) -> Iterator[str]:
    if len(items) > _LISTED:
        yield f"... and {len(items) - _LISTED:,} more; see report.{field}."


def _wrap(text: str, indent: str) -> list[str]:
    # Paths and file names stay whole, so that they can be copied.
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
