"""Evaluate a program in float64, either as exactly as possible or with rounding errors put back.

`Widened` gives the accurate values that finite differences need. `Perturbed`, `Dithered` and
`Rounded` each add one kind of rounding error on purpose. The distance between their results and
those of `Widened` estimates how much that kind of rounding matters for this program.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._program.core import primitives
from jgradcheck._program.core.dtypes import roundoff
from jgradcheck._program.core.walk import (
    WIDENED_KERNELS,
    Site,
    bodies,
    dtype_of,
    in_combiner,
    in_kernel,
    is_float,
    is_ref,
    opened,
)
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.mesh_kernels import core_index, run_mesh_kernel

# Real hardware does not round every result correctly: XLA's elementary functions and long sums err
# by a few units in the last place. `Rounded` allows for that by keeping this many fewer bits of the
# mantissa. Half precision needs no allowance, because it is computed in float32 and rounded once.
_MANTISSA_BITS_DROPPED = 2
# `Perturbed` makes errors this many times larger than float64's own. An error of the true size
# would itself be rounded away.
EXAGGERATION = 2**8
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio spreads nearby keys.
_FLOAT64_EXPONENT_BITS = 11


@cache
def wide(dtype: Any) -> np.dtype:
    """The float64 counterpart of a real or complex dtype."""
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


class Widened(Interpreter):
    """Evaluates a program with every float in float64.

    Casts between floats do nothing. Constants and random bits keep the values they were traced
    with.

    With `kernels`, the bodies of Pallas kernels are widened too, and run on Pallas's interpreter.
    """

    def __init__(self, x64: bool, trip_limit: int | None, kernels: bool = False) -> None:
        super().__init__(x64, trip_limit)
        self.kernels = kernels

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        if site.name == "axis_index" and (index := core_index(site)) is not None:
            return [index]
        if not (self.kernels and site.name in WIDENED_KERNELS):
            return super().apply(site, operands)
        if site.name == "mpmd_map":
            return run_mesh_kernel(self, site, operands)
        params = site.eqn.params
        grid = params["grid_mapping"]
        grid = replace(grid, block_mappings=tuple(map(self._block, grid.block_mappings)))
        if hasattr(grid, "scratch_avals"):  # In JAX 0.7 only the body has them.
            grid = replace(grid, scratch_avals=tuple(map(self.aval, grid.scratch_avals)))
        with grid.trace_env():
            body = self.parameter(site, "jaxpr", params["jaxpr"])
        changed = {"jaxpr": body, "grid_mapping": grid, "interpret": True}
        changed["out_avals"] = tuple(map(self.aval, params["out_avals"]))
        return site.eqn.primitive.bind(*operands, **params | changed)

    def _block(self, mapping: Any) -> Any:
        # The fields that hold abstract values have other names in each version of JAX.
        values = {field.name: getattr(mapping, field.name) for field in fields(mapping)}
        return replace(mapping, **{k: self.aval(v) for k, v in values.items() if is_float(v)})

    def dtype(self, dtype: Any) -> Any:
        return wide(dtype)

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        if site.name == "reduce_precision":  # It rounds as a cast does, so it is dropped too.
            return operands
        return super().bind(site, operands)

    def parameter(self, site: Site, name: str, value: Any) -> Any:
        if name == "precision" and site.name in primitives.PRODUCTS:
            return None  # It can name an algorithm that narrows the operands again.
        if name.endswith("type") and isinstance(value, np.dtype | type):
            return self.dtype(value) if jnp.issubdtype(value, jnp.inexact) else value
        return super().parameter(site, name, value)


class AtLeastSingle(Widened):
    """Widens only as far as float32, which needs no x64."""

    def dtype(self, dtype: Any) -> Any:
        return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


class Perturbed(Widened):
    """Adds an exaggerated float64 rounding error to the result of each arithmetic operation.

    Its distance from the widened program shows the noise that comes from intermediate values, which
    the size of the output does not reveal. In `1 + tanh(-18)` that noise is 1e-16, about as large
    as the result. The error is a hash of the values, so equal operands get equal errors and ties
    stay tied.
    """

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        results = super().bind(site, operands)
        if site.name not in primitives.ARITHMETIC or in_combiner(site) or not is_float(results[0]):
            return results
        # A sum such as `logit + huge_mask` can give the same result for different logits, but loses
        # a different amount for each. So the error of a sum is hashed from its operands.
        sources = operands if site.name in ("add", "sub") else results
        return [_perturbed(results[0], sources, EXAGGERATION * FLOAT64)]


class Dithered(Perturbed):
    """Like `Perturbed`, but also perturbs the values that widening leaves in a narrow dtype.

    Those are the constants and the operands of opaque operations. Each gets a rounding error of the
    size of its own dtype's. The distance from the widened program then shows how far cancellation
    amplifies those errors. Evaluating at nearby points cannot show that where a value has
    saturated, as a probability near 1 does, because the value is then the same at all of them.
    """

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        opened_kernel = self.kernels and site.name in WIDENED_KERNELS
        is_opened = opened_kernel or primitives.expansion(site.eqn, self.x64) is not None
        is_opaque = primitives.is_opaque(site.eqn) and not is_opened
        # A constant that is compared with stays as it is, so that no branch changes.
        is_threshold = site.name in primitives.COMPARISONS | primitives.SELECTIONS

        def is_narrow(atom: Any) -> bool:
            return is_opaque or (isinstance(atom, core.Literal) and not is_threshold)

        pairs = zip(site.eqn.invars, operands, strict=True)
        return super().apply(site, [_dithered(x, a.aval) if is_narrow(a) else x for a, x in pairs])


def _dithered(value: Any, aval: Any) -> Any:
    if not is_float(aval) or is_ref(aval):
        return value
    is_exact = jnp.all(value == jnp.round(value))  # Such as a mask or an index.
    return jnp.where(is_exact, value, _perturbed(value, [value], float(jnp.finfo(aval.dtype).eps)))


def _perturbed(value: Any, sources: Sequence[Any], u: float) -> Any:
    """`value` with a relative error between `u` and `2 u`, chosen by hashing the `sources`."""
    if jnp.iscomplexobj(value):
        parts = (_perturbed(part(value), [*map(part, sources)], u) for part in (jnp.real, jnp.imag))
        return jax.lax.complex(*parts)
    bits: Any = sum(jax.lax.bitcast_convert_type(source, np.uint64) for source in sources)
    uniform = (bits * _HASH_FACTOR).astype(np.float64) * 2.0**-63 - 1  # Between -1 and 1.
    roundings = uniform + jnp.sign(uniform)  # Between 1 and 2 in size, with either sign.
    return value * (1 + u * roundings)


class Rounded(Widened):
    """Rounds each result to the precision of its own dtype, while computing in float64.

    Unlike the real dtype, it never overflows or underflows, and running sums lose nothing. Its
    distance from the widened program is therefore what ordinary rounding alone can do, including
    cancellation and comparisons that go the other way. A dtype whose unit roundoff is over
    `coarsest` is not rounded to at all. With `narrowed`, the program runs as if every wider dtype
    were that one.
    """

    def __init__(
        self,
        x64: bool,
        trip_limit: int | None,
        kernels: bool,
        backend: str,
        coarsest: float = 1.0,
        narrowed: Any = None,
    ) -> None:
        super().__init__(x64, trip_limit, kernels)
        self._backend, self._coarsest, self._narrowed = backend, coarsest, narrowed

    def _round(self, value: Any, dtype: Any) -> Any:
        is_wider = self._narrowed and is_float(value) and roundoff(dtype) < roundoff(self._narrowed)
        return _round(value, self._narrowed if is_wider else dtype)

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        results = super().apply(site, operands)
        # What a kernel stores is rounded only here, once, because it may be a running sum.
        return self._rounded(site, results) if site.name in WIDENED_KERNELS else results

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        eqn = site.eqn
        if site.name == "reduce_precision":
            bits = eqn.params["mantissa_bits"]
            return (
                [_keep_bits(operands[0], bits)]
                if 2.0 ** -(bits + 1) <= self._coarsest
                else operands
            )
        if (dtype := primitives.product_dtype(eqn, self._backend)) is not None:
            operands = [_round(value, dtype) for value in operands]
        results = super().bind(site, operands)
        if site.name == "cond" or in_combiner(site) or _accumulates(site):
            return results
        return self._rounded(site, results)

    def _rounded(self, site: Site, results: Sequence[Any]) -> list[Any]:
        def rounds(aval: Any) -> bool:
            return is_float(aval) and not is_ref(aval) and roundoff(aval.dtype) <= self._coarsest

        pairs = zip(site.eqn.outvars, results, strict=True)
        return [
            self._round(value, dtype_of(var)) if rounds(var.aval) else value for var, value in pairs
        ]

    def __call__(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        # The inputs are rounded too. Otherwise `x == max(x)` would be false, because only the
        # maximum was rounded. It also shows how sensitive the function itself is to its inputs.
        pairs = zip(jaxpr.invars, inputs, strict=True)
        rounded = [self._round(self.cast(x), var.aval.dtype) for var, x in pairs]
        return super().__call__(jaxpr, rounded)


def _accumulates(site: Site) -> bool:
    """Whether an equation is part of a running sum: of cotangents, in a kernel, or over a loop."""
    if in_kernel(site) and site.name in ("get", "swap", "convert_element_type"):
        return site.name != "convert_element_type" or _is_stored(site)
    if site.name not in ("add", "sub", "scatter-add"):
        return site.name == "add_any"
    if in_kernel(site):
        return True
    loop = site.parent
    if loop is None or loop.name not in ("scan", "while"):
        return False
    returned = (var for body in bodies(loop.eqn) for var in opened(body).outvars)
    return any(var is site.eqn.outvars[0] for var in returned)


def _is_stored(site: Site) -> bool:
    """Whether an equation's result is written straight to a `Ref`."""
    assert site.parent is not None
    writes = (
        e
        for body in bodies(site.parent.eqn)
        for e in opened(body).eqns
        if e.primitive.name == "swap"
    )
    return any(atom is site.eqn.outvars[0] for write in writes for atom in write.invars)


def _round(value: Any, dtype: Any) -> Any:
    if not is_float(value):
        return value
    kind = jnp.finfo(dtype)
    return _keep_bits(value, kind.nmant - (_MANTISSA_BITS_DROPPED if kind.bits > 16 else 0))


def _keep_bits(value: Any, bits: int) -> Any:
    if jnp.iscomplexobj(value):
        return jax.lax.complex(_keep_bits(value.real, bits), _keep_bits(value.imag, bits))
    return jax.lax.reduce_precision(value, _FLOAT64_EXPONENT_BITS, max(bits, 0))
