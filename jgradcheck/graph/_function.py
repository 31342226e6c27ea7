"""Turn a graph and its backward pass into a `custom_vjp` function.

The rule of the whole graph runs the built backward pass. In its primal body, which differentiation
never enters, each operator has a rule of its own, built from that operator alone and labelled with
its type. When the whole is wrong, `check` tries those one by one and so names the operator.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from traceback import FrameSummary
from typing import Any

import jax
import jax.numpy as jnp

from jgradcheck._program.core.source import Line, defined_at, labelled
from jgradcheck._program.core.walk import is_float
from jgradcheck.graph._accumulate import Convention
from jgradcheck.graph._build import Step, build
from jgradcheck.graph._draft import Values
from jgradcheck.graph._kernels import Blobs, Kernels, run, sparse_to_dense, with_built_in
from jgradcheck.graph._operator import Gradient, GradientSlice, Maker, Operator
from jgradcheck.graph._versions import Versions

Stage = Callable[[Blobs], Blobs]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Types:
    """The shapes and dtypes of a forward run, which the backward pass needs without the values."""

    sources: tuple[jax.ShapeDtypeStruct, ...]
    inputs: tuple[tuple[tuple[int, ...], ...], ...]


class _Graph:
    """Forward operators, and the backward pass that starts from gradients of `outputs`.

    `outputs` says for each whether its gradient arrives as a slice.
    """

    def __init__(
        self,
        operators: Sequence[Operator],
        outputs: Mapping[str, bool],
        kernels: Kernels | None,
        makers: Mapping[str, Maker],
        convention: Convention,
    ) -> None:
        versions = Versions(operators)
        self.operators, self.sources = operators, versions.sources
        self.seeds = {blob: _seed(blob, sparse, versions) for blob, sparse in outputs.items()}
        self.built = build(operators, versions, self.seeds, makers, convention)
        self.kernels = with_built_in(kernels, [*operators, *self.built.operators])
        read = {name for op in self.built.operators for name in op.inputs}
        read.update(v.name for step in self.built.steps for g in step.g_input for v in g or ())
        self.kept = read & versions.final.keys()

    def rule(self, stages: Sequence[Stage], label: Line) -> Stage:
        """The graph as a function of its sources, computed by `stages` unless differentiated."""

        def primal(sources: Blobs) -> Blobs:
            blobs = dict(sources)
            for stage in stages:
                blobs.update(stage(blobs))
            return {blob: blobs[blob] for blob in self.seeds}

        rule = jax.custom_vjp(labelled(primal, label))
        rule.defvjp(self._forward, self._backward)
        return rule

    def _forward(self, sources: Blobs) -> tuple[Blobs, tuple[Blobs, _Types]]:
        blobs, shapes = dict(sources), []
        for op in self.operators:
            shapes.append(tuple(jnp.shape(blobs[name]) for name in op.inputs))
            blobs.update(run(op, self.kernels, blobs))
        arrays = (sources[blob] for blob in self.sources)
        types = _Types(tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays), tuple(shapes))
        kept = {blob: blobs[blob] for blob in self.kept}
        return {blob: blobs[blob] for blob in self.seeds}, (kept, types)

    def _backward(self, saved: tuple[Blobs, _Types], cotangents: Blobs) -> tuple[dict[str, Any]]:
        blobs, types = dict(saved[0]), saved[1]
        for blob, seed in self.seeds.items():
            g = (
                cotangents[blob]
                if is_float(cotangents[blob])
                else jnp.zeros(cotangents[blob].shape)
            )
            if isinstance(seed, GradientSlice):
                blobs[seed.indices], blobs[seed.values] = jnp.arange(len(g)), g
            else:
                blobs[seed] = g
        done = 0
        for step in self.built.steps:
            self._run(self.built.operators[done : step.end], blobs)
            _require_shapes(self.operators[step.position], step, types.inputs[step.position], blobs)
            done = step.end
        self._run(self.built.operators[done:], blobs)
        likes = zip(self.sources, types.sources, strict=True)
        return ({blob: self._gradient(blob, like, blobs) for blob, like in likes},)

    def _run(self, operators: Sequence[Operator], blobs: Blobs) -> None:
        for op in operators:
            blobs.update(run(op, self.kernels, blobs))

    def _gradient(self, blob: str, like: jax.ShapeDtypeStruct, blobs: Blobs) -> jax.Array | None:
        known = self.built.known.get(blob)
        # The map falls back on a later version when the one that was passed in has no gradient.
        if known is None or known.version > 0 or not is_float(like):
            return None
        first, *rest = (blobs[value.name] for value in known.values)
        return (sparse_to_dense(first, rest[0], like) if rest else first).astype(like.dtype)


def graph_function(
    operators: Sequence[Operator],
    outputs: str | Sequence[str],
    kernels: Kernels | None,
    makers: Mapping[str, Maker],
    convention: Convention,
    caller: FrameSummary,
) -> Callable[[Mapping[str, Any]], Any]:
    """The function that `GradientRegistry.to_function` describes."""
    dense = dict.fromkeys([outputs] if isinstance(outputs, str) else outputs, False)
    whole = _Graph(operators, dense, kernels, makers, convention)
    reached = {step.position: step.g_output for step in whole.built.steps}
    stages = [
        _stage(op, reached.get(position, []), whole.kernels, makers, convention)
        for position, op in enumerate(operators)
    ]
    place = Line("graph", caller.filename, caller.lineno or 0)
    rule = whole.rule(stages, place)

    def graph(blobs: Mapping[str, Any]) -> Any:
        if not isinstance(blobs, Mapping):
            raise TypeError(
                f"blobs must be a dict of arrays with the keys {whole.sources}, not "
                f"{type(blobs).__name__}."
            )
        if missing := [blob for blob in whole.sources if blob not in blobs]:
            raise ValueError(
                f"blobs lacks {missing}, which the graph reads. Add an array for each."
            )
        results = rule({blob: jnp.asarray(blobs[blob]) for blob in whole.sources})
        return results[outputs] if isinstance(outputs, str) else results

    return graph


def _stage(
    op: Operator,
    g_output: Sequence[Values | None],
    kernels: Kernels,
    makers: Mapping[str, Maker],
    convention: Convention,
) -> Stage:
    """Run `op` under a rule of its own, for those outputs that have a gradient in the graph."""
    plain = partial(run, op, kernels)
    outputs = {blob: len(g) > 1 for blob, g in zip(op.outputs, g_output, strict=False) if g}
    if not outputs or not op.inputs:
        return plain
    maker = defined_at(makers[op.type])
    alone = _Graph([op], outputs, kernels, makers, convention)
    rule = alone.rule([plain], Line(op.type, maker.file, maker.line))

    def stage(blobs: Blobs) -> Blobs:
        others = plain(blobs) if len(outputs) < len(op.outputs) else {}
        return others | rule({blob: blobs[blob] for blob in op.inputs})

    return stage


def _require_shapes(
    op: Operator, step: Step, shapes: Sequence[tuple[int, ...]], blobs: Blobs
) -> None:
    for blob, gradient, shape in zip(op.inputs, step.g_input, shapes, strict=True):
        if gradient is None:
            continue
        if missing := [value.name for value in gradient if value.name not in blobs]:
            raise ValueError(
                f'The maker for {op.type} gives "{missing[0]}" as the gradient of "{blob}", but no '
                "operator writes it. Return the operator that does in gradient_ops."
            )
        *indices, found = (jnp.shape(blobs[value.name]) for value in gradient)
        expected = (*indices[0], *shape[1:]) if indices else shape
        if found != expected:
            raise ValueError(
                f'The gradient of {op} for "{blob}" has shape {found}, not {expected}. Mend the '
                f"maker for {op.type} or its gradient kernels."
            )


def _seed(blob: str, sparse: bool, versions: Versions) -> Gradient:
    """A name for the incoming gradient of `blob` that no forward blob has."""
    name = f"{blob}_seed"
    while name in versions.final or f"{name}_rows" in versions.final:
        name += "_"
    return GradientSlice(f"{name}_rows", name) if sparse else name
