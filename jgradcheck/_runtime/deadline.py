"""Stop Python code that never returns once a step has left its domain."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

# A call this many times slower than the first, plus a pause that a busy machine can cause, is
# taken to be endless.
_SLOWDOWN = 100
_GRACE_SECONDS = 3.0
# Code that has hung once will hang at many more steps, and each must not take that long.
_SHORT_GRACE_SECONDS = 0.1


class Deadline:
    """Runs calls, and raises `TimeoutError` inside one that takes far longer than the first."""

    def __init__(self) -> None:
        self._seconds: float | None = None
        self._grace = _GRACE_SECONDS

    def __call__(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self._seconds is None:
            start = time.perf_counter()
            result = fn(*args)
            self._seconds = _SLOWDOWN * (time.perf_counter() - start)
            return result
        # A signal would reach only the main thread, and callbacks run in others.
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
