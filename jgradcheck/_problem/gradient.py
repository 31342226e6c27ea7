"""The option `grad`: a gradient or a Jacobian that the user's own function computes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._options import Options, Wrt
from jgradcheck._problem import numpy_code
from jgradcheck._problem.arguments import Arguments, first_of_pair
from jgradcheck._problem.coverage import Coverage, is_matrix
from jgradcheck._problem.first_call import FirstCall, first_call
from jgradcheck._problem.sides import Claim
from jgradcheck._program.core.source import defined_at
from jgradcheck._program.core.trace import Flat
from jgradcheck._runtime.errors import call_user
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
        roundoff: For code that has no trace, the unit roundoff of its arithmetic.
        of_value: The first call of the function that gives the value.
        omitted: The paths of the leaves that it leaves out, as NNX does with batch statistics.
    """

    function: Function
    coverage: Coverage
    given: tuple[Function, Any, Any]
    in_numpy: bool
    roundoff: float
    of_value: FirstCall
    omitted: Sequence[str]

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
    selected = Arguments.split(fn, args, options.wrt)
    arguments = _certainly_covered(fn, args, selected, options.wrt)
    value_of, gradient_of = (fn, options.grad) if callable(options.grad) else _halves(fn)
    of_value = first_call(value_of, arguments, has_aux=options.has_aux)
    of_gradient = first_call(gradient_of, arguments, as_numpy=of_value.in_numpy)
    value = first_of_pair(of_value.result, "fn") if options.has_aux else of_value.result
    coverage = Coverage.of(of_gradient.result, value, arguments, options.wrt, options.has_aux)

    ys = [jax.tree.leaves(value)[k] for k in coverage.floats]
    blocks = coverage.blocks(of_gradient.result, ys, arguments)[0]
    covered = {
        path
        for i, path in zip(selected.chosen, selected.paths, strict=True)
        if i in blocks and (i in arguments.chosen or blocks[i] is not None)
    }
    omitted = [path for path in arguments.paths if path not in covered]
    gradient = UsersGradient(
        function=numpy_code.on_numpy(gradient_of) if of_gradient.in_numpy else gradient_of,
        coverage=coverage,
        given=(fn, options.grad, options.wrt),
        in_numpy=of_gradient.in_numpy,
        roundoff=of_gradient.roundoff(),
        of_value=of_value,
        omitted=omitted,
    )
    options = replace(options, grad=gradient, wrt=covered.__contains__)
    if of_value.in_numpy:
        surrogate = options.surrogate and numpy_code.on_numpy(options.surrogate)
        value_of, args = numpy_code.on_numpy(value_of), numpy_code.in_float64(tuple(args))
        options = replace(options, surrogate=surrogate)
    with enable_x64(of_value.in_numpy or x64_enabled()):
        yield value_of, args, options


def _certainly_covered(
    fn: Function, args: Sequence[Any], selected: Arguments, wrt: Wrt
) -> Arguments:
    """The leaves that `grad` must cover: those of `wrt`, or else those of the first argument.

    A module's Python floats may be settings, so they count only if `grad` has a gradient for them.
    """
    if wrt is None and selected.chosen[0] >= len(jax.tree.leaves(args[0])):
        raise ValueError(
            "Without `wrt`, `grad` is the gradient for the first argument, which holds no float. "
            "Give the position of the right argument, as in wrt=1."
        )
    arguments = Arguments.split(fn, args, 0) if wrt is None else selected
    return arguments.holding(arguments.optional_floats)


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
