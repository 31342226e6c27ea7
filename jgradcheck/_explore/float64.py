"""Where the screen computes in float64. A TPU has no such arithmetic of its own."""

from typing import Any

import jax

from jgradcheck._evaluate import evaluators
from jgradcheck._numerics.dataflow import FLOAT32, FLOAT64
from jgradcheck._runtime.errors import Attempt

# XLA emulates a float64 with a pair of float32 numbers. Their sum has twice float32's digits, and
# an operation on such pairs loses a few units in the last of them.
_EMULATED_ROUNDOFF = 16 * FLOAT32**2


def host_for_float64() -> Any:
    """The CPU to send the screen to. None if it stays on the default device.

    It also stays if there is no CPU backend, as under `JAX_PLATFORMS=tpu`. Emulated float64 is good
    enough for a screen, which only chooses the points that get a full check.
    """
    with Attempt("find the host's CPU"):
        return evaluators.float64_device(jax.default_backend())
    return None


def is_emulated() -> bool:
    return jax.default_backend() not in evaluators.FAST_FLOAT64 and host_for_float64() is None


def float64_roundoff() -> float:
    return _EMULATED_ROUNDOFF if is_emulated() else FLOAT64
