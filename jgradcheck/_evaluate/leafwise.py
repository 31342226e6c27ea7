"""Arithmetic over one whole leaf: in NumPy for a small input, and on the device for a large one.

Each function takes the array module as `xp`, so both places run the same code. On the device it is
compiled once for each shape, keeps the leaf's sharding, and makes no temporary of the leaf's size.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._numerics.arrays import rms
from jgradcheck._problem.vectors import to_host, width

# Up to this many entries, the host does the arithmetic in less time than it takes to compile it.
LARGE = 2**20
# Up to this many, an array in float64 takes 128 MB at most, so it may be kept to save time.
HUGE = 2**24

POSITIVE = (np.int8(1), np.int8(1))  # As `signs`, for every entry of a real or complex leaf.

# The multipliers of MurmurHash3's last step, in which every input bit affects every output bit.
_MIXERS = (0x85EBCA6B, 0xC2B2AE35)
_LONG_ROW = 64  # The sums of such rows take far less memory than the leaf.


def on_host(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(np, *(to_host(x) if isinstance(x, jax.Array) else x for x in args))


def on_device(fn: Callable[..., Any], *args: Any) -> Any:
    return _jitted(fn)(*args)


@cache
def _jitted(fn: Callable[..., Any]) -> Any:
    reuse: dict[str, Any] = {"donate_argnums": 3, "keep_unused": True} if fn is moved else {}
    return jax.jit(partial(fn, jnp), **reuse)


def direction_dtype(dtype: Any) -> np.dtype:
    """Directions are in single precision unless the leaf's range needs more."""
    return np.dtype(dtype if dtype.itemsize > 4 else np.float32)


def moved(xp: Any, x: Any, direction: Any, step: Any, spent: Any) -> Any:
    """`x + step * direction`, in the dtype of `step`. It takes over the memory of `spent`."""
    if direction is None:
        return x.astype(step.dtype)
    dtype = direction_dtype(step.dtype)
    return (x.astype(dtype) + step.astype(dtype) * direction.astype(dtype)).astype(step.dtype)


def sizes(xp: Any, x: Any) -> Sequence[Any]:
    """Over the finite entries but zeros: the sum of binary exponents, the count, and the largest.

    The first two give a geometric mean. Unlike a median, that needs no sorting on the device.
    """
    size = xp.abs(x.astype(direction_dtype(x.dtype)))
    usable = (size > 0) & (size < np.inf)
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    kind = np.finfo(size.dtype)  # Reading the exponent's bits is quicker than `frexp`.
    bits = xp.where(usable, size, size.dtype.type(1)).view(f"int{kind.bits}")
    exponent = (bits >> kind.nmant) - (kind.maxexp - 1)
    largest = xp.max(size, where=usable, initial=0)
    return [*_sums(xp, exponent.astype(dtype), usable.astype(dtype)), largest]


def scale(xp: Any, x: Any, typical: float, least: float) -> Any:
    """Each entry's size: `typical` for a zero, at least `least`, and 0 if it is not finite."""
    size = xp.abs(x.astype(direction_dtype(x.dtype)))
    return xp.where(size < np.inf, xp.maximum(xp.where(size == 0, typical, size), least), 0)


def drawn(
    xp: Any, x: Any, key: Any, typical: float, least: float, weight: float, signs: Any
) -> Any:
    """A random direction, whose entries are between 1/2 and 1 times `weight` times their scale.

    Args:
        xp: The array module.
        x: The leaf. An entry's scale is its own size, and an infinite entry does not move.
        key: An unsigned 32-bit integer.
        typical: The scale of an entry that is zero.
        least: No scale is smaller.
        weight: A factor for all entries.
        signs: None for random ones.
    """
    longest = weight * scale(xp, x, typical, least)
    parts = [_signed(xp, x, key, part).astype(longest.dtype) for part in range(width(x.dtype))]
    if signs is not None:
        parts = [xp.abs(v) * sign.astype(v.dtype) for v, sign in zip(parts, signs, strict=False)]
    real, *imaginary = ((longest * part).astype(direction_dtype(x.dtype)) for part in parts)
    return real + 1j * imaginary[0] if imaginary else real


def signs(xp: Any, gradient: Any) -> Sequence[Any]:
    """For each real of an entry, in one byte: the sign of the moves that make its term positive."""
    parts = _reals(xp.conj(gradient))
    return [xp.where(xp.signbit(part), np.int8(-1), np.int8(1)) for part in parts]


def terms(xp: Any, gradient: Any, direction: Any) -> Sequence[Any]:
    """The sum of a gradient's terms along a direction, and the sum of their squares."""
    gradient = gradient.astype(direction_dtype(gradient.dtype))  # Half precision cannot hold a sum.
    pairs = zip(_reals(xp.conj(gradient)), _reals(direction.astype(gradient.dtype)), strict=True)
    parts = [xp.where(v != 0, g * v, 0) for g, v in pairs]
    return _sums(xp, sum(parts), sum(part * part for part in parts))


def distances(xp: Any, found: Any, true: Any, x: Any, typical: float) -> Sequence[Any]:
    """The squares of the norms of a `Distance`, and then a plain sum to show an underflow."""
    gap, size = xp.abs(found.astype(true.dtype) - true), xp.abs(true)
    scales = scale(xp, x, typical, 0.0).astype(size.dtype)
    return _sums(xp, gap**2, size**2, (gap * scales) ** 2, (size * scales) ** 2, gap + size)


def count_lost(
    xp: Any, found: Any, true: Any, x: Any, typical: float, share: float, least: Sequence[float]
) -> Any:
    """The count of entries whose gap is over a `share` of their own size, and over `least`.

    Those are two bounds, of which either will do: on the gap, and on the gap times the scale.
    """
    gap, size = xp.abs(found.astype(true.dtype) - true), xp.abs(true)
    effect = gap * scale(xp, x, typical, 0.0).astype(gap.dtype)
    counted = (gap > share * size) & ((gap > least[0]) | (effect > least[1]))
    return _sums(xp, counted.astype(gap.dtype))[0]


def stands_out(xp: Any, gap: Any, allowed: Any, scales: Any) -> Any:
    """The entries whose gap exceeds both their own allowance and the leaf's typical one.

    The second test leaves out minor entries. It is made on the gaps as they are, and also on their
    effect for a relative change of the input.
    """
    is_major = (gap > _rms(xp, allowed)) | (gap * scales > _rms(xp, allowed * scales))
    return (gap > allowed) & is_major


def lost_beyond_spread(
    xp: Any,
    found: Any,
    true: Any,
    sample: Any,
    spread: Any,
    x: Any,
    typical: float,
    share: float,
    safety: float,
) -> Sequence[Any]:
    """Each entry's `spread` with one more `sample` of the gradient, and a count of entries.

    Those are the entries whose gap stands out both from a `share` of the gradient, and from
    `safety` times the spread.
    """
    gap, moved = xp.abs(found.astype(true.dtype) - true), xp.abs(sample - true)
    spread = xp.maximum(spread.astype(gap.dtype), xp.where(xp.isfinite(moved), moved, gap))
    scales = scale(xp, x, typical, 0.0)
    counted = stands_out(xp, gap, share * xp.abs(true), scales)
    counted &= stands_out(xp, gap, safety * spread, scales)
    # A rough figure will do, and it should take no more memory than the leaf.
    return spread.astype(jnp.bfloat16 if x.dtype.itemsize <= 2 else scales.dtype), counted.sum()


def weighted_change(xp: Any, value: Any, base: Any, cotangent: Any) -> Any:
    """What one output adds to the change of the weighted sum. An infinity may stay as it is."""
    change = xp.where((value == base) | (cotangent == 0), 0, value - base)
    return _sums(xp, (change * cotangent).real)[0]


def checksum(xp: Any, x: Any) -> Any:
    """A number that changes whenever a whole number among the entries does."""
    weights = _signed(xp, x, np.uint32(0), 0).astype(np.float64)
    return _sums(xp, x.real.astype(np.float64) * weights)[0]


def _signed(xp: Any, x: Any, key: Any, part: int) -> Any:
    """Random signs with sizes between 1/2 and 1, from a hash of each entry's position."""
    bits, shape = xp.zeros_like(x, np.uint32), x.shape
    for length, position in zip(shape, xp.indices(shape, np.uint32, sparse=True), strict=True):
        bits = bits * np.uint32(length) + position
    bits = bits * np.uint32(2) + np.uint32(part) + key
    for mixer in _MIXERS:
        bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(mixer)
    uniform = bits.astype(np.float32) * np.float32(2.0**-32) - np.float32(0.5)
    return uniform + xp.copysign(np.float32(0.5), uniform)


def _reals(x: Any) -> list[Any]:
    return [x.real, x.imag] if width(x.dtype) == 2 else [x]


def _rms(xp: Any, x: Any) -> Any:
    return rms(x.ravel()) if xp is np else xp.sqrt(xp.mean(x**2))


def _sums(xp: Any, *arrays: Any) -> Sequence[Any]:
    if xp is np:
        return [np.sum(array) for array in arrays]
    # XLA fuses one reduction of all the arrays with the arithmetic before it, and gives long rows
    # to several threads.
    shape, zeros = arrays[0].shape, tuple(np.zeros((), array.dtype) for array in arrays)
    axes = [len(shape) - 1] if shape and shape[-1] >= _LONG_ROW else range(len(shape))
    rows = jax.lax.reduce(arrays, zeros, lambda a, b: tuple(map(add, a, b)), axes)
    return [row.sum() for row in rows]
