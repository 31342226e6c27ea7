"""Turn one equation into a function of its own, so that it can be run or checked alone."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jgradcheck._program.core import sharding
from jgradcheck._program.core.hijax_edits import under_checkpoint
from jgradcheck._program.core.rules import rematerialised_by
from jgradcheck._program.core.trace import Flat, Program, differentiate, evaluate
from jgradcheck._program.core.walk import Site, manual_axes, sites


def isolated(
    site: Site, operands: Sequence[Any], moving: Sequence[int], kept: Sequence[int]
) -> Flat:
    """An equation as a function of some of its operands, with the others held fixed.

    Args:
        site: The equation.
        operands: A value for each of its operands.
        moving: The positions of the operands that become the function's arguments.
        kept: The positions of the results that the function returns.

    Raises:
        NotImplementedError: If the equation is in a `shard_map` and cannot be taken out of it.
    """
    jaxpr = _alone(site.eqn, kept)
    if checkpoint := rematerialised_by(site):  # Without it, another derivative would run.
        jaxpr = under_checkpoint(checkpoint.eqn, jaxpr)
    shard_map = next((up for up in site.ancestors() if up.name == "shard_map"), None)

    def call(*xs: Any) -> list[Any]:
        moved = dict(zip(moving, xs, strict=True))
        inputs = [moved.get(i, value) for i, value in enumerate(operands)]
        if shard_map:
            return _on_every_device(jaxpr, inputs, shard_map)
        typed = map(sharding.typed_as, inputs, (var.aval for var in jaxpr.invars))
        return list(map(sharding.plain, evaluate(jaxpr, list(typed))))

    if shard_map and not shard_map.eqn.params["check_vma"]:
        _require_local(call, [operands[i] for i in moving])
    return call


def run_equation(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """An equation's results, with its custom rule and its source line as they were traced."""
    jaxpr = _alone(eqn, range(len(eqn.outvars)))
    return list(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*operands))


def _alone(eqn: core.JaxprEqn, kept: Sequence[int]) -> core.Jaxpr:
    """A jaxpr that holds only `eqn`, and returns the results at the `kept` positions."""
    invars, outvars = ([core.Var(v.aval) for v in side] for side in (eqn.invars, eqn.outvars))
    eqns = [eqn.replace(invars=[*invars], outvars=outvars)]
    return of_equations(invars, [outvars[i] for i in kept], eqns, eqn.effects)


def of_equations(
    invars: Sequence[Any], outvars: Sequence[Any], eqns: Sequence[Any], effects: Any
) -> core.Jaxpr:
    """A jaxpr without constants."""
    return core.Jaxpr([], invars, outvars, eqns, effects, _nameless())


def of_primitive(
    primitive: Any, params: Any, operands: Sequence[Any], results: Sequence[Any]
) -> core.Jaxpr:
    """A jaxpr of one equation, from the abstract values of its operands and results."""
    (template,) = jax.make_jaxpr(jax.lax.neg)(1.0).eqns
    invars, outvars = ([core.Var(aval) for aval in side] for side in (operands, results))
    eqn = template.replace(primitive=primitive, params=params, invars=invars, outvars=outvars)
    return _alone(eqn, range(len(outvars)))


def with_constants_as_inputs(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """The same jaxpr, taking its constants as its first inputs."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return of_equations(inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects)


@cache
def _nameless() -> Any:
    """Debugging information without argument names, which therefore fits any jaxpr."""
    return jax.make_jaxpr(lambda: None)().jaxpr.debug_info.with_unknown_names()


def _on_every_device(jaxpr: core.Jaxpr, inputs: Sequence[Any], shard_map: Site) -> list[Any]:
    """Run an equation from the body of a `shard_map`, with the same operands on every device.

    The equation may name the mesh's axes, so it has to run inside a `shard_map` again.
    """
    params = shard_map.eqn.params
    mesh, axes = params["mesh"], manual_axes(shard_map.eqn)

    def varying(var: Any) -> tuple[str, ...]:
        """The mesh axes along which a variable may differ from device to device."""
        kind = getattr(var.aval, "manual_axis_type", None)
        names = (kind.varying if kind else var.aval.vma) if params["check_vma"] else axes
        return tuple(name for name in mesh.axis_names if name in names)

    def copies(value: Any, var: Any) -> Any:
        count = 1
        for name in varying(var):
            count *= mesh.shape[name]
        spec = jax.P(varying(var) or None)
        stacked = jnp.broadcast_to(value, (count, *jnp.shape(value)))
        if mesh.explicit_axes:
            return jax.sharding.reshard(stacked, jax.NamedSharding(mesh, spec))
        return stacked

    return jax.shard_map(
        lambda *xs: [y[None] for y in evaluate(jaxpr, [x[0] for x in xs])],
        mesh=mesh,
        in_specs=tuple(jax.P(varying(var) or None) for var in jaxpr.invars),
        out_specs=[jax.P(varying(var) or None) for var in jaxpr.outvars],
        axis_names=axes,
        check_vma=params["check_vma"],
    )(*map(copies, inputs, jaxpr.invars))


def _require_local(call: Flat, xs: Sequence[Any]) -> None:
    """Refuse a rule whose derivative communicates between devices.

    Without `check_vma` we cannot tell which values differ between devices. A rule that uses
    collectives is right only for the layout that it was written for, which we could not reproduce.
    """
    seeds = jax.eval_shape(call, *xs)
    derivative = Program.trace(differentiate(call, "rev", len(xs)), [*xs, *seeds])
    for site in sites(derivative.jaxpr):
        named = site.eqn.params.get("axis_name") or site.eqn.params.get("axes") or ()
        if any(isinstance(name, str) for name in named):
            raise NotImplementedError("The rule communicates between devices.")
