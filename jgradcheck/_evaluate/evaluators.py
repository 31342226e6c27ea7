"""The evaluators of one problem, one for each precision. Each is made when it is first needed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.batched import Batched
from jgradcheck._evaluate.eager import Eager
from jgradcheck._evaluate.evaluator import Evaluator, Setting
from jgradcheck._evaluate.leaves import is_large
from jgradcheck._evaluate.memory import TooLargeError, is_exhaustion
from jgradcheck._evaluate.staged import Staged
from jgradcheck._evaluate.streamed import Streamed
from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._numerics.arrays import close, signed
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT64
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem, Traces
from jgradcheck._program.analyses.dataflow import dataflows, keeps_rounded_constants
from jgradcheck._program.core.features import has_solver
from jgradcheck._program.core.trace import Program
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.tap import trip_limit
from jgradcheck._program.interpreters.widen import Rounded, Widened, wide
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import no_warnings
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

FAST_FLOAT64 = {"cpu", "gpu"}

# A scalar's cotangent. It is as large as `jax.grad`'s, so that it trips any clip that `jax.grad`
# would. But it has another sign and size, so that a rule that ignores either one shows.
FIRST_WEIGHT = -17 / 16

_REFUSED_MODES = {
    "forward-mode autodiff": 'A custom_vjp rule has no forward mode: pass modes=("rev",).',
    "Reverse-mode differentiation does not work": 'To check this loop, pass modes=("fwd",).',
    "conversion method __array__()": "Autodiff cannot run NumPy code. Pass its gradient as `grad`.",
}


def host_device() -> Any:
    return jax.local_devices(backend="cpu")[0]


def float64_device(backend: str) -> Any:
    """Where a backend's float64 work is sent. None if it stays where it is."""
    return None if backend in FAST_FLOAT64 else host_device()


class Evaluators:
    """The evaluators. One that cannot be built or run is None.

    They keep their arrays in `leaves`, which other problems at the same point may share.

    Attributes:
        own: The function as it stands, on the user's device. Its derivative is the one under test.
        widened: Its trace in float64, with the bodies of Pallas kernels if they allow it.
        retraced: A new trace, or plain calls, with float64 inputs. Its constants are exact, and it
            reaches inside kernels that accept any dtype. It may not be the same function.
        rounded: The widened trace with the user's rounding put back, but with float64's range.
        rounded_as_function: The same with no dtype narrower than the function itself uses, which
            holds for plain autodiff. So a rule's own narrow residuals are left out.
        jit_refused: Whether the function has a trace, but could only run outside `jit`.
        widening_error: What kept a traced function from running in float64, if anything did.
    """

    def __init__(
        self, problem: Problem, mode: str, options: Options, meter: Meter, leaves: dict
    ) -> None:
        self.problem, self.mode, self.x64 = problem, mode, x64_enabled()
        self.jit_refused = False
        self.widening_error: Exception | None = None
        weights = _default_weights(options.seed, problem.outputs.size)
        self._setting = Setting(problem, mode, options, meter, weights, leaves)
        self._early_widened: Evaluator | Exception | None = None
        self._staged = Streamed if is_large(problem.xs) else Batched

    @cached_property
    def traces(self) -> Traces | None:
        return self.problem.traces(self.mode) if not self.problem.eager else None

    @cached_property
    def _has_solver(self) -> bool:
        assert self.traces is not None
        return has_solver(self.traces.values) or has_solver(self.traces.derivative)

    @cached_property
    def _trip_limit(self) -> int | None:
        assert self.traces is not None
        return trip_limit(self.traces.values, self.problem.xs) if self._has_solver else None

    def compile_side_by_side(self) -> None:
        """Make the widened evaluator while the user's gradient compiles, which takes as long.

        We do not if there are opaque operations or solvers. Those must run in the user's dtypes
        first, so that any error of theirs is raised from there.
        """
        own = self._as_it_stands() if self.traces and self.mode == "rev" else None
        if not isinstance(own, Staged) or own.traces.has_opaque or self._has_solver:
            return
        with Attempt("lower the gradient") as attempt:  # `own` will meet the error again.
            lowered = own.lowered_gradient()
        if attempt.error is None:
            with ThreadPoolExecutor(1) as aside:
                aside.submit(lowered.compile)
                self._early_widened = _first_run("in float64", self._widen)

    @cached_property
    def own(self) -> Evaluator:
        try:
            evaluator = self._jitted_if_possible()
            finite = evaluator.finite
        except (TypeError, ValueError) as error:
            for refusal, mend in _REFUSED_MODES.items():
                if refusal in str(error):
                    error.add_note(mend)
            raise
        if not finite.all():  # Outputs that are not finite are left out of the default cotangent.
            self._setting = replace(self._setting, weights=np.where(finite, evaluator.weights, 0))
            evaluator, self._early_widened = self._as_it_stands(), None
        if isinstance(evaluator, Staged):  # Only now, so that the user's own errors came first.
            evaluator.interpreter.trip_limit = self._trip_limit
        return evaluator

    def _jitted_if_possible(self) -> Evaluator:
        """`jit` refuses some code that `jax.grad` alone can run, such as `checkify.check`."""
        evaluator = self._as_it_stands()
        with Attempt("run the derivative") as attempt:
            _ = evaluator.finite
        if (error := attempt.error) is None:
            return evaluator
        if not isinstance(evaluator, Staged) or is_exhaustion(error) or evaluator.compiles():
            raise error
        self.traces, self._early_widened, self.jit_refused = None, None, True
        return self._as_it_stands()

    def _as_it_stands(self) -> Evaluator:
        if self.traces is None:
            return Eager(self._setting, widened=False)
        return self._staged(self._setting, self.traces, Interpreter(self.x64), None)

    @cached_property
    def widened(self) -> Evaluator | None:
        own = self.own
        if self.traces is None:
            return None
        has_opaque = any(flow.opaque_in_derivative > FLOAT64 for flow in own.flows)
        if has_opaque and all(flow.only_kernels for flow in own.flows):
            opened = _first_run("with its kernels in float64", lambda: self._widen(kernels=True))
            if isinstance(opened, Evaluator) and has_same_values(opened, own):
                return opened
        evaluator = self._early_widened or _first_run("in float64", self._widen)
        if isinstance(evaluator, Exception):
            self.widening_error = evaluator.with_traceback(None)
            return None
        return evaluator

    def widened_with(self, derivative: Program) -> Evaluator:
        """The widened evaluator with another derivative, which never runs in the user's dtypes."""
        widened = self.widened
        assert self.traces is not None and isinstance(widened, Staged)
        traces = replace(self.traces, derivative=derivative, flows=widened.traces.flows)
        return self._in_float64(traces, widened.interpreter)

    def _widen(self, *, kernels: bool = False) -> Evaluator:
        traces = self.traces
        assert traces is not None
        if kernels:
            flows = [replace(f, opaque=FLOAT64, opaque_in_derivative=FLOAT64) for f in traces.flows]
            traces = replace(traces, flows=flows)
        return self._in_float64(traces, Widened(self.x64, self._trip_limit, kernels))

    def _in_float64(self, traces: Traces, interpreter: Interpreter) -> Evaluator:
        if (device := float64_device(self.problem.backend)) is not None:
            traces = traces.on_host(self.problem.backend)
        return self._staged(self._setting, traces, interpreter, device)

    @cached_property
    def retraced(self) -> Evaluator | None:
        _ = self.own
        found = _first_run("on float64 inputs", self._retrace) if self.problem.generic else None
        return found if isinstance(found, Evaluator) else None

    def _retrace(self) -> Evaluator | None:
        if self.traces is None:
            return Eager(self._setting, widened=True, device=float64_device(self.problem.backend))
        with enable_x64(True):
            xs = [jax.typeof(x).update(dtype=wide(x.dtype)) for x in self.problem.xs]
            if (traces := self.problem.traces(self.mode, xs)) is None:
                return None
        if keeps_rounded_constants(self.traces.primal, traces.primal):
            pairs = zip(traces.flows, self.traces.flows, strict=True)
            flows = [replace(new, constants=old.constants) for new, old in pairs]
            traces = replace(traces, flows=flows)
        return self._in_float64(traces, Widened(True, self._trip_limit))

    @cached_property
    def rounded(self) -> Evaluator | None:
        return self.widened and self.widened.with_interpreter(Rounded, self.problem.backend)

    @cached_property
    def rounded_as_function(self) -> Evaluator | None:
        if self.traces is None or self.widened is None:
            return None
        primal, backend = self.traces.primal, self.problem.backend
        flows = dataflows([primal], primal, len(self.problem.xs), backend)
        return self.widened.with_interpreter(Rounded, backend, max(f.working for f in flows))


def has_same_values(evaluator: Evaluator, own: Evaluator) -> bool:
    """Whether an evaluator computes what the user's function does, to within ordinary rounding."""
    theirs, ours = evaluator.values_with_derivative, own.values_with_derivative
    rtol = same_function_rtol(own.working_roundoff)
    return all(close(theirs[span], ours[span], rtol) for span in own.outputs.spans)


def _default_weights(seed: int, size: int) -> np.ndarray:
    """Random weights that bfloat16 holds exactly, so that all precisions get the same cotangent."""
    weights = signed(np.random.default_rng([seed]), size).astype(np.float64)
    weights = np.round(weights / BFLOAT16) * BFLOAT16
    weights[:1] = FIRST_WEIGHT
    return weights


def _first_run(how: str, build: Callable[[], Evaluator | None]) -> Evaluator | Exception | None:
    """An evaluator that has run once, or the error that stopped it.

    Such an error rules out only this precision. The function's own errors are raised from `own`.
    """
    with Attempt(f"run the function {how}", unless=(TooLargeError,)) as attempt, no_warnings():
        if evaluator := build():
            _ = evaluator.at_point
            if evaluator.setting.mode != "values":
                _ = evaluator.base
    return attempt.error or evaluator
