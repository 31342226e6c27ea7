"""Configure JAX, NumPy and warnings as a check needs them, for the length of one call."""

import gc
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import jax
import numpy as np

from jgradcheck._runtime import conversions

_checks_begun = 0
_checks_running: list[None] = []


def current_check() -> int:
    """A number that changes with each check, for cache keys that must not outlive the check."""
    return _checks_begun


def is_checking() -> bool:
    """Whether a check is running in any thread. What it runs is no part of the user's program."""
    return bool(_checks_running)


@contextmanager
def checking() -> Iterator[None]:
    """Run one check, overriding the settings of the user's project that would get in its way.

    A NaN is evidence for us, so it must not raise an error. We copy values to and from the host, so
    transfers must be allowed. `jit` stays enabled, because the jitted code is what is under test.
    Our own arithmetic mixes dtypes and ranks, which a project's tests may have forbidden. And every
    evaluation must draw the same random numbers, so we use each key many times on purpose.
    """
    global _checks_begun
    _checks_begun += 1
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_key_reuse(False),
        np.errstate(all="ignore"),
        interruptible(),
        ExitStack() as cleanup,
    ):
        _checks_running.append(None)
        cleanup.callback(_checks_running.pop)
        cleanup.callback(conversions.forget_noted)
        yield


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C stop a check even while a callback is running.

    JAX turns a `KeyboardInterrupt` inside a callback into an ordinary error, which we might
    swallow. This turns it back.
    """
    try:
        yield
    except Exception as error:
        if "\nKeyboardInterrupt:" in str(error):
            raise KeyboardInterrupt from None
        raise


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Enter this while tracing, which makes many objects that live only until it ends.

    A collection would take those for long-lived ones, and Python would soon search its whole heap.
    For a model, that takes a third as long as the tracing.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _InThread:
    """Replaces the regular expression in a warning filter, so that it matches in one thread."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread


@contextmanager
def no_warnings() -> Iterator[None]:
    """Ignore the warnings of the current thread.

    `warnings.catch_warnings` is not safe here. It saves and restores the global filters, so checks
    in several threads would restore each other's.
    """
    pattern = _InThread()
    filters: Any = warnings.filters
    entry = ("ignore", pattern, Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        # Another thread may have copied the list of filters, so we disable our entry as well as
        # removing it. It may also have reset the list, and then the entry is already gone.
        pattern.thread = None
        with suppress(ValueError):
            filters.remove(entry)
