"""The functions that can take the place of an equation that `cut` has cut out.

Each gives the equation's own results at the original arguments. They differ in their slope.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._program.core.dtypes import narrowest
from jgradcheck._program.core.isolate import run_equation
from jgradcheck._program.core.rules import closed_over_count, primal_jaxpr, rule_kind
from jgradcheck._program.core.walk import (
    Site,
    is_float,
    is_ref,
    opened,
    propagate,
    sites,
)
from jgradcheck._program.transforms.cut import SideBySide, original_values
from jgradcheck._runtime.errors import Attempt, marking_own_bugs

_SIGNS_SEED = 0  # Any signs will do, but every trace of a program must draw the same.


def constant(site: Site, operands: list[SideBySide], results: list[Any]) -> list[Any]:
    """The stand-in for a `stop_gradient`: a constant, which is what autodiff takes it to be."""
    return results


def own_slope(site: Site, operands: list[SideBySide], results: list[Any]) -> list[Any]:
    """The stand-in for a trusted rule: the linear function with the slope that the rule claims.

    The program's gradient is then the same as before, but finite differences now agree with the
    rule. So a check can only fail because of something else.

    There is no such linear function if the rule clips or rounds its cotangent, or if its derivative
    is hidden in a kernel. If that rule only returns its operands unchanged, it becomes the
    identity. Any other operands reach the results through a random linear map.
    """
    moving, floats = _moving(site, operands), _floats(site.eqn.outvars)
    if not (moving and floats):
        return results
    push = _tangent_map(site.eqn, moving, floats)
    if push is None:
        return _passed_or_random(site, operands, results)
    tangents = push(*original_values(operands), *_moves(operands, moving))
    changes = dict(zip(floats, tangents, strict=True))
    return [y + changes[i] if i in changes else y for i, y in enumerate(results)]


def random_slope(site: Site, operands: list[SideBySide], results: list[Any]) -> list[Any]:
    """A random linear map, through which every entry of every operand affects every result.

    It replaces a rule while keeping the code before the rule connected to the code after it.
    """
    return _with_random_map(results, operands, _moving(site, operands))


def passed_through(site: Site) -> dict[int, int]:
    """Maps each result that a rule's function returns unchanged to the position of that operand."""
    if not rule_kind(site):
        return {}
    body = opened(primal_jaxpr(site.eqn))
    pairs = ((i, j, y, x) for i, y in enumerate(body.outvars) for j, x in enumerate(body.invars))
    return {i: j for i, j, y, x in pairs if y is x}


def _floats(atoms: Sequence[Any]) -> list[int]:
    return [i for i, atom in enumerate(atoms) if is_float(atom.aval) and not is_ref(atom.aval)]


def _moving(site: Site, operands: list[SideBySide]) -> list[int]:
    """The positions of the differentiated operands that may differ between the two runs."""
    first = closed_over_count(site.eqn)
    floats = (i for i in _floats(site.eqn.invars) if i >= first)
    return [i for i in floats if operands[i].perturbed is not operands[i].original]


def _moves(operands: list[SideBySide], moving: Sequence[int]) -> list[Any]:
    """How far each moving operand is from its original value. An infinite entry does not move."""
    pairs = (operands[i] for i in moving)
    return [jnp.where(jnp.isfinite(at), x - at, 0) for x, at in pairs]


def _tangent_map(
    eqn: core.JaxprEqn, moving: Sequence[int], floats: Sequence[int]
) -> Callable[..., Sequence[Any]] | None:
    """A function from an equation's operands and their moves to the changes in its results.

    A `custom_vjp` has no forward mode, so we get this map by transposing the pullback. The result
    is None if the pullback is not linear.
    """
    count = len(eqn.invars)

    @marking_own_bugs()
    def push(*args: Any) -> Sequence[Any]:
        def function(*xs: Any) -> list[Any]:
            moved = dict(zip(moving, xs, strict=True))
            results = run_equation(eqn, [moved.get(i, x) for i, x in enumerate(args[:count])])
            return [results[i] for i in floats]

        results, pull = jax.vjp(function, *(args[i] for i in moving))
        if not _may_be_linear(jax.make_jaxpr(pull)(results).jaxpr):
            raise NotImplementedError("The backward function is not linear in its cotangent.")
        return jax.linear_transpose(pull, results)(args[count:])[0]

    avals = [var.aval for var in eqn.invars]
    avals += [avals[i] for i in moving]
    # JAX refuses to transpose what is not linear, with errors of several kinds.
    with Attempt("transpose the backward function of a rule") as attempt:
        traced = jax.make_jaxpr(push)(*avals)
    return core.jaxpr_as_fun(traced) if attempt.error is None else None


def _may_be_linear(pull: core.Jaxpr) -> bool:
    """Whether a pullback is free of two nonlinearities that JAX would transpose without complaint.

    One is rounding the cotangent to a narrower dtype. The other is returning a gradient that is not
    zero and yet does not depend on the cotangent.
    """
    computed = (var.aval for site in sites(pull) for var in site.eqn.outvars)
    if narrowest(computed) > narrowest(var.aval for var in (*pull.invars, *pull.outvars)):
        return False
    broadcasts = {
        e.outvars[0]: e.invars[0] for e in pull.eqns if e.primitive is jax.lax.broadcast_in_dim_p
    }

    def is_zero(atom: Any) -> bool:
        filling = atom if isinstance(atom, core.Literal) else broadcasts.get(atom)
        return isinstance(filling, core.Literal) and not np.any(filling.val)

    seeded = propagate(pull, [1] * len(pull.invars), lambda site, operands: None)
    return all(mask or is_zero(atom) for mask, atom in zip(seeded, pull.outvars, strict=True))


def _passed_or_random(site: Site, operands: list[SideBySide], results: list[Any]) -> list[Any]:
    """The stand-in for a rule whose pullback is not linear. See `own_slope`."""
    passed, moving = passed_through(site), _moving(site, operands)
    if passed.keys() >= set(_floats(site.eqn.outvars)):
        results = [
            operands[passed[i]].perturbed if i in passed else y for i, y in enumerate(results)
        ]
        moving = [i for i in moving if i not in passed.values()]
    return _with_random_map(results, operands, moving)


def _with_random_map(
    results: list[Any], operands: list[SideBySide], moving: Sequence[int]
) -> list[Any]:
    """Add a random linear function of the operands' moves to each floating-point result.

    The map has rank one. It is scaled so that a relative change in an operand causes a relative
    change of about the same size in the results.
    """
    rng = np.random.default_rng(_SIGNS_SEED)

    def typical(x: Any) -> Any:
        size = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).mean()
        return jnp.where(size > 0, size, 1)

    def signs(x: Any) -> np.ndarray:
        return rng.choice([-1.0, 1.0], x.shape).astype(x.dtype)

    parts = [
        (move * signs(move)).sum().real / typical(operands[i].original) / move.size**0.5
        for i, move in zip(moving, _moves(operands, moving), strict=True)
        if move.size
    ]
    if not parts:
        return results
    total: Any = sum(part.astype(jnp.promote_types(part.dtype, np.float32)) for part in parts)
    return [
        y + signs(y) * typical(y) * total.astype(y.dtype) if is_float(y) else y for y in results
    ]
