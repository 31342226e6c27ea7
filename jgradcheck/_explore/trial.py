"""A trial is one full check that a search makes, of the function or of a wrapper around it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

from jgradcheck._judge.findings import Decision
from jgradcheck._options import Options
from jgradcheck._problem import pose
from jgradcheck._problem.problem import Problem
from jgradcheck._report.results import Culprit, Report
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
        surrogate: The same for its surrogate, if that is wrapped in another way.
        args: The arguments of the check.
    """

    helpers: str = ""
    values: Mapping[str, Any] = field(default_factory=dict)
    fn: str = "{}"
    surrogate: str | None = None
    args: str = "{args}"


@dataclass(frozen=True)
class Trial:
    """The arguments of a call of `check`, and how to report it if it fails.

    Attributes:
        context: What it does beyond `check(fn, *args)`, as a phrase. None if nothing.
        witness_args: The arguments for the user's function, if the wrapper takes others.
        renamed: The names to report the wrapper's leaves by.
        eager: Whether the gradient is taken outside `jit`.
        rounding_counts: Whether a correct formula that is lost to rounding counts as a find.
        culprits: Those that the search has identified already. They replace the check's.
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

    def wrapped(
        self, wrapper: Callable[[Function], Function], context: str, script: Script
    ) -> "Trial":
        """This trial with `wrapper` around the function and its surrogate, after dropping aux."""

        def around(fn: Function) -> Function:
            # `wraps` keeps the function's signature, from which the leaves get their names.
            return wraps(self.fn, updated=())(wrapper(without_aux(fn, self.options)))

        surrogate = self.options.surrogate and around(self.options.surrogate)
        options = replace(self.options, has_aux=False, surrogate=surrogate)
        return replace(self, fn=around(self.fn), options=options, context=context, script=script)

    def problem(self) -> Problem:
        found = pose.check(self.fn, self.args, self.options)
        return replace(found, eager=True) if self.eager else found

    def decisions(self, meter: Meter) -> list[Decision]:
        """The verdicts alone, without the work of explaining them."""
        return decisions(self.problem(), self.options, meter)

    def report(self, user_fn: Function) -> Report:
        report = report_on(user_fn, self.problem(), self.options, "explore")
        leaves = (replace(x, path=self.renamed.get(x.path, x.path)) for x in report.leaves)
        return replace(report, leaves=tuple(leaves), culprits=self.culprits or report.culprits)


@dataclass(frozen=True)
class Find:
    """A trial that failed, and what matters about its arguments."""

    trial: Trial
    summary: str


def without_aux(fn: Function, options: Options) -> Function:
    return wraps(fn, updated=())(lambda *args: call_user(fn, *args)[0]) if options.has_aux else fn
