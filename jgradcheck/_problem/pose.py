"""The problem that each kind of call poses, composed from the two sides in `sides.py`.

| Call | Values | Claim |
|---|---|---|
| `check`, and each rule in `audit` | The function, or its `surrogate` | Autodiff |
| `compare` | The reference's tangent map | Autodiff |
| `check` with `grad`, `check_vjp`, `check_jvp` | The function | The caller's function |
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jgradcheck._options import Declaration, Options
from jgradcheck._problem import intended
from jgradcheck._problem.arguments import Arguments, FlatFunction, listing
from jgradcheck._problem.constraints import constrained, projections, projector
from jgradcheck._problem.gradient import SuppliedGradient, UsersGradient
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.sides import Claim, ReferenceTangents, Surrogate, Values
from jgradcheck._problem.static import hold_settings
from jgradcheck._problem.unchecked import non_finite_entries
from jgradcheck._problem.vectors import to_host, width
from jgradcheck._program.core.trace import Flat, without_dead_code

Function = Callable[..., Any]


def check(
    fn: Function, args: Sequence[Any], options: Options, *, every_float: bool = False
) -> Problem:
    """With `every_float`, no Python float in a module is taken for a setting and held fixed.

    A call with `grad` must have been through `gradient.prepared`.
    """
    call = _Call(fn, args, options, every_float=every_float or options.grad is not None)
    problem = call.problem if options.grad is None else _with_gradient(call, options.grad)
    if options.surrogate is not None:
        surrogate, _ = call.counterpart(options.surrogate, "surrogate")
        problem = replace(problem, values=Surrogate(surrogate))
    return _with_trust(problem, options.intended)


def _with_gradient(call: "_Call", gradient: Any) -> Problem:
    assert isinstance(gradient, UsersGradient)
    problem, first, omitted = call.problem, gradient.of_value, listing(gradient.omitted)
    notes = [f"Not checked, since `grad` leaves them out: {omitted}."] if omitted else []
    problem = replace(
        problem,
        claim=SuppliedGradient(gradient, call.arguments, projector(problem.xs, call.projections)),
        generic=not first.in_numpy,  # NumPy code gets float64 already.
        eager=gradient.in_numpy,
        notes=[*notes, *problem.notes],
    )
    if gradient.given[1] is True:  # The gradient that comes with the value is no part of that.
        return replace(problem, fn=without_dead_code(problem.fn))
    if first.program and first.was_made_with(call.arguments) and not call.projections:
        problem = replace(problem, output_paths=lambda: first.flat.output_paths)
        return problem.with_trace(first.program)
    return problem


def compare(fn: Function, reference: Function, args: Sequence[Any], options: Options) -> Problem:
    call = _Call(fn, args, options)
    function, flat = call.counterpart(reference, "reference")
    problem = replace(call.problem, values=ReferenceTangents(function), reference=function)
    problem = _with_discrete(problem, *(f.discrete_outputs(*problem.xs) for f in (call.flat, flat)))
    if options.intended:  # The reference's autodiff need not depart from the truth where ours does.
        note = "The reference gave the values. Derivatives were judged by differences."
        problem = replace(problem, values=Values(), notes=[note, *problem.notes])
    return _with_trust(problem, options.intended)


def supplied(
    fn: Function, args: Sequence[Any], options: Options, claim: Callable[[Arguments], Claim]
) -> Problem:
    """`claim` makes the derivative under test, given the flattened arguments."""
    # These options edit or replace the function, and a supplied derivative would not follow them.
    if options.intended or options.surrogate or options.constrain or options.has_aux:
        raise NotImplementedError(
            "A supplied derivative takes no `intended`, `surrogate`, `constrain` or `has_aux`."
        )
    call = _Call(fn, args, options)
    problem = replace(call.problem, claim=claim(call.arguments))
    if problem.claim.author is None:  # Edited copies would then silently fall back on autodiff.
        raise TypeError(f"{type(problem.claim).__name__} must set `author`.")
    return problem


class _Call:
    """The user's function and arguments in flat form, and the plain problem that they pose."""

    def __init__(
        self, fn: Function, args: Sequence[Any], options: Options, *, every_float: bool = False
    ) -> None:
        arguments = Arguments.split(fn, args, options.wrt)
        arguments = arguments if every_float else hold_settings(arguments, fn, options)
        xs, flat = arguments.values, arguments.flat_function(fn, has_aux=options.has_aux)
        self.arguments, self.flat, self._has_aux = arguments, flat, options.has_aux
        self.projections = projections(options.constrain or {}, xs, arguments.paths)
        self.problem = Problem(
            constrained(flat, xs, self.projections),
            xs,
            arguments.paths,
            lambda: flat.output_paths,
            notes=arguments.notes,
            overflowed=arguments.overflowed,
            non_finite=partial(non_finite_entries, arguments.all_paths, arguments.leaves),
        )

    def counterpart(self, other: Function, label: str) -> tuple[Flat, FlatFunction]:
        """Another function of the same arguments and outputs: with the constraints, and without."""
        flat = self.arguments.flat_function(other, label, has_aux=self._has_aux)
        function = constrained(flat, self.problem.xs, self.projections)
        ours, theirs = (
            [f"{'complex ' * (width(y.dtype) - 1)}{y.shape}" for y in side.outputs.arrays]
            for side in (self.problem, replace(self.problem, fn=function))
        )
        if ours != theirs:
            raise ValueError(
                f"`{label}` returns arrays of shapes {', '.join(theirs)}, but `fn` returns "
                f"{', '.join(ours)}. Make their outputs match."
            )
        return function, flat


def _with_trust(problem: Problem, items: Sequence[Declaration]) -> Problem:
    """The problem with the stops and rules that `intended` declares cut out of both sides."""
    if not items:
        return problem
    program = problem.require_program(
        "the stops and rules in `intended` cannot be found. Replace its Python branches on values "
        "with jnp.where or lax.cond, or pass the function that autodiff stands for as `surrogate`."
    )
    notes = [intended.note(intended.trusted(program, items)), *problem.notes]
    cut = partial(intended.without, point=problem.xs, items=items)
    values = problem.values.transformed(cut)
    return replace(problem, fn=cut(problem.fn), values=values, notes=notes, as_written=program)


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
