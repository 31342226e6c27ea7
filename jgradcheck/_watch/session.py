"""One watch, from installing the hooks in JAX to making the report."""

import os
import sys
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
from jgradcheck._watch.settings import Settings, loss_in, matches
from jgradcheck._watch.signals import signals_outside_callbacks

if TYPE_CHECKING:
    from jgradcheck._watch.gradients.listener import GradientListener
    from jgradcheck._watch.identity import Identity
    from jgradcheck._watch.recorder import Recorder
    from jgradcheck._watch.recording import RuleRecord


class Session:
    """A `Listener` between `start` and `stop`. Then `findings` makes the checks.

    Attributes:
        test: The test that is running, if any.
        gradients: Whether it also watches the gradients that the program takes.
        say: Tells the user of something while the program runs.
    """

    def __init__(
        self, scope: Scope, settings: Settings, *, explore: bool, seed: int, gradients: bool = False
    ) -> None:
        self.scope, self.settings, self.explore, self.seed = scope, settings, explore, seed
        self.gradients, self.say = gradients, _to_stderr
        self._recorder: Recorder | None = None
        self._listener: GradientListener | None = None
        self.test, self._stack = "", ExitStack()
        self._defined_in = cache(_readable_definitions)

    def start(self) -> None:
        self._stack.enter_context(once_jax_is_imported(self._listen))

    def _listen(self) -> None:
        import jax

        jax.clear_caches()  # A function that is traced already would never call its rules again.
        self._stack.enter_context(dispatcher.including(self))
        if self.gradients:
            from jgradcheck._watch.hooks import listening_to_gradients

            self._stack.enter_context(listening_to_gradients(self._gradient))
            self._stack.enter_context(signals_outside_callbacks())

    def _gradient(self, *details: Any) -> Any:
        if self._listener is None:  # It is made this late for the same reason as the recorder.
            from jgradcheck._watch.gradients.listener import GradientListener

            self._listener = GradientListener(self.scope, lambda: self.test, self.say)
        return self._listener.gradient(*details)

    def step(self, run: Callable[[], Any]) -> Any:
        if self._listener:
            with dispatcher.paused():
                self._listener.between_steps()
        return run()

    def rule(self, *details: Any) -> Any:
        return self._recording().rule(*details)

    def primitive(self, primitive: Any, params: Any, operands: Any, run: Any) -> Any:
        if self._listener:
            self._listener.note_operands(operands)
        return self._recording().primitive(primitive, params, operands, run)

    def _recording(self) -> "Recorder":
        """The recorder, which is made when JAX first does anything.

        It cannot be imported as soon as JAX is. One of the modules that it needs may be what is
        importing JAX, and would then be only half loaded.
        """
        if self._recorder is None:
            from jgradcheck._watch.recorder import Recorder

            self._recorder = Recorder(self.scope, lambda: self.test)
        return self._recorder

    def jaxpr(self, *details: Any) -> Any:
        return self._recorder.jaxpr(*details) if self._recorder else details[-1]()

    def stop(self) -> None:
        self._stack.close()
        if self._listener and self._listener.is_open:
            import jax

            with dispatcher.paused():
                self._listener.close()
            jax.clear_caches()  # The programs that were traced under the watch hold its callbacks.

    def findings(self, also: Sequence[Path] = ()) -> Findings:
        """Check what was recorded. `also` lists files that ran without being imported."""
        recorder, self._recorder = self._recorder, None
        files = (*self.scope.files(), *filter(self.scope.holds, map(str, also)))
        unwatched = tuple(x for x in self.settings.known_failures if Scope.lies_outside(x, files))
        if recorder is None:
            return Findings(files=files, unwatched=unwatched)
        from jgradcheck._watch.verify import Verifier

        recording = recorder.recording
        verifier = Verifier(
            self._is_intended, self._is_declared, explore=self.explore, seed=self.seed
        )
        with dispatcher.paused():
            verifier.verify(recording)
            gradients = self._findings_of_gradients()
        records = recording.records.items()
        rules = [self._rule(k, x, verifier.outcomes.get(k, [])) for k, x in records]
        return Findings(
            rules=(*rules, *gradients.rules),
            trusted=gradients.trusted,
            files=files,
            unwatched=unwatched,
            touched=tuple((os.path.realpath(file), line) for file, line in recording.touched),
            lost=(*sorted(recording.lost), *gradients.lost),
            notes=tuple(verifier.notes),
        )

    def _findings_of_gradients(self) -> Findings:
        listener, self._listener = self._listener, None
        if listener is None:
            return Findings()
        from jgradcheck._watch.gradients.checks import GradientChecks

        def declared_as(line: Any) -> list[str]:
            return self._items_for(self.settings.declared, line.name, line.file_and_line)

        checks, rows = GradientChecks(declared_as, self.seed), []
        for loss, call_site in list(listener.histories):
            history = listener.histories.pop((loss, call_site))  # Its arrays are freed after this.
            items = self.settings.declared
            declared = [item for item in items if matches(loss_in(item), [loss.name], loss.file)]
            is_intended = not set(declared).isdisjoint(self.settings.intended)
            rows.append(checks.row(loss, history, declared, is_intended=is_intended))
        trusted, lost = tuple(sorted(checks.trusted_items)), tuple(sorted(listener.lost))
        return Findings(rules=tuple(rows), trusted=trusted, lost=lost)

    def report(
        self, found: Sequence[Findings], replay: Callable[[str], str], lost: Sequence[str] = ()
    ) -> Report:
        """Make the report from the findings of this session, or of sessions in many processes."""
        from jgradcheck._watch.summary import Heading, summarised

        subject = ", ".join(self.scope.names) or "your code"
        heading = Heading(subject, self.settings, self.seed, replay, lost, self.gradients)
        return summarised(found, heading)

    def _names(self, name: str, file: str, line: int) -> list[str]:
        """A function's own name, and the names of the variables that hold rules made from it."""
        return [name, *(each.name for each in self._defined_in(file) if line in each.lines)]

    def _is_intended(self, name: str, *places: tuple[str, int]) -> bool:
        return bool(self._items_for(self.settings.intended, name, *places))

    def _is_declared(self, name: str, *places: tuple[str, int]) -> bool:
        return bool(self._items_for(self.settings.declared, name, *places))

    def _items_for(self, items: Sequence[str], name: str, *places: tuple[str, int]) -> list[str]:
        """Those of `items` that stand for the rule whose functions are at `places`."""
        named = [(self._names(name, *place), place[0]) for place in places]
        return [item for item in items if any(matches(item, *each) for each in named)]

    def _rule(
        self, identity: "Identity", record: "RuleRecord", outcomes: list[Outcome]
    ) -> CalledRule:
        # A rule is reported at its first function that is in the watched code. For
        # `jax.custom_jvp(jnp.sin)`, that is the derivative.
        home = next(line for line in identity.lines if self.scope.holds(line.file))
        places = [line.file_and_line for line in identity.lines]
        function = identity.function
        names = self._names(function.name, *home.file_and_line)
        declared = self._items_for(self.settings.declared, function.name, *places)
        items = [item.rpartition(".")[2] for item in declared]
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
            executions=record.executions,
            declared=tuple(declared),
            trouble=record.trouble,
            remarks=tuple(sorted(record.limits_met)),
            outcomes=tuple(outcomes),
        )


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _readable_definitions(file: str) -> list[Definition]:
    with suppress(OSError, SyntaxError, ValueError):  # A notebook's cell has no file.
        return definitions(file)
    return []
