"""Make edited copies of the hijax equations that we treat as calls. See `hijax.py`."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.ad import Zero, instantiate_zeros

from jgradcheck._program.core.hijax import (
    CHECKPOINT,
    EDITED_BODY,
    base_class,
    hijax_object,
    is_jax_class,
)


def with_body(eqn: core.JaxprEqn, edited: Any, closed_over: Sequence[Any] = ()) -> core.JaxprEqn:
    """A hijax call around another body, which takes the `closed_over` variables first.

    A rule keeps its derivative, and gives none for the new operands.
    """
    instance = hijax_object(eqn)
    if is_jax_class(instance, CHECKPOINT):  # Its derivative is that of its body.
        changed = copy.copy(instance)
        changed.jaxpr, changed.params = edited, instance.params | {"jaxpr": edited}
    else:
        changed = _edited_rule_class()(instance, edited)
    return eqn.replace(invars=[*closed_over, *eqn.invars], params={"_prim": changed})


def under_checkpoint(checkpoint: core.JaxprEqn, jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr that runs `jaxpr` under a hijax `checkpoint` with the policy of the given one."""
    instance = hijax_object(checkpoint)
    wrapper = type(instance)(core.ClosedJaxpr(jaxpr, []), instance.policy)
    return jax.make_jaxpr(lambda *xs: wrapper(*xs))(*(var.aval for var in jaxpr.invars)).jaxpr


@cache
def _edited_rule_class() -> Any:
    class EditedRule(base_class()):  # type: ignore[misc]
        """Takes its values from a jaxpr, and its derivative from another hijax primitive.

        The operands of that primitive are the last of its own.
        """

        def __init__(self, instance: Any, edited: Any) -> None:
            self.in_avals, self.out_aval = tuple(edited.in_avals), list(edited.out_avals)
            self.params = {"_derivative_of": instance, EDITED_BODY: edited}
            self.effects = instance.effects
            super().__init__()

        def expand(self, *operands: Any) -> Any:
            return list(core.jaxpr_as_fun(getattr(self, EDITED_BODY))(*operands))

        def _function(self, operands: Sequence[Any], moving: Sequence[int]) -> Any:
            """The other primitive, as a function of the operands at the `moving` positions."""
            instance = self._derivative_of

            def function(*xs: Any) -> list[Any]:
                moved = dict(zip(moving, xs, strict=True))
                given = [moved.get(i, x) for i, x in enumerate(operands)]
                own = given[len(given) - len(instance.in_avals_flat) :]
                return jax.tree.leaves(instance(*instance.in_tree.unflatten(own)))

            return function

        def jvp(self, operands: Any, tangents: Any) -> Any:
            moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, Zero)]
            xs, moves = ([side[i] for i in moving] for side in (operands, tangents))
            return jax.jvp(self._function(operands, moving), xs, moves)

        def vjp_fwd(self, is_moving: Any, *operands: Any) -> Any:
            moving = [i for i, flag in enumerate(is_moving) if flag]
            results, pull = jax.vjp(
                self._function(operands, moving), *(operands[i] for i in moving)
            )
            return results, (pull, dict.fromkeys(moving))  # The keys of a dict are static.

        def vjp_bwd_retval(self, residuals: Any, cotangents: Any) -> Any:
            pull, moving = residuals
            found = dict(zip(moving, pull(list(map(instantiate_zeros, cotangents))), strict=True))
            return tuple(
                found.get(i, Zero(a.to_tangent_aval())) for i, a in enumerate(self.in_avals)
            )

    return EditedRule
