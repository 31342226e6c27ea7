"""Lines that can make a gradient wrong with no rule at fault: stops, ties, NaNs and casts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jgradcheck._program import primitives, source
from jgradcheck._program.source import Line
from jgradcheck._program.tap import watcher
from jgradcheck._program.trace import Program
from jgradcheck._program.walk import (
    CONTROL_FLOW,
    CUSTOM_RULES,
    Site,
    Transfer,
    bodies,
    is_call,
    is_float,
    is_ref,
    propagate,
    union,
)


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
        return Place(lines[0], caller, f"`{site.name}`{inside}")


def stops(program: Program, leaves: Sequence[int]) -> dict[Place, set[Site]]:
    """The `stop_gradient` calls that `leaves` flow into, by line."""
    found: dict[Line, set[Site]] = defaultdict(set)
    places: dict[Line, Place] = {}

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site.name == "stop_gradient" and union(operands):
            place = Place.of(site)
            places.setdefault(place.line, place)
            found[place.line].add(site)
        return [union(operands)] * len(site.eqn.outvars) if site.name in CUSTOM_RULES else None

    propagate(program.jaxpr, program.masks_of(leaves), transfer)
    return {places[line]: group for line, group in found.items()}


def ties(
    program: Program, leaves: Sequence[int], point: Sequence[Any], near: Sequence[Any]
) -> list[Place]:
    """The selections and comparisons that are exactly tied at `point` and less so at `near`."""
    kinds = primitives.SELECTIONS | primitives.STEPS
    moved, bits = 1, dict[Site, int]()  # The other bits stand for the selections.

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


def births(
    derivative: Program, args: Sequence[Any], seeds: int, outputs: Sequence[int]
) -> list[Place]:
    """Where a NaN or infinity first enters the flow from the seeds to some of the `outputs`.

    The last `seeds` of `args` are the cotangents or tangents. A NaN that is masked again on the
    way is no culprit, nor is one in the forward pass, until a seed is multiplied by it.
    """

    def probe(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        floats = [
            r
            for r, v in zip(results, site.eqn.outvars, strict=True)
            if is_float(r) and not is_ref(v.aval)
        ]
        if not floats or _passes_through(site):
            return None
        return jnp.stack([jnp.isfinite(result).all() for result in floats]).all()

    non_finite = {
        site for site, finite in watcher(derivative, probe)(*args).items() if not all(finite)
    }
    born: dict[Site, int] = {}
    seeded = 1  # The other bits stand for the equations in `born`.

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if _passes_through(site):
            return None
        mask = union(operands)
        if site not in non_finite:
            mask &= seeded
        elif mask == seeded:
            mask |= born.setdefault(site, 2 << len(born))
        return [mask] * len(site.eqn.outvars)

    arriving = _arriving(derivative, seeds, outputs, transfer)
    return [Place.of(site) for site, bit in born.items() if bit & arriving]


def lossy_casts(
    derivative: Program, args: Sequence[Any], seeds: int, outputs: Sequence[int], share: float
) -> list[Place]:
    """The casts on that same flow that lose over a `share` of their operand, as underflow does."""

    def probe(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        if site.name != "convert_element_type" or not all(map(is_float, [*operands, *results])):
            return None
        before, after = (jnp.abs(x[0]).astype(jnp.float32) for x in (operands, results))
        return jnp.abs(after - before).sum() > share * before.sum()

    lossy = {site for site, lost in watcher(derivative, probe)(*args).items() if any(lost)}
    bits: dict[Site, int] = {}
    seeded = 1  # The other bits stand for the casts.

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site in lossy and operands[0] & seeded:
            return [operands[0] | bits.setdefault(site, 2 << len(bits))]
        return None

    arriving = _arriving(derivative, seeds, outputs, transfer)
    return [Place.of(site) for site, bit in bits.items() if bit & arriving]


def _arriving(derivative: Program, seeds: int, outputs: Sequence[int], transfer: Transfer) -> int:
    """The bits that reach some outputs, when the seeds start with the lowest one."""
    masks = [0] * (len(derivative.jaxpr.invars) - seeds) + [1] * seeds
    results = propagate(derivative.jaxpr, masks, transfer)
    return union([results[i] for i in outputs])


def _passes_through(site: Site) -> bool:
    return bool(bodies(site.eqn)) and (site.name in CONTROL_FLOW or is_call(site.eqn))
