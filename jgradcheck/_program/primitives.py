"""What we need to know about each kind of equation."""

import sys
from functools import cache, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._program.walk import CUSTOM_RULES, Site, bodies, dtype_of, is_call, is_float, sites

CALLBACKS = {"pure_callback", "io_callback"}
DEBUGGING = {"debug_callback", "debug_print", "inspect_sharding"}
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
QUANTISERS = {"round", "floor", "ceil"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# It need not be complete: an operation that is missing only takes a slower way.
ELEMENTWISE = ELEMENTARY | COMPARISONS | {"neg", "max", "min", "abs", "select_n"}
ELEMENTWISE |= {"convert_element_type", "copy", "stop_gradient"}
STEPS = QUANTISERS | COMPARISONS | {"sign", "argmax", "argmin"}
SELECTIONS = {"max", "min", "abs", "clamp", "sort", "top_k", "reduce_max", "reduce_min"}
SELECTIONS |= {"cummax", "cummin", "reduce_window_max", "reduce_window_min"}
SELECTIONS |= {"scatter-max", "scatter-min"}

# JAX's own primitives whose meaning or implementation is tied to their dtype.
_FIXED_DTYPE = CALLBACKS | {"buffer_callback", "ffi_call", "pallas_call", "custom_partitioning"}
_FIXED_DTYPE |= {"bitcast_convert_type", "random_gamma", "rng_uniform", "call_exported"}
_VENDOR_PREFIXES = ("dot_product_attention", "cudnn", "scaled_matmul")

# By default these backends round the operands of a float32 product: to TF32 and to bfloat16.
_PRODUCT_OPERANDS = {"gpu": np.float16, "tpu": jnp.bfloat16}  # TF32 has float16's mantissa.


@cache
def _belongs_to_jax(primitive: core.Primitive) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
    return any(value is primitive for module in modules for value in vars(module).values())


def expansion(eqn: core.JaxprEqn, x64: bool) -> Any:
    """The jaxpr behind a library's own primitive, such as Lineax's solve; None if it has none."""
    return None if _belongs_to_jax(eqn.primitive) else _traced_implementation(eqn, x64)


@lru_cache(maxsize=1024)
def _traced_implementation(eqn: core.JaxprEqn, x64: bool) -> Any:
    try:
        with jax.enable_x64(x64):
            implementation = partial(eqn.primitive.impl, **eqn.params)
            jaxpr = jax.make_jaxpr(implementation)(*(var.aval for var in eqn.invars))
    except Exception:  # The implementation is foreign code that needs concrete arrays.
        return None
    return None if any(site.eqn.primitive is eqn.primitive for site in sites(jaxpr)) else jaxpr


def is_island(eqn: core.JaxprEqn) -> bool:
    """Whether an equation, unless it has an expansion, must keep its dtype in a widened program."""
    name = eqn.primitive.name
    if name in _FIXED_DTYPE or name.startswith(_VENDOR_PREFIXES):
        return True
    return not _belongs_to_jax(eqn.primitive)


def is_opaque(site: Site) -> bool:
    """Whether plain autodiff cannot go through a call: it holds an island, or a `while` loop."""
    inner = (inside.eqn for body in bodies(site.eqn) for inside in sites(body))
    return any((is_island(eqn) and eqn.outvars) or eqn.primitive.name == "while" for eqn in inner)


def is_solver(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a loop that runs until a test on computed values holds."""
    if eqn.primitive.name != "while":
        return False
    tests = (site for site in sites(eqn.params["cond_jaxpr"]) if site.name != "reduce_or")
    tested = (var.aval for site in tests for var in site.eqn.invars)
    counts = [jnp.issubdtype(getattr(aval, "dtype", bool), jnp.integer) for aval in tested]
    return not (counts and all(counts))


def is_sampler(site: Site) -> bool:
    """Whether an equation draws by rejection, so that its gradient is of the distribution."""
    if site.name not in CUSTOM_RULES:
        return site.name == "random_gamma"
    return any(
        inner.name == "random_gamma"
        or (inner.name == "random_bits" and any(up.name == "while" for up in inner.ancestors()))
        for inner in sites(bodies(site.eqn)[0])
    )


def is_quantiser(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return is_float(eqn.invars[0].aval) and not is_float(eqn.outvars[0].aval)
    return eqn.primitive.name in QUANTISERS


def is_discontinuous(eqn: core.JaxprEqn) -> bool:
    """Whether an equation's results can jump when its finite floating-point operands move."""
    name = eqn.primitive.name
    if name in STEPS | {"rem"} or name.startswith("select_and"):
        return True
    discrete = not all(is_float(var.aval) for var in eqn.outvars)
    return discrete and name != "is_finite" and not is_call(eqn)  # A call's body speaks for it.


def product_dtype(eqn: core.JaxprEqn, backend: str) -> Any:
    """The dtype that a product rounds its operands to, which the jaxpr does not show; or None."""
    if eqn.primitive.name not in PRODUCTS:
        return None
    precision = eqn.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithm):
        return precision.lhs_precision_type
    if isinstance(precision, jax.lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        named = {"BF16": jnp.bfloat16, "F16": np.float16, "TF32": np.float16}
        return named.get(precision.name.split("_")[0])
    if isinstance(precision, tuple) and set(precision) == {jax.lax.Precision.HIGHEST}:
        return None
    return _PRODUCT_OPERANDS.get(backend) if dtype_of(eqn.invars[0]) == np.float32 else None
