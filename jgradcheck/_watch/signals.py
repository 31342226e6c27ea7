"""Keep Ctrl-C out of the callbacks that a watch of gradients adds to a program.

On a CPU a callback may run in the main thread, where Python also runs its signal handlers. JAX
would turn their `KeyboardInterrupt` into an error of its own, which the program does not expect.
"""

import _thread
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_RETRY_SECONDS = 0.01
_ENTRY_OF_CALLBACK = "_wrapped_callback"  # The function through which JAX enters every callback.


@contextmanager
def signals_outside_callbacks() -> Iterator[None]:
    """A signal that comes during a callback is repeated until it finds the program's own code."""
    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, deferring := _Deferring(handler))
                stack.callback(_restore, number, deferring)
        yield


def _restore(number: int, deferring: Any) -> None:
    original = deferring.handler
    if signal.getsignal(number) is deferring:  # Otherwise the program has set its own since.
        signal.signal(number, original)


class _Deferring:
    """A second signal is not deferred, so that the user can also break out of a long `scan`."""

    def __init__(self, handler: Any) -> None:
        self.handler, self._is_waiting, self._is_repeat = handler, False, False

    def __call__(self, number: int, frame: Any) -> None:
        is_second, self._is_repeat = self._is_waiting and not self._is_repeat, False
        names = (each.f_code.co_name for each, _ in traceback.walk_stack(frame))
        self._is_waiting = _ENTRY_OF_CALLBACK in names and not is_second
        if not self._is_waiting:
            self.handler(number, frame)
            return
        timer = threading.Timer(_RETRY_SECONDS, self._repeat, [number])
        timer.daemon = True
        timer.start()

    def _repeat(self, number: Any) -> None:
        if self._is_waiting:
            self._is_repeat = True
            _thread.interrupt_main(number)
