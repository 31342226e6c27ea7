"""Find the lines that can make a gradient wrong although no custom rule is at fault.

There are four kinds: a `stop_gradient`, a tie in an operation such as `max`, an operation that
makes a NaN or an infinity, and an operation that loses most of its result in a narrow dtype.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp

from jgradcheck._numerics.dataflow import FLOAT32
from jgradcheck._program.core import primitives, source
from jgradcheck._program.core.control_flow import CONTROL_FLOW
from jgradcheck._program.core.dtypes import narrowest
from jgradcheck._program.core.record import record
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import (
    Site,
    Transfer,
    bodies,
    in_combiner,
    in_kernel,
    is_call,
    is_float,
    is_ref,
    propagate,
    sites,
    union,
)
from jgradcheck._program.interpreters.tap import recorded, watcher
from jgradcheck._program.interpreters.widen import AtLeastSingle, Widened

# In a narrow dtype these can underflow, or lose the small terms of a sum.
_MAY_LOSE = {"mul", "div", "reduce_sum", "cumsum", "scatter-add", "scan", *primitives.PRODUCTS}


@dataclass(frozen=True)
class Place:
    """A line of the user's code, its caller, and words for the operation there."""

    line: Line
    caller: Line | None
    operation: str
    site: Site = field(compare=False)

    @staticmethod
    def of(site: Site) -> "Place":
        """The place of an equation of the function itself."""
        function = source.jax_function(site)
        if function is None and site.name in primitives.COMPARISONS:  # `x > 0`, and not `gt`.
            return Place.as_written(site)
        called = f"`{function}`, by its " if function and function != site.name else ""
        return Place._named(site, f"{called}`{site.name}`")

    @staticmethod
    def as_written(site: Site) -> "Place":
        """The place of an equation, named for the operation that the user wrote.

        That suits an equation of a derivative: the user called `arccos`, and has never seen the
        `rsqrt` in its derivative.
        """
        return Place._named(site, f"`{source.written_operation(site) or site.name}`")

    @staticmethod
    def _named(site: Site, operation: str) -> "Place":
        lines = source.user_stack(site) or [source.jax_line(site)]
        caller = next((line for line in lines if line != lines[0]), None)
        inner = next(iter(source.stack(site)), lines[0])
        inside = f" (in {inner.name}, {inner})" if inner != lines[0] else ""
        if kernel := kernel_of(site):
            inside += f", in the kernel `{kernel.name}` at {kernel}"
        return Place(lines[0], caller, operation + inside, site)


def kernel_of(site: Site) -> Line | None:
    """The function of the Pallas kernel that an equation runs or lies in. None if there is none."""
    call = next((up for up in (site, *site.ancestors()) if _runs_kernel(up)), None)
    return source.definition(call) if call else None


def _runs_kernel(site: Site) -> bool:
    inner = (first for body in bodies(site.eqn) for first in islice(sites(body, site), 1))
    return not in_kernel(site) and any(map(in_kernel, inner))


def calls_where(program: Program) -> bool:
    """Whether the code that was traced, as opposed to JAX's own, selects with `where`."""
    selections = (site for site in sites(program.jaxpr) if site.name == "select_n")
    return any(source.written_operation(site) in ("where", "select") for site in selections)


def lengths_of_sums(program: Program) -> set[int]:
    """The numbers of terms in a program's sums: over axes, in products, and across devices."""
    lengths = set[int]()
    for site in sites(program.jaxpr):
        params = site.eqn.params
        if site.name in ("reduce_sum", "dot_general"):
            axes = params["axes"] if "axes" in params else params["dimension_numbers"][0][0]
            operand: Any = site.eqn.invars[0].aval
            lengths.add(math.prod(operand.shape[axis] for axis in axes))
        elif site.name == "shard_map":
            lengths |= {*params["mesh"].shape.values(), params["mesh"].size}
    return lengths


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
            mask = union(operands) | bits.setdefault(site, 2 << len(bits))
            if site.name in primitives.STEPS:  # No slope passes a step, so none is picked for it.
                mask &= ~union([bit for s, bit in bits.items() if s.name not in primitives.STEPS])
            return [mask] * len(site.eqn.outvars)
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


def severity_watcher(program: Program) -> Callable[..., dict[Site, list[Any]]]:
    """Runs a program, and gives the `_severity` of each equation's operands and results."""

    def probe(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
        if _passes_through(site) or not any(is_float(var.aval) for var in site.eqn.outvars):
            return None
        return _severity(site.eqn.invars, operands), _severity(site.eqn.outvars, results)

    return watcher(program, probe)


def nan_origins(
    derivative: Program, calls: dict[Site, list[Any]], seeds: int, outputs: Sequence[int]
) -> list[Place]:
    """The operations where the NaNs and infinities in some of a derivative's `outputs` originate.

    An operation is not reported if its NaN is masked out again before it reaches those outputs. Nor
    is a product that only passes on an infinity from elsewhere, even if it turns it into a NaN.

    Args:
        derivative: The program that computes the derivative.
        calls: What its `severity_watcher` saw.
        seeds: How many of its last arguments are cotangents or tangents.
        outputs: The positions of the outputs to explain.
    """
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
    return [Place.as_written(site) for site, bit in origins.items() if bit & arriving]


def first_nan_in_kernel(derivative: Program, args: Sequence[Any], call: Site) -> Site | None:
    """The first equation of a kernel that makes a NaN or, if none does, an infinity.

    Values pass through a kernel's `Ref`s, so we cannot tell which of them reach its results.
    """
    tap = _KernelTap(derivative.x64, call)
    run = jax.jit(partial(tap, derivative.jaxpr))
    seen = recorded(run, [*derivative.consts, *args], tap.seen)
    made = [(-int(after), position) for position, (before, after) in seen if after > before]
    return tap.sites[min(made)[1]] if made else None


class _KernelTap(Widened):
    """Runs one kernel on Pallas's interpreter, and records the `_severity` of its equations.

    We use `Widened` for its way into a kernel, and keep every dtype as it is.
    """

    def __init__(self, x64: bool, call: Site) -> None:
        super().__init__(x64, trip_limit=None)
        self._call = call
        self.sites: list[Site] = []
        self.seen: list[tuple[int, Any]] = []

    def dtype(self, dtype: Any) -> Any:
        return dtype

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        self.kernels = site == self._call
        results = super().apply(site, operands)
        eqn, position = site.eqn, len(self.sites)
        # Reading a `Ref` makes nothing, though the interpreter fills an unwritten one with NaN.
        computes = not (bodies(eqn) or in_combiner(site) or any(is_ref(v.aval) for v in eqn.invars))
        if computes and self._call in site.ancestors():
            levels = _severity(eqn.invars, operands), _severity(eqn.outvars, results)
            record(lambda found: self.seen.append((position, found)), levels)
            self.sites.append(site)
        return results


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
    return [Place.as_written(site) for site, bit in bits.items() if bit & arriving]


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
