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
    *packages: str,
    intended: Sequence[Declaration] = (),
    explore: bool = False,
    seed: int = 0,
    gradients: bool = False,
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
        gradients: Also check the gradients that `jax.grad` and `jax.value_and_grad` give, at some
            steps and at the first that is not finite. The report then comes even if the block
            raises or is interrupted.

    Raises:
        ValueError: If a package does not exist, or `[tool.jgradcheck]` is malformed.
        RuntimeError: If this version of JAX lacks something that a watch needs.
    """
    options = Options(seed=seed, intended=intended)
    for name, flag in {"explore": explore, "gradients": gradients}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"`{name}` must be True or False, not {flag!r}.")
    settings = Settings.nearest(Path.cwd())
    settings = replace(settings, intended=(*settings.intended, *map(_name, options.intended)))
    scope, watched = Scope.of(packages), Watched()
    session = Session(scope, settings, explore=explore, seed=int(seed), gradients=gradients)
    has_ended = False
    try:
        session.start()
        yield watched
        has_ended = True
    finally:
        session.stop()
        if has_ended or gradients:
            watched._report = publish(session.report([session.findings()], lambda test: ""))
        if gradients and not has_ended and any(row.calls for row in watched.report.rules):
            session.say(str(watched.report))  # The program will not get to print it.


def _name(item: Declaration) -> str:
    """A rule that is given as an object stands for itself, and not for its namesakes."""
    if isinstance(item, str):
        return item
    from jgradcheck._problem.intended import name_of
    from jgradcheck._program.core.source import defined_at

    line = defined_at(item)
    return name_of(item) if line.in_library else qualified(line.name, line.file)
