"""What a project's settings make of the rows of a watch, and why a run fails."""

from collections.abc import Sequence
from dataclasses import replace

from jgradcheck._report.figures import count
from jgradcheck._report.results import RuleResult, Verdict
from jgradcheck._report.watched import state
from jgradcheck._watch.settings import Settings, qualified

_RULES_NAMED = 3  # The reasons for a failure go into one line.

Declared = Sequence[Sequence[str]]  # For each row, the items of the settings that stand for it.


def with_declarations(
    rows: Sequence[RuleResult], declared: Declared, settings: Settings
) -> list[RuleResult]:
    """The rows, marked as intended or as known failures. A name for several of them says so."""

    def marked(row: RuleResult, items: Sequence[str]) -> RuleResult:
        intended = any(item in settings.intended for item in items)
        sentences = [] if intended else [row.detail]
        for item in items:
            if (namesakes := sum(item in others for others in declared)) > 1:
                alone = _item_for(row)
                mend = f" To declare only this one, write {alone!r}." if alone != item else ""
                sentences.append(f"The name {item!r} matches {namesakes} rules.{mend}")
        detail = " ".join(filter(None, sentences))
        return replace(
            row, intended=intended, known_failure=bool(items) and not intended, detail=detail
        )

    return list(map(marked, rows, declared))


def _item_for(row: RuleResult) -> str:
    """What stands for this row alone in the settings."""
    name = qualified(row.name, row.file)
    return f"grad({name})" if row.kind == "grad" else name


def objections(
    rows: Sequence[RuleResult], gone: Sequence[str], fail_on: Sequence[str]
) -> list[str]:
    """A clause for each reason to fail the run. `gone` has the known failures with no rule."""

    def in_state(wanted: str) -> list[str]:
        return [row.name for row in rows if state(row) == wanted and not row.intended]

    wrong = [row for row in rows if state(row) == "fail"]
    mended = [row.name for row in rows if row.known_failure and row.verdict is Verdict.PASS]
    reasons = [
        ([row.name for row in wrong if row.kind != "grad"], "wrong rule", ""),
        ([row.name for row in wrong if row.kind == "grad"], "wrong gradient", ""),
        (mended, "known failure", " now right"),
        (gone, "known failure", " matching no rule"),
        *((in_state(each), "rule", f" {each}, which is in `fail_on`") for each in fail_on),
    ]
    return [
        f"{count(len(names), noun)}{clause} ({_listed(names)})"
        for names, noun, clause in reasons
        if names
    ]


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:_RULES_NAMED], *["..."] * (len(names) > _RULES_NAMED)])


def to_paste(
    rows: Sequence[RuleResult], declared: Declared, gone: Sequence[str], settings: Settings
) -> tuple[str, ...] | None:
    """The `known_failures` under which no rule would fail the run. None if they are those now."""
    pairs = list(zip(rows, declared, strict=True))
    stale = {item for row, items in pairs if row.verdict is Verdict.PASS for item in items}
    kept = [item for item in settings.known_failures if item not in stale and item not in gone]
    uncovered = (row for row, items in pairs if not set(items) & set(kept))
    wrong = [row for row in uncovered if row.verdict is Verdict.FAIL]
    rules = {(row.file, row.line) for row in wrong if row.kind != "grad"}

    def needs_item(row: RuleResult) -> bool:
        # A gradient that fails only by a listed rule is then judged on the rest. And nobody wants
        # to accept the NaN of a training script, though a test suite may have to.
        culprits = {(x.file, x.line) for x in row.report.culprits} if row.report is not None else ()
        is_inherited = bool(culprits) and rules.issuperset(culprits)
        return row.kind != "grad" or (bool(row.test) and not is_inherited)

    new = [_item_for(row) for row in wrong if needs_item(row)]
    wanted = tuple(dict.fromkeys([*kept, *new]))
    return None if wanted == settings.known_failures else wanted
