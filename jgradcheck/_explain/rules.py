"""What a report says about a rule that was checked alone."""

import math
from collections.abc import Iterable
from dataclasses import replace

from jgradcheck._explain.conventions import convention
from jgradcheck._judge.findings import LOSSES, Fault
from jgradcheck._measure.rules import Inspection, Inspector, innermost, worst_of
from jgradcheck._problem.intended import Departure
from jgradcheck._program.analyses.authors import batching_rules
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.core.walk import Site
from jgradcheck._report.phrases import ratio
from jgradcheck._report.results import Culprit, RuleResult, Verdict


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
    judged = worst_of(found.operands)
    finding, order = judged.finding, judged.subcheck.options.order
    if finding.reason is Fault.FORWARD_DIFFERS and not found.suspect.kind:
        return "does not match the operation"  # Perhaps only in entries that it leaves undefined.
    if finding.reason is Fault.FORWARD_DIFFERS:
        return "returns a value that differs from the function's own"
    derivative = "derivative" if order == 1 else f"derivative of order {order}"
    size = f"off by {ratio(finding.error)}" if math.isfinite(finding.error) else "not finite"
    rounded = finding.reason in LOSSES
    path = judged.subcheck.problem.paths[judged.leaf]
    return f"gives a {derivative} for {path} that is {size}" + " in its own dtype" * rounded


def culprits(found: Inspection, inspector: Inspector) -> list[Culprit]:
    """A faulty rule, or the rules that its derivative calls if the fault is theirs."""
    inner = _rules_of_derivative(found, inspector)
    return [named(each.suspect, evidence(each, inspector)) for each in inner or [found]]


def evidence(found: Inspection, inspector: Inspector) -> str:
    suspect = found.suspect
    operation = suspect.definition.name.lstrip("_")
    rule = f"the built-in rule of `{operation}`"
    if suspect.is_custom:
        rule = f"its {suspect.kind or 'derivative'} rule"
    return f"Checked alone, {rule} {fault(found)}. {convention(found, inspector)}".strip()


def _rules_of_derivative(found: Inspection, inspector: Inspector) -> list[Inspection]:
    """The faulty rules inside a rule's backward or JVP function, which only higher orders use."""
    failed = [j.subcheck for j in found.operands if j.verdict is Verdict.FAIL]
    subcheck = min(failed, key=lambda subcheck: subcheck.options.order)
    if subcheck.options.order == 1:
        return []
    options = replace(inspector.options, order=1)
    inside = Inspector(subcheck.problem, options, inspector.meter, inspector.decide)
    others = [s for s in inside.rules if s.definition != found.suspect.definition]
    return innermost(inside.inspect(others))


def named(suspect: Suspect, why: str) -> Culprit:
    """A custom rule by its definition, and a built-in one by the user's line that calls it."""
    call = suspect.call
    line = suspect.definition if suspect.is_custom else call or suspect.definition
    if (derivative := suspect.derivative) is not None:
        why += f" Its {suspect.derivative_role} function is `{derivative.name}` at {derivative}."
        for rule in batching_rules(suspect.site):
            why += f" Here it runs under vmap, through the batching rule `{rule.name}` at {rule}."
    call_site = str(call) if call else None
    return Culprit(name=line.name, file=line.file, line=line.line, call_site=call_site, why=why)


def declarable(suspects: Iterable[Suspect]) -> list[str]:
    """The names of the rules that look deliberate: identities, quantisers and samplers."""
    likely = (s.site for s in suspects if s.kind and (s.is_identity or s.quantises or s.samples))
    return names_for_intended(likely)


def names_for_intended(sites: Iterable[Site]) -> list[str]:
    return sorted({departure.name for departure in map(Departure.at, sites) if departure})
