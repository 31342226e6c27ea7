"""Call host callbacks safely at perturbed points.

The user never tried those points, so a callback may raise there or never return. One failure must
not end the check, so a guarded callback returns placeholder values, usually NaN, instead.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._program.core.walk import is_float
from jgradcheck._runtime.deadline import Deadline
from jgradcheck._runtime.errors import Attempt, call_user

# For each result of a callback in the jaxpr that is being interpreted: whether that call failed.
_failures: ContextVar[dict[Any, Any]] = ContextVar("failures")


@contextmanager
def chained() -> Iterator[None]:
    """Enter this while interpreting one jaxpr. A failed callback then cancels those that follow it.

    Normally a callback that raises ends the whole run, and some code relies on that. `eqx.error_if`
    has one callback that raises, and passes its results to a second that waits for a key press. So
    we skip every callback that takes the results of one that failed.
    """
    token = _failures.set({})
    try:
        yield
    finally:
        _failures.reset(token)


def call_guarded(eqn: core.JaxprEqn, operands: Sequence[Any], blank: float) -> list[Any]:
    """A callback's results. If it raises or hangs, its floats are `blank` and the rest zero."""
    failures, results = _failures.get(), eqn.params["result_avals"]
    sources = (atom for atom in eqn.invars if not isinstance(atom, core.Literal))
    earlier = [failures[atom] for atom in sources if atom in failures]
    changed = {
        "callback": _Guarded(eqn.params["callback"], results, len(earlier), blank),
        "result_avals": (*results, jax.core.ShapedArray((), jnp.bool_)),
    }
    *values, failed = eqn.primitive.bind(*earlier, *operands, **eqn.params | changed)
    failures.update(dict.fromkeys(eqn.outvars, failed))
    return values


class _Guarded:
    """Wraps a callback so that it reports a failure and does not raise.

    Its first `earlier` arguments are flags that say whether earlier callbacks failed, and the rest
    are the callback's operands. It returns the callback's results, followed by its own flag.
    """

    def __init__(self, callback: Any, results: Sequence[Any], earlier: int, blank: float) -> None:
        self._callback, self._results, self._earlier = callback, results, earlier
        self._blank, self._deadline = blank, Deadline()

    def __call__(self, *args: Any) -> list[Any]:
        earlier_failures, operands = args[: self._earlier], args[self._earlier :]
        if not any(map(np.any, earlier_failures)):
            # Swallowing an error hides no plain bug in the callback, because it has already run
            # without this guard at the user's own arguments.
            with np.errstate(all="ignore"), Attempt("run a callback at a perturbed point"):
                return [*self._deadline(call_user, self._callback, *operands), np.False_]
        blanks = (
            np.full(r.shape, self._blank if is_float(r) else 0, r.dtype) for r in self._results
        )
        return [*blanks, np.True_]
