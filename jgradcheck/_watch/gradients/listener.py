"""Listens for the gradients that watched code takes, and taps each."""

import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.memory import host_budget
from jgradcheck._problem.arguments import is_floating, listing
from jgradcheck._program.core.source import Line, defined_at
from jgradcheck._runtime.scope import is_checking
from jgradcheck._watch import internals, limits
from jgradcheck._watch.gradients import wrappers
from jgradcheck._watch.gradients.history import Execution, History
from jgradcheck._watch.gradients.loss import Entry, Loss
from jgradcheck._watch.gradients.loss_scaling import examine_suspects
from jgradcheck._watch.gradients.tap import Summary, tap
from jgradcheck._watch.guard import Guard
from jgradcheck._watch.hooks import GradientCall
from jgradcheck._watch.internals import Run
from jgradcheck._watch.scope import Scope


class GradientListener:
    """Fills a `History` for each place that takes a gradient.

    Attributes:
        histories: By the loss's definition and the line that takes its gradient.
        lost: A sentence for each bug of ours that struck before the place was known.
        is_open: Whether the run is still on. Afterwards the taps that remain do nothing.
    """

    def __init__(self, scope: Scope, test: Callable[[], str], say: Callable[[str], None]) -> None:
        self.histories: dict[tuple[Line, str], History] = {}
        self.lost: set[str] = set()
        self.is_open, self.test, self.lock = True, test, threading.RLock()
        self.tickets, self.awaited = itertools.count(1), dict[int, tuple[Execution, int]]()
        self.arrays: dict[int, np.ndarray] = {}  # The last copy of each closed-over NumPy array.
        self._scope, self._say, self._thread = scope, say, threading.local()

    def note_operands(self, operands: Sequence[Any]) -> None:
        if (used := getattr(self._thread, "used", None)) is not None:
            used.update(map(id, operands))

    def gradient(self, call: GradientCall, run: Run) -> Any:
        """`run` gives what `jax.vjp` does: the value, the pullback, and perhaps `aux`."""
        history, entries, used = None, list[Entry](), set[int]()
        with ExitStack() as stack:
            with Guard("see which gradient is taken") as guard:
                if history := self._history_if_watched(call):
                    stack.enter_context(wrappers.entering(call, entries))
                    stack.callback(setattr, self._thread, "used", None)
                    self._thread.used = used
            if guard.error and history is None:
                self.lost.add(f"Some gradients may have been missed, because {guard.reason()}.")
            value, pullback, *aux = run()
        if history is None or guard.error:
            _note(history, guard)
            return value, pullback, *aux

        def tapped(gradient: Any) -> None:
            with Guard("record the arguments of a loss") as guard:
                self._tap(history, Loss(entries[0], used, self._scope), gradient)
            _note(history, guard)

        return value, _TappedPullback(pullback, tapped), *aux

    def _history_if_watched(self, call: GradientCall) -> History | None:
        """A gradient inside another watched loss is part of that, and is checked with it."""
        if is_checking() or getattr(self._thread, "used", None) is not None:
            return None
        if internals.is_outside_traces():
            self.between_steps()
        loss, callers = defined_at(wrappers.users_function(call)), list(_callers())
        caller = next((x for x in callers if not _only_passes_on(x)), loss)
        is_in_kernel = any(x.in_jax and "pallas" in x.file for x in callers)
        if is_in_kernel or not (self._scope.holds(loss.file) or self._scope.holds(caller.file)):
            return None
        key = loss, str(caller)
        if key not in self.histories:
            self.histories[key] = History(str(caller), self.test(), self._announce)
        self.histories[key].calls += 1
        return self.histories[key]

    def _tap(self, history: History, loss: Loss, gradient: Any) -> None:
        inputs = dict(zip(loss.positions, loss.inputs(), strict=True))
        scalars = [inputs[k] for k in loss.scalars]
        leaves = list(filter(is_floating, jax.tree.leaves(gradient)))
        if loss.size * limits.COPIES_OF_GRADIENT_INPUTS > host_budget():
            inputs = {}
            history.trouble = (
                f"its arguments take {loss.size / 2**30:.3g} GiB, and the host has no room for the "
                f"{limits.COPIES_OF_GRADIENT_INPUTS} copies that are kept"
            )
        receiver = _Receiver(self, history, loss, has_inputs=bool(inputs))
        with jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            tap(receiver, leaves, scalars, list(inputs.values()), internals.manual_axes())
        loss.release_inputs()

    def between_steps(self) -> None:
        """Examine overflows now, so that their copies do not pile up and a real NaN is told of."""
        if is_checking() or not any(history.suspects for history in self.histories.values()):
            return
        self._examine(is_over=False)

    def close(self) -> None:
        self._examine(is_over=True)
        self.is_open = False

    def _examine(self, *, is_over: bool) -> None:
        with Guard("wait for the program's callbacks"):  # The program itself may have failed.
            jax.effects_barrier()
        for history in list(self.histories.values()):
            with Guard("examine an overflow") as guard:
                examine_suspects(history, is_over=is_over)
            _note(history, guard)

    def _announce(self, execution: Execution, may_be_overflow: bool) -> None:
        test = f" of {execution.test}" if execution.test else ""
        sequel = "The report at the end of the run explains it. To get that now, press Ctrl-C."
        if may_be_overflow:
            sequel = "If dynamic loss scaling provoked that, you will hear no more of it."
        self._say(
            f"jgradcheck: at step {execution.step:,}{test}, the gradient of "
            f"`{execution.loss.line.name}` is not finite in {listing(execution.leaves)}. {sequel}"
        )


@dataclass(frozen=True, eq=False)
class _Receiver:
    """Gets the callbacks of one tap, on any thread. An error here would stop the user's program."""

    listener: GradientListener
    history: History
    loss: Loss
    has_inputs: bool

    def hear(self, summary: Summary) -> int:
        listener, ticket = self.listener, 0
        if not listener.is_open or is_checking():
            return 0
        with Guard("count the execution of a gradient") as guard, listener.lock:
            execution = self.history.hear(self.loss, listener.test(), summary)
            if execution and self.has_inputs:
                listener.awaited[ticket := next(listener.tickets)] = execution, summary.device
        self.note(guard)
        return ticket

    def keep(self, ticket: int, inputs: list[np.ndarray]) -> None:
        with Guard("keep the arguments of a loss") as guard, self.listener.lock:
            execution, device = self.listener.awaited.pop(ticket)
            execution.add_shard(device, inputs)
            self.loss.keep_numpy_arrays(self.listener.arrays)
        self.note(guard)

    def note(self, guard: Guard) -> None:
        _note(self.history, guard)


@dataclass(frozen=True)
class _TappedPullback:
    """Passes the gradient to `tapped` on its way to the program."""

    pullback: Any
    tapped: Callable[[Any], None]

    def __call__(self, cotangent: Any) -> Any:
        self.tapped(gradient := self.pullback(cotangent))
        return gradient

    def with_logs(self, cotangent: Any) -> Any:
        gradient, logs = self.pullback.with_logs(cotangent)
        self.tapped(gradient)
        return gradient, logs


def _note(history: History | None, guard: Guard) -> None:
    if history and guard.error:
        history.trouble = guard.reason("its arguments could not be recorded")


def _callers() -> Iterator[Line]:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not internals.in_own_files(frame.f_code.co_filename):
            yield Line(frame.f_code.co_name, frame.f_code.co_filename, line)


def _only_passes_on(line: Line) -> bool:
    file = line.file.replace("\\", "/")
    is_wrapper = line.installed and any(part in file for part in wrappers.WRAPPER_FILES)
    return line.in_jax or is_wrapper or file.endswith("contextlib.py")
