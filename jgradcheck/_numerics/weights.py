"""Weights for the outputs, under which a large output does not hide an error in a small one."""

from collections.abc import Iterable, Sequence

import numpy as np

from jgradcheck._numerics.arrays import median
from jgradcheck._numerics.slopes import Slopes

# Along a random direction, some outputs have a slope this many times below the median by chance
# alone. We do not amplify those, because their noise would drown the rest.
_MAX_CHANCE_SHORTFALL = 16
# A slope under this share of the largest in its array may be nothing but rounding error, so it is
# amplified no further.
_MIN_RELATIVE_SLOPE = 2.0**-28


def equalising(pilots: Iterable[Slopes], spans: Sequence[slice], tolerance: float) -> np.ndarray:
    """For each output, the size of a weight that gives it a typical share of the summed slope.

    Args:
        pilots: The outputs' slopes along a few directions, the first on the inputs' own scale. Its
            curvature counts as slope too, because where a slope crosses zero a rule can be no more
            accurate than it is nearby.
        spans: Where each output array lies in the vector of outputs.
        tolerance: An output whose error bound is over this share of the typical slope is too noisy
            to be amplified.
    """
    level, noise = np.zeros((2, spans[-1].stop))
    first = True
    for pilot in pilots:
        _raise_to(pilot, level, noise, tolerance, with_curvature=first)
        first = False
        del pilot  # With millions of outputs, the next one needs this memory.
    typical, constant = median(level), level == 0
    for span in spans:
        np.maximum(level[span], _MIN_RELATIVE_SLOPE * level[span].max(initial=0.0), out=level[span])
    np.clip(typical, level, _MAX_CHANCE_SHORTFALL * level, out=level)
    level[constant] = typical
    return typical / np.maximum(level, noise, out=level)


def _raise_to(
    pilot: Slopes, level: np.ndarray, noise: np.ndarray, tolerance: float, *, with_curvature: bool
) -> None:
    """Raise each output's `level` and `noise` to those of a pilot, in units of its median slope."""
    signal = np.abs(pilot.slope)
    if pilot.coarse_slope is not pilot.slope:
        np.maximum(signal, np.abs(pilot.coarse_slope), out=signal)
    signal[signal <= pilot.bound] = 0
    if with_curvature:
        np.add(signal, pilot.curvature, out=signal, where=signal > 0)
    unit = median(signal, default=median(pilot.bound))
    signal /= unit
    np.maximum(level, signal, out=level)
    bound = np.maximum(pilot.bound, pilot.coarse_bound, out=signal)
    bound /= max(tolerance * unit, median(bound, default=0.0))
    np.maximum(noise, bound, out=noise)
