"""One order and one mode of a check, with the measurements that all of its leaves share."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.routes import Routes
from jgradcheck._evaluate.staged import Staged
from jgradcheck._judge.evidence import Route
from jgradcheck._judge.findings import Decision
from jgradcheck._measure import values
from jgradcheck._measure.joint import Joint, Settled
from jgradcheck._measure.values import Mismatch
from jgradcheck._measure.view import Location
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._program.analyses.cost import affordable_evaluations
from jgradcheck._program.core.primitives import is_irreplaceable
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.trace import Flat
from jgradcheck._program.core.walk import Site
from jgradcheck._program.transforms import variants
from jgradcheck._runtime.progress import Meter

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Judged:
    """The decision on one leaf, and what is kept of its measurements for the explanation."""

    stage: "Stage"
    leaf: int
    decision: Decision
    evaluator: Evaluator | None = None  # The one that took the differences.
    locate: Callable[[], Location] | None = None
    error_by_step: tuple[tuple[float, float], ...] = ()


@dataclass(eq=False)
class Stage:
    """A problem at one order and in one mode.

    Attributes:
        base: The function as it was given.
        problem: The one whose first derivative is checked: `base`, or derivatives of it. Its leaves
            are those of `base`, followed by the seeds of those derivatives.
        options: With the order of this stage, and the modes that lead to it.
        whole: Whether `base` is the user's function, and not a rule or another part of it.
    """

    base: Problem
    problem: Problem
    mode: str
    options: Options
    meter: Meter
    whole: bool
    _magnified: dict[int, Evaluator | None] = field(default_factory=dict, init=False)
    _same_values: dict[Evaluator, bool] = field(default_factory=dict, init=False)

    @cached_property
    def routes(self) -> Routes:
        routes = Routes(self.problem, self.mode, self.options, self.meter)
        routes.compile_side_by_side()
        return routes

    @cached_property
    def affordable(self) -> int:
        """The evaluations that may go into saying more about a failure than its verdict."""
        return affordable_evaluations(self.problem.program)

    @cached_property
    def settled(self) -> dict[int, Settled]:
        """The leaves that need not be measured alone. A sweep would dwarf the saving."""
        if self.options.exhaustive:
            return {}
        return Joint(self.routes, self.options.rtol, self.affordable).settle()

    def evaluator(self, route: Route, leaf: int) -> Evaluator | None:
        if route is Route.MAGNIFIED:
            if leaf not in self._magnified:
                self._magnified = {leaf: _unless_it_raises(lambda: self._magnify(leaf))}
            return self._magnified[leaf]
        return getattr(self.routes, route.name.lower())

    def _magnify(self, leaf: int) -> Evaluator | None:
        base = self.base
        if base.program is None or base.surrogate is not None or leaf >= len(base.xs):
            return None
        fn = variants.amplified(base.program, base.xs, leaf)
        return self.variant(fn).widened if fn else None

    def variant(self, fn: Flat) -> Routes:
        """The evaluators of an edited copy of `base`, at this order and in this mode."""
        return Routes(self.part(fn).problem, self.mode, self.options, self.meter)

    def part(self, fn: Flat, options: Options | None = None) -> "Stage":
        """The same stage of an edited copy of `base`, to be judged in its own right."""
        base = self.base.with_function(fn)
        *_, problem = base.orders(self.options)
        return Stage(base, problem, self.mode, options or self.options, self.meter, whole=False)

    def without(self, removed: Collection[Site]) -> Routes | None:
        """The function with some rules and stops taken out. None if it then has no derivative."""

        def build() -> Routes | None:
            assert self.base.program is not None
            routes = self.variant(variants.plain(self.base.program, removed))
            return routes if routes.traces and isinstance(routes.own, Staged) else None

        return _unless_it_raises(build) if removed else self.routes

    @cached_property
    def _overrides(self) -> list[Site]:
        return variants.overrides(self.base.program, is_irreplaceable) if self.base.program else []

    @cached_property
    def removable_rules(self) -> list[Site]:
        return [site for site in self._overrides if rule_kind(site)]

    @cached_property
    def plain(self) -> Routes | None:
        """The function without the rules and stops that plain autodiff can do without."""
        return self.without(self._overrides)

    @cached_property
    def without_rules(self) -> Routes | None:
        """The same with its stops, which bear on rounding: a softmax has one on its maximum."""
        return self.without(self.removable_rules)

    def same_values(self, evaluator: Evaluator) -> bool:
        if evaluator not in self._same_values:
            self._same_values[evaluator] = values.same_values(evaluator, self.routes.own)
        return self._same_values[evaluator]

    @cached_property
    def finite_share(self) -> float:
        return float(np.mean(self.routes.own.weights != 0))

    @cached_property
    def repeatable(self) -> bool:
        return values.is_repeatable(self.routes.own)

    @cached_property
    def traces_alike(self) -> bool:
        return values.traces_alike(self.problem, self.routes.own)

    @cached_property
    def forward_mismatch(self) -> Mismatch | None:
        return values.forward_mismatch(self.routes, self.options.rtol)

    @cached_property
    def reference_mismatch(self) -> Mismatch | None:
        if not (self.whole and self.base.reference and self.problem is self.base):
            return None
        both = replace(self.base, surrogate=self.base.reference, linearised=False)
        routes = Routes(both, self.mode, self.options, self.meter)
        return values.reference_mismatch(routes, self.options.rtol)


def stages(base: Problem, options: Options, meter: Meter, *, whole: bool) -> Iterator[Stage]:
    for order, problem in enumerate(base.orders(options), start=1):
        for mode in options.modes:
            so_far = replace(options, order=order, modes=options.modes if order > 1 else (mode,))
            yield Stage(base, problem, mode, so_far, meter, whole)


def _unless_it_raises(build: Callable[[], T]) -> T | None:
    try:
        return build()
    except Exception:  # The edit made a program that JAX cannot run. The user's own has run.
        return None
