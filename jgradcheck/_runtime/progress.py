"""Count the work of a check, and show how much of it is left."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm

from jgradcheck._runtime.errors import log

_LONG_SECONDS = 3  # The progress bar appears only after this long, so quick checks show none.


@dataclass
class Meter:
    """Counts the evaluations of the function, and keeps an estimate of how many are still to come.

    Attributes:
        evaluations: The count so far.
        doing: A word for the current task, to show beside the progress bar.
        later: The evaluations that are expected after the current task, by their purpose.
        on_count: Called after every count, and every piece of news.
        news: What is known ahead of the report, and has not been shown yet.
    """

    evaluations: int = 0
    doing: str = "checking"
    later: dict[str, int] = field(default_factory=dict)
    on_count: Callable[[], None] = lambda: None
    news: list[str] = field(default_factory=list)
    _end: int = 0

    def count(self, evaluations: int) -> None:
        self.evaluations += evaluations
        self.on_count()

    def announce(self, sentence: str) -> None:
        """Tell the user something now, if the check is long enough to keep them waiting."""
        log.info(sentence)
        self.news.append(sentence)
        self.on_count()

    def expect(self, evaluations: float) -> None:
        """Say how many more evaluations the current task will take."""
        self._end = self.evaluations + round(evaluations)

    @property
    def remaining(self) -> int:
        """The evaluations still to come. A task that has overrun by n is assumed to need n more."""
        return abs(self._end - self.evaluations) + sum(self.later.values())


@contextmanager
def progress_bar(expected: int, progress: bool | None) -> Iterator[Meter]:
    """Show a progress bar, and yield the meter that drives it.

    The bar moves backwards when the meter comes to expect more work. If `progress` is None, it is
    shown only in a terminal or a notebook. The meter's news is printed anywhere, unless `progress`
    is False, so that it reaches the log of a job that times out.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    is_interactive = sys.stderr.isatty() or hasattr(shell, "kernel")
    delay, start = 0 if progress else _LONG_SECONDS, time.monotonic()
    with tqdm(
        total=1,
        desc="jgradcheck",
        bar_format="{l_bar}{bar}| {elapsed} so far, about {remaining} to go",
        disable=not (is_interactive if progress is None else progress),
        delay=delay,
        leave=False,
        miniters=1,
        # Take the rate from the last second or two, so that an earlier compilation does not count.
        smoothing=0.1,
    ) as bar:

        def follow() -> None:
            bar.total = meter.evaluations + max(meter.remaining, 1)
            bar.set_description_str(f"jgradcheck, {meter.doing}", refresh=False)
            bar.update(meter.evaluations - bar.n)
            while meter.news and progress is not False and time.monotonic() - start >= delay:
                bar.write(f"jgradcheck: {meter.news.pop(0)}", file=sys.stderr)

        meter = Meter(on_count=follow)
        meter.expect(expected)
        yield meter
