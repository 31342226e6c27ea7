"""A recorded call of a rule, as something that `check` can take."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import jax
import numpy as np

from jgradcheck._explore import reproduce
from jgradcheck._explore.checkpoint import checkpointed
from jgradcheck._explore.trial import Trial
from jgradcheck._judge.findings import Fault
from jgradcheck._options import Options
from jgradcheck._problem import pose
from jgradcheck._problem.arguments import Arguments, argument_of, is_floating, parameter_names
from jgradcheck._problem.intended import RuleAt, departures
from jgradcheck._problem.problem import Problem
from jgradcheck._program.core.features import expanded_sites
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.source import Line, bound_name, labelled
from jgradcheck._program.core.trace import Program, evaluate
from jgradcheck._report.results import Cause, Report, Verdict, Witness
from jgradcheck._run import decisions, report_on
from jgradcheck._runtime.progress import Meter
from jgradcheck._watch.bound_rules import BoundRule, RootRule
from jgradcheck._watch.replay import Sample
from jgradcheck._watch.sources import Unrecordable

# Of the arguments that `eqx.filter_custom_vjp` gives its rule, only this one has a gradient.
_EQUINOX_ARGUMENT = "diff_array_vjp_arg"


@dataclass(frozen=True)
class RuleSubject:
    """A sample as a function and arguments, with the variants of its check that a watch needs.

    Attributes:
        paths: The floating-point operands, without those that the rule declares as settings.
        differentiated: Those that the user's autodiff followed.
        is_direct: Whether `fn` only calls the rule, so that the rule's name can stand for it.
    """

    sample: Sample
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    paths: dict[str, Any]
    differentiated: list[str]
    is_direct: bool = True

    @staticmethod
    def of(sample: Sample) -> "RuleSubject":
        rule, args = sample.call.rule, sample.call.tree.unflatten(sample.leaves)
        line = sample.call.identity.function
        if not sample.call.identity.is_wrapped:
            line = replace(line, name=bound_name(rule) or line.name)
        function = rule.around(args) if isinstance(rule, BoundRule) else rule
        fn: Any = labelled(lambda *xs: function(*xs), line)
        names = parameter_names(rule.fun, len(args))
        kind = inspect.Parameter.POSITIONAL_ONLY
        named = [inspect.Parameter(name, kind) for name in names if name.isidentifier()]
        fn.__signature__ = inspect.Signature(named)
        moving = [name for k, name in enumerate(names) if k not in rule.nondiff_argnums]
        moving = [_EQUINOX_ARGUMENT] if _EQUINOX_ARGUMENT in moving else moving
        try:
            split = Arguments.split(fn, args, lambda path: argument_of(path) in moving)
        except ValueError:
            raise Unrecordable("none of its operands is a float") from None
        paths = {split.all_paths[k]: split.leaves[k] for k in split.chosen}
        followed = [split.all_paths[k] for k in split.chosen if k in sample.differentiated]
        return RuleSubject(sample, fn, args, paths, followed)

    def choices(self) -> list[list[str]]:
        """The sets of operands to try checking, in order.

        First come all of them. Then come those that the program differentiated, or if there are
        none, each argument alone.
        """
        arguments = dict.fromkeys(map(argument_of, self.paths))
        each = [[path for path in self.paths if argument_of(path) == name] for name in arguments]
        sets = [list(self.paths), *([self.differentiated] if self.differentiated else each)]
        return [paths for k, paths in enumerate(sets) if paths not in sets[:k]]

    def check(self, options: Options) -> Report:
        problem = pose.check(self.fn, self.args, options, every_float=True)
        report = report_on(self.fn, problem, options, "check")
        report = _of_root(report) if isinstance(self.sample.call.rule, RootRule) else report
        # Drop the advice to pass `intended=`. A watch reads that from pyproject.toml, and says so.
        return replace(report, notes=tuple(x for x in report.notes if "intended=" not in x))

    def without_derivative(self, report: Report) -> list[str]:
        """The operands, such as labels or a scale, whose zero gradient nobody asked for."""
        zero = (leaf.path for leaf in report.leaves if leaf.cause is Cause.ZERO)
        return [path for path in zero if path not in self.differentiated]

    def may_be_forgotten(self, path: str) -> bool:
        """Whether an operand's missing gradient could be an oversight.

        If the rule was never differentiated, we cannot tell an array of data from an array of
        parameters. A scalar is taken to be a setting.
        """
        return not self.differentiated and getattr(self.paths[path], "ndim", 0) > 0

    def dropped_outputs(self, options: Options) -> dict[int, str]:
        """The floating-point outputs that have no derivative, provided that some other has one."""
        problem, (mode,) = pose.check(self.fn, self.args, options, every_float=True), options.modes
        if (traces := problem.traces(mode)) is None:
            return {}
        paths = problem.outputs.paths
        if mode == "rev":
            # A solver's statistics may pass a cotangent on to their own initial value, and no more.
            asked = [k for k, path in enumerate(problem.paths) if path in self.differentiated]
            leaves = asked or range(len(problem.xs))
            has_one = _outputs_with_gradient(problem, traces.derivative, leaves)
        else:
            masks = traces.derivative.dependencies[len(paths) :]
            has_one = [bool(mask >> len(problem.xs)) for mask in masks]
        return {k: path for k, path in enumerate(paths) if not has_one[k] and any(has_one)}

    def is_stop(self, report: Report) -> bool:
        """Whether it is a primitive like `stop_gradient`: the identity, with a zero derivative."""
        if not isinstance(self.sample.call.rule, BoundRule):
            return False
        operands, results = jax.tree.leaves(self.args), jax.tree.leaves(self.fn(*self.args))
        is_identity = len(operands) == len(results) and all(map(np.array_equal, operands, results))
        return is_identity and all(leaf.cause is Cause.ZERO for leaf in report.leaves)

    def without_outputs(self, dropped: Collection[int]) -> "RuleSubject":
        """The same call with None in their place, so that the other outputs keep their names."""

        @wraps(self.fn)
        def rest(*args: Any) -> Any:
            outputs, tree = jax.tree.flatten(self.fn(*args))
            floats = [k for k, y in enumerate(outputs) if is_floating(y)]
            gone = {floats[k] for k in dropped}
            return jax.tree.unflatten(
                tree, [None if k in gone else y for k, y in enumerate(outputs)]
            )

        return replace(self, fn=rest)

    def settings_of_loop(self, report: Report, options: Options) -> list[str]:
        """The wrong operands, if all that is wrong is that they change how a loop adapts.

        The nodes of an adaptive quadrature are an example. The derivative is right at the point,
        but a long step changes the mesh. That is a fault only if somebody differentiates them.
        """
        wrong = wrong_paths(report)
        if not set(wrong).isdisjoint(self.differentiated):
            return []
        problem = pose.check(self.fn, self.args, options, every_float=True)
        # To have a reverse mode, an adaptive loop is often a `scan` that skips its last trips.
        inside = expanded_sites(problem.program) if problem.program else ()
        if not any(site.name in ("while", "scan") for site in inside):
            return []
        failed = (x for x in decisions(problem, options, Meter()) if x.verdict is Verdict.FAIL)
        return wrong if {x.finding.reason for x in failed} == {Fault.MISSES_SLOPE} else []

    def under_checkpoint(self) -> "RuleSubject":
        """The same call under `jax.checkpoint`, where a `defremat` rule takes over."""
        return replace(self, fn=checkpointed(self.fn), is_direct=False)

    def trusting(self, is_declared: Callable[[Line], bool], options: Options) -> Options:
        """The options, trusting the other rules that this one calls and that are declared."""
        program = pose.check(self.fn, self.args, options, every_float=True).program
        itself = self.sample.call.identity.function.file_and_line
        lines = {x.owners[0] for x in departures(program) if not x.is_stop} if program else set()
        trusted = (line for line in lines if line.file_and_line != itself and is_declared(line))
        return replace(options, intended=[RuleAt(line) for line in sorted(trusted, key=str)])

    def uses_precomputed(self, report: Report, options: Options) -> bool:
        """Whether a primitive is wrong only in operands that its value takes from others.

        A linear solve may get both a matrix and its factors, and differentiate only the matrix.
        """
        wrong = [leaf for leaf in report.leaves if leaf.verdict is Verdict.FAIL]
        unused = all(abs(leaf.numeric or 0) <= (leaf.uncertainty or 0) for leaf in wrong)
        is_measured = any(leaf.numeric is not None for leaf in wrong)
        has_held = len(self.paths) > len(options.wrt)  # type: ignore[arg-type]
        return isinstance(self.sample.call.rule, BoundRule) and has_held and is_measured and unused

    def passes_if_symmetric(self, options: Options) -> bool:
        """Whether some operands are symmetric matrices, and the rule passes if they stay so."""

        def is_symmetric(x: Any) -> bool:
            is_square = getattr(x, "ndim", 0) >= 2 and x.shape[-1] == x.shape[-2] > 1
            return is_square and bool(jax.numpy.allclose(x, x.mT.conj()))

        checked: Any = options.wrt
        symmetric = {path: "hermitian" for path in checked if is_symmetric(self.paths[path])}
        return bool(symmetric) and self.check(replace(options, constrain=symmetric)).ok

    def with_witness(self, report: Report, options: Options) -> Report:
        """Add code that reproduces the fault, if the rule can be called directly from code."""
        call = self.sample.call
        if report.witness is not None:
            return report
        if call.identity.is_wrapped or call.closure or options.intended or not self.is_direct:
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


def wrong_paths(report: Report) -> list[str]:
    return [leaf.path for leaf in report.leaves if leaf.verdict is Verdict.FAIL]


def _of_root(report: Report) -> Report:
    """Without what is true only of the Newton step that stands in for a `custom_root`."""
    why = "Checked alone, the derivative that its `custom_root` gets from `tangent_solve` is wrong."
    wrong = [leaf for leaf in report.leaves if leaf.cause is Cause.CONSTANT_FACTOR]
    leaves = [
        replace(leaf, detail=leaf.detail.partition(". ")[0].rstrip(".") + ".")
        if leaf in wrong
        else leaf
        for leaf in report.leaves
    ]
    culprits = tuple(
        replace(x, why=why) if "tangent_solve" in x.why else x for x in report.culprits
    )
    return replace(report, leaves=tuple(leaves), culprits=culprits, rules=())


def _outputs_with_gradient(
    problem: Problem, derivative: Program, leaves: Sequence[int]
) -> list[bool]:
    """For each output, whether a random cotangent of it alone gives some leaves any gradient."""
    rng, outputs = np.random.default_rng(0), problem.outputs.arrays
    run = jit_once(derivative.structure, partial(evaluate, derivative.jaxpr))

    def has_gradient(chosen: int) -> bool:
        seeds = [rng.uniform(0.5, 1, y.shape) * (k == chosen) for k, y in enumerate(outputs)]
        typed = (np.asarray(seed, y.dtype) for seed, y in zip(seeds, outputs, strict=True))
        found = run([*derivative.consts, *problem.xs, *typed])[len(outputs) :]
        return any(np.asarray(found[leaf]).any() for leaf in leaves)

    return list(map(has_gradient, range(len(outputs))))
