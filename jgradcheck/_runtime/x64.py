"""JAX's switch for 64-bit types, wherever this version of JAX keeps it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.experimental
import numpy as np

# Before JAX 0.8 it was experimental.
_HOME = jax if hasattr(jax, "enable_x64") else jax.experimental
enable_x64: Callable[[bool], AbstractContextManager[object]] = _HOME.enable_x64
ENABLE_X64_NAME = f"{_HOME.__name__}.enable_x64"


def x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64
