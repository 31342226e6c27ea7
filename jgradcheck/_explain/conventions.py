"""Recognise a complex rule that is wrong only by a conjugate, or by the phase of an eigenvector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jgradcheck._explain import patterns
from jgradcheck._explain.fault_search import FaultSearch
from jgradcheck._judge.findings import GAPS
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.rules import Inspection, Inspector, worst_of
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._report.results import Cause, Verdict
from jgradcheck._runtime.errors import Attempt

_DECOMPOSITIONS = {"eig", "eigh", "svd"}

_PHASE = (
    "Each complex eigenvector or singular vector has an arbitrary phase, and the rule may assume "
    "another than the function picks. Check a result that ignores the phases, such as abs(v)."
)
_CONJUGATE = "It is right but for a missing conjugate, or one too many."
_REAL_ONLY = "It is right for real operands, so look for a missing conjugate."


def convention(found: Inspection, inspector: Inspector) -> str:
    """A sentence on the convention that a faulty rule breaks. Empty if there is none."""
    judged = worst_of(found.operands)
    problem = judged.subcheck.base
    has_complex_results = any(map(jnp.iscomplexobj, problem.outputs.arrays))
    is_complex = has_complex_results or any(map(jnp.iscomplexobj, problem.xs))
    if not is_complex or judged.finding.reason not in GAPS:
        return ""
    with Attempt("test a rule for a convention"):  # The rule is at fault even if this fails.
        if _pattern(judged) is Cause.MISSING_CONJUGATE:
            return _CONJUGATE
        if has_complex_results and _decomposes(found):
            return _PHASE
        return _REAL_ONLY if _passes_on_reals(judged, inspector) else ""
    return ""


def _pattern(judged: Judged) -> Cause | None:
    if judged.group is None or judged.locate is None:
        return None
    return patterns.rearrangement(FaultSearch(judged.group, judged.locate()))


def _decomposes(found: Inspection) -> bool:
    return any(site.name in _DECOMPOSITIONS for site in (found.suspect.site, *found.suspect.inner))


def _passes_on_reals(judged: Judged, inspector: Inspector) -> bool:
    """Whether the rule is right when its operands are real, where a conjugate changes nothing."""
    subcheck, base = judged.subcheck, judged.subcheck.base
    if subcheck.options.order > 1 or not any(map(jnp.iscomplexobj, base.xs)):
        return False

    def on_reals(*xs: Any) -> Sequence[Any]:
        results = base.fn(*(x.astype(like.dtype) for x, like in zip(xs, base.xs, strict=True)))
        return [y.real for y in results]

    real = replace(base, fn=on_reals, xs=[x.real for x in base.xs])
    alone = Subcheck(real, real, subcheck.mode, subcheck.options, subcheck.meter, whole=False)
    decision = inspector.judge_leaf(alone, judged.leaf).decision
    return decision.verdict is Verdict.PASS and decision.finding.sensitivity < 1
