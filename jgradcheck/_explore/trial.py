"""A trial is one full check that a search makes, of the function or of a wrapper around it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

from jgradcheck._explore.space import Space
from jgradcheck._judge.findings import Decision
from jgradcheck._options import Options
from jgradcheck._problem import pose
from jgradcheck._problem.problem import Problem
from jgradcheck._program.core.source import defined_at
from jgradcheck._report.results import Culprit, LeafResult, Report, Verdict
from jgradcheck._run import decisions, report_on
from jgradcheck._runtime.errors import call_user
from jgradcheck._runtime.progress import Meter

Function = Callable[..., Any]


@dataclass(frozen=True)
class Script:
    """The templates from which `reproduce.py` writes a trial as Python code.

    Attributes:
        helpers: What comes before the call. `{args}` stands for the user's arguments.
        values: What the helpers need, by name.
        fn: The function to check. `{}` stands for the user's.
        surrogate: The same for its surrogate or reference, if that is wrapped in another way.
        args: The arguments of the check.
        call: The function of this package to call, if it is not `check` or `compare`.
        keywords: More arguments for that function.
    """

    helpers: str = ""
    values: Mapping[str, Any] = field(default_factory=dict)
    fn: str = "{}"
    surrogate: str | None = None
    args: str = "{args}"
    call: str | None = None
    keywords: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    """The arguments of a call of `check` or `compare`, and how to report it if it fails.

    Attributes:
        context: What it does beyond `check(fn, *args)`, as a phrase. None if nothing.
        witness_args: The arguments for the user's function, if the wrapper takes others.
        renamed: The names to report the wrapper's leaves by.
        eager: Whether the gradient is taken outside `jit`.
        rounding_counts: Whether a correct formula that is lost to rounding counts as a find.
        culprits: Those that the search has identified already. They replace the check's.
        reference: The plain version, which makes the call one of `compare`.
    """

    fn: Function
    args: tuple[Any, ...]
    options: Options
    context: str | None = None
    script: Script = field(default_factory=Script)
    witness_args: tuple[Any, ...] | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)
    eager: bool = False
    rounding_counts: bool = True
    culprits: tuple[Culprit, ...] = ()
    reference: Function | None = None

    @staticmethod
    def at(space: Space, args: tuple[Any, ...]) -> "Trial":
        return Trial(space.fn, args, space.options, reference=space.plain_version)

    def wrapped(
        self, wrapper: Callable[[Function], Function], context: str, script: Script
    ) -> "Trial":
        """This trial with `wrapper` around each of its functions, after dropping aux."""

        def around(fn: Function) -> Function:
            # `wraps` keeps the function's signature, from which the leaves get their names.
            return wraps(self.fn, updated=())(wrapper(without_aux(fn, self.options)))

        surrogate = self.options.surrogate and around(self.options.surrogate)
        options = replace(self.options, has_aux=False, surrogate=surrogate)
        around_both = replace(
            self, fn=around(self.fn), reference=self.reference and around(self.reference)
        )
        return replace(around_both, options=options, context=context, script=script)

    def problem(self) -> Problem:
        if self.reference is None:
            found = pose.check(self.fn, self.args, self.options)
        else:
            found = pose.compare(self.fn, self.reference, self.args, self.options)
        return replace(found, eager=True) if self.eager else found

    def decisions(self, meter: Meter) -> list[Decision]:
        """The verdicts alone, without the work of explaining them."""
        return decisions(self.problem(), self.options, meter)

    def report(self, user_fn: Function) -> Report:
        kind = "explore" if self.reference is None else "compare"
        report = report_on(user_fn, self.problem(), self.options, kind)
        leaves, culprits = self.with_names(report.leaves), self.culprits or report.culprits
        return replace(report, kind="explore", leaves=leaves, culprits=culprits)

    def with_names(self, leaves: tuple[LeafResult, ...]) -> tuple[LeafResult, ...]:
        return tuple(replace(x, path=self.renamed.get(x.path, x.path)) for x in leaves)


@dataclass(frozen=True)
class Find:
    """A trial that failed, and what matters about its arguments.

    Attributes:
        leaves: The results, for a fault that no check can report: an error, or runs that differ.
        culprits: Those of such a fault.
    """

    trial: Trial
    summary: str
    leaves: tuple[LeafResult, ...] = ()
    culprits: tuple[Culprit, ...] = ()

    def report(self, user_fn: Function) -> Report:
        if not self.leaves:
            return self.trial.report(user_fn)
        return Report(
            kind="explore",
            function=defined_at(user_fn).name,
            verdict=Verdict.FAIL,
            leaves=self.trial.with_names(self.leaves),
            culprits=self.culprits,
            seed=int(self.trial.options.seed),
            backend=self.trial.problem().backend,
        )


def without_aux(fn: Function, options: Options) -> Function:
    return wraps(fn, updated=())(lambda *args: call_user(fn, *args)[0]) if options.has_aux else fn
