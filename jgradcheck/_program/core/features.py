"""Yes-or-no questions about a whole program, such as whether it has a loop or may be batched."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgradcheck._program.core import primitives
from jgradcheck._program.core.known import OPAQUE
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import (
    Site,
    dtype_of,
    in_kernel,
    is_float,
    is_ref,
    propagate,
    sites,
    union,
)

_BATCHED_BY_JAX = OPAQUE - primitives.CALLBACKS
# The types of `rbg` and `unsafe_rbg` keys, and the operations in which those may draw random bits.
_RBG_KEYS = {"key<rbg>", "key<urbg>"}
_DRAWS = {"random_bits", "random_split", "random_fold_in", "random_gamma"}


def is_batchable(program: Program) -> bool:
    """Whether we may evaluate a program at many points at once with `vmap`.

    Four things make that unsafe. Under `vmap` a `cond` runs both its branches, so a callback would
    be called where it must not be. The batching rule of an opaque primitive is separate code, which
    the user may never have run. JAX 0.10 can write a batch into a `Ref` along the wrong axis. And a
    batch of `rbg` keys draws other numbers than each of them does alone.
    """

    def is_unsafe(site: Site) -> bool:
        has_ref = any(is_ref(var.aval) for var in site.eqn.invars)
        has_expansion = primitives.expansion(site.eqn, program.x64) is not None
        is_opaque = primitives.is_opaque(site.eqn) and not has_expansion
        may_batch_differently = is_opaque and site.name not in _BATCHED_BY_JAX
        return (may_batch_differently or has_ref) and not in_kernel(site)

    if any(map(is_unsafe, expanded_sites(program))):
        return False
    return not _may_batch_rbg_key(program)


def _may_batch_rbg_key(program: Program) -> bool:
    """Whether `vmap` over the program's arguments can make a draw take a batch of `rbg` keys.

    XLA's generator has no batched form, so JAX draws the bits of the whole batch from its first
    key. Even copies of one key then give different numbers. A key is batched if it is computed from
    the arguments. It also is inside a `cond` or `while` whose test depends on them, because `vmap`
    then broadcasts all the operands. Any other key is shared by the batch, which draws once.
    """
    if not any(map(draws_with_rbg, expanded_sites(program))):
        return False
    reached: set[Site] = set()
    batched: set[Site] = set()  # The equations with an operand that depends on the arguments.

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        # Of a `cond`, only the first operand chooses the branch.
        if union(operands[:1] if site.name == "cond" else operands):
            batched.add(site)
        reached.add(site)
        expanded = primitives.expansion(site.eqn, program.x64)
        return None if expanded is None else propagate(expanded, operands, transfer, site)

    arguments = len(program.jaxpr.invars) - len(program.consts)
    propagate(program.jaxpr, [0] * len(program.consts) + [1] * arguments, transfer)

    def is_batched(draw: Site) -> bool:
        tests = (up for up in draw.ancestors() if up.name in ("cond", "while"))
        return not batched.isdisjoint([draw, *tests])

    return any(map(is_batched, filter(draws_with_rbg, reached)))


def draws_with_rbg(site: Site) -> bool:
    if site.name not in _DRAWS:
        return site.name == "rng_bit_generator"
    return str(dtype_of(site.eqn.invars[0])) in _RBG_KEYS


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
