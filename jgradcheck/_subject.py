"""The function under test, at one point, with its traces and its derivatives as new subjects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgradcheck._arguments import Arguments
from jgradcheck._constraints import constrained, projections
from jgradcheck._differences.directions import signed
from jgradcheck._differences.staged import Traces
from jgradcheck._differences.vectors import Layout, from_vector, place, width
from jgradcheck._options import Options
from jgradcheck._program.path import paths
from jgradcheck._program.trace import Flat, Program, differentiate, linearise


@dataclass(frozen=True, eq=False)
class Subject:
    """A flat function and its point.

    Attributes:
        fn: From the leaves to a list of floating-point outputs.
        xs: The leaves.
        paths: Their names.
        output_paths: Gives the outputs' names, once `fn` has been called.
        surrogate: The function whose derivative autodiff is meant to give, if not `fn`.
        generic: Whether `fn` is Python code, which may accept wider inputs, and not a jaxpr.
        linearised: Whether it is the surrogate's autodiff that counts, and not its true slope.
    """

    fn: Flat
    xs: Sequence[jax.Array]
    paths: Sequence[str]
    output_paths: Callable[[], Sequence[str]]
    surrogate: Flat | None = None
    generic: bool = True
    linearised: bool = False

    @staticmethod
    def of(
        fn: Callable[..., Any], args: Sequence[Any], options: Options, label: str = "surrogate"
    ) -> "Subject":
        """`label` is the name under which the user passed the surrogate."""
        arguments = Arguments.split(fn, args, options.wrt)
        xs, flat = arguments.values, arguments.flat_function(fn)
        kept = projections(options.constrain or {}, xs, arguments.paths)
        surrogate = None
        if options.surrogate is not None:
            surrogate = constrained(arguments.flat_function(options.surrogate, label), xs, kept)
        subject = Subject(
            constrained(flat, xs, kept), xs, arguments.paths, lambda: flat.output_paths, surrogate
        )
        if surrogate is not None:
            _require_same_outputs(subject, replace(subject, fn=surrogate, surrogate=None), label)
        return subject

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

    def target(self, mode: str) -> Flat:
        """The function whose differences autodiff must match."""
        fn = self.surrogate or self.fn
        return linearise(fn, self.xs, mode) if self.linearised else fn

    def traces(self, mode: str, backend: str, xs: Sequence[Any] | None = None) -> Traces:
        """The programs of one mode, for the subject's own leaves or for stand-ins `xs`."""
        primal = (xs is None and self.program) or Program.trace(self.fn, xs or self.xs)
        xs = xs or self.xs
        target = Program.trace(self.target(mode), xs) if self.surrogate else primal
        seeds = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in primal.outputs]
        # The trace is what is differentiated, so randomness on the host is drawn only once.
        derivative = Program.trace(
            differentiate(primal, mode, len(xs)), [*xs, *(seeds if mode == "rev" else xs)]
        )
        primals = [primal] if target is primal else [primal, target]
        return Traces(primal, target, derivative, paths(primals, derivative, len(xs), backend))

    def derivative(self, modes: Sequence[str], rng: np.random.Generator) -> "Subject":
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

        return Subject(
            derived(self.fn),
            [*self.xs, *seeds],
            [*self.paths, *seed_paths],
            lambda: names,
            derived(self.surrogate) if self.surrogate else None,
            self.generic,
            self.linearised,
        )


def _seed(rng: np.random.Generator, like: Any) -> np.ndarray:
    """Random, but 1 for a real scalar, so that the entries reported are those of the Hessian."""
    size = int(np.prod(like.shape)) * width(like.dtype)
    return from_vector(signed(rng, size) if size != 1 else np.ones(1), like.shape, like.dtype)


def _require_same_outputs(subject: Subject, other: Subject, label: str) -> None:
    ours, theirs = (
        [f"{'complex ' * (width(y.dtype) - 1)}{y.shape}" for y in side.outputs.arrays]
        for side in (subject, other)
    )
    if ours != theirs:
        raise ValueError(
            f"`{label}` returns arrays of shapes {', '.join(theirs)}, but `fn` returns "
            f"{', '.join(ours)}. Make their outputs match."
        )
