"""Cut equations out of a program, and let something simpler stand in for each.

A stand-in starts from what its equation gave at the point, trip by trip in a loop. To have that
at hand, the program runs in two lanes side by side: one on the arguments, and one on the point.
Both take the branches and make the trips that the arguments call for.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

from jgradcheck._program.core.isolate import run_equation
from jgradcheck._program.core.trace import Program, with_refs
from jgradcheck._program.core.walk import (
    CONTROL_FLOW,
    CUSTOM_RULES,
    Site,
    bodies,
    is_call,
    is_ref,
    manual_axes,
    opened,
    scan_carries,
)
from jgradcheck._program.interpreters.interpret import select_lanes


class Lanes(NamedTuple):
    """The same values of a program, as the arguments give them and as the point does."""

    moved: list[Any]
    held: list[Any]

    def part(self, start: int, stop: int | None = None) -> "Lanes":
        return Lanes(self.moved[start:stop], self.held[start:stop])

    def then(self, other: "Lanes") -> "Lanes":
        return Lanes(self.moved + other.moved, self.held + other.held)


# From an equation's operands, and its results at the point, to its results for the arguments.
StandIn = Callable[[Site, Lanes, list[Any]], list[Any]]


def can_cut(site: Site) -> bool:
    """Whether the lanes can reach an equation. They do not enter kernels or linear solves."""
    return all(is_call(up.eqn) or up.name in CONTROL_FLOW for up in site.ancestors())


def cut(
    program: Program, point: Sequence[Any], stand_ins: Mapping[Site, StandIn], *xs: Any
) -> list[Any]:
    """The program's outputs at `xs`, with stand-ins for some of its equations."""
    with jax.ensure_compile_time_eval():  # A retrace must find no narrow constant here.
        point = [at.astype(x.dtype) for at, x in zip(point, xs, strict=True)]
    moved, held = (with_refs(program.jaxpr, [*program.consts, *args]) for args in (xs, point))
    return _Cutter(stand_ins).run(program.jaxpr, Lanes(moved, held), None).moved


class _Cutter:
    def __init__(self, stand_ins: Mapping[Site, StandIn]) -> None:
        self._stand_ins = stand_ins
        self._enclosing = {up for site in stand_ins for up in site.ancestors()}

    def run(self, jaxpr: Any, inputs: Lanes, parent: Site | None) -> Lanes:
        consts, jaxpr = list(getattr(jaxpr, "consts", ())), opened(jaxpr)
        names = [*jaxpr.constvars, *jaxpr.invars]
        known = [dict(zip(names, consts + lane, strict=True)) for lane in inputs]

        def read(atoms: Sequence[Any]) -> Lanes:
            return Lanes(
                *([a.val if isinstance(a, core.Literal) else k[a] for a in atoms] for k in known)
            )

        for eqn in jaxpr.eqns:
            # What is made for an equation keeps its source line, for the sake of the culprits.
            with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
                results = self._apply(Site(eqn, parent), read(eqn.invars))
            for lane, values in zip(known, results, strict=True):
                lane.update(zip(eqn.outvars, values, strict=True))
        return read(jaxpr.outvars)

    def _apply(self, site: Site, operands: Lanes) -> Lanes:
        eqn = site.eqn
        if site in self._stand_ins:
            held = run_equation(eqn, operands.held)
            return Lanes(self._stand_ins[site](site, operands, held), held)
        if site in self._enclosing:
            return self._enter(site, operands)
        moved = run_equation(eqn, operands.moved)
        has_state = any(is_ref(var.aval) for var in (*eqn.invars, *eqn.outvars))
        same_operands = all(a is b for a, b in zip(*operands, strict=True))
        if not has_state and (same_operands or not eqn.outvars):
            return Lanes(moved, moved)
        return Lanes(moved, run_equation(eqn, operands.held))

    def _enter(self, site: Site, operands: Lanes) -> Lanes:
        """Run an equation that has a stand-in somewhere inside it."""
        params = site.eqn.params
        inner = [partial(self.run, body, parent=site) for body in bodies(site.eqn)]
        if site.name in CUSTOM_RULES:
            return self._rule(site, operands)
        if site.name == "scan":
            return self._scan(site, operands)
        if site.name == "while":
            return self._while(site, operands)
        if site.name == "cond":
            branches = [partial(branch, operands.part(1)) for branch in inner]
            return jax.lax.switch(operands.moved[0], branches)
        if site.name == "shard_map":
            specs = [Lanes(list(params[k]), list(params[k])) for k in ("in_specs", "out_specs")]
            return jax.shard_map(
                inner[0],
                mesh=params["mesh"],
                in_specs=(specs[0],),
                out_specs=specs[1],
                axis_names=manual_axes(site.eqn),
                check_vma=params["check_vma"],
            )(operands)
        if "policy" in params:
            return jax.checkpoint(inner[0], policy=params["policy"])(operands)
        return jax.jit(inner[0])(operands)

    def _scan(self, site: Site, operands: Lanes) -> Lanes:
        params, (start, stop) = site.eqn.params, scan_carries(site.eqn)

        def step(carry: Lanes, row: Lanes) -> tuple[Lanes, Lanes]:
            results = self.run(params["jaxpr"], operands.part(0, start).then(carry).then(row), site)
            return results.part(0, stop - start), results.part(stop - start)

        order = {name: params[name] for name in ("length", "reverse")}
        carry, rows = jax.lax.scan(step, operands.part(start, stop), operands.part(stop), **order)
        return carry.then(rows)

    def _while(self, site: Site, operands: Lanes) -> Lanes:
        params = site.eqn.params
        first = params["cond_nconsts"]
        start = first + params["body_nconsts"]
        batch_axes = params["cond_jaxpr"].out_avals[0].ndim

        def going(carry: Lanes) -> Any:
            tested = self.run(params["cond_jaxpr"], operands.part(0, first).then(carry), site)
            return tested.moved[0]

        def step(carry: Lanes) -> Lanes:
            return self.run(params["body_jaxpr"], operands.part(first, start).then(carry), site)

        def step_some(carry: Lanes) -> Lanes:
            return jax.tree.map(partial(select_lanes, going(carry)), step(carry), carry)

        def any_going(carry: Lanes) -> Any:
            return jax.lax.reduce_or(going(carry), range(batch_axes))

        if batch_axes:  # Under vmap, each example stops on its own.
            return jax.lax.while_loop(any_going, step_some, operands.part(start))
        return jax.lax.while_loop(going, step, operands.part(start))

    def _rule(self, site: Site, operands: Lanes) -> Lanes:
        """The same rule around the cut function, which takes the held lane as more constants."""
        eqn, count = site.eqn, len(operands.held)
        body = eqn.params["call_jaxpr"]

        def function(*xs: Any) -> list[Any]:
            return self.run(body, Lanes(list(xs[count:]), list(xs[:count])), site).moved

        traced = jax.make_jaxpr(function)(*(2 * [var.aval for var in eqn.invars]))
        info = opened(body).debug_info
        info = info._replace(arg_names=("",) * count + info.safe_arg_names(count))
        changed = {
            "call_jaxpr": core.ClosedJaxpr(traced.jaxpr.replace(debug_info=info), traced.consts),
            "num_consts": count + eqn.params["num_consts"],
        }
        rule = eqn.replace(invars=[*eqn.invars, *eqn.invars], params=eqn.params | changed)
        moved = run_equation(rule, operands.held + operands.moved)
        return Lanes(moved, run_equation(eqn, operands.held))
