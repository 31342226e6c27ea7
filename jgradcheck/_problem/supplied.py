"""Claims that the caller computes: functions that work as `jax.vjp` and `jax.jvp` do."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._problem.arguments import Arguments, is_floating
from jgradcheck._problem.sides import Claim
from jgradcheck._program.core.source import defined_at
from jgradcheck._program.core.trace import Flat
from jgradcheck._runtime.errors import call_user


class SuppliedVjp(Claim):
    """`f_vjp(*args)` returns the value and a pullback, which gives a gradient for each argument."""

    takes_options = False

    def __init__(self, f_vjp: Callable[..., Any], arguments: Arguments) -> None:
        self._f_vjp, self._arguments, self.author = f_vjp, arguments, defined_at(f_vjp)

    def derivative(self, fn: Flat, mode: str, count: int) -> Flat:
        arguments = self._arguments

        def derivative(*leaves_and_seeds: Any) -> list[Any]:
            xs, seeds = leaves_and_seeds[:count], leaves_and_seeds[count:]
            result = call_user(self._f_vjp, *arguments.rebuilt(xs))
            value, pullback = _pair(result, "f_vjp", "the value and its pullback")
            leaves, tree = jax.tree.flatten(value)
            floats = [i for i, leaf in enumerate(leaves) if is_floating(leaf)]
            cotangent = jax.tree.unflatten(tree, _seeded(leaves, floats, seeds))
            pulled = call_user(pullback, cotangent)
            pulled = tuple(pulled) if isinstance(pulled, list) else pulled
            gradients = _like(arguments.tree, pulled, "The pullback of `f_vjp`")
            chosen = [gradients[i] for i in arguments.chosen]
            return [*_floats(value), *map(_checked, chosen, xs, arguments.paths)]

        return derivative


class SuppliedJvp(Claim):
    """`f_jvp(args, tangents)` returns the value and its tangent."""

    takes_options = False

    def __init__(self, f_jvp: Callable[..., Any], arguments: Arguments) -> None:
        self._f_jvp, self._arguments, self.author = f_jvp, arguments, defined_at(f_jvp)

    def derivative(self, fn: Flat, mode: str, count: int) -> Flat:
        arguments = self._arguments

        def derivative(*leaves_and_seeds: Any) -> list[Any]:
            args, seeds = arguments.rebuilt(leaves_and_seeds[:count]), leaves_and_seeds[count:]
            tangents = _seeded(arguments.tree.flatten_up_to(args), arguments.chosen, seeds)
            result = call_user(self._f_jvp, args, arguments.tree.unflatten(tangents))
            value, tangent = _pair(result, "f_jvp", "the value and its tangent")
            keyed, tree = jax.tree.flatten_with_path(value)
            slopes = [
                _checked(slope, jnp.asarray(y), "output" + jax.tree_util.keystr(keys))
                for slope, (keys, y) in zip(_like(tree, tangent, "`f_jvp`"), keyed, strict=True)
                if is_floating(y)
            ]
            return [*_floats(value), *slopes]

        return derivative


def _floats(tree: Any) -> list[jax.Array]:
    return [jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if is_floating(leaf)]


def _pair(result: Any, name: str, wanted: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"`{name}` must return a pair: {wanted}.")
    return result


def _seeded(leaves: Sequence[Any], positions: Sequence[int], seeds: Sequence[Any]) -> list[Any]:
    """A seed for each leaf: those given at `positions`, and elsewhere the zero that JAX uses."""
    given = dict(zip(positions, seeds, strict=True))

    def seed(position: int, leaf: Any) -> Any:
        if position in given:
            return jnp.asarray(given[position], jnp.result_type(leaf))
        return jnp.zeros_like(leaf) if is_floating(leaf) else np.zeros(np.shape(leaf), jax.float0)

    return [seed(position, leaf) for position, leaf in enumerate(leaves)]


def _like(tree: Any, derivatives: Any, source: str) -> list[Any]:
    """One derivative for each leaf of `tree`. None stands for zeros, also for a whole subtree."""
    structure: Any
    given, structure = jax.tree.flatten(derivatives, is_leaf=lambda node: node is None)
    mismatch = TypeError(f"{source} must give derivatives of structure {tree}, not {structure}.")
    try:
        subtrees = structure.flatten_up_to(tree.unflatten([0] * tree.num_leaves))
    except ValueError:
        raise mismatch from None
    pairs = list(zip(given, subtrees, strict=True))
    if any(x is not None and not jax.tree_util.all_leaves([subtree]) for x, subtree in pairs):
        raise mismatch
    return [x for x, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _checked(derivative: Any, like: Any, path: str) -> jax.Array:
    if derivative is None:
        return jnp.zeros_like(like)
    if jnp.shape(derivative) != like.shape:
        raise ValueError(
            f"The derivative for {path} has shape {jnp.shape(derivative)}, but it must have that "
            f"of {path}, which is {like.shape}."
        )
    return jnp.asarray(derivative, like.dtype)
