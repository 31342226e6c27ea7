"""Screen many points quickly: choose directions for each, and classify what they show."""

from functools import cached_property

import jax.numpy as jnp
import numpy as np

from jgradcheck._explore.float64 import float64_roundoff
from jgradcheck._explore.reader import Reader
from jgradcheck._explore.screening import (
    Classification,
    Readings,
    ScreenTolerances,
    Symptom,
    classify,
)
from jgradcheck._explore.space import Point, Points, differs, row
from jgradcheck._judge.tolerance import tolerance_for, value_tolerance
from jgradcheck._numerics.arrays import median
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._problem.vectors import to_host
from jgradcheck._program.core.dtypes import roundoff

# Unless the user sets `max_rounding`, the next four decide how much rounding error in a gradient
# makes a point suspicious. They only choose what is sent to the judge, which has its own limits.
# An ordinary computation in a narrow dtype loses about this many units of roundoff.
_USUAL_ROUNDINGS = 4
# In 8-bit dtypes that would excuse almost any error, so the allowance stops at this relative error.
_MAX_USUAL_ROUNDING = 1 / 16
# An error below this is never suspicious, since a GPU's default float32 product loses as much.
_MIN_ROUNDING_LIMIT = 2.0**-10
# The error at the example is only one sample, so another point must exceed it by this factor.
_MAX_ROUNDING_GROWTH = 4


class Screen(Reader):
    """Says which points of one space are suspicious, in one mode of autodiff."""

    def leave_out_masked(self) -> None:
        """Give no weight to the outputs that are infinite at the example, as masked ones are."""
        if self.read_example().defined[0]:
            return
        outputs = self.subject.fn(*map(jnp.asarray, self.subject.inputs(self.space.example)))
        pairs = zip(self.weights, map(to_host, outputs), strict=True)
        self.weights = [np.where(np.isinf(y) & np.isfinite(y).any(), 0, w) for w, y in pairs]

    def directions(
        self, points: Points, reference: Point | None = None, *, every_entry: bool = False
    ) -> list[Points]:
        """The two directions along which each point is moved.

        The first moves every entry in proportion to its own size. The second moves only the special
        entries, which are those that differ from `reference`, and is scaled by at least 1 so that
        it can leave a narrow branch around zero. It moves them all if no entry is special, or with
        `every_entry`.
        """
        checked = range(self.space.checked)
        reference, count = reference or self.space.example, len(points[0])
        special = [differs(points[k], reference[k]) for k in checked]
        some = np.any([mask.reshape(count, -1).any(axis=1) for mask in special], axis=0)
        relative, absolute = [], []
        for k in checked:
            size = np.nan_to_num(np.abs(points[k]), posinf=0)
            finite, typical = np.isfinite(points[k]), median(np.abs(reference[k]).reshape(-1))
            moves = special[k] | ~some.reshape(-1, *[1] * reference[k].ndim) | every_entry
            relative.append(np.where(size > 0, size, typical) * finite * self._random_signs[0][k])
            absolute.append(np.maximum(size, 1) * (moves & finite) * self._random_signs[1][k])
        return [relative, absolute]

    def __call__(
        self, points: Points, weights: Points | None = None, reference: Point | None = None
    ) -> Classification:
        """Classify the points. By default the reference is the example."""
        directions = self.directions(points, reference)
        found = self.classify_along(points, directions, weights, self.tolerances)
        # A zero is often at the edge of the domain, as the base is in `x**y`. Steps in x then leave
        # the domain, and the point is skipped, although y has a derivative there. So we look again,
        # and move only the other leaves.
        zeroed = self._zeroed_leaves(points, reference or self.space.example)
        has_both_kinds = zeroed.any(axis=0) & ~zeroed.all(axis=0)
        if len(again := np.flatnonzero((found.symptoms == Symptom.SKIPPED) & has_both_kinds)):
            some = row(points, again)
            moving_all = self.directions(some, reference, every_entry=True)
            others = [_holding(direction, zeroed[:, again]) for direction in moving_all]
            second = self.classify_along(
                some, others, weights and row(weights, again), self.tolerances
            )
            wrong = second.symptoms >= Symptom.NOT_FINITE
            found.symptoms[again[wrong]] = second.symptoms[wrong]
            found.scores[again[wrong]] = second.scores[wrong]
        return found

    def _zeroed_leaves(self, points: Points, reference: Point) -> np.ndarray:
        """For each checked leaf and each point, whether it has a zero that `reference` lacks."""
        zeros = ((points[k] == 0) & (reference[k] != 0) for k in range(self.space.checked))
        return np.array([mask.reshape(len(mask), -1).any(axis=1) for mask in zeros])

    def classify_example(self, tolerances: ScreenTolerances) -> Classification:
        """A first look at the example, which does not compile the kernel that measures noise."""
        example = self.space.repeated(1)
        directions = self.directions(example)
        return self.classify_along(example, directions, None, tolerances, measure_noise=False)

    def classify_along(
        self,
        points: Points,
        directions: list[Points],
        weights: Points | None,
        tolerances: ScreenTolerances,
        *,
        measure_noise: bool = True,
    ) -> Classification:
        found = self.read(points, directions, weights)
        first = classify(found, tolerances)
        gaps = np.flatnonzero(first.symptoms == Symptom.GAP)
        if not (measure_noise and len(gaps)):
            return first
        # Far from the example, the terms of a correct rule may cancel until only the rounding error
        # of its constants is left. And a large intermediate result may absorb a small step, even in
        # float64. Both look like a gap. So at the points with a gap we measure the effect of such
        # errors, and classify again.
        noise = self.noise(self.rows(points, directions, weights), gaps)
        return classify(found, tolerances, noise)

    def read_example(self) -> Readings:
        example = self.space.repeated(1)
        return self.read(example, self.directions(example), None)

    @cached_property
    def tolerances(self) -> ScreenTolerances:
        return self.own_tolerances()

    def own_tolerances(self) -> ScreenTolerances:
        """The tolerances, from the dtypes in the program and the readings at the example."""
        options, at_example = self.space.options, self.read_example()
        noises, gaps = [float64_roundoff()], []
        for slot, flow in zip(self.space.slots, self._dataflows, strict=False):
            opaque_roundoff = FLOAT64 if self._opens_kernels else flow.opaque_in_derivative
            noises.append(FLOAT64 if self._opens_kernels else flow.opaque)
            gaps.append(
                tolerance_for(roundoff(slot.dtype), flow, opaque_roundoff, options.rtol).relative
            )
        usual = max(_USUAL_ROUNDINGS * flow.working for flow in self._dataflows)
        return ScreenTolerances(
            noise=max(noises),
            floor=float(np.fmin(at_example.magnitude[0], 1.0)),
            constants=2 * max(flow.constants for flow in self._dataflows),
            gap=min(gaps),
            forward_gap=np.inf
            if options.surrogate
            else value_tolerance(self._dataflows, options.rtol),
            rounding=options.max_rounding
            or max(
                min(usual, _MAX_USUAL_ROUNDING),
                _MIN_ROUNDING_LIMIT,
                _MAX_ROUNDING_GROWTH * np.nan_to_num(at_example.rounding[0]),
            ),
        )


def _holding(direction: Points, held: np.ndarray) -> Points:
    """The direction with zeros where `held`, which has a flag for each leaf and each point."""
    pairs = zip(direction, held, strict=True)
    return [d * ~flags.reshape(-1, *[1] * (d.ndim - 1)) for d, flags in pairs]
