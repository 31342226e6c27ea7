"""The tolerances of `jax.test_util`: a number, or a dictionary of them by dtype."""

import cmath
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._report.results import LeafResult

Tolerance = float | Mapping[Any, float] | None


class Tolerances:
    """What a caller allows for `f(*args)`. `atol` or `rtol` is None if it allows nothing."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], atol: Tolerance, rtol: Tolerance
    ) -> None:
        self._f, self._args = f, args
        self.atol, self.rtol = self._largest("atol", atol), self._largest("rtol", rtol)

    @cached_property
    def _outputs(self) -> list[Any]:
        return _floats(self._f(*self._args))

    def _largest(self, name: str, tolerance: Tolerance) -> float | None:
        if tolerance is None:
            return None
        if not isinstance(tolerance, Mapping):
            return require_size(name, tolerance) or None
        present = set(map(jnp.result_type, [*_floats(self._args), *self._outputs]))
        largest = 0.0
        for key, value in tolerance.items():
            try:
                dtype = jnp.dtype(key)
            except TypeError:
                raise TypeError(f"The keys of `{name}` must be dtypes, not {key!r}.") from None
            size = require_size(f"{name}[{dtype.name}]", value)
            largest = max(largest, size) if dtype in present else largest
        return largest or None

    def excuse(self, leaf: LeafResult) -> bool:
        """Whether the gap in a leaf's worst entry is one that JAX would let `atol` absorb."""
        if self.atol is None or leaf.analytic is None or leaf.numeric is None:
            return False
        # JAX compares one number in reverse mode, and else scales `atol` by the output's size.
        entries = 1 if leaf.mode == "rev" else max(map(np.size, self._outputs))
        # The two figures are multiples of the cotangent that they are quoted for.
        allowed = self.atol * entries * abs(leaf.cotangent) + (self.rtol or 0.0) * abs(leaf.numeric)
        gap = leaf.analytic - leaf.numeric
        return cmath.isfinite(gap) and abs(gap) <= allowed


def _floats(tree: Any) -> list[Any]:
    kinds = jax.Array | np.ndarray | np.generic | float | complex
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, kinds))
    return [x for x in arrays if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]


def require_size(name: str, value: Any) -> float:
    if not isinstance(value, Real) and getattr(value, "shape", None) != ():
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`{name}` must be finite and not negative; it is {value!r}.")
    return float(value)
