"""Say which equations are custom derivative rules, and where their parts are kept.

A custom rule is a function together with a hand-written derivative. It is made by `jax.custom_vjp`
or `jax.custom_jvp`, whether or not JAX builds those on hijax, or is a hijax primitive from outside
JAX. Rules are the first suspects when a gradient is wrong. They can be checked alone, taken out,
and declared as intended. All of that code asks `rule_kind` what counts as a rule.

To support another kind of rule, make `rule_kind` name it and the functions below find its parts.
`written.py` has the hand-written derivatives that can only be checked alone.
"""

from typing import Any

import jax
from jax.extend import core

from jgradcheck._program.core import hijax
from jgradcheck._program.core.hijax_edits import with_body
from jgradcheck._program.core.walk import Site, bodies, opened

_KINDS = {"custom_vjp_call": "custom_vjp", "custom_jvp_call": "custom_jvp"}


def rule_kind(site_or_eqn: Site | core.JaxprEqn) -> str | None:
    """The name by which reports call a rule's kind, such as "custom_vjp". None if it is no rule."""
    eqn = site_or_eqn.eqn if isinstance(site_or_eqn, Site) else site_or_eqn
    if hijax.body(eqn) is None:
        return _KINDS.get(eqn.primitive.name)
    instance = hijax.original(hijax.hijax_object(eqn))
    if hijax.is_jax_class(instance, hijax.CUSTOM_VJP):
        return "custom_vjp"
    if hijax.is_jax_class(instance, hijax.CUSTOM_JVP):
        return "custom_jvp"
    return "hijax" if hijax.has_written_derivative(instance) else None


def has_forward_mode(eqn: core.JaxprEqn) -> bool:
    """Whether `jax.jvp` can go through an equation. It cannot if the rule has only a VJP."""
    if rule_kind(eqn) != "hijax":
        return rule_kind(eqn) != "custom_vjp"
    return type(hijax.original(hijax.hijax_object(eqn))).jvp is not hijax.base_class().jvp


def has_remat_rule(eqn: core.JaxprEqn) -> bool:
    """Whether a rule has another derivative under `jax.checkpoint`."""
    return hijax.has_remat_rule(hijax.original(hijax.hijax_object(eqn)))


def rematerialised_by(site: Site) -> Site | None:
    """The `jax.checkpoint` around a rule that makes it use that other derivative, or None."""
    around = site.ancestors() if has_remat_rule(site.eqn) else ()
    found = (
        up for up in around if hijax.is_jax_class(hijax.hijax_object(up.eqn), hijax.CHECKPOINT)
    )
    return next(found, None)


def primal_jaxpr(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of the function whose derivative a rule replaces."""
    return bodies(eqn)[0]


def wrapped_derivative(eqn: core.JaxprEqn) -> Any:
    """The backward or JVP function of a rule that is not built on hijax, inside JAX's wrappers."""
    return eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]


def wrapped_forward(eqn: core.JaxprEqn) -> Any:
    """The forward function of a `custom_vjp`, inside JAX's wrappers. None for other rules."""
    return eqn.params.get("fwd_jaxpr_thunk")


def closed_over_count(eqn: core.JaxprEqn) -> int:
    """How many of the first operands a rule's function closed over. Zero if it is no rule.

    The rule gives no derivative for these operands.
    """
    if not rule_kind(eqn):
        return 0
    if (instance := hijax.hijax_object(eqn)) is None:
        return eqn.params["num_consts"]
    first = hijax.original(instance)
    added_by_edits = len(instance.in_avals_flat) - len(first.in_avals_flat)
    # From JAX 0.12 on, a rule's first arguments are tuples of what its functions close over: two
    # for a `custom_vjp` and one for a `custom_jvp`. Before, they could not close over anything.
    groups = 2 if hasattr(first, "drop_fwd_consts") else int(rule_kind(eqn) == "custom_jvp")
    return added_by_edits + len(jax.tree.leaves(first.in_avals[:groups]))


def with_primal(eqn: core.JaxprEqn, primal: Any, closed_over: list[Any]) -> core.JaxprEqn:
    """The same rule around another function, which takes the `closed_over` variables first."""
    info, count = opened(primal_jaxpr(eqn)).debug_info, len(closed_over)
    info = info._replace(arg_names=("",) * count + info.safe_arg_names(len(eqn.invars)))
    named = core.ClosedJaxpr(primal.jaxpr.replace(debug_info=info), primal.consts)
    if hijax.hijax_object(eqn) is not None:
        return with_body(eqn, named, closed_over)
    changed = {"call_jaxpr": named, "num_consts": count + closed_over_count(eqn)}
    return eqn.replace(invars=[*closed_over, *eqn.invars], params=eqn.params | changed)
