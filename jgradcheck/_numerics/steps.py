"""The sequences of relative steps at which differences are taken, for a unit roundoff `u`."""

import numpy as np

from jgradcheck._numerics.dataflow import FLOAT64

# The quick sequence ends where rounding costs this share of the tolerance. That leaves room for
# outputs that are thousands of times larger than their change.
_MAX_ROUNDING_SHARE = 2.0**-12
_MIN_QUICK_STEP = 2.0**-27  # A finer step would be absorbed by ordinary cancellation.
MIN_STEPS = 4  # The fewest that give two estimates with error bounds.


def all_steps(u: float) -> np.ndarray:
    """Relative steps from a sizeable share of the input down to a few units in its last place.

    In float64 those are 2^-3, 2^-6, ..., 2^-48. Narrower arithmetic has them closer together.
    """
    bits = round(-np.log2(u))
    stride = 3 if u <= FLOAT64 else 2 if bits > 16 else 1
    return 2.0 ** -np.arange(stride, max(bits - stride, stride * MIN_STEPS + 1), stride)


def quick_steps(u: float, tolerance: float) -> np.ndarray:
    """The few steps that settle an ordinary function in float64. Narrower arithmetic needs all."""
    steps = all_steps(u)
    if u > FLOAT64:
        return steps
    finest = max(u / (tolerance * _MAX_ROUNDING_SHARE), _MIN_QUICK_STEP)
    return steps[: max(np.count_nonzero(steps >= finest), MIN_STEPS)][-MIN_STEPS:]


def between_kinks(quick: np.ndarray, kinks: int) -> np.ndarray:
    """The quick steps, or shorter ones if the function has so many kinks that those cross some.

    A relative step h crosses about h times as many as there are. The steps that cross none are
    close to the noise, so they only halve from one to the next.
    """
    longest = 2.0 ** -np.ceil(np.log2(2 * kinks)) if kinks else np.inf
    return quick if quick[1] <= longest else longest / 2.0 ** np.arange(MIN_STEPS)


def both_sides(steps: np.ndarray) -> np.ndarray:
    """The order in which values are taken and stored: each step, then each step back."""
    return np.concatenate([steps, -steps])
