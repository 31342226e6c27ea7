"""Carry on after an error of the user's code or of JAX, but never after a bug of our own.

A check runs the user's function in ways that its author never tried: at other points, in float64,
with a rule taken out. Many of those attempts may fail without harm to the verdict. They all go
through `Attempt`, which logs what it swallows to the logger "jgradcheck".
"""

import dis
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, TracebackType
from typing import Any

log = logging.getLogger("jgradcheck")
log.addHandler(logging.NullHandler())

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OWN_BUG_NOTE = "This is a bug in jgradcheck, and not in your function. Please report it."
# JAX takes its own frames out of a traceback, which then ends at our call. It says so in these
# words, in a note or in the error's cause.
_JAX_HID_FRAMES = ("JAX has removed its internal frames", "excludes JAX-internal frames")
# Compiled code has no Python frame, so its failures also seem to come from our call. So do
# deadlines and the warnings that a project has turned into errors.
_RAISED_WITHOUT_A_FRAME = (RuntimeError, MemoryError, TimeoutError, Warning)
# The fast path of `jit` reports them as a `ValueError`, which starts with XLA's status code.
_XLA_STATUS = re.compile(r"[A-Z_]+: ")
_LAST_LINE_OF_TRACEBACK = re.compile(r"^ +\S.*\n([A-Za-z_][\w.]*(?:: .*)?)$", re.MULTILINE)


class Attempt:
    """A `with` block that may fail, unless the failure is a bug in this package.

    Keep the block to the code that runs the user's function or a copy of it::

        with Attempt("trace the function") as attempt:
            return Program.trace(fn, xs)
        print("It failed with", attempt.error)

    Args:
        purpose: What the block tries to do, to follow "Could not" in the log.
        unless: Kinds of error that must come through.
        survives_own_bugs: For work that only explains a verdict. That verdict should not be lost,
            so a bug of ours is swallowed too, and `describe` says whose it is.

    Attributes:
        error: What was swallowed. None if the block ran to its end.
    """

    def __init__(
        self,
        purpose: str,
        *,
        unless: tuple[type[Exception], ...] = (),
        survives_own_bugs: bool = False,
    ) -> None:
        self._purpose, self._unless, self._survives_own_bugs = purpose, unless, survives_own_bugs
        self.error: Exception | None = None

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, self._unless):
            return False
        is_ours = _mark_if_own_bug(error)
        if is_ours and not self._survives_own_bugs:
            return False
        level = logging.ERROR if is_ours else logging.DEBUG
        log.log(level, "Could not %s.", self._purpose, exc_info=error)
        self.error = error
        return True

    def describe(self) -> str:
        """The swallowed error, for a report."""
        is_ours = self.error is not None and is_own_bug(self.error)
        return f"{self.error!r:.200}" + (", which is a bug in jgradcheck" if is_ours else "")


def cause_of(error: BaseException) -> str:
    """An error in one line. For a callback's, that is the end of the traceback that XLA quotes."""
    text = str(error).strip()
    if raised := _LAST_LINE_OF_TRACEBACK.findall(text.partition("Traceback (most recent")[2]):
        line = raised[-1]
    else:
        line = f"{type(error).__name__}: {text.splitlines()[0] if text else ''}"
    sentences, _, unfinished = line.rpartition(". ")  # A long message goes on in the next line.
    is_cut = sentences and not unfinished.endswith(".") and f"{unfinished}\n" in text
    return sentences if is_cut else line


def call_user(fn: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call the user's code. A wrong count of arguments is then their error, and not our bug."""
    __tracebackhide__ = True
    return fn(*args, **keywords)


@contextmanager
def marking_own_bugs() -> Iterator[None]:
    """For our code that JAX calls. Here a traceback is still whole, so its origin can be read."""
    try:
        yield
    except Exception as error:
        _mark_if_own_bug(error)
        raise


def is_own_bug(error: BaseException) -> bool:
    """Whether a line of this package went wrong, other than by a deliberate `raise`."""
    remarks = [*getattr(error, "__notes__", ()), str(error.__cause__ or "")]
    if _OWN_BUG_NOTE in remarks:
        return True
    frames_are_hidden = any(words in remark for words in _JAX_HID_FRAMES for remark in remarks)
    has_no_frame = isinstance(error, _RAISED_WITHOUT_A_FRAME) or _XLA_STATUS.match(str(error))
    if error.__traceback__ is None or frames_are_hidden or has_no_frame:
        return False
    code, by_raise = origin(error.__traceback__)
    is_deliberate = by_raise and not isinstance(error, AssertionError)
    is_our_line = code.co_filename.startswith(_PACKAGE) and code is not call_user.__code__
    return is_our_line and not is_deliberate


def _mark_if_own_bug(error: Exception) -> bool:
    found = is_own_bug(error)
    if found and _OWN_BUG_NOTE not in getattr(error, "__notes__", ()):
        error.add_note(_OWN_BUG_NOTE)
    return found


def origin(traceback: TracebackType) -> tuple[CodeType, bool]:
    """The code in which a traceback ends, and whether it ends at a `raise` statement."""
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code
    return code, dis.opname[code.co_code[traceback.tb_lasti]] == "RAISE_VARARGS"
