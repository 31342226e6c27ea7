"""Check the executions that were kept of one place, and make its row."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jgradcheck._options import Declaration, Options
from jgradcheck._problem import intended, pose
from jgradcheck._problem.arguments import listing
from jgradcheck._problem.problem import Problem
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.source import Line
from jgradcheck._report.figures import count
from jgradcheck._report.results import Report, Verdict
from jgradcheck._run import report_on
from jgradcheck._watch.findings import CalledRule, Outcome
from jgradcheck._watch.gradients import batch, non_finite
from jgradcheck._watch.gradients.history import Execution, History
from jgradcheck._watch.gradients.witness import witness_of
from jgradcheck._watch.guard import Guard
from jgradcheck._watch.policy import has_derivative

_NOT_REPRODUCED = (
    "It is finite when the loss runs alone at the same arguments, so the cause lies in something "
    "else that the loss reads, such as Python state or the data of other devices."
)


class GradientChecks:
    """Checks the histories of a watch.

    Args:
        declared_as: The items of the project's settings that stand for a function at a line.

    Attributes:
        trusted_items: The items that stood for a rule inside some loss.
    """

    def __init__(self, declared_as: Callable[[Line], Sequence[str]], seed: int) -> None:
        self._declared_as, self._seed = declared_as, seed
        self.trusted_items: set[str] = set()
        self._trusted: dict[str, None] = {}

    def row(
        self, loss: Line, history: History, declared: Sequence[str], *, is_intended: bool
    ) -> CalledRule:
        """`declared` has the items of the settings that stand for this gradient."""
        self._trusted = {}
        outcomes = [] if is_intended else self._outcomes(history)
        trusted = "; ".join(self._trusted)
        remarks = [f"It was judged on the rest, trusting {trusted}."] if trusted else []
        overflowed = [x.step - 1 for x in history.non_finite.values() if x.has_spoilt_weights]
        if applied := next((step for step in overflowed if step in history.overflows), 0):
            remarks.append(f"Look at whether the update of step {applied:,} was skipped.")
        if history.overflows:
            remarks.append(
                f"The loss scale made it overflow at {count(len(history.overflows), 'step')} "
                f"({listing([f'{step:,}' for step in history.overflows])})."
            )
        return CalledRule(
            name=loss.name,
            kind="grad",
            file=loss.file,
            line=loss.line,
            derivative=history.call_site,
            call_site=history.call_site,
            test=history.test,
            calls=history.calls,
            executions=history.executions,
            declared=tuple(declared),
            trouble=history.trouble,
            remarks=(*history.limits_met, *remarks),
            outcomes=tuple(outcomes),
        )

    def _outcomes(self, history: History) -> list[Outcome]:
        """A gradient that was not finite comes first. The checks stop at the first failure."""
        samples, outcomes = [sample for sample in history.samples if sample.shards], []
        for execution in (*sorted(history.non_finite.values(), key=lambda x: x.step), *samples):
            alike = (x for x in reversed(samples) if x.loss.signature == execution.loss.signature)
            outcomes.append(self._outcome(execution, next((x.shards[0] for x in alike), None)))
            if outcomes[-1].verdict is Verdict.FAIL:
                return outcomes
        if history.unexamined:
            detail = (
                f"It was not finite at {count(history.unexamined, 'further step')}, which came too "
                "quickly to tell whether the loss scale caused that."
            )
            undecided = Outcome(signature="", test=history.test, verdict=Verdict.INCONCLUSIVE)
            outcomes.append(replace(undecided, detail=detail, was_non_finite=True))
        return outcomes

    def _outcome(self, execution: Execution, harmless: list[np.ndarray] | None) -> Outcome:
        event = ""
        if execution.leaves:
            event = f"At step {execution.step:,} it was not finite in {listing(execution.leaves)}."
        outcome = Outcome(
            signature=execution.loss.signature,
            test=execution.test,
            step=execution.step,
            verdict=Verdict.INCONCLUSIVE,
            detail=event,
            was_non_finite=bool(event),
        )
        if not execution.shards:
            return outcome
        with Guard("check a gradient") as guard, execution.loss.as_recorded():
            report, sentence = self._checked(execution, harmless)
        if guard.error:
            detail = f"{event} It could not be checked: {guard.reason()}.".strip()
            return replace(outcome, detail=detail, hit_own_bug=guard.is_own_bug)
        outcome = replace(outcome, detail=f"{event} {sentence}".strip())
        if report is None:
            return outcome
        is_judged = bool(event) or has_derivative(report)
        return replace(outcome, verdict=report.verdict, report=report, has_derivative=is_judged)

    def _checked(
        self, execution: Execution, harmless: list[np.ndarray] | None
    ) -> tuple[Report | None, str]:
        """The check, if one could be made, and a sentence for the row."""
        loss, devices = execution.loss, iter(sorted(execution.shards))
        if execution.leaves:
            devices = (k for k in devices if not batch.is_finite(loss, execution.shards[k]))
        if (device := next(devices, None)) is None:
            return None, _NOT_REPRODUCED
        inputs = execution.shards[device]
        arguments = loss.arguments(inputs)
        wrt = {loss.paths[k] for k in loss.differentiated}
        options = Options(wrt=wrt.__contains__, seed=self._seed, progress=False)
        problem = pose.check(loss.function, arguments, options, every_float=True)
        if items := self._to_trust(problem):
            options = replace(options, intended=items)
            problem = pose.check(loss.function, arguments, options, every_float=True)
        report, sentence = report_on(loss.function, problem, options, "check"), ""
        if execution.leaves:
            report, sentence = non_finite.explained(report, problem, execution, inputs, harmless)
            sentence = f"{_which_part(execution, device)} {sentence}".strip()
        elif report.verdict is Verdict.INCONCLUSIVE:
            leaf = next(leaf for leaf in report.leaves if leaf.verdict is Verdict.INCONCLUSIVE)
            sentence = f"{leaf.path}: {leaf.detail}"
        # A watch reads `intended` from pyproject.toml, and gives its own advice on that.
        notes = tuple(note for note in report.notes if "intended=" not in note)
        is_shown = execution.leaves or report.verdict is Verdict.FAIL
        witness = witness_of(execution, arguments, options) if is_shown else None
        return replace(report, notes=notes, preface="", witness=witness), sentence

    def _to_trust(self, problem: Problem) -> list[Declaration]:
        """A watch cannot ask what a stop is for. It trusts those, samplers and declared rules."""
        items: dict[Declaration, None] = {}
        for departure in intended.departures(problem.program.pruned) if problem.program else ():
            if rule_kind(departure.site):
                declared = [x for owner in departure.owners for x in self._declared_as(owner)]
                if not declared:
                    continue
                self.trusted_items.update(declared)
                items[intended.RuleAt(departure.owners[0])] = None
            else:
                items[intended.ALL_STOPS if departure.is_stop else departure.name] = None
            self._trusted[str(departure)] = None
        return list(items)


def _which_part(execution: Execution, device: int) -> str:
    """A sentence on whose arguments these are, if the gradient is taken for several at once."""
    example, has_devices = execution.summary.example, execution.loss.devices > 1
    parts = [f"example {example} of the `vmap`"] * (example is not None)
    parts += [f"device {device}"] * has_devices
    return f"The arguments are those of {' on '.join(parts)}." if parts else ""
