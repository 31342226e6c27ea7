"""Turn a finding, and what blame made of it, into a leaf's result."""

from typing import Any

from jgradcheck._diagnosis.blame import Blame
from jgradcheck._diagnosis.explain import explain
from jgradcheck._diagnosis.rules import SAMPLER, Inspector
from jgradcheck._program.path import FLOAT64, roundoff
from jgradcheck._report.results import Cause, LeafResult, Verdict
from jgradcheck._study.finding import Finding, Outcome
from jgradcheck._study.routes import Routes
from jgradcheck._verdict.tolerance import GREY, allowance

_UNRESOLVED = (
    "The function's change is lost in its own rounding, so differences cannot resolve the "
    "gradient. Take away any large constant offset, check a smaller part, or use a wider dtype."
)
_LOOSE_SOLVER = (
    "Autodiff is off by {:.2g} of the gradient, which a loop that stops at a tolerance can "
    "explain. Tighten the solver's tolerance, or allow the gap with `rtol`."
)
_UNTRIED = (
    "Autodiff is off by {:.2g} of the gradient. Rounded constants might explain that, but not "
    "every rule could be checked that closely. "
    "Use `compare` with a plain version, or a wider dtype."
)


def in_doubt(routes: Routes, leaf: int, finding: Finding) -> bool:
    """Whether the rules on a leaf's path have to be checked alone."""
    if finding.mismatch or routes.subject.surrogate is not None:
        return finding.mismatch
    behind_island = routes.own.evaluator.paths[leaf].backward_islands > FLOAT64
    if finding.outcome is Outcome.ROUGH or finding.bench is None or not behind_island:
        return False
    # Through a whole model, half precision hides errors that show in the kernel alone.
    coarse = finding.bench.evaluator.noise(leaf) > roundoff("float32")
    return finding.outcome is Outcome.UNRESOLVED or coarse


def leaf_result(
    routes: Routes,
    leaf: int,
    order: int,
    finding: Finding,
    blame: Blame | None = None,
    inspector: Inspector | None = None,
) -> LeafResult:
    """Without `blame`, as for a rule checked alone, every gap beyond the tolerance is a failure."""
    x = routes.subject.xs[leaf]
    facts: dict[str, Any] = {
        "error": float(finding.error),
        "sensitivity": float(finding.sensitivity),
        "error_by_step": finding.curve,
    }
    return LeafResult(
        path=routes.subject.paths[leaf],
        order=order,
        mode=routes.setting.mode,
        shape=tuple(x.shape),
        dtype=x.dtype.name,
        **facts | _settle(routes, leaf, finding, blame, inspector),
    )


def _settle(
    routes: Routes, leaf: int, finding: Finding, blame: Blame | None, inspector: Inspector | None
) -> dict[str, Any]:
    outcome, path = finding.outcome, routes.own.evaluator.paths[leaf]
    convicted = blame is not None and leaf in blame.convicted
    if finding.mismatch and path.sampler and finding.cause is None and not convicted:
        return SAMPLER
    if outcome is Outcome.GREY and blame and inspector and not convicted:
        if path.solver:
            return _undecided(_LOOSE_SOLVER.format(finding.error))
        if _rounding_may_explain(finding, leaf):
            if not inspector.rules_out(leaf, finding.error):
                return _undecided(_UNTRIED.format(finding.error))
            routes.notes.append(
                "A small gap that no rule accounts for comes from rounded constants."
            )
            return {"verdict": Verdict.PASS}
    if finding.mismatch or outcome is Outcome.ROUGH:
        verdict = Verdict.FAIL if finding.mismatch else Verdict.INCONCLUSIVE
        return {"verdict": verdict} | explain(finding, leaf, routes.options.rtol)
    if blame and (rule := blame.convicted.get(leaf)):
        detail = f"It depends on `{rule.suspect.definition.name}`, whose rule {rule.evidence()}."
        return {"verdict": Verdict.FAIL, "error": rule.worst_leaf.error, "detail": detail}
    if outcome is Outcome.AGREES:
        return {"verdict": Verdict.PASS}
    if inspector and in_doubt(routes, leaf, finding) and inspector.vouches_for(leaf):
        routes.notes.append(
            "A kernel that cannot be widened limits what differences resolve through the whole "
            "function, so its rule was judged alone."
        )
        return {"verdict": Verdict.PASS}
    return _undecided(_UNRESOLVED)


def _undecided(detail: str) -> dict[str, Any]:
    return {"verdict": Verdict.INCONCLUSIVE, "cause": Cause.UNRESOLVED, "detail": detail}


def _rounding_may_explain(finding: Finding, leaf: int) -> bool:
    """Whether something narrow is left in the evaluator, or the gap is that of a float32 fit."""
    assert finding.bench is not None
    evaluator = finding.bench.evaluator
    narrow = max(evaluator.paths[leaf].constants, evaluator.derivative_noise(leaf))
    slight = finding.error <= GREY * allowance(roundoff("float32"))
    return finding.excused or narrow > FLOAT64 or slight
