"""Check the samples of each rule that was recorded."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax

from jgradcheck._explore import reproduce
from jgradcheck._explore.search import search_around
from jgradcheck._explore.trial import Trial
from jgradcheck._judge import of_watched_call
from jgradcheck._options import VARIATIONS, Options, SearchOptions
from jgradcheck._problem.arguments import Arguments, argument_of, listing, parameter_names
from jgradcheck._problem.problem import Problem
from jgradcheck._program.source import labelled
from jgradcheck._report import phrases
from jgradcheck._report.results import Cause, Report, Verdict, Witness
from jgradcheck._run import report_on
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import checking, no_warnings
from jgradcheck._runtime.x64 import enable_x64
from jgradcheck._watch import internals
from jgradcheck._watch.findings import Outcome
from jgradcheck._watch.identity import Identity
from jgradcheck._watch.ledger import Capture, Ledger
from jgradcheck._watch.replay import Sample, samples

# Of the arguments that `eqx.filter_custom_vjp` gives its rule, only this one has a gradient.
_EQUINOX_ARGUMENT = "diff_array_vjp_arg"


class Verifier:
    """Turns a ledger's captures into outcomes.

    Attributes:
        outcomes: For each rule.
    """

    def __init__(self, is_intended: Callable[..., bool], *, explore: bool, seed: int) -> None:
        self.outcomes: dict[Identity, list[Outcome]] = {}
        self._is_intended, self._explore = is_intended, explore
        self._options = Options(seed=seed, progress=False)
        self._explored: set[Any] = set()

    def verify(self, ledger: Ledger) -> None:
        while ledger.captures:  # Each frees its arrays when it is done.
            capture = ledger.captures.pop(0)
            calls = frozenset(call for call in capture.calls if self._needs_more(call.identity))
            if not calls:
                continue
            try:
                with checking(), no_warnings(), enable_x64(capture.x64):
                    found = list(samples(replace(capture, calls=calls)))
            except Exception as error:
                found, trouble = (
                    [],
                    f"the program around it could not be run again ({_brief(error)})",
                )
                for call in calls:
                    ledger.accounts[call.identity].trouble = trouble
            for sample in (sample for sample in found if self._needs_more(sample.call.identity)):
                with _as_recorded(capture, sample):
                    outcome = self._outcome(sample, capture.test)
                self.outcomes.setdefault(sample.call.identity, []).append(outcome)

    def _needs_more(self, identity: Identity) -> bool:
        outcomes, places = (
            self.outcomes.get(identity, []),
            [x.file_and_line for x in identity.lines],
        )
        has_failed = any(outcome.verdict is Verdict.FAIL for outcome in outcomes)
        return not has_failed and not self._is_intended(identity.function.name, *places)

    def _outcome(self, sample: Sample, test: str) -> Outcome:
        outcome = Outcome(signature=sample.call.signature, test=test, verdict=Verdict.INCONCLUSIVE)
        try:
            subject = _Subject.of(sample)
            options, report, left_out = self._first_check(subject)
            excused = subject.without_derivative(report)
            if excused and (rest := [p for p in _paths(report) if p not in excused]):
                options = replace(options, wrt=rest)
                report = subject.check(options)
            else:
                excused = []
        except Exception as error:
            return replace(outcome, detail=f"It could not be checked: {_brief(error)}.")
        if self._explore and report.verdict is not Verdict.FAIL:
            report = self._searched(subject, options, report)
        if report.verdict is Verdict.FAIL:
            report = subject.with_witness(report, options)

        is_meant = [self._is_intended(c.name, (c.file, c.line)) for c in report.culprits]
        in_doubt = [path for path in excused if subject.may_be_forgotten(path)]
        needs_symmetry = report.verdict is Verdict.FAIL and subject.passes_if_symmetric(options)
        doubts = [
            f"It gives no derivative for {listing(in_doubt)}, and nothing differentiated it, so "
            "that may or may not be meant."
        ] * bool(in_doubt and report.ok)
        if is_meant and all(is_meant):
            doubts.append(f"It relies on `{report.culprits[0].name}`, which differs on purpose.")
        elif needs_symmetry:
            doubts.append("It got a symmetric matrix, and is right only among symmetric matrices.")
        detail = " ".join(doubts) or _detail(report, [*left_out, *excused])
        verdict = of_watched_call(report.verdict, in_doubt=bool(doubts))
        return replace(outcome, verdict=verdict, detail=detail, report=report)

    def _first_check(self, subject: "_Subject") -> tuple[Options, Report, list[str]]:
        """In as many operands as the rule accepts a derivative for. The rest are listed."""
        modes = ["rev"] if subject.sample.call.identity.kind == "custom_vjp" else ["rev", "fwd"]
        errors = []
        for paths in subject.choices():
            for mode in modes:
                options = replace(self._options, wrt=paths, modes=(mode,))
                try:
                    return (
                        options,
                        subject.check(options),
                        [p for p in subject.paths if p not in paths],
                    )
                except Exception as error:
                    errors.append(error)
        raise errors[0]

    def _searched(self, subject: "_Subject", options: Options, checked: Report) -> Report:
        """Once for each set of dtypes. The search tries other shapes itself."""
        call = subject.sample.call
        key = call.identity, tuple(source.aval.dtype for source in call.sources)
        if key in self._explored:
            return checked
        self._explored.add(key)
        search = SearchOptions({}, VARIATIONS, None)
        try:
            return search_around(subject.fn, subject.args, options, search, Meter())
        except Exception as error:
            return replace(
                checked, notes=(*checked.notes, f"The search stopped at {_brief(error)}.")
            )


@contextmanager
def _as_recorded(capture: Capture, sample: Sample) -> Iterator[None]:
    with checking(), no_warnings(), enable_x64(capture.x64), ExitStack() as stack:
        if capture.mesh is not None:
            stack.enter_context(jax.set_mesh(capture.mesh))
        stack.enter_context(internals.standing_in(sample.closure))
        yield


@dataclass(frozen=True)
class _Subject:
    """A sample as a call of `check`.

    Attributes:
        paths: The floating-point operands, without those that the rule declares as settings.
        differentiated: Those that the user's autodiff followed.
    """

    sample: Sample
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    paths: dict[str, Any]
    differentiated: list[str]

    @staticmethod
    def of(sample: Sample) -> "_Subject":
        rule, args = sample.call.rule, sample.call.tree.unflatten(sample.leaves)
        fn: Any = labelled(lambda *xs: rule(*xs), sample.call.identity.function)
        names = parameter_names(rule.fun, len(args))
        kind = inspect.Parameter.POSITIONAL_ONLY
        named = [inspect.Parameter(name, kind) for name in names if name.isidentifier()]
        fn.__signature__ = inspect.Signature(named)
        moving = [name for k, name in enumerate(names) if k not in rule.nondiff_argnums]
        moving = [_EQUINOX_ARGUMENT] if _EQUINOX_ARGUMENT in moving else moving
        try:
            split = Arguments.split(fn, args, lambda path: argument_of(path) in moving)
        except ValueError:
            raise internals.Unrecordable("none of its operands is a float") from None
        paths = {split.all_paths[k]: split.leaves[k] for k in split.chosen}
        followed = [split.all_paths[k] for k in split.chosen if k in sample.differentiated]
        return _Subject(sample, fn, args, paths, followed)

    def choices(self) -> list[list[str]]:
        """Sets of operands to try: all, those that were differentiated, and else each argument."""
        arguments = dict.fromkeys(map(argument_of, self.paths))
        each = [[path for path in self.paths if argument_of(path) == name] for name in arguments]
        sets = [list(self.paths), *([self.differentiated] if self.differentiated else each)]
        return [paths for k, paths in enumerate(sets) if paths not in sets[:k]]

    def check(self, options: Options) -> Report:
        problem = Problem.of(self.fn, self.args, options, every_float=True)
        return report_on(self.fn, problem, options, "check")

    def without_derivative(self, report: Report) -> list[str]:
        """The operands, such as labels or a scale, whose zero gradient nobody asked for."""
        zero = (leaf.path for leaf in report.leaves if leaf.cause is Cause.ZERO)
        return [path for path in zero if path not in self.differentiated]

    def may_be_forgotten(self, path: str) -> bool:
        """Without autodiff at work, nothing tells an array of data from one of parameters."""
        return not self.differentiated and getattr(self.paths[path], "ndim", 0) > 0

    def passes_if_symmetric(self, options: Options) -> bool:
        def is_symmetric(x: Any) -> bool:
            is_square = getattr(x, "ndim", 0) >= 2 and x.shape[-1] == x.shape[-2] > 1
            return is_square and bool(jax.numpy.allclose(x, x.mT.conj()))

        checked: Any = options.wrt
        symmetric = {path: "hermitian" for path in checked if is_symmetric(self.paths[path])}
        return bool(symmetric) and self.check(replace(options, constrain=symmetric)).ok

    def with_witness(self, report: Report, options: Options) -> Report:
        """With code that shows the fault again, where the rule can be called as it stands."""
        call = self.sample.call
        if report.witness is not None:
            return report
        if call.identity.is_wrapped or call.closure:
            return report
        is_default = options.wrt == Arguments.split(self.fn, self.args).paths
        plain = replace(options, wrt=None if is_default else options.wrt)
        code = reproduce.code(Trial(self.fn, self.args, plain), self.fn, plain)
        if "report.witness" in code:  # The arguments are too long to print, or to store.
            return report
        summary = "the arguments that the rule was called with"
        return replace(
            report, witness=Witness(args=self.args, context=None, summary=summary, code=code)
        )


def _paths(report: Report) -> list[str]:
    return list(dict.fromkeys(leaf.path for leaf in report.leaves))


def _detail(report: Report, left_out: Sequence[str]) -> str:
    if report.verdict is Verdict.INCONCLUSIVE:
        leaf = phrases.worst_first(report.leaves)[0]
        return f"{leaf.path}: {leaf.detail}"
    if left_out:
        return f"It has no derivative for {listing(left_out)}, and none was asked for."
    return ""


def _brief(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return text if isinstance(error, internals.Unrecordable) else f"{type(error).__name__}: {text}"
