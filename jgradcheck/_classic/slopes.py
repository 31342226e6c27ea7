"""Central differences at a fixed step, on the widest faithful form of a function.

No derivative is traced here, so the function need not have one.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jgradcheck._differences.eager import Eager
from jgradcheck._differences.evaluator import Evaluator, Meter, Setting
from jgradcheck._differences.memory import TooLargeError
from jgradcheck._differences.staged import Staged, Traces
from jgradcheck._differences.sweep import columns
from jgradcheck._differences.vectors import to_vector
from jgradcheck._program.interpret import Interpreter
from jgradcheck._program.path import FLOAT64, has_callbacks, has_solver, paths
from jgradcheck._program.tap import trip_limit
from jgradcheck._program.trace import Program
from jgradcheck._program.widen import Widened, wide
from jgradcheck._study.routes import FAST_FLOAT64, backend_of, host_device
from jgradcheck._study.values import close
from jgradcheck._subject import Subject
from jgradcheck._verdict.tolerance import agreement

_MANGLED = 1 / 16  # A step that rounding can change by this share leaves barely one digit.

# (leaf, some of its positions, a row of the outputs' slopes for each)
Store = Callable[[int, np.ndarray, np.ndarray], None]


def central_slopes(
    subject: Subject, positions: Sequence[np.ndarray], delta: float, store: Store
) -> None:
    """Give `store` the slopes at `positions`, which has an array for each leaf."""
    forms = _Forms(subject)
    for build in forms.in_order():
        try:
            evaluator = build()
            _sweep(evaluator, positions, delta, store)
            break
        except TooLargeError:
            raise
        except Exception:  # Only this form is closed. The function's own faults come up below.
            continue
    else:
        evaluator = forms.own()
        _sweep(evaluator, positions, delta, store)
    for leaf, x in enumerate(subject.xs):
        sizes = np.abs(to_vector(x)[positions[leaf]])
        rounding = evaluator.noise(leaf) * sizes.max(initial=0.0, where=np.isfinite(sizes))
        if rounding > _MANGLED * delta:
            warnings.warn(
                f"`delta` is {delta:g}, but the function rounds {subject.paths[leaf]} by up to "
                f"{rounding:.1g}, so the differences are mostly noise. Raise `delta`, or use "
                "jgradcheck.check, which chooses its own steps.",
                RuntimeWarning,
                stacklevel=3,
            )
            return


def _sweep(
    evaluator: Evaluator, positions: Sequence[np.ndarray], delta: float, store: Store
) -> None:
    for leaf, chosen in enumerate(positions):
        for rows, up, down in columns(evaluator, leaf, chosen, np.full(len(chosen), delta)):
            store(leaf, chosen[rows], (up - down) / (2 * delta))


class _Forms:
    """The evaluators of a function's values."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.program, self.backend = subject, subject.program, backend_of(subject)
        self.setting = Setting(subject.xs, subject.outputs, "rev", Meter())
        self.device = None if self.backend in FAST_FLOAT64 else host_device()
        self.limit = None
        if self.program is not None:
            if has_callbacks(self.program):  # Later, what a callback raises is turned into NaN.
                jax.block_until_ready(self.program(*subject.xs))
            if has_solver(self.program):
                self.limit = trip_limit(self.program, subject.xs)

    def in_order(self) -> Iterator[Callable[[], Evaluator]]:
        """Builders of the wide forms, best first."""
        if self.program is None:
            yield self._with_wide_inputs
            return
        widened = self._staged(self.program, Widened(self.program.x64, self.limit))
        if any(path.islands > FLOAT64 for path in widened.paths):
            yield self._with_wide_inputs
        yield lambda: widened

    def own(self) -> Evaluator:
        if self.program is None:
            return self._eager(widened=False, device=None, route="")
        return self._staged(self.program, Interpreter(self.program.x64, self.limit))

    def _with_wide_inputs(self) -> Evaluator:
        """The function called anew in float64. It may be another one: random bits differ."""
        with warnings.catch_warnings(action="ignore"):
            if self.program is None:
                evaluator = self._eager(widened=True, device=self.device, route="")
            else:
                with jax.enable_x64(True):
                    xs = [jax.typeof(x).update(dtype=wide(x.dtype)) for x in self.subject.xs]
                    program = Program.trace(self.subject.fn, xs)
                evaluator = self._staged(program, Widened(True, self.limit))
            values = evaluator.plain_values()
        own = self.own()
        if not close(values, own.plain_values(), agreement(max(p.working for p in own.paths))):
            raise ValueError("With float64 inputs the function has other values.")
        return evaluator

    def _eager(self, **how: Any) -> Evaluator:
        return Eager(self.setting, self.subject.fn, self.subject.fn, **how)

    def _staged(self, program: Program, interpreter: Interpreter) -> Evaluator:
        # The program stands in for its derivative too, which is never run.
        found = paths([program], program, len(self.subject.xs), self.backend)
        widened = isinstance(interpreter, Widened)
        return Staged(
            self.setting,
            Traces(program, program, program, found),
            interpreter,
            widened=widened,
            device=self.device if widened else None,
            route="",
        )
