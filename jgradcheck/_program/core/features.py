"""Yes-or-no questions about a whole program, such as whether it has a loop or may be batched."""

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
    """Whether we may evaluate a program at many points at once with `vmap`.

    Three things make that unsafe. Under `vmap` a `cond` runs both its branches, so a callback would
    be called where it must not be. The batching rule of an opaque primitive is separate code, which
    the user may never have run. And JAX 0.10 can write a batch into a `Ref` along the wrong axis.
    """

    def is_unsafe(site: Site) -> bool:
        has_ref = any(is_ref(var.aval) for var in site.eqn.invars)
        has_expansion = primitives.expansion(site.eqn, program.x64) is not None
        is_opaque = primitives.is_opaque(site.eqn) and not has_expansion
        may_batch_differently = is_opaque and site.name not in _BATCHED_BY_JAX
        return (may_batch_differently or has_ref) and not in_kernel(site)

    return not any(map(is_unsafe, expanded_sites(program)))


def has_short_range(program: Program) -> bool:
    """Whether a program uses a float with fewer exponent bits than float32, such as float16.

    Ordinary numbers overflow and underflow in those dtypes.
    """
    avals: Iterator[Any] = (
        var.aval
        for site in expanded_sites(program)
        for var in (*site.eqn.invars, *site.eqn.outvars)
    )
    return any(is_float(a) and jnp.finfo(a.dtype).nexp < jnp.finfo(np.float32).nexp for a in avals)


def has_loop(program: Program) -> bool:
    """Whether a program holds a `while` loop. A `scan` does not count, because it always ends."""
    return any(site.name == "while" for site in expanded_sites(program))


def has_solver(program: Program) -> bool:
    """Whether a program holds a loop that runs until a test on computed values is met."""
    return any(primitives.is_solver(site.eqn) for site in expanded_sites(program))


def expanded_sites(program: Program) -> Iterator[Site]:
    """Every equation that runs, including those that implement a library's own primitives."""
    pending = [program.jaxpr]
    while pending:
        for site in sites(pending.pop()):
            if (expanded := primitives.expansion(site.eqn, program.x64)) is not None:
                pending.append(expanded)
            yield site
