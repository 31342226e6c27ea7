"""Copy an array from its devices to the host."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def to_host(array: Any) -> np.ndarray:
    """The whole array in NumPy. Shards that other processes hold are gathered first."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
