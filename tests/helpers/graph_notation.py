"""Graphs written as text, and makers for operator types that read different things."""

import re

from jgradcheck.graph import GradientRegistry, create_operator


def ops(text, device=None):
    """Parse `Mul(a, b) -> c; ConstantFill(c, value=1.0) -> d`."""
    result = []
    for kind, reads, writes in re.findall(r"(\w+)\((.*?)\)\s*->([^;]*)", text):
        names = [name for name in re.findall(r"[\w=.]+", reads) if "=" not in name]
        arguments = {key: float(value) for key, value in re.findall(r"(\w+)=([\d.]+)", reads)}
        outputs = re.findall(r"\w+", writes)
        result.append(create_operator(kind, names, outputs, device_option=device, **arguments))
    return result


def reading(what):
    """A maker of one `<type>Gradient` operator, which reads `what(op)` and then the gradients."""

    def maker(op, g_output):
        for blob, gradient in zip(op.outputs, g_output, strict=True):
            if gradient is None:
                raise RuntimeError(f"{blob} has no gradient")
        g_input = [f"{blob}_grad" for blob in op.inputs]
        reads = [*what(op), *g_output]
        kind, arguments = f"{op.type}Gradient", dict(op.arguments)
        made = create_operator(kind, reads, g_input, device_option=op.device_option, **arguments)
        return made, g_input

    return maker


direct = reading(lambda op: ())
use_output = reading(lambda op: op.outputs)
use_input = reading(lambda op: op.inputs)


def registry_with(**makers):
    registry = GradientRegistry()
    for kind, maker in makers.items():
        registry.register(kind)(maker)
    return registry
