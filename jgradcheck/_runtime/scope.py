"""The configuration that the checker needs, for the length of one call."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np

_checks_begun = 0


def current_check() -> int:
    """A number that changes with each check, for what must not be kept from one to the next."""
    return _checks_begun


@contextmanager
def checking() -> Iterator[None]:
    """NaNs are evidence here, values go to and from the host, and jitted code is under test.

    Our own arithmetic mixes dtypes and ranks, which a project's tests may have forbidden.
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
        np.errstate(all="ignore"),
        interruptible(),
    ):
        yield


@contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C inside a callback comes out of JAX as an ordinary error. This turns it back."""
    try:
        yield
    except Exception as error:
        if "\nKeyboardInterrupt:" in str(error):
            raise KeyboardInterrupt from None
        raise


class _InThread:
    """Stands for the pattern in a warning filter, and matches whatever one thread warns of."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread


@contextmanager
def no_warnings() -> Iterator[None]:
    """For this thread alone. In several, `catch_warnings` would restore each other's filters."""
    pattern = _InThread()
    filters: Any = warnings.filters
    entry = ("ignore", pattern, Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.thread = None  # Another thread may have copied the list.
        with suppress(ValueError):  # Or reset it.
            filters.remove(entry)
