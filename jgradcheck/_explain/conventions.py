"""Where a rule is wrong by a convention: a conjugate, or the phase of an eigenvector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from jgradcheck._explain import patterns
from jgradcheck._judge.findings import GAPS
from jgradcheck._measure.rules import Inspection, Inspector
from jgradcheck._measure.search import Search
from jgradcheck._measure.stage import Judged, Stage
from jgradcheck._measure.view import View
from jgradcheck._report.results import Cause, Verdict

_DECOMPOSITIONS = {"eig", "eigh", "svd"}

_PHASE = (
    "Each complex eigenvector or singular vector has an arbitrary phase, and the rule may assume "
    "another than the function picks. Check a result that ignores the phases, such as abs(v)."
)
_CONJUGATE = "It is right but for a missing conjugate, or one too many."
_REAL_ONLY = "It is right for real operands, so look for a missing conjugate."


def convention(found: Inspection, inspector: Inspector) -> str:
    """A sentence on the convention that a faulty rule breaks. Empty if there is none."""
    judged = found.worst_operand
    problem = judged.stage.base
    has_complex_results = any(map(jnp.iscomplexobj, problem.outputs.arrays))
    is_complex = has_complex_results or any(map(jnp.iscomplexobj, problem.xs))
    if not is_complex or judged.decision.finding.reason not in GAPS:
        return ""
    try:
        if _pattern(judged) is Cause.MISSING_CONJUGATE:
            return _CONJUGATE
        if has_complex_results and _decomposes(found):
            return _PHASE
        return _REAL_ONLY if _passes_on_reals(judged, inspector) else ""
    except Exception:  # The rule is convicted, whether or not it runs at other operands.
        return ""


def _pattern(judged: Judged) -> Cause | None:
    if judged.evaluator is None or judged.locate is None:
        return None
    at, effort = judged.locate(), judged.decision.finding.effort
    view = View(judged.evaluator, judged.leaf, judged.stage.options.rtol, effort)
    return patterns.rearrangement(Search(view, at.direction, at.weights))


def _decomposes(found: Inspection) -> bool:
    return any(site.name in _DECOMPOSITIONS for site in (found.suspect.site, *found.suspect.inner))


def _passes_on_reals(judged: Judged, inspector: Inspector) -> bool:
    stage, base = judged.stage, judged.stage.base
    if stage.options.order > 1 or not any(map(jnp.iscomplexobj, base.xs)):
        return False

    def on_reals(*xs: Any) -> Sequence[Any]:
        results = base.fn(*(x.astype(like.dtype) for x, like in zip(xs, base.xs, strict=True)))
        return [y.real for y in results]

    real = replace(base, fn=on_reals, xs=[x.real for x in base.xs])
    alone = Stage(real, real, stage.mode, stage.options, stage.meter, whole=False)
    decision = inspector.decide(alone, judged.leaf).decision
    return decision.verdict is Verdict.PASS and decision.finding.sensitivity < 1
