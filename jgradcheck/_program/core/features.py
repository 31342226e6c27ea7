"""Whether a program has a loop, a solver, a short range, or something that vmap would change."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgradcheck._program.core import primitives
from jgradcheck._program.core.known import OPAQUE
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, in_kernel, is_float, is_ref, sites

_BATCHED_BY_JAX = OPAQUE - primitives.CALLBACKS


def is_batchable(program: Program) -> bool:
    """Whether vmap leaves a program as it is.

    Under vmap a `cond` runs both its branches, and so calls back where it must not. An
    opaque primitive's batching rule is other code, which the user may never have run. And JAX 0.10
    can write a batch into a `Ref` along the wrong axis.
    """

    def is_unsafe(site: Site) -> bool:
        has_ref = any(is_ref(var.aval) for var in site.eqn.invars)
        is_closed = primitives.expansion(site.eqn, program.x64) is None
        changes = primitives.is_opaque(site.eqn) and is_closed and site.name not in _BATCHED_BY_JAX
        return (changes or has_ref) and not in_kernel(site)

    return not any(map(is_unsafe, expanded_sites(program)))


def has_short_range(program: Program) -> bool:
    """Whether it computes in float16 or 8 bits, where ordinary numbers overflow and underflow."""
    avals: Iterator[Any] = (
        var.aval
        for site in expanded_sites(program)
        for var in (*site.eqn.invars, *site.eqn.outvars)
    )
    return any(is_float(a) and jnp.finfo(a.dtype).nexp < jnp.finfo(np.float32).nexp for a in avals)


def has_loop(program: Program) -> bool:
    return any(site.name == "while" for site in expanded_sites(program))


def has_solver(program: Program) -> bool:
    return any(primitives.is_solver(site.eqn) for site in expanded_sites(program))


def expanded_sites(program: Program) -> Iterator[Site]:
    """Every equation that runs, those behind libraries' own primitives included."""
    pending = [program.jaxpr]
    while pending:
        for site in sites(pending.pop()):
            if (expanded := primitives.expansion(site.eqn, program.x64)) is not None:
                pending.append(expanded)
            yield site
