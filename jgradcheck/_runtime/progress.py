"""A progress bar for long runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LONG_SECONDS = 3  # A run that ends sooner needs no bar.


@contextmanager
def progress_bar(total: int, progress: bool | None) -> Iterator[Callable[[float, float], None]]:
    """Gives `advance(weight, amount)`, which moves the bar on by their product."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    watched = sys.stderr.isatty() or hasattr(shell, "kernel")
    with tqdm(
        total=total,
        desc="jgradcheck",
        bar_format="{l_bar}{bar}| {elapsed} so far, about {remaining} to go",
        disable=not (watched if progress is None else progress),
        delay=0 if progress else _LONG_SECONDS,
        leave=False,
    ) as bar:

        def advance(weight: float, amount: float) -> None:
            bar.update(min(weight * amount, total - bar.n))

        yield advance
