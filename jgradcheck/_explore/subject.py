"""The function under test, with the point as an argument so that one trace serves all points."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._explore.space import Space
from jgradcheck._numerics.arrays import signed
from jgradcheck._problem import intended
from jgradcheck._problem.arguments import Arguments
from jgradcheck._problem.constraints import constrained, projector
from jgradcheck._problem.gradient import SuppliedGradient, UsersGradient
from jgradcheck._problem.problem import Traces
from jgradcheck._problem.sides import Claim
from jgradcheck._problem.vectors import from_vector, width
from jgradcheck._program.analyses.dataflow import dataflows
from jgradcheck._program.core.features import has_loop
from jgradcheck._program.core.trace import Flat, Program, differentiate, seeded
from jgradcheck._program.interpreters.tap import most_trips
from jgradcheck._runtime.errors import Attempt

# A candidate whose loops run far longer than the example's would hold up its whole batch. So loops
# are cut off after this multiple of the example's iterations, plus some spare ones.
_TRIP_FACTOR = 16
_SPARE_TRIPS = 256


class SearchSubject:
    """The user's function in the flat form that the screen runs, for one mode of autodiff.

    Its arguments are the checked leaves, which differences move, followed by all the slots of the
    candidate point, which stay fixed. The second copy is needed because `constrain` projects the
    move away from the point, and `intended` freezes some values as they are at the point.

    Above order one, the outputs are followed by their derivatives, so that one comparison covers
    every order.

    Attributes:
        fn: The function that autodiff runs on.
        target: The function that differences are taken on: the surrogate, or else `fn`.
    """

    def __init__(self, space: Space, mode: str) -> None:
        self.space, self.mode, self.count = space, mode, space.checked
        self._projections = {k: s.projection for k, s in enumerate(space.slots) if s.projection}
        self.fn = self._flattened(space.fn)
        surrogate = space.options.surrogate
        self.target = self._flattened(surrogate) if surrogate else self.fn

    def _arguments_at(self, point: Sequence[Any]) -> Arguments:
        """The arguments, with the slots that are not differentiated as they are at a point."""
        pairs = zip(self.space.slots[self.count :], point[self.count :], strict=True)
        return self.space.arguments.with_leaves({slot.position: x for slot, x in pairs})

    def _claim_at(self, point: Sequence[Any]) -> Claim:
        if not isinstance(gradient := self.space.options.grad, UsersGradient):
            return Claim()
        project = projector(point, self._projections)
        return SuppliedGradient(gradient, self._arguments_at(point), project)

    def _flattened(self, user_fn: Callable[..., Any]) -> Flat:
        options, count = self.space.options, self.count

        def flattened(*args: Any) -> Sequence[Any]:
            xs, point = args[:count], args[count:]
            flat = self._arguments_at(point).flat_function(user_fn, has_aux=options.has_aux)
            fn = constrained(flat, point, self._projections)
            fn = intended.without(fn, point[:count], options.intended) if options.intended else fn
            for order in range(1, options.order):
                fn = _with_derivatives(fn, options.modes, [options.seed, 8, order])
            return fn(*xs)

        return flattened

    def derivative(self, fn: Flat) -> Flat:
        """A function from the arguments of `fn` and the seeds to its outputs and derivatives."""
        count, end = self.count, self.count + len(self.space.slots)

        def derivative(*args: Any) -> Sequence[Any]:
            point = args[count:end]
            moving = self._claim_at(point).derivative(lambda *xs: fn(*xs, *point), self.mode, count)
            return moving(*args[:count], *args[end:])

        return derivative

    def with_nan_derivative(self, *args: Any) -> Sequence[Any]:
        """Stands in for `derivative(fn)` at a point where that raises an error."""
        outputs = self.fn(*args[: self.count + len(self.space.slots)])
        likes = args[: self.count] if self.mode == "rev" else outputs
        return [*outputs, *(jnp.full_like(like, np.nan) for like in likes)]

    @cached_property
    def sides(self) -> list["SearchSubject"]:
        """This subject, followed by that of the plain version if there is one."""
        plain = self.space.of_plain_version()
        return [self] if plain is None else [self, SearchSubject(plain, self.mode)]

    def inputs(self, point: Sequence[Any]) -> list[Any]:
        """The arguments at a point, in the user's dtypes."""
        own = [x.astype(slot.dtype) for slot, x in zip(self.space.slots, point, strict=True)]
        return [*own[: self.count], *own]

    @cached_property
    def _types(self) -> list[Any]:
        pairs = zip(self.space.slots, self.space.example, strict=True)
        point = [jax.ShapeDtypeStruct(x.shape, s.dtype, weak_type=s.weak) for s, x in pairs]
        return [*point[: self.count], *point]

    @cached_property
    def primal(self) -> Program | None:
        """None if the function needs concrete values, or does not take these shapes."""
        # An error here is not reported. If the function is at fault, the check of the example
        # has raised it already.
        with Attempt("trace the function for a search"):
            return Program.trace(self.fn, self._types)
        return None

    @cached_property
    def traces(self) -> Traces | None:
        """None if the function, its surrogate or its derivative cannot be traced."""
        if (primal := self.primal) is None:
            return None
        args = self._types
        with Attempt("trace the derivative for a search") as attempt:
            target = primal if self.target is self.fn else Program.trace(self.target, args)
            seeds = seeded(self.mode, args[: self.count], primal.outputs)
            seeds = [jax.ShapeDtypeStruct(seed.shape, seed.dtype) for seed in seeds]
            derivative = Program.trace(self.derivative(primal), [*args, *seeds])
        if attempt.error is not None:
            return None
        primals = [primal] if target is primal else [primal, target]
        backend, supplied = jax.default_backend(), self.space.options.grad is not None
        found = dataflows(primals, derivative, self.count, backend, hand_written=supplied)
        return Traces(primal, target, derivative, found)

    def trip_limit(self) -> int | None:
        """The most iterations that a loop may take at a candidate. None if there is no loop.

        This runs the derivative at the example with no limit, so the example must be known to end.
        """
        if self.traces is None or not has_loop(self.traces.derivative):
            return None
        program, inputs = self.traces.derivative, self.inputs(self.space.example)
        seeds = program.jaxpr.invars[len(program.consts) + len(inputs) :]
        ones = [np.ones(var.aval.shape, var.aval.dtype) for var in seeds]  # type: ignore[attr-defined]
        return _TRIP_FACTOR * most_trips(program, [*inputs, *ones]) + _SPARE_TRIPS


def _with_derivatives(fn: Flat, modes: Sequence[str], entropy: list[int]) -> Flat:
    def extended(*xs: Any) -> list[Any]:
        rng, results = np.random.default_rng(entropy), list(fn(*xs))
        count = len(results)
        for mode in modes:
            seeds = [random_like(y, rng) for y in seeded(mode, xs, results[:count])]
            results += differentiate(fn, mode, len(xs))(*xs, *seeds)[count:]
        return results

    return extended


def random_like(array: Any, rng: np.random.Generator, dtype: Any = None) -> np.ndarray:
    """Entries of random sign and of about one size."""
    size = int(np.prod(array.shape)) * width(array.dtype)
    return from_vector(signed(rng, size), array.shape, dtype or array.dtype)
