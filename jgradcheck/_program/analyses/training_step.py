"""Read how a supplied gradient is put together: its microbatches, devices, dtypes and functions.

Each function takes the trace of a claimed derivative. Its arguments are the leaves and then the
cotangents, and its results are the outputs and then the gradients.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from jgradcheck._program.analyses.inner_gradients import backward_sites
from jgradcheck._program.core import primitives, source
from jgradcheck._program.core.control_flow import ScanParts, known_trips
from jgradcheck._program.core.dtypes import roundoff
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import (
    Site,
    bodies,
    dtype_of,
    follow,
    is_float,
    manual_axes,
    propagate,
    sites,
    union,
)

_OVER_DEVICES = ("psum", "pmax", "pmin", "all_gather", "reduce_scatter")
_SELECTIONS = {"slice", "dynamic_slice", "gather", "unstack"}


def _argument_masks(program: Program, count: int, leaf: int) -> list[int]:
    """Input masks: `leaf` for each of the `count` leaves, and 0 for the rest."""
    seeds = len(program.jaxpr.invars) - len(program.consts) - count
    return [0] * len(program.consts) + [leaf] * count + [0] * seeds


def dtype_of_pass(program: Program, count: int) -> Any:
    """The narrowest dtype that a leaf itself is cast to, as in mixed precision. None if none is."""
    dtypes = []

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if (
            site.name == "convert_element_type"
            and operands[0]
            and is_float(site.eqn.outvars[0].aval)
        ):
            dtypes.append(dtype_of(site.eqn.outvars[0]))
        return [0] * len(site.eqn.outvars) if site.name in primitives.ARITHMETIC else None

    propagate(program.pruned.jaxpr, _argument_masks(program, count, 1), transfer)
    return max(dtypes, key=roundoff, default=None)


def microbatches(program: Program) -> int:
    """How many backward passes a program makes, in a `scan` or in a Python loop. 0 if none."""
    runs = Counter[tuple[Line | None, str]]()
    for site in backward_sites(program.jaxpr):
        trips = math.prod(known_trips(up.eqn) for up in site.ancestors())
        runs[source.user_line(site), site.name] += trips
    return math.gcd(*runs.values())


def device_counts(program: Program) -> set[int]:
    """The sizes of the mesh axes that a program maps over by hand, singly and together."""
    counts = set[int]()
    for eqn in (site.eqn for site in sites(program.jaxpr) if site.name == "shard_map"):
        sizes = [eqn.params["mesh"].shape[axis] for axis in manual_axes(eqn)]
        counts |= {*sizes, math.prod(sizes)}
    return counts - {1}


def unreduced_results(program: Program, count: int) -> list[bool]:
    """For each result, whether it is what one device computed from its own share of the data."""
    # Bit 0 marks what depends on a leaf, and bit 1 one device's share. Each mesh axis has three
    # more, in this order: for an input that is split along it, for a gradient that was computed
    # from such an input, and for such gradients stacked outside the `shard_map`. A split input
    # alone shows nothing, since `pmap` takes an optimiser's replicated state in that form too.
    of_leaf, one_share, axes = 1, 2, dict[str, int]()

    def split_along(names: Any) -> int:
        found = (name for name in _flat(names) if isinstance(name, str))
        return union([axes.setdefault(name, 4 << 3 * len(axes)) for name in found])

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        params, found, split = site.eqn.params, union(operands), union(list(axes.values()))
        stacked = split << 2
        if site.name == "shard_map":
            pairs = zip(operands, params["in_specs"], strict=True)
            inputs = [m if m & of_leaf else m | split_along(spec) for m, spec in pairs]
            inputs = [m & ~stacked | (m & stacked) >> 1 for m in inputs]
            results = propagate(params["jaxpr"], inputs, transfer, site)
            return list(map(leaving, results, params["out_specs"]))
        if site.name.startswith(_OVER_DEVICES):
            reduced = split_along(params.get("axes", params.get("axis_name")))
            return [mask & ~(reduced | reduced << 1) for mask in operands]
        if site.name in _SELECTIONS and operands[0] & stacked:
            return [found | one_share] * len(site.eqn.outvars)
        if site.name in ("reduce_sum", "scatter-add", *primitives.PRODUCTS):  # A sum over examples.
            return [found & ~stacked | ((found & split) << 1 if found & of_leaf else 0)]
        return None

    def leaving(mask: int, spec: Any) -> int:
        kept, split = mask & split_along(spec) << 1, union(list(axes.values()))
        is_dropped = mask & split << 1 != kept
        return mask & ~(split | split << 1) | kept << 1 | (one_share if is_dropped else 0)

    masks = propagate(program.jaxpr, _argument_masks(program, count, of_leaf), transfer)
    return [bool(mask & one_share) for mask in masks]


def sums_implicitly(program: Program) -> bool:
    """Whether autodiff itself sums over devices, as it does for a parameter under `check_vma`."""
    backward = (site for outer in backward_sites(program.jaxpr) for site in _with_inner(outer))
    return any(site.name.startswith("psum") for site in backward)


def _with_inner(site: Site) -> list[Site]:
    return [site, *(inner for body in bodies(site.eqn) for inner in sites(body))]


def tests_for_overflow(program: Program) -> bool:
    """Whether a program itself asks if a result of its backward pass is finite."""
    backward, asks = set(backward_sites(program.jaxpr)), []

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        asks.append(site.name == "is_finite" and bool(operands[0]))
        return [1] * len(site.eqn.outvars) if site in backward else None

    propagate(program.jaxpr, [0] * len(program.jaxpr.invars), transfer)
    return any(asks)


def _flat(names: Any) -> list[Any]:
    """The axis names in a partition spec, or in a collective's parameter."""
    if names is None or isinstance(names, str | int):
        return [names]
    return [name for item in names for name in _flat(item)]


def division_by_local_count(program: Program, count: int, result: int) -> Line | None:
    """A line that feeds a result, and divides by a sum over one microbatch's or device's data."""
    of_leaf, part_of_data, local_sum = 1, 2, 4
    lines: dict[Line, int] = {}

    def as_part(mask: int) -> int:
        return mask if mask & of_leaf else mask | part_of_data

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        eqn, found = site.eqn, union(operands)
        if site.name == "scan":
            scan = ScanParts.of(eqn, operands)
            masks = follow(site, [*scan.consts, *scan.carry, *map(as_part, scan.xs)], transfer)
            return [mask & ~(part_of_data | local_sum) for mask in masks]
        if site.name == "shard_map":
            pairs = zip(operands, eqn.params["in_specs"], strict=True)
            inputs = [as_part(mask) if any(_flat(spec)) else mask for mask, spec in pairs]
            return propagate(eqn.params["jaxpr"], inputs, transfer, site)
        if site.name.startswith(_OVER_DEVICES):
            return [mask & ~(part_of_data | local_sum) for mask in operands]
        if site.name in ("slice", "dynamic_slice", "split") and _takes_some_rows(eqn):
            return [as_part(found)] * len(eqn.outvars)
        if site.name == "reduce_sum" and found == part_of_data and not _shape(eqn.outvars[0]):
            return [local_sum]
        if site.name in ("add", "sub") and operands == [local_sum] * 2:  # A total of such sums.
            return [0]
        if site.name == "div" and operands[1] == local_sum and (line := source.user_line(site)):
            return [found | lines.setdefault(line, 8 << len(lines))]
        return None

    reached = propagate(program.jaxpr, _argument_masks(program, count, of_leaf), transfer)[result]
    return next((line for line, bit in lines.items() if reached & bit), None)


def _shape(var: Any) -> tuple[int, ...]:
    return tuple(var.aval.shape)


def _takes_some_rows(eqn: Any) -> bool:
    return _shape(eqn.outvars[0])[:1] != _shape(eqn.invars[0])[:1]


def functions_behind(
    program: Program, wrong: Collection[int], right: Collection[int], shared: Program
) -> list[Sequence[Line]]:
    """The user's functions that feed all the `wrong` results and none of the `right` ones.

    Each comes as its first line that runs, followed by its callers. Functions that the `shared`
    program runs too are left out.
    """
    innocent = {_function(line) for site in sites(shared.jaxpr) for line in source.user_stack(site)}
    bits: dict[tuple[str, str], int] = {}
    stacks: dict[int, Sequence[Line]] = {}
    of_site: dict[Site, int] = {}

    def bit(lines: Sequence[Line]) -> int:
        found = bits.setdefault(_function(lines[0]), 1 << len(bits))
        stacks.setdefault(found, lines)
        return found

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if bodies(site.eqn) and site.name != "shard_map":
            return None
        if site.name == "shard_map":
            return propagate(site.eqn.params["jaxpr"], operands, transfer, site)
        if site not in of_site:
            lines = source.user_stack(site)
            of_site[site] = union([bit(lines[depth:]) for depth in range(len(lines))])
        return [union(operands) | of_site[site]] * len(site.eqn.outvars)

    masks = propagate(program.jaxpr, [0] * len(program.jaxpr.invars), transfer)
    of_right = union([masks[result] for result in right])
    only_wrong = (b for b in stacks if not b & of_right and all(masks[k] & b for k in wrong))
    return [stacks[b] for b in only_wrong if _function(stacks[b][0]) not in innocent]


def _function(line: Line) -> tuple[str, str]:
    return line.file, line.named_function
