"""Edited copies of a program, which help to find out why its gradient is wrong or hard to measure.

If a check fails, and passes on a copy without one rule, then that rule is the culprit.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jgradcheck._program.core import hijax
from jgradcheck._program.core.hijax_edits import with_body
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

# An amplified term must stay this many times smaller than the sum that it joins. Its value at the
# point was recorded after rounding, and that error is amplified too. It must not move the sum by
# more than the sum's own rounding does.
_MIN_SUM_TO_TERM_RATIO = 4
# An amplification by less than this gains too little to be worth compiling another program.
_MIN_AMPLIFICATION = 4
# The factor and its inverse become constants of a float32 program, so both must fit in float32.
_MAX_AMPLIFICATION = 2.0**120


def plain(program: Program, removed: Collection[Site]) -> Program:
    """The program with some rules and stops taken out, so that plain autodiff applies there."""

    def remove(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if rule_kind(eqn):
            return _as_call(eqn, primal_jaxpr(eqn))
        return eqn.replace(primitive=jax.lax.copy_p)

    return _edited(program, dict.fromkeys(removed, remove))


def substituted(program: Program, functions: Mapping[Site, Flat]) -> Program:
    """The program with a function of their operands in place of some equations."""
    return _edited(program, {site: partial(_calling, fn) for site, fn in functions.items()})


def overrides(program: Program, keep: Callable[[Site], bool]) -> list[Site]:
    """The equations that override plain autodiff: custom rules and stops.

    Rules for which `keep` is true are left out of the list, and so is everything inside them.
    """

    def is_kept(site: Site) -> bool:
        return any(rule_kind(up) and keep(up) for up in (site, *site.ancestors()))

    found = (s for s in sites(program.jaxpr) if s.name == "stop_gradient" or rule_kind(s))
    return [site for site in found if not is_kept(site)]


def around(program: Program, point: Sequence[Any], rules: Collection[Site]) -> Flat:
    """The program with random linear maps in place of `rules`, to check the code around them."""
    if not all(map(can_cut, rules)):
        raise NotImplementedError("A rule lies where it cannot be cut out.")
    return partial(cut, program, point, dict.fromkeys(rules, random_slope))


def trusting(program: Program, point: Sequence[Any], trusted: Collection[Site]) -> Flat:
    """The program with the `trusted` stops and rules replaced by what autodiff takes them to be.

    Finite differences of this copy agree with autodiff about those equations.
    """
    stand_ins = {s: constant if s.name == "stop_gradient" else own_slope for s in trusted}
    return partial(cut, program, point, stand_ins)


def amplified(program: Program, point: Sequence[Any], leaf: int) -> Flat | None:
    """The program with a leaf's tiny terms scaled up where they are added to much larger values.

    In `big + t`, a change in a tiny term `t` is lost in the rounding of the sum. We rewrite the sum
    as `big + t0 + k (t - t0)`, where `t0` is the term's value at the point, and divide the
    program's outputs by `k`. If every way from the leaf to the outputs passes through one such sum,
    the gradient is unchanged, but finite differences resolve it `k` times better.

    Returns None if the program has no such sum.
    """
    moving: dict[Site, list[int]] = {}  # For each sum, which of its two terms depend on the leaf.

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        if site.name in ("add", "sub") and is_float(site.eqn.outvars[0].aval):
            moving[site] = [side for side, mask in enumerate(operands) if mask]
        stay_outside = rule_kind(site) or in_combiner(site)
        return [union(operands)] * len(site.eqn.outvars) if stay_outside else None

    propagate(program.jaxpr, program.masks_of([leaf]), transfer)
    watch = watcher(program, lambda site, operands, _: operands if moving.get(site) else None)
    seen = watch(*point)
    ratios = {}  # For each sum and its smaller term, the most that the term may be amplified.
    for site, calls in seen.items():
        sizes = [float(np.abs(operand).max(initial=0)) for operand in calls[0]]
        side = int(sizes[1] < sizes[0])
        small, big = sizes[side], sizes[1 - side]
        runs_once = len(calls) == 1  # A sum in a loop has another `t0` on every trip.
        if runs_once and side in moving[site] and 0 < small < big < np.inf:
            ratios[site, side] = big / small / _MIN_SUM_TO_TERM_RATIO
    largest = min(max(ratios.values(), default=0.0), _MAX_AMPLIFICATION)
    if largest < _MIN_AMPLIFICATION:
        return None
    factor = 2.0 ** np.floor(np.log2(largest))  # Scaling by a power of two adds no rounding.

    def scaled_sum(site: Site, side: int, *operands: Any) -> list[Any]:
        terms, origin = list(operands), seen[site][0][side]
        terms[side] = origin + _times(terms[side] - origin, factor)
        return [site.eqn.primitive.bind(*terms, **site.eqn.params)]

    # Amplify only the sums whose term is tiny. On a log scale, they are nearer `largest` than 1.
    chosen = [key for key, ratio in ratios.items() if ratio >= largest**0.5]
    variant = substituted(program, {site: partial(scaled_sum, site, side) for site, side in chosen})
    return lambda *xs: [_times(y, 1 / factor) for y in variant(*xs)]


def _times(x: Any, factor: float) -> Any:
    """`x * factor`, computed in at least float32, since the factor may overflow float16."""
    return (x.astype(x.dtype if x.dtype.itemsize > 2 else np.float32) * factor).astype(x.dtype)


def _calling(fn: Flat, eqn: core.JaxprEqn) -> core.JaxprEqn:
    return _as_call(eqn, jax.make_jaxpr(fn)(*(atom.aval for atom in eqn.invars)))


def _as_call(eqn: core.JaxprEqn, body: Any) -> core.JaxprEqn:
    return eqn.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": body})


def _edited(program: Program, edits: Mapping[Site, Edit]) -> Program:
    """The program with each of some equations replaced by what its edit makes of it."""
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
        if site in enclosing and (body := hijax.body(eqn)) is not None:
            eqn = with_body(eqn, edit(body, site))
        elif site in enclosing:
            eqn = eqn.replace(params={k: edit(value, site) for k, value in eqn.params.items()})
        return edits[site](eqn) if site in edits else eqn

    return replace(program, jaxpr=edit(program.jaxpr, None))
