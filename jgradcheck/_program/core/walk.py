"""Walk a jaxpr with everything nested in it, and follow which values depend on which inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jgradcheck._program.core import hijax
from jgradcheck._program.core.control_flow import CondParts, ScanParts, WhileParts
from jgradcheck._program.core.known import CALLS, belongs_to_jax

# The kernels whose bodies can be widened. `pl.kernel` and `plgpu.kernel` make an `mpmd_map`.
WIDENED_KERNELS = {"pallas_call", "mpmd_map"}
_KERNELS = WIDENED_KERNELS | {"core_map"}
_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)


@dataclass(frozen=True)
class Site:
    """One equation at one place in a program.

    The equation alone does not identify a place. If a jitted function is called twice, both calls
    share its equations, but each equation has two sites with different parents.
    """

    eqn: core.JaxprEqn
    parent: "Site | None" = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def ancestors(self) -> Iterator["Site"]:
        """The calls and loops around this equation, innermost first."""
        if self.parent is not None:
            yield self.parent
            yield from self.parent.ancestors()


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, _JAXPRS)


def opened(jaxpr: Any) -> core.Jaxpr:
    """The `Jaxpr` inside a `ClosedJaxpr`. A `Jaxpr` is returned as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies(eqn: core.JaxprEqn) -> list[Any]:
    """The jaxprs among an equation's parameters, or the body of a hijax call."""
    body = hijax.body(eqn)
    return jaxprs_in(eqn.params) if body is None else [body]


def jaxprs_in(params: Mapping[str, Any]) -> list[Any]:
    """The jaxprs that some parameters hold ready. Finding them traces nothing."""
    if "_prim" in params and (stored := hijax.stored_body(params["_prim"])) is not None:
        return [stored]
    groups = (value if isinstance(value, tuple) else (value,) for value in params.values())
    return [item for group in groups for item in group if isinstance(item, _JAXPRS)]


def sites(jaxpr: Any, parent: Site | None = None) -> Iterator[Site]:
    """Every equation in program order, each before those nested in it."""
    for eqn in opened(jaxpr).eqns:
        site = Site(eqn, parent)
        yield site
        for body in bodies(eqn):
            yield from sites(body, site)


def is_float(value: Any) -> bool:
    """Whether an array or abstract value is of a real or complex floating-point dtype."""
    return hasattr(value, "dtype") and _is_inexact(value.dtype)


@cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def dtype_of(atom: Any) -> Any:
    """The dtype of a variable or literal that stands for an array."""
    return atom.aval.dtype


def is_ref(aval: Any) -> bool:
    return hasattr(aval, "inner_aval")


def union(masks: Sequence[int]) -> int:
    return reduce(or_, masks, 0)


Transfer = Callable[[Site, list[int]], list[int] | None]


def propagate(
    jaxpr: Any, masks: Sequence[int], transfer: Transfer, parent: Site | None = None
) -> list[int]:
    """Push one bit mask for each input through a jaxpr, and return the masks of its outputs.

    For example, if the inputs `a`, `b` and `c` have the masks 1, 2 and 4, then the outputs `a * b`
    and `sin(c)` get 3 and 4. Each output's mask tells which inputs it can depend on.

    `transfer(site, operand_masks)` sees every equation, and more than once inside a loop. It
    returns the masks of the results, or None for the default. The default is to follow the bodies
    of calls, branches and loops, and to give any other result the union of the operands' masks.
    """
    jaxpr = opened(jaxpr)
    known = dict(zip(jaxpr.invars, masks, strict=True))

    def read(atoms: Sequence[Any]) -> list[int]:
        return [0 if isinstance(atom, core.Literal) else known.get(atom, 0) for atom in atoms]

    for eqn in jaxpr.eqns:
        site, operands = Site(eqn, parent), read(eqn.invars)
        if refs := [var for var in eqn.invars if is_ref(var.aval)]:
            results, written = _apply_to_refs(site, operands, transfer)
            known.update(dict.fromkeys(refs, written))
        else:
            results = _apply(site, operands, transfer)
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(site: Site, operands: list[int], transfer: Transfer) -> list[int]:
    results = transfer(site, operands)
    return follow(site, operands, transfer) if results is None else results


def _apply_to_refs(site: Site, operands: list[int], transfer: Transfer) -> tuple[list[int], int]:
    """Apply an equation that has a `Ref` among its operands.

    Returns the masks of its results, and one mask for all that it or its bodies may write to a
    `Ref`.
    """
    written = 0

    def noting_writes(inner: Site, masks: list[int]) -> list[int] | None:
        nonlocal written
        if any(is_ref(var.aval) for var in inner.eqn.invars):
            written |= union(masks)
        return transfer(inner, masks)

    # A loop may read on one trip what it wrote on the one before, so repeat until nothing is added.
    while True:
        results = _apply(site, operands, noting_writes)
        pairs = zip(site.eqn.invars, operands, strict=True)
        grown = [written if is_ref(var.aval) else mask for var, mask in pairs]
        if grown == operands or not bodies(site.eqn):
            return results, written
        operands = grown


def follow(site: Site, operands: list[int], transfer: Transfer) -> list[int]:
    """The default masks of an equation's results.

    A result also depends on whatever chooses the branch of a `cond`, or ends a `while` loop.
    """
    eqn, inner = site.eqn, [opened(body) for body in bodies(site.eqn)]

    def through(body: Any, masks: Sequence[int]) -> list[int]:
        return propagate(body, masks, transfer, site)

    def until_settled(body: Any, consts: list[int], carry: list[int], xs: list[int]) -> list[int]:
        """Go round a loop until no further bit reaches its carry."""
        while True:
            results = through(body, consts + carry + xs)
            grown = [old | new for old, new in zip(carry, results, strict=False)]
            if grown == carry:
                return carry + results[len(carry) :]
            carry = grown

    if site.name == "cond":
        cond = CondParts.of(eqn, operands)
        branches = [through(branch, cond.operands) for branch in cond.branches]
        return [union(masks) | cond.index for masks in zip(*branches, strict=True)]
    if site.name == "while":
        loop = WhileParts.of(eqn, operands)
        carry = until_settled(loop.body, loop.body_consts, loop.carry, [])
        (tested,) = through(loop.test, loop.test_consts + carry)
        return [mask | tested for mask in carry]
    if site.name == "scan":
        scan = ScanParts.of(eqn, operands)
        return until_settled(scan.body, scan.consts, scan.carry, scan.xs)
    if is_call(eqn):
        return through(inner[0], operands)
    for body in inner:
        through(body, [union(operands)] * len(body.invars))
    return [union(operands)] * len(eqn.outvars)


def is_call(eqn: core.JaxprEqn) -> bool:
    """Whether an equation runs one body, once, on its operands."""
    is_classic = eqn.primitive.name in CALLS and belongs_to_jax(eqn.primitive)
    return is_classic or hijax.body(eqn) is not None


def in_combiner(site: Site) -> bool:
    """Whether an equation is in the scalar function that a reduction or scatter combines with."""
    return site.parent is not None and site.parent.name.startswith(
        ("scatter", "reduce", "select_and")
    )


def in_kernel(site: Site) -> bool:
    """Whether an equation is inside a Pallas kernel."""
    return any(up.name in _KERNELS for up in site.ancestors())


def manual_axes(eqn: core.JaxprEqn) -> frozenset[str]:
    """The mesh axes that a `shard_map` maps over. Older JAX has another name for them."""
    return eqn.params["manual_axes" if "manual_axes" in eqn.params else "newly_manual_axes"]
