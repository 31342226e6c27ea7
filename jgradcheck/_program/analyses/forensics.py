"""Find the lines that can make a gradient wrong although no custom rule is at fault.

There are four kinds: a `stop_gradient`, a tie in an operation such as `max`, an operation that
makes a NaN or an infinity, and an operation that loses most of its result in a narrow dtype.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp

from jgradcheck._numerics.dataflow import FLOAT32
from jgradcheck._program.core import primitives, source
from jgradcheck._program.core.control_flow import CONTROL_FLOW
from jgradcheck._program.core.dtypes import narrowest
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import (
    Site,
    Transfer,
    bodies,
    is_call,
    is_float,
    is_ref,
    propagate,
    union,
)
from jgradcheck._program.interpreters.tap import watcher
from jgradcheck._program.interpreters.widen import AtLeastSingle

# In a narrow dtype these can underflow, or lose the small terms of a sum.
_MAY_LOSE = {"mul", "div", "reduce_sum", "cumsum", "scatter-add", "scan", *primitives.PRODUCTS}


@dataclass(frozen=True)
class Place:
    """A line of the user's code, its caller, and the operation there."""

    line: Line
    caller: Line | None
    operation: str

    @staticmethod
    def of(site: Site) -> "Place":
        lines = source.user_stack(site) or [source.jax_line(site)]
        caller = next((line for line in lines if line != lines[0]), None)
        inner = next(iter(source.stack(site)), lines[0])
        inside = f" (in {inner.name}, {inner})" if inner != lines[0] else ""
        function = source.jax_function(site)
        called = f"`{function}`, by its " if function and function != site.name else ""
        return Place(lines[0], caller, f"{called}`{site.name}`{inside}")


def stops(program: Program, leaves: Sequence[int]) -> dict[Place, set[Site]]:
    """The `stop_gradient` calls that `leaves` flow into, by line."""
    found: dict[Line, set[Site]] = defaultdict(set)
    places: dict[Line, Place] = {}

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site.name == "stop_gradient" and union(operands):
            place = Place.of(site)
            places.setdefault(place.line, place)
            found[place.line].add(site)
        return [union(operands)] * len(site.eqn.outvars) if rule_kind(site) else None

    propagate(program.jaxpr, program.masks_of(leaves), transfer)
    return {places[line]: group for line, group in found.items()}


def stopped_by_libraries(program: Program, leaves: Sequence[int]) -> list[int]:
    """The leaves that reach the outputs only through a `stop_gradient` in an installed library."""

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        is_stop = site.name == "stop_gradient" and union(operands)
        return [0] if is_stop and source.library_calls(site) else None

    unstopped = union(propagate(program.jaxpr, program.masks_of(leaves), transfer))
    return [leaf for leaf in leaves if (union(program.dependencies) & ~unstopped) >> leaf & 1]


def ties(
    program: Program, leaves: Sequence[int], point: Sequence[Any], near: Sequence[Any]
) -> list[Place]:
    """The selections and comparisons that have more exact ties at `point` than at `near`.

    `near` is a slightly perturbed point. Comparing with it discounts the ties that are always
    there, such as that of a maximum with the entry it came from.
    """
    kinds = primitives.SELECTIONS | primitives.STEPS
    # The lowest bit marks what depends on the leaves. Each selection adds a bit of its own, so the
    # masks of the outputs show which selections matter.
    moved, bits = 1, dict[Site, int]()

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site.name in kinds and union(operands) and is_float(site.eqn.invars[0].aval):
            return [union(operands) | bits.setdefault(site, 2 << len(bits))] * len(site.eqn.outvars)
        return [0] if site.name == "stop_gradient" else None

    masks = [moved * bool(mask) for mask in program.masks_of(leaves)]
    live = union(propagate(program.jaxpr, masks, transfer))
    watched = {site for site, bit in bits.items() if bit & live}
    if not watched:
        return []
    watch = watcher(program, lambda site, *io: _count_ties(site, *io) if site in watched else None)
    here, there = ({s: sum(map(int, n)) for s, n in watch(*xs).items()} for xs in (point, near))
    return [Place.of(site) for site in bits if here.get(site, 0) > there.get(site, 0)]


def _count_ties(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    """How many entries of an equation lie exactly on one of its kinks or steps."""
    a, params = operands[0], site.eqn.params
    if site.name in ("abs", "sign"):
        return jnp.sum(a == 0)
    if site.name in ("max", "min", "clamp", *primitives.COMPARISONS):
        return sum(jnp.sum(other == operands[1]) for other in (a, *operands[2:]))
    if site.name in ("reduce_max", "reduce_min"):
        return jnp.sum(a == jnp.expand_dims(results[0], params["axes"]))
    if site.name in primitives.QUANTISERS:
        return jnp.sum(2 * a == jnp.floor(2 * a))
    return jnp.sum(jnp.diff(jnp.sort(jnp.ravel(a))) == 0)


def nan_origins(
    derivative: Program, args: Sequence[Any], seeds: int, outputs: Sequence[int]
) -> list[Place]:
    """The operations where the NaNs and infinities in some of a derivative's `outputs` originate.

    An operation is not reported if its NaN is masked out again before it reaches those outputs. Nor
    is a product that only passes on an infinity from elsewhere, even if it turns it into a NaN.

    Args:
        derivative: The program that computes the derivative.
        args: Its arguments.
        seeds: How many of the last `args` are cotangents or tangents.
        outputs: The positions of the outputs to explain.
    """

    def probe(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        if _passes_through(site) or not any(is_float(var.aval) for var in site.eqn.outvars):
            return None
        return _severity(site.eqn.invars, operands), _severity(site.eqn.outvars, results)

    calls = watcher(derivative, probe)(*args)
    non_finite = {site for site, seen in calls.items() if any(after for _, after in seen)}
    worsening = {site for site, seen in calls.items() if any(new > old for old, new in seen)}
    origins: dict[Site, int] = {}
    # The lowest bit marks what depends on the seeds. Each origin gets a higher bit, which is passed
    # on for as long as the values stay non-finite.
    seeded = 1

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if _passes_through(site):
            return None
        mask, from_seeds = union(operands), union([m for m in operands if m & seeded])
        if site not in non_finite:  # Whatever was not finite has been masked out here.
            mask &= seeded
        elif from_seeds > seeded:  # The cotangent or tangent was already non-finite when it came.
            mask = from_seeds
        elif _is_origin(site, site in worsening, inherits=mask > seeded, seeded=bool(from_seeds)):
            mask = from_seeds | origins.setdefault(site, 2 << len(origins))
        return [mask] * len(site.eqn.outvars)

    arriving = _arriving(derivative, seeds, outputs, transfer)
    return [Place.of(site) for site, bit in origins.items() if bit & arriving]


def _severity(atoms: Sequence[Any], values: Sequence[Any]) -> Any:
    """0 if some values are all finite, 2 if there is a NaN among them, and otherwise 1."""
    pairs = zip(atoms, values, strict=True)
    floats = (x for atom, x in pairs if is_float(atom.aval) and not is_ref(atom.aval))
    levels = (jnp.isnan(x).any().astype(jnp.int32) + ~jnp.isfinite(x).all() for x in floats)
    return reduce(jnp.maximum, levels, jnp.int32(0))


def _is_origin(site: Site, worsens: bool, *, inherits: bool, seeded: bool) -> bool:
    """Whether an equation with a non-finite result is where that result originates.

    An infinite constant, such as an attention mask, is harmless until it makes a NaN or is combined
    with a cotangent or tangent.

    Args:
        site: The equation.
        worsens: Whether its results are less finite than its operands, by `_severity`.
        inherits: Whether an operand is non-finite because of an origin that is already known.
        seeded: Whether an operand depends on the seeds.
    """
    if not inherits:
        return worsens or seeded
    reads_ref = any(is_ref(var.aval) for var in site.eqn.invars)
    return worsens and not reads_ref and site.name not in {"mul", *primitives.PRODUCTS}


def lossy_operations(
    derivative: Program, args: Sequence[Any], seeds: int, outputs: Sequence[int], share: float
) -> list[Place]:
    """The operations that lose more than a `share` of their result by using a narrow dtype.

    We compare each result with what the same operation gives in float32. That finds casts and
    products that underflow, and sums that stop growing, including sums over the trips of a loop.
    Only operations between the seeds and the `outputs` count. The other arguments are as for
    `nan_origins`.
    """
    single = AtLeastSingle(derivative.x64, trip_limit=None)

    def probe(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        is_cast = site.name == "convert_element_type" and all(map(is_float, [*operands, *results]))
        if not (is_cast or (site.name in _MAY_LOSE and _is_narrow(site))):
            return None
        exact = [single.cast(jnp.asarray(x)) for x in operands]
        exact = exact if is_cast else list(single.apply(site, exact))
        pairs = [(y, z) for y, z in zip(results, exact, strict=True) if is_float(y)]
        losses = [jnp.abs(y.astype(z.dtype) - z).sum() > share * jnp.abs(z).sum() for y, z in pairs]
        return jnp.stack(losses).any()

    lossy = {site for site, lost in watcher(derivative, probe)(*args).items() if any(lost)}
    # Where an operation inside a loop is lossy, report that operation and not the loop.
    lossy -= {up for site in lossy for up in site.ancestors()}
    bits: dict[Site, int] = {}
    seeded = 1  # This bit marks what depends on the seeds. Each lossy operation gets a higher one.

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site in lossy and union(operands) & seeded:
            return [union(operands) | bits.setdefault(site, 2 << len(bits))] * len(site.eqn.outvars)
        return None

    arriving = _arriving(derivative, seeds, outputs, transfer)
    return [Place.of(site) for site, bit in bits.items() if bit & arriving]


def _is_narrow(site: Site) -> bool:
    """Whether an equation has no `Ref` among its operands, and a result narrower than float32."""
    has_ref = any(is_ref(var.aval) for var in site.eqn.invars)
    return not has_ref and narrowest(var.aval for var in site.eqn.outvars) > FLOAT32


def _arriving(derivative: Program, seeds: int, outputs: Sequence[int], transfer: Transfer) -> int:
    """The union of the masks of some outputs, when each seed starts with the lowest bit set."""
    masks = [0] * (len(derivative.jaxpr.invars) - seeds) + [1] * seeds
    results = propagate(derivative.jaxpr, masks, transfer)
    return union([results[i] for i in outputs])


def _passes_through(site: Site) -> bool:
    """Whether an equation is a call, loop or branch, for which we look at the body instead."""
    return bool(bodies(site.eqn)) and (site.name in CONTROL_FLOW or is_call(site.eqn))
