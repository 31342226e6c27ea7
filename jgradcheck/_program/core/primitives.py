"""Classify equations: which round, which can jump, which are opaque, and which hide other code."""

import re
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from jgradcheck._program.core.control_flow import WhileParts
from jgradcheck._program.core.hijax import hijax_object
from jgradcheck._program.core.known import OPAQUE, belongs_to_jax, is_known
from jgradcheck._program.core.rules import primal_jaxpr, rule_kind
from jgradcheck._program.core.walk import (
    WIDENED_KERNELS,
    Site,
    bodies,
    dtype_of,
    in_kernel,
    is_call,
    is_float,
    sites,
)
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.scope import current_check
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

CALLBACKS = {"pure_callback", "io_callback"}
GRADIENT_TAP = "jgradcheck_gradient_tap"  # What a watch of gradients adds to a program.
DEBUGGING = {"debug_callback", "debug_print", "inspect_sharding", "check", GRADIENT_TAP}
PRODUCTS = {"dot_general", "conv_general_dilated", "ragged_dot_general"}
# The operations that round their results, as opposed to moving or selecting values.
ELEMENTARY = {
    "add",
    "add_any",
    "sub",
    "mul",
    "div",
    "pow",
    "integer_pow",
    "square",
    "sqrt",
    "rsqrt",
}
ELEMENTARY |= {"exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos"}
ARITHMETIC = ELEMENTARY | PRODUCTS | {"reduce_sum", "reduce_prod", "cumsum", "lgamma", "digamma"}
# These round to an integer.
QUANTISERS = {"round", "floor", "ceil"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# This need not be complete. Leaving an operation out only makes us miss a shortcut for it.
ELEMENTWISE = ELEMENTARY | COMPARISONS | {"neg", "max", "min", "abs", "select_n"}
ELEMENTWISE |= {"convert_element_type", "copy", "stop_gradient"}
# These are piecewise constant.
STEPS = QUANTISERS | COMPARISONS | {"sign", "argmax", "argmin"}
# These choose among their operands' entries. They are continuous, with a kink where two are tied.
SELECTIONS = {"max", "min", "abs", "clamp", "sort", "top_k", "reduce_max", "reduce_min"}
SELECTIONS |= {"cummax", "cummin", "reduce_window_max", "reduce_window_min"}
SELECTIONS |= {"scatter-max", "scatter-min"}

# By default these backends round the operands of a float32 product: to TF32 and to bfloat16.
_PRODUCT_OPERANDS = {"gpu": np.float16, "tpu": jnp.bfloat16}  # TF32 has float16's mantissa.
# The same for a `DotAlgorithmPreset`, by the first word of its name.
_ALGORITHM_OPERANDS = {"BF16": jnp.bfloat16, "F16": np.float16, "TF32": np.float16}
_ALGORITHM_OPERANDS |= {"F32": np.float32}
# This one splits each operand into two float8 terms of four significant bits each. Together they
# keep about eight, as bfloat16 does.
_ALGORITHM_OPERANDS |= {"F8E4M3FN": jnp.bfloat16}
# The floating-point types of StableHLO text, as in `tensor<4xbf16>`, and their unit roundoffs.
_FLOAT_TYPES = re.compile(r"[<x](b?f\d+(?:E\d+M[1-9])?)[A-Z]*>")
_ROUNDOFFS = {"f64": FLOAT64, "f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}


def expansion(eqn: core.JaxprEqn, x64: bool) -> Any:
    """The jaxpr that implements a hijax primitive or a library's own, such as Lineax's solve.

    We can widen such a primitive by running this jaxpr in its place. The result is None for JAX's
    ordinary primitives, for a hijax call, which has a body instead, and where the implementation
    cannot be traced or cannot be trusted.
    """
    if belongs_to_jax(eqn.primitive) and (hijax_object(eqn) is None or is_call(eqn)):
        return None
    return _traced_implementation(eqn, x64, current_check())


@lru_cache(maxsize=1024)
def _traced_implementation(eqn: core.JaxprEqn, x64: bool, check: int) -> Any:
    """Trace the implementation of a primitive, once for each check.

    `check` is only part of the cache's key. JAX keeps equations from call to call, and the user may
    change the code behind one between two checks.
    """
    primitive, avals = eqn.primitive, [var.aval for var in eqn.invars]
    implementation = primitive.impl if hijax_object(eqn) is None else primitive.to_lojax
    # The implementation is a library's code, which may need concrete arrays.
    with enable_x64(x64), eqn.ctx.manager, Attempt(f"trace `{primitive.name}`") as attempt:
        jaxpr = jax.make_jaxpr(partial(implementation, **eqn.params))(*avals)
    if attempt.error is not None:
        return None

    def is_itself(inner: core.JaxprEqn) -> bool:
        return inner.primitive is primitive and hijax_object(inner) is hijax_object(eqn)

    if any(is_itself(site.eqn) for site in sites(jaxpr)):  # It only binds the primitive again.
        return None
    if hijax_object(eqn) is not None:  # JAX lowers it from this very expansion.
        return jaxpr
    atoms = [*eqn.invars, *eqn.outvars, *(v for site in sites(jaxpr) for v in site.eqn.outvars)]
    stated = [float(jnp.finfo(dtype_of(atom)).eps) / 2 for atom in atoms if is_float(atom.aval)]
    # Under `jit` it is the lowering that runs, and not the implementation. If the lowering uses a
    # narrower float, then the implementation is not a fair replacement for it.
    return None if lowered_roundoff(eqn, x64) > max(stated, default=FLOAT64) else jaxpr


def lowered_roundoff(eqn: core.JaxprEqn, x64: bool) -> float:
    """The unit roundoff of the narrowest float in the code that an unknown primitive lowers to.

    `scaled_dot`, for example, computes in bfloat16 even when its operands are float32.
    """
    is_familiar = eqn.primitive.name in OPAQUE and belongs_to_jax(eqn.primitive)
    if is_familiar or not any(is_float(var.aval) for var in eqn.outvars):
        return FLOAT64
    names = set(_FLOAT_TYPES.findall(lowered_code(eqn, x64) or ""))
    # The name of a smaller type ends in the bits of its mantissa, as `f8E4M3` does.
    return max((_ROUNDOFFS.get(x) or 2.0 ** -(int(x[-1]) + 1) for x in names), default=FLOAT64)


def lowered_code(eqn: core.JaxprEqn, x64: bool) -> str | None:
    """The StableHLO of one equation. None if it has no lowering, or none outside its kernel."""
    return _lowered_code(eqn, x64, current_check())


@lru_cache(maxsize=1024)
def _lowered_code(eqn: core.JaxprEqn, x64: bool, check: int) -> str | None:
    primitive, avals = eqn.primitive, [var.aval for var in eqn.invars]
    with enable_x64(x64), eqn.ctx.manager, Attempt(f"lower `{primitive.name}`"):
        jitted = jax.jit(partial(primitive.bind, **eqn.params), keep_unused=True)
        return jitted.lower(*avals).as_text()
    return None


def is_opaque(eqn: core.JaxprEqn) -> bool:
    """Whether an equation must keep its dtype in a widened program.

    This does not consider `expansion`. Callers that can run an expansion try that first.
    """
    return not is_known(eqn.primitive) and not is_call(eqn)


def is_foreign(site: Site) -> bool:
    """Whether an equation is opaque, and not a Pallas kernel or a part of one."""
    return is_opaque(site.eqn) and site.name not in WIDENED_KERNELS and not in_kernel(site)


def is_irreplaceable(site: Site) -> bool:
    """Whether a rule cannot be taken out, because plain autodiff cannot go through its function.

    That is so when the function holds an opaque operation or a `while` loop.
    """
    return any(map(_blocks_autodiff, bodies(site.eqn)))


def _blocks_autodiff(jaxpr: Any) -> bool:
    def blocks(eqn: core.JaxprEqn) -> bool:
        if hijax_object(eqn) is not None and (inside := expansion(eqn, x64_enabled())) is not None:
            return _blocks_autodiff(inside)
        return bool(is_opaque(eqn) and eqn.outvars) or eqn.primitive.name == "while"

    return any(blocks(site.eqn) for site in sites(jaxpr))


def is_solver(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `while` loop that runs until a test on computed values is met.

    A test that reads only integers, such as `i < n`, is taken for a counter. A test such as `error
    > tolerance` makes a solver, which may never end at a perturbed point.
    """
    if eqn.primitive.name != "while":
        return False
    loop = WhileParts.of(eqn, eqn.invars)
    # Under `vmap` a test may end in a `reduce_or` over the examples, which says nothing about it.
    tests = (site for site in sites(loop.test) if site.name != "reduce_or")
    tested = (var.aval for site in tests for var in site.eqn.invars)
    are_integers = [jnp.issubdtype(getattr(aval, "dtype", bool), jnp.integer) for aval in tested]
    is_counter = bool(are_integers) and all(are_integers)
    return not is_counter


def is_sampler(site: Site) -> bool:
    """Whether an equation draws random numbers by rejection, as `jax.random.gamma` does.

    The gradient of such a sampler is that of the distribution. It is not the derivative of the
    number that one key gives.
    """
    if not rule_kind(site):
        return site.name == "random_gamma"

    def rejects(inner: Site) -> bool:
        in_loop = any(up.name == "while" for up in inner.ancestors())
        return inner.name == "random_gamma" or (inner.name == "random_bits" and in_loop)

    return any(map(rejects, sites(primal_jaxpr(site.eqn))))


def is_quantiser(eqn: core.JaxprEqn) -> bool:
    """Whether an equation rounds floats to integers, by `round`, `floor`, `ceil` or a cast."""
    if eqn.primitive.name == "convert_element_type":
        return is_float(eqn.invars[0].aval) and not is_float(eqn.outvars[0].aval)
    return eqn.primitive.name in QUANTISERS


def is_discontinuous(eqn: core.JaxprEqn) -> bool:
    """Whether an equation's results can jump when its finite floating-point operands move."""
    name = eqn.primitive.name
    if name in STEPS | {"rem"} or name.startswith("select_and"):
        return True
    discrete = not all(is_float(var.aval) for var in eqn.outvars)
    # A call does not count itself, because the equations of its body are looked at one by one.
    return discrete and name != "is_finite" and not is_call(eqn)


def product_dtype(eqn: core.JaxprEqn, backend: str) -> Any:
    """The dtype that a product rounds its operands to, or None if it does not round them.

    The dtypes in the jaxpr do not show this. It follows from `precision` and from the backend.
    """
    if eqn.primitive.name not in PRODUCTS:
        return None
    precision = eqn.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithm):
        return precision.lhs_precision_type
    if isinstance(precision, jax.lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        return _ALGORITHM_OPERANDS.get(precision.name.split("_")[0])
    if isinstance(precision, tuple) and set(precision) == {jax.lax.Precision.HIGHEST}:
        return None
    is_single = dtype_of(eqn.invars[0]) in (np.float32, np.complex64)
    return _PRODUCT_OPERANDS.get(backend) if is_single else None
