"""Give the objects of hijax the attributes that a watch reads from a `jax.custom_vjp` object."""

from typing import Any

import jax

from jgradcheck._program.analyses.authors import registered_by
from jgradcheck._program.core import hijax
from jgradcheck._watch.bound_rules import BoundRule

# The methods from which a primitive may call itself again, on behalf of the call that led to them.
_REPEATING_METHODS = ("vjp_fwd", "jvp", "lin", "batch", "remat")


class PrimitiveRule:
    """A hijax primitive with a hand-written derivative.

    Attributes:
        fun: The method that computes its results.
        methods: Its other hand-written methods.
    """

    nondiff_argnums = ()  # Its settings are attributes, and not arguments.

    def __init__(self, instance: Any) -> None:
        self.instance, self.fun = instance, instance.expand
        names = (*_REPEATING_METHODS, *hijax.BACKWARD_METHODS, *hijax.TANGENT_METHODS)
        self.methods = hijax.written_methods(instance, names)

    def __call__(self, *args: Any) -> Any:
        # JAX would not notice other types, and would trace the results with the old ones.
        given, expected = map(jax.typeof, jax.tree.leaves(args)), self.instance.in_avals_flat
        if [(x.shape, x.dtype) for x in given] != [(x.shape, x.dtype) for x in expected]:
            raise TypeError(f"This {type(self.instance).__name__} was made for other types.")
        return self.instance(*args)


def as_rule(called: Any) -> Any:
    """The rule that a call of an object stands for. None if it is a primitive that is no rule."""
    if isinstance(called, jax.custom_vjp | jax.custom_jvp):
        return called
    if hasattr(called, "in_avals_flat"):
        return PrimitiveRule(called) if hijax.has_written_derivative(called) else None
    # Before JAX 0.12, `jax.custom_vjp` returns an object of another class under `jax_custom_vjp3`.
    rule = object.__new__(jax.custom_vjp)
    rule.__init__(called.f, sorted(called.static_argnums))  # type: ignore[misc]
    rule.defvjp(called.fwd, called.bwd, symbolic_zeros=called.symz, optimize_remat=called.opt_remat)
    return rule


def derivative_of(rule: Any) -> Any:
    """The backward or JVP function of a rule. For a primitive it is the class that holds those."""
    if isinstance(rule, BoundRule):
        return rule.written
    return type(rule.instance) if isinstance(rule, PrimitiveRule) else registered_by(rule)


def has_remat_rule(rule: Any) -> bool:
    """Whether a rule has another derivative under `jax.checkpoint`."""
    return hijax.has_remat_rule(rule.instance if isinstance(rule, PrimitiveRule) else rule)
