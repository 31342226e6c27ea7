"""Is an estimator unbiased? The stages for a check with `average_over`.

Let F(x) be the mean of f(x, key) over keys. Its change along a segment is the integral of its
gradient. So for t uniform on [-1, 1], and at any length of the step v,

    (f(x + v, key) - f(x - v, key)) / 2  -  g(x + t v, key) · v

has mean zero if g is unbiased. We call the first term the true slope, the second the claimed slope,
and their difference the gap. All three are divided by the step's length.
"""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import NormalDist

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.findings import Agreement, Doubt, Fault, Finding
from jgradcheck._numerics.moments import Moments


@dataclass
class SlopeSample:
    """Draws of the two slopes, at one step length.

    Attributes:
        step: That length, relative to the scale of the leaf's entries.
        values: Those of the function at the segment's ends.
        non_finite: How many draws were left out, because something in them was not finite.
    """

    step: float
    true: Moments = field(default_factory=Moments)
    claimed: Moments = field(default_factory=Moments)
    gap: Moments = field(default_factory=Moments)
    values: Moments = field(default_factory=Moments)
    non_finite: int = 0

    @property
    def slope(self) -> float:
        return min(abs(self.true.mean), abs(self.claimed.mean))


@dataclass(frozen=True)
class Setting:
    """What the bounds on one leaf's gap depend on, besides the draws.

    Attributes:
        jumps: Whether the leaf can move a draw across a branch, so that the function jumps.
        value_roundoff: The unit roundoff of the function's values.
        gradient_roundoff: That of the estimator.
        rtol: The user's.
        leaves: How many leaves share the chance of a false failure.
    """

    jumps: bool
    value_roundoff: float
    gradient_roundoff: float
    rtol: float | None
    leaves: int

    def sigmas(self, look: int) -> float:
        """How many standard errors are significant, the `look`-th time that a leaf is judged.

        The shares 1 / (k (k + 1)) add up to 1 over any number of looks. Each look has two
        directions, and each of those two signs.
        """
        chance = limits.MAX_CHANCE_OF_FALSE_BIAS / (4 * self.leaves * look * (look + 1))
        return -NormalDist().inv_cdf(chance)

    def rounding(self, sample: SlopeSample) -> float:
        """What the rounding of the values can do to the true slope."""
        roundings = limits.MAX_ROUNDINGS_OF_SAME_FUNCTION * self.value_roundoff
        return roundings * sample.values.rms / sample.step

    def floor(self, sample: SlopeSample) -> float:
        """A gap that is no bias however many draws show it: rounding, and what `rtol` allows."""
        share = max(limits.MIN_BIAS, limits.MAX_ROUNDINGS_PER_PASS * self.gradient_roundoff)
        noise = limits.MAX_ROUNDINGS_OF_SAME_FUNCTION * self.value_roundoff * sample.claimed.rms
        slope = max(abs(sample.true.mean), abs(sample.claimed.mean))
        return (self.rtol or share) * slope + noise + self.rounding(sample)

    def bound(self, sample: SlopeSample, look: int, jump: float) -> float:
        """Bernstein's bound on the mean gap's error, given the size of a jump in the function.

        Its second term is what an event can contribute that is too rare to have come up.
        """
        sigmas, gap = self.sigmas(look), sample.gap
        largest = max(gap.largest, self.jumps * jump / sample.step)
        return sigmas * gap.error + sigmas**2 / 2 * largest / max(gap.count, 1)

    def tail_index(self, sample: SlopeSample) -> float:
        return sample.gap.tail_index(self.floor(sample))


def is_biased(sample: SlopeSample, setting: Setting, look: int) -> bool:
    """Whether the gap is beyond chance.

    A score-function estimator makes up for a rare outcome in all the other draws, in proportion to
    the function's value. So until that outcome is seen, a gap may be as large as a jump to zero.
    """
    bound = setting.bound(sample, look, sample.values.largest) + setting.floor(sample)
    has_light_tail = setting.tail_index(sample) < limits.MAX_TAIL_INDEX
    return has_light_tail and abs(sample.gap.mean) > bound


class Confirmation(Enum):
    """What a shorter segment says of a bias along a longer one."""

    CONFIRMED = auto()
    REFUTED = auto()  # The bias was in the outer part of the longer segment.
    CHANGED = auto()  # There is a bias, but of another size. A yet shorter segment must decide.
    OPEN = auto()


def confirmation(
    longer: SlopeSample, shorter: SlopeSample, setting: Setting, look: int
) -> Confirmation:
    """A bias at the point shows alike on every short segment. One that is only nearby fades."""
    first, second, factor = longer.gap.mean, shorter.gap.mean, limits.MAX_CHANGE_OF_REAL_BIAS
    if is_biased(shorter, setting, look):
        is_alike = first * second > 0 and abs(first) / factor <= abs(second) <= abs(first) * factor
        return Confirmation.CONFIRMED if is_alike else Confirmation.CHANGED
    most = abs(second) + setting.bound(shorter, look, shorter.values.deviation)
    has_faded = most < max(abs(first) / factor, setting.floor(shorter))
    return Confirmation.REFUTED if has_faded else Confirmation.OPEN


def judge_draws(
    aligned: SlopeSample, across: SlopeSample | None, setting: Setting, look: int
) -> Finding:
    """An agreement if the draws rule out any bias that matters, and otherwise the doubt that is left.

    Args:
        aligned: Along the estimator's own mean, where a wrong factor shows best.
        across: Along the direction in which other draws put the gap. None for a single number.
    """
    gap, rounding = abs(aligned.gap.mean), setting.rounding(aligned)
    most = gap + setting.bound(aligned, look, aligned.values.deviation)
    is_flat = aligned.true.largest <= rounding
    if is_flat and setting.jumps and not 0 < aligned.claimed.largest <= rounding:
        return Finding(Doubt.RARE_EVENT)
    if is_flat:  # The true slope is zero, so the estimator is held to its own noise.
        is_zero = aligned.claimed.largest <= rounding
        is_centred = most <= limits.MAX_BIAS_FOR_PASS * aligned.claimed.deviation
        if (is_zero or is_centred) and not _is_suspicious(across, setting):
            return Finding(Agreement.ZERO_GRADIENT, error=0.0)
        return Finding(Doubt.TOO_FEW_DRAWS)
    size = max(abs(aligned.true.mean), abs(aligned.claimed.mean))
    error = gap / size if size else math.nan
    sensitivity = (most + setting.floor(aligned)) / aligned.slope if aligned.slope else math.inf
    tail_index = max(setting.tail_index(aligned), aligned.claimed.tail_index(rounding))
    if tail_index >= limits.MAX_TAIL_INDEX:
        return Finding(Doubt.HEAVY_TAIL, error)
    if sensitivity > useful_sensitivity(setting) or _is_suspicious(across, setting):
        return Finding(Doubt.TOO_FEW_DRAWS, error, sensitivity)
    return Finding(Agreement.MEASURED, error, sensitivity)


def useful_sensitivity(setting: Setting) -> float:
    return max(limits.MAX_BIAS_FOR_PASS, limits.MAX_SENSITIVITY_IN_RTOLS * (setting.rtol or 0))


def _is_suspicious(sample: SlopeSample | None, setting: Setting) -> bool:
    if sample is None:
        return False
    chance = limits.MIN_BOUNDS_OF_REAL_DIFFERENCE * sample.gap.error
    return abs(sample.gap.mean) > chance + setting.floor(sample)


def is_too_often(non_finite: int, draws: int) -> bool:
    """Whether draws are non-finite more often than a uniform number is exactly zero."""
    return non_finite >= limits.MIN_NON_FINITE_DRAWS and non_finite > limits.MAX_FREAK_SHARE * draws


def judge_point(entries: int, draws: int, undefined: int, non_finite: int) -> Finding | None:
    """What the draws at the point itself decide: the function's, and one leaf's estimator."""
    if not entries:
        return Finding(Agreement.EMPTY, error=0.0)
    if is_too_often(undefined, draws):
        return Finding(Doubt.UNDEFINED)
    return (
        Finding(Fault.NON_FINITE, math.inf) if is_too_often(non_finite - undefined, draws) else None
    )


def finding_of_bias(sample: SlopeSample) -> Finding:
    """For a bias that has been confirmed."""
    true = abs(sample.true.mean)
    return Finding(Fault.BIASED, abs(sample.gap.mean) / true if true else math.inf)
