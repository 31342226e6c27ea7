"""Look inside the equations of hijax, JAX's way of defining a primitive as a Python class.

Every such equation has the primitive `call_hi_primitive`. Its only parameter is an object, whose
`expand` method computes the results and whose other methods give the derivatives. JAX is moving
`custom_vjp`, `custom_jvp` and `checkpoint` onto such objects, and users write their own.

We treat these equations as calls, like their older counterparts. Their *body* is the jaxpr of
`expand`. JAX's other hijax primitives, such as `custom_root`, are built-in operations to us, and
have no body: see `primitives.expansion`.
"""

import weakref
from collections.abc import Mapping, Sequence
from functools import cache, wraps
from typing import Any

import jax
from jax.extend import core

from jgradcheck._runtime.errors import Attempt, call_user
from jgradcheck._runtime.scope import current_check

# The names of the classes in JAX that stand for these three transformations.
CUSTOM_VJP, CUSTOM_JVP, CHECKPOINT = "CustomVJPTraced", "CustomJVPTraced", "RematTraced"
# The methods that turn a cotangent into gradients, and those that turn tangents into a tangent.
BACKWARD_METHODS, TANGENT_METHODS = ("vjp_bwd", "vjp_bwd_retval"), ("jvp", "linearized")
# The attribute under which our edited copies of an object keep their body.
EDITED_BODY = "_edited_body"

# By the id of an object: the check in which its `expand` was traced, and the resulting jaxpr.
_traced: dict[int, tuple[int, Any]] = {}


@cache
def base_class() -> Any:
    """The class that hijax primitives derive from. None in a JAX that does not have it."""
    try:
        from jax.experimental import hijax
    except ImportError:
        return None
    return getattr(hijax, "HiPrim", None) or getattr(hijax, "VJPHiPrimitive", None)


def hijax_object(eqn: core.JaxprEqn) -> Any:
    """The object behind a hijax equation. None for any other equation."""
    return eqn.params.get("_prim") if eqn.primitive.name == "call_hi_primitive" else None


def original(instance: Any) -> Any:
    """The object that was called at first, before `vmap` or an edit of ours wrapped it."""
    while True:
        if is_jax_class(instance, "VmapOf"):  # Only up to JAX 0.11.
            instance = instance.prim
        elif hasattr(instance, "_derivative_of"):
            instance = instance._derivative_of
        else:
            return instance


def is_jax_class(instance: Any, *names: str) -> bool:
    """Whether an object is of one of JAX's classes with these names."""
    return type(instance).__name__ in names and _is_in_jax(type(instance))


def _is_in_jax(definition: Any) -> bool:
    return (getattr(definition, "__module__", None) or "").startswith("jax.")


def written_methods(instance: Any, names: Sequence[str]) -> list[Any]:
    """Those of the named methods that were written outside JAX, and not inherited or derived."""
    methods = (getattr(type(instance), name, None) for name in names)
    return [method for method in methods if method is not None and not _is_in_jax(method)]


def has_written_derivative(instance: Any) -> bool:
    """Whether an object is a primitive from outside JAX with a hand-written derivative."""
    return bool(written_methods(instance, BACKWARD_METHODS + TANGENT_METHODS))


def has_remat_rule(instance: Any) -> bool:
    """Whether an object has another derivative under `jax.checkpoint`, as `defremat` gives it."""
    return bool(getattr(instance, "remat_rules", None) or written_methods(instance, ["remat"]))


def stored_body(instance: Any) -> Any:
    """The body, if the object holds it ready. Finding it runs none of the user's code."""
    if is_jax_class(instance, CHECKPOINT):
        return instance.jaxpr
    held = getattr(instance, EDITED_BODY, None)
    if held is None and is_jax_class(instance, CUSTOM_VJP, CUSTOM_JVP):
        held = instance.traced.jaxpr
    # Under `checkpoint`, JAX gives a rule further operands that only its derivative reads.
    return held if held is not None and len(held.in_avals) == len(instance.in_avals_flat) else None


def body(eqn: core.JaxprEqn) -> Any:
    """The jaxpr that a hijax equation runs on its operands. None if we do not treat it as a call.

    It is the same object at every call of this function, so its equations can identify places.
    """
    instance = hijax_object(eqn)
    if instance is None:
        return None
    if (stored := stored_body(instance)) is not None:
        return stored
    if id(instance) not in _traced:
        weakref.finalize(instance, _traced.pop, id(instance), None)
        _traced[id(instance)] = current_check(), _trace_expand(eqn)
    return _traced[id(instance)][1]


def forget_outdated_body(eqn: core.JaxprEqn) -> None:
    """Drop a body that an earlier check traced, since the user may have changed `expand` since."""
    key = id(hijax_object(eqn))
    if key in _traced and _traced[key][0] != current_check():
        del _traced[key]


def _trace_expand(eqn: core.JaxprEqn) -> Any:
    instance = hijax_object(eqn)
    first = original(instance)
    is_call = is_jax_class(first, CUSTOM_VJP, CUSTOM_JVP) or has_written_derivative(first)
    # A value of a type that the user defined has no dtype, so it can be neither widened nor moved.
    if not is_call or any(var.aval.is_high for var in (*eqn.invars, *eqn.outvars)):
        return None

    @wraps(instance.expand)  # This names the jaxpr's inputs after the method's parameters.
    def expand(*args: Any) -> Any:
        return call_user(instance.expand, *args)

    with eqn.ctx.manager, Attempt(f"trace `{type(first).__name__}.expand`"):
        return jax.make_jaxpr(expand)(*instance.in_avals)
    return None


def parameters(eqn: core.JaxprEqn) -> Mapping[str, Any]:
    """The parameters of an equation. For a hijax equation they are those of its object."""
    instance = hijax_object(eqn)
    return eqn.params if instance is None else instance.params
