"""Check the rules inside a program, each alone, at the values that it really sees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from jgradcheck._diagnosis.context import in_context
from jgradcheck._program.suspects import Suspect, operand_watcher
from jgradcheck._program.walk import union
from jgradcheck._report.phrases import ratio
from jgradcheck._report.results import Cause, Culprit, LeafResult, RuleResult, Verdict, worst
from jgradcheck._subject import Subject

# (subject, modes, rtol if not the user's) -> for each leaf, order and mode: the leaf, its
# result, and whether a failure is beyond what rounded constants could explain.
Checker = Callable[[Subject, Sequence[str], float | None], list[tuple[int, LeafResult, bool]]]

_VANISHED = 64  # A real fault is seldom this much diluted by the sound operands that move with it.
_MOTION_ACCURACY = 1e-3  # Of the operands' motions, which are differences in float32.


@dataclass(frozen=True)
class Inspection:
    """What checking one suspect alone showed, at its worst call."""

    suspect: Suspect
    leaves: list[LeafResult]
    spoils: int = 0  # A mask of the program's leaves that flow into a wrong operand.
    plain: bool = False  # Whether the failure is beyond rounded constants.

    @property
    def verdict(self) -> Verdict:
        return worst(leaf.verdict for leaf in self.leaves)

    @property
    def worst_leaf(self) -> LeafResult:
        worst_ones = [leaf for leaf in self.leaves if leaf.verdict is self.verdict]
        return max(worst_ones, key=lambda leaf: np.nan_to_num(leaf.error))

    def result(self) -> RuleResult:
        line, call = self.suspect.definition, self.suspect.call
        finite = [leaf.sensitivity for leaf in self.leaves if np.isfinite(leaf.sensitivity)]
        return RuleResult(
            name=line.name,
            kind=self.suspect.kind or "",
            file=line.file,
            line=line.line,
            call_site=str(call) if call else None,
            verdict=self.verdict,
            error=self.worst_leaf.error,
            sensitivity=max(finite, default=np.inf),
        )

    def evidence(self) -> str:
        leaf = self.worst_leaf
        if leaf.cause is Cause.FORWARD_DIFFERS:
            return "returns a value that differs from the function's own"
        derivative = "derivative" if leaf.order == 1 else f"derivative of order {leaf.order}"
        size = f"off by {ratio(leaf.error)}" if np.isfinite(leaf.error) else "not finite"
        return f"gives a {derivative} for {leaf.path} that is {size}" + (
            f" ({leaf.cause})" if leaf.cause and np.isfinite(leaf.error) else ""
        )

    def culprit(self) -> Culprit:
        line, call = self.suspect.definition, self.suspect.call
        if self.suspect.kind:
            why = f"Checked alone, its {self.suspect.kind} rule {self.evidence()}."
        else:
            why = (
                f"Checked alone, the built-in rule of `{line.name.lstrip('_')}` {self.evidence()}."
            )
            line = call or line
        call_site = str(call) if call else None
        return Culprit(name=line.name, file=line.file, line=line.line, call_site=call_site, why=why)


@dataclass
class Inspector:
    """Checks suspects of one program, and remembers what it found."""

    subject: Subject
    checker: Checker
    modes: Sequence[str]
    seed: int
    done: dict[Suspect, Inspection] = field(default_factory=dict)
    skipped: list[Suspect] = field(default_factory=list)

    def inspect(self, suspects: Sequence[Suspect]) -> list[Inspection]:
        assert self.subject.program is not None
        new = [s for s in suspects if s.moving and s not in self.done and s not in self.skipped]
        watch = operand_watcher(self.subject.program, new)
        for suspect, calls in watch(self.subject.xs).items():
            try:
                found = self._worst_call(suspect, calls, watch)
            except Exception:  # It needs its surroundings: a mesh, or operands that are not moved.
                self.skipped.append(suspect)
                continue
            if found is not None:
                self.done[suspect] = found
        return [self.done[suspect] for suspect in suspects if suspect in self.done]

    def rules_out(self, leaf: int, error: float) -> bool:
        """Whether a rule on the leaf's path with an error of this size would have shown."""
        blurred = [
            suspect
            for suspect, found in self.done.items()
            if suspect.opaque
            and (found.verdict is not Verdict.PASS or found.result().sensitivity > error)
        ]
        missed = any(s.kind and union(s.masks) >> leaf & 1 for s in self.skipped + blurred)
        return self.subject.program is not None and not missed

    def vouches_for(self, leaf: int) -> bool:
        """Whether the leaf passes through opaque rules, and all of those passed alone."""
        opaque = [s for s in (*self.done, *self.skipped) if s.opaque and union(s.masks) >> leaf & 1]
        passed = [s in self.done and self.done[s].verdict is Verdict.PASS for s in opaque]
        return bool(passed) and all(passed)

    def _worst_call(
        self, suspect: Suspect, calls: list[list], watch: Callable
    ) -> Inspection | None:
        worst_so_far: Inspection | None = None
        for call, operands in enumerate(calls):
            xs = [operands[i] for i in suspect.moving]
            alone = Subject(
                suspect.alone(operands), xs, suspect.names, suspect.output_names, generic=False
            )
            found = self._check(suspect, alone)
            if found.plain and suspect.sampler:
                return Inspection(suspect, [replace(x, **SAMPLER) for x in found.leaves])
            if found.plain:
                found = self._acquittal(found, lambda xs, i=call: watch(xs)[suspect][i]) or found
            if found.plain:
                return found
            if (
                worst_so_far is None
                or worst([worst_so_far.verdict, found.verdict]) != worst_so_far.verdict
            ):
                worst_so_far = found
        return worst_so_far

    def _check(self, suspect: Suspect, alone: Subject, rtol: float | None = None) -> Inspection:
        modes = [m for m in self.modes if m == "rev" or suspect.kind != "custom_vjp"] or ["rev"]
        results = self.checker(alone, modes, rtol)
        wrong = [(i, plain) for i, leaf, plain in results if leaf.verdict is Verdict.FAIL]
        masks = [suspect.masks[i] for i in suspect.moving]
        spoils = union([masks[i] if i < len(masks) else union(masks) for i, _ in wrong])
        leaves = [leaf for _, leaf, _ in results]
        return Inspection(suspect, leaves, spoils, any(plain for _, plain in wrong))

    def _acquittal(self, found: Inspection, operands_at: Callable) -> Inspection | None:
        """A pass, if the fault vanishes when the operands move only as the program moves them."""
        suspect = found.suspect
        if len(suspect.masks) < 2 or not found.worst_leaf.error < np.inf:
            return None
        leaves = [leaf for leaf in range(len(self.subject.xs)) if found.spoils >> leaf & 1]
        tied = in_context(self.subject, suspect, leaves, operands_at, self.seed)
        if tied is None:
            return None
        rtol = min(found.worst_leaf.error / _VANISHED, _MOTION_ACCURACY)
        again = self._check(suspect, tied, rtol)
        sharp = all(leaf.sensitivity <= 2 * rtol for leaf in again.leaves)
        return again if again.verdict is Verdict.PASS and sharp else None


SAMPLER: dict = {
    "verdict": Verdict.INCONCLUSIVE,
    "cause": Cause.UNRESOLVED,
    "detail": "The gradient passes through a rejection sampler. It is the distribution's, not that "
    "of one draw, so differences cannot judge it. Pass the draws in as an argument.",
}


def innermost(inspections: Sequence[Inspection]) -> list[Inspection]:
    """The faulty ones with no faulty one inside them."""
    faulty = [found for found in inspections if found.verdict is Verdict.FAIL]
    return [a for a in faulty if not any(a.suspect.contains(b.suspect) for b in faulty)]
