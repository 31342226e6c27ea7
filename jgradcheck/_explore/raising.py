"""A rule that raises an error where its function runs, as one may that assumes a shape."""

import math
import os
import traceback
from functools import partial

import jax
import numpy as np

from jgradcheck._explore.trial import Find, Trial
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.vectors import to_vector
from jgradcheck._program.core.fingerprint import jit_briefly
from jgradcheck._program.core.trace import differentiate, seeded
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._report.results import Cause, Culprit, LeafResult, Verdict
from jgradcheck._runtime.errors import Attempt, origin
from jgradcheck._runtime.progress import Meter

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DETAIL = "The function runs here, but differentiating it raises {}"


def raising_find(trial: Trial, summary: str, trip_limit: int | None) -> Find | None:
    """A find if the trial's function has a value, and taking its derivative raises an error."""
    with Attempt("run the function alone") as attempt:
        problem = trial.problem()
        has_value = _has_value(problem, trip_limit)
    if attempt.error is not None or not has_value:
        return None
    for order, derived in enumerate(problem.orders(trial.options), start=1):
        for mode in trial.options.modes:
            if (error := _error_of_derivative(derived, mode)) is not None:
                is_find = not _is_limit_of_jax(error) and _check_raises(trial)
                return _find(trial, summary, problem, order, mode, error) if is_find else None
    return None


def _has_value(problem: Problem, trip_limit: int | None) -> bool:
    if (program := problem.program) is None:
        values = problem.fn(*problem.xs)
    else:
        run = partial(Interpreter(program.x64, trip_limit), program.jaxpr)
        values = jit_briefly(run)([*program.consts, *problem.xs])
    return not any(np.isnan(to_vector(y)).any() for y in values)


def _error_of_derivative(problem: Problem, mode: str) -> Exception | None:
    """This runs outside `jit`, where a rule may also look at its values."""
    derivative = differentiate(problem.fn, mode, len(problem.xs))
    with Attempt("differentiate the function", unless=(MemoryError,)) as attempt:
        likes = seeded(mode, problem.xs, problem.outputs.arrays)
        seeds = [jax.device_put(np.ones(like.shape, like.dtype)) for like in likes]
        jax.block_until_ready(derivative(*problem.xs, *seeds))
    return attempt.error


def _is_limit_of_jax(error: Exception) -> bool:
    """Whether JAX says that it has no such rule, as for a wide QR or a callback under `vmap`."""
    if error.__traceback__ is None or not isinstance(error, NotImplementedError):
        return False
    # JAX takes its own frames out of a traceback, which then ends at a call and not at a `raise`.
    code, by_raise = origin(error.__traceback__)
    return code.co_filename.startswith(_JAX) or not by_raise


def _check_raises(trial: Trial) -> bool:
    """The witness's code calls `check`, so that must show the error."""
    with Attempt("check a function whose derivative raises") as attempt:
        trial.decisions(Meter())
    return attempt.error is not None


def _find(
    trial: Trial, summary: str, problem: Problem, order: int, mode: str, error: Exception
) -> Find:
    message = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
    leaves = [
        LeafResult(
            path=path,
            order=order,
            mode=mode,
            verdict=Verdict.FAIL,
            error=math.nan,
            sensitivity=math.inf,
            cause=Cause.RAISES,
            detail=_DETAIL.format(message),
            shape=x.shape,
            dtype=x.dtype.name,
        )
        for path, x in zip(problem.paths, problem.xs, strict=True)
    ]
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith((_JAX, _OURS, "<frozen"))]
    why = "This is the innermost line outside JAX that the error passes through."
    culprits = [
        Culprit(name=x.name, file=x.filename, line=x.lineno or 0, call_site=None, why=why)
        for x in users[-1:]
    ]
    return Find(trial, summary, tuple(leaves), tuple(culprits))
