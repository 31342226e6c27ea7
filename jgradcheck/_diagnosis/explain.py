"""From a finding to the fields of a leaf's result: where, by how much, and what to try."""

from dataclasses import replace
from typing import Any

import numpy as np

from jgradcheck._diagnosis import extent, patterns
from jgradcheck._diagnosis.entry import describe
from jgradcheck._report.results import Cause
from jgradcheck._study.finding import Evidence, Finding, Outcome
from jgradcheck._study.search import Search, bisect, part
from jgradcheck._study.view import View

_ENTRIES_LISTED = 64  # Enough for a plot to show the shape of the trouble.

_SENTENCES = {
    Cause.NON_FINITE: "The function has a finite derivative here, but autodiff does not. Look for "
    "a root, log or division at zero. A `where` after it does not help: make its input safe.",
    Cause.LOST_IN_DTYPE: "The rules are right in float64, but in its own dtype the gradient is "
    "off by more than ordinary rounding. Look for an overflow, an underflow or a stalled sum.",
    Cause.NOT_REPEATABLE: "The function gives different answers for the same arguments, so it has "
    "no one derivative. Pass its randomness in as a key, and keep state out of it.",
    Cause.UNRESOLVED: "The function varies faster than the finest step that its arithmetic allows. "
    "Shift or rescale the input, or use a wider dtype.",
    Cause.UNDEFINED: "The function is NaN or infinite here, or on one side, so it has no "
    "derivative. Check at a point inside its domain.",
}
_MOVE = "Check at a point a little way off, or leave this leaf out with `wrt`."


def explain(finding: Finding, leaf: int, rtol: float | None) -> dict[str, Any]:
    """The cause and the worst entry, as far as they can be had."""
    cause, evidence = finding.cause, finding.evidence
    facts: dict[str, Any] = {"cause": cause, "detail": _SENTENCES.get(cause, "") if cause else ""}
    if evidence is None or finding.bench is None:
        return facts | finding.facts
    view = View(finding.bench, leaf, rtol)
    tested = View(evidence.under_test, leaf, rtol) if evidence.under_test else view
    entry = evidence.entry
    if cause is None:
        entry, found = _mismatch(view, evidence)
        facts |= found
    elif finding.outcome is Outcome.DISAGREES:
        entry = _spoilt_entry(view, tested, evidence) if entry is None else entry
        facts |= _extent_of(view, evidence)
    assert entry is not None
    step, weights, output = float(evidence.direction[entry]), evidence.weights, evidence.output
    output, found = describe(view, tested, entry, step, weights, output)
    facts |= found
    if facts["cause"] is None and len(view.outputs.spans) > 1:
        # The other outputs' sound gradients may have blurred a pattern.
        span = next(span for span in view.outputs.spans if output < span.stop)
        alone = replace(evidence, weights=part(weights, span.start, span.stop), entry=entry)
        narrowed = _mismatch(view, alone)[1]
        facts |= {name: narrowed[name] for name in ("cause", "detail")}
    if cause in (Cause.KINK, Cause.JUMP):
        facts["detail"] = _rough_sentence(cause, facts)
    return facts | finding.facts


def _mismatch(view: View, evidence: Evidence) -> tuple[int, dict[str, Any]]:
    search = Search(view, evidence.direction, evidence.weights)
    survey = extent.survey(search, evidence.entry)
    cause, detail = patterns.recognise(search, survey.wrong)
    worst = max(survey.wrong, key=lambda i: survey.wrong[i].gap / abs(evidence.direction[i]))
    gaps = {i // view.width: float(c.error) for i, c in sorted(survey.wrong.items())}
    facts = {"cause": cause, "detail": detail, "extent": survey.extent}
    return worst, facts | {"wrong_entries": tuple(gaps.items())}


def _extent_of(view: View, evidence: Evidence) -> dict[str, Any]:
    if evidence.errors is None:
        return {}
    errors = evidence.errors.reshape(-1, view.width).max(axis=1)
    entries = np.flatnonzero(errors)
    listed = entries[:: len(entries) // _ENTRIES_LISTED + 1]
    return {
        "extent": extent.words(view.x.shape, entries),
        "wrong_entries": tuple((int(i), float(errors[i])) for i in listed),
    }


def _spoilt_entry(view: View, tested: View, evidence: Evidence) -> int:
    """In forward mode only the output is known: find the entry that moves it most wrongly."""
    assert evidence.output is not None
    only = part(np.ones(evidence.weights.size), evidence.output, evidence.output + 1)

    def gap(start: int, stop: int) -> float:
        direction = part(evidence.direction, start, stop)
        numeric = view.weighted_slope(direction, only, view.short).slope[0]
        return float(
            np.nan_to_num(tested.terms(direction, only).sum(), posinf=0, neginf=0) - numeric
        )

    return bisect(evidence.direction.size, gap) or 0


def _rough_sentence(cause: Cause, facts: dict[str, Any]) -> str:
    if cause is Cause.JUMP:
        return f"The function jumps here, so it has no derivative. {_MOVE}"
    left, right = facts["slopes"]
    if left == right:
        return (
            "The slope depends on the direction, as at a tie among several entries or a cusp, so "
            f"there is no derivative. {_MOVE}"
        )
    analytic, slack = facts["analytic"], abs(right - left) / 1000
    between = abs(analytic - left) + abs(analytic - right) <= abs(right - left) + slack
    return (
        "The one-sided slopes differ, so there is no derivative. Autodiff's value "
        f"{'lies' if between else 'does not lie'} between them. {_MOVE}"
    )
