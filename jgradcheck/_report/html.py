"""A report as HTML, for notebooks and for the page of a whole test run."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from jgradcheck._report import figures, phrases, watched
from jgradcheck._report.data import Culprit, LeafResult, ReportData, RuleData, Verdict, worst

_IN_FULL = 3
_MAX_ROWS = 200

# Text inherits the page's colour and backgrounds are translucent, so this works in light and dark
# themes. The two `ignore` classes on the outer element stop MathJax from reading `$` as a formula.
_STYLE = """<style>
.jgc{font:14px/1.5 system-ui,sans-serif;max-width:62em;margin:.5em 0;padding:.6em 1em;
border-left:4px solid var(--jgc);background:#8881;overflow-wrap:anywhere}
.jgc-pass{--jgc:#1a7f37}.jgc-fail{--jgc:#cf222e}.jgc-inconclusive{--jgc:#946200}
.jgc .jgc-badge{padding:.1em .6em;border-radius:1em;background:var(--jgc);color:#fff;
font-size:12px;font-weight:600;white-space:nowrap}
.jgc .jgc-card{margin:.6em 0;padding:.3em .8em;border:1px solid #8886;border-radius:6px}
.jgc p{margin:.3em 0}
.jgc pre{margin:.3em 0 .3em 1em;overflow-x:auto}
.jgc code,.jgc pre,.jgc td{font:13px/1.5 ui-monospace,monospace;color:inherit;background:none}
.jgc table{margin:.3em 0;border:0;border-collapse:collapse;table-layout:auto;color:inherit;
font-size:13px}
.jgc table tbody tr:nth-child(n){background:none}
.jgc table th,.jgc table td{padding:.15em 1.2em .15em 0;border:0;text-align:left}
.jgc thead th{border-bottom:1px solid #8886}
.jgc tbody th{font-weight:400}
.jgc details{overflow-x:auto;white-space:nowrap}
.jgc summary{display:list-item;cursor:pointer}
.jgc .jgc-footer{font-size:13px;opacity:.8}
</style>"""


def render(report: ReportData) -> str:
    """An HTML fragment with no scripts and no outside resources."""
    return _STYLE + _report(report)


def render_run(reports: Mapping[str, Sequence[ReportData]], missing: Sequence[str] = ()) -> str:
    """One self-contained page from each test's reports, the worst tests first."""
    tally = Counter(report.verdict for made in reports.values() for report in made)
    summary = figures.count(tally.total(), "gradient check")
    if tally:
        summary += ": " + ", ".join(f"{tally[v]:,} {v}" for v in phrases.SEVERITY if tally[v])
    if missing:
        summary += f"; {figures.count(len(missing), 'test')} missing"
    lost = "".join(f"<p>{escape(phrases.missing(test))}</p>\n" for test in missing)
    tests = sorted(
        reports, key=lambda t: phrases.SEVERITY.index(worst(r.verdict for r in reports[t]))
    )
    body = "".join(f"<h2>{escape(t)}</h2>{''.join(map(_report, reports[t]))}\n" for t in tests)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<meta name="color-scheme" content="light dark"><title>{summary}</title>{_STYLE}'
        "<style>body{font-family:system-ui,sans-serif;margin:2em}h1{font-size:20px}"
        "h2{font:600 14px ui-monospace,monospace;margin:2em 0 0;overflow-wrap:anywhere}</style>"
        f"</head>\n<body><h1>{summary}</h1>\n{lost}{body}</body></html>\n"
    )


def _report(report: ReportData) -> str:
    if report.kind == "watch":
        return _watch(report)
    leaves = phrases.worst_first(report.leaves)
    sentences = [*phrases.findings(report), *phrases.unreached(report), *phrases.assurance(report)]
    parts = [
        f"<p>{_prose(report.preface)}</p>" if report.preface else "",
        f"<p>{_badge(report.verdict)} <strong>{_prose(phrases.headline(report))}</strong></p>",
        *(f"<p>{_prose(sentence)}</p>" for sentence in sentences),
        *map(_leaf, phrases.troubles(report)[:_IN_FULL]),
        f"<p>{_prose(right)}</p>" if (right := phrases.right_leaves(report)) else "",
        *map(_culprit, report.culprits),
        f"<p>To reproduce:</p><pre>{escape(report.witness.code)}</pre>" if report.witness else "",
        *(f"<p>Note: {_prose(note)}</p>" for note in report.notes),
        _noise_table(phrases.noise(report)),
        _leaf_table(leaves),
        _rule_table(phrases.rules_worst_first(report.rules)),
        f'<p class="jgc-footer">{escape(phrases.footer(report))}</p>',
    ]
    return _framed(report, parts)


def _watch(report: ReportData) -> str:
    def row(rule: RuleData) -> str:
        state, *cells = watched.cells(rule)
        return _row(rule.verdict, cells, state)

    head = "".join(f"<th>{column}</th>" for column in watched.COLUMNS)
    rows = "".join(map(row, watched.worst_first(report.rules)))
    parts = [
        f"<p>{_badge(report.verdict)} <strong>{escape(watched.headline(report))}</strong></p>",
        f"<table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>" if rows else "",
        *(f"<p>{_prose(remark)}</p>" for remark in watched.remarks(report)),
        *(f"<p>Note: {_prose(note)}</p>" for note in report.notes),
    ]
    if to_paste := watched.settings_to_paste(report):
        parts += [
            f"<p>{escape(to_paste[0])}</p>",
            f"<pre>{escape(chr(10).join(to_paste[1:]))}</pre>",
        ]
    parts.append(f"<p>{_prose(reason)}</p>" if (reason := watched.last_line(report)) else "")
    for check, advice in watched.failures(report):
        parts += [_report(check), *(f"<p>{_prose(sentence)}</p>" for sentence in advice)]
    return _framed(report, parts)


def _framed(report: ReportData, parts: Sequence[str]) -> str:
    classes = f"jgc jgc-{report.verdict} tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}">{"".join(parts)}</div>'


def _leaf(leaf: LeafResult) -> str:
    rows = "".join(
        f"<tr><th>{escape(label)}</th><td>{escape(value)}</td></tr>"
        for label, value in phrases.evidence(leaf)
    )
    return (
        f'<div class="jgc-card"><p><code>{escape(phrases.title(leaf))}</code>: '
        f"<strong>{escape(phrases.finding(leaf))}</strong></p>"
        f"<table><tbody>{rows}</tbody></table><p>{_prose(leaf.detail)}</p></div>"
    )


def _culprit(culprit: Culprit) -> str:
    return (
        f'<div class="jgc-card"><p><strong>Culprit:</strong> <code>{escape(culprit.name)}</code> '
        f"at {escape(phrases.location(culprit))}</p><p>{_prose(culprit.why)}</p></div>"
    )


def _leaf_table(leaves: Sequence[LeafResult]) -> str:
    def cells(leaf: LeafResult) -> tuple[str, ...]:
        what = leaf.path, phrases.array_type(leaf), phrases.derivative(leaf)
        rounding = "" if math.isnan(leaf.rounding) else figures.ratio(leaf.rounding)
        return *what, *_figures(leaf), rounding, leaf.cause or ""

    columns = "leaf", "type", "derivative", "error", "sensitivity", "rounding", "cause"
    rows = [_row(leaf.verdict, cells(leaf)) for leaf in leaves]
    return _folded_table("Results by leaf", columns, rows, "leaves")


def _noise_table(rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    if not rows:
        return ""
    body = "".join(line("td", cells) for cells in rows[1 : 1 + _MAX_ROWS])
    return f"<table><thead>{line('th', rows[0])}</thead><tbody>{body}</tbody></table>"


def _rule_table(rules: Sequence[RuleData]) -> str:
    columns = "rule", "kind", "where", "error", "sensitivity"
    rows = [_row(r.verdict, (r.name, r.kind, phrases.location(r), *_figures(r))) for r in rules]
    return _folded_table("Custom rules checked alone", columns, rows, "rules")


def _figures(result: LeafResult | RuleData) -> tuple[str, str]:
    if math.isfinite(result.sensitivity):
        return figures.ratio(result.error), figures.bound(result.sensitivity)
    return figures.ratio(result.error), "zero gradient" if result.verdict is Verdict.PASS else ""


def _row(verdict: Verdict, cells: Iterable[str], label: str = "") -> str:
    rest = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
    return f"<tr><th>{_badge(verdict, label)}</th>{rest}</tr>"


def _folded_table(title: str, columns: Iterable[str], rows: Sequence[str], field: str) -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{column}</th>" for column in ("verdict", *columns))
    rest = len(rows) - _MAX_ROWS
    more = f"<p>... and {rest:,} more; see <code>report.{field}</code>.</p>" if rest > 0 else ""
    return (
        f"<details><summary>{title} ({len(rows):,})</summary><table><thead><tr>{head}</tr></thead>"
        f"<tbody>{''.join(rows[:_MAX_ROWS])}</tbody></table>{more}</details>"
    )


def _badge(verdict: Verdict, label: str = "") -> str:
    return f'<span class="jgc-badge jgc-{verdict}">{label or verdict}</span>'


def _prose(text: str) -> str:
    """Escaped text, with `names` set as code."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
