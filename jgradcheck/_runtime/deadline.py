"""Interrupt Python code that never returns, as a loop may when a step leaves its domain."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

# A call is taken to be endless once it has run this many times longer than the first call did, and
# for a grace period on top. The grace period allows for pauses on a busy machine.
_SLOWDOWN = 100
_GRACE_SECONDS = 3.0
# Code that has hung once will hang at many more steps, so after that we wait less for each.
_SHORT_GRACE_SECONDS = 0.1


class Deadline:
    """Calls a function, and raises `TimeoutError` in a call that takes far longer than the first.

    The first call has no time limit, so it should be made at the user's own point.
    """

    def __init__(self) -> None:
        self._seconds: float | None = None
        self._grace = _GRACE_SECONDS

    def __call__(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self._seconds is None:
            start = time.perf_counter()
            result = fn(*args)
            self._seconds = _SLOWDOWN * (time.perf_counter() - start)
            return result
        # A signal would reach only the main thread, but JAX runs callbacks in other threads. So a
        # timer asks the interpreter to raise the exception in this thread.
        target = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeoutError)
        timer = threading.Timer(
            self._seconds + self._grace, ctypes.pythonapi.PyThreadState_SetAsyncExc, target
        )
        timer.start()
        try:
            return fn(*args)
        except TimeoutError:
            self._grace = _SHORT_GRACE_SECONDS
            raise
        finally:
            timer.cancel()
