"""Find the rule or line that made a gradient wrong.

There are several kinds of cause: a faulty rule, a NaN, a `stop_gradient`, a tie, and one of JAX's
own operations. This module tries them in turn, the likeliest first, until every failed leaf has a
culprit. A culprit is named only on evidence: it fails when it is checked alone (`alone.py`), the
function passes without it (`experiments.py`), or a NaN is traced back to it (`origins.py`).
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax

from jgradcheck._explain import origins, rules, supplied_culprits
from jgradcheck._explain.alone import RuleSearch
from jgradcheck._explain.experiments import Experiments
from jgradcheck._explain.losses import imprecise_rules
from jgradcheck._judge.findings import GAPS, LOSSES, Fault
from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.leaf import of_autodiff
from jgradcheck._measure.rules import (
    Inspection,
    Inspector,
    worst_of,
)
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._numerics.arrays import close
from jgradcheck._problem.intended import Departure
from jgradcheck._program.analyses import forensics
from jgradcheck._program.analyses.authors import registered_by
from jgradcheck._program.analyses.forensics import Place
from jgradcheck._program.analyses.suspects import (
    Suspect,
    by_definition,
    is_composite,
    is_rule,
    outermost,
    reached,
)
from jgradcheck._program.core import source
from jgradcheck._program.core.trace import Flat
from jgradcheck._program.core.walk import Site, union
from jgradcheck._program.transforms import variants
from jgradcheck._program.transforms.cut import can_cut
from jgradcheck._report.results import Culprit, Verdict
from jgradcheck._runtime.errors import Attempt

T = TypeVar("T")

# To break ties we move the point by this many unit roundoffs, so that the move survives the
# rounding of a few operations.
_TIE_BREAK = 16

_WHERE_DOES_NOT_HELP = " Masking its result with `where` does not help: make its input safe."
_NAN_IN_RULE = "The NaN or infinity that reaches the gradient originates in its {} rule, {}."
_STOP = "The path is cut here, at {}. Without it, the gradient is right."
_HELD_STOP = "The path is cut here, at {}. If its result is taken as constant, the rest is right."
_IN_PLACE = "Without its {} rule the gradient is right, though the rule did not fail alone."
_WRONG_IN_JAX = "Checked alone, JAX's own derivative of {} is wrong for the operands of this call."
_LOST_BY_JAX = "Checked alone, JAX's own derivative of {} is lost in the dtype of this call."
_TIE = (
    "This line is exactly at a tie, at {}. The function is smooth, but the slopes that autodiff "
    "picks at ties do not add up to its derivative."
)


def find(
    leaves: Sequence[Judged], inspector: Inspector, notes: list[str], deliberate: list[str]
) -> list[Culprit]:
    """The culprits of the leaves that failed.

    If the search is cut short, a sentence about that is appended to `notes`. If a culprit looks
    deliberate, the name that `intended` takes for it is appended to `deliberate`.
    """
    subcheck, failed = leaves[0].subcheck, dict[int, Judged]()
    count = len(subcheck.base.xs)
    for judged in leaves:
        reason = judged.finding.reason
        if isinstance(reason, Fault) and reason is not Fault.REFERENCE_DIFFERS:
            # A higher order's seed is checked as an extra leaf. If it fails, any leaf may be why.
            failed |= dict.fromkeys([judged.leaf] if judged.leaf < count else range(count), judged)
    found: list[Culprit] = []
    if failed and subcheck.base.claim.author is not None:
        # A supplied derivative may be wrong only because it calls autodiff on a wrong rule.
        inherited = {i: j for i in failed if (j := _same_failure_of_autodiff(subcheck, i))}
        if own := [judged for leaf, judged in failed.items() if leaf not in inherited]:
            found += supplied_culprits.find(leaves, own)
        subcheck, failed = subcheck.autodiff or subcheck, inherited
    if not failed or subcheck.base.program is None:
        return found
    search = _CulpritSearch(subcheck, failed, inspector)
    with Attempt("find a culprit", survives_own_bugs=True) as attempt:
        found.extend(search.culprits())
    if attempt.error:
        notes.append(f"The search for a culprit stopped at {attempt.describe()}.")
    deliberate += search.deliberate
    if search.out_of_budget:
        notes.append(
            "The search for culprits ran out of its budget, so some suspects were not tried. "
            "Check a smaller part of the function, or run `audit` for every rule."
        )
    return found


def _same_failure_of_autodiff(subcheck: Subcheck, leaf: int) -> Judged | None:
    autodiff = of_autodiff(subcheck, leaf)
    if autodiff is None or autodiff.verdict is not Verdict.FAIL:
        return None
    ours, theirs = subcheck.evaluators.own, autodiff.subcheck.evaluators.own
    rtol = same_function_rtol(ours.working_roundoff)
    return autodiff if close(ours.derivative(leaf), theirs.derivative(leaf), rtol) else None


class _CulpritSearch:
    """The search for the culprits of one order and mode.

    Attributes:
        unexplained: The failed leaves that no culprit accounts for yet.
        deliberate: The culprits that look deliberate, by the names that `intended` takes.
    """

    def __init__(self, subcheck: Subcheck, failed: dict[int, Judged], inspector: Inspector) -> None:
        assert subcheck.base.program is not None
        self.subcheck, self.program, self.inspector = subcheck, subcheck.base.program, inspector
        self.unexplained = failed
        self.deliberate: list[str] = []
        self._alone = RuleSearch(inspector)
        # For losses, rounding is judged too. The usual inspector judges formulas only.
        options = replace(inspector.options, max_rounding=subcheck.options.max_rounding)
        self._strict = Inspector(inspector.problem, options, inspector.meter, inspector.judge_leaf)
        self._with_rounding = RuleSearch(self._strict)
        self._experiments = Experiments(subcheck, inspector.judge_leaf)

    @property
    def out_of_budget(self) -> bool:
        return any(x.out_of_budget for x in (self._alone, self._with_rounding, self._experiments))

    def culprits(self) -> Iterator[Culprit]:
        yield from self._imprecise_rules()
        # The user's own rules and opaque kernels come first, since libraries' are rarely at fault.
        on_path = self._rules_on_path(self._wrong_formulas())
        likely = [s for s in on_path if not s.definition.installed or s.irreplaceable]
        faulty = self._alone.faulty(likely, on_path, _mask(self.unexplained))
        values = self.subcheck.base.values
        if values.is_surrogate:
            faulty = [found for found in faulty if not found.suspect.quantises] or faulty
        if values.is_surrogate and not values.is_linear:
            # With a surrogate, some rule or stop is meant to differ from its function. If several
            # rules fail alone, we cannot tell which of them is the mistake.
            if len(candidates := rules.innermost(faulty)) == 1:
                yield from rules.culprits(candidates[0], self.inspector)
            return
        plainly_wrong, gaps = [x for x in faulty if x.plainly_wrong], self._failing_by(*GAPS)
        yield from self._blame_rules(plainly_wrong)
        # A leaf that passes through a faulty rule may be cut off by a stop as well.
        behind_rules = [leaf for leaf in gaps if leaf not in self.unexplained]
        yield from self._nan_origins()
        lost = self._failing_by(Fault.LOST_IN_DTYPE)
        underflows = origins.out_of_range(self.subcheck, lost, finite=True)
        yield from self._blame_lines(underflows, lost, origins.UNDERFLOW)
        yield from self._blame_lines(*self._stops(), _STOP)
        maybe_cut = [*behind_rules, *self._failing_by(*GAPS)]
        yield from self._blame_lines(*self._held_stops(plainly_wrong, maybe_cut), _HELD_STOP)
        yield from self._blame_lines(*self._ties(), _TIE)
        yield from self._blame_rules(faulty)
        yield from self._wrong_in_place(likely)
        if leaves := self._wrong_formulas():
            others = reached(self.program, leaves, lambda site: is_rule(site) or is_composite(site))
            tried = {suspect.site for suspect in likely}
            untried = [suspect for suspect in others if suspect.site not in tried]
            yield from self._blame_rules(
                self._alone.faulty(untried, others, _mask(self.unexplained))
            )
        # A function may differ from a reference though each of its operations is right.
        if not values.is_surrogate:
            yield from self._operations(self._alone, self._failing_by(*GAPS))
        yield from self._operations(self._with_rounding, self._failing_by(Fault.LOST_IN_DTYPE))

    # Which leaves are left.

    def _failing_by(self, *reasons: Fault) -> list[int]:
        return [i for i, judged in self.unexplained.items() if judged.finding.reason in reasons]

    def _wrong_formulas(self) -> list[int]:
        """The unexplained leaves that are wrong in exact arithmetic too."""
        return sorted(self.unexplained.keys() - set(self._failing_by(*LOSSES)))

    def _mark_explained(self, mask: int) -> None:
        self.unexplained = {i: j for i, j in self.unexplained.items() if not mask >> i & 1}

    def _rules_on_path(self, leaves: Sequence[int]) -> list[Suspect]:
        return [s for s in self.inspector.rules if union(s.masks) & _mask(leaves)]

    # Naming what was found.

    def _blame_rules(self, faulty: Sequence[Inspection]) -> Iterator[Culprit]:
        """Name the innermost of the faulty rules that affect an unexplained leaf."""
        relevant = [found for found in faulty if found.affected & _mask(self.unexplained)]
        inside = [x for x in faulty if any(y.suspect.contains(x.suspect) for y in relevant)]
        for found in rules.innermost([*relevant, *inside]):
            yield from rules.culprits(found, self.inspector)
            self.deliberate += rules.declarable([found.suspect])
        self._mark_explained(union([found.affected for found in relevant]))

    def _blame_lines(
        self, places: Sequence[Place], leaves: Sequence[int], why: str
    ) -> Iterator[Culprit]:
        """Name the lines that explain `leaves`. `why` has a placeholder for the operation."""
        for place in (place for place in places if place.line.line):  # Some have no source.
            yield rules.at_line(place, why.format(place.operation))
            self._mark_explained(_mask(leaves))

    # The kinds of cause.

    def _imprecise_rules(self) -> Iterator[Culprit]:
        lossy = self._failing_by(*LOSSES)
        for leaf in lossy:
            if judged := self.unexplained.get(leaf):
                for suspect, why in imprecise_rules(judged, self._strict):
                    yield rules.named(suspect, why)
                    self._mark_explained(union(suspect.masks) & _mask(lossy))

    def _nan_origins(self) -> Iterator[Culprit]:
        """A NaN is blamed on the rule in which it originates, or else on the line."""
        leaves = [i for i, judged in self.unexplained.items() if math.isinf(judged.finding.error)]
        places = origins.out_of_range(self.subcheck, leaves, finite=False)
        for suspect, own in origins.in_rules(places, self._rules_on_path(leaves)):
            where = origins.within_rule(own[0], suspect)
            yield rules.named(suspect, _NAN_IN_RULE.format(suspect.kind, where))
            self._mark_explained(union(suspect.masks) & _mask(leaves))
            places = [place for place in places if place not in own]
        may_be_masked = places and forensics.calls_where(self.program)
        why = origins.NAN_ORIGIN + _WHERE_DOES_NOT_HELP if may_be_masked else origins.NAN_ORIGIN
        yield from self._blame_lines(places, leaves, why)

    def _stops(self) -> tuple[list[Place], list[int]]:
        """The stops without which some leaves pass, and those leaves."""
        stops = forensics.stops(self.program, self._failing_by(*GAPS))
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
        """The stops that make some leaves pass when differences too take them as constant.

        Removing a stop does not mend the gradient if a `faulty` rule is on the path too, or if the
        stop follows a loop that has no gradient. So here we keep it, and trust the faulty rules.
        """
        found = forensics.stops(self.program, leaves).items()
        stops = {place: set(filter(Departure.at, sites)) for place, sites in found}
        stops = {place: sites for place, sites in stops.items() if sites}
        wrong = {inspection.suspect.definition for inspection in faulty}
        calls = outermost([s for s in self.inspector.rules if s.definition in wrong])
        trusted = {suspect.site for suspect in calls if can_cut(suspect.site)}

        def holding(sites: set[Site]) -> Flat:
            return variants.trusting(self.program, self.subcheck.base.xs, trusted | sites)

        if stops and trusted:
            explained = self._experiments.passing(holding(set()), leaves)
            leaves = [leaf for leaf in leaves if leaf not in explained]
        places, mended = self._experiments.needed_edits(holding, stops, leaves)
        self.deliberate += rules.names_for_intended(site for p in places for site in stops[p])
        return places, mended

    def _ties(self) -> tuple[list[Place], list[int]]:
        """The ties that the point lies on, and the leaves whose gradient jumps next to it."""
        groups = {i: self.unexplained[i].group for i in self._failing_by(*GAPS)}
        leaves = [i for i, group in groups.items() if group and i in group.evaluator.discontinuous]
        if not leaves:
            return [], []
        own, xs = self.subcheck.evaluators.own, self.subcheck.base.xs
        *_, near = own.neighbours(_TIE_BREAK * own.working_roundoff, 3)
        return forensics.ties(self.program, leaves, xs, list(near)[: len(xs)]), leaves

    def _wrong_in_place(self, suspects: Sequence[Suspect]) -> Iterator[Culprit]:
        """The rules without which the function passes, though they did not fail alone.

        A rule that clips at 10 is right for our cotangents, and wrong for a real one of 100.
        """
        calls = by_definition([s for s in outermost(suspects) if not s.irreplaceable])
        groups = {group[0]: {suspect.site for suspect in group} for group in calls}
        needed, mended = self._mended_by_removing(groups)
        yield from (rules.named(suspect, _IN_PLACE.format(suspect.kind)) for suspect in needed)
        self.deliberate += rules.declarable(needed)
        self._mark_explained(_mask(mended))

    def _mended_by_removing(self, groups: Mapping[T, set[Site]]) -> tuple[list[T], list[int]]:
        remove = partial(variants.plain, self.program)
        return self._experiments.needed_edits(remove, groups, self._failing_by(*GAPS))

    def _operations(self, search: RuleSearch, leaves: Sequence[int]) -> Iterator[Culprit]:
        """The lines that call one of JAX's elementary operations where its derivative is wrong."""
        while leaves and (found := search.faulty_operation(self.program, leaves)):
            place = Place.as_written(found.suspect.site)
            why = (
                _LOST_BY_JAX if worst_of(found.operands).finding.reason in LOSSES else _WRONG_IN_JAX
            )
            yield rules.at_line(place, why.format(place.operation))
            self._mark_explained(found.affected)
            leaves = [leaf for leaf in leaves if leaf in self.unexplained and found.affected]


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
