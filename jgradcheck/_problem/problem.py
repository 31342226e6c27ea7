"""The function under test, at one point, with its traces and its derivatives as new problems."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._numerics.dataflow import Dataflow
from jgradcheck._numerics.directions import signed
from jgradcheck._options import Declaration, Options
from jgradcheck._problem import intended
from jgradcheck._problem.arguments import Arguments
from jgradcheck._problem.constraints import constrained, projections
from jgradcheck._problem.static import hold_settings
from jgradcheck._problem.vectors import Layout, from_vector, place, to_host, width
from jgradcheck._program.analyses.dataflow import dataflows
from jgradcheck._program.core.trace import Flat, Program, differentiate, linearise
from jgradcheck._program.transforms.hosted import hosted


@dataclass(frozen=True)
class Traces:
    """A function, what its differences are taken on, and its derivative."""

    primal: Program
    target: Program  # The primal, or its surrogate.
    derivative: Program
    flows: list[Dataflow]

    def on_host(self, backend: str) -> "Traces":
        """The same programs, as they must be written to run on the host in `backend`'s place."""
        programs = self.primal, self.target, self.derivative
        rewritten = {program: hosted(program, backend) for program in set(programs)}
        primal, target, derivative = (rewritten[program] for program in programs)
        return Traces(primal, target, derivative, self.flows)


@dataclass(frozen=True, eq=False)
class Problem:
    """A flat function and its point.

    Attributes:
        fn: From the leaves to a list of floating-point outputs.
        xs: The leaves.
        paths: Their names.
        output_paths: Gives the outputs' names, once `fn` has been called.
        surrogate: The function whose derivative autodiff is meant to give, if not `fn`.
        generic: Whether `fn` is Python code, which may accept wider inputs, and not a jaxpr.
        linearised: Whether it is the surrogate's autodiff that counts, and not its true slope.
        reference: The function whose values `fn` must have, for `compare`.
        discrete: The integer and boolean outputs of `compare`: path, value and expected value.
        notes: What the report must say about the arguments and outputs.
        overflowed: As for `Arguments`.
        eager: Whether to take the gradient outside `jit`, though the function can be traced.
    """

    fn: Flat
    xs: Sequence[jax.Array]
    paths: Sequence[str]
    output_paths: Callable[[], Sequence[str]]
    surrogate: Flat | None = None
    generic: bool = True
    linearised: bool = False
    reference: Flat | None = None
    discrete: Sequence[tuple[str, np.ndarray, np.ndarray]] = ()
    notes: Sequence[str] = ()
    overflowed: bool = False
    eager: bool = False

    @staticmethod
    def of(
        fn: Callable[..., Any],
        args: Sequence[Any],
        options: Options,
        *,
        comparing: bool = False,
        every_float: bool = False,
    ) -> "Problem":
        """The problem that a call poses.

        With `comparing`, the surrogate in `options` is the reference of `compare`. With
        `every_float`, no float is taken for a setting.
        """
        arguments = Arguments.split(fn, args, options.wrt)
        if not every_float:
            arguments = hold_settings(arguments, fn, options)
        xs, flat = arguments.values, arguments.flat_function(fn, has_aux=options.has_aux)
        kept = projections(options.constrain or {}, xs, arguments.paths)
        problem = Problem(
            constrained(flat, xs, kept),
            xs,
            arguments.paths,
            lambda: flat.output_paths,
            notes=arguments.notes,
            overflowed=arguments.overflowed,
        )
        if options.surrogate is not None:
            label = "reference" if comparing else "surrogate"
            other = arguments.flat_function(options.surrogate, label, has_aux=options.has_aux)
            surrogate = constrained(other, xs, kept)
            _require_same_outputs(problem, replace(problem, fn=surrogate), label)
            problem = replace(problem, surrogate=surrogate)
            if comparing:
                problem = replace(problem, reference=surrogate, linearised=True)
                discrete = flat.discrete_outputs(*xs), other.discrete_outputs(*xs)
                problem = _with_discrete(problem, *discrete)
        return _with_trust(problem, options.intended) if options.intended else problem

    @cached_property
    def program(self) -> Program | None:
        """The trace, or None if the function needs concrete values."""
        try:
            return Program.trace(self.fn, self.xs)
        except Exception:  # A fault of the function's own comes up again when it is called.
            return None

    @cached_property
    def outputs(self) -> Layout:
        arrays = self.program.outputs if self.program else self.fn(*self.xs)
        shapes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in arrays]
        return Layout(shapes, list(self.output_paths()))

    @property
    def backend(self) -> str:
        return next(iter(self.xs[0].devices())).platform

    def with_function(self, fn: Flat) -> "Problem":
        """The same point, for an edited copy of the trace."""
        return replace(self, fn=fn, generic=False)

    def require_program(self, consequence: str) -> Program:
        """The trace. Without one, the function's own error or else a `TypeError`."""
        if self.program is None:
            self.fn(*self.xs)
            raise TypeError(f"`fn` cannot be traced, so {consequence}")
        return self.program

    def target(self, mode: str) -> Flat:
        """The function whose differences autodiff must match."""
        fn = self.surrogate or self.fn
        return linearise(fn, self.xs, mode) if self.linearised else fn

    def traces(self, mode: str, xs: Sequence[Any] | None = None) -> Traces:
        """The programs of one mode, for the problem's own leaves or for stand-ins `xs`."""
        primal = (xs is None and self.program) or Program.trace(self.fn, xs or self.xs)
        xs = xs or self.xs
        target = Program.trace(self.target(mode), xs) if self.surrogate else primal
        cotangents = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in primal.outputs]
        seeds = {"rev": cotangents, "values": []}.get(mode, xs)
        # The trace is what is differentiated, so randomness on the host is drawn only once.
        derivative = Program.trace(differentiate(primal, mode, len(xs)), [*xs, *seeds])
        primals = [primal] if target is primal else [primal, target]
        return Traces(
            primal, target, derivative, dataflows(primals, derivative, len(xs), self.backend)
        )

    def orders(self, options: Options) -> Iterator["Problem"]:
        """One problem for each order. A higher order checks the derivatives of the one below."""
        problem, rng = self, np.random.default_rng([options.seed, 3])
        yield problem
        for _ in range(options.order - 1):
            yield (problem := problem._derivative(options.modes, rng))

    def _derivative(self, modes: Sequence[str], rng: np.random.Generator) -> "Problem":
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

        def derived(fn: Flat) -> Flat:
            return lambda *args: [
                result
                for mode, span in spans.items()
                for result in differentiate(fn, mode, count)(*args[:count], *args[span])[
                    len(outputs.arrays) :
                ]
            ]

        return Problem(
            derived(self.fn),
            [*self.xs, *seeds],
            [*self.paths, *seed_paths],
            lambda: names,
            derived(self.surrogate) if self.surrogate else None,
            self.generic,
            self.linearised,
            overflowed=self.overflowed,
            eager=self.eager,
        )


def _seed(rng: np.random.Generator, like: Any) -> np.ndarray:
    """Random, but 1 for a real scalar, so that the entries reported are those of the Hessian."""
    size = int(np.prod(like.shape)) * width(like.dtype)
    return from_vector(signed(rng, size) if size != 1 else np.ones(1), like.shape, like.dtype)


def _with_trust(problem: Problem, items: Sequence[Declaration]) -> Problem:
    """The problem with its declared stops and rules cut out."""
    program = problem.require_program(
        "the stops and rules in `intended` cannot be found. Replace its Python branches on values "
        "with jnp.where or lax.cond, or pass the function that autodiff stands for as `surrogate`."
    )
    notes = [intended.note(intended.trusted(program, items)), *problem.notes]
    surrogate = problem.surrogate and intended.without(problem.surrogate, problem.xs, items)
    if problem.reference is not None:  # Its autodiff need not depart in the same places.
        surrogate = None
        notes.insert(1, "The reference gave the values. Derivatives were judged by differences.")
    fn = intended.without(problem.fn, problem.xs, items)
    return replace(problem, fn=fn, surrogate=surrogate, linearised=False, notes=notes)


def _with_discrete(problem: Problem, ours: dict[str, Any], theirs: dict[str, Any]) -> Problem:
    """Pair the integer outputs in order, as the floating-point ones are."""
    if list(map(np.shape, ours.values())) != list(map(np.shape, theirs.values())):
        note = (
            "Integer and boolean outputs were not compared: those of `fn` and `reference` differ "
            "in number or in shape."
        )
        return replace(problem, notes=[*problem.notes, note])
    pairs = zip(ours.items(), theirs.values(), strict=True)
    return replace(problem, discrete=[(path, to_host(a), to_host(b)) for (path, a), b in pairs])


def _require_same_outputs(problem: Problem, other: Problem, label: str) -> None:
    ours, theirs = (
        [f"{'complex ' * (width(y.dtype) - 1)}{y.shape}" for y in side.outputs.arrays]
        for side in (problem, other)
    )
    if ours != theirs:
        raise ValueError(
            f"`{label}` returns arrays of shapes {', '.join(theirs)}, but `fn` returns "
            f"{', '.join(ours)}. Make their outputs match."
        )
