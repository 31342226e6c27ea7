"""Say which equations are custom derivative rules, and where their parts are kept.

A custom rule is a function together with a hand-written derivative, as made by `jax.custom_vjp` or
`jax.custom_jvp`. Rules are the first suspects when a gradient is wrong. They can be checked alone,
taken out, and declared as intended. All of that code asks `rule_kind` what counts as a rule.

To support another kind of rule, make `rule_kind` name it and the functions below find its parts.
"""

from typing import Any

from jax.extend import core

from jgradcheck._program.core.walk import Site, opened

_KINDS = {"custom_vjp_call": "custom_vjp", "custom_jvp_call": "custom_jvp"}


def rule_kind(site_or_eqn: Site | core.JaxprEqn) -> str | None:
    """The name by which reports call a rule's kind, such as "custom_vjp". None if it is no rule."""
    eqn = site_or_eqn.eqn if isinstance(site_or_eqn, Site) else site_or_eqn
    return _KINDS.get(eqn.primitive.name)


def primal_jaxpr(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of the function whose derivative a rule replaces."""
    return eqn.params["call_jaxpr"]


def wrapped_derivative(eqn: core.JaxprEqn) -> Any:
    """A rule's backward or JVP function, inside the wrappers that JAX has put around it."""
    return eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]


def wrapped_forward(eqn: core.JaxprEqn) -> Any:
    """The forward function of a `custom_vjp`, inside JAX's wrappers. None for other rules."""
    return eqn.params.get("fwd_jaxpr_thunk")


def closed_over_count(eqn: core.JaxprEqn) -> int:
    """How many of the first operands a rule's function closed over. Zero if it is no rule.

    The rule gives no derivative for these operands.
    """
    return eqn.params["num_consts"] if rule_kind(eqn) else 0


def with_primal(eqn: core.JaxprEqn, primal: Any, closed_over: list[Any]) -> core.JaxprEqn:
    """The same rule around another function, which takes the `closed_over` variables first."""
    info, count = opened(primal_jaxpr(eqn)).debug_info, len(closed_over)
    info = info._replace(arg_names=("",) * count + info.safe_arg_names(len(eqn.invars)))
    changed = {
        "call_jaxpr": core.ClosedJaxpr(primal.jaxpr.replace(debug_info=info), primal.consts),
        "num_consts": count + closed_over_count(eqn),
    }
    return eqn.replace(invars=[*closed_over, *eqn.invars], params=eqn.params | changed)
