"""Keep a check from fixing the dtype in which JAX sees the user's NumPy arrays.

JAX converts a float64 NumPy array to float32 unless 64-bit types are enabled. It remembers that
conversion by the array's identity alone, for as long as anything holds the converted copy. Tracing
a function that closes over the array leaves the copy in jaxprs, which outlive the check in our
caches and in JAX's. The user's later code would then get the stale copy: in float32 where it asked
for float64, which makes XLA raise an error, and without any change made to the array in place.

We cannot release the copies, since we do not own all that holds them, and JAX has no function that
clears this cache. But the cache learns of a copy's end through a weak reference. Calling that
reference's callback drops the entry, and the next use converts the array afresh.
"""

import gc
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np

_noted: list[Any] = []  # The copies in the traces of the checks that are running.
# Code that ran without a trace leaves copies that only a pass over all of Python's objects finds.
_has_run_untraced = threading.Event()


def note_constants(constants: Iterable[Any]) -> None:
    """Note those of a trace's constants that are conversions which JAX remembers."""
    kind = _converted_type()
    _noted.extend(x for x in constants if type(x) is kind and weakref.getweakrefcount(x))


@contextmanager
def forgotten_on_failure() -> Iterator[None]:
    """Enter this while tracing. A trace that fails may leave copies behind, and returns no jaxpr.

    They are forgotten at once, because the function will then run step by step, in float64 too.
    """
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        if has_failed:
            _forget_all()
            _has_run_untraced.set()


def forget_noted() -> None:
    """Make JAX forget the conversions that were made since the last call."""
    copies, _noted[:] = _noted[:], []
    _forget(copies)
    if _has_run_untraced.is_set():
        _has_run_untraced.clear()
        _forget_all()


def _forget_all() -> None:
    kind = _converted_type()
    _forget([x for x in gc.get_referrers(kind) if type(x) is kind] if kind else [])


def _forget(copies: Iterable[Any]) -> None:
    for reference in (each for copy in copies for each in weakref.getweakrefs(copy)):
        # The cache is compiled code. A callback that is written in Python belongs to someone else.
        callback = reference.__callback__ if type(reference) is weakref.ref else None
        if type(callback).__module__ == "nanobind":
            callback(reference)  # type: ignore[misc]


@cache
def _converted_type() -> type | None:
    """The class of the converted copies. None in a JAX that has no such class."""
    constants = jax.make_jaxpr(lambda x: jax.lax.add(x, np.zeros(2, x.dtype)))(np.zeros(2)).consts
    return next((type(x) for x in constants if type(x).__name__ == "TypedNdArray"), None)
