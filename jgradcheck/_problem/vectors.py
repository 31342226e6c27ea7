"""Convert between device arrays and the flat float64 vectors that we compute with on the host.

A complex entry takes two places in a vector: its real part, followed by its imaginary part.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._program.interpreters.widen import wide
from jgradcheck._runtime.host import to_host


@cache
def width(dtype: Any) -> int:
    """How many real numbers one entry of this dtype holds."""
    return 2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1


def to_vector(array: Any, *, conjugate: bool = False) -> np.ndarray:
    """The array as a flat float64 vector. It may share the array's memory, so do not modify it."""
    values = to_host(array).astype(wide(array.dtype), order="C", copy=False).reshape(-1)
    return (values.conj() if conjugate and width(array.dtype) == 2 else values).view(np.float64)


def from_vector(vector: np.ndarray, shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Undo `to_vector`."""
    if width(dtype) == 2:
        vector = np.ascontiguousarray(vector, np.float64).view(np.complex128)
    return vector.reshape(shape).astype(dtype, copy=False)


def place(values: np.ndarray, like: jax.Array, device: Any = None) -> jax.Array:
    """Put `values` on `device`. Without one, lay them out over the devices as `like` is.

    Each shard is sent only to the device that holds it.
    """
    if device is not None:
        return jax.device_put(values, device)
    if len(like.sharding.device_set) > 1:
        return jax.make_array_from_callback(values.shape, like.sharding, lambda i: values[i])
    return jax.device_put(values, like.sharding if like.committed else None)


@dataclass(frozen=True)
class Layout:
    """Where each of several arrays lies when they are concatenated into one flat vector."""

    arrays: Sequence[Any]  # Anything with a shape and a dtype.
    paths: Sequence[str]

    @cached_property
    def spans(self) -> list[slice]:
        ends = np.cumsum([0] + [int(np.prod(a.shape)) * width(a.dtype) for a in self.arrays])
        return [slice(int(start), int(stop)) for start, stop in pairwise(ends)]

    @property
    def size(self) -> int:
        return self.spans[-1].stop

    def pack(self, arrays: Sequence[Any]) -> np.ndarray:
        return self.pack_rows(arrays, 1)[0]

    def pack_rows(self, batches: Sequence[Any], rows: int) -> np.ndarray:
        """Pack a batch. Each array has a leading axis of length `rows`, and so has the result."""
        parts = [
            to_vector(batch).reshape(rows, span.stop - span.start)
            for batch, span in zip(batches, self.spans, strict=True)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def cotangents(self, weights: np.ndarray, dtypes: Sequence[Any]) -> list[np.ndarray]:
        """The cotangents for which a VJP gives the gradient of `weights @ pack(outputs)`.

        By JAX's convention, the cotangent of a complex output is the conjugate of its weights.
        """
        triples = zip(self.arrays, self.spans, dtypes, strict=True)
        arrays = [from_vector(weights[span], a.shape, dtype) for a, span, dtype in triples]
        return [np.asarray(a.conj()) if width(a.dtype) == 2 else a for a in arrays]

    def name(self, position: int) -> str:
        """The name of the entry at a position of the vector, such as `output['y'][2, 0]`."""
        which = next(i for i, span in enumerate(self.spans) if position < span.stop)
        array = self.arrays[which]
        entry, part = divmod(position - self.spans[which].start, width(array.dtype))
        index = ", ".join(str(i) for i in np.unravel_index(entry, array.shape))
        suffix = (".real", ".imag")[part] if width(array.dtype) == 2 else ""
        return self.paths[which] + (f"[{index}]" if index else "") + suffix
