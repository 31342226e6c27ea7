"""Check the rules inside a program, each alone, at the values that it really sees."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jgradcheck._judge.evidence import PartResult
from jgradcheck._judge.findings import GAPS, Decision, Fault
from jgradcheck._judge.thresholds import MAX_FAULT_DILUTION
from jgradcheck._judge.verdict import SKIPPED, as_gauge, clears_rule, is_gauge, overall
from jgradcheck._measure.context import as_used, in_context
from jgradcheck._measure.stage import Judged, Stage, stages
from jgradcheck._options import Options
from jgradcheck._problem.problem import Problem
from jgradcheck._program.analyses.suspects import Suspect, is_rule, operand_watcher, reached
from jgradcheck._program.core.walk import union
from jgradcheck._report.results import Verdict
from jgradcheck._runtime.progress import Meter

Decide = Callable[[Stage, int], Judged]

_MOTION_ACCURACY = 1e-3  # Of the operands' motions, which are differences in float32.


@dataclass(frozen=True)
class Inspection:
    """What checking one suspect alone showed, at its worst call.

    Attributes:
        operands: One for each operand, order and mode. None at all if it could not be checked.
        masks: For each of those, the program's leaves that flow into it.
    """

    suspect: Suspect
    operands: Sequence[Judged] = ()
    masks: Sequence[int] = ()

    @property
    def verdict(self) -> Verdict:
        return overall(judged.decision.verdict for judged in self.operands)

    @property
    def affected(self) -> int:
        """A mask of the program's leaves that flow into a wrong operand."""
        pairs = zip(self.operands, self.masks, strict=True)
        return union([mask for judged, mask in pairs if judged.decision.verdict is Verdict.FAIL])

    @property
    def plainly_wrong(self) -> bool:
        reasons = (judged.decision.finding.reason for judged in self.operands)
        return any(isinstance(r, Fault) and r is not Fault.SLIGHTLY_OFF for r in reasons)

    @property
    def worst_operand(self) -> Judged:
        alike = [judged for judged in self.operands if judged.decision.verdict is self.verdict]
        return max(alike, key=lambda judged: _known(judged.decision.finding.error))

    def result(self, leaves: int = -1) -> PartResult:
        """For the operands that a mask of the program's leaves flows into."""
        pairs = zip(self.operands, self.masks, strict=True)
        return part_result([judged.decision for judged, mask in pairs if mask & leaves])


def part_result(decisions: Sequence[Decision]) -> PartResult:
    """The worst of some decisions. A part that has none was skipped."""
    decisions = decisions or [SKIPPED]
    verdict = overall(decision.verdict for decision in decisions)
    errors = [d.finding.error for d in decisions if d.verdict is verdict]
    finite = [d.finding.sensitivity for d in decisions if math.isfinite(d.finding.sensitivity)]
    return PartResult(verdict, max(errors, key=_known), max(finite, default=math.inf))


def _known(error: float) -> float:
    return -1.0 if math.isnan(error) else error


class Inspector:
    """Checks suspects of one program, and remembers what it found.

    With `gauges` it looks at a faulty rule's real cotangents, which compiles the gradient again.
    """

    def __init__(
        self,
        problem: Problem,
        options: Options,
        meter: Meter,
        decide: Decide,
        *,
        gauges: bool = False,
    ) -> None:
        self.problem, self.options, self.meter, self.decide = problem, options, meter, decide
        self._gauges = gauges
        self.done: dict[Suspect, Inspection] = {}
        self._calls: dict[Suspect, tuple[list[list], Callable]] = {}

    @cached_property
    def rules(self) -> list[Suspect]:
        """The custom rules that the leaves' derivatives pass through, outermost first."""
        program = self.problem.program
        return reached(program, range(len(self.problem.xs)), is_rule) if program else []

    @cached_property
    def outermost(self) -> list[Suspect]:
        return outermost(self.rules)

    def inspect(self, suspects: Sequence[Suspect]) -> list[Inspection]:
        """An inspection of each suspect that runs at the point."""
        return list(self.each(suspects, suspects))

    def each(self, suspects: Iterable[Suspect], watched: Sequence[Suspect]) -> Iterator[Inspection]:
        """The same, one at a time. One run records the operands of all that are `watched`."""
        for suspect in suspects:
            if suspect.moving and suspect not in self.done and suspect not in self._calls:
                self._record([suspect, *watched])
            calls, watch = self._calls.get(suspect, ([], None))
            if calls and watch:
                self.done[suspect] = self._unless_gauge(self._worst_call(suspect, calls, watch))
                del self._calls[suspect]
            if suspect in self.done:
                yield self.done[suspect]

    def _record(self, suspects: Sequence[Suspect]) -> None:
        known = self.done.keys() | self._calls.keys()
        new = [s for s in dict.fromkeys(suspects) if s.moving and s not in known]
        assert self.problem.program is not None
        try:
            watch = operand_watcher(self.problem.program, new)
            self._calls |= {s: (calls, watch) for s, calls in watch(self.problem.xs).items()}
        except Exception:  # Its operands cannot be brought to the host.
            self.done |= {suspect: Inspection(suspect) for suspect in new}

    def likeliest(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """One call of each rule: that behind which most leaves lie. The user's own come first."""
        calls = (max(group, key=_reach) for group in by_definition(suspects))
        return sorted(calls, key=lambda suspect: suspect.definition.installed)

    def _worst_call(self, suspect: Suspect, calls: list[list], watch: Callable) -> Inspection:
        worst: Inspection | None = None
        for call, operands in enumerate(calls):
            try:
                found = self._alone(suspect, operands)
                if found.plainly_wrong:
                    found = (
                        self._acquittal(found, lambda xs, i=call: watch(xs)[suspect][i]) or found
                    )
            except Exception:  # It needs its surroundings, such as a mesh, or more memory.
                found = Inspection(suspect)
            if found.plainly_wrong:
                return found
            if worst is None or overall([worst.verdict, found.verdict]) is not worst.verdict:
                worst = found
        assert worst is not None
        return worst

    def _alone(self, suspect: Suspect, operands: list) -> Inspection:
        xs = [operands[i] for i in suspect.moving]
        fn, masks = suspect.alone(operands), [suspect.masks[i] for i in suspect.moving]
        problem = Problem(fn, xs, suspect.names, suspect.output_names, generic=False)
        problem = replace(problem, eager=self.problem.eager)
        found = self._check(suspect, problem, self.options)
        # The leaves beyond the operands are the seeds of a higher order, which all of them share.
        flows = [masks[j.leaf] if j.leaf < len(masks) else union(masks) for j in found]
        return Inspection(suspect, found, flows)

    def _check(self, suspect: Suspect, problem: Problem, options: Options) -> list[Judged]:
        modes = [m for m in options.modes if m == "rev" or suspect.kind != "custom_vjp"] or ["rev"]
        return [
            judged
            for stage in stages(problem, replace(options, modes=modes), self.meter, whole=False)
            for judged in shown([self.decide(stage, i) for i in range(len(stage.problem.xs))])
        ]

    def _acquittal(self, found: Inspection, operands_at: Callable) -> Inspection | None:
        """A pass, if the fault vanishes when the operands move only as the program moves them."""
        suspect, error = found.suspect, found.result().error
        if len(suspect.masks) < 2 or not error < math.inf:
            return None
        leaves = [leaf for leaf in range(len(self.problem.xs)) if found.affected >> leaf & 1]
        tied = in_context(self.problem, suspect, leaves, operands_at, self.options.seed)
        if tied is None:
            return None
        rtol = min(error / MAX_FAULT_DILUTION, _MOTION_ACCURACY)
        again = self._check(suspect, tied, replace(self.options, rtol=rtol))
        if not clears_rule([judged.decision for judged in again], rtol):
            return None
        return Inspection(suspect, again, [union(suspect.masks)] * len(again))

    def _unless_gauge(self, found: Inspection) -> Inspection:
        """Undecided, if the fault lies in a freedom of the results that the program ignores."""
        suspect, options = found.suspect, replace(self.options, order=1, modes=("rev",))
        finding = found.worst_operand.decision.finding if found.operands else None
        if not (self._gauges and finding and finding.reason in GAPS) or suspect.elementwise:
            return found

        def decisions(problem: Problem) -> list[Decision]:
            return [judged.decision for judged in self._check(suspect, problem, options)]

        used, scrambled = list[Decision](), list[Decision]()
        try:
            for real, other in as_used(self.problem, suspect, options.seed):
                used += decisions(real)
                if part_result(used).verdict is Verdict.FAIL:
                    break
                scrambled += decisions(other)
        except Exception:  # The program has no backward pass, or none that can be watched.
            return found
        if not is_gauge(used, scrambled):
            return found
        excused = [replace(judged, decision=as_gauge(judged.decision)) for judged in found.operands]
        return replace(found, operands=excused)


def _reach(suspect: Suspect) -> int:
    return union(suspect.masks).bit_count()


def shown(leaves: Sequence[Judged]) -> list[Judged]:
    """A higher order's seeds are checked as leaves too, and shown if they fare worse."""
    count = len(leaves[0].stage.base.xs)
    own = overall(judged.decision.verdict for judged in leaves[:count])
    worse = [j for j in leaves[count:] if overall([own, j.decision.verdict]) is not own]
    return [*leaves[:count], *worse]


def by_definition(suspects: Sequence[Suspect]) -> list[list[Suspect]]:
    """The calls of each rule."""
    definitions = dict.fromkeys(suspect.definition for suspect in suspects)
    return [[s for s in suspects if s.definition == definition] for definition in definitions]


def outermost(suspects: Sequence[Suspect]) -> list[Suspect]:
    """A rule inside another one is overridden by it."""
    sites = {suspect.site for suspect in suspects}
    return [s for s in suspects if sites.isdisjoint(s.site.ancestors())]


def innermost(inspections: Sequence[Inspection]) -> list[Inspection]:
    """The faulty ones with no faulty one inside them."""
    faulty = [found for found in inspections if found.verdict is Verdict.FAIL]
    return [a for a in faulty if not any(a.suspect.contains(b.suspect) for b in faulty)]
