"""What a report says about a rule that was checked alone."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from jgradcheck._explain import origins
from jgradcheck._explain.conventions import convention
from jgradcheck._explain.entry import quote
from jgradcheck._judge.findings import GAPS, LOSSES, Fault
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.rules import Inspection, Inspector, worst_of
from jgradcheck._measure.search import EntrySearch
from jgradcheck._problem.intended import Departure
from jgradcheck._program.analyses.authors import batching_rules
from jgradcheck._program.analyses.forensics import Place, kernel_of
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.walk import Site
from jgradcheck._report import figures, phrases
from jgradcheck._report.results import Culprit, RuleResult, Verdict
from jgradcheck._runtime.errors import Attempt

# The search for a rule's worst entry holds its results at every step on the host. Up to this many
# entries, in an operand or in the results, it adds only a fraction of a second.
_MAX_ENTRIES_SEARCHED = 2**16

# A faulty rule is described once for each leaf that depends on it, and need be searched only once.
_worst_errors: WeakKeyDictionary[Judged, tuple[str, str]] = WeakKeyDictionary()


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
    if judged not in _worst_errors:
        _worst_errors[judged] = _worst_error(judged)
    path, size = _worst_errors[judged]
    rounded = finding.reason in LOSSES
    return f"gives a {derivative} for {path} that is {size}" + " in its own dtype" * rounded


def _worst_error(judged: Judged) -> tuple[str, str]:
    """The entry of a rule's operand that is most wrong, and its error in words.

    The judge's own figure is for random directions and cotangents, so the user cannot reproduce it.
    We quote it only where no entry can be named, or where the search would take too long.
    """
    path, error, group = (
        judged.subcheck.problem.paths[judged.leaf],
        judged.finding.error,
        judged.group,
    )
    if not math.isfinite(error):
        return path, "not finite"
    if judged.finding.reason in GAPS and group and judged.locate and _is_small(group):
        with Attempt("find the worst entry of a rule's operand"):
            at = judged.locate()
            position = EntrySearch(group, at).widest_gap() if at.entry is None else at.entry
            found = quote(judged, at, position or 0).fields
            size = figures.error_of(found["analytic"], found["numeric"], found["uncertainty"])
            if size and found.get("entry_shows_fault", True):
                seed = phrases.for_cotangent(found.get("cotangent", 1), judged.subcheck.mode)
                return phrases.indexed(path, found["index"]), size + seed
    return path, f"{figures.off_by(error)} overall"


def _is_small(group: Group) -> bool:
    return max(group.x.size, group.evaluator.outputs.size) <= _MAX_ENTRIES_SEARCHED


def culprits(found: Inspection, inspector: Inspector) -> list[Culprit]:
    """The culprit for a faulty rule, or for the rules that its derivative calls if they fail."""
    inner = _rules_of_derivative(found, inspector)
    return [named(each.suspect, evidence(each, inspector)) for each in inner or [found]]


def evidence(found: Inspection, inspector: Inspector) -> str:
    """The sentences that say how a rule fails when it is checked alone."""
    suspect = found.suspect
    operation = suspect.definition.name.lstrip("_")
    rule = f"the built-in rule of `{operation}`"
    if suspect.is_custom:
        rule = f"its {suspect.kind or 'derivative'} rule"
    more = convention(found, inspector) or _nan_origin(found)
    return f"Checked alone, {rule} {fault(found)}. {more}".strip()


def _nan_origin(found: Inspection) -> str:
    """A sentence on where in a custom rule its NaN originates. Empty if it has none."""
    judged, suspect = worst_of(found.operands), found.suspect
    if suspect.kind and not suspect.definition.in_jax and math.isinf(judged.finding.error):
        with Attempt("find where the NaN of a rule originates"):
            for place in origins.out_of_range(judged.subcheck, [judged.leaf], finite=False):
                return f"The NaN or infinity originates {origins.within_rule(place, suspect)}."
    return ""


def _rules_of_derivative(found: Inspection, inspector: Inspector) -> list[Inspection]:
    """The faulty rules inside a rule's backward or JVP function, which only higher orders use."""
    failed = [j.subcheck for j in found.operands if j.verdict is Verdict.FAIL]
    subcheck = min(failed, key=lambda subcheck: subcheck.options.order)
    if subcheck.options.order == 1:
        return []
    options = replace(inspector.options, order=1)
    inside = Inspector(subcheck.problem, options, inspector.meter, inspector.judge_leaf)
    others = [s for s in inside.rules if s.definition != found.suspect.definition]
    return innermost(inside.inspect(others))


def named(suspect: Suspect, why: str) -> Culprit:
    """A culprit at the definition of a custom rule, or at the line that calls a built-in one."""
    call = suspect.call
    line = suspect.definition if suspect.is_custom else call or suspect.definition
    if (derivative := suspect.derivative) is not None:
        why += f" Its {suspect.derivative_role} function is `{derivative.name}` at {derivative}."
        for rule in batching_rules(suspect.site):
            why += f" Here it runs under vmap, through the batching rule `{rule.name}` at {rule}."
    for kernel in _kernels_of_derivative(suspect):
        if f"`{kernel.name}` at {kernel}" not in why:
            why += f" Its derivative runs the kernel `{kernel.name}` at {kernel}."
    call_site = str(call) if call else None
    return Culprit(name=line.name, file=line.file, line=line.line, call_site=call_site, why=why)


def _kernels_of_derivative(suspect: Suspect) -> list[Line]:
    """The Pallas kernels that a custom rule's derivative runs, and its function does not."""
    if suspect.kind and not suspect.definition.in_jax:
        with Attempt("trace the derivative of a rule"):
            of_function = set(map(kernel_of, suspect.inner))
            kernels = dict.fromkeys(map(kernel_of, suspect.derivative_sites()))
            return [kernel for kernel in kernels if kernel and kernel not in of_function]
    return []


def at_line(place: Place, why: str) -> Culprit:
    """A culprit that is one line of the user's code."""
    line, caller = place.line, str(place.caller) if place.caller else None
    return Culprit(name=line.name, file=line.file, line=line.line, call_site=caller, why=why)


def declarable(suspects: Iterable[Suspect]) -> list[str]:
    """The names of the rules that look deliberate: identities, quantisers and samplers."""
    likely = (s.site for s in suspects if s.kind and (s.is_identity or s.quantises or s.samples))
    return names_for_intended(likely)


def names_for_intended(sites: Iterable[Site]) -> list[str]:
    return sorted({departure.name for departure in map(Departure.at, sites) if departure})


def innermost(inspections: Sequence[Inspection]) -> list[Inspection]:
    """The faulty ones that have no faulty one inside them."""
    faulty = [found for found in inspections if found.verdict is Verdict.FAIL]
    return [a for a in faulty if not any(a.suspect.contains(b.suspect) for b in faulty)]
