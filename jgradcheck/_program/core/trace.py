"""Trace a function to a `Program`, and run or differentiate the result."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from jgradcheck._program.core import hijax
from jgradcheck._program.core.fingerprint import fingerprint
from jgradcheck._program.core.walk import bodies, is_ref, propagate, sites
from jgradcheck._runtime import conversions
from jgradcheck._runtime.errors import Attempt, marking_own_bugs
from jgradcheck._runtime.scope import no_garbage_collection
from jgradcheck._runtime.x64 import x64_enabled

# A function that takes arrays, one for each leaf, and returns a list of arrays.
Flat = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Program:
    """A traced function, in which the arrays that it closed over have become explicit inputs.

    Attributes:
        jaxpr: Its inputs are `consts`, followed by the function's arguments.
        consts: The closed-over arrays. For a `Ref` this is a snapshot of its contents, so that our
            runs neither affect each other nor change the user's `Ref`.
        x64: Whether 64-bit types were enabled when the function was traced.
    """

    jaxpr: core.Jaxpr
    consts: list[Any]
    x64: bool

    @staticmethod
    def trace(fn: Flat, args: Sequence[Any]) -> "Program":
        # A fresh wrapper defeats JAX's trace cache, which would keep stale closed-over values.
        def wrapper(*xs: Any) -> list[Any]:
            with marking_own_bugs():
                return list(fn(*xs))

        with conversions.forgotten_on_failure(), no_garbage_collection():
            closed = jax.make_jaxpr(wrapper)(*args)
        jaxpr = closed.jaxpr
        # Walking the jaxpr traces the bodies of hijax calls. That must happen now, while JAX is
        # configured as it was for the function, and not later when 64-bit types are switched on.
        for site in sites(jaxpr) if getattr(jaxpr, "is_high", False) else ():
            hijax.forget_outdated_body(site.eqn)
        conversions.note_constants(_constants(closed))
        consts = [
            value[...] if is_ref(var.aval) else value
            for var, value in zip(jaxpr.constvars, closed.consts, strict=True)
        ]
        explicit = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        return Program(explicit, consts, x64_enabled())

    @property
    def outputs(self) -> list[Any]:
        """The shape and dtype of each output."""
        return [var.aval for var in self.jaxpr.outvars]

    @cached_property
    def structure(self) -> Hashable:
        """A key that is equal for programs that compute the same function of their inputs."""
        # A frozen set remembers its hash, which a long tuple would work out again at every use.
        return frozenset([fingerprint(self.jaxpr, self.x64)])

    def with_consts(self, consts: list[Any]) -> "Program":
        """The same program, closing over other arrays of the same shapes and dtypes."""
        other = replace(self, consts=consts)
        vars(other)["structure"] = self.structure
        return other

    @cached_property
    def pruned(self) -> "Program":
        """The same program without the equations that no output needs."""
        used = [True] * len(self.jaxpr.outvars)
        return replace(self, jaxpr=partial_eval.dce_jaxpr(self.jaxpr, used, instantiate=True)[0])

    def masks_of(self, leaves: Collection[int]) -> list[int]:
        """Input masks for `propagate`. Leaf i gets bit i if it is in `leaves`; the rest get 0."""
        arguments = range(len(self.jaxpr.invars) - len(self.consts))
        return [0] * len(self.consts) + [(i in leaves) << i for i in arguments]

    @cached_property
    def dependencies(self) -> list[int]:
        """For each output, a mask of the arguments that its value can depend on."""
        arguments = range(len(self.jaxpr.invars) - len(self.consts))
        return propagate(self.jaxpr, self.masks_of(arguments), lambda site, operands: None)

    def __call__(self, *args: Any) -> list[Any]:
        return evaluate(self.jaxpr, [*self.consts, *args])


def _constants(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """The closed-over arrays and the literals of a jaxpr, and of all that are nested in it."""
    yield from closed.consts
    for site in sites(closed):
        yield from (atom.val for atom in site.eqn.invars if isinstance(atom, core.Literal))
        yield from (value for body in bodies(site.eqn) for value in getattr(body, "consts", ()))


def with_refs(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """A program's inputs, with each snapshot of a `Ref` put into a new `Ref`."""
    pairs = zip(jaxpr.invars, inputs, strict=True)
    return [jax.new_ref(value) if is_ref(var.aval) else value for var, value in pairs]


def evaluate(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """Run a program's jaxpr exactly as it was traced, custom rules included."""
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*with_refs(jaxpr, inputs))


def without_dead_code(fn: Flat) -> Flat:
    """`fn` without the operations that its results do not need, wherever it can be traced."""

    def pruned(*xs: Any) -> Sequence[Any]:
        if any(isinstance(x, jax.core.Tracer) for x in xs):
            with Attempt("trace a function to prune it"):
                return Program.trace(fn, xs).pruned(*xs)
        return fn(*xs)

    return pruned


def differentiate(fn: Flat, mode: str, count: int) -> Flat:
    """A function that gives the outputs of `fn`, followed by its derivatives.

    It takes the `count` arguments of `fn`, followed by the seeds. What those are depends on the
    mode:

    - "rev": the seeds are cotangents of the outputs, and the derivatives are gradients.
    - "fwd": the seeds are tangents of the arguments, and the derivatives tangents of the outputs.
    - "lin": the same as "fwd", but computed through `jax.linearize`.
    - "values": there are no seeds and no derivatives, so `fn` need not be differentiable.
    """

    def derivative(*args: Any) -> list[Any]:
        xs, seeds = args[:count], args[count:]
        if mode == "values":
            return list(fn(*xs))
        if mode == "fwd":
            ys, tangents = jax.jvp(fn, xs, tuple(map(_shaped_as, seeds, xs)))
            return [*ys, *tangents]
        if mode == "lin":
            ys, push = jax.linearize(fn, *xs)
            return [*ys, *push(*map(_shaped_as, seeds, xs))]
        ys, pull = jax.vjp(fn, *xs)
        return [*ys, *pull(list(map(_shaped_as, seeds, ys)))]

    return derivative


def seeded(mode: str, arguments: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """Which of the two the seeds of `differentiate` are shaped like."""
    return {"rev": outputs, "values": []}.get(mode, arguments)


def linearise(fn: Flat, origin: Sequence[Any], mode: str) -> Flat:
    """The function `x -> J (x - origin)`, where J is autodiff's Jacobian of `fn` at `origin`.

    Its finite differences are J itself. So a check that takes differences of this function compares
    against the autodiff of `fn`, even where that is not the true derivative.
    """

    def tangents(*xs: Any) -> Sequence[Any]:
        at = [jnp.asarray(a).astype(x.dtype) for a, x in zip(origin, xs, strict=True)]
        moves = [jnp.where(jnp.isfinite(a), x - a, 0) for a, x in zip(at, xs, strict=True)]
        if mode != "rev":
            return jax.jvp(fn, at, moves)[1]
        # A `custom_vjp` has no forward mode. Its pullback applies Jᵀ, so we transpose that.
        ys, pull = jax.vjp(fn, *at)
        return jax.vjp(pull, [jnp.zeros_like(y) for y in ys])[1](tuple(moves))[0]

    return tangents


def _shaped_as(seed: Any, value: Any) -> Any:
    """`seed` in the dtype of `value`, and on an explicit mesh with its sharding."""
    seed = seed.astype(value.dtype)
    return jnp.zeros_like(value) + seed if any(jax.typeof(value).sharding.spec) else seed
