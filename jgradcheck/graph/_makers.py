"""The gradient makers that every registry starts with."""

from collections.abc import Sequence
from typing import Any

from jgradcheck.graph._operator import Gradient, GradientSlice, Maker, Operator, create_operator

Made = tuple[list[Operator], list[Gradient | None]]


def _no_gradient(op: Operator, g_output: list[Gradient]) -> Made:
    return [], [None] * len(op.inputs)


def _pass_through(op: Operator, g_output: list[Gradient]) -> Made:
    _require_arity(op, inputs=len(op.inputs))
    return [], [g_output[0]] * len(op.inputs)


def _negative(op: Operator, g_output: list[Gradient]) -> Made:
    (x,) = _require_arity(op, inputs=1)
    return [_like(op, "Negative", _dense(op, g_output), f"{x}_grad")], [f"{x}_grad"]


def _sub(op: Operator, g_output: list[Gradient]) -> Made:
    _, b = _require_arity(op, inputs=2)
    g = _dense(op, g_output)
    return [_like(op, "Negative", g, f"{b}_grad")], [g, f"{b}_grad"]


def _mul(op: Operator, g_output: list[Gradient]) -> Made:
    a, b = _require_arity(op, inputs=2)
    _require_intact(op, a, b)
    g = _dense(op, g_output)
    products = [_like(op, "Mul", [g, b], f"{a}_grad"), _like(op, "Mul", [g, a], f"{b}_grad")]
    return products, [f"{a}_grad", f"{b}_grad"]


def _gather(op: Operator, g_output: list[Gradient]) -> Made:
    _, indices = _require_arity(op, inputs=2)
    _require_intact(op, indices)
    return [], [GradientSlice(indices, _dense(op, g_output)), None]


def _ensure_dense(op: Operator, g_output: list[Gradient]) -> Made:
    (x,), g = _require_arity(op, inputs=1), g_output[0]
    if isinstance(g, str):
        return [], [g]
    return [_like(op, "SparseToDense", [g.indices, g.values, x], f"{x}_grad")], [f"{x}_grad"]


def _zero_gradient(op: Operator, g_output: list[Gradient]) -> Made:
    (x,) = _require_arity(op, inputs=1, outputs=0)
    return [_like(op, "ConstantFill", x, f"{x}_grad", value=0.0)], [f"{x}_grad"]


def _like(op: Operator, kind: str, inputs: Sequence[str], output: str, **extra: Any) -> Operator:
    return create_operator(kind, inputs, output, device_option=op.device_option, **extra)


def _require_arity(op: Operator, *, inputs: int, outputs: int = 1) -> tuple[str, ...]:
    if (len(op.inputs), len(op.outputs)) != (inputs, outputs):
        raise ValueError(f"{op} must have {inputs} input(s) and {outputs} output(s).")
    return op.inputs


def _require_intact(op: Operator, *needed: str) -> None:
    # The builder cannot see this: it takes a name that is both input and output for the output.
    if op.outputs[0] in needed:
        raise RuntimeError(
            f'The gradient of {op} needs input "{op.outputs[0]}", which the operator itself '
            "overwrites. Let it write a new blob."
        )


def _dense(op: Operator, g_output: list[Gradient]) -> str:
    if not isinstance(g_output[0], str):
        raise RuntimeError(
            f'{op} needs a dense gradient for "{op.outputs[0]}" but receives a sparse one. Put '
            "an EnsureDense after it."
        )
    return g_output[0]


BUILT_IN_MAKERS: dict[str, Maker] = {
    "Add": _pass_through,
    "ConstantFill": _no_gradient,
    "EnsureDense": _ensure_dense,
    "Gather": _gather,
    "Mul": _mul,
    "Negative": _negative,
    "StopGradient": _no_gradient,
    "Sub": _sub,
    "Sum": _pass_through,
    "ZeroGradient": _zero_gradient,
}
