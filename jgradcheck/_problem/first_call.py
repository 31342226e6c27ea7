"""Call a function once, to see what it returns and whether it is JAX code or NumPy code."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import is_
from typing import Any

import jax

from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._problem import numpy_code
from jgradcheck._problem.arguments import Arguments, FlatFunction
from jgradcheck._program.analyses.dataflow import narrowest_cast
from jgradcheck._program.core.trace import Program
from jgradcheck._runtime.errors import Attempt, call_user


@dataclass(frozen=True)
class FirstCall:
    """What one call showed.

    Attributes:
        arguments: Those of the call.
        flat: The function in flat form.
        result: What it returned. If it was traced, shapes stand in for the arrays.
        in_numpy: Whether it runs on NumPy arrays, and returns no array of JAX's.
        program: The trace of `flat`, if it has one and is not NumPy code.
    """

    arguments: Arguments
    flat: FlatFunction
    result: Any
    in_numpy: bool = False
    program: Program | None = None

    def roundoff(self) -> float:
        """The unit roundoff of the narrowest arithmetic, if there is no trace to read that from."""
        if self.in_numpy:
            return numpy_code.apparent_roundoff(self.result)
        return FLOAT64 if self.program else narrowest_cast(self.flat, self.arguments.values)

    def was_made_with(self, other: Arguments) -> bool:
        same_leaves = all(map(is_, other.leaves, self.arguments.leaves))
        return same_leaves and other.chosen == self.arguments.chosen


def first_call(
    fn: Callable[..., Any], arguments: Arguments, *, has_aux: bool = False, as_numpy: bool = False
) -> FirstCall:
    """With `as_numpy`, `fn` is treated as NumPy code whatever it returns.

    NumPy arrays are tried first if those are what the user passed, so that NumPy code never sees a
    tracer. Otherwise they are tried if the function has no trace.
    """
    flat = arguments.flat_function(fn, has_aux=has_aux)
    has_numpy_args = all(numpy_code.is_float64(arguments.leaves[i]) for i in arguments.chosen)
    if not (has_numpy_args or as_numpy) and (traced := _traced(fn, arguments, has_aux)):
        return traced
    with Attempt("call a function on NumPy arrays", unless=(Exception,) * as_numpy) as attempt:
        result = numpy_code.on_numpy(fn)(*arguments.tree.unflatten(arguments.leaves))
        if as_numpy or not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            return FirstCall(arguments, flat, result, in_numpy=True)
    if has_numpy_args and (traced := _traced(fn, arguments, has_aux)):
        return traced
    if has_numpy_args and attempt.error:
        raise attempt.error
    return FirstCall(arguments, flat, call_user(fn, *arguments.rebuilt(arguments.values)))


def _traced(fn: Callable[..., Any], arguments: Arguments, has_aux: bool) -> FirstCall | None:
    results, program = [], None

    def shape_of(leaf: Any) -> Any:
        is_traced = isinstance(leaf, jax.core.Tracer)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced else leaf

    def noting_result(*args: Any) -> Any:
        result = call_user(fn, *args)
        results.append(jax.tree.map(shape_of, result))
        return result

    flat = arguments.flat_function(noting_result, has_aux=has_aux)
    # A result of the wrong kind makes this fail too. It is still noted, for the error message.
    with Attempt("trace a function for its result's structure"):
        program = Program.trace(flat, arguments.values)
    return FirstCall(arguments, flat, results[0], program=program) if results else None
