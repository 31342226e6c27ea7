"""The search among shapes. The values stay ordinary, so that a failure is due to the shape."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from jgradcheck._explore import describe, reach
from jgradcheck._explore.plan import POINTS_PER_COMPILATION
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.screening import Symptom
from jgradcheck._explore.searcher import Searcher
from jgradcheck._explore.shapes import LENGTHS_PAST_A_BLOCK, Axis, Resize, Shapes, parts
from jgradcheck._explore.simplify import SuspiciousPoint, rounded
from jgradcheck._explore.space import Point, row, stacked
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._explore.trial import Find, Trial
from jgradcheck._runtime.errors import Attempt

# These are enough to tell a fault at odd lengths from one at the end of a block of 4 or 8.
_SHORT_LENGTHS = range(1, 10)
# Most changes of shape do not trace, and finding that out is cheap. So we attempt this many for
# each shape in the plan.
_TRACES_PER_SHAPE = 8
# `NARROW` is left out, because a narrow branch depends on the values and not on the shape.
_SUSPICIOUS = (Symptom.ROUNDING, Symptom.NOT_FINITE, Symptom.GAP)


def among_shapes(searcher: Searcher, screen: Screen, point: Point) -> Iterator[Find]:
    """Yield finds at other shapes of `point`, where the gradient must be right."""
    searcher.meter.doing = "trying shapes"
    shapes, most = _Resizer(searcher, screen, point), searcher.plan.shapes
    resizes = islice(shapes.shapes.resizes(), _TRACES_PER_SHAPE * most)
    tried = ((resize, shapes.first_look(resize)) for resize in resizes)
    accepted = ((resize, suspect) for resize, suspect in tried if suspect)
    for resize, suspect in islice(accepted, most):
        searcher.shapes += 1
        searcher.skipped += suspect.symptom is Symptom.SKIPPED
        searcher.meter.count(POINTS_PER_COMPILATION)
        if (trial := shapes.confirmed(suspect)) is not None:
            searcher.meter.doing = "simplifying"
            find = Find(trial, shapes.summary(resize))
            with searcher.clock.stage("simplifying the witness"):
                find = shapes.smallest(*shapes.fewest_axes(resize, trial))
            yield find
        elif suspect.symptom is Symptom.NOT_FINITE:
            shapes.note_if_raises(resize)


class _Resizer:
    """Screens, confirms and simplifies changes of shape."""

    def __init__(self, searcher: Searcher, usual: Screen, point: Point) -> None:
        self._searcher, self._usual = searcher, usual
        self.shapes = Shapes(usual.space.around(usual.space.args(point)))
        self._cost = cache(self._estimate_cost)
        self._subjects: dict[Resize, SearchSubject | None] = {}
        self._too_large: set[Resize] = set()

    def summary(self, resize: Resize) -> str:
        return describe.shape(self.shapes, resize, {resize.length: True}, None)

    def first_look(self, resize: Resize) -> SuspiciousPoint | None:
        """Like `screened`, but tells the searcher why a shape could not be screened."""
        if (suspect := self.screened(resize)) is not None:
            return suspect
        if resize in self._too_large:
            subject = describe.lengths_of(self.shapes, resize.axes)
            self._searcher.clock.leave_out(
                f"shapes where {subject} is so large that the program would take too long"
            )
        else:
            self.note_if_raises(resize)
        return None

    def note_if_raises(self, resize: Resize) -> None:
        """Tell the searcher if the function runs at this shape, and its rule raises an error.

        Almost any function accepts mismatched lengths if one is 1, because JAX broadcasts it. That
        is an accident, so a rule may refuse it with an error. A wrong gradient there still counts.
        """
        searcher = self._searcher
        if self.shapes.relies_on_broadcasting(resize):
            return
        if searcher.raised is None and (subject := self._subject(resize)) is not None:
            trial = searcher.trial(subject.space.args(subject.space.example))
            # A plain version may refuse the shape, and that says nothing about the function's rule.
            find = searcher.raising(replace(trial, reference=None), self.summary(resize))
            if find is not None and searcher.keeps_indices_in_range(find.trial):
                searcher.raised = find
                searcher.shapes += subject.traces is None and self._usual.traces is not None

    def _subject(self, resize: Resize) -> SearchSubject | None:
        """The function at another shape, which keeps its trace. None if there is no such shape."""
        if resize not in self._subjects:
            self._searcher.clock.require()
            self._subjects[resize] = None
            with Attempt("make the arguments in another shape"):
                space = self.shapes.resized(resize)
                self._subjects[resize] = SearchSubject(space, self._usual.subject.mode)
        return self._subjects[resize]

    def _estimate_cost(self, axes: tuple[Axis, ...], length: int) -> float | None:
        """The estimated seconds to screen a shape, which this traces. None if it is refused."""
        usual, is_usual = self._usual.subject, length == self.shapes.lengths[axes[0]]
        subject = usual if is_usual else self._subject(Resize(axes, length))
        return None if subject is None else reach.seconds_for_shape(subject, usual)

    def _is_in_reach(self, resize: Resize) -> bool:
        start, cost_at = self.shapes.lengths[resize.axes[0]], partial(self._cost, resize.axes)
        limit = reach.shape_limit(cost_at(start) or 0.0)
        can_trace = reach.can_trace(resize.length, start, cost_at, limit)
        return can_trace and (cost_at(resize.length) or 0.0) <= limit

    def screened(self, resize: Resize) -> SuspiciousPoint | None:
        """Screen ordinary values at another shape. None if it is refused, or out of reach."""
        if not self.shapes.fits(resize.axes, resize.length):
            return None
        if not self._is_in_reach(resize):
            self._too_large.add(resize)
            return None
        if (subject := self._subject(resize)) is None:
            return None
        sides = zip(subject.sides, self._usual.subject.sides, strict=True)
        if any(new.traces is None and old.traces is not None for new, old in sides):
            return None
        # Tolerances depend on the error at the example. Those of the new shape would be loosened by
        # the very fault that we look for, so we use those of the user's shape.
        tolerances, example = self._usual.tolerances, subject.space.example
        with Attempt("run the function at another shape") as attempt:
            screen = self._searcher.screen(subject, batch=1)
            found = screen.classify_example(tolerances)
        if attempt.error is not None:
            return None
        symptom, score = Symptom(found.symptoms[0]), float(found.scores[0])
        return SuspiciousPoint(screen, example, example, symptom, score)

    def confirmed(self, suspect: SuspiciousPoint | None) -> Trial | None:
        """The trial at a screened shape, if that looks suspicious and a full check fails."""
        if suspect is None or suspect.symptom not in _SUSPICIOUS:
            return None
        searcher = self._searcher
        trial = searcher.trial(suspect.screen.space.args(suspect.point))
        is_find = searcher.confirms(trial) and searcher.keeps_indices_in_range(trial)
        return trial if is_find else None

    def fewest_axes(self, resize: Resize, trial: Trial) -> tuple[Resize, Trial]:
        """The smallest subset of the resized axes that still makes the gradient wrong."""
        for axes in parts(resize.axes):
            fewer = replace(resize, axes=axes)
            if (again := self.confirmed(self.screened(fewer))) is not None:
                return fewer, again
        return resize, trial

    def smallest(self, resize: Resize, trial: Trial) -> Find:
        """The find at the shortest length that is wrong too.

        The lengths that are tried on the way also show what the wrong ones have in common, such as
        being odd, and that goes into the summary.
        """
        example = self.shapes.lengths[resize.axes[0]]
        longer = [
            n for m in reversed(LENGTHS_PAST_A_BLOCK) for n in (m - 1, m) if n < resize.length
        ]
        wrong_at, suspects = {example: False, resize.length: True}, dict[int, SuspiciousPoint]()
        for n in (n for n in dict.fromkeys([*_SHORT_LENGTHS, *longer]) if n not in wrong_at):
            suspect = self.screened(replace(resize, length=n))
            if suspect is not None and suspect.symptom is not Symptom.SKIPPED:
                wrong_at[n], suspects[n] = suspect.symptom in _SUSPICIOUS, suspect
                if wrong_at[n] and n not in _SHORT_LENGTHS:
                    break
        for n in sorted(n for n in suspects if n < resize.length):
            if (smaller := self.confirmed(suspects[n])) is not None:
                trial, resize = smaller, replace(resize, length=n)
                break
        summary = describe.shape(self.shapes, resize, wrong_at, self._partner(resize))
        return Find(self._with_round_numbers(trial), summary)

    def _partner(self, resize: Resize) -> Axis | None:
        """An axis of the same length that makes the gradient right if it is resized too.

        If there is one, the rule assumes that the two lengths are equal, as in a square matrix.
        """
        equal = next(group for group in self.shapes.groups if resize.axes[0] in group)
        for axis in (axis for axis in equal if axis not in resize.axes):
            suspect = self.screened(replace(resize, axes=(*resize.axes, axis)))
            if suspect is not None and suspect.symptom is Symptom.AGREES:
                return axis
        return None

    def _with_round_numbers(self, trial: Trial) -> Trial:
        space = self._usual.space.around(trial.args)
        points, allowed = space.admitted(stacked([[rounded(x, 2) for x in space.example]]))
        plainer = replace(trial, args=space.args(row(points, 0)))
        return plainer if allowed[0] and self._searcher.confirms(plainer) else trial
