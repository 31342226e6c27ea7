"""Let autodiff work out the derivative of a repeated equation once.

A model repeats a few dozen equations in every layer, and JAX differentiates each of them anew. But
it remembers the derivative of a jitted function, as it does for those of `jax.numpy`. So we make
equal equations call one jitted function. It is inlined again, and the derivative's trace is as it
would have been, in about half the time.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend import core

from jgradcheck._program.core.fingerprint import operation
from jgradcheck._program.core.known import is_known
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import bodies, is_float

_MIN_REPEATS = 6  # Making the jitted function takes as long as it saves on about four equations.
# Only a call that is inlined at once gives each use its own source line.
_WHILE_TRACING = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def with_shared_equations(program: Program) -> Program:
    """The same program, to be differentiated. Nothing is remembered beyond this one copy."""
    eqns = program.jaxpr.eqns
    keys = [_key(eqn, program.x64) for eqn in eqns]
    examples = {key: eqn for key, eqn in zip(keys, eqns, strict=True) if key is not None}
    repeats = Counter(keys)
    calls = {key: _as_call(eqn) for key, eqn in examples.items() if repeats[key] >= _MIN_REPEATS}
    if not calls:
        return program
    shared = [eqn.replace(**calls.get(key, {})) for key, eqn in zip(keys, eqns, strict=True)]
    return replace(program, jaxpr=program.jaxpr.replace(eqns=shared))


def _key(eqn: core.JaxprEqn, x64: bool) -> Hashable:
    """Equal for equations that have the same derivative. None for one that is left as it is."""
    is_elementary = is_known(eqn.primitive) and not bodies(eqn) and not eqn.effects
    if not (is_elementary and all(is_float(var.aval) for var in eqn.outvars)):
        return None
    return operation(eqn, x64), tuple(atom.aval for atom in eqn.invars)


def _as_call(eqn: core.JaxprEqn) -> dict[str, Any]:
    """The primitive and the parameters of an inlined `jit` that does what the equation does."""
    fn = jax.jit(partial(eqn.primitive.bind, **eqn.params))
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(fn)(*(atom.aval for atom in eqn.invars)).eqns
    return {"primitive": call.primitive, "params": call.params | {"inline": _WHILE_TRACING}}
