"""The option `average_over`: a function and its estimator, as programs of leaves and keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._options import Options
from jgradcheck._problem.arguments import Arguments, has_prefix, listing, parameter_names
from jgradcheck._problem.constraints import constrained, projections, projector
from jgradcheck._problem.gradient import SuppliedGradient, UsersGradient
from jgradcheck._problem.sides import Claim
from jgradcheck._problem.static import hold_settings
from jgradcheck._program.analyses.draws import Draws, draws_of
from jgradcheck._program.analyses.suspects import is_key
from jgradcheck._program.core.source import Line
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site
from jgradcheck._program.interpreters.forcing import can_force

_UNTRACEABLE = (
    "With `average_over`, `{}` must be JAX code that `jax.jit` accepts, since it is run for many "
    "keys at once. Replace its Python branches on values with jnp.where or lax.cond."
)


@dataclass(frozen=True, eq=False)
class Expectation:
    """A random scalar function at one point, and an estimator of the gradient of its mean.

    Attributes:
        keys: The user's keys, all typed. The draws are derived from them.
        values: From the leaves and then the keys, to one draw of the function.
        estimator: From the same, to one draw of the gradient for each leaf.
        author: The user's `grad`, if that is the estimator.
    """

    xs: Sequence[jax.Array]
    paths: Sequence[str]
    keys: Sequence[jax.Array]
    key_name: str
    values: Program
    estimator: Program
    author: Line | None
    notes: Sequence[str]

    @cached_property
    def draws(self) -> Draws:
        return draws_of(self.values, len(self.xs))

    @cached_property
    def forcible(self) -> list[Site]:
        """The branches that can be forced the other way."""
        return list(filter(can_force, self.draws.branches))


def expectation(fn: Callable[..., Any], args: Sequence[Any], options: Options) -> Expectation:
    """A call with `grad` must have been through `gradient.prepared`."""
    gradient = options.grad if isinstance(options.grad, UsersGradient) else None
    arguments = Arguments.split(fn, args, options.wrt)
    name, positions = _keys(arguments, options.average_over, parameter_names(fn, len(args)))
    if gradient and (gradient.in_numpy or gradient.of_value.in_numpy):
        raise TypeError(_UNTRACEABLE.format("grad" if gradient.in_numpy else "fn"))
    arguments = arguments if gradient else hold_settings(arguments, fn, options)
    xs, given = arguments.values, [arguments.leaves[k] for k in positions]
    keys = [key if is_key(key.dtype) else jax.random.wrap_key_data(key) for key in given]
    chosen = projections(options.constrain or {}, xs, arguments.paths)

    def with_keys(typed: Sequence[Any]) -> Arguments:
        pairs = zip(typed, given, strict=True)
        as_given = [new if is_key(old.dtype) else jax.random.key_data(new) for new, old in pairs]
        return arguments.with_leaves(dict(zip(positions, as_given, strict=True)))

    def function(of: Callable[..., Any], label: str, typed: Sequence[Any]) -> Any:
        flat = with_keys(typed).flat_function(of, label, has_aux=options.has_aux)
        return constrained(flat, xs, chosen)

    def value(*inputs: Any) -> list[Any]:
        of, label = (options.surrogate, "surrogate") if options.surrogate else (fn, "fn")
        return [_scalar(function(of, label, inputs[len(xs) :])(*inputs[: len(xs)]), label)]

    def claim(typed: Sequence[Any]) -> Claim:
        project = projector(xs, chosen)
        return SuppliedGradient(gradient, with_keys(typed), project) if gradient else Claim()

    def estimate(*inputs: Any) -> Sequence[Any]:
        leaves, typed = inputs[: len(xs)], inputs[len(xs) :]
        own = function(fn, "fn", typed)
        derivative = claim(typed).derivative(lambda *x: [_scalar(own(*x), "fn")], "rev", len(xs))
        return derivative(*leaves, jnp.ones(()))[1:]

    values = _traced(value, [*xs, *keys], "fn")
    estimator = _traced(estimate, [*xs, *keys], "grad" if gradient else "fn")
    notes = list(arguments.notes)
    if gradient and gradient.omitted:
        notes.append(f"Not checked, since `grad` leaves them out: {listing(gradient.omitted)}.")
    if not any(mask >> len(xs) for mask in (*values.dependencies, *estimator.dependencies)):
        raise ValueError(
            f"Neither the function nor its gradient depends on {name}, so there is nothing to "
            "average over. Name the key that they draw from, or leave `average_over` out."
        )
    return Expectation(
        xs, arguments.paths, keys, name, values, estimator, claim(keys).author, notes
    )


def _traced(function: Callable[..., Any], inputs: Sequence[Any], label: str) -> Program:
    try:
        return Program.trace(function, inputs).pruned
    except jax.errors.JAXTypeError as error:
        raise TypeError(_UNTRACEABLE.format(label)) from error


def _scalar(outputs: Sequence[Any], label: str) -> Any:
    if len(outputs) != 1 or outputs[0].size != 1 or jnp.iscomplexobj(outputs[0]):
        kinds = listing([f"{y.dtype}{list(y.shape)}" for y in outputs])
        raise ValueError(
            f"With `average_over`, `{label}` must return one real number, and not {kinds}. Return "
            "the sum or the mean, and pass `has_aux=True` if it also returns metrics."
        )
    return outputs[0].reshape(())


def _keys(arguments: Arguments, selector: Any, names: Sequence[str]) -> tuple[str, list[int]]:
    """The path that `average_over` stands for, and the positions of the keys under it."""
    is_position = not isinstance(selector, str) and -len(names) <= selector < len(names)
    prefix = names[selector] if is_position else str(selector)
    keys = {k: path for k, path in enumerate(arguments.all_paths) if _is_key(arguments.leaves[k])}
    if positions := [k for k, path in keys.items() if has_prefix(path, prefix)]:
        return prefix, positions
    advice = f"Choose from: {listing(list(keys.values()))}."
    if not keys:
        advice = "Pass a key, such as jax.random.key(0), as an argument, and draw from that."
    raise ValueError(
        f"`average_over` {selector!r} matches no PRNG key among the arguments. {advice}"
    )


def _is_key(leaf: Any) -> bool:
    """A raw key is an array of uint32 whose last axis has the length of the default generator's."""
    if not isinstance(leaf, jax.Array | np.ndarray):
        return False
    raw = jax.eval_shape(jax.random.PRNGKey, 0).shape
    return is_key(leaf.dtype) or (leaf.dtype == np.uint32 and leaf.shape[-1:] == raw)
