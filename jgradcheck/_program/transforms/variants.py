"""Edited copies of a program, each of which has the program's own values at the point."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jgradcheck._program.core.rules import primal_jaxpr, rule_kind
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._program.core.walk import (
    Site,
    in_combiner,
    is_float,
    is_jaxpr,
    opened,
    propagate,
    sites,
    union,
)
from jgradcheck._program.interpreters.tap import watcher
from jgradcheck._program.transforms.cut import can_cut, cut
from jgradcheck._program.transforms.stand_ins import constant, own_slope, random_slope

Edit = Callable[[core.JaxprEqn], core.JaxprEqn]

# A magnified term stays this many times smaller than the sum that it joins. It is held at a value
# that was rounded, and magnifying that rounding must not move the sum by more than its own.
_HEADROOM = 4
_LARGEST_FACTOR = 2.0**120  # It and its inverse are constants of a float32 program.


def plain(program: Program, removed: Collection[Site]) -> Program:
    """The program with some of its custom rules and stops taken out."""

    def remove(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if rule_kind(eqn):
            return _as_call(eqn, primal_jaxpr(eqn))
        return eqn.replace(primitive=jax.lax.copy_p)

    return _edited(program, dict.fromkeys(removed, remove))


def substituted(program: Program, functions: Mapping[Site, Flat]) -> Program:
    """The program with a function of their operands in place of some equations."""
    return _edited(program, {site: partial(_calling, fn) for site, fn in functions.items()})


def overrides(program: Program, keep: Callable[[Site], bool]) -> list[Site]:
    """The custom rules and stops in a program, but for the rules to `keep` and what they hold."""

    def is_kept(site: Site) -> bool:
        return any(rule_kind(up) and keep(up) for up in (site, *site.ancestors()))

    found = (s for s in sites(program.jaxpr) if s.name == "stop_gradient" or rule_kind(s))
    return [site for site in found if not is_kept(site)]


def around(program: Program, point: Sequence[Any], rules: Collection[Site]) -> Flat:
    """The program with each of `rules` cut out, and a random linear map standing in for it."""
    if not all(map(can_cut, rules)):
        raise NotImplementedError("A rule lies where it cannot be cut out.")
    return partial(cut, program, point, dict.fromkeys(rules, random_slope))


def trusting(program: Program, point: Sequence[Any], trusted: Collection[Site]) -> Flat:
    """The program with some stops and rules cut out, so that autodiff is right about those."""
    stand_ins = {s: constant if s.name == "stop_gradient" else own_slope for s in trusted}
    return partial(cut, program, point, stand_ins)


def amplified(program: Program, point: Sequence[Any], leaf: int) -> Flat | None:
    """The program with a leaf's tiny terms scaled up where they join much larger sums.

    `big + t` becomes `big + t0 + k (t - t0)`, where t0 is the term at the point, and the outputs
    are divided by k. If every path from the leaf has one such sum, the gradient is unchanged, but
    differences resolve it k times better. None if there is no such sum.
    """
    moving: dict[Site, list[int]] = {}

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site.name in ("add", "sub") and is_float(site.eqn.outvars[0].aval):
            moving[site] = [side for side, mask in enumerate(operands) if mask]
        opaque = rule_kind(site) or in_combiner(site)
        return [union(operands)] * len(site.eqn.outvars) if opaque else None

    propagate(program.jaxpr, program.masks_of([leaf]), transfer)
    seen = watcher(program, lambda site, operands, _: operands if moving.get(site) else None)(
        *point
    )
    ratios = {}
    for site, calls in seen.items():
        sizes = [float(np.abs(operand).max(initial=0)) for operand in calls[0]]
        side = int(sizes[1] < sizes[0])
        # A sum in a loop has no one value to hold.
        if len(calls) == 1 and side in moving[site] and 0 < sizes[side] < sizes[1 - side] < np.inf:
            ratios[site, side] = sizes[1 - side] / sizes[side] / _HEADROOM
    largest = min(max(ratios.values(), default=0.0), _LARGEST_FACTOR)
    if largest < _HEADROOM:
        return None
    factor = 2.0 ** np.floor(np.log2(largest))

    def scaled_sum(site: Site, side: int, *operands: Any) -> list[Any]:
        terms, origin = list(operands), seen[site][0][side]
        terms[side] = origin + _times(terms[side] - origin, factor)
        return [site.eqn.primitive.bind(*terms, **site.eqn.params)]

    chosen = [key for key, ratio in ratios.items() if ratio >= largest**0.5]
    variant = substituted(program, {site: partial(scaled_sum, site, side) for site, side in chosen})
    return lambda *xs: [_times(y, 1 / factor) for y in variant(*xs)]


def _times(x: Any, factor: float) -> Any:
    """In at least float32, whose range holds the factor."""
    return (x.astype(x.dtype if x.dtype.itemsize > 2 else np.float32) * factor).astype(x.dtype)


def _calling(fn: Flat, eqn: core.JaxprEqn) -> core.JaxprEqn:
    return _as_call(eqn, jax.make_jaxpr(fn)(*(atom.aval for atom in eqn.invars)))


def _as_call(eqn: core.JaxprEqn, body: Any) -> core.JaxprEqn:
    return eqn.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": body})


def _edited(program: Program, edits: Mapping[Site, Edit]) -> Program:
    enclosing = {up for site in edits for up in site.ancestors()}

    def edit(value: Any, parent: Site | None) -> Any:
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            items = [edit(item, parent) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if not is_jaxpr(value):
            return value
        jaxpr = opened(value)
        edited = jaxpr.replace(eqns=[edit_equation(Site(eqn, parent)) for eqn in jaxpr.eqns])
        return edited if jaxpr is value else core.ClosedJaxpr(edited, value.consts)

    def edit_equation(site: Site) -> core.JaxprEqn:
        eqn = site.eqn
        if site in enclosing:
            eqn = eqn.replace(params={k: edit(value, site) for k, value in eqn.params.items()})
        return edits[site](eqn) if site in edits else eqn

    return replace(program, jaxpr=edit(program.jaxpr, None))
