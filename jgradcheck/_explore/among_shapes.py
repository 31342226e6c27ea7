"""The search among shapes, at ordinary values."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from jgradcheck._explore import describe
from jgradcheck._explore.plan import COMPILED
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.screening import Sign
from jgradcheck._explore.searcher import Searcher
from jgradcheck._explore.shapes import PAST_A_BLOCK, Axis, Resize, Shapes, parts
from jgradcheck._explore.simplify import Lead, rounded
from jgradcheck._explore.space import Point, row, stacked
from jgradcheck._explore.subject import Subject
from jgradcheck._explore.trial import Find, Trial

_SHORT_LENGTHS = range(1, 10)  # Enough to tell parity from a block of 4 or 8.
_TRACES_PER_SHAPE = 8  # Most changes of shape do not trace, and finding that out is cheap.
# For ordinary values, a narrow branch is not the shape's doing.
_SUSPICIOUS = (Sign.ROUNDING, Sign.NOT_FINITE, Sign.GAP)


def among_shapes(searcher: Searcher, screen: Screen, point: Point) -> Iterator[Find]:
    """In the mode of a screen, from a point where the gradient is right."""
    searcher.bar.doing = "trying shapes"
    shapes, most = _Resizer(searcher, screen, point), searcher.plan.shapes
    resizes = islice(shapes.shapes.resizes(), _TRACES_PER_SHAPE * most)
    tried = ((resize, shapes.glance(resize)) for resize in resizes)
    for resize, lead in islice(((resize, lead) for resize, lead in tried if lead), most):
        searcher.shapes += 1
        searcher.skipped += lead.sign is Sign.SKIPPED
        searcher.bar.count(COMPILED)
        if (trial := shapes.confirmed(lead)) is not None:
            searcher.bar.doing = "simplifying"
            yield shapes.smallest(*shapes.fewest_axes(resize, trial))


class _Resizer:
    def __init__(self, searcher: Searcher, usual: Screen, point: Point) -> None:
        self._searcher, self._usual = searcher, usual
        self.shapes = Shapes(usual.space.around(usual.space.args(point)))

    def glance(self, resize: Resize) -> Lead | None:
        """What ordinary values of another shape look like. None if the function refuses it."""
        if not self.shapes.fits(resize.axes, resize.length):
            return None
        try:
            subject = Subject(self.shapes.resized(resize), self._usual.subject.mode)
            if subject.traces is None and self._usual.traces is not None:
                return None
            screen, example = self._searcher.screen(subject, batch=1), subject.space.example
            found = screen.at_example(self._usual)
        except Exception:
            return None
        return Lead(screen, example, example, Sign(found.signs[0]), float(found.scores[0]))

    def confirmed(self, lead: Lead | None) -> Trial | None:
        if lead is None or lead.sign not in _SUSPICIOUS:
            return None
        searcher = self._searcher
        trial = searcher.trial(lead.screen.space.args(lead.point))
        is_find = searcher.confirms(trial) and searcher.keeps_indices_in_range(trial)
        return trial if is_find else None

    def fewest_axes(self, resize: Resize, trial: Trial) -> tuple[Resize, Trial]:
        for axes in parts(resize.axes):
            fewer = replace(resize, axes=axes)
            if (again := self.confirmed(self.glance(fewer))) is not None:
                return fewer, again
        return resize, trial

    def smallest(self, resize: Resize, trial: Trial) -> Find:
        """The shortest length that is wrong too. Those that are tried show what they share."""
        example = self.shapes.lengths[resize.axes[0]]
        longer = [n for m in reversed(PAST_A_BLOCK) for n in (m - 1, m) if n < resize.length]
        wrong_at, leads = {example: False, resize.length: True}, dict[int, Lead]()
        for n in (n for n in dict.fromkeys([*_SHORT_LENGTHS, *longer]) if n not in wrong_at):
            lead = self.glance(replace(resize, length=n))
            if lead is not None and lead.sign is not Sign.SKIPPED:
                wrong_at[n], leads[n] = lead.sign in _SUSPICIOUS, lead
                if wrong_at[n] and n not in _SHORT_LENGTHS:
                    break
        for n in sorted(n for n in leads if n < resize.length):
            if (smaller := self.confirmed(leads[n])) is not None:
                trial, resize = smaller, replace(resize, length=n)
                break
        summary = describe.shape(self.shapes, resize, wrong_at, self._partner(resize))
        return Find(self._with_round_numbers(trial), summary)

    def _partner(self, resize: Resize) -> Axis | None:
        """An axis that was as long, and that mends the gradient if it changes too."""
        equal = next(group for group in self.shapes.groups if resize.axes[0] in group)
        for axis in (axis for axis in equal if axis not in resize.axes):
            lead = self.glance(replace(resize, axes=(*resize.axes, axis)))
            if lead is not None and lead.sign is Sign.AGREES:
                return axis
        return None

    def _with_round_numbers(self, trial: Trial) -> Trial:
        space = self._usual.space.around(trial.args)
        points, allowed = space.admitted(stacked([[rounded(x, 2) for x in space.example]]))
        plainer = replace(trial, args=space.args(row(points, 0)))
        return plainer if allowed[0] and self._searcher.confirms(plainer) else trial
