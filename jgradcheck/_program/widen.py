"""Evaluate a program in float64, exactly or with its own rounding put back."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._program import primitives
from jgradcheck._program.interpret import Interpreter
from jgradcheck._program.walk import Site, dtype_of, in_combiner, is_float, is_ref

# Real kernels are not correctly rounded: XLA's elementary functions and long sums err by a few
# units in the last place. The emulation allows for that with a mantissa this much shorter.
_SPARE_BITS = 2
_FLOAT64_EXPONENT_BITS = 11


def wide(dtype: Any) -> np.dtype:
    """The float64 counterpart of a real or complex dtype."""
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


class Widened(Interpreter):
    """Every float is float64: casts vanish, while constants and random bits stay as traced."""

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype)

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        if site.name == "reduce_precision":  # A cast by another name.
            return operands
        return super().bind(site, operands)

    def parameter(self, site: Site, name: str, value: Any) -> Any:
        if name == "precision" and site.name in primitives.PRODUCTS:
            return None  # It can name an algorithm that narrows the operands again.
        if name.endswith("type") and isinstance(value, np.dtype | type):
            return wide(value) if jnp.issubdtype(value, jnp.inexact) else value
        return super().parameter(site, name, value)


class Rounded(Widened):
    """Rounds each result as its dtype would, but never overflows or underflows.

    Its distance from the widened program is what rounding alone can do, cancellation and flipped
    branches included.
    """

    def __init__(self, x64: bool, trip_limit: int | None, backend: str) -> None:
        super().__init__(x64, trip_limit)
        self._backend = backend

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        eqn = site.eqn
        if site.name == "reduce_precision":
            return [_keep_bits(operands[0], eqn.params["mantissa_bits"] - _SPARE_BITS)]
        if (dtype := primitives.product_dtype(eqn, self._backend)) is not None:
            operands = [_round(value, dtype) for value in operands]
        results = super().bind(site, operands)
        # A scatter adds one term at a time, so its sums can stall. A reduction's order is its own.
        reducing = in_combiner(site) and not next(site.ancestors()).name.startswith("scatter")
        if site.name in ("scan", "cond") or reducing:
            return results
        return [
            _round(value, dtype_of(var)) if is_float(var.aval) and not is_ref(var.aval) else value
            for var, value in zip(eqn.outvars, results, strict=True)
        ]

    def __call__(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        # Rounded inputs keep `x == max(x)` true, and show the problem's own conditioning.
        pairs = zip(jaxpr.invars, inputs, strict=True)
        return super().__call__(jaxpr, [_round(self.cast(x), var.aval.dtype) for var, x in pairs])


def _round(value: Any, dtype: Any) -> Any:
    return _keep_bits(value, jnp.finfo(dtype).nmant - _SPARE_BITS) if is_float(value) else value


def _keep_bits(value: Any, bits: int) -> Any:
    if jnp.iscomplexobj(value):
        return jax.lax.complex(_keep_bits(value.real, bits), _keep_bits(value.imag, bits))
    return jax.lax.reduce_precision(value, _FLOAT64_EXPONENT_BITS, max(bits, 0))
