"""One watch, from installing the hooks in JAX to making the report."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jgradcheck._report.results import Report
from jgradcheck._watch.definitions import Definition, definitions
from jgradcheck._watch.dispatch import dispatcher, once_jax_is_imported
from jgradcheck._watch.findings import CalledRule, Findings, Outcome
from jgradcheck._watch.scope import Scope

if TYPE_CHECKING:
    from jgradcheck._watch.identity import Identity
    from jgradcheck._watch.recorder import Recorder
    from jgradcheck._watch.recording import RuleRecord


class Session:
    """A `Listener` between `start` and `stop`. Then `findings` makes the checks.

    Attributes:
        test: The test that is running, if any.
    """

    def __init__(self, scope: Scope, intended: Sequence[str], *, explore: bool, seed: int) -> None:
        self.scope, self.intended, self.explore, self.seed = scope, intended, explore, seed
        self._recorder: Recorder | None = None
        self.test, self._stack = "", ExitStack()
        self._defined_in = cache(_readable_definitions)

    def start(self) -> None:
        self._stack.enter_context(once_jax_is_imported(self._listen))

    def _listen(self) -> None:
        import jax

        jax.clear_caches()  # A function that is traced already would never call its rules again.
        self._stack.enter_context(dispatcher.including(self))

    def rule(self, *details: Any) -> Any:
        """Pass a rule's call on to the recorder, which is made at the first one.

        It cannot be imported as soon as JAX is. One of the modules that it needs may be what is
        importing JAX, and would then be only half loaded.
        """
        if self._recorder is None:
            from jgradcheck._watch.recorder import Recorder

            self._recorder = Recorder(self.scope, lambda: self.test)
        return self._recorder.rule(*details)

    def primitive(self, *details: Any) -> Any:
        return self._recorder.primitive(*details) if self._recorder else details[-1]()

    def jaxpr(self, *details: Any) -> Any:
        return self._recorder.jaxpr(*details) if self._recorder else details[-1]()

    def stop(self) -> None:
        self._stack.close()

    def findings(self, also: Sequence[Path] = ()) -> Findings:
        """Check what was recorded. `also` lists files that ran without being imported."""
        recorder, self._recorder = self._recorder, None
        files = (*self.scope.files(), *filter(self.scope.holds, map(str, also)))
        if recorder is None:
            return Findings(files=files)
        from jgradcheck._watch.verify import Verifier

        recording = recorder.recording
        verifier = Verifier(self._is_intended, explore=self.explore, seed=self.seed)
        with dispatcher.paused():
            verifier.verify(recording)
        records = recording.records.items()
        return Findings(
            rules=tuple(self._rule(k, x, verifier.outcomes.get(k, [])) for k, x in records),
            files=files,
            touched=tuple((os.path.realpath(file), line) for file, line in recording.touched),
            lost=tuple(sorted(recording.lost)),
            notes=tuple(verifier.notes),
        )

    def report(
        self, found: Sequence[Findings], replay: Callable[[str], str], lost: Sequence[str] = ()
    ) -> Report:
        """Make the report from the findings of this session, or of sessions in many processes."""
        from jgradcheck._watch.summary import Heading, summarised

        subject = ", ".join(self.scope.names) or "your code"
        return summarised(found, Heading(subject, self.intended, self.seed, replay, lost))

    def _names(self, name: str, file: str, line: int) -> list[str]:
        """A function's own name, and the names of the variables that hold rules made from it."""
        return [name, *(each.name for each in self._defined_in(file) if line in each.lines)]

    def _is_intended(self, name: str, *places: tuple[str, int]) -> bool:
        names = {each for place in places for each in self._names(name, *place)}
        return any(item.rpartition(".")[2] in names for item in self.intended)

    def _rule(
        self, identity: "Identity", record: "RuleRecord", outcomes: list[Outcome]
    ) -> CalledRule:
        # A rule is reported at its first function that is in the watched code. For
        # `jax.custom_jvp(jnp.sin)`, that is the derivative.
        home = next(line for line in identity.lines if self.scope.holds(line.file))
        places = [line.file_and_line for line in identity.lines]
        function = identity.function
        names = self._names(function.name, *home.file_and_line)
        items = [item.rpartition(".")[2] for item in self.intended]
        has_own_name = home is function and function.name != "<lambda>"
        name = next((name for name in names if name in items), names[0 if has_own_name else -1])
        return CalledRule(
            name=name,
            kind=identity.kind,
            file=home.file,
            line=home.line,
            derivative=str(identity.derivative or ""),
            call_site=record.call_site,
            test=record.test,
            calls=record.calls,
            intended=self._is_intended(function.name, *places),
            trouble=record.trouble,
            limits_met=tuple(record.limits_met),
            outcomes=tuple(outcomes),
        )


def _readable_definitions(file: str) -> list[Definition]:
    with suppress(OSError, SyntaxError, ValueError):  # A notebook's cell has no file.
        return definitions(file)
    return []
