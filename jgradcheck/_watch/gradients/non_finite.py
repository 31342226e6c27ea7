"""Explain an execution whose gradient was not finite."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgradcheck._explain import origins, rules
from jgradcheck._problem.arguments import is_floating
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.unchecked import non_finite_entries
from jgradcheck._program.analyses import forensics
from jgradcheck._report.results import Cause, Culprit, LeafResult, Report, Verdict, worst
from jgradcheck._runtime.errors import Attempt
from jgradcheck._watch.gradients import batch
from jgradcheck._watch.gradients.history import Execution
from jgradcheck._watch.gradients.loss import Loss
from jgradcheck._watch.policy import verdict_of_non_finite

_LOSS_NOT_FINITE = "The loss itself is not finite here."
_NO_DERIVATIVE = (
    "The loss is finite here, and autodiff gives a NaN or an infinity. Where there is no "
    "derivative, as for a square root at zero, keep the operation's input away from that point."
)


def explained(
    report: Report,
    problem: Problem,
    execution: Execution,
    inputs: Sequence[np.ndarray],
    harmless: Sequence[np.ndarray] | None,
) -> tuple[Report, str]:
    """The check of such an execution with what a watch can add, and a sentence on the cause."""
    loss = execution.loss
    if report.verdict is not Verdict.FAIL and (given := _came_in(loss, inputs, harmless)):
        return report, f"That came in with the arguments: {given}."
    value, gradient = loss.value_and_gradient(loss.arguments(inputs))
    detail = _NO_DERIVATIVE if np.isfinite(np.asarray(value)) else _LOSS_NOT_FINITE
    non_finite = [k for k, leaf in enumerate(gradient) if not np.isfinite(np.asarray(leaf)).all()]
    leaves = list(report.leaves)
    for k in non_finite:
        leaves[k] = _as_failure(leaves[k], np.asarray(gradient[k]), detail)
    culprits = report.culprits or _origins(problem, non_finite)
    verdict = worst(leaf.verdict for leaf in leaves)
    report = replace(report, verdict=verdict, leaves=tuple(leaves), culprits=culprits)
    with Attempt("find the entries of the batch that matter", survives_own_bugs=True):
        return report, batch.entries_that_matter(loss, inputs, harmless, report.seed)
    return report, ""


def _came_in(
    loss: Loss, inputs: Sequence[np.ndarray], harmless: Sequence[np.ndarray] | None
) -> str:
    """The NaNs and infinities among the arguments, if they are why the gradient is not finite.

    A mask of -inf, or NaN for a missing label, is there on purpose if a sound step has such entries
    too. With no sound step to go by, that is assumed of -inf in the data.
    """

    def is_accidental(i: int) -> bool:
        x = inputs[i]
        if not is_floating(x) or np.isfinite(x).all():
            return False
        if harmless is not None:
            return bool(np.isfinite(harmless[i]).all())
        return loss.positions[i] in loss.differentiated or not (x[~np.isfinite(x)] == -np.inf).all()

    spoilt = list(filter(is_accidental, range(len(inputs))))
    paths = [loss.paths[loss.positions[i]] for i in spoilt]
    # One NaN in the weights soon fills them, and then there is nothing sensible to put there.
    is_in_weights = any(loss.positions[i] in loss.differentiated for i in spoilt)
    mended = [_mended(x) if i in spoilt else x for i, x in enumerate(inputs)]
    is_cause = is_in_weights or (spoilt and batch.is_finite(loss, mended))
    return non_finite_entries(paths, [inputs[i] for i in spoilt]) if is_cause else ""


def _mended(x: np.ndarray) -> np.ndarray:
    """With a typical finite entry in place of each that is not finite."""
    finite = np.isfinite(x)
    return np.where(finite, x, x[finite].mean() if finite.any() else 0.5).astype(x.dtype)


def _as_failure(leaf: LeafResult, gradient: np.ndarray, detail: str) -> LeafResult:
    if leaf.verdict is Verdict.FAIL:
        return leaf
    index = tuple(np.argwhere(~np.isfinite(gradient))[0].tolist())
    unmeasured: dict[str, Any] = dict.fromkeys(["numeric", "uncertainty", "slopes", "extent"])
    return replace(
        leaf,
        verdict=verdict_of_non_finite(),
        cause=Cause.NON_FINITE,
        error=np.inf,
        detail=detail,
        index=index,
        analytic=gradient[index].item(),
        **unmeasured,
    )


def _origins(problem: Problem, leaves: Sequence[int]) -> tuple[Culprit, ...]:
    with Attempt("find where a NaN originates", survives_own_bugs=True):
        if traces := problem.traces("rev"):
            (value,) = problem.outputs.arrays
            watch, outputs = forensics.severity_watcher(traces.derivative), [1 + k for k in leaves]
            calls = watch(*problem.xs, jnp.ones((), value.dtype))
            places = forensics.nan_origins(traces.derivative, calls, 1, outputs)
            lines = {place.line: place for place in reversed(places) if place.line.line}
            why = origins.NAN_ORIGIN
            return tuple(
                rules.at_line(x, why.format(x.operation)) for x in reversed(lines.values())
            )
    return ()
