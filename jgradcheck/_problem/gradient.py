"""The option `grad`: a gradient or a Jacobian that the user's own function computes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._options import Options
from jgradcheck._problem import numpy_code
from jgradcheck._problem.arguments import Arguments, first_of_pair, listing
from jgradcheck._problem.coverage import Coverage, is_matrix
from jgradcheck._problem.sides import Claim
from jgradcheck._program.analyses.dataflow import narrowest_cast
from jgradcheck._program.core.source import defined_at
from jgradcheck._program.core.trace import Flat, Program
from jgradcheck._runtime.errors import Attempt, call_user
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

Function = Callable[..., Any]


@dataclass(frozen=True)
class UsersGradient:
    """The user's `grad`, with what a first call has shown about it. It stands in `Options.grad`.

    Attributes:
        function: From the arguments to the gradient.
        coverage: Which leaves that is a gradient for.
        given: The user's own `fn`, `grad` and `wrt`.
        in_numpy: Whether it is NumPy code.
        fn_in_numpy: Whether `fn` is.
        roundoff: For code that has no trace, the unit roundoff of its arithmetic.
        notes: Sentences for the report.
    """

    function: Function
    coverage: Coverage
    given: tuple[Function, Any, Any]
    in_numpy: bool
    fn_in_numpy: bool
    roundoff: float
    notes: Sequence[str]

    def __call__(self, *args: Any) -> Any:
        return call_user(self.function, *args)


class SuppliedGradient(Claim):
    """Multiplies the cotangents by the user's Jacobian. `project` applies any constraints."""

    def __init__(self, gradient: UsersGradient, arguments: Arguments, project: Flat | None) -> None:
        self._gradient, self._arguments, self._project = gradient, arguments, project
        self.author, self.roundoff = defined_at(gradient.function), gradient.roundoff
        self.in_numpy = gradient.in_numpy

    def derivative(self, fn: Flat, mode: str, count: int) -> Flat:
        def derivative(*leaves_and_seeds: Any) -> list[Any]:
            xs, seeds = leaves_and_seeds[:count], leaves_and_seeds[count:]
            ys = fn(*xs)  # It goes first, since a SciPy `jac` may reuse what its `fun` has stored.
            if self._project is None:
                return [*ys, *self._pulled(xs, ys, seeds)]
            inside, pull = jax.vjp(self._project, *xs)
            pairs = zip(self._pulled(inside, ys, seeds), inside, strict=True)
            return [*ys, *pull([jnp.asarray(gradient, x.dtype) for gradient, x in pairs])]

        return derivative

    def _pulled(self, xs: Sequence[Any], ys: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        gradient, arguments = self._gradient, self._arguments
        result = gradient(*arguments.rebuilt(xs))
        blocks = gradient.coverage.blocks(result, ys, arguments)
        xp = np if gradient.in_numpy else jnp

        def of_leaf(position: int, x: Any) -> Any:
            terms = [
                _times(xp, seed, of_output[position]).reshape(x.shape)
                for seed, of_output in zip(seeds, blocks, strict=True)
                if of_output[position] is not None
            ]
            if not terms:
                return xp.zeros(x.shape, x.dtype)
            total = sum(terms[1:], terms[0])
            return total + 0j if np.iscomplexobj(x) else total.real

        return list(map(of_leaf, arguments.chosen, xs))


def _times(xp: Any, seed: Any, block: Any) -> Any:
    """A cotangent times a block, in at least float32 so that we add no rounding that matters."""
    dtype = jnp.promote_types(jnp.promote_types(seed.dtype, block.dtype), np.float32)
    seed = xp.asarray(seed, dtype).reshape(-1)
    if is_matrix(block):
        return block.T @ seed
    if seed.size == 1:
        return seed[0] * xp.asarray(block, dtype)
    rows = xp.asarray(block, dtype).reshape(seed.size, -1)
    # A row with no weight may hold a NaN. And unlike a matrix product, this never uses TF32.
    return xp.where(seed[:, None] != 0, seed[:, None] * rows, 0).sum(axis=0)


@contextmanager
def prepared(
    fn: Function, args: Sequence[Any], options: Options
) -> Iterator[tuple[Function, Sequence[Any], Options]]:
    """The same call in its plainest form, with JAX's dtypes set as that call needs them.

    `fn` then gives the value alone, `options.grad` is a `UsersGradient`, and `options.wrt` names
    the leaves that it covers. Without `grad`, nothing changes.
    """
    if options.grad is None:
        yield fn, args, options
        return
    if args and numpy_code.is_list_of_numbers(args[0]):  # A starting point, as SciPy takes it.
        args = (np.array(args[0]), *args[1:])
    given, arguments = (fn, options.grad, options.wrt), _covered_at_least(fn, args, options)
    value_of, gradient_of = (fn, options.grad) if callable(options.grad) else _halves(fn)
    value, fn_in_numpy = _first_result(value_of, arguments)
    result, in_numpy = _first_result(gradient_of, arguments, as_numpy=fn_in_numpy)
    value = first_of_pair(value, "fn") if options.has_aux else value
    coverage = Coverage.of(result, value, arguments, options.wrt, options.has_aux)
    covered, notes = _covered(coverage, result, value, arguments, options)
    gradient = UsersGradient(
        numpy_code.on_numpy(gradient_of) if in_numpy else gradient_of,
        coverage,
        given,
        in_numpy,
        fn_in_numpy,
        _roundoff(gradient_of, result, arguments, in_numpy=in_numpy),
        notes,
    )
    options = replace(options, grad=gradient, wrt=covered.__contains__)
    if fn_in_numpy:
        surrogate = options.surrogate and numpy_code.on_numpy(options.surrogate)
        value_of, args = numpy_code.on_numpy(value_of), numpy_code.in_float64(tuple(args))
        options = replace(options, surrogate=surrogate)
    with enable_x64(fn_in_numpy or x64_enabled()):
        yield value_of, args, options


def _covered_at_least(fn: Function, args: Sequence[Any], options: Options) -> Arguments:
    """The arguments with the leaves of `wrt` chosen, or else those of the first argument."""
    arguments = Arguments.split(fn, args, options.wrt)
    if options.wrt is not None:
        return arguments.holding(arguments.optional_floats)
    if arguments.chosen[0] >= len(jax.tree.leaves(args[0])):
        raise ValueError(
            "Without `wrt`, `grad` is the gradient for the first argument, which holds no float. "
            "Give the position of the right argument, as in wrt=1."
        )
    first = Arguments.split(fn, args, 0)
    return first.holding(first.optional_floats)


def _covered(
    coverage: Coverage, result: Any, value: Any, arguments: Arguments, options: Options
) -> tuple[set[str], list[str]]:
    """The paths of the leaves to check, and a note on those that `grad` leaves out."""
    ys = [jax.tree.leaves(value)[k] for k in coverage.floats]
    blocks = coverage.blocks(result, ys, arguments)[0]
    later = [i for i in blocks if i > arguments.chosen[-1] and blocks[i] is not None]
    wanted = [*arguments.chosen, *(later if options.wrt is None else [])]
    omitted = [arguments.all_paths[i] for i in wanted if i not in blocks]
    notes = [f"Not checked, since `grad` leaves them out: {listing(omitted)}."] if omitted else []
    return {arguments.all_paths[i] for i in wanted if i in blocks}, notes


def _roundoff(fn: Function, result: Any, arguments: Arguments, *, in_numpy: bool) -> float:
    """The narrowest arithmetic of a gradient function, if there is no trace to read that from."""
    if in_numpy:
        return numpy_code.apparent_roundoff(result)
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(result)):
        return FLOAT64
    return narrowest_cast(arguments.flat_function(fn, "grad"), arguments.values)


def _halves(fn: Function) -> tuple[Function, Function]:
    """For `grad=True`: a function for the value, and one for the gradient."""

    def half(position: int) -> Function:
        @wraps(fn, updated=())
        def called(*args: Any) -> Any:
            pair = call_user(fn, *args)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(
                    "With `grad=True`, `fn` must return a pair (value, gradient), as "
                    "`jax.value_and_grad` does. If the gradient has a function of its own, pass "
                    "that as `grad`."
                )
            return pair[position]

        return called

    return half(0), half(1)


def _first_result(
    fn: Function, arguments: Arguments, *, as_numpy: bool = False
) -> tuple[Any, bool]:
    """A result of `fn`, which may have shapes in place of arrays, and whether `fn` is NumPy code.

    It is if it runs on NumPy arrays and returns no array of JAX's. We try that first if those are
    what the user passed, so that such code never sees a tracer, and otherwise if it has no trace.
    """
    args, plain = arguments.tree.unflatten(arguments.leaves), numpy_code.on_numpy(fn)
    if as_numpy:
        return plain(*args), True
    has_numpy_args = all(numpy_code.is_float64(arguments.leaves[i]) for i in arguments.chosen)
    if not has_numpy_args and (shapes := _traced_result(fn, arguments)):
        return shapes[0], False
    with Attempt("call a function on NumPy arrays") as attempt:
        result = plain(*args)
        if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result)):
            return result, True
    if has_numpy_args and (shapes := _traced_result(fn, arguments)):
        return shapes[0], False
    if has_numpy_args and attempt.error:
        raise attempt.error
    return call_user(fn, *arguments.rebuilt(arguments.values)), False


def _traced_result(fn: Function, arguments: Arguments) -> list[Any]:
    """The result with shapes in place of its tracers, in a list. Empty if `fn` has no trace."""
    found = []

    def shape_of(leaf: Any) -> Any:
        is_traced = isinstance(leaf, jax.core.Tracer)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced else leaf

    def noting_result(*xs: Any) -> list[Any]:
        found.append(jax.tree.map(shape_of, call_user(fn, *arguments.rebuilt(xs))))
        return []

    with Attempt("trace a function for its result's structure"):
        Program.trace(noting_result, arguments.values)
    return found
