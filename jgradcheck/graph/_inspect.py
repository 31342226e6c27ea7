"""Show the backward pass that JAX builds for a function."""

from collections.abc import Callable, Sequence
from typing import Any

from jgradcheck._options import Wrt
from jgradcheck._problem.arguments import Arguments
from jgradcheck._program.analyses.backward import Backward, Flow, TracedArray, read_backward
from jgradcheck._program.core.source import Line, defined_at
from jgradcheck.graph._backward_pass import BackwardPass
from jgradcheck.graph._inspection import (
    BackwardOperator,
    LeafReach,
    Reach,
    SavedValue,
)


def inspect_backward(fn: Callable[..., Any], *args: Any, wrt: Wrt = None) -> BackwardPass:
    """The backward pass of `fn(*args)`: its operators, what it reaches and what it saves.

    The function is traced and not run, so the answers come from the program's structure. A leaf
    behind a dead ReLU counts as reached, and XLA may later fuse away a saved value.

    Args:
        fn: A function that `jax.jit` can trace. Every floating-point output gets a cotangent.
        *args: Its arguments. Leaves that are not floating-point are held fixed.
        wrt: The leaves to differentiate, as for `jgradcheck.check`. None means all.
    """
    arguments = Arguments.split(fn, args, wrt)
    flat = arguments.flat_function(fn)
    backward = read_backward(flat, arguments.values)
    names = _names(backward, arguments.paths, flat.output_paths)

    def spell(values: Sequence[TracedArray]) -> tuple[str, ...]:
        return tuple(value.text or names.get(value, "constant") for value in values)

    leaves = (
        LeafReach(
            path=path,
            reach=_reach(flow),
            blocked_at=tuple(str(line) for line in flow.stops if line),
            gradient=gradient if flow.reached else None,
        )
        for path, flow, gradient in zip(
            arguments.paths, backward.flows, spell(backward.gradients), strict=True
        )
    )
    saved = (
        SavedValue(
            name=names[value],
            shape=value.shape,
            dtype=value.dtype,
            nbytes=value.nbytes,
            origin=value.origin,
            source=_source(value.line),
        )
        for value in backward.saved
    )
    operators = (
        BackwardOperator(
            type=eqn.primitive,
            inputs=spell(eqn.inputs),
            outputs=spell(eqn.outputs),
            source=_source(eqn.line),
            depth=eqn.depth,
            recomputed=eqn.recomputed,
        )
        for eqn in backward.equations
    )
    return BackwardPass(
        function=defined_at(fn).name,
        leaves=tuple(leaves),
        saved=tuple(saved),
        operators=tuple(operators),
    )


def _names(
    backward: Backward, leaves: Sequence[str], outputs: Sequence[str]
) -> dict[TracedArray, str]:
    """Leaves go by their paths, gradients by `d(path)`, and the rest by number."""
    names = dict(zip(backward.leaves, leaves, strict=True))
    unnamed = [value for value in backward.saved if value not in names]
    names.update((value, f"%saved{count}") for count, value in enumerate(unnamed))
    for value, path in zip(
        [*backward.cotangents, *backward.gradients], [*outputs, *leaves], strict=True
    ):
        names.setdefault(value, f"d({path})")
    unnamed = [value for eqn in backward.equations for value in eqn.outputs if value not in names]
    return names | {value: f"%{count}" for count, value in enumerate(unnamed)}


def _reach(flow: Flow) -> Reach:
    if flow.reached:
        return Reach.REACHED
    if not flow.used:
        return Reach.UNUSED
    return Reach.BLOCKED if flow.stops else Reach.NON_DIFFERENTIABLE


def _source(line: Line | None) -> str | None:
    return str(line) if line else None
