"""Several leaves moved at once, along one direction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jgradcheck._judge.evidence import Effort, JointGap
from jgradcheck._judge.thresholds import NOISE_SAFETY_FACTOR
from jgradcheck._judge.verdict import least_telling_gap
from jgradcheck._measure.view import Location
from jgradcheck._measure.weighted_sum import SILENT, Kind, Share, WeightedSum
from jgradcheck._numerics.comparison import Comparison, norm
from jgradcheck._numerics.ladder import Slopes, one_difference
from jgradcheck._problem.vectors import to_host, to_vector

# A set is split into this many parts. Where all leaves differ, that takes a seventh more
# differences than there are leaves. Where one does among 512, it takes 25.
_PARTS = 8


@dataclass(frozen=True)
class Reading:
    """What one ladder showed, with all of a line's leaves moving."""

    effort: Effort
    steps: np.ndarray
    slopes: Slopes
    central: np.ndarray  # The plain central difference at each step.
    analytic: float

    @property
    def gap(self) -> float:
        return float(self.slopes.slope[0]) - self.analytic

    @property
    def bar(self) -> float:
        return float(self.slopes.bar[0] + abs(self.slopes.drift[0]))

    @property
    def rung(self) -> int:
        return int(self.slopes.rung[0])

    @property
    def step(self) -> float:
        """Where one difference will do: the finest of the three rungs that gave the slope."""
        return float(self.steps[self.rung + 2])

    @property
    def step_bar(self) -> float:
        """The error of a central difference at that step."""
        return self.bar + NOISE_SAFETY_FACTOR * abs(
            float(self.central[self.rung + 2] - self.slopes.slope[0])
        )

    @property
    def has_good_step(self) -> bool:
        """Not without a derivative, nor where coarse and fine steps give two answers."""
        return bool(not self.slopes.rough[0] and self.slopes.coarse[0] == self.slopes.slope[0])


class Line:
    """Some leaves along one direction, each moved by a power of two times its own part."""

    reading: Reading  # The last that `measure` made.

    def __init__(self, total: WeightedSum, kind: Kind, leaves: Sequence[int]) -> None:
        self.total, self.kind, self.leaves = total, kind, leaves
        self.tolerances = {leaf: total.views[leaf].tolerance for leaf in leaves}
        self.factors = dict.fromkeys(leaves, 1.0)
        self._short = total.strictest.short
        if kind.equalised:  # The weakest leaf moves as it would alone, and the others less.
            allowed = np.array([total.allowed(kind, leaf) for leaf in leaves])
            factors = np.nan_to_num(2.0 ** np.ceil(np.log2(allowed.min() / allowed)), nan=1.0)
            self.factors = dict(zip(leaves, factors.tolist(), strict=True))
            if (longer := total.ladder_for(allowed.min())) is not None:
                self._short = longer
        self._changes: dict[tuple[tuple[int, ...], float], float] = {}

    def share(self, leaf: int) -> Share:
        share, factor = self.total.share(self.kind, leaf), self.factors[leaf]
        return Share(share.analytic * factor, share.size * factor)

    def analytic(self, leaves: Sequence[int]) -> float:
        return sum(self.share(leaf).analytic for leaf in leaves)

    def changes(self, leaves: Sequence[int], steps: np.ndarray) -> np.ndarray:
        """At each step and then at its opposite, when only `leaves` move. None is taken twice."""
        part, both = tuple(leaves), [*steps.tolist(), *(-steps).tolist()]
        if new := [step for step in both if (part, step) not in self._changes]:
            factors = {leaf: self.factors[leaf] for leaf in part}
            found = self.total.changes(self.kind, factors, np.array(new))
            self._changes |= {(part, h): y for h, y in zip(new, found.tolist(), strict=True)}
        return np.array([self._changes[part, step] for step in both])

    def central(self, leaves: Sequence[int], step: float) -> float:
        return one_difference(step, *self.changes(leaves, np.array([step])))[0]

    def _ladder(self, effort: Effort) -> np.ndarray:
        full = self.total.strictest.full
        if Effort.CLOSE_RUNGS in effort:
            last = self.reading
            halves = last.steps[last.rung] / 2.0 ** np.arange(len(self._short))
            return last.steps if Effort.CLOSE_RUNGS in last.effort else halves
        if Effort.FULL_LADDER in effort:
            return full
        return full[full >= self._short[-1]] if Effort.COARSE_RUNGS in effort else self._short

    def measure(self, effort: Effort) -> JointGap:
        """Climb a ladder with all of the leaves."""
        total, steps, floor = self.total, self._ladder(effort), 0.0
        if Effort.MEASURED_NOISE in effort:
            floor = norm(total.evaluator.noise_floor(self.leaves[0]) * total.weights)
        slopes = total.climb(steps, self.changes(self.leaves, steps), floor)
        central = np.array([self.central(self.leaves, step) for step in steps.tolist()])
        self.reading = Reading(effort, steps, slopes, central, self.analytic(self.leaves))

        sizes = np.array([self.share(leaf).size for leaf in self.leaves])
        allowed = sizes * [self.tolerances[leaf].relative for leaf in self.leaves]
        resolution = float(allowed.min()) if self.kind.equalised else norm(allowed)
        return JointGap(
            gap=abs(self.reading.gap),
            bar=self.reading.bar,
            size=norm(sizes),
            telling=min(map(self.telling, self.leaves)),
            allowed=math.inf if self.kind is SILENT else resolution,
            constants=max(total.views[leaf].path.constants for leaf in self.leaves),
            rough=bool(slopes.rough[0]),
        )

    def telling(self, leaf: int) -> float:
        entries = 1 if self.kind.aligned else self.total.evaluator.xs[leaf].size
        return least_telling_gap(self.tolerances[leaf], entries) * self.share(leaf).size

    def comparison(self, leaf: int) -> Comparison:
        """The line as one leaf sees it: the whole gap and the whole bar might be its own."""
        share, found = self.share(leaf), self.reading
        return Comparison(share.analytic, share.analytic + found.gap, found.bar, share.size)

    def suspects(self) -> list[int]:
        """The leaves whose own difference is off, found by splitting only where there is a gap."""
        step, bar = self.reading.step, self.reading.step_bar

        def not_cleared(part: Sequence[int]) -> list[int]:
            gap = abs(self.central(part, step) - self.analytic(part))
            return [leaf for leaf in part if not gap <= bar + self.telling(leaf)]

        return narrowed(self.leaves, not_cleared)

    def rough_leaves(self) -> list[int]:
        """Those that take the derivative away."""

        def not_cleared(part: Sequence[int]) -> list[int]:
            slopes = self.total.climb(self._short, self.changes(part, self._short))
            return list(part) if slopes.rough[0] else []

        return narrowed(self.leaves, not_cleared)

    def one_difference(self, leaf: int) -> Comparison:
        """A leaf alone at the line's step. The bar spans the slopes on its two sides."""
        share, found = self.share(leaf), self.reading
        step = found.step
        numeric, bend = one_difference(step, *self.changes([leaf], np.array([step])))
        # The curvature is that along the leaf's own, unscaled direction.
        curvature = max(bend - 2 * found.bar, 0.0) / step / self.factors[leaf]
        return Comparison(share.analytic, numeric, found.step_bar + bend, share.size, curvature)

    def error_by_step(self, leaf: int) -> tuple[tuple[float, float], ...]:
        """The line's gap at each step, relative to one leaf's share."""
        found, scale = self.reading, self.comparison(leaf).scale or 1.0
        gaps = np.abs(found.central - found.analytic) / scale
        return tuple(zip(found.steps.tolist(), gaps.tolist(), strict=True))

    def location(self, leaf: int) -> Location:
        """One leaf's part of the direction, brought to the host."""
        total = self.total
        array = to_host(total.drawn(self.kind, leaf))
        direction = to_vector(array) if np.iscomplexobj(array) else array.reshape(-1)
        return Location(direction, total.weights, size=total.share(self.kind, leaf).size)


def split(leaves: Sequence[int]) -> list[list[int]]:
    return [part.tolist() for part in np.array_split(leaves, min(_PARTS, len(leaves)))]


def narrowed(leaves: Sequence[int], not_cleared: Callable[[Sequence[int]], list[int]]) -> list[int]:
    """The leaves that are not cleared in any part that holds them, down to a part of their own."""
    left = not_cleared(leaves)
    if len(leaves) == 1 or not left:
        return left
    return [leaf for part in split(left) for leaf in narrowed(part, not_cleared)]
