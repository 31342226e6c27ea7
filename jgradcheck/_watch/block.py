"""`with jgradcheck.watch(...)`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from jgradcheck._options import Declaration, Options
from jgradcheck._report.listeners import publish
from jgradcheck._report.results import Report
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.session import Session
from jgradcheck._watch.settings import Settings, qualified


class Watched:
    """What `watch` gives. Its `report` is there once the block has ended."""

    def __init__(self) -> None:
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        """Every rule, in `report.rules`."""
        if self._report is None:
            raise RuntimeError(
                "The rules are checked when the `with` block ends without an error. "
                "Read `report` after it."
            )
        return self._report


@contextmanager
def watch(
    *packages: str, intended: Sequence[Declaration] = (), explore: bool = False, seed: int = 0
) -> Iterator[Watched]:
    """Notice the custom rules that the block calls, and check each at the arguments that it got.

    It clears JAX's caches first, so that jitted functions are traced again.

    Args:
        *packages: The packages or modules whose rules to watch, by name or by path. With none, it
            is all code but installed libraries.
        intended: Rules that differ on purpose, or their names. They add to those under `intended`
            in `[tool.jgradcheck]` of the nearest `pyproject.toml`, whose other settings apply too.
        explore: Also search around the recorded arguments, as `jgradcheck.explore` does.
        seed: The same seed gives the same report.

    Raises:
        ValueError: If a package does not exist, or `[tool.jgradcheck]` is malformed.
        RuntimeError: If this version of JAX lacks something that a watch needs.
    """
    options = Options(seed=seed, intended=intended)
    if not isinstance(explore, bool):
        raise TypeError(f"`explore` must be True or False, not {explore!r}.")
    settings = Settings.nearest(Path.cwd())
    settings = replace(settings, intended=(*settings.intended, *map(_name, options.intended)))
    session = Session(Scope.of(packages), settings, explore=explore, seed=int(seed))
    watched = Watched()
    session.start()
    try:
        yield watched
    finally:
        session.stop()
    watched._report = publish(session.report([session.findings()], lambda test: ""))


def _name(item: Declaration) -> str:
    """A rule that is given as an object stands for itself, and not for its namesakes."""
    if isinstance(item, str):
        return item
    from jgradcheck._problem.intended import name_of
    from jgradcheck._program.core.source import defined_at

    line = defined_at(item)
    return name_of(item) if line.in_library else qualified(line.name, line.file)
