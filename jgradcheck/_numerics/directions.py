"""Random directions in a leaf, and cotangents that give every output a like share."""

from collections.abc import Iterable, Sequence

import numpy as np

from jgradcheck._numerics.ladder import Slopes

# Outputs within this factor of the median slope count as its peers. Along a random direction some
# are that much smaller by chance, and amplifying those would drown the rest.
_PEERS = 16
# An output this far below the largest of its array may be rounding debris: it is amplified no more.
_DEBRIS = 2.0**-28
_MEDIAN_SAMPLE = 2**16  # Entries that settle a median well enough to set a scale.


def median(values: np.ndarray, default: float = 1.0) -> float:
    """The typical size among the positive, finite `values`."""
    sample = values[:: values.size // _MEDIAN_SAMPLE | 1]
    sample = sample[(sample > 0) & (sample < np.inf)]
    return float(np.median(sample)) if sample.size else default


def signed(rng: np.random.Generator, size: int) -> np.ndarray:
    """Random signs, with sizes between 1/2 and 1 so that no entry is skipped."""
    values = rng.random(size, dtype=np.float32)
    values -= 0.5
    values += np.copysign(np.float32(0.5), values)
    return values


def part(vector: np.ndarray, start: int, stop: int) -> np.ndarray:
    """`vector` with zeros outside a range."""
    kept = np.zeros_like(vector)
    kept[start:stop] = vector[start:stop]
    return kept


def relative_scale(leaf: np.ndarray) -> np.ndarray:
    """Each entry's own size, so that no step crosses zero. An infinite entry does not move.

    It is in single precision unless the leaf's range needs more.
    """
    scale = np.abs(leaf.reshape(-1))
    scale = scale.astype(np.float64 if scale.itemsize == 8 else np.float32, copy=False)
    scale = np.repeat(scale, 2) if np.iscomplexobj(leaf) else scale
    scale[scale == 0] = median(scale)
    scale[~np.isfinite(scale)] = 0
    return scale


def absolute_scale(relative: np.ndarray, least: float) -> np.ndarray:
    """A scale on which tiny entries move as much as the others."""
    return np.where(relative > 0, np.maximum(relative, least), 0.0)


def equalising(probes: Iterable[Slopes], spans: Sequence[slice], tolerance: float) -> np.ndarray:
    """Sizes of weights, typically 1, under which large outputs do not hide small ones.

    The first probe is on the relative scale. Its curvature counts as signal, because where a slope
    crosses zero a rule can be no more accurate than its neighbourhood.
    """
    level, noise = np.zeros((2, spans[-1].stop))
    first = True
    for probe in probes:
        _raise_to(probe, level, noise, tolerance, with_curvature=first)
        first = False
        del probe  # With millions of outputs, the next one needs its room.
    typical = median(level)
    silent = level == 0
    for span in spans:
        np.maximum(level[span], _DEBRIS * level[span].max(initial=0.0), out=level[span])
    np.clip(typical, level, _PEERS * level, out=level)
    level[silent] = typical
    return typical / np.maximum(level, noise, out=level)


def _raise_to(
    probe: Slopes, level: np.ndarray, noise: np.ndarray, tolerance: float, *, with_curvature: bool
) -> None:
    """Raise each output's `level` and `noise` to those of a probe, in units of its median slope."""
    signal = np.abs(probe.slope)
    if probe.coarse is not probe.slope:
        np.maximum(signal, np.abs(probe.coarse), out=signal)
    signal[signal <= probe.bar] = 0
    if with_curvature:
        np.add(signal, probe.curvature, out=signal, where=signal > 0)
    unit = median(signal, default=median(probe.bar))
    signal /= unit
    np.maximum(level, signal, out=level)
    bar = np.maximum(probe.bar, probe.coarse_bar, out=signal)
    bar /= max(tolerance * unit, median(bar, default=0.0))
    np.maximum(noise, bar, out=noise)
