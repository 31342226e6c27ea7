"""Cut equations out of a program, and let a simpler function stand in for each.

To treat `stop_gradient(y)` as a constant, for example, we need the value that `y` has at the
original arguments. In a loop that is another value on every trip, so it cannot just be recorded
beforehand. We therefore run the program twice side by side: once at the original arguments and
once at the perturbed ones. Where an equation is cut out, the perturbed run starts from what the
original run computed there.

The two runs must stay in step, so both take the branches and make the trips that the perturbed
arguments call for.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

from jgradcheck._program.core import control_flow, hijax
from jgradcheck._program.core.control_flow import CONTROL_FLOW
from jgradcheck._program.core.isolate import run_equation
from jgradcheck._program.core.rules import primal_jaxpr, rule_kind, with_primal
from jgradcheck._program.core.trace import Program, with_refs
from jgradcheck._program.core.walk import (
    Site,
    bodies,
    is_call,
    is_ref,
    manual_axes,
    opened,
)


class SideBySide(NamedTuple):
    """The value of one variable in each of the two runs.

    Where the variable is known to be the same in both, the two fields hold the same object.
    """

    perturbed: Any
    original: Any


def perturbed_values(pairs: Iterable[SideBySide]) -> list[Any]:
    return [pair.perturbed for pair in pairs]


def original_values(pairs: Iterable[SideBySide]) -> list[Any]:
    return [pair.original for pair in pairs]


def _paired(perturbed: Iterable[Any], original: Iterable[Any]) -> list[SideBySide]:
    return [SideBySide(*values) for values in zip(perturbed, original, strict=True)]


# A stand-in is given an equation, its operands in both runs, and its results in the original run.
# It returns the results for the perturbed run.
StandIn = Callable[[Site, list[SideBySide], list[Any]], list[Any]]


def can_cut(site: Site) -> bool:
    """Whether `cut` can reach an equation. It does not enter kernels or linear solves."""
    return all(is_call(up.eqn) or up.name in CONTROL_FLOW for up in site.ancestors())


def cut(
    program: Program, point: Sequence[Any], stand_ins: Mapping[Site, StandIn], *xs: Any
) -> list[Any]:
    """The program's outputs at `xs`, with stand-ins for some of its equations.

    `point` holds the original arguments, and `xs` the perturbed ones.
    """
    # Cast now and not in the trace. Otherwise a trace with float64 arguments would hold the point
    # as a float32 constant, and be taken for one whose constants limit its accuracy.
    with jax.ensure_compile_time_eval():
        point = [at.astype(x.dtype) for at, x in zip(point, xs, strict=True)]
    inputs = _paired(*(with_refs(program.jaxpr, [*program.consts, *args]) for args in (xs, point)))
    return perturbed_values(_Cutter(stand_ins).run(program.jaxpr, inputs, None))


class _Cutter:
    """An interpreter in which every value is a `SideBySide`."""

    def __init__(self, stand_ins: Mapping[Site, StandIn]) -> None:
        self._stand_ins = stand_ins
        self._enclosing = {up for site in stand_ins for up in site.ancestors()}

    def run(self, jaxpr: Any, inputs: list[SideBySide], parent: Site | None) -> list[SideBySide]:
        consts = [SideBySide(value, value) for value in getattr(jaxpr, "consts", ())]
        jaxpr = opened(jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

        def read(atom: Any) -> SideBySide:
            return SideBySide(atom.val, atom.val) if isinstance(atom, core.Literal) else known[atom]

        for eqn in jaxpr.eqns:
            # The new equations get the source line of the old one, so that a report can name it.
            with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
                results = self._apply(Site(eqn, parent), [read(atom) for atom in eqn.invars])
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, site: Site, operands: list[SideBySide]) -> list[SideBySide]:
        eqn = site.eqn
        if site in self._stand_ins:
            original = run_equation(eqn, original_values(operands))
            return _paired(self._stand_ins[site](site, operands, original), original)
        if site in self._enclosing:
            return self._enter(site, operands)
        perturbed = run_equation(eqn, perturbed_values(operands))
        # One evaluation serves both runs if their operands are the same, or if it has no results,
        # as with a print. But each run has its own `Ref`s, which must both be kept up to date.
        has_state = any(is_ref(var.aval) for var in (*eqn.invars, *eqn.outvars))
        same_operands = all(pair.perturbed is pair.original for pair in operands)
        if not has_state and (same_operands or not eqn.outvars):
            return _paired(perturbed, perturbed)
        return _paired(perturbed, run_equation(eqn, original_values(operands)))

    def _enter(self, site: Site, operands: list[SideBySide]) -> list[SideBySide]:
        """Run an equation that has a stand-in somewhere inside it."""
        params = hijax.parameters(site.eqn)
        if rule_kind(site):
            return self._rule(site, operands)
        if site.name in CONTROL_FLOW:
            run_body = partial(self.run, parent=site)
            return control_flow.rebuild(site.eqn, operands, run_body, attrgetter("perturbed"))
        body = partial(self.run, bodies(site.eqn)[0], parent=site)
        if site.name == "shard_map":
            return jax.shard_map(
                body,
                mesh=params["mesh"],
                in_specs=(_paired(params["in_specs"], params["in_specs"]),),
                out_specs=_paired(params["out_specs"], params["out_specs"]),
                axis_names=manual_axes(site.eqn),
                check_vma=params["check_vma"],
            )(operands)
        if "policy" in params:
            return jax.checkpoint(body, policy=params["policy"])(operands)
        return jax.jit(body)(operands)

    def _rule(self, site: Site, operands: list[SideBySide]) -> list[SideBySide]:
        """Cut inside the function of a custom rule, and keep the rule's derivative as it is.

        The cut function also needs the operands of the original run. They are passed as further
        closed-over constants, which the rule's derivative does not see.
        """
        eqn, count = site.eqn, len(operands)
        body = primal_jaxpr(eqn)

        def function(*xs: Any) -> list[Any]:
            return perturbed_values(self.run(body, _paired(xs[count:], xs[:count]), site))

        traced = jax.make_jaxpr(function)(*(2 * [var.aval for var in eqn.invars]))
        rule = with_primal(eqn, traced, closed_over=list(eqn.invars))
        perturbed = run_equation(rule, original_values(operands) + perturbed_values(operands))
        return _paired(perturbed, run_equation(eqn, original_values(operands)))
