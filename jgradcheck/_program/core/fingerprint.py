"""Reuse compiled code between programs of the same structure."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jgradcheck._program.core.known import OPAQUE, belongs_to_jax, is_known
from jgradcheck._program.core.rules import primal_jaxpr, rule_kind
from jgradcheck._program.core.walk import is_jaxpr, opened
from jgradcheck._runtime.scope import current_check

# A check makes up to six executables, and about as many for each rule that it checks alone.
_EXECUTABLES_KEPT = 96
_executables: OrderedDict[Hashable, Any] = OrderedDict()


def fingerprint(jaxpr: Any) -> Hashable:
    """A key that is equal only for jaxprs that compile to the same code."""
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
        (_operation(eqn), _parameters(eqn), tuple(map(use, eqn.invars)), *map(define, eqn.outvars))
        for eqn in jaxpr.eqns
    )
    return consts, inputs, body, tuple(map(use, jaxpr.outvars))


def _operation(eqn: core.JaxprEqn) -> Hashable:
    """The primitive, and the configuration that it was traced under.

    Python code that is run for a lowering, as of a hijax primitive or a library's own, can change
    while the primitive stays the same. So what it compiles to is kept for one check only.
    """
    primitive = eqn.primitive
    is_fixed = is_known(primitive) or (primitive.name in OPAQUE and belongs_to_jax(primitive))
    return primitive, eqn.ctx, None if is_fixed else current_check()


def _parameters(eqn: core.JaxprEqn) -> Hashable:
    if rule_kind(eqn):  # Only the primal function of a rule is compiled.
        return fingerprint(primal_jaxpr(eqn))
    return tuple((name, _parameter(value)) for name, value in eqn.params.items())


def _parameter(value: Any) -> Hashable:
    if is_jaxpr(value):
        return fingerprint(value)
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    try:
        hash(value)
    except TypeError:
        return object()  # Equal to nothing, so the program is compiled anew.
    return type(value).__name__, value  # Or 1, 1.0 and True would be the same.


def _constant(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):  # In a jaxpr that a library carries as a static value.
        return object()
    if jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return jax.typeof(value), array.dtype, array.tobytes()


def jit_briefly(fn: Callable[..., Any]) -> Any:
    """For code that is not worth optimising: on a CPU it then compiles about twice as fast."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})


def jit_once(key: Hashable, fn: Callable[..., Any], *, brief: bool = False) -> Any:
    """`jax.jit(fn)` or `jit_briefly(fn)`, or what an earlier call made under the same key."""
    key = (key, brief)
    found = _executables.pop(key, None)
    if found is None:
        found = jit_briefly(fn) if brief else jax.jit(fn)
    _executables[key] = found
    if len(_executables) > _EXECUTABLES_KEPT:
        _executables.popitem(last=False)
    return found
