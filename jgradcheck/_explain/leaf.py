"""Turn the judge's decision on a leaf into its result: where, by how much, and what to try."""

import cmath
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.leafwise import LARGE
from jgradcheck._explain import (
    against_autodiff,
    extent,
    losses,
    patterns,
    rules,
    steps,
    training_step,
)
from jgradcheck._explain.entry import quote
from jgradcheck._explain.fault_search import FaultSearch
from jgradcheck._explain.values import wrong_value
from jgradcheck._explain.wording import Wording
from jgradcheck._judge.differences import Location
from jgradcheck._judge.findings import GAPS, LOSSES, Doubt, Fault, Finding
from jgradcheck._judge.verdict import overall
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.probe import Probe
from jgradcheck._measure.rules import Inspector
from jgradcheck._numerics.arrays import only
from jgradcheck._numerics.bisection import largest_share
from jgradcheck._problem.gradient import SuppliedGradient
from jgradcheck._report.figures import count
from jgradcheck._report.results import Cause, LeafResult, Verdict
from jgradcheck._runtime.errors import Attempt

_ENTRIES_LISTED = 64  # Enough for a plot to show the shape of the trouble.
_EVALUATIONS_EACH = 120  # The progress bar's first guess at the cost of an explanation.
_SLACK_OF_SLOPES = 1e-3  # One-sided slopes are accurate to about this share of their distance.

_SHOULD_BE_ZERO = "{Claim} gives a slope here, though {truth} is zero."

_NO_DERIVATIVE = (Doubt.KINK, Doubt.JUMP, Doubt.UNDEFINED, Doubt.TOO_FAST)
_WRONG_VALUES = (Fault.REFERENCE_DIFFERS, Fault.FORWARD_DIFFERS)
_TINY_STEPS = (Doubt.STAIRCASE, Fault.MISSES_SLOPE)


def leaf_results(
    leaves: Sequence[Judged], inspector: Inspector, notes: list[str]
) -> list[LeafResult]:
    """A result for each leaf.

    Explanations take further evaluations, so the worst leaves are explained first. If the budget
    runs out before the rest, a sentence about that is appended to `notes`.
    """
    results = {judged: _listed(judged) for judged in leaves}
    value_fields = cache(wrong_value)  # All the leaves of a subcheck share its values.
    for judged in (judged for judged in leaves if judged.finding.reason in _WRONG_VALUES):
        fields = value_fields(judged.subcheck, judged.finding.reason)
        results[judged] = replace(results[judged], **fields)
    waiting = sorted(filter(_has_particulars, leaves), key=_priority)
    if not waiting:
        return list(results.values())
    meter, budget = waiting[0].subcheck.meter, waiting[0].subcheck.affordable
    meter.later.pop("diagnosis", None)
    start, each = meter.evaluations, _EVALUATIONS_EACH
    for done, judged in enumerate(waiting):
        spent = meter.evaluations - start
        each = max(spent // done, 1) if done else each
        if done and spent + each > budget:
            notes.append(_out_of_budget(waiting[done:]))
            break
        meter.expect(each * min(len(waiting) - done, math.ceil((budget - spent) / each)))
        results[judged] = _explained(results[judged], judged, inspector)
    return list(results.values())


def _out_of_budget(left: Sequence[Judged]) -> str:
    subcheck, leaf = left[0].subcheck, left[0].leaf
    note = (
        f"To keep diagnosis near its budget of {subcheck.affordable:,} evaluations, the worst "
        f"entry was not sought in {count(len(left), 'leaf', 'leaves')}. An error without an entry "
        "was measured along a direction, and single entries may be off by far more."
    )
    is_argument = subcheck.whole and leaf < len(subcheck.base.xs)
    if not is_argument or not subcheck.base.claim.takes_options:  # Then `wrt` cannot select it.
        return note
    return f"{note} To have one explained, check it alone: wrt={subcheck.base.paths[leaf]!r}."


def _priority(judged: Judged) -> tuple[bool, bool, float]:
    """Failures come first, by their error. A large leaf takes long to search, so it goes last."""
    error, x = judged.finding.error, judged.subcheck.problem.xs[judged.leaf]
    undecided = judged.verdict is not Verdict.FAIL
    return undecided, x.size > LARGE, -math.inf if math.isnan(error) else -error


def _has_particulars(judged: Judged) -> bool:
    """Whether further measurements can add to what the judge's reason says."""
    reason = judged.finding.reason
    is_wrong_derivative = isinstance(reason, Fault) and reason not in _WRONG_VALUES
    return is_wrong_derivative or reason in (*_NO_DERIVATIVE, *_TINY_STEPS, Doubt.GUARD)


def _listed(judged: Judged) -> LeafResult:
    """The result as far as it is known without further measurements."""
    subcheck, finding = judged.subcheck, judged.finding
    x = subcheck.problem.xs[judged.leaf]
    wording = Wording.of(subcheck.base)
    cause, detail = wording.summary(finding)
    compared_with = wording.compared_with
    if finding.reason in _WRONG_VALUES:
        # Values are compared with the reference's, or else with the function's own.
        cause = Cause.FORWARD_DIFFERS
        compared_with = "reference" if finding.reason is Fault.REFERENCE_DIFFERS else ""
    return LeafResult(
        path=subcheck.problem.paths[judged.leaf],
        order=subcheck.options.order,
        mode=subcheck.mode,
        verdict=judged.verdict,
        error=float(finding.error),
        sensitivity=float(finding.sensitivity),
        rounding=float(finding.rounding),
        cause=cause,
        detail=detail,
        shape=tuple(x.shape),
        dtype=x.dtype.name,
        error_by_step=judged.error_by_step,
        supplied_by=wording.supplied_by,
        compared_with=compared_with,
    )


def _explained(result: LeafResult, judged: Judged, inspector: Inspector) -> LeafResult:
    # The verdict stands, even if the function fails at a step that only the explanation takes.
    with Attempt("find the worst entry", survives_own_bugs=True) as attempt:
        return replace(result, **_particulars(judged, result.detail, inspector))
    detail = f"{result.detail} No entry could be named: {attempt.describe()}."
    return replace(result, detail=detail.strip())


def skipped_result(name: str, mode: str) -> LeafResult:
    """The one result that an audit lists for a rule that could not be checked."""
    cause, detail = Wording().summary(Finding(Doubt.SKIPPED))
    figures: dict[str, Any] = {"error": math.nan, "sensitivity": math.inf}
    return LeafResult(
        path=name,
        order=1,
        mode=mode,
        verdict=overall([]),
        cause=cause,
        detail=detail,
        **figures,
    )


def _particulars(judged: Judged, detail: str, inspector: Inspector) -> dict[str, Any]:
    """The fields of a result that take further measurements. `detail` is its sentence so far."""
    subcheck, reason = judged.subcheck, judged.finding.reason
    wording = Wording.of(subcheck.base)
    if reason is Fault.WRONG_RULE:
        wrong = [found for found in inspector.done.values() if found.affected]
        found = next((x for x in wrong if x.affected >> judged.leaf & 1), wrong[0])
        name = found.suspect.definition.name
        return {"detail": f"It depends on `{name}`, whose rule {rules.fault(found)}."}
    if reason is Doubt.GUARD:
        return steps.guarded_entry(judged, wording)
    if reason in _TINY_STEPS:
        return {"detail": steps.sentence(judged, wording) or detail}
    if judged.locate is None:
        return {}
    is_gradient = isinstance(subcheck.base.claim, SuppliedGradient)
    if is_gradient and judged.by_autodiff and reason is Fault.DISAGREES:
        facts = against_autodiff.particulars(judged, judged.locate())
    else:
        facts = _worst_entry(judged, judged.locate(), detail)
    return facts | _for_supplied(judged, facts) if wording.supplied_by and subcheck.whole else facts


def _for_supplied(judged: Judged, facts: dict[str, Any]) -> dict[str, Any]:
    """What is known to go wrong in training steps and hand-written gradients."""
    reason, detail = judged.finding.reason, facts["detail"]
    if reason in LOSSES:
        return {"detail": training_step.loss_sentence(judged, detail)}
    hint = reason in GAPS and training_step.hint(judged, has_pattern=facts["cause"] is not None)
    return {"detail": f"{detail.replace(patterns.NO_PATTERN, '')} {hint}".strip()} if hint else {}


def _worst_entry(judged: Judged, at: Location, detail: str) -> dict[str, Any]:
    """The fields that name the entry that is most wrong, or one that has no derivative."""
    subcheck, reason, group = judged.subcheck, judged.finding.reason, judged.group
    assert group is not None
    wording = Wording.of(subcheck.base)
    if reason in GAPS:
        entry, facts = _mismatch(judged, at)
    else:
        tested = subcheck.evaluators.own if reason in LOSSES else group.evaluator
        entry = _entry_behind_output(group, tested, at) if at.entry is None else at.entry
        facts = _extent_of(group, at) | {"detail": detail}
    quotation, spans = quote(judged, at, entry), group.evaluator.outputs.spans
    facts |= quotation.fields
    if reason in GAPS and facts["cause"] in (None, Cause.CONSTANT_FACTOR) and len(spans) > 1:
        # The right gradients of the other outputs may have hidden a pattern in this one's, or have
        # made a factor that holds only for our weights.
        span = next(span for span in spans if quotation.output < span.stop)
        narrowed = _mismatch(judged, replace(at, weights=only(at.weights, span), entry=entry))[1]
        facts |= {name: narrowed[name] for name in ("cause", "detail")}
    if judged.finding.by_cancellation:  # Rounding errors follow no pattern, except by chance.
        facts["cause"], facts["detail"] = wording.summary(judged.finding)
    elif facts["detail"] == patterns.NO_PATTERN and abs(facts["numeric"]) <= facts["uncertainty"]:
        is_clear = facts.get("entry_shows_fault", True)
        facts["detail"] = wording.fill(_SHOULD_BE_ZERO) if is_clear else patterns.NO_PATTERN
    elif reason in (Fault.IMPRECISE_RULE, Fault.OVER_MAX_ROUNDING):
        facts["detail"] = f"{facts['detail']} {losses.of_jax_grad(judged)}".strip()
    elif reason is Doubt.KINK:
        facts["detail"] = f"{wording.fill(_kink_sentence(facts))} {wording.advice_to_move}"
    elif reason is Doubt.UNDEFINED and all(
        map(cmath.isfinite, [facts["analytic"], *facts["slopes"]])
    ):
        facts["detail"] += (
            " The figures are for this entry moving alone, which stays in the domain."
        )
    return facts | {"detail": f"{facts['detail']} {quotation.remark}".strip()}


def _mismatch(judged: Judged, at: Location) -> tuple[int, dict[str, Any]]:
    """For a wrong formula: the position that is most wrong, and the extent and pattern."""
    group, facts = judged.group, dict[str, Any]()
    assert group is not None
    search = FaultSearch(group, at)
    is_linear = patterns.is_linear(search)
    if not is_linear and group.evaluator.reverse and at.weights.size == 1:
        # The error depends on the cotangent. We describe that of `jax.grad`, if it has one.
        of_grad = FaultSearch(group, replace(at, weights=np.ones(1)))
        if search.is_wrong(of_grad.whole):
            search, at, facts = of_grad, replace(at, entry=None), {"error": of_grad.whole.error}
    found = extent.find(search, at.entry)
    cause, detail = patterns.recognise(judged, search, found.wrong, linear=is_linear)
    worst = max(found.wrong, key=lambda i: found.wrong[i].gap / abs(at.direction[i]))
    gaps = {i // group.width: float(c.error) for i, c in sorted(found.wrong.items())}
    facts |= {"cause": cause, "detail": detail, "extent": found.words}
    return worst, facts | {"wrong_entries": tuple(gaps.items())}


def _extent_of(group: Group, at: Location) -> dict[str, Any]:
    """The fields for the extent, where the judge already has the error of every entry."""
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
            "there is no derivative."
        )
    analytic, slack = facts["analytic"], _SLACK_OF_SLOPES * abs(right - left)
    between = abs(analytic - left) + abs(analytic - right) <= abs(right - left) + slack
    return (
        "The one-sided slopes differ, so there is no derivative. {Claim}'s value "
        f"{'lies' if between else 'does not lie'} between them."
    )
