"""Small helpers for flat vectors that may hold infinities, NaNs and extreme sizes."""

import numpy as np

# Outside this range, the squares in a norm have overflowed or underflowed.
MIN_SQUARABLE, MAX_SQUARABLE = 1e-140, 1e140
_MEDIAN_SAMPLE = 2**16  # This many entries give a median that is good enough to set a scale.


def norm(values: np.ndarray) -> float:
    """The Euclidean norm, without overflow or underflow in the squares."""
    plain = float(np.sqrt(np.dot(values, values)))
    if MIN_SQUARABLE < plain < MAX_SQUARABLE or not values.any():
        return plain
    largest = float(np.abs(values).max())
    return largest * float(np.linalg.norm(values / largest))


def rms(values: np.ndarray) -> float:
    return norm(values) / max(values.size, 1) ** 0.5


def size_of(terms: np.ndarray) -> float:
    """The size of a sum. It is at least the norm of the terms, since they may cancel by chance."""
    return max(norm(terms), abs(float(terms.sum())))


def median(values: np.ndarray, default: float = 1.0) -> float:
    """The median of those `values` that are positive and finite."""
    stride = (values.size // _MEDIAN_SAMPLE) | 1  # An even one could pick a single column.
    sample = values[::stride]
    sample = sample[(sample > 0) & (sample < np.inf)]
    return float(np.median(sample)) if sample.size else default


def changes(values: np.ndarray, base: np.ndarray) -> np.ndarray:
    """`values - base`, where an infinity that stays the same has changed by zero."""
    return np.where(values == base, 0.0, values - base)


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Entry by entry; zero where both are NaN or the same infinity, infinite where only one is."""
    gap = np.nan_to_num(np.abs(changes(a, b)), nan=np.inf, posinf=np.inf)
    return np.where(np.isnan(a) & np.isnan(b), 0.0, gap)


def finite_sizes(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def close(a: np.ndarray, b: np.ndarray, relative: float) -> bool:
    return norm(distance(a, b)) <= relative * norm(finite_sizes(b))


def masked_product(values: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Entry by entry, with zero wherever the factor is zero, even if the value is NaN."""
    return np.multiply(values, factors, out=np.zeros(values.size), where=factors != 0)


def only(vector: np.ndarray, positions: range | slice | int) -> np.ndarray:
    """A copy of `vector` with zeros everywhere else."""
    where = slice(positions.start, positions.stop) if isinstance(positions, range) else positions
    kept = np.zeros_like(vector)
    kept[where] = vector[where]
    return kept


def signed(rng: np.random.Generator, size: int) -> np.ndarray:
    """Random signs, with sizes between 1/2 and 1 so that no entry is left out."""
    values = rng.random(size, dtype=np.float32) - np.float32(0.5)
    return values + np.copysign(np.float32(0.5), values)
