"""The time limit of a search, and the record of what it has left out.

Compiled code cannot be interrupted, so the search looks at the clock between two pieces of work.
The clock only ever stops work. A search that it never stopped is the same on every machine.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic


class OutOfTime(BaseException):
    """Ends a stage. It is no `Exception`, so that nothing takes it for an error of the user's."""


class Clock:
    """Counts down from when it is made.

    Attributes:
        seconds: The whole time that is allowed.
        left_out: A phrase for each thing that was not tried, for want of time or another reason.
        cut_short: Whether anything was left out for want of time.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds, self.left_out, self.cut_short = seconds, list[str](), False
        self._start = monotonic()
        self._end = self._start + seconds

    def require(self, seconds: float = 0.0) -> None:
        """End the current stage, unless it has this much time left."""
        if monotonic() + seconds > self._end:
            raise OutOfTime

    def leave_out(self, what: str) -> None:
        if what not in self.left_out:
            self.left_out.append(what)

    @contextmanager
    def stage(self, what: str, share: float = 1.0) -> Iterator[None]:
        """Stop a block when `share` of the whole time has passed. Then `what` is left out."""
        with self._ending_at(min(self._end, self._start + share * self.seconds)):
            try:
                yield
            except OutOfTime:
                self.cut_short = True
                self.leave_out(what)

    @contextmanager
    def unlimited(self) -> Iterator[None]:
        """For the short work without which a find could not be reported."""
        with self._ending_at(math.inf):
            yield

    @contextmanager
    def _ending_at(self, end: float) -> Iterator[None]:
        before, self._end = self._end, end
        try:
            yield
        finally:
            self._end = before
