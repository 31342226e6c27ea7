"""Count the work of a check, and show how much of it is left."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm

_LONG_SECONDS = 3  # The progress bar appears only after this long, so quick checks show none.


@dataclass
class Meter:
    """Counts the evaluations of the function, and keeps an estimate of how many are still to come.

    Attributes:
        evaluations: The count so far.
        doing: A word for the current task, to show beside the progress bar.
        later: The evaluations that are expected after the current task, by their purpose.
        on_count: Called after every count.
    """

    evaluations: int = 0
    doing: str = "checking"
    later: dict[str, int] = field(default_factory=dict)
    on_count: Callable[[], None] = lambda: None
    _end: int = 0

    def count(self, evaluations: int) -> None:
        self.evaluations += evaluations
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
    shown only in a terminal or a notebook.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    is_interactive = sys.stderr.isatty() or hasattr(shell, "kernel")
    with tqdm(
        total=1,
        desc="jgradcheck",
        bar_format="{l_bar}{bar}| {elapsed} so far, about {remaining} to go",
        disable=not (is_interactive if progress is None else progress),
        delay=0 if progress else _LONG_SECONDS,
        leave=False,
        miniters=1,
        # Take the rate from the last second or two, so that an earlier compilation does not count.
        smoothing=0.1,
    ) as bar:

        def follow() -> None:
            bar.total = meter.evaluations + max(meter.remaining, 1)
            bar.set_description_str(f"jgradcheck, {meter.doing}", refresh=False)
            bar.update(meter.evaluations - bar.n)

        meter = Meter(on_count=follow)
        meter.expect(expected)
        yield meter
