"""A function at one point with the two sides of its check, and their traces."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._numerics.arrays import signed
from jgradcheck._numerics.dataflow import FLOAT64, Dataflow
from jgradcheck._options import Options
from jgradcheck._problem.sides import Claim, Values
from jgradcheck._problem.vectors import Layout, from_vector, place, width
from jgradcheck._program.analyses.dataflow import dataflows
from jgradcheck._program.core.trace import Flat, Program, seeded
from jgradcheck._program.transforms.hosted import hosted
from jgradcheck._program.transforms.reused import reused
from jgradcheck._program.transforms.shared import with_shared_equations
from jgradcheck._runtime.errors import Attempt


@dataclass(frozen=True)
class Traces:
    """The function under test and the two sides of its check, as programs."""

    primal: Program
    values: Program  # The same as `primal`, unless differences are taken on another function.
    derivative: Program
    flows: list[Dataflow]

    @property
    def has_opaque(self) -> bool:
        """Whether some leaf meets foreign code, or an operation that cannot be widened."""
        return any(flow.foreign or flow.opaque_in_derivative > FLOAT64 for flow in self.flows)

    def on_host(self, backend: str) -> "Traces":
        """The same programs, as they must be written to run on the host in `backend`'s place."""
        programs = self.primal, self.values, self.derivative
        rewritten = {program: hosted(program, backend) for program in set(programs)}
        primal, values, derivative = (rewritten[program] for program in programs)
        return Traces(primal, values, derivative, self.flows)


@dataclass(frozen=True, eq=False)
class Problem:
    """A flat function, its point, and the two sides to compare. `pose.py` makes these.

    Attributes:
        fn: The function under test, from the leaves to a list of floating-point outputs.
        xs: The leaves.
        paths: Their names, such as `params['w']`.
        output_paths: Gives the outputs' names, once `fn` has been called.
        values: What differences are taken on.
        claim: What gives the derivative that they are compared with.
        generic: Whether `fn` is Python code, which may accept wider inputs, and not a jaxpr.
        reference: The function whose values `fn` must have, for `compare`.
        discrete: The integer and boolean outputs of `compare`: path, value and expected value.
        notes: What the report must say about the arguments and outputs.
        overflowed: Whether a finite argument became infinite when JAX cast it from float64.
        non_finite: Gives words for the entries of all arguments that are NaN or infinite, if any.
        eager: Whether to take the gradient outside `jit`, though the function can be traced.
        as_written: The trace of the user's function, if `intended` has cut parts out of `fn`.
    """

    fn: Flat
    xs: Sequence[jax.Array]
    paths: Sequence[str]
    output_paths: Callable[[], Sequence[str]]
    values: Values = field(default_factory=Values)
    claim: Claim = field(default_factory=Claim)
    generic: bool = True
    reference: Flat | None = None
    discrete: Sequence[tuple[str, np.ndarray, np.ndarray]] = ()
    notes: Sequence[str] = ()
    overflowed: bool = False
    non_finite: Callable[[], str] = str
    eager: bool = False
    as_written: Program | None = None

    @cached_property
    def program(self) -> Program | None:
        """The trace of `fn`, or None if it needs concrete values."""
        return _traced("the function", self.fn, self.xs)

    @cached_property
    def outputs(self) -> Layout:
        arrays = self.program.outputs if self.program else self.fn(*self.xs)
        shapes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in arrays]
        return Layout(shapes, list(self.output_paths()))

    @property
    def backend(self) -> str:
        return next(iter(self.xs[0].devices())).platform

    def with_function(self, fn: Flat) -> "Problem":
        """The same point and values, with autodiff of an edited copy of the trace as the claim."""
        return replace(self, fn=fn, claim=Claim(), generic=False)

    def with_autodiff(self) -> "Problem":
        """The same function, with autodiff as the claim. It keeps the trace."""
        return replace(self, claim=Claim(), eager=False).with_trace(self.program)

    def with_trace(self, program: Program | None) -> "Problem":
        """The same problem, which need not trace `fn` because `program` is that trace."""
        other = replace(self)
        vars(other)["program"] = program
        return other

    def require_program(self, consequence: str) -> Program:
        """The trace. Without one, the function's own error or else a `TypeError`."""
        if self.program is None:
            self.fn(*self.xs)
            raise TypeError(f"`fn` cannot be traced, so {consequence}")
        return self.program

    def value_function(self, mode: str) -> Flat:
        return self.values.function(self.fn, self.xs, mode)

    def traces(self, mode: str, like: Sequence[Any] | None = None) -> Traces | None:
        """The programs of one mode, or None if one of them needs concrete values.

        They take the problem's own leaves, or else arrays of the shapes and dtypes of `like`.
        """
        xs = like or self.xs
        primal = _traced("the function", self.fn, like) if like else self.program
        if primal is None:
            return None
        function = self.value_function(mode)
        values = primal if function is self.fn else _traced("the values", function, xs)
        derivative = values and self._derivative(primal, mode, xs)
        if values is None or derivative is None:
            return None
        primals = [primal] if values is primal else [primal, values]
        supplied = self.claim.author is not None
        flows = dataflows(primals, derivative, len(xs), self.backend, hand_written=supplied)
        return Traces(primal, values, derivative, flows)

    def _derivative(self, primal: Program, mode: str, xs: Sequence[Any]) -> Program | None:
        """The claim gets the trace and not `fn`, so randomness on the host is drawn only once."""
        cotangents = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in primal.outputs]
        args = [*xs, *seeded(mode, xs, cotangents)]

        def traced(program: Program) -> Program | None:
            return _traced("the derivative", self.claim.derivative(program, mode, len(xs)), args)

        if self.claim.author is not None:
            return traced(primal)
        return reused(primal, mode, lambda: traced(with_shared_equations(primal)))

    def orders(self, options: Options) -> Iterator["Problem"]:
        """One problem for each order. A higher order checks the derivatives of the one below."""
        problem, rng = self, np.random.default_rng([options.seed, 3])
        yield problem
        for _ in range(options.order - 1):
            yield (problem := problem._next_order(options.modes, rng))

    def _next_order(self, modes: Sequence[str], rng: np.random.Generator) -> "Problem":
        """The derivatives in `modes`, as a function of the leaves and then of random seeds."""
        count, outputs = len(self.xs), self.outputs
        seeds: list[jax.Array] = []
        seed_paths: list[str] = []
        names: list[str] = []
        spans = {}
        for mode in modes:
            start = count + len(seeds)
            if mode == "rev":
                seeds += [jax.device_put(_seed(rng, y)) for y in outputs.arrays]
                seed_paths += [f"cotangent of {path}" for path in outputs.paths]
                names += [f"gradient of {path}" for path in self.paths]
            else:
                seeds += [place(_seed(rng, x), x) for x in self.xs]
                seed_paths += [f"tangent of {path}" for path in self.paths]
                names += [f"tangent of {path}" for path in outputs.paths]
            spans[mode] = slice(start, count + len(seeds))

        def derivatives_by(claim: Claim, fn: Flat) -> Flat:
            def derivatives(*args: Any) -> list[Any]:
                runs = (
                    claim.derivative(fn, m, count)(*args[:count], *args[spans[m]]) for m in modes
                )
                return [result for run in runs for result in run[len(outputs.arrays) :]]

            return derivatives

        return Problem(
            derivatives_by(self.claim, self.fn),
            [*self.xs, *seeds],
            [*self.paths, *seed_paths],
            lambda: names,
            values=self.values.transformed(lambda other: derivatives_by(Claim(), other)),
            generic=self.generic,
            overflowed=self.overflowed,
            eager=self.eager,
        )


def _traced(what: str, fn: Flat, args: Sequence[Any]) -> Program | None:
    """An error of the user's own is not lost here: it is raised again when `fn` is called."""
    with Attempt(f"trace {what}"):
        return Program.trace(fn, args)
    return None


def _seed(rng: np.random.Generator, like: Any) -> np.ndarray:
    """Random, but 1 for a real scalar, so that the entries reported are those of the Hessian."""
    size = int(np.prod(like.shape)) * width(like.dtype)
    return from_vector(signed(rng, size) if size != 1 else np.ones(1), like.shape, like.dtype)
