"""Count the work of a check, and show how much of it is left."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm

_LONG_SECONDS = 3  # A run that ends sooner needs no bar.


@dataclass
class Meter:
    """Counts calls of the function, and keeps an estimate of those to come.

    Attributes:
        doing: A word for the work in hand.
        later: The evaluations that are expected after it, by the name of their purpose.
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
        """Say how many more the work in hand will take."""
        self._end = self.evaluations + round(evaluations)

    @property
    def remaining(self) -> int:
        """Work that has overrun its estimate is taken to need as much again."""
        return abs(self._end - self.evaluations) + sum(self.later.values())


@contextmanager
def progress_bar(expected: int, progress: bool | None) -> Iterator[Meter]:
    """Gives a meter that a bar follows. The bar falls back when the meter expects more work."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    watched = sys.stderr.isatty() or hasattr(shell, "kernel")
    with tqdm(
        total=1,
        desc="jgradcheck",
        bar_format="{l_bar}{bar}| {elapsed} so far, about {remaining} to go",
        disable=not (watched if progress is None else progress),
        delay=0 if progress else _LONG_SECONDS,
        leave=False,
        miniters=1,
        smoothing=0.1,  # The rate is that of the last second or two, which forgets compilations.
    ) as bar:

        def follow() -> None:
            bar.total = meter.evaluations + max(meter.remaining, 1)
            bar.set_description_str(f"jgradcheck, {meter.doing}", refresh=False)
            bar.update(meter.evaluations - bar.n)

        meter = Meter(on_count=follow)
        meter.expect(expected)
        yield meter
