"""One order and one mode of a check, with the measurements that all of its leaves share."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.evaluators import Evaluators
from jgradcheck._evaluate.staged import Staged
from jgradcheck._measure.forward import rounding_bounds
from jgradcheck._measure.group_measurement import GroupMeasurement
from jgradcheck._measure.grouping import Grouping
from jgradcheck._measure.hidden_rounding import with_hidden_rounding
from jgradcheck._measure.lost_entries import LostEntries
from jgradcheck._measure.values import ValueChecks
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.sides import Surrogate
from jgradcheck._program.analyses import forensics
from jgradcheck._program.analyses.cost import affordable_evaluations
from jgradcheck._program.core.primitives import is_irreplaceable
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.trace import Flat
from jgradcheck._program.core.walk import Site
from jgradcheck._program.transforms import variants
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter


@dataclass(eq=False)
class Subcheck:
    """A problem at one order and in one mode. `order=2` with two modes makes four of these.

    Attributes:
        base: The function as it was given.
        problem: The one whose first derivative is checked: `base`, or derivatives of it. Its leaves
            are those of `base`, followed by the seeds of those derivatives.
        options: With this order, and the modes that lead to it.
        whole: Whether `base` is the user's function, and not a rule or another part of it.
        leaves: The arrays of the point at each precision, which its evaluators share.
        judged: The `Judged` of each leaf that `leaf.of_autodiff` has been asked about.
    """

    base: Problem
    problem: Problem
    mode: str
    options: Options
    meter: Meter
    whole: bool
    leaves: dict = field(default_factory=dict)
    judged: dict[int, Any] = field(default_factory=dict, init=False)

    def _evaluators_of(self, problem: Problem) -> Evaluators:
        return Evaluators(problem, self.mode, self.options, self.meter, self.leaves)

    @cached_property
    def evaluators(self) -> Evaluators:
        evaluators = self._evaluators_of(self.problem)
        evaluators.compile_side_by_side()
        return evaluators

    def in_order(self, leaves: Iterable[int]) -> list[int]:
        """Some leaves, in the order in which they are cheapest to judge."""
        if not self.evaluators.own.large:
            return list(leaves)
        # A supplied gradient is kept whole, but that of autodiff, to compare it with, is not.
        widened = (self.autodiff or self).evaluators.widened
        return widened.in_order(leaves) if widened else list(leaves)

    @cached_property
    def values(self) -> ValueChecks:
        base, with_reference = self.base, None
        if base.reference and self.whole and self.problem is base:
            with_reference = self._evaluators_of(replace(base, values=Surrogate(base.reference)))
        return ValueChecks(self.evaluators, with_reference, self.options.rtol)

    @cached_property
    def lost_entries(self) -> Callable[[Evaluator], LostEntries]:
        """One for each evaluator that stands for the true gradient."""
        return cache(partial(LostEntries, self.evaluators))

    @cached_property
    def rounding_bounds(self) -> Callable[[Evaluator], dict[int, float]]:
        """Likewise, for forward mode. A `max_rounding` is compared with each leaf's own figure."""
        if self.options.max_rounding not in (None, math.inf):
            return lambda exact: {}
        return cache(partial(rounding_bounds, self.evaluators.own))

    @cached_property
    def affordable(self) -> int:
        """The evaluations that may go into saying more about a failure than its verdict."""
        return affordable_evaluations(self.problem.program)

    @cached_property
    def severity_watcher(self) -> Callable[..., Any]:
        """For tracing a NaN in the derivative back to its origin. It is slow to compile."""
        assert self.evaluators.traces is not None
        return forensics.severity_watcher(self.evaluators.traces.derivative)

    @cached_property
    def in_groups(self) -> dict[int, GroupMeasurement]:
        """What groups showed about each leaf. Beside a sweep of every entry they save nothing."""
        if self.options.exhaustive:
            return {}
        rtol, plain = self.options.rtol, self._plain_in_float64
        return Grouping(self.evaluators, rtol, self.affordable, plain).measure()

    @cached_property
    def observed(self) -> Evaluator | None:
        return with_hidden_rounding(self.evaluators)

    @cached_property
    def reference(self) -> Evaluators | None:
        """For `compare`: the reference as the function under test."""
        if self.base.reference is None:
            return None
        with Attempt("differentiate the reference"):
            evaluators = self._evaluators_of(self.of_copy(self.base.reference).problem)
            if evaluators.traces:
                _ = evaluators.own  # Its first run may fail too.
                return evaluators
        return None

    @cached_property
    def autodiff(self) -> "Subcheck | None":
        """For a supplied derivative: the check of autodiff's formula, if autodiff can run."""
        if self.base.claim.author is None or self.base.program is None:
            return None
        base, options = self.base.with_autodiff(), replace(self.options, max_rounding=math.inf)
        other = replace(self, base=base, problem=base, options=options, whole=False)
        with Attempt("differentiate the function by autodiff"):
            if other.evaluators.traces:
                _ = other.evaluators.own  # Its first run may fail too.
                return other
        return None

    # Edited copies of the function. JAX may refuse to run one, though the user's own has run.

    def of_copy(self, fn: Flat, options: Options | None = None) -> "Subcheck":
        """The same order and mode of an edited copy of `base`, to be judged in its own right."""
        base = self.base.with_function(fn)
        *_, problem = base.orders(self.options)
        return Subcheck(base, problem, self.mode, options or self.options, self.meter, whole=False)

    def amplified(self, leaf: int) -> Evaluator | None:
        base = self.base
        is_autodiff_of_values = base.claim.author is None and not base.values.is_surrogate
        if base.program is not None and is_autodiff_of_values and leaf < len(base.xs):
            with Attempt("amplify a leaf's term"):
                fn = variants.amplified(base.program, base.xs, leaf)
                return self._evaluators_of(self.of_copy(fn).problem).widened if fn else None
        return None

    def without(self, removed: Collection[Site]) -> Evaluators | None:
        """Autodiff with some rules and stops taken out. None if there is then no derivative."""
        if not removed:
            same = self.autodiff if self.base.claim.author else self
            return same.evaluators if same else None
        if self.base.program is not None:
            with Attempt("differentiate the function without its rules"):
                copy = self.of_copy(variants.plain(self.base.program, removed))
                evaluators = self._evaluators_of(copy.problem)
                if evaluators.traces and isinstance(evaluators.own, Staged):
                    return evaluators
        return None

    @cached_property
    def _overrides(self) -> list[Site]:
        return variants.overrides(self.base.program, is_irreplaceable) if self.base.program else []

    @cached_property
    def removable_rules(self) -> list[Site]:
        return [site for site in self._overrides if rule_kind(site)]

    @cached_property
    def without_rules_or_stops(self) -> Evaluators | None:
        """Plain autodiff. Only the rules that it cannot replace, as around a kernel, are left."""
        return self.without(self._overrides)

    def _plain_in_float64(self) -> Evaluator | None:
        """Its gradient alone. None if some rule would stay, since that may be the wrong one."""
        program, removed = self.base.program, self._overrides
        is_autodiff_gradient = self.mode == "rev" and self.base.claim.author is None
        if program is None or not (removed and is_autodiff_gradient):
            return None
        if removed == variants.overrides(program, keep=lambda rule: False):
            with Attempt("differentiate the function without its rules"):
                traces = self.of_copy(variants.plain(program, removed)).problem.traces(self.mode)
                return self.evaluators.widened_with(traces.derivative) if traces else None
        return None

    @cached_property
    def without_rules(self) -> Evaluators | None:
        """The same with its stops, which bear on rounding: a softmax has one on its maximum."""
        return self.without(self.removable_rules)


def subchecks(base: Problem, options: Options, meter: Meter, *, whole: bool) -> Iterator[Subcheck]:
    for order, problem in enumerate(base.orders(options), start=1):
        for mode in options.modes:
            so_far = replace(options, order=order, modes=options.modes if order > 1 else (mode,))
            yield Subcheck(base, problem, mode, so_far, meter, whole)
