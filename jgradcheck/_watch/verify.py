"""Check the samples of each rule that was recorded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from jgradcheck._explore.search import search_around
from jgradcheck._options import VARIATIONS, Options, SearchOptions
from jgradcheck._problem.arguments import listing
from jgradcheck._report import phrases
from jgradcheck._report.results import Report, Verdict
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import checking, no_warnings
from jgradcheck._runtime.x64 import enable_x64
from jgradcheck._watch import hooks, internals
from jgradcheck._watch.findings import Outcome
from jgradcheck._watch.guard import Guard
from jgradcheck._watch.hijax_rules import has_remat_rule
from jgradcheck._watch.identity import Identity
from jgradcheck._watch.policy import has_derivative, verdict_of_call
from jgradcheck._watch.recording import Capture, Recording
from jgradcheck._watch.replay import Sample, samples
from jgradcheck._watch.subject import RuleSubject, wrong_paths

_REMAT_NOTE = "This was under `jax.checkpoint`, where the rule for rematerialisation runs."

Test = Callable[..., bool]  # Takes a rule's name, and the file and line of each of its functions.


class Verifier:
    """Replays the captures of a recording, and checks the samples that they give.

    Args:
        is_intended: Such a rule is not checked.
        is_declared: Whether it is intended or a known failure. The rules that call it trust it.

    Attributes:
        outcomes: For each rule, one for each sample that was checked.
        notes: Sentences on the searches that a bug of ours cut short.
    """

    def __init__(self, is_intended: Test, is_declared: Test, *, explore: bool, seed: int) -> None:
        self.outcomes: dict[Identity, list[Outcome]] = {}
        self.notes: list[str] = []
        self._is_intended, self._is_declared, self._explore = is_intended, is_declared, explore
        self._options = Options(seed=seed, progress=False)
        self._explored: set[Any] = set()

    def verify(self, recording: Recording) -> None:
        # Captures are popped, so that each one's arrays are freed as soon as it is done.
        compiled: dict[Any, Any] = {}
        while recording.captures:
            capture = recording.captures.pop(0)
            calls = {c: step for c, step in capture.calls.items() if self._needs_more(c.identity)}
            if not calls:
                continue
            guard = Guard("run the program around a rule again")
            with guard, checking(), no_warnings(), enable_x64(capture.x64):
                found = list(samples(replace(capture, calls=calls), compiled))
            if guard.error:
                trouble = guard.reason("the program around it could not be run again")
                for call in calls:
                    recording.records[call.identity].trouble = trouble
                continue
            for sample in found:
                if self._needs_more(sample.call.identity):
                    outcome = self._outcome(sample, capture)
                    self.outcomes.setdefault(sample.call.identity, []).append(outcome)

    def _needs_more(self, identity: Identity) -> bool:
        """A rule needs no further check once it has failed, or if it is declared as intended."""
        outcomes = self.outcomes.get(identity, [])
        places = [line.file_and_line for line in identity.lines]
        has_failed = any(outcome.verdict is Verdict.FAIL for outcome in outcomes)
        return not has_failed and not self._is_intended(identity.function.name, *places)

    def _outcome(self, sample: Sample, capture: Capture) -> Outcome:
        signature, test = sample.call.signature, capture.test
        outcome = Outcome(
            signature=signature,
            test=test,
            step=sample.step,
            trips=sample.trips,
            verdict=Verdict.INCONCLUSIVE,
        )
        with Guard("check a rule") as guard, _as_recorded(capture, sample):
            report, doubt, remark = self._examined(RuleSubject.of(sample))
        if guard.error:
            detail = f"It could not be checked: {guard.reason()}."
            return replace(outcome, detail=detail, hit_own_bug=guard.is_own_bug)
        return replace(
            outcome,
            verdict=verdict_of_call(report.verdict, in_doubt=bool(doubt)),
            detail=doubt or remark,
            has_derivative=has_derivative(report),
            report=report,
        )

    def _examined(self, subject: RuleSubject) -> tuple[Report, str, str]:
        """Check one sample.

        Returns the report and two sentences, of which at most one is not empty. The first gives a
        reason to doubt the verdict, which makes the call inconclusive. The second only informs.
        """
        options, report, left_out = self._first_check(subject)
        if report.verdict is Verdict.FAIL:
            options = subject.trusting(
                lambda x: self._is_declared(x.name, x.file_and_line), options
            )
            report = subject.check(options) if options.intended else report
        # Outputs come first, since one without a derivative makes every operand look forgotten.
        dropped = subject.dropped_outputs(options) if report.verdict is Verdict.FAIL else {}
        if not dropped:
            return self._concluded(subject, options, report, left_out)
        rest, wrong = subject.without_outputs(dropped), wrong_paths(report)
        report, doubt, remark = self._concluded(
            rest, options, rest.check(options), [*left_out, *wrong]
        )
        gives_all_asked_for = subject.differentiated and {*wrong}.isdisjoint(subject.differentiated)
        if report.verdict is Verdict.FAIL or gives_all_asked_for:
            return report, doubt, remark
        doubt = (
            f"It gives no derivative of {listing(list(dropped.values()))}. That is a fault "
            "unless such an output is only for information, as a solver's statistics are."
        )
        return report, doubt, ""

    def _concluded(
        self, subject: RuleSubject, options: Options, report: Report, left_out: list[str]
    ) -> tuple[Report, str, str]:
        """The same from a first report, and the operands that are known to have no derivative."""
        not_asked_for = subject.without_derivative(report)
        if not_asked_for and (
            rest := [path for path in _paths(report) if path not in not_asked_for]
        ):
            options = replace(options, wrt=rest)
            left_out = list(dict.fromkeys([*left_out, *not_asked_for]))
            report = subject.check(options)
        if report.verdict is not Verdict.FAIL and has_remat_rule(subject.sample.call.rule):
            rematerialised = subject.under_checkpoint()
            if not (again := rematerialised.check(options)).ok:
                subject, report = rematerialised, replace(again, notes=(*again.notes, _REMAT_NOTE))
        if self._explore and report.verdict is not Verdict.FAIL:
            report = self._searched(subject, options, report)
        if report.verdict is Verdict.FAIL:
            return (
                subject.with_witness(report, options),
                self._reason_to_doubt(subject, options, report),
                "",
            )
        if report.verdict is Verdict.INCONCLUSIVE:
            leaf = phrases.worst_first(report.leaves)[0]
            return report, "", f"{leaf.path}: {leaf.detail}"
        if in_doubt := [path for path in not_asked_for if subject.may_be_forgotten(path)]:
            doubt = (
                f"It gives no derivative for {listing(in_doubt)}. The program never differentiated "
                "the rule, so the watch cannot tell whether that is intended."
            )
            return report, doubt, ""
        remark = f"It has no derivative for {listing(left_out)}, and none was asked for."
        return report, "", remark if left_out else ""

    def _reason_to_doubt(self, subject: RuleSubject, options: Options, report: Report) -> str:
        """A reason why a failing rule may be as its author intended. Empty if there is none."""
        itself = subject.sample.call.identity.function.file_and_line
        places = [(culprit.name, (culprit.file, culprit.line)) for culprit in report.culprits]
        if places and all(place != itself and self._is_declared(x, place) for x, place in places):
            return f"It relies on `{places[0][0]}`, which is declared to differ."
        # The reasons below concern the recorded arguments. They do not apply if those did not fail,
        # and a search found the fault somewhere else.
        if report.search and report.search.points > 1:
            return ""
        if subject.is_stop(report):
            return (
                "It stops the gradient of its operand. If that is its job, list it in `intended`."
            )
        if subject.uses_precomputed(report, options):
            return (
                "It gives a derivative for an operand that its value does not use, and none for "
                "another. That is right if the second is computed from the first, as a "
                "factorisation is. Use `audit` or `check` on the function around it."
            )
        if subject.passes_if_symmetric(options):
            return "It got a symmetric matrix, and is right only among symmetric matrices."
        if settings := subject.settings_of_loop(report, options):
            return (
                f"Its derivative for {listing(settings)} holds only until its loop takes another "
                "course. The program did not ask for that derivative."
            )
        return ""

    def _first_check(self, subject: RuleSubject) -> tuple[Options, Report, list[str]]:
        """Check the first set of operands for which the rule accepts a derivative.

        Returns the options that worked, the report, and the operands that were left out. If every
        choice raises an error, the first of those is raised again.
        """
        modes = ["rev"] if subject.sample.call.identity.kind == "custom_vjp" else ["rev", "fwd"]
        errors = []
        for paths in subject.choices():
            left_out = [path for path in subject.paths if path not in paths]
            for mode in modes:
                options = replace(self._options, wrt=paths, modes=(mode,))
                with Attempt(f"check a rule in mode {mode} for {listing(paths)}") as attempt:
                    return options, subject.check(options), left_out
                assert attempt.error is not None
                errors.append(attempt.error)
        raise errors[0]

    def _searched(self, subject: RuleSubject, options: Options, checked: Report) -> Report:
        """The report of a search around the sample, or `checked` if no search is made.

        A rule gets one search for each set of dtypes, since a search tries other shapes itself.
        """
        call = subject.sample.call
        key = call.identity, tuple(source.aval.dtype for source in call.sources)
        if key in self._explored:
            return checked
        self._explored.add(key)
        search = SearchOptions({}, VARIATIONS, None)
        with Guard("search around the arguments of a rule") as guard:
            return search_around(subject.fn, subject.args, options, search, Meter())
        note = f"The search stopped early: {guard.reason()}."
        if guard.is_own_bug:  # The notes of a check that passed are not printed by a watch.
            self.notes.append(f"`{call.identity.function.name}`: {note}")
        return replace(checked, notes=(*checked.notes, note))


@contextmanager
def _as_recorded(capture: Capture, sample: Sample) -> Iterator[None]:
    """Restore JAX's configuration and the rule's Python variables as they were at the call."""
    with checking(), no_warnings(), ExitStack() as stack:
        stack.enter_context(internals.with_meshes(*capture.meshes))
        stack.enter_context(internals.with_flags(sample.call.flags))
        stack.enter_context(sample.call.state.restored())
        stack.enter_context(hooks.substituting_tracers(sample.closure))
        yield


def _paths(report: Report) -> list[str]:
    return list(dict.fromkeys(leaf.path for leaf in report.leaves))
