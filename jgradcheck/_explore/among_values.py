"""The search among values and integers, at the example's shapes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

import numpy as np

from jgradcheck._explore import coverage, describe, narrow
from jgradcheck._explore.candidates import special_points, zero_points
from jgradcheck._explore.plan import POINTS_PER_COMPILATION
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.screening import Symptom
from jgradcheck._explore.searcher import Searcher
from jgradcheck._explore.shapes import Shapes
from jgradcheck._explore.simplify import SuspiciousPoint, simplified
from jgradcheck._explore.space import Point, Points, joined, row, stacked
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._explore.thresholds import Thresholds
from jgradcheck._explore.trial import Find, Trial
from jgradcheck._report.results import Verdict
from jgradcheck._runtime.errors import Attempt

T = TypeVar("T")

_POINTS_KEPT_PER_KIND = 3
_SHORT_AXIS = 4  # An axis of this length is not worth shrinking.
# In a slow search, solving for thresholds and screening stop when these shares of its time have
# passed. Otherwise no time would be left for the full checks, which alone can make a find.
_SHARE_FOR_THRESHOLDS = 1 / 3
_SHARE_FOR_SCREENING = 2 / 3


class AmongValues:
    """Screens candidate points in one mode of autodiff, and checks the most suspicious in full."""

    def __init__(self, searcher: Searcher, screen: Screen) -> None:
        self._searcher, self._screen, self._space = searcher, screen, screen.space
        self._thresholds = Thresholds(screen) if screen.traces else None
        self._suspects = defaultdict[tuple[Symptom, str], list[SuspiciousPoint]](list)
        self._ordinary: list[Point] = []

    def finds(self) -> Iterator[Find]:
        """Yield the finds. Afterwards, tell the searcher of a sound point and unreached code."""
        searcher, thresholds = self._searcher, self._thresholds
        searcher.meter.doing = "trying values"
        with searcher.clock.stage("the remaining values", _SHARE_FOR_SCREENING):
            for kinds, points in self._batches():
                self._screen_batch(kinds, points)
        yield from self._confirmed()
        if searcher.sound is None:
            trials = ((point, searcher.trial(self._space.args(point))) for point in self._ordinary)
            passing = (point for point, trial in trials if searcher.verdict(trial) is Verdict.PASS)
            searcher.sound = next(passing, None)
        # If the clock has stopped a batch halfway, the counts of branches lack some of its points.
        if thresholds and self._screen.traces and not searcher.clock.cut_short:
            with searcher.clock.stage("the list of branches that were never reached"):
                thresholds.visit(self._space.repeated(1))
                branches = coverage.unreached(thresholds.outcomes(), self._screen.traces.primal)
                searcher.unreached = list(dict.fromkeys([*searcher.unreached, *branches]))

    def _chunks(self) -> Iterator[tuple[str, Points]]:
        """Yield a kind of value, and a few points of that kind.

        A zero in each leaf comes first. Points at the thresholds of comparisons then take turns
        with the other kinds, so that a search that is cut short has seen some of each.
        """
        plan, space, thresholds = self._searcher.plan, self._space, self._thresholds
        names = ("values" if slot.is_float else "integers" for slot in space.slots)
        varied = [k for k, name in enumerate(names) if name in self._searcher.vary]
        floats = [k for k in varied if space.slots[k].is_float and space.example[k].size]
        if len(floats) > plan.zeros:
            self._searcher.clock.leave_out(
                f"a zero in {len(floats) - plan.zeros:,} of the leaves, for want of `budget`"
            )
        for points in islice(zero_points(space, floats), plan.zeros):
            yield "zero", points
        solved: list[Points] = []
        with self._searcher.clock.stage("some thresholds of comparisons", _SHARE_FOR_THRESHOLDS):
            for points in thresholds.points(varied, plan.lines) if thresholds else ():
                solved.append(points)
        constants = thresholds.constants if thresholds else {}
        special = special_points(space, varied, constants, plan.chunk)
        if solved:
            points, rng = joined(solved), np.random.default_rng([space.options.seed, 13])
            picks = rng.permutation(len(points[0]))[: plan.points // 2]
            for start in range(0, len(picks), plan.chunk):
                yield "threshold", row(points, picks[start : start + plan.chunk])
                yield from islice(special, 1)
        yield from special

    def _batches(self) -> Iterator[tuple[np.ndarray, Points]]:
        """The chunks, joined to fill the kernel, with the kind of each point."""
        plan = self._searcher.plan
        waiting, count, left = list[tuple[str, Points]](), 0, plan.points - 1
        for chunk in self._chunks() if left else ():
            waiting.append(chunk)
            count += len(chunk[1][0])
            if count < min(plan.batch, left):
                continue
            kinds = np.array([kind for kind, points in waiting for _ in points[0]])[:left]
            points = row(joined([points for _, points in waiting]), slice(left))
            points, allowed = self._space.admitted(points)
            if allowed.any():
                yield kinds[allowed], row(points, allowed)
            waiting, count, left = [], 0, left - count
            if left <= 0:
                return

    def _screen_batch(self, kinds: np.ndarray, points: Points) -> None:
        """Screen some points, and keep the most suspicious and a few ordinary ones."""
        searcher, found = self._searcher, self._screen(points)
        searcher.points += len(kinds)
        searcher.skipped += int((found.symptoms == Symptom.SKIPPED).sum())
        searcher.meter.count(len(kinds))
        # Far from the example, any code loses digits in a narrow dtype. So rounding alone is
        # suspicious here only if the user has set a limit on it.
        mildest = Symptom.ROUNDING if self._space.options.max_rounding else Symptom.NARROW
        for k in np.flatnonzero(found.symptoms >= mildest):
            symptom, score = Symptom(found.symptoms[k]), float(found.scores[k])
            suspect = SuspiciousPoint(
                self._screen, row(points, k), self._space.example, symptom, score
            )
            alike = self._suspects[symptom, kinds[k]]
            alike[:] = sorted([*alike, suspect], key=lambda x: x.priority)[:_POINTS_KEPT_PER_KIND]
        nearby = np.flatnonzero((found.symptoms == Symptom.AGREES) & (kinds == "nearby"))
        self._ordinary += [
            row(points, k) for k in nearby[: _POINTS_KEPT_PER_KIND - len(self._ordinary)]
        ]
        if self._thresholds:
            self._thresholds.visit(points)

    def _confirmed(self) -> Iterator[Find]:
        """Run full checks on the suspicious points, and yield the finds.

        The checks are limited, so each symptom and kind of value gets one before any gets a second.
        """
        searcher = self._searcher
        searcher.meter.doing = "confirming"
        groups = sorted(self._suspects.values(), key=lambda suspects: suspects[0].priority)
        by_symptom = (
            [suspects for suspects in groups if suspects[0].symptom is symptom]
            for symptom in reversed(Symptom)
        )
        queue, left = _in_turn(_in_turn(by_symptom)), searcher.plan.confirmations
        for done, suspect in enumerate(queue):
            if not left:
                searcher.skipped += len(queue) - done
                searcher.notes.append(
                    f"{len(queue) - done} suspicious points were not checked in full, after {done} "
                    "like them showed no fault. A larger `budget` checks more."
                )
                return
            if (trial := self._trial(suspect, self._thresholds)) is None:
                continue
            left -= 1
            searcher.meter.count(POINTS_PER_COMPILATION // 4)
            if (verdict := searcher.verdict(trial)) is Verdict.FAIL:
                yield self._simplest(suspect, trial)
            searcher.skipped += verdict is Verdict.INCONCLUSIVE
            may_raise = self._screen.traces is None and suspect.symptom is Symptom.NOT_FINITE
            if may_raise and verdict is Verdict.INCONCLUSIVE and searcher.raised is None:
                self._note_if_raises(suspect)

    def _note_if_raises(self, suspect: SuspiciousPoint) -> None:
        """Tell the searcher if the rule raises an error at the point, and then at a simpler one."""
        searcher = self._searcher
        for each in chain([suspect], simplified(suspect)):
            trial = searcher.trial(self._space.args(each.point))
            if (find := searcher.raising(trial, describe.values(each))) is None:
                return
            searcher.raised = find

    def _trial(self, suspect: SuspiciousPoint, thresholds: Thresholds | None) -> Trial | None:
        """The full check for a suspicious point. None if a closer look has cleared it."""
        if suspect.symptom is not Symptom.NARROW:
            trial = self._searcher.trial(suspect.screen.space.args(suspect.point))
            return replace(trial, rounding_counts=suspect.symptom is not Symptom.GAP)
        if thresholds is None:  # Without a trace, a branch cannot be told from a smooth bump.
            return None
        return narrow.narrow_branch_trial(
            suspect.screen, thresholds, suspect.point, suspect.reference
        )

    def _simplest(self, suspect: SuspiciousPoint, trial: Trial) -> Find:
        """Simplify a find. A simpler version is accepted only if a full check fails there too."""
        searcher, thresholds = self._searcher, self._thresholds
        searcher.meter.doing = "simplifying"
        with searcher.clock.stage("simplifying the witness"):
            for plainer in simplified(suspect):
                if (again := self._trial(plainer, thresholds)) and searcher.confirms(again):
                    suspect, trial = plainer, again
                    break
            if "shapes" in searcher.vary and (smaller := self._shrunk(suspect)) is not None:
                again = self._trial(smaller, thresholds and Thresholds(smaller.screen))
                if again and searcher.confirms(again) and searcher.keeps_indices_in_range(again):
                    suspect, trial = smaller, again
        with searcher.clock.unlimited():
            return Find(trial, describe.values(suspect))

    def _shrunk(self, suspect: SuspiciousPoint) -> SuspiciousPoint | None:
        """The point with each long axis cut down to a few positions, around its special entries.

        An axis is cut only if the point keeps its symptom, and the reference still has none.
        Returns None if no axis could be cut.
        """
        space, mode = suspect.screen.space, suspect.screen.subject.mode
        masks = {
            slot.position: mask for slot, mask in zip(space.slots, suspect.special, strict=True)
        }
        ordinary, special = (
            Shapes(space.around(space.args(x))) for x in (suspect.reference, suspect.point)
        )
        kept, smaller = dict[Any, np.ndarray](), None
        for group in (g for g in ordinary.groups if all(leaf in masks for leaf, _ in g)):
            length = ordinary.lengths[group[0]]
            needed = {int(i) for leaf, axis in group for i in np.nonzero(masks[leaf])[axis]}
            positions = [*needed, *(i for i in range(_SHORT_AXIS) if i not in needed)]
            positions = positions[
                : _SHORT_AXIS if len(needed) == length else max(len(needed), _SHORT_AXIS)
            ]
            if length <= max(len(positions), 2 * _SHORT_AXIS):
                continue
            wanted = kept | dict.fromkeys(group, np.sort(positions))
            with Attempt("run the function at a smaller shape") as attempt:
                small, point = ordinary.taken(wanted), special.taken(wanted).example
                screen = self._searcher.screen(SearchSubject(small, mode), batch=1)
                found = screen(stacked([small.example, point]))
            if attempt.error is not None:  # The function does not take this shape.
                continue
            if found.symptoms.tolist() == [Symptom.AGREES, suspect.symptom]:
                kept, smaller = (
                    wanted,
                    SuspiciousPoint(screen, point, small.example, suspect.symptom, suspect.score),
                )
        return smaller


def _in_turn(groups: Iterable[Sequence[T]]) -> list[T]:
    """The first of each group, then the second of each, and so on."""
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]
