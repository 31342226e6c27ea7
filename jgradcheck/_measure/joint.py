"""Probe all the leaves together, and split the set only where it disagrees.

A leaf that no set settles is measured alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.routes import Routes
from jgradcheck._evaluate.staged import Staged
from jgradcheck._judge.evidence import Differences, Effort, Membership, Route
from jgradcheck._judge.findings import Together
from jgradcheck._judge.thresholds import (
    MAX_SENSITIVITY_FOR_PASS,
    NOISE_SAFETY_FACTOR,
    STAIRCASE_STEPS,
)
from jgradcheck._judge.verdict import judge_together
from jgradcheck._measure.line import Line, narrowed, split
from jgradcheck._measure.weighted_sum import ABSOLUTE, ALIGNED, NATURAL, SILENT, WeightedSum
from jgradcheck._numerics.comparison import Comparison, finite_sizes, norm, one_sided
from jgradcheck._numerics.dataflow import FLOAT64

_EVALUATIONS_TO_SPLIT = 2.3  # For each leaf, where all of them differ.
_EVALUATIONS_TO_FAIL = 100  # About what a leaf takes that fails alone.
_LONGEST_STEP = 2.0**-8  # No rung whose bar counts is longer, so none resolves a smaller slope.


@dataclass(frozen=True)
class Settled:
    """Leaves with one outcome, and its line: the first if they agree, else the one with the gap."""

    membership: Membership
    line: Line

    def differences(self, leaf: int, effort: Effort) -> Differences:
        line, tolerance = self.line, self.line.tolerances[leaf]
        if self.membership.agreed:
            return Differences({"aligned": line.comparison(leaf)}, tolerance)
        careful = Effort.MEASURED_NOISE in effort
        if careful and Effort.MEASURED_NOISE not in line.reading.effort:
            line.measure(effort)
        found = line.one_difference(leaf)
        if careful:
            found = replace(
                found, bar=found.bar + NOISE_SAFETY_FACTOR * line.total.jitter(leaf) * found.size
            )
        return Differences({"aligned": found}, tolerance, rough=not line.reading.has_good_step)

    def coarse_gaps(self, leaf: int) -> tuple[Comparison, ...]:
        """As for a leaf alone. Empty if a part of the set that holds the leaf shows no gap."""
        if leaf not in self._stairs:
            return ()
        line, steps = self._unscaled, np.array(STAIRCASE_STEPS)
        share, changes = line.share(leaf), line.changes([leaf], steps)
        return one_sided(share.analytic, share.size, steps, changes, line.total.noise)

    @cached_property
    def _unscaled(self) -> Line:
        return Line(self.line.total, NATURAL, self.line.leaves)

    @cached_property
    def _stairs(self) -> list[int]:
        """The leaves that may climb a staircase. Its gap has one sign on both sides of the point,
        so a central difference keeps it, while curvature drops out."""
        line, step = self._unscaled, STAIRCASE_STEPS[-1]

        def not_cleared(part: Sequence[int]) -> list[int]:
            gap = abs(line.central(part, step) - line.analytic(part)) - line.total.noise / step
            return [
                leaf
                for leaf in part
                if not gap <= MAX_SENSITIVITY_FOR_PASS / NOISE_SAFETY_FACTOR * line.share(leaf).size
            ]

        stepped = [leaf for leaf in line.leaves if line.total.views[leaf].path.stepped]
        return narrowed(sorted(stepped, key=lambda leaf: line.share(leaf).size), not_cleared)


class Joint:
    """Settles as many of a stage's leaves as it can.

    Args:
        routes: The stage's evaluators.
        rtol: The user's.
        affordable: The evaluations that may be spent on failing leaves alone, which says more about
            each than one difference does.
    """

    def __init__(self, routes: Routes, rtol: float | None, affordable: int) -> None:
        self._routes, self._rtol, self._affordable = routes, rtol, affordable
        self._meter = routes.own.meter
        # A leaf alone is measured on the host, output by output. Where that is cheap, a set of
        # one gains nothing.
        self._heavy = routes.own.large or routes.own.outputs.size > leafwise.LARGE
        self._fewest = 1 if self._heavy else 2
        self._settled: dict[int, Settled] = {}

    def settle(self) -> dict[int, Settled]:
        evaluator = self._routes.widened
        leaves = _exact_leaves(evaluator)
        if not isinstance(evaluator, Staged) or len(leaves) < self._fewest:
            return {}
        self._routes.own.forget_gradient()
        kinked = _kinked(evaluator)
        smooth = [leaf for leaf in leaves if leaf not in kinked]
        if len(smooth) < self._fewest:
            return {}
        total = WeightedSum(evaluator, smooth, self._rtol)
        silent = [leaf for leaf in smooth if total.is_silent(leaf)]
        self._settle(total, [leaf for leaf in smooth if total.can_resolve(leaf)])
        if silent:
            self._settle(WeightedSum(evaluator, silent, self._rtol), silent, silent=True)
        return self._settled

    def _settle(
        self, total: WeightedSum, leaves: list[int], *, silent: bool = False, may_split: bool = True
    ) -> None:
        """Take the troubled leaves out of a set, until the rest agree."""
        while len(leaves) >= (1 if silent else self._fewest):
            outcome, line = self._probe(total, leaves, silent=silent)
            if outcome is Together.AGREES:
                self._record(leaves, Membership(Route.WIDENED, agreed=True), line)
                return
            if outcome is Together.CONSTANTS_MAY_DIFFER and self._agree_when_retraced(leaves):
                return
            if outcome is Together.BLURRED:
                # Fewer leaves cross fewer kinks, and strong ones are not held back by the weak.
                by_strength = sorted(leaves, key=lambda leaf: total.allowed(line.kind, leaf))
                parts = split(by_strength) if may_split and len(leaves) > 1 else []
                for part in parts:
                    self._settle(total, part, may_split=False)
                return
            if not (troubled := self._troubled(outcome, line)):
                return
            leaves = [leaf for leaf in leaves if leaf not in troubled]

    def _probe(
        self, total: WeightedSum, leaves: Sequence[int], *, silent: bool
    ) -> tuple[Together, Line]:
        """The first line that does not agree, or else the very first."""
        kinds = [SILENT] if silent else [ALIGNED, ABSOLUTE[0]]
        if total.weights.size > 1 and not silent:
            # A leaf that is strong in one output may be the only fault in another.
            kinds.append(NATURAL)
        lines, repeats = [], Effort.QUICK
        while kinds:
            line, effort = Line(total, kinds.pop(0), leaves), repeats
            while isinstance(answer := judge_together(line.measure(effort), effort), Effort):
                if answer is Effort.MORE_DIRECTIONS:
                    kinds, repeats = [*kinds, *ABSOLUTE[1:]], answer
                effort |= answer
            if answer is not Together.AGREES:
                return answer, line
            lines.append(line)
        return Together.AGREES, lines[0]

    def _agree_when_retraced(self, leaves: Sequence[int]) -> bool:
        evaluator = self._routes.retraced
        if not isinstance(evaluator, Staged) or not set(leaves) <= set(_exact_leaves(evaluator)):
            return False
        total = WeightedSum(evaluator, leaves, self._rtol)
        if not all(map(total.can_resolve, leaves)):
            return False
        outcome, line = self._probe(total, leaves, silent=False)
        if outcome is Together.AGREES:
            self._record(leaves, Membership(Route.RETRACED, agreed=True), line)
        return outcome is Together.AGREES

    def _troubled(self, outcome: Together, line: Line) -> set[int]:
        """The leaves to take out of a set, so that the rest may agree."""
        if self._meter.doing == "checking":  # The bar falls back, so it says why.
            self._meter.doing = "narrowing down"
        self._meter.expect(_EVALUATIONS_TO_SPLIT * len(line.leaves))
        if outcome is Together.ROUGH:
            return set(line.rough_leaves())
        self._meter.later["diagnosis"] = min(
            self._affordable, _EVALUATIONS_TO_FAIL * len(line.leaves)
        )
        suspects = line.suspects()
        if self._heavy or _EVALUATIONS_TO_FAIL * len(suspects) > self._affordable:
            self._record(suspects, Membership(Route.WIDENED, agreed=False), line)
        return set(suspects)

    def _record(self, leaves: Sequence[int], membership: Membership, line: Line) -> None:
        self._settled |= dict.fromkeys(leaves, Settled(membership, line))


def _exact_leaves(evaluator: Evaluator | None) -> list[int]:
    """Those that meet no island. Its noise would drown the leaves that move with them."""
    if evaluator is None or not evaluator.outputs.size:
        return []
    exact = (i for i in range(len(evaluator.xs)) if evaluator.derivative_noise(i) <= FLOAT64)
    return [leaf for leaf in exact if evaluator.xs[leaf].size]


def _kinked(evaluator: Evaluator) -> set[int]:
    """Where autodiff shows a kink. A zero gradient wobbles too, but by less than steps can see."""
    if not (evaluator.reverse and evaluator.unsteady):
        return evaluator.unsteady
    visible = FLOAT64 * norm(finite_sizes(evaluator.base) * evaluator.weights) / _LONGEST_STEP
    effects = {
        i: evaluator.wobbles[i].gap * evaluator.leaves.typical(i) for i in evaluator.unsteady
    }
    return {leaf for leaf, effect in effects.items() if not effect <= visible}
