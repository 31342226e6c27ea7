"""Who did it? Suspects are tried in turn, and each is named only on evidence of its own."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax

from jgradcheck._explain import rules
from jgradcheck._explain.losses import imprecise_rules, out_of_range
from jgradcheck._judge.findings import GAPS, LOSSES, Fault
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.rules import Inspection, Inspector, by_definition, innermost, outermost
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._problem.intended import Departure
from jgradcheck._program.analyses import forensics
from jgradcheck._program.analyses.authors import registered_by
from jgradcheck._program.analyses.forensics import Place
from jgradcheck._program.analyses.suspects import Suspect, is_composite, is_rule, reached
from jgradcheck._program.core import source
from jgradcheck._program.core.trace import Flat
from jgradcheck._program.core.walk import Site, union
from jgradcheck._program.transforms import variants
from jgradcheck._program.transforms.cut import can_cut
from jgradcheck._report.results import Culprit, Verdict
from jgradcheck._runtime.errors import Attempt

T = TypeVar("T")

_TIE_BREAK = 16  # Unit roundoffs: a move that survives the rounding of a few operations.
_MOST_SUSPECTS = 128  # Are checked alone. Each takes up to a second, for its traces.
_BUDGETS = 4  # A culprit is worth more than an entry, so it gets this many times their budget.
_EVALUATIONS_PER_TRIAL = 32  # About what a check of the function without a stop or a rule takes.

_NAN_ORIGIN = "The NaN or infinity that reaches the gradient is born in this line, at {}."
_UNDERFLOW = "The derivative of this line underflows or stalls, at {}."
_STOP = "The path is cut here, at {}. Without it, the gradient is right."
_HELD_STOP = "The path is cut here, at {}. If its result is taken as constant, the rest is right."
_IN_PLACE = "Without its {} rule the gradient is right, though the rule did not fail alone."
_SUPPLIED = "The derivative under test comes from `{}` at {}."
_TIE = (
    "This line is exactly at a tie, at {}. The function is smooth, but the slopes that autodiff "
    "picks at ties do not add up to its derivative."
)


def find(
    leaves: Sequence[Judged], inspector: Inspector, notes: list[str], deliberate: list[str]
) -> list[Culprit]:
    """The culprits of the leaves that failed.

    If the search breaks down, `notes` says so. `deliberate` gains the names by which `intended`
    would trust those that may well be meant.
    """
    subcheck, failed = leaves[0].subcheck, dict[int, Judged]()
    count = len(subcheck.base.xs)
    for judged in leaves:
        reason = judged.finding.reason
        if isinstance(reason, Fault) and reason is not Fault.REFERENCE_DIFFERS:
            # Trouble with a higher order's seed casts suspicion on all of the user's leaves.
            failed |= dict.fromkeys([judged.leaf] if judged.leaf < count else range(count), judged)
    found: list[Culprit] = []
    if failed and (author := subcheck.base.claim.author) is not None:
        subcheck, by_autodiff = _failures_of_autodiff(subcheck, failed, inspector)
        if failed.keys() - by_autodiff.keys():
            why = _SUPPLIED.format(author.name, author)
            name, file, line = author.name, author.file, author.line
            found.append(Culprit(name=name, file=file, line=line, call_site=None, why=why))
        failed = by_autodiff
    if not failed or subcheck.base.program is None:
        return found
    inquiry = _Inquiry(subcheck, failed, inspector)
    with Attempt("find a culprit") as attempt:  # The verdicts stand without one.
        found.extend(inquiry.culprits())
    if attempt.error:
        notes.append(f"The search for a culprit stopped at {attempt.error!r:.200}.")
    deliberate += inquiry.deliberate
    if not inquiry.complete:
        notes.append(
            "The search for culprits ran out of its budget, so some suspects were not tried. "
            "Check a smaller part of the function, or run `audit` for every rule."
        )
    return found


def _failures_of_autodiff(
    subcheck: Subcheck, leaves: Iterable[int], inspector: Inspector
) -> tuple[Subcheck, dict[int, Judged]]:
    """A supplied derivative may be wrong because it calls autodiff on a wrong rule."""
    if subcheck.base.program is not None:
        with Attempt("check autodiff of the function"):
            autodiff = subcheck.of_copy(subcheck.base.program)
            each = (inspector.decide(autodiff, leaf) for leaf in leaves)
            return autodiff, {j.leaf: j for j in each if j.verdict is Verdict.FAIL}
    return subcheck, {}


class _Inquiry:
    """Holds the failed leaves that no culprit accounts for yet: the open ones."""

    def __init__(self, subcheck: Subcheck, failed: dict[int, Judged], inspector: Inspector) -> None:
        assert subcheck.base.program is not None
        self.subcheck, self.program, self.inspector = subcheck, subcheck.base.program, inspector
        self.open = failed
        self.complete, self._out_of_evaluations = True, False
        self.deliberate: list[str] = []
        self._last_suspect = len(inspector.done) + _MOST_SUSPECTS
        self._last_evaluation = subcheck.meter.evaluations + _BUDGETS * subcheck.affordable

    def _open_for(self, *reasons: Fault) -> list[int]:
        return [i for i, judged in self.open.items() if judged.finding.reason in reasons]

    def _close(self, mask: int) -> None:
        self.open = {i: judged for i, judged in self.open.items() if not mask >> i & 1}

    def culprits(self) -> Iterator[Culprit]:
        yield from self._imprecise_rules()
        # The user's own rules and opaque kernels come first, since libraries' are rarely at fault.
        on_path = [s for s in self.inspector.rules if union(s.masks) & _mask(self._wrong())]
        likely = [s for s in on_path if not s.definition.installed or s.irreplaceable]
        faulty = self._faulty(likely, on_path)
        base = self.subcheck.base
        if base.values.is_surrogate:
            faulty = [found for found in faulty if not found.suspect.quantises] or faulty
            if (
                not base.values.is_linear
            ):  # Some rule or stop is meant to differ: a second is a guess.
                named = innermost(faulty)
                yield from rules.culprits(named[0], self.inspector) if len(named) == 1 else []
                return
        plainly_wrong, gaps = [x for x in faulty if x.plainly_wrong], self._open_for(*GAPS)
        yield from self._convict(plainly_wrong)
        convicted = [leaf for leaf in gaps if leaf not in self.open]
        yield from self._name(*self._out_of_range(finite=False), _NAN_ORIGIN)
        yield from self._name(*self._out_of_range(finite=True), _UNDERFLOW)
        yield from self._name(*self._stops(), _STOP)
        unexplained = [*convicted, *self._open_for(*GAPS)]
        yield from self._name(*self._held_stops(plainly_wrong, unexplained), _HELD_STOP)
        yield from self._name(*self._ties(), _TIE)
        yield from self._convict(faulty)
        yield from self._wrong_in_place(likely)
        if leaves := self._wrong():
            others = reached(self.program, leaves, lambda site: is_rule(site) or is_composite(site))
            tried = {suspect.site for suspect in likely}
            untried = [suspect for suspect in others if suspect.site not in tried]
            yield from self._convict(self._faulty(untried, others))

    def _wrong(self) -> list[int]:
        """The open leaves that are wrong in exact arithmetic too."""
        return sorted(self.open.keys() - set(self._open_for(*LOSSES)))

    def _imprecise_rules(self) -> Iterator[Culprit]:
        lossy = self._open_for(*LOSSES)
        for leaf in lossy:
            found = imprecise_rules(self.open[leaf], self.inspector) if leaf in self.open else ()
            for suspect, why in found:
                yield rules.named(suspect, why)
                self._close(union(suspect.masks) & _mask(lossy))

    def _faulty(self, suspects: Sequence[Suspect], others: Sequence[Suspect]) -> list[Inspection]:
        """The faulty suspects, and the faulty `others` inside them. A sound rule hides its own."""
        found: list[Inspection] = []
        pending = outermost(suspects)
        while pending:
            wrong: list[Inspection] = []
            for inspection in self.inspector.each(self._worth_trying(pending, wrong), pending):
                wrong += [inspection] if inspection.verdict is Verdict.FAIL else []
            found += wrong
            pending = outermost([s for s in others if any(x.suspect.contains(s) for x in wrong)])
        return found

    def _worth_trying(
        self, suspects: Sequence[Suspect], wrong: Sequence[Inspection]
    ) -> Iterator[Suspect]:
        """One call of each rule and then the others, while `wrong` grows with the findings.

        A call is passed over if its rule is already convicted for all the leaves behind it.
        """
        for suspect in dict.fromkeys([*self.inspector.likeliest(suspects), *suspects]):
            alike = [x for x in wrong if x.suspect.definition == suspect.definition]
            explained = union([x.affected for x in alike if x.plainly_wrong])
            if suspect in self.inspector.done:
                yield suspect
            elif explained and not union(suspect.masks) & _mask(self.open) & ~explained:
                continue
            elif len(self.inspector.done) < self._last_suspect:
                yield suspect
            else:
                self.complete = False

    def _convict(self, faulty: Sequence[Inspection]) -> Iterator[Culprit]:
        """Name the innermost of the faulty rules that bear on an open leaf."""
        guilty = [found for found in faulty if found.affected & _mask(self.open)]
        inside = [x for x in faulty if any(y.suspect.contains(x.suspect) for y in guilty)]
        for found in innermost([*guilty, *inside]):
            yield from rules.culprits(found, self.inspector)
            self.deliberate += rules.declarable([found.suspect])
        self._close(union([found.affected for found in guilty]))

    def _name(self, places: Sequence[Place], leaves: Sequence[int], why: str) -> Iterator[Culprit]:
        for place in (place for place in places if place.line.line):  # Some have no source.
            line, caller = place.line, str(place.caller) if place.caller else None
            yield Culprit(
                name=line.name,
                file=line.file,
                line=line.line,
                call_site=caller,
                why=why.format(place.operation),
            )
            self._close(_mask(leaves))

    def _out_of_range(self, *, finite: bool) -> tuple[list[Place], list[int]]:
        errors = {leaf: judged.finding.error for leaf, judged in self.open.items()}
        infinite = [leaf for leaf, error in errors.items() if math.isinf(error)]
        leaves = self._open_for(Fault.LOST_IN_DTYPE) if finite else infinite
        return out_of_range(self.subcheck, leaves, finite=finite), leaves

    def _stops(self) -> tuple[list[Place], list[int]]:
        stops = forensics.stops(self.program, self._open_for(*GAPS))
        # The user's own stops first: a library's may be needed for the gradient to exist at all.
        own = {place: sites for place, sites in stops.items() if "(in " not in place.operation}
        places, mended = self._mended_by_removing(own)
        if not places and own != stops:
            places, mended = self._mended_by_removing(stops)
        self.deliberate += rules.names_for_intended(site for p in places for site in stops[p])
        return places, mended

    def _held_stops(
        self, faulty: Sequence[Inspection], leaves: Sequence[int]
    ) -> tuple[list[Place], list[int]]:
        """Removing a stop proves nothing beside a faulty rule, or after a loop with no gradient."""
        found = forensics.stops(self.program, leaves).items()
        stops = {place: set(filter(Departure.at, sites)) for place, sites in found}
        stops = {place: sites for place, sites in stops.items() if sites}
        wrong = {inspection.suspect.definition for inspection in faulty}
        calls = outermost([s for s in self.inspector.rules if s.definition in wrong])
        trusted = {suspect.site for suspect in calls if can_cut(suspect.site)}

        def holding(sites: set[Site]) -> Flat:
            return variants.trusting(self.program, self.subcheck.base.xs, trusted | sites)

        if stops and trusted:
            explained = self._passing(holding(set()), leaves)
            leaves = [leaf for leaf in leaves if leaf not in explained]
        places, mended = self._mended_by(holding, stops, leaves)
        self.deliberate += rules.names_for_intended(site for p in places for site in stops[p])
        return places, mended

    def _wrong_in_place(self, suspects: Sequence[Suspect]) -> Iterator[Culprit]:
        """A rule that clips is right alone, and wrong for the cotangent that it really gets."""
        calls = by_definition(
            [suspect for suspect in outermost(suspects) if not suspect.irreplaceable]
        )
        groups = {group[0]: {suspect.site for suspect in group} for group in calls}
        needed, mended = self._mended_by_removing(groups)
        yield from (rules.named(suspect, _IN_PLACE.format(suspect.kind)) for suspect in needed)
        self.deliberate += rules.declarable(needed)
        self._close(_mask(mended))

    def _mended_by_removing(self, groups: Mapping[T, set[Site]]) -> tuple[list[T], list[int]]:
        return self._mended_by(partial(variants.plain, self.program), groups, self._open_for(*GAPS))

    def _mended_by(
        self,
        edit: Callable[[set[Site]], Flat],
        groups: Mapping[T, set[Site]],
        leaves: Sequence[int],
    ) -> tuple[list[T], list[int]]:
        """The groups of equations that must be edited for some leaves to pass, and those leaves."""

        def passing(edited: Sequence[T], leaves: Sequence[int]) -> list[int]:
            return self._passing(edit(set().union(*(groups[key] for key in edited))), leaves)

        def is_needed(key: T) -> bool:
            rest = [other for other in groups if other != key]
            return not rest or passing(rest, mended) != mended

        mended = passing(list(groups), leaves) if groups and leaves else []
        needed = list(filter(is_needed, groups)) if mended else []
        # A trial that was not made shows nothing, so nothing is named on the strength of it.
        return ([], []) if self._out_of_evaluations else (needed, mended)

    def _passing(self, variant: Flat, leaves: Sequence[int]) -> list[int]:
        """Those of some leaves that pass in an edited copy of the function."""
        if self.subcheck.meter.evaluations >= self._last_evaluation:
            self._out_of_evaluations, self.complete = True, False
            return []
        self.subcheck.meter.expect(_EVALUATIONS_PER_TRIAL + 2 * len(leaves))
        options = replace(self.subcheck.options, exhaustive=False, max_rounding=math.inf)
        # What was taken out may have guarded something that has no derivative.
        with Attempt("check an edited copy of the function"):
            copy = self.subcheck.of_copy(variant, options)
            return [i for i in leaves if self.inspector.decide(copy, i).verdict is Verdict.PASS]
        return []

    def _ties(self) -> tuple[list[Place], list[int]]:
        groups = {i: self.open[i].group for i in self._open_for(*GAPS)}
        leaves = [i for i, group in groups.items() if group and i in group.evaluator.discontinuous]
        if not leaves:
            return [], []
        own, xs = self.subcheck.evaluators.own, self.subcheck.base.xs
        *_, near = own.neighbours(_TIE_BREAK * own.working_roundoff, 3)
        return forensics.ties(self.program, leaves, xs, near[: len(xs)]), leaves


def _mask(leaves: Iterable[int]) -> int:
    return union([1 << leaf for leaf in leaves])


def untraced_culprit(fn: object) -> list[Culprit]:
    """The function itself, if it is a custom rule and there is no trace to look into."""
    if not isinstance(fn, jax.custom_vjp | jax.custom_jvp):
        return []
    line = source.defined_at(fn)
    why = f"The function is itself a {type(fn).__name__} rule."
    if (derivative := registered_by(fn)) and not (at := source.defined_at(derivative)).in_jax:
        why += f" Its derivative is `{at.name}` at {at}."
    return [Culprit(name=line.name, file=line.file, line=line.line, call_site=None, why=why)]
