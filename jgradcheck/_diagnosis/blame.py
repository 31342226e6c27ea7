"""Who did it? Suspects are tried in turn, and each is named only on evidence of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import numpy as np

from jgradcheck._diagnosis.rules import Inspection, Inspector, innermost
from jgradcheck._program import forensics, source
from jgradcheck._program.forensics import Place
from jgradcheck._program.suspects import Suspect, is_composite, is_rule, reached
from jgradcheck._program.walk import union
from jgradcheck._report.results import Cause, Culprit, Verdict
from jgradcheck._study.finding import Finding
from jgradcheck._study.routes import Routes
from jgradcheck._subject import Subject

# (subject, leaves) -> the leaves whose derivative disagrees with differences.
Mismatches = Callable[[Subject, Sequence[int]], set[int]]

_TIE_BREAK = 16  # Unit roundoffs: a move that survives the rounding of a few operations.


@dataclass
class Blame:
    """The culprits, and the leaves that each accounts for.

    Attributes:
        culprits: In the order found.
        convicted: For each leaf that a culprit accounts for, the rule's inspection if it is a rule.
    """

    culprits: list[Culprit] = field(default_factory=list)
    convicted: dict[int, Inspection | None] = field(default_factory=dict)


def blame(
    routes: Routes,
    findings: Mapping[int, Finding],
    inspector: Inspector,
    mismatches: Mismatches,
) -> Blame:
    """Look for culprits of `findings`, which are those that are wrong or in doubt."""
    subject, result = inspector.subject, Blame()
    if subject.program is None:
        return result

    def open_cases(accused: Callable[[Finding], bool]) -> list[int]:
        return [i for i, f in findings.items() if i not in result.convicted and accused(f)]

    def convict(inspections: list[Inspection]) -> None:
        for found in inspections:
            result.culprits.append(found.culprit())
            result.convicted |= {i: found for i in findings if found.spoils >> i & 1}

    def name(places: Sequence[Place], leaves: Sequence[int], why: str) -> None:
        for place in places:
            line, caller = place.line, str(place.caller) if place.caller else None
            where = {"name": line.name, "file": line.file, "line": line.line, "call_site": caller}
            result.culprits.append(Culprit(**where, why=why.format(place.operation)))  # type: ignore[arg-type]
            result.convicted |= dict.fromkeys(leaves)

    # The user's own rules and opaque kernels come first, since libraries' are rarely at fault.
    rules = reached(subject.program, list(findings), is_rule)
    likely = [s for s in rules if not s.definition.installed or s.opaque]
    faulty = _faulty(inspector, likely, rules)
    if subject.surrogate is not None:
        faulty = [found for found in faulty if not found.suspect.quantises] or faulty
        if not subject.linearised:  # Some rule or stop is meant to differ: a second is a guess.
            convict(faulty if len(faulty) == 1 else [])
            return result
    convict(faulty)

    if leaves := open_cases(lambda f: f.cause is Cause.NON_FINITE or np.isinf(f.error)):
        name(
            _births(routes, leaves),
            leaves,
            "A NaN or infinity is born in the derivative of this line, at its {}.",
        )
    if leaves := open_cases(lambda f: f.mismatch and f.cause is None):
        places, mended = _stops(subject, leaves, mismatches)
        name(places, mended, "{} cuts the path here. Without it, the gradient is right.")
    if leaves := [i for i in open_cases(lambda f: f.mismatch) if _is_unsteady(findings[i], i)]:
        why = (
            "{} is exactly at a tie here. The function is smooth, but the slopes that autodiff "
            "picks at ties do not add up to its derivative."
        )
        near = _near(routes)[: len(subject.xs)]
        name(forensics.ties(subject.program, leaves, subject.xs, near), leaves, why)
    if leaves := open_cases(lambda f: f.mismatch):
        others = reached(subject.program, leaves, lambda site: is_rule(site) or is_composite(site))
        convict(_faulty(inspector, [s for s in others if s not in likely], others))
    return result


def _faulty(
    inspector: Inspector, suspects: Sequence[Suspect], all_rules: Sequence[Suspect]
) -> list[Inspection]:
    """The innermost faulty suspects. A rule inside a sound one is overridden, so it is harmless."""
    found: list[Inspection] = []
    sound: list[Suspect] = []
    pending = list(suspects)
    while pending:
        outer = [s for s in pending if not any(other.contains(s) for other in pending)]
        wrong = [x for x in inspector.inspect(outer) if x.verdict is Verdict.FAIL]
        sound += [s for s in outer if s in inspector.done and inspector.done[s] not in wrong]
        found += wrong
        inside = [s for s in all_rules if any(x.suspect.contains(s) for x in wrong)]
        pending = [
            s
            for s in dict.fromkeys(pending + inside)
            if s not in outer and not any(other.contains(s) for other in sound)
        ]
    # A gap that rounded constants might explain convicts only the user's rule, and only if no
    # plainly wrong one accounts for the failure.
    plain = [x for x in found if x.plain]
    explained = union([x.spoils for x in plain])
    slight = [x for x in found if not x.plain and not x.suspect.definition.installed]
    named = innermost(plain + [x for x in slight if x.spoils & ~explained])
    # An inner rule's leaves are those of the primal body, which may be fewer than the outer rule's.
    return [
        replace(
            x, spoils=union([y.spoils for y in found if y is x or y.suspect.contains(x.suspect)])
        )
        for x in named
    ]


def _births(routes: Routes, leaves: Sequence[int]) -> list[Place]:
    if routes.traces is None:
        return []
    own, setting = routes.own, routes.setting
    dtypes, count = [y.dtype for y in setting.outputs.arrays], len(setting.outputs.arrays)
    if own.reverse:
        seeds, outputs = (
            setting.outputs.cotangents(own.weights, dtypes),
            [count + i for i in leaves],
        )
    else:
        moves = {leaf: own.plain_direction(leaf) for leaf in leaves}
        seeds = own.evaluator.spread(moves, [x.dtype for x in setting.xs])  # type: ignore[assignment]
        outputs = list(range(count, 2 * count))
    return forensics.births(routes.traces.derivative, [*setting.xs, *seeds], len(seeds), outputs)


def _stops(
    subject: Subject, leaves: Sequence[int], mismatches: Mismatches
) -> tuple[list[Place], list[int]]:
    """The stops that must all go for some of `leaves` to come right, and those leaves."""
    program = subject.program
    assert program is not None
    stops = forensics.stops(program, leaves)

    def still_wrong(removed: Sequence[Place], among: Sequence[int]) -> set[int]:
        opened = forensics.without_stops(program, set().union(*(stops[p] for p in removed)))
        try:
            return mismatches(replace(subject, fn=opened, generic=False), among)
        except Exception:  # A stop was guarding something that has no derivative.
            return set(among)

    # The user's own stops first: a library's may be needed for the gradient to exist at all.
    own = [place for place in stops if "(in " not in place.operation]
    for places in dict.fromkeys(map(tuple, (own, stops))):
        if places and (mended := sorted(set(leaves) - still_wrong(places, leaves))):
            needed = [
                place
                for place in places
                if len(places) == 1 or still_wrong([p for p in places if p != place], mended)
            ]
            return needed, mended
    return [], []


def _is_unsteady(finding: Finding, leaf: int) -> bool:
    return finding.bench is not None and finding.cause is None and leaf in finding.bench.unsteady


def _near(routes: Routes) -> list[jax.Array]:
    step = _TIE_BREAK * max(path.working for path in routes.own.evaluator.paths)
    *_, point = routes.own.neighbours(step, 3)
    return point


def untraced_culprit(fn: object) -> list[Culprit]:
    """The function itself, if it is a custom rule and there is no trace to look into."""
    if not isinstance(fn, jax.custom_vjp | jax.custom_jvp):
        return []
    line = source.defined_at(fn)
    why = f"The function is itself a {type(fn).__name__} rule."
    return [Culprit(name=line.name, file=line.file, line=line.line, call_site=None, why=why)]
