"""Check the rules inside a program, each alone, at the operands that it really gets."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from jgradcheck._evaluate.leaves import Leaves, Stream
from jgradcheck._judge.evidence import PartResult
from jgradcheck._judge.findings import GAPS, Decision, Doubt, Fault
from jgradcheck._judge.parts import any_fails, as_doubted, cancels_in_use, is_cleared
from jgradcheck._judge.thresholds import MAX_FAULT_DILUTION
from jgradcheck._judge.verdict import overall
from jgradcheck._measure.judged import Judged, shown
from jgradcheck._measure.subcheck import Subcheck, subchecks
from jgradcheck._options import Options
from jgradcheck._problem.parts import alone, as_used, in_context, operand_motions
from jgradcheck._problem.problem import Problem
from jgradcheck._program.analyses import suspects as analysis
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.core.walk import union
from jgradcheck._report.results import Verdict
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter

JudgeLeaf = Callable[[Subcheck, int], Judged]

_MOTION_ACCURACY = 1e-3  # Of the operands' motions in `in_context`, which are float32 differences.


@dataclass(frozen=True)
class Inspection:
    """What checking one suspect alone showed, at its worst call.

    Attributes:
        operands: One for each operand, order and mode. Empty if it could not be checked.
        masks: For each of those, a bit mask of the program's leaves that flow into it.
    """

    suspect: Suspect
    operands: Sequence[Judged] = ()
    masks: Sequence[int] = ()

    @property
    def verdict(self) -> Verdict:
        return overall(judged.verdict for judged in self.operands)

    @property
    def affected(self) -> int:
        """A mask of the program's leaves that flow into a wrong operand."""
        pairs = zip(self.operands, self.masks, strict=True)
        return union([mask for judged, mask in pairs if judged.verdict is Verdict.FAIL])

    @property
    def wrong_operands(self) -> list[int]:
        """Their positions in the call. The seeds of a higher order are none of them."""
        wrong = {judged.leaf for judged in self.operands if judged.verdict is Verdict.FAIL}
        return [position for leaf, position in enumerate(self.suspect.moving) if leaf in wrong]

    @property
    def plainly_wrong(self) -> bool:
        reasons = (judged.finding.reason for judged in self.operands)
        return any(isinstance(r, Fault) and r is not Fault.SLIGHTLY_OFF for r in reasons)

    def result(self, leaves: int = -1) -> PartResult:
        """For the operands that a mask of the program's leaves flows into."""
        pairs = zip(self.operands, self.masks, strict=True)
        return part_result([judged for judged, mask in pairs if mask & leaves])

    def doubted(self, doubt: Doubt) -> "Inspection":
        operands = [replace(j, decision=as_doubted(j.decision, doubt)) for j in self.operands]
        return replace(self, operands=operands)


def worst_of(leaves: Sequence[Judged]) -> Judged:
    """The one with the largest error, among those with the worst verdict."""
    verdict = overall(judged.verdict for judged in leaves)
    alike = (judged for judged in leaves if judged.verdict is verdict)
    return max(alike, key=lambda j: -1.0 if math.isnan(j.finding.error) else j.finding.error)


def part_result(leaves: Sequence[Judged]) -> PartResult:
    if not leaves:  # The part could not be checked.
        return PartResult(overall([]), math.nan, math.inf)
    finite = [j.finding.sensitivity for j in leaves if math.isfinite(j.finding.sensitivity)]
    worst = worst_of(leaves)
    return PartResult(worst.verdict, worst.finding.error, max(finite, default=math.inf))


@dataclass(eq=False)
class Inspector:
    """Checks the suspects of one program, and remembers what it found in `done`.

    Attributes:
        judge_leaf: The function in `leaf.py`. It is passed in, because it uses an inspector too.
        tries_real_cotangents: Whether to see if a rule's fault cancels in the cotangents that it
            really gets. That compiles the gradient again.
    """

    problem: Problem
    options: Options
    meter: Meter
    judge_leaf: JudgeLeaf
    tries_real_cotangents: bool = False
    done: dict[Suspect, Inspection] = field(default_factory=dict, init=False)
    _calls: dict[Suspect, tuple[list[list], Callable]] = field(default_factory=dict, init=False)

    @staticmethod
    def of(subcheck: Subcheck, judge_leaf: JudgeLeaf) -> "Inspector":
        """It judges the rules' formulas only. Their rounding is judged in the whole function."""
        options = replace(subcheck.options, max_rounding=math.inf)
        # In a large model, trying the real cotangents would double the time of a failing check.
        is_affordable = subcheck.whole and not subcheck.evaluators.own.large
        return Inspector(subcheck.base, options, Meter(), judge_leaf, is_affordable)

    @cached_property
    def rules(self) -> list[Suspect]:
        """The custom rules that the leaves' derivatives pass through, outermost first."""
        program = self.problem.program
        return analysis.rules_of(program) if program else []

    @cached_property
    def outermost(self) -> list[Suspect]:
        return analysis.outermost(self.rules)

    def likeliest(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """One call of each rule: that which most leaves flow into. The user's own come first."""
        groups = analysis.by_definition(suspects)
        calls = (max(group, key=lambda call: union(call.masks).bit_count()) for group in groups)
        return sorted(calls, key=lambda suspect: suspect.definition.installed)

    def inspect(self, suspects: Sequence[Suspect]) -> list[Inspection]:
        """An inspection of each suspect that runs at the point."""
        return list(self.each(suspects, suspects))

    def each(self, suspects: Iterable[Suspect], watched: Sequence[Suspect]) -> Iterator[Inspection]:
        """The same, one at a time. One run records the operands of all that are `watched`."""
        for suspect in suspects:
            if suspect.moving and suspect not in self.done and suspect not in self._calls:
                self._record([suspect, *watched])
            has_run = suspect in self._calls and bool(self._calls[suspect][0])
            if has_run:
                found = self._worst_call(suspect, *self._calls.pop(suspect))
                self.done[suspect] = self._unless_it_cancels(found)
            if suspect in self.done:
                yield self.done[suspect]

    def _record(self, suspects: Sequence[Suspect]) -> None:
        known = self.done.keys() | self._calls.keys()
        new = [s for s in dict.fromkeys(suspects) if s.moving and s not in known]
        assert self.problem.program is not None
        with Attempt("record the operands of the rules") as attempt:
            watch = analysis.operand_watcher(self.problem.program, new)
            self._calls |= {s: (calls, watch) for s, calls in watch(self.problem.xs).items()}
        if attempt.error:
            self.done |= {suspect: Inspection(suspect) for suspect in new}

    def _worst_call(self, suspect: Suspect, calls: list[list], watch: Callable) -> Inspection:
        inspections = []
        for call, operands in enumerate(calls):
            # A rule may need its surroundings, such as a mesh, or more memory than there is.
            with Attempt(f"check `{suspect.definition.name}` alone") as attempt:
                found = self._alone(suspect, operands)
                if found.plainly_wrong:
                    found = self._unless_tied(found, lambda xs, i=call: watch(xs)[suspect][i])
            inspections.append(Inspection(suspect) if attempt.error else found)
            if inspections[-1].plainly_wrong:
                return found
            # Keep only the first of the worst, since each holds its evaluators.
            verdict = overall(each.verdict for each in inspections)
            inspections = [next(each for each in inspections if each.verdict is verdict)]
        return inspections[0]

    def _alone(self, suspect: Suspect, operands: list) -> Inspection:
        problem = replace(alone(suspect, operands), eager=self.problem.eager)
        found = self._check(suspect, problem, self.options)
        masks = [suspect.masks[i] for i in suspect.moving]
        # The leaves beyond the operands are the seeds of a higher order, which all of them share.
        flows = [masks[j.leaf] if j.leaf < len(masks) else union(masks) for j in found]
        return Inspection(suspect, found, flows)

    def _check(self, suspect: Suspect, problem: Problem, options: Options) -> list[Judged]:
        modes = [m for m in options.modes if m == "rev" or suspect.has_forward_mode] or ["rev"]
        return [
            judged
            for each in subchecks(problem, replace(options, modes=modes), self.meter, whole=False)
            for judged in shown([self.judge_leaf(each, i) for i in range(len(each.problem.xs))])
        ]

    def _unless_tied(self, found: Inspection, operands_at: Callable) -> Inspection:
        """A pass, if the fault vanishes when the operands move only as the program moves them."""
        suspect, error = found.suspect, found.result().error
        if len(suspect.masks) < 2 or not error < math.inf:
            return found
        leaves = [leaf for leaf in range(len(self.problem.xs)) if found.affected >> leaf & 1]
        point = Leaves(self.problem.xs, self.options.seed, widened=False, device=None)

        def moved(leaf: int, k: int, step: float) -> object:
            return point.moved(leaf, point.draw(leaf, [Stream.OPERAND_MOTION, k]), step)

        motions = operand_motions(self.problem, leaves, operands_at, moved)
        in_motion = [{i for i, speed in motion.items() if speed.any()} for motion in motions]
        if all(len(operands) < 2 for operands in in_motion):
            # A library's primitive may rely on how its operands move: a matrix with its factors, or
            # a buffer that is written once. Where they are at rest, nothing shows whether they do.
            wrong = found.wrong_operands
            is_at_rest = wrong and all(operands.isdisjoint(wrong) for operands in in_motion)
            is_in_doubt = is_at_rest and suspect.kind == "primitive"
            return found.doubted(Doubt.OPERAND_AT_REST) if is_in_doubt else found
        tied = in_context(suspect, operands_at(self.problem.xs), motions)
        rtol = min(error / MAX_FAULT_DILUTION, _MOTION_ACCURACY)
        again = self._check(suspect, tied, replace(self.options, rtol=rtol))
        if not is_cleared([judged.decision for judged in again], rtol):
            return found
        return Inspection(suspect, again, [union(suspect.masks)] * len(again))

    def _unless_it_cancels(self, found: Inspection) -> Inspection:
        """Undecided, if the fault lies in a freedom of the results that the program ignores."""
        suspect, options = found.suspect, replace(self.options, order=1, modes=("rev",))
        has_gap = bool(found.operands) and worst_of(found.operands).finding.reason in GAPS
        if not (self.tries_real_cotangents and has_gap) or suspect.elementwise:
            return found
        assert self.problem.program is not None
        results, outputs = suspect.site.eqn.outvars, self.problem.program.jaxpr.outvars
        if all(any(results[i] is y for y in outputs) for i in suspect.live):
            return found  # The program returns them as they are, so it ignores nothing in them.
        used, scrambled = list[Decision](), list[Decision]()
        with Attempt("record the cotangents of a rule") as attempt:
            for real, other in as_used(self.problem, suspect, options.seed):
                used += [judged.decision for judged in self._check(suspect, real, options)]
                if any_fails(used):
                    break
                scrambled += [judged.decision for judged in self._check(suspect, other, options)]
        if attempt.error or not cancels_in_use(used, scrambled):
            return found
        return found.doubted(Doubt.CANCELS_IN_USE)
