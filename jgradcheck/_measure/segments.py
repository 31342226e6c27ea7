"""The draws at the point, and those along segments through it, for a check with `average_over`."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jgradcheck._evaluate.draws import Sampler, unit_of
from jgradcheck._judge.expectation import BiasBounds, SlopeSample
from jgradcheck._numerics.arrays import rms
from jgradcheck._program.core.walk import Site

_PILOT_DRAWS = 512  # For each trial of a step. That measures a spread to about 5%.
_PILOTS_IN_BUDGET = 128  # With a small budget a trial takes at most this share of a leaf's part.
_FORCINGS_IN_BUDGET = 16  # And the forcing of all branches takes at most this share of the whole.
_FIRST_STEP, _LONGEST_STEP = 0.5, 2.0**16
SHORTEST_STEP = 2.0**-13  # In float32 the rounding of a shorter one would pass for a bias.
# A segment stands for the point if the estimator's spread at its ends is within this factor of that
# at the point, and if its mean along the segment is within this share of that at the point.
_MAX_CHANGE_OF_SPREAD, _MAX_CHANGE_OF_MEAN = 2.0, 0.25
_NEGLIGIBLE_SHARE = 0.05  # Of the estimator's size, where its mean is near zero.
_ERRORS_OF_CHANCE = 3
# The noise of the gap, relative to the estimator's own. Over the first figure it comes from too few
# jumps, and a longer step helps. Under the second, a shorter step has little left to gain.
_TOO_NOISY, _QUIET_ENOUGH = 2.0, 0.25
_OUTLIER = 5  # Jumps of this many standard deviations are in under 4% of the draws.
_MIN_GAIN = 1.15  # Doubling or halving the step must cut that noise by this factor.


class AtPoint:
    """The estimator's mean and spread at the point itself, for all leaves at once.

    Attributes:
        means: For each leaf, entry by entry.
        non_finite: For each leaf, how many draws were not finite.
        undefined: In how many draws the function itself was not.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self.count, self.undefined = sampler, 0, 0
        self.non_finite = [0] * len(sampler.point)
        self._sums = [np.zeros(x.size) for x in sampler.point]
        self._squares = [np.zeros(x.size) for x in sampler.point]
        # Sums of squares are taken about a first estimate of the mean, or they would cancel.
        (first,) = sampler.draw(sampler.batch, {})
        self._offsets = [np.asarray(total, float) / sampler.batch for total in first.sums]

    def add(self, draws: int) -> None:
        for drawn in self._sampler.draw(draws, {}, offsets=self._offsets):
            self.count += drawn.claimed.size
            self.undefined += int(np.count_nonzero(~np.isfinite(drawn.ends[0])))
            for leaf in range(len(self._sums)):
                unit = float(unit_of(self._offsets[leaf]))
                self._sums[leaf] += np.asarray(drawn.sums[leaf])
                self._squares[leaf] += np.asarray(drawn.squares[leaf], float) * unit**2
                self.non_finite[leaf] += int(drawn.non_finite[leaf])

    def mean(self, leaf: int) -> np.ndarray:
        return self._offsets[leaf] + self._sums[leaf] / max(self.count, 1)

    def noise(self, leaf: int) -> float:
        """The root mean square distance of one draw of the leaf's gradient from its mean."""
        squares = self._squares[leaf] - self._sums[leaf] ** 2 / max(self.count, 1)
        return math.sqrt(max(squares.sum(), 0) / max(self.count - 1, 1))

    def size_of_mean(self, leaf: int) -> float:
        """The norm of the mean, less what the noise of so many draws adds to it."""
        squared = np.square(self.mean(leaf)).sum() - self.noise(leaf) ** 2 / max(self.count, 1)
        return math.sqrt(max(squared, 0))


def jumps_by_branch(sampler: Sampler) -> dict[Site, float]:
    """For each random branch, the most that the function changed when that was forced."""
    problem = sampler.problem
    jumps = dict.fromkeys([*problem.draws.branches, *problem.draws.samplers], 0.0)
    share = sampler.budget / (_FORCINGS_IN_BUDGET * max(len(problem.forcible), 1))
    for position, site in enumerate(problem.forcible):
        draws = sampler.rounded(min(_PILOT_DRAWS, share))
        for drawn in sampler.draw(draws, {}, forced=position) if draws <= sampler.left / 2 else ():
            sizes = np.abs(drawn.ends[0] - drawn.ends[1])
            jumps[site] = float(sizes[np.isfinite(sizes)].max(initial=0))
    return jumps


def scale_of(leaf: np.ndarray) -> np.ndarray:
    """How far each entry moves for a step of 1. What may be probabilities or scales stay such."""
    x = np.nan_to_num(leaf.astype(float), posinf=0, neginf=0)
    if (x > 0).all():
        return np.minimum(x, 1 - x) if (x < 1).all() else x
    return np.maximum(np.abs(x), rms(x) or 1.0)


@dataclass(frozen=True)
class Segments:
    """Segments through the point along which one leaf moves.

    A direction has entries between -1 and 1. Times `scale` and a step, it is half of a segment.
    """

    sampler: Sampler
    leaf: int
    bounds: BiasBounds

    @cached_property
    def scale(self) -> np.ndarray:
        return scale_of(self.sampler.point[self.leaf])

    def towards(self, gradient: np.ndarray) -> np.ndarray:
        """A direction along which this gradient has a large slope, with no entry far ahead."""
        effect = gradient * self.scale
        return np.clip(effect / rms(effect), -1, 1) if rms(effect) else self.random_signs()

    def random_signs(self) -> np.ndarray:
        return np.random.default_rng(self.sampler.spent).choice([-1.0, 1.0], self.scale.size)

    def add(
        self,
        samples: list[SlopeSample],
        direction: np.ndarray,
        draws: int,
        *,
        at: float = np.nan,
        random_signs: bool = False,
        again: bool = False,
    ) -> np.ndarray:
        """Add the same draws to each of some samples.

        Returns the sum of the gaps times the signs of the entries. With random signs, that points
        to where the bias lies.
        """
        step, by_entry = samples[0].step, np.zeros(direction.size)
        moves = {self.leaf: step * self.scale * direction}
        for drawn in self.sampler.draw(draws, moves, at=at, random_signs=random_signs, again=again):
            is_finite = np.isfinite(drawn.ends).all(axis=0) & np.isfinite(drawn.claimed)
            (upper, lower), claimed = drawn.ends[:, is_finite], drawn.claimed[is_finite] / step
            true = (upper - lower) / (2 * step)
            for sample in samples:
                sample.true.add(true)
                sample.claimed.add(claimed)
                sample.gap.add(true - claimed)
                sample.values.add(np.concatenate([upper, lower]))
                sample.non_finite += int(np.count_nonzero(~is_finite))
            by_entry += np.asarray(drawn.gap_by_entry[self.leaf]) / step
        return by_entry

    def sample(self, direction: np.ndarray, step: float, draws: int) -> SlopeSample:
        self.add([sample := SlopeSample(step)], direction, draws)
        return sample

    def best_step(self, gradient: np.ndarray) -> float:
        """The step with the least noise among those that stand for the point.

        The method has no truncation error, so the choice only decides how many draws it needs. A
        longer step sees more jumps, and a shorter one less curvature.
        """
        direction = np.where(gradient != 0, np.sign(gradient), self.random_signs())
        step = _FIRST_STEP
        while (noise := self._noise(direction, step)) is None and step > SHORTEST_STEP:
            step /= 2
        can_grow = step == _FIRST_STEP and noise is not None and noise > _TOO_NOISY
        while noise is not None and noise > (_TOO_NOISY if can_grow else _QUIET_ENOUGH):
            other = step * 2 if can_grow else step / 2
            is_in_range = SHORTEST_STEP <= other <= _LONGEST_STEP
            found = self._noise(direction, other) if is_in_range else None
            if found is None or (found * _MIN_GAIN > noise and math.isfinite(noise)):
                break
            step, noise = other, found
        return step

    def _noise(self, direction: np.ndarray, step: float) -> float | None:
        """The gap's noise over the slope's. None if the segment does not stand for the point."""
        share = self.sampler.budget / (_PILOTS_IN_BUDGET * len(self.sampler.point))
        draws = self.sampler.rounded(min(_PILOT_DRAWS, share))
        if 4 * draws > self.sampler.left:
            return None
        along, centre, *ends = samples = [SlopeSample(step) for _ in range(4)]
        for sample, at in zip(samples, (np.nan, 0, -1, 1), strict=True):
            self.add([sample], direction, draws, at=at, again=sample is not along)
        if any(sample.non_finite for sample in samples):
            return None
        own, rounding = centre.claimed, self.bounds.rounding(centre)
        least = rounding + _NEGLIGIBLE_SHARE * abs(own.mean)
        spreads = [max(sample.claimed.deviation, least) for sample in (centre, *ends)]
        if any(max(x, spreads[0]) > _MAX_CHANGE_OF_SPREAD * min(x, spreads[0]) for x in spreads):
            return None
        allowed = max(_MAX_CHANGE_OF_MEAN * abs(own.mean), _NEGLIGIBLE_SHARE * own.rms, rounding)
        chance = _ERRORS_OF_CHANCE * math.hypot(along.claimed.error, own.error)
        if abs(along.claimed.mean - own.mean) > allowed + chance:
            return None
        size = max(along.claimed.rms, abs(along.true.mean))
        noise = along.gap.deviation / size if size else math.inf
        is_from_few = noise > _TOO_NOISY and along.gap.largest > _OUTLIER * along.gap.deviation
        has_too_few_jumps = self.bounds.jump is not None and (is_from_few or not along.true.largest)
        return math.inf if has_too_few_jumps else noise
