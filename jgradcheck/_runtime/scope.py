"""The configuration that the checker needs, for the length of one call."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np


@contextmanager
def checking() -> Iterator[None]:
    """NaNs are evidence here, values go to and from the host, and jitted code is under test."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        np.errstate(all="ignore"),
    ):
        yield
