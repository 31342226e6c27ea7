"""The evaluators of one function, made only when they are needed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.eager import Eager
from jgradcheck._evaluate.evaluator import Evaluator, Setting
from jgradcheck._evaluate.memory import TooLargeError, is_exhaustion
from jgradcheck._evaluate.staged import Staged
from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._numerics.comparison import close
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT64
from jgradcheck._numerics.directions import signed
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem, Traces
from jgradcheck._program.analyses.dataflow import keeps_rounded_constants
from jgradcheck._program.core.features import has_solver
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.tap import trip_limit
from jgradcheck._program.interpreters.widen import Rounded, Widened, wide
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import no_warnings
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

FAST_FLOAT64 = {"cpu", "gpu"}

# A scalar's cotangent. It is as large as `jax.grad`'s, so that it trips a clip that that would, but
# has another sign and size, so that a rule that ignores either shows.
FIRST_WEIGHT = -17 / 16

_REFUSED_MODES = {
    "forward-mode autodiff": 'A custom_vjp rule has no forward mode: pass modes=("rev",).',
    "Reverse-mode differentiation does not work": 'To check this loop, pass modes=("fwd",).',
}


def host_device() -> Any:
    return jax.local_devices(backend="cpu")[0]


def float64_device(backend: str) -> Any:
    """Where a backend's float64 work is sent. None if it stays where it is."""
    return None if backend in FAST_FLOAT64 else host_device()


class Routes:
    """Up to four evaluators. One that cannot be built or run is None.

    Attributes:
        own: The function as it stands, on the user's device. Its derivative is the one under test.
        widened: Its trace in float64, with the bodies of Pallas kernels if they allow it.
        retraced: A new trace, or plain calls, with float64 inputs. Its constants are exact, and it
            reaches inside kernels that accept any dtype. It may not be the same function.
        rounded: The widened trace with the user's rounding put back.
    """

    def __init__(self, problem: Problem, mode: str, options: Options, meter: Meter) -> None:
        self.problem, self.mode, self.x64 = problem, mode, x64_enabled()
        self.notes: list[str] = []
        weights = _plain_weights(options.seed, problem.outputs.size)
        self._setting = Setting(
            problem.xs,
            problem.outputs,
            mode,
            meter,
            options.seed,
            weights,
            options.max_memory,
            problem.linearised,
        )
        self._early: Evaluator | Exception | None = None
        self._why_eager = "cannot be traced"

    @cached_property
    def traces(self) -> Traces | None:
        if self.problem.program is None or self.problem.eager:
            return None
        try:
            return self.problem.traces(self.mode)
        except Exception:  # A rule may need concrete values. Its own faults come up again eagerly.
            return None

    def describe(self, evaluator: Evaluator) -> str:
        """Words for the report."""
        if not evaluator.widened:
            return f"the function's own dtype on {self.problem.backend}"
        return f"float64 on {self.problem.backend if evaluator.device is None else 'the host cpu'}"

    @cached_property
    def _has_solver(self) -> bool:
        assert self.traces is not None
        return has_solver(self.traces.target) or has_solver(self.traces.derivative)

    @cached_property
    def _trip_limit(self) -> int | None:
        assert self.traces is not None
        return trip_limit(self.traces.target, self.problem.xs) if self._has_solver else None

    @cached_property
    def _wide_device(self) -> Any:
        return float64_device(self.problem.backend)

    def compile_side_by_side(self) -> None:
        """Make the widened evaluator while the user's gradient compiles, which takes as long.

        Islands and loops must run in the user's dtype first, so that their faults show there.
        """
        if self.traces is None or self.mode != "rev" or self._has_solver:
            return
        if not any(
            path.foreign or path.opaque_in_derivative > FLOAT64 for path in self.traces.flows
        ):
            own = Staged(self._setting, self.traces, Interpreter(self.x64))
            try:
                lowered = own.lowered_gradient()
            except Exception:  # `own` finds out why.
                return
            with ThreadPoolExecutor(1) as aside:
                aside.submit(lowered.compile)
                self._early = _attempt(self._widen)

    @cached_property
    def own(self) -> Evaluator:
        try:
            evaluator = self._first_run()
            finite = evaluator.finite
        except (TypeError, ValueError) as error:
            for refusal, mend in _REFUSED_MODES.items():
                if refusal in str(error):
                    error.add_note(mend)
            raise
        if not finite.all():
            self._setting = replace(self._setting, weights=np.where(finite, evaluator.weights, 0))
            evaluator, self._early = self._as_it_stands(), None
        if isinstance(evaluator, Staged):  # Only now, so that the user's own errors came first.
            evaluator.interpreter.trip_limit = self._trip_limit
        elif not self.problem.eager:
            self.notes.append(f"The function {self._why_eager}, so it ran step by step, unjitted.")
        return evaluator

    def _first_run(self) -> Evaluator:
        """Under `jit`, unless that refuses what `jax.grad` alone runs, such as `checkify.check`."""
        evaluator = self._as_it_stands()
        try:
            _ = evaluator.finite
            return evaluator
        except Exception as error:
            if not isinstance(evaluator, Staged) or is_exhaustion(error) or evaluator.compiles():
                raise
        self.traces, self._early, self._why_eager = None, None, "cannot be compiled as a whole"
        return self._as_it_stands()

    def _as_it_stands(self) -> Evaluator:
        if self.traces is None:
            return self._eager(widened=False, device=None)
        return Staged(self._setting, self.traces, Interpreter(self.x64))

    @cached_property
    def widened(self) -> Evaluator | None:
        own = self.own
        if self.traces is None:
            return None
        has_islands = any(path.opaque_in_derivative > FLOAT64 for path in own.flows)
        if has_islands and all(path.only_kernels for path in own.flows):
            opened = _attempt(self._widen_kernels)
            if isinstance(opened, Evaluator) and has_same_values(opened, own):
                return opened
        evaluator = self._early or _attempt(self._widen)
        if isinstance(evaluator, Exception):
            reason = str(evaluator).strip().partition("\n")[0][:200]
            self.notes.append(f"The function could not run in float64 ({reason}).")
            return None
        return evaluator

    def _widen(self) -> Evaluator:
        assert self.traces is not None
        interpreter = Widened(self.x64, self._trip_limit)
        return self._in_float64(self.traces, interpreter)

    def _widen_kernels(self) -> Evaluator:
        assert self.traces is not None
        paths = [
            replace(p, opaque=FLOAT64, opaque_in_derivative=FLOAT64) for p in self.traces.flows
        ]
        traces = replace(self.traces, flows=paths)
        interpreter = Widened(self.x64, self._trip_limit, kernels=True)
        return self._in_float64(traces, interpreter)

    def _in_float64(self, traces: Traces, interpreter: Widened) -> Evaluator:
        if self._wide_device is not None:
            traces = traces.on_host(self.problem.backend)
        return Staged(self._setting, traces, interpreter, self._wide_device)

    @cached_property
    def retraced(self) -> Evaluator | None:
        _ = self.own
        evaluator = _attempt(self._retrace) if self.problem.generic else None
        return evaluator if isinstance(evaluator, Evaluator) else None

    def _retrace(self) -> Evaluator:
        if self.traces is None:
            return self._eager(widened=True, device=self._wide_device)
        with enable_x64(True):
            xs = [jax.typeof(x).update(dtype=wide(x.dtype)) for x in self.problem.xs]
            traces = self.problem.traces(self.mode, xs)
        if keeps_rounded_constants(self.traces.primal, traces.primal):
            pairs = zip(traces.flows, self.traces.flows, strict=True)
            paths = [replace(new, constants=old.constants) for new, old in pairs]
            traces = replace(traces, flows=paths)
        return self._in_float64(traces, Widened(True, self._trip_limit))

    @cached_property
    def rounded(self) -> Evaluator | None:
        widened = self.widened
        if not (isinstance(widened, Staged) and isinstance(widened.interpreter, Widened)):
            return None
        kernels = widened.interpreter.kernels
        interpreter = Rounded(self.x64, self._trip_limit, kernels, self.problem.backend)
        evaluator = Staged(self._setting, widened.traces, interpreter, self._wide_device)
        evaluator.leaves = widened.leaves
        return evaluator

    def _eager(self, *, widened: bool, device: Any) -> Evaluator:
        fn, target = self.problem.fn, self.problem.target(self.mode)
        return Eager(self._setting, fn, target, widened=widened, device=device)


def has_same_values(evaluator: Evaluator, own: Evaluator) -> bool:
    """Whether an evaluator computes what the user's function does, to within ordinary rounding."""
    theirs, ours = evaluator.values, own.at_point.values()
    relative = same_function_rtol(max(path.working for path in own.flows))
    return all(close(theirs[span], ours[span], relative) for span in own.outputs.spans)


def _plain_weights(seed: int, size: int) -> np.ndarray:
    """Random weights that bfloat16 holds exactly, so that every route gets the same cotangent."""
    weights = signed(np.random.default_rng([seed]), size).astype(np.float64)
    weights = np.round(weights / BFLOAT16) * BFLOAT16
    weights[:1] = FIRST_WEIGHT
    return weights


def _attempt(build: Callable[[], Evaluator]) -> Evaluator | Exception:
    """An evaluator that has run once, or the reason why it cannot."""
    try:
        with no_warnings():
            evaluator = build()
            _ = evaluator.at_point
            if evaluator.setting.mode != "values":
                _ = evaluator.base
    except TooLargeError:
        raise
    except Exception as error:  # Only this route is closed. The function's faults show in `own`.
        return error
    return evaluator
