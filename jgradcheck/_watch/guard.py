"""Keep every error of a watch away from the program that is being watched.

Elsewhere, a bug in jgradcheck is raised to the caller (see `_runtime/errors.py`). A watch runs
inside the user's own tests or training script, where that would break a working program and lose
the results of all other rules. So a watch catches everything, here and nowhere else, and the report
says so if the error was ours.
"""

import logging
import textwrap
import traceback

from jgradcheck._runtime.errors import cause_of, is_own_bug, log
from jgradcheck._watch.sources import Unrecordable

_MAX_MESSAGE_LENGTH = 300


class Guard:
    """A `with` block from which no `Exception` escapes.

    Only text is kept, here and in the log. The exception would keep the frames of its traceback
    alive, and with them the user's arrays and tracers.

    Args:
        purpose: What the block tries to do, to follow "Could not" in the log.

    Attributes:
        error: The cause of what was caught. Empty if the block ran to its end.
        is_own_bug: Whether that was a bug in jgradcheck.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self.error, self.is_own_bug, self._is_known_limit = "", False, False

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.is_own_bug, self._is_known_limit = is_own_bug(error), isinstance(error, Unrecordable)
        message = str(error) if self._is_known_limit else cause_of(error)
        self.error = textwrap.shorten(message.rstrip("."), _MAX_MESSAGE_LENGTH)
        level = logging.ERROR if self.is_own_bug else logging.DEBUG
        if log.isEnabledFor(level):
            details = "".join(traceback.format_exception(error))
            log.log(level, "Could not %s.\n%s", self._purpose, details)
        return True

    def reason(self, consequence: str = "") -> str:
        """A clause for the report that says what went wrong.

        `consequence` introduces an unexpected error of the user's code or of JAX, as in "its
        arguments could not be recorded". A bug of ours and a known limit speak for themselves.
        """
        if self.is_own_bug:
            return (
                "jgradcheck ran into a bug of its own, which is no fault of your code and which "
                f"we ask you to report ({self.error})"
            )
        if self._is_known_limit or not consequence:
            return self.error
        return f"{consequence} ({self.error})"
