"""Unit roundoffs: the largest relative error of rounding to a dtype, such as 2^-24 for float32."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import jax.numpy as jnp

from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._program.core.walk import is_float


@cache
def roundoff(dtype: Any) -> float:
    """The largest relative error of rounding to `dtype`."""
    return float(jnp.finfo(dtype).eps) / 2


def narrowest(avals: Iterable[Any]) -> float:
    """The largest unit roundoff among some arrays or abstract values, and at least float64's."""
    return max(roundoffs(avals), default=FLOAT64)


def roundoffs(avals: Iterable[Any]) -> set[float]:
    """The unit roundoffs of the floating-point ones among some arrays or abstract values."""
    return {roundoff(aval.dtype) for aval in avals if is_float(aval)}
