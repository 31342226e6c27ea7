"""Tell which Python floats in a module are settings, such as a dropout rate, and not parameters.

Both are leaves of the module's pytree. But a library may branch on a setting in Python, so that
differentiating with respect to it raises an error. We find such floats by trial, and hold them
fixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jgradcheck._options import Options
from jgradcheck._problem.arguments import Arguments
from jgradcheck._program.analyses.forensics import stopped_by_libraries
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._runtime.errors import Attempt, marking_own_bugs
from jgradcheck._runtime.scope import interruptible, no_warnings


def hold_settings(arguments: Arguments, fn: Callable[..., Any], options: Options) -> Arguments:
    """The arguments, with the optional floats that turn out to be settings held fixed.

    We hold as few as are needed for the derivative of `fn` to be traced. If it cannot be traced
    even with all of them held, we hold as few as are needed to compute it without `jit`. A float is
    also held if its own library stops its gradient, as Equinox does to a dropout rate in training.
    """
    everything = arguments.optional_floats
    for traced in (True, False) if everything else ():

        def works(held: Sequence[int], traced: bool = traced) -> bool:
            rest = arguments.holding(held)
            flat = rest.flat_function(fn, has_aux=options.has_aux)
            return _has_derivative(flat, rest.values, options.modes[0], traced=traced)

        if works([]):
            held = []
        elif works(everything):
            held = _needed(everything, [], works)
        else:
            continue
        if traced and len(held) < len(everything):
            held += _stopped(arguments, held, fn, options)
        return arguments.holding(sorted(held))
    # If holding floats did not help, the function's own error will be raised when it is called.
    return arguments


def _stopped(
    arguments: Arguments, held: Sequence[int], fn: Callable[..., Any], options: Options
) -> list[int]:
    """The optional floats, besides those `held`, whose gradient an installed library stops."""
    rest = arguments.holding(held)
    program = Program.trace(rest.flat_function(fn, has_aux=options.has_aux), rest.values)
    positions = [k for k in range(len(arguments.values)) if k not in held]
    floats = [leaf for leaf, k in enumerate(positions) if k in arguments.optional_floats]
    return [positions[leaf] for leaf in stopped_by_libraries(program, floats)]


def _needed(
    group: Sequence[int], others: Sequence[int], works: Callable[[Sequence[int]], bool]
) -> list[int]:
    """Find by bisection which floats of `group` must be held, given that `others` are held too.

    The caller has established that holding the whole group works, and that holding none of it does
    not.
    """
    if len(group) == 1:
        return list(group)
    first, second = group[: len(group) // 2], group[len(group) // 2 :]
    kept = [] if works([*others, *second]) else _needed(first, [*others, *second], works)
    if kept and works([*others, *kept]):
        return kept
    return kept + _needed(second, [*others, *kept], works)


def _has_derivative(fn: Flat, xs: Sequence[Any], mode: str, *, traced: bool) -> bool:
    """Whether the derivative of `fn` can be traced or, without `traced`, be computed eagerly."""

    @marking_own_bugs()
    def function(*xs: Any) -> Sequence[Any]:
        return fn(*xs)

    @marking_own_bugs()
    def derivative(*xs: Any) -> Any:
        if mode != "rev":
            return jax.jvp(function, xs, xs)
        ys, pull = jax.vjp(function, *xs)
        return pull([jnp.ones_like(y) for y in ys])

    run = jax.make_jaxpr(derivative) if traced else derivative
    # A library that needs a concrete setting may refuse a tracer with any kind of error.
    with Attempt("differentiate a module's floats") as attempt, no_warnings(), interruptible():
        jax.block_until_ready(run(*xs))
    return attempt.error is None
