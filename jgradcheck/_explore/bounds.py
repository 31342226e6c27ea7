"""The option `within`: the range of a leaf's values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._problem.arguments import has_prefix, is_floating, listing


@dataclass(frozen=True)
class Bounds:
    """A range whose ends are values of the leaf's dtype, or infinite.

    For a complex entry, it applies to the real and the imaginary part separately.
    """

    low: float
    high: float

    def clip(self, values: np.ndarray) -> np.ndarray:
        if np.iscomplexobj(values):
            return self.clip(values.real) + 1j * self.clip(values.imag)
        return np.clip(values, self.low, self.high)

    def redrawn(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Replace each entry that is out of range by a random one inside, near the same end."""
        edge = self.clip(values)
        reach = np.minimum(self.high - self.low, np.maximum(np.abs(edge), 1.0))
        inside = edge + np.sign(edge - values) * reach * rng.uniform(0.1, 0.9, values.shape)
        return np.where((edge == values) | ~np.isfinite(values), values, inside)


def bounds_by_leaf(
    within: Mapping[str, Any], leaves: Sequence[Any], paths: Sequence[str]
) -> dict[int, Bounds]:
    """The bounds of each leaf that has some. A longer path overrides a prefix of itself."""
    numeric = {i: path for i, path in enumerate(paths) if _has_range(leaves[i])}
    found = {}
    for prefix in sorted(within, key=lambda prefix: len(str(prefix))):
        matches = [
            i for i, p in numeric.items() if isinstance(prefix, str) and has_prefix(p, prefix)
        ]
        if not matches:
            raise ValueError(
                f"`within` key {prefix!r} matches no array or float. "
                f"Choose from: {listing(list(numeric.values()))}."
            )
        low, high = _pair(prefix, within[prefix])
        for i in matches:
            dtype = jax.dtypes.canonicalize_dtype(getattr(leaves[i], "dtype", type(leaves[i])))
            found[i] = _inwards(low, high, dtype)
            if not found[i].low <= found[i].high:
                raise ValueError(
                    f"`within` for {prefix!r} is ({low:g}, {high:g}), an empty range for "
                    f"{paths[i]}, which is {dtype}. Give (low, high) with such a value inside."
                )
    return found


def _has_range(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | jax.Ref)
    return is_floating(leaf) or (is_array and jnp.issubdtype(leaf.dtype, jnp.number))


def _pair(prefix: str, given: Any) -> tuple[float, float]:
    def is_number(end: Any) -> bool:
        return isinstance(end, Real) or getattr(end, "shape", None) == ()

    if not (isinstance(given, tuple | list) and len(given) == 2 and all(map(is_number, given))):
        raise ValueError(
            f"`within` for {prefix!r} must be two numbers (low, high), not {given!r}. "
            "For an open end, use math.inf."
        )
    return float(given[0]), float(given[1])


def _inwards(low: float, high: float, dtype: Any) -> Bounds:
    """The bounds, rounded towards each other to values that the dtype has."""
    if not low <= high or low == math.inf or high == -math.inf:
        return Bounds(math.nan, math.nan)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        return Bounds(math.ceil(max(low, limits.min)), math.floor(min(high, limits.max)))
    real = jnp.finfo(dtype).dtype.type

    def rounded(end: float, inwards: float) -> float:
        nearest = real(end)
        outside = (float(nearest) - end) * inwards < 0
        return float(np.nextafter(nearest, real(inwards * math.inf)) if outside else nearest)

    return Bounds(rounded(low, 1), rounded(high, -1))
