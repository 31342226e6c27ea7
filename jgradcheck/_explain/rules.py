"""What a report says about a rule that was checked alone."""

import math

from jgradcheck._findings import LOSSES, Fault
from jgradcheck._measure.rules import Inspection
from jgradcheck._program.suspects import Suspect
from jgradcheck._report.phrases import ratio
from jgradcheck._report.results import Culprit, RuleResult


def rule_result(found: Inspection) -> RuleResult:
    suspect, result = found.suspect, found.result()
    line, call = suspect.definition, suspect.call
    return RuleResult(
        name=line.name,
        kind=suspect.kind or "",
        file=line.file,
        line=line.line,
        call_site=str(call) if call else None,
        verdict=result.verdict,
        error=result.error,
        sensitivity=result.sensitivity,
    )


def fault(found: Inspection) -> str:
    """What is wrong with a rule, as the predicate of a sentence."""
    judged = found.worst_operand
    finding, order = judged.decision.finding, judged.stage.options.order
    if finding.reason is Fault.FORWARD_DIFFERS:
        return "returns a value that differs from the function's own"
    derivative = "derivative" if order == 1 else f"derivative of order {order}"
    size = f"off by {ratio(finding.error)}" if math.isfinite(finding.error) else "not finite"
    rounded = finding.reason in LOSSES
    path = judged.stage.problem.paths[judged.leaf]
    return f"gives a {derivative} for {path} that is {size}" + " in its own dtype" * rounded


def culprit(found: Inspection) -> Culprit:
    suspect = found.suspect
    if suspect.kind:
        return named(suspect, f"Checked alone, its {suspect.kind} rule {fault(found)}.")
    operation = suspect.definition.name.lstrip("_")
    return named(suspect, f"Checked alone, the built-in rule of `{operation}` {fault(found)}.")


def named(suspect: Suspect, why: str) -> Culprit:
    """A custom rule by its definition, and a built-in one by the user's line that calls it."""
    call = suspect.call
    line = suspect.definition if suspect.kind else call or suspect.definition
    call_site = str(call) if call else None
    return Culprit(name=line.name, file=line.file, line=line.line, call_site=call_site, why=why)
