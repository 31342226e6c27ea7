"""Who did it? Suspects are tried in turn, and each is named only on evidence of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax

from jgradcheck._explain import rules
from jgradcheck._explain.losses import imprecise_rules
from jgradcheck._judge import Fault
from jgradcheck._measure.rules import Inspection, Inspector, innermost, outermost
from jgradcheck._measure.stage import Judged, Stage
from jgradcheck._program import forensics, source, variants
from jgradcheck._program.forensics import Place
from jgradcheck._program.suspects import Suspect, is_composite, is_rule, reached
from jgradcheck._program.walk import union
from jgradcheck._report.results import Culprit, Verdict

_TIE_BREAK = 16  # Unit roundoffs: a move that survives the rounding of a few operations.

_GAPS = (Fault.DISAGREES, Fault.SLIGHTLY_OFF)
_LOSSES = (Fault.LOST_IN_DTYPE, Fault.IMPRECISE_RULE, Fault.OVER_MAX_ROUNDING)

_BIRTH = "A NaN or infinity is born in the derivative of this line, at its {}."
_STOP = "{} cuts the path here. Without it, the gradient is right."
_TIE = (
    "{} is exactly at a tie here. The function is smooth, but the slopes that autodiff picks at "
    "ties do not add up to its derivative."
)


def find(leaves: Sequence[Judged], inspector: Inspector, notes: list[str]) -> list[Culprit]:
    """The culprits of the leaves that failed. If the search breaks down, `notes` says so."""
    stage, failed = leaves[0].stage, dict[int, Judged]()
    count = len(stage.base.xs)
    for judged in leaves:
        reason = judged.decision.finding.reason
        if isinstance(reason, Fault) and reason is not Fault.REFERENCE_DIFFERS:
            # Trouble with a higher order's seed casts suspicion on all of the user's leaves.
            failed |= dict.fromkeys([judged.leaf] if judged.leaf < count else range(count), judged)
    found: list[Culprit] = []
    if failed and stage.base.program is not None:
        try:
            found.extend(_Inquiry(stage, failed, inspector).culprits())
        except Exception as error:  # The verdicts stand without a culprit.
            notes.append(f"The search for a culprit stopped at {error!r:.200}.")
    return found


class _Inquiry:
    """Holds the failed leaves that no culprit accounts for yet."""

    def __init__(self, stage: Stage, failed: dict[int, Judged], inspector: Inspector) -> None:
        assert stage.base.program is not None
        self.stage, self.program, self.inspector = stage, stage.base.program, inspector
        self.open = failed

    def _open_for(self, *reasons: Fault) -> list[int]:
        return [i for i, judged in self.open.items() if judged.decision.finding.reason in reasons]

    def _close(self, mask: int) -> None:
        self.open = {i: judged for i, judged in self.open.items() if not mask >> i & 1}

    def culprits(self) -> Iterator[Culprit]:
        base = self.stage.base
        for leaf in self._open_for(*_LOSSES):
            if leaf in self.open:
                for suspect, why in imprecise_rules(self.open[leaf], self.inspector):
                    yield rules.named(suspect, why)
                    self._close(
                        union(suspect.masks) & union([1 << i for i in self._open_for(*_LOSSES)])
                    )

        # The user's own rules and opaque kernels come first, since libraries' are rarely at fault.
        wrong = [i for i in self.open if i not in self._open_for(*_LOSSES)]
        on_path = [s for s in self.inspector.rules if any(union(s.masks) >> i & 1 for i in wrong)]
        likely = [s for s in on_path if not s.definition.installed or s.opaque]
        faulty = self._faulty(likely, on_path)
        if base.surrogate is not None:
            faulty = [found for found in faulty if not found.suspect.quantises] or faulty
            if not base.linearised:  # Some rule or stop is meant to differ: a second is a guess.
                named = innermost(faulty)
                yield from map(rules.culprit, named if len(named) == 1 else [])
                return
        yield from self._convict([found for found in faulty if found.plainly_wrong])

        infinite = [
            i for i, judged in self.open.items() if math.isinf(judged.decision.finding.error)
        ]
        yield from self._name(self._births(infinite) if infinite else [], infinite, _BIRTH)
        yield from self._name(*self._stops(self._open_for(*_GAPS)), _STOP)
        yield from self._name(*self._ties(), _TIE)
        yield from self._convict(faulty)
        if leaves := [i for i in self.open if i not in self._open_for(*_LOSSES)]:
            others = reached(self.program, leaves, lambda site: is_rule(site) or is_composite(site))
            tried = {suspect.site for suspect in likely}
            yield from self._convict(
                self._faulty([s for s in others if s.site not in tried], others)
            )

    def _convict(self, faulty: Sequence[Inspection]) -> Iterator[Culprit]:
        """Name the innermost of the faulty rules that bear on an open leaf."""
        still_open = union([1 << i for i in self.open])
        guilty = [found for found in faulty if found.affected & still_open]
        inside = [x for x in faulty if any(y.suspect.contains(x.suspect) for y in guilty)]
        yield from map(rules.culprit, innermost([x for x in faulty if x in guilty or x in inside]))
        self._close(union([found.affected for found in guilty]))

    def _name(self, places: Sequence[Place], leaves: Sequence[int], why: str) -> Iterator[Culprit]:
        for place in places:
            line, caller = place.line, str(place.caller) if place.caller else None
            yield Culprit(
                name=line.name,
                file=line.file,
                line=line.line,
                call_site=caller,
                why=why.format(place.operation),
            )
            self._close(union([1 << leaf for leaf in leaves]))

    def _faulty(self, suspects: Sequence[Suspect], others: Sequence[Suspect]) -> list[Inspection]:
        """The faulty suspects, and the faulty `others` inside them. A sound rule hides its own."""
        found: list[Inspection] = []
        pending = outermost(suspects)
        while pending:
            wrong = [x for x in self.inspector.inspect(pending) if x.verdict is Verdict.FAIL]
            found += wrong
            pending = outermost([s for s in others if any(x.suspect.contains(s) for x in wrong)])
        return found

    def _births(self, leaves: Sequence[int]) -> list[Place]:
        own, traces = self.stage.routes.own, self.stage.routes.traces
        if traces is None:
            return []
        dtypes = [y.dtype for y in own.outputs.arrays]
        count = len(dtypes)
        if own.reverse:
            seeds: Sequence = own.outputs.cotangents(own.weights, dtypes)
            outputs = [count + leaf for leaf in leaves]
        else:
            moves = {leaf: own.plain_direction(leaf) for leaf in leaves}
            seeds = own.spread(moves, [x.dtype for x in own.xs])
            outputs = list(range(count, 2 * count))
        return forensics.births(traces.derivative, [*own.xs, *seeds], len(seeds), outputs)

    def _stops(self, leaves: Sequence[int]) -> tuple[list[Place], list[int]]:
        """The stops that must all go for some of `leaves` to come right, and those leaves."""
        stops = forensics.stops(self.program, leaves) if leaves else {}
        options = replace(self.stage.options, exhaustive=False, max_rounding=math.inf)

        def mended_without(removed: Sequence[Place], among: Sequence[int]) -> list[int]:
            sites = set().union(*(stops[place] for place in removed))
            try:
                part = self.stage.part(variants.plain(self.program, sites), options)
                decisions = {i: self.inspector.decide(part, i).decision for i in among}
            except Exception:  # A stop was guarding something that has no derivative.
                return []
            return [i for i, decision in decisions.items() if decision.verdict is Verdict.PASS]

        # The user's own stops first: a library's may be needed for the gradient to exist at all.
        own = [place for place in stops if "(in " not in place.operation]
        for places in dict.fromkeys(map(tuple, (own, stops))):
            if places and (mended := mended_without(places, leaves)):
                rests = {place: [p for p in places if p != place] for place in places}
                needed = [
                    p
                    for p, rest in rests.items()
                    if not rest or mended_without(rest, mended) != mended
                ]
                return needed, mended
        return [], []

    def _ties(self) -> tuple[list[Place], list[int]]:
        evaluators = {i: self.open[i].evaluator for i in self._open_for(*_GAPS)}
        leaves = [i for i, evaluator in evaluators.items() if evaluator and i in evaluator.unsteady]
        if not leaves:
            return [], []
        own, xs = self.stage.routes.own, self.stage.base.xs
        *_, near = own.neighbours(_TIE_BREAK * max(path.working for path in own.paths), 3)
        return forensics.ties(self.program, leaves, xs, near[: len(xs)]), leaves


def untraced_culprit(fn: object) -> list[Culprit]:
    """The function itself, if it is a custom rule and there is no trace to look into."""
    if not isinstance(fn, jax.custom_vjp | jax.custom_jvp):
        return []
    line = source.defined_at(fn)
    why = f"The function is itself a {type(fn).__name__} rule."
    return [Culprit(name=line.name, file=line.file, line=line.line, call_site=None, why=why)]
