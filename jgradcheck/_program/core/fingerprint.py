"""Reuse compiled code between programs of the same structure.

Every check traces the user's function afresh, so JAX's own cache, which goes by the identity of a
function, would compile it every time. We key our executables by the contents of the jaxpr instead.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jgradcheck._program.core.hijax import hijax_object
from jgradcheck._program.core.known import OPAQUE, belongs_to_jax, is_known
from jgradcheck._program.core.primitives import CALLBACKS, expansion, lowered_code
from jgradcheck._program.core.rules import primal_jaxpr, rule_kind
from jgradcheck._program.core.walk import bodies, is_call, is_jaxpr, opened, sites
from jgradcheck._runtime.scope import current_check

# A check keeps up to eight executables and analyses, and about as many for each rule that it checks
# alone. So this holds a check with fifteen rules.
_MAX_KEPT = 128
_kept: OrderedDict[Hashable, Any] = OrderedDict()

_UNOPTIMISED = {"xla_backend_optimization_level": 0}
# Pallas's interpreter writes every block back into its array, even one that the kernel only reads.
# Without this analysis, XLA copies the whole array at each step of the grid.
_IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}


def fingerprint(jaxpr: Any, x64: bool) -> Hashable:
    """A key that is equal only for jaxprs that compile to the same code.

    `x64` says whether it was traced with 64-bit types enabled.
    """
    consts = tuple(map(_constant, getattr(jaxpr, "consts", ())))
    jaxpr = opened(jaxpr)
    numbers: dict[Any, int] = {}

    def define(var: Any) -> Hashable:
        numbers[var] = len(numbers)
        return var.aval

    def use(atom: Any) -> Hashable:
        return _constant(atom.val) if isinstance(atom, core.Literal) else numbers[atom]

    inputs = tuple(map(define, [*jaxpr.constvars, *jaxpr.invars]))
    body = tuple(
        (operation(eqn, x64), tuple(map(use, eqn.invars)), *map(define, eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return consts, inputs, body, tuple(map(use, jaxpr.outvars))


def operation(eqn: core.JaxprEqn, x64: bool) -> Hashable:
    """The part of the key that stands for a primitive, its parameters and its configuration.

    A hijax primitive, or a library's own, is lowered by Python code. The user can change that code
    between two checks while the primitive object stays the same. So we go by what the code gives.
    Where that cannot be seen, the key holds the number of the check, and the next compiles anew.
    """
    primitive = eqn.primitive
    is_jax_opaque = primitive.name in OPAQUE and belongs_to_jax(primitive)
    if is_known(primitive) or is_jax_opaque:
        return primitive, eqn.ctx, _parameters(eqn, x64)
    if (lowered := _lowering_of_hijax(eqn, x64)) is not None:
        return primitive, eqn.ctx, rule_kind(eqn), is_call(eqn), fingerprint(lowered, x64)
    code = None if belongs_to_jax(primitive) else lowered_code(eqn, x64)
    implementation = expansion(eqn, x64) if code else None
    # Only the implementation, and not the code, says which Python function is called back.
    inside = sites(implementation) if implementation is not None else ()
    if code is None or ("callback" in code and all(x.name not in CALLBACKS for x in inside)):
        return primitive, eqn.ctx, _parameters(eqn, x64), current_check()
    return primitive, eqn.ctx, code, _parameter(implementation, x64)


def _lowering_of_hijax(eqn: core.JaxprEqn, x64: bool) -> Any:
    """The jaxpr that it runs as. None if a value of the user's own type is lowered unseen."""
    if hijax_object(eqn) is None or any(var.aval.is_high for var in (*eqn.invars, *eqn.outvars)):
        return None
    return bodies(eqn)[0] if is_call(eqn) else expansion(eqn, x64)


def _parameters(eqn: core.JaxprEqn, x64: bool) -> Hashable:
    if rule_kind(eqn):  # Only the primal function of a rule is compiled.
        return fingerprint(primal_jaxpr(eqn), x64)
    return tuple((name, _parameter(value, x64)) for name, value in eqn.params.items())


def _parameter(value: Any, x64: bool) -> Hashable:
    if is_jaxpr(value):
        return fingerprint(value, x64)
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, x64) for item in value)
    try:
        hash(value)
    except TypeError:
        return object()  # This equals no other key, so the program is compiled anew.
    return type(value).__name__, value  # Without the type, 1, 1.0 and True would be equal.


def _constant(value: Any) -> Hashable:
    # A jaxpr that a library carries as a static value may hold a tracer, which has no bytes.
    if isinstance(value, jax.core.Tracer):
        return object()
    if jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return jax.typeof(value), array.dtype, array.tobytes()


def jit_briefly(fn: Callable[..., Any]) -> Any:
    """`jax.jit` without XLA's optimisations, which on a CPU compiles about twice as fast.

    Use it for code that runs too little to repay the optimisation.
    """
    return jax.jit(fn, compiler_options=_UNOPTIMISED)


def jit_with(fn: Callable[..., Any], *, brief: bool, in_place: bool) -> Any:
    """`jax.jit(fn)`. With `brief`, it is compiled as by `jit_briefly`.

    With `in_place`, the compiler works harder to avoid copies in loops.
    """
    options = (_UNOPTIMISED if brief else {}) | (_IN_PLACE if in_place else {})
    return jax.jit(fn, compiler_options=options)


def jit_once(
    key: Hashable, fn: Callable[..., Any], *, brief: bool = False, in_place: bool = False
) -> Any:
    """The result of `jit_with`, or the function that an earlier call made under the same key."""
    return kept((key, brief, in_place), lambda: jit_with(fn, brief=brief, in_place=in_place))


def kept(key: Hashable, make: Callable[[], Any]) -> Any:
    """What `make` gave for this key, now or earlier. The least recently used is dropped first."""
    found = _kept.pop(key, None)
    _kept[key] = found = make() if found is None else found
    if len(_kept) > _MAX_KEPT:
        _kept.popitem(last=False)
    return found
