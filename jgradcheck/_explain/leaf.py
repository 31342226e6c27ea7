"""From a decision to a leaf's result: where, by how much, and what to try."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.leafwise import LARGE
from jgradcheck._explain import extent, patterns, rules
from jgradcheck._explain.entry import describe
from jgradcheck._explain.sentences import MOVE, SENTENCES
from jgradcheck._judge.differences import Location
from jgradcheck._judge.evidence import Mismatch
from jgradcheck._judge.findings import GAPS, LOSSES, Doubt, Fault
from jgradcheck._judge.verdict import SKIPPED
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.probe import Probe
from jgradcheck._measure.rules import Inspector
from jgradcheck._measure.search import EntrySearch
from jgradcheck._numerics.arrays import only
from jgradcheck._numerics.bisection import largest_share
from jgradcheck._report.phrases import count, ratio
from jgradcheck._report.results import Cause, LeafResult, Verdict
from jgradcheck._runtime.errors import Attempt

_ENTRIES_LISTED = 64  # Enough for a plot to show the shape of the trouble.
_EVALUATIONS_EACH = 120  # About what an explanation takes, until one has shown it.

_NO_DERIVATIVE = (Doubt.KINK, Doubt.JUMP, Doubt.UNDEFINED, Doubt.TOO_FAST)


def leaf_results(
    leaves: Sequence[Judged], inspector: Inspector, notes: list[str]
) -> list[LeafResult]:
    """A result for each leaf. The worst are explained while the budget lasts, as `notes` says."""
    results = {judged: _listed(judged) for judged in leaves}
    waiting = sorted(filter(_has_particulars, leaves), key=_priority)
    if not waiting:
        return list(results.values())
    meter, budget = waiting[0].subcheck.meter, waiting[0].subcheck.affordable
    meter.later.pop("diagnosis", None)
    start, each = meter.evaluations, _EVALUATIONS_EACH
    for done, judged in enumerate(waiting):
        spent = meter.evaluations - start
        if spent >= budget:
            notes.append(_out_of_budget(waiting[done:]))
            break
        each = max(spent // done, 1) if done else each
        meter.expect(each * min(len(waiting) - done, math.ceil((budget - spent) / each)))
        results[judged] = _explained(results[judged], judged, inspector)
    return list(results.values())


def _out_of_budget(left: Sequence[Judged]) -> str:
    subcheck, leaf = left[0].subcheck, left[0].leaf
    note = (
        f"Diagnosis ran out of its budget of {subcheck.affordable:,} evaluations, so the worst "
        f"entry was not sought in {count(len(left), 'leaf', 'leaves')}."
    )
    if not subcheck.whole or leaf >= len(subcheck.base.xs):  # It is no argument of the user's.
        return note
    return f"{note} To have one explained, check it alone: wrt={subcheck.base.paths[leaf]!r}."


def _priority(judged: Judged) -> tuple[bool, bool, float]:
    """Failures come first, by their error. A large leaf takes long to search, so it goes last."""
    error, x = judged.finding.error, judged.subcheck.problem.xs[judged.leaf]
    undecided = judged.verdict is not Verdict.FAIL
    return undecided, x.size > LARGE, -math.inf if math.isnan(error) else -error


def _has_particulars(judged: Judged) -> bool:
    reason = judged.finding.reason
    return reason in _NO_DERIVATIVE or (
        isinstance(reason, Fault) and reason is not Fault.MISSES_SLOPE
    )


def _listed(judged: Judged) -> LeafResult:
    """What is known without a further measurement."""
    subcheck, finding = judged.subcheck, judged.finding
    x = subcheck.problem.xs[judged.leaf]
    cause, sentence = SENTENCES.get(finding.reason, (None, ""))
    return LeafResult(
        path=subcheck.problem.paths[judged.leaf],
        order=subcheck.options.order,
        mode=subcheck.mode,
        verdict=judged.verdict,
        error=float(finding.error),
        sensitivity=float(finding.sensitivity),
        rounding=float(finding.rounding),
        cause=cause,
        detail=sentence.format(error=ratio(finding.error)),
        shape=tuple(x.shape),
        dtype=x.dtype.name,
        error_by_step=judged.error_by_step,
    )


def _explained(result: LeafResult, judged: Judged, inspector: Inspector) -> LeafResult:
    # The verdict stands, even if the function fails at a step that only the explanation takes.
    with Attempt("find the worst entry") as attempt:
        return replace(result, **_particulars(judged, inspector))
    detail = f"{result.detail} No entry could be named: {attempt.error!r}"
    return replace(result, detail=detail.strip())


def skipped_result(name: str, mode: str) -> LeafResult:
    """Stands for the operands of a rule that could not be checked."""
    cause, detail = SENTENCES[SKIPPED.finding.reason]
    figures: dict[str, Any] = {"error": math.nan, "sensitivity": math.inf}
    return LeafResult(
        path=name,
        order=1,
        mode=mode,
        verdict=SKIPPED.verdict,
        cause=cause,
        detail=detail,
        **figures,
    )


def _particulars(judged: Judged, inspector: Inspector) -> dict[str, Any]:
    """The fields of a result that take further measurements."""
    subcheck, reason = judged.subcheck, judged.finding.reason
    if reason is Fault.REFERENCE_DIFFERS:
        return _values(subcheck.values.reference_mismatch, "but the reference gives")
    if reason is Fault.FORWARD_DIFFERS:
        return _values(
            subcheck.values.forward_mismatch, "in the forward rule, but the function itself gives"
        )
    if reason is Fault.WRONG_RULE:
        wrong = [found for found in inspector.done.values() if found.affected]
        found = next((x for x in wrong if x.affected >> judged.leaf & 1), wrong[0])
        name = found.suspect.definition.name
        return {"detail": f"It depends on `{name}`, whose rule {rules.fault(found)}."}
    return _worst_entry(judged, judged.locate()) if judged.locate else {}


def _values(mismatch: Mismatch | None, versus: str) -> dict[str, Any]:
    assert mismatch is not None
    return {
        "cause": Cause.FORWARD_DIFFERS,
        "output": mismatch.output,
        "analytic": mismatch.found,
        "numeric": mismatch.expected,
        "detail": f"The value of {mismatch.output} is {mismatch.found:.6g} {versus} "
        f"{mismatch.expected:.6g}. Make the two compute the same thing.",
    }


def _worst_entry(judged: Judged, at: Location) -> dict[str, Any]:
    subcheck, finding = judged.subcheck, judged.finding
    group = judged.group
    assert group is not None
    # Where only the rounding is at fault, we quote the gradient that the user really gets.
    tested = subcheck.evaluators.own if finding.reason in LOSSES else group.evaluator
    is_argument = subcheck.whole and judged.leaf < len(subcheck.base.xs)
    path = subcheck.base.paths[judged.leaf] if is_argument else None
    if finding.reason in GAPS:
        entry, facts = _mismatch(group, at, path)
    else:
        entry = _entry_behind_output(group, tested, at) if at.entry is None else at.entry
        facts = _extent_of(group, at)
    output, found = describe(
        group, tested, entry, float(at.direction[entry]), at.weights, at.output
    )
    facts |= found
    if finding.reason in GAPS and facts["cause"] is None and len(group.evaluator.outputs.spans) > 1:
        # The other outputs' sound gradients may have blurred a pattern.
        span = next(span for span in group.evaluator.outputs.spans if output < span.stop)
        alone = replace(at, weights=only(at.weights, span), entry=entry)
        narrowed = _mismatch(group, alone, path)[1]
        facts |= {name: narrowed[name] for name in ("cause", "detail")}
    if finding.reason is Doubt.KINK:
        facts["detail"] = _kink_sentence(facts)
    return facts


def _mismatch(group: Group, at: Location, path: str | None) -> tuple[int, dict[str, Any]]:
    search = EntrySearch(group, at)
    found = extent.find(search, at.entry)
    cause, detail = patterns.recognise(search, found.wrong, path)
    worst = max(found.wrong, key=lambda i: found.wrong[i].gap / abs(at.direction[i]))
    gaps = {i // group.width: float(c.error) for i, c in sorted(found.wrong.items())}
    facts = {"cause": cause, "detail": detail, "extent": found.words}
    return worst, facts | {"wrong_entries": tuple(gaps.items())}


def _extent_of(group: Group, at: Location) -> dict[str, Any]:
    if at.errors is None:
        return {}
    errors = at.errors.reshape(-1, group.width).max(axis=1)
    entries = np.flatnonzero(errors)
    listed = entries[:: len(entries) // _ENTRIES_LISTED + 1]
    return {
        "extent": extent.words(group.x.shape, entries),
        "wrong_entries": tuple((int(i), float(errors[i])) for i in listed),
    }


def _entry_behind_output(group: Group, tested: Evaluator, at: Location) -> int:
    """In forward mode only the output is known: find the entry that moves it most wrongly."""
    assert at.output is not None
    weights = only(np.ones(at.weights.size), at.output)

    def gap(positions: range) -> float:
        vector = only(at.direction, positions)
        numeric = Probe.along(group, vector, weights).measure(group.quick_steps).slopes.slope[0]
        claimed = tested.terms(group.leaf, vector, weights).sum()
        return float(np.nan_to_num(claimed, posinf=0, neginf=0) - numeric)

    return largest_share(at.direction.size, gap) or 0


def _kink_sentence(facts: dict[str, Any]) -> str:
    left, right = facts["slopes"]
    if left == right:
        return (
            "The slope depends on the direction, as at a tie among several entries or a cusp, so "
            f"there is no derivative. {MOVE}"
        )
    analytic, slack = facts["analytic"], abs(right - left) / 1000
    between = abs(analytic - left) + abs(analytic - right) <= abs(right - left) + slack
    return (
        "The one-sided slopes differ, so there is no derivative. Autodiff's value "
        f"{'lies' if between else 'does not lie'} between them. {MOVE}"
    )
