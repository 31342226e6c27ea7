"""Host callbacks at points that the user never tried, where they may raise or never return."""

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
    """The scope of one jaxpr, in which a failed callback cancels those that take its results.

    In JAX a callback that raises ends the run. Code relies on that: if the one in `eqx.error_if`
    returns, the next waits for a key press.
    """
    token = _failures.set({})
    try:
        yield
    finally:
        _failures.reset(token)


def call_guarded(eqn: core.JaxprEqn, operands: Sequence[Any], blank: float) -> list[Any]:
    """A callback's results, whose floats are `blank` where it would raise or hang."""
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
    """Takes whether some earlier callbacks failed, before the operands, and adds whether it did."""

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
