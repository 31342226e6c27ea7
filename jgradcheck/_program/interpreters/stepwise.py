"""Limit the trips of JAX's loops in a function that cannot be traced.

A solver's loop may never end at a perturbed point, and a compiled loop cannot be interrupted. We
normally add a limit by interpreting the function's jaxpr, but this function has none. So we
intercept its operations one by one as JAX executes them, and interpret those that hold a loop.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
from jax.extend import core

from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import is_ref, jaxprs_in, sites
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.tap import MIN_TRIP_LIMIT, trip_limit

_LOOPS = {"while", "call_hi_primitive"}  # A hijax primitive may hide a loop.
# JAX 0.10 moved these from `jax.core`.
_TRACING: Any = core if hasattr(core, "set_current_trace") else jax.core


class LoopLimiter:
    """Calls a function with a limit on the trips of its solvers.

    The first call, which must be at the user's own point, measures how many trips they need. In
    later calls, a loop that runs far longer is stopped and gives NaN.
    """

    def __init__(self) -> None:
        self._limit = MIN_TRIP_LIMIT
        self._measured = False

    def __call__(self, fn: Callable[..., Any], *args: Any) -> Any:
        with _TRACING.take_current_trace() as plain:
            concrete: Any = type(plain)
        trace = _intercepting(concrete)()
        trace.plain, trace.execute = plain, self._execute
        with _TRACING.set_current_trace(trace):
            result = fn(*args)
        self._measured = True
        return result

    def _execute(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        def operation(*xs: Any) -> Any:
            return primitive.bind(*xs, **params)

        if not _holds_loop(primitive, params) or any(is_ref(jax.typeof(x)) for x in args):
            return operation(*args)
        program = Program.trace(operation, args)
        if not self._measured:
            self._limit = max(self._limit, trip_limit(program, args))
        interpreter = Interpreter(program.x64, self._limit)
        key = "stepwise", interpreter.trip_limit, program.structure
        return jit_once(key, partial(interpreter, program.jaxpr))([*program.consts, *args])


def _holds_loop(primitive: Any, params: dict[str, Any]) -> bool:
    inner = (site for body in jaxprs_in(params) for site in sites(body))
    return primitive.name in _LOOPS or any(site.name in _LOOPS for site in inner)


@cache
def _intercepting(concrete: type) -> type:
    """A subclass of JAX's trace for concrete arrays that hands each operation to its `execute`."""

    class Intercepting(concrete):
        def process_primitive(self, primitive: Any, args: Any, params: Any) -> Any:
            with _TRACING.set_current_trace(self.plain):
                return self.execute(primitive, args, params)

        def process_custom_jvp_call(self, _: Any, function: Any, *rest: Any, **__: Any) -> Any:
            with _TRACING.set_current_trace(self):
                return function.call_wrapped(*rest[-1])

        process_custom_vjp_call = process_custom_jvp_call

    return Intercepting
