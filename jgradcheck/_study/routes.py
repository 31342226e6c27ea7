"""The evaluators of one function, made only when they are needed."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._differences.directions import signed
from jgradcheck._differences.eager import Eager
from jgradcheck._differences.evaluator import Evaluator, Meter, Setting
from jgradcheck._differences.memory import TooLargeError
from jgradcheck._differences.staged import Staged, Traces
from jgradcheck._options import Options
from jgradcheck._program.interpret import Interpreter
from jgradcheck._program.kernels import WidenedKernels
from jgradcheck._program.path import FLOAT64, has_solver, keeps_rounded_constants
from jgradcheck._program.tap import trip_limit
from jgradcheck._program.trace import x64_enabled
from jgradcheck._program.widen import Rounded, Widened, wide
from jgradcheck._study.bench import Bench
from jgradcheck._subject import Subject

FAST_FLOAT64 = {"cpu", "gpu"}

# A scalar's cotangent. It is as large as `jax.grad`'s, so that it trips a clip that that would, but
# has another sign and size, so that a rule that ignores either shows.
_FIRST_WEIGHT = -17 / 16

_REFUSED_MODES = {
    "forward-mode autodiff": 'A custom_vjp rule has no forward mode: pass modes=("rev",).',
    "Reverse-mode differentiation does not work": 'To check this loop, pass modes=("fwd",).',
}


def host_device() -> Any:
    return jax.local_devices(backend="cpu")[0]


def backend_of(subject: Subject) -> str:
    return next(iter(subject.xs[0].devices())).platform


class Routes:
    """Up to five benches. One that cannot be built or run is None, and leaves a note.

    Attributes:
        own: The function as it stands, on the user's device. Its derivative is the one under test.
        widened: Its trace in float64.
        unwrapped: The same, with its Pallas kernels widened too.
        retraced: A new trace, or plain calls, with float64 inputs. Its constants are exact, and it
            reaches inside kernels that accept any dtype. It may not be the same function.
        rounded: The widened trace with the user's rounding put back.
    """

    def __init__(self, subject: Subject, mode: str, options: Options, meter: Meter) -> None:
        self.subject, self.options, self.backend = subject, options, backend_of(subject)
        self.setting = Setting(
            subject.xs, subject.outputs, mode, meter, options.max_memory, subject.linearised
        )
        self.notes: list[str] = []
        self.x64 = x64_enabled()
        self._early: Bench | Exception | None = None

    @cached_property
    def traces(self) -> Traces | None:
        if self.subject.program is None:
            return None
        try:
            return self.subject.traces(self.setting.mode, self.backend)
        except Exception:  # A rule may need concrete values. Its own faults come up again eagerly.
            return None

    @cached_property
    def _has_solver(self) -> bool:
        assert self.traces is not None
        return has_solver(self.traces.target) or has_solver(self.traces.derivative)

    @cached_property
    def _trip_limit(self) -> int | None:
        assert self.traces is not None
        return trip_limit(self.traces.target, self.subject.xs) if self._has_solver else None

    @cached_property
    def _own_evaluator(self) -> Evaluator:
        how: dict[str, Any] = {"widened": False, "device": None}
        how["route"] = f"the function's own dtype on {self.backend}"
        if self.traces is None:
            self.notes.append("The function cannot be traced, so it ran step by step, unjitted.")
            return self._eager(**how)
        return Staged(self.setting, self.traces, Interpreter(self.x64), **how)

    @cached_property
    def _weights(self) -> np.ndarray:
        weights = signed(np.random.default_rng([self.options.seed]), self.setting.outputs.size)
        weights[:1] = _FIRST_WEIGHT
        return weights.astype(np.float64)

    def compile_side_by_side(self) -> None:
        """Make the widened bench while the user's gradient compiles, which takes as long.

        Foreign code and loops must run in the user's dtype first, so that their faults show there.
        """
        own = self._own_evaluator
        if not isinstance(own, Staged) or self.setting.mode != "rev" or self._has_solver:
            return
        if not any(path.foreign for path in own.paths):
            with ThreadPoolExecutor(1) as aside:
                aside.submit(own.lowered_gradient(self._weights).compile)
                self._early = self._attempt(self._widen, self._weights)

    @cached_property
    def own(self) -> Bench:
        evaluator, weights = self._own_evaluator, self._weights
        bench = Bench(evaluator, self.options.seed, weights)
        try:
            finite = np.isfinite(bench.plain.values())
        except (TypeError, ValueError) as error:
            for refusal, mend in _REFUSED_MODES.items():
                if refusal in str(error):
                    error.add_note(mend)
            raise
        if not finite.all():
            bench = Bench(evaluator, self.options.seed, np.where(finite, weights, 0.0))
            self._early = None
        if isinstance(evaluator, Staged):  # Only now, so that the user's own errors came first.
            evaluator.interpreter.trip_limit = self._trip_limit
        return bench

    @cached_property
    def widened(self) -> Bench | None:
        if self.traces is None:
            return None
        weights = self.own.weights
        bench = self._early or self._attempt(self._widen, weights)
        if isinstance(bench, Exception):
            reason = str(bench).strip().partition("\n")[0][:200]
            self.notes.append(f"The function could not run in float64 ({reason}).")
            return None
        return bench

    @cached_property
    def unwrapped(self) -> Bench | None:
        def build() -> Evaluator:
            assert self.traces is not None
            paths = [
                replace(p, islands=FLOAT64, backward_islands=FLOAT64) for p in self.traces.paths
            ]
            interpreter = WidenedKernels(self.x64, self._trip_limit)
            return self._staged(replace(self.traces, paths=paths), interpreter)

        if self.traces is None or not all(path.only_kernels for path in self.traces.paths):
            return None
        bench = self._attempt(build, self.own.weights)
        return None if isinstance(bench, Exception) else bench

    @cached_property
    def retraced(self) -> Bench | None:
        def build() -> Evaluator:
            if self.traces is None:
                return self._eager(widened=True, **self._where())
            with jax.enable_x64(True):
                xs = [jax.typeof(x).update(dtype=wide(x.dtype)) for x in self.subject.xs]
                traces = self.subject.traces(self.setting.mode, self.backend, xs)
            if any(path.foreign for path in traces.paths):
                raise TypeError("Foreign code may take float64 and compute in less.")
            if keeps_rounded_constants(self.traces.primal, traces.primal):
                pairs = zip(traces.paths, self.traces.paths, strict=True)
                paths = [replace(new, constants=old.constants) for new, old in pairs]
                traces = replace(traces, paths=paths)
            return self._staged(traces, Widened(True, self._trip_limit))

        bench = self._attempt(build, self.own.weights) if self.subject.generic else None
        return None if isinstance(bench, Exception) else bench

    @cached_property
    def rounded(self) -> Bench:
        interpreter = Rounded(self.x64, self._trip_limit, self.backend)
        return Bench(self._staged(self.traces, interpreter), self.options.seed, self.own.weights)

    def _widen(self) -> Evaluator:
        return self._staged(self.traces, Widened(self.x64, self._trip_limit))

    def _attempt(self, build: Callable[[], Evaluator], weights: np.ndarray) -> Bench | Exception:
        try:
            with warnings.catch_warnings(action="ignore"):
                bench = Bench(build(), self.options.seed, weights)
                _ = bench.evaluator.base, bench.plain
        except TooLargeError:
            raise
        except (
            Exception
        ) as error:  # Only this route is closed. The function's faults show in `own`.
            return error
        return bench

    def _where(self) -> dict[str, Any]:
        if self.backend in FAST_FLOAT64:
            return {"device": None, "route": f"float64 on {self.backend}"}
        return {"device": host_device(), "route": "float64 on the host cpu"}

    def _staged(self, traces: Traces | None, interpreter: Interpreter) -> Evaluator:
        assert traces is not None
        return Staged(self.setting, traces, interpreter, widened=True, **self._where())

    def _eager(self, **how: Any) -> Evaluator:
        return Eager(self.setting, self.subject.fn, self.subject.target(self.setting.mode), **how)
