"""Is an estimator unbiased? The stages for a check with `average_over`.

Let F(x) be the mean of f(x, key) over keys. Its change along a segment is the integral of its
gradient. So for t uniform on [-1, 1], and at any length of the step v,

    (f(x + v, key) - f(x - v, key)) / 2  -  g(x + t v, key) · v

has mean zero if g is unbiased. We call the first term the true slope, the second the claimed slope,
and their difference the gap. All three are divided by the step's length.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from statistics import NormalDist

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.findings import Agreement, Doubt, Fault, Finding
from jgradcheck._numerics.moments import Moments

_TINY = 1e-300  # It stands in for a slope of exactly zero in a denominator.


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
class BiasBounds:
    """What the bounds on one leaf's gap depend on, besides the draws.

    Attributes:
        jump: The most that the function changed when a branch that the leaf helps to decide was
            forced the other way. None if there is no such branch.
        value_roundoff: The unit roundoff of the function's values.
        gradient_roundoff: That of the estimator.
        cancellation: The slope that its rounding can leave where terms cancel, to judge by the size
            of the other leaves' gradients.
        rtol: The user's.
        leaves: How many leaves share the chance of a false failure.
    """

    jump: float | None
    value_roundoff: float
    gradient_roundoff: float
    cancellation: float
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

    def of_chance(self, sample: SlopeSample, look: int, jump: float) -> float:
        """Bernstein's bound on the mean gap's error, given a size that a jump may well have.

        Its second term is what an event can contribute that is too rare to have come up.
        """
        sigmas, gap = self.sigmas(look), sample.gap
        unseen = 0 if self.jump is None else max(self.jump, jump) / sample.step
        largest = max(gap.largest, unseen)
        return sigmas * gap.error + sigmas**2 / 2 * largest / max(gap.count, 1)

    def tail_index(self, sample: SlopeSample) -> float:
        return sample.gap.tail_index(self.floor(sample))


def is_biased(sample: SlopeSample, bounds: BiasBounds, look: int) -> bool:
    """Whether the gap is beyond chance.

    A score-function estimator makes up for a rare outcome in all the other draws, in proportion to
    the function's value. So until that outcome is seen, a gap may be as large as a jump to zero.
    """
    bound = bounds.of_chance(sample, look, sample.values.largest) + bounds.floor(sample)
    has_light_tail = bounds.tail_index(sample) < limits.MAX_TAIL_INDEX
    return has_light_tail and abs(sample.gap.mean) > bound


class Confirmation(Enum):
    """What a shorter segment says of a bias along a longer one."""

    CONFIRMED = auto()
    REFUTED = auto()  # The bias was in the outer part of the longer segment.
    CHANGED = auto()  # There is a bias, but of another size. A yet shorter segment must decide.
    OPEN = auto()


def confirmation(
    longer: SlopeSample, shorter: SlopeSample, bounds: BiasBounds, look: int
) -> Confirmation:
    """A bias at the point shows alike on every short segment. One that is only nearby fades."""
    first, second, factor = longer.gap.mean, shorter.gap.mean, limits.MAX_CHANGE_OF_REAL_BIAS
    if is_biased(shorter, bounds, look):
        is_alike = first * second > 0 and abs(first) / factor <= abs(second) <= abs(first) * factor
        return Confirmation.CONFIRMED if is_alike else Confirmation.CHANGED
    most = abs(second) + bounds.of_chance(shorter, look, shorter.values.deviation)
    has_faded = most < max(abs(first) / factor, bounds.floor(shorter))
    return Confirmation.REFUTED if has_faded else Confirmation.OPEN


def judge_draws(
    aligned: SlopeSample,
    across: SlopeSample | None,
    bounds: BiasBounds,
    look: int,
    is_constant: Callable[[], bool],
) -> Finding:
    """An agreement if the draws rule out any bias that matters, or else the doubt that is left.

    Args:
        aligned: Along the estimator's own mean, where a wrong factor shows best.
        across: Along the direction in which other draws put the gap. None for a single number.
        is_constant: Whether draws of the function stay the same in float64 when the leaf moves.
    """
    most = abs(aligned.gap.mean) + bounds.of_chance(aligned, look, aligned.values.deviation)
    is_flat = aligned.true.largest <= bounds.rounding(aligned)
    if is_flat and not is_constant():
        return Finding(Doubt.UNRESOLVED)
    # Even a leaf that cancels changes the rounding, which now and then makes a draw jump.
    is_flat = is_flat or (aligned.claimed.largest <= bounds.cancellation and is_constant())
    finding = (_judge_flat if is_flat else _judge_slope)(aligned, bounds, most)
    if isinstance(finding.reason, Agreement) and _is_suspicious(across, bounds):
        return finding.because(Doubt.TOO_FEW_DRAWS)
    return finding


def _judge_slope(sample: SlopeSample, bounds: BiasBounds, most: float) -> Finding:
    """`most` is the largest gap that the draws leave possible."""
    error = abs(sample.gap.mean) / max(abs(sample.true.mean), abs(sample.claimed.mean), _TINY)
    of_slope = sample.claimed.tail_index(bounds.rounding(sample))
    if max(bounds.tail_index(sample), of_slope) >= limits.MAX_TAIL_INDEX:
        return Finding(Doubt.HEAVY_TAIL, error)
    sensitivity = (most + bounds.floor(sample)) / max(sample.slope, _TINY)
    is_useful = sensitivity <= useful_sensitivity(bounds)
    return Finding(Agreement.MEASURED if is_useful else Doubt.TOO_FEW_DRAWS, error, sensitivity)


def _judge_flat(sample: SlopeSample, bounds: BiasBounds, most: float) -> Finding:
    """Draws of the function do not change with the leaf, so the true slope seems to be zero."""
    claimed, zero = sample.claimed, Finding(Agreement.ZERO_GRADIENT, error=0.0)
    is_rounding = claimed.largest <= bounds.cancellation
    if bounds.jump is not None:
        # A leaf that cancels, as a shift of all logits does, leaves only rounding in the estimator.
        cancels = is_rounding and claimed.largest > 0
        is_negligible = most <= limits.MIN_BIAS * sample.values.rms
        return zero if cancels and is_negligible else Finding(Doubt.RARE_EVENT)
    is_centred = most <= limits.MAX_BIAS_FOR_PASS * claimed.deviation
    return zero if is_rounding or is_centred else Finding(Doubt.TOO_FEW_DRAWS)


def useful_sensitivity(bounds: BiasBounds) -> float:
    return max(limits.MAX_BIAS_FOR_PASS, limits.MAX_SENSITIVITY_IN_RTOLS * (bounds.rtol or 0))


def _is_suspicious(sample: SlopeSample | None, bounds: BiasBounds) -> bool:
    if sample is None:
        return False
    chance = limits.MIN_BOUNDS_OF_REAL_DIFFERENCE * sample.gap.error
    return abs(sample.gap.mean) > chance + bounds.floor(sample)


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
    return Finding(Fault.BIASED, abs(sample.gap.mean) / max(abs(sample.true.mean), _TINY))
