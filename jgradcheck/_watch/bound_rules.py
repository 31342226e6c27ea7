"""Give the derivatives of `written.py` the attributes that a watch reads from a `custom_vjp`."""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.flatten_util import ravel_pytree

from jgradcheck._program.core import written
from jgradcheck._program.core.source import Line, labelled
from jgradcheck._program.core.written import Written
from jgradcheck._watch.internals import in_own_files
from jgradcheck._watch.sources import Unrecordable

_MAX_UNKNOWNS = 2048  # The true derivative of a root takes a dense Jacobian with this many rows.
_FRAMES_SEARCHED = 24  # From a hook up to the line that called one of JAX's helpers.
# From these files of JAX's, a primitive is only bound again, to run or transform a program.
_INTERPRETERS = ("core.py", "ad.py", "batching.py", "partial_eval.py", "dispatch.py", "pjit.py")


@dataclass(eq=False)
class BoundRule:
    """A primitive with the parameters that it was bound with.

    Attributes:
        fun: From its operands to its results.
        nondiff_argnums: The operands that its written derivative is not for.
    """

    written: Written
    fun: Callable[..., Any]
    nondiff_argnums: Sequence[int]

    def __call__(self, *operands: Any) -> Any:
        return self.fun(*operands)

    def around(self, operands: Sequence[Any]) -> Callable[..., Any]:
        """The function to check at these operands."""
        return self


@dataclass(eq=False)
class RootRule(BoundRule):
    """A `custom_root`. Its solver may use copies of the parameters, so that cannot be moved alone.

    Attributes:
        residual: The function whose root it is, from lists of the parameters and the unknowns.
        unknowns: How many of its results make up the root.
    """

    residual: Callable[[list[Any], list[Any]], list[Any]]
    unknowns: int

    def around(self, operands: Sequence[Any]) -> Callable[..., Any]:
        """A Newton step from the root has the true derivative. We give it the rule as its own."""
        moving = [k for k in range(len(operands)) if k not in self.nondiff_argnums]
        root, unravel = ravel_pytree(self.fun(*operands)[: self.unknowns])
        if root.size > _MAX_UNKNOWNS:
            raise Unrecordable(f"its root has over {_MAX_UNKNOWNS:,} unknowns")

        def residual(parameters: Sequence[Any], x: Any = root) -> Any:
            return ravel_pytree(self.residual(list(parameters), unravel(x)))[0]

        def after_step(*parameters: Any) -> Any:
            at_point = [operands[k] for k in moving]
            matrix = jax.jacfwd(partial(residual, at_point))(root)
            return unravel(
                root - jnp.linalg.solve(matrix, residual(parameters) - residual(at_point))
            )

        def solved(*parameters: Any) -> Any:
            moved = dict(zip(moving, parameters, strict=True))
            return self.fun(*(moved.get(k, x) for k, x in enumerate(operands)))[: self.unknowns]

        def tangent_solve(parameters: Any, tangents: Any) -> Any:
            return after_step(*parameters), jax.jvp(solved, parameters, tangents)[1]

        rule = jax.custom_jvp(labelled(after_step, self.written.function))
        rule.defjvp(labelled(tangent_solve, replace(self.written.function, name="tangent_solve")))
        return lambda *xs: rule(*(xs[k] for k in moving))


def of_bind(primitive: Any, params: dict[str, Any], is_watched: Callable[..., bool]) -> Any:
    """The rule that a bind stands for. None if it has none, or if JAX only binds it again."""
    is_helper = primitive.name in written.HELPERS
    found = written.of_helper(_frames()) if is_helper else written.of_primitive(primitive)
    if found is None or not is_watched(found.function.file):
        return None
    caller = next(x for x in _frames() if not (x.in_jax and x.name == "bind"))  # As in JAX 0.7.
    if caller.in_jax and caller.file.endswith(_INTERPRETERS):
        return None
    held = range(written.held_operands(primitive.name, params))
    return BoundRule(found, lambda *args: primitive.bind(*args, **params), held)


def of_root(rule: Any, args: Sequence[Any]) -> tuple[RootRule, list[Any]] | None:
    """The rule and its flat operands, for a call of the object behind `custom_root`."""
    if (found := written.of_helper(_frames())) is None:
        return None
    if isinstance(rule, jax.custom_jvp):
        lengths, jaxprs, *operands = args
        start, count, unknowns = 0, lengths.f, len(jaxprs.f.out_avals)
        solve, f = partial(rule, lengths, jaxprs), core.jaxpr_as_fun(jaxprs.f)

        def residual(parameters: list[Any], xs: list[Any]) -> list[Any]:
            return list(f(*parameters, *xs))
    else:  # From JAX 0.12, it takes the solver's constants, the guess, and then the parameters.
        structures: list[Any] = [jax.tree.structure(each) for each in (args, *args)]
        operands, (tree, constants, guess, given, _) = jax.tree.leaves(args), structures
        start, count = constants.num_leaves + guess.num_leaves, given.num_leaves
        unknowns = guess.num_leaves

        def solve(*leaves: Any) -> Any:  # type: ignore[misc]
            return jax.tree.leaves(rule(*tree.unflatten(leaves)))

        def residual(parameters: list[Any], xs: list[Any]) -> list[Any]:
            return jax.tree.leaves(rule.f(given.unflatten(parameters), guess.unflatten(xs)))

    held = [k for k in range(len(operands)) if not start <= k < start + count]
    return RootRule(found, lambda *args: solve(*args), held, residual, unknowns), operands


def _frames() -> list[Line]:
    """The callers of the operation that a hook has just seen, innermost first."""
    frames = islice(traceback.walk_stack(sys._getframe()), _FRAMES_SEARCHED)
    lines = (Line(frame.f_code.co_name, frame.f_code.co_filename, line) for frame, line in frames)
    return [line for line in lines if not in_own_files(line.file)]
