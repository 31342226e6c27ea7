"""`check` verifies the makers and kernels of a graph, and names the operator that is wrong."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest
from graph_notation import direct, ops, registry_with, use_input, use_output

import jgradcheck
from jgradcheck.graph import GradientSlice, create_operator

KERNELS = {
    "Scale": lambda x: 1.5 * x,
    "ScaleGradient": lambda g: 1.5 * g,
    "Tanh": jnp.tanh,
    "TanhGradient": lambda y, g: g * (1 - y**2),
    "Sin": jnp.sin,
    "SinGradient": lambda x, g: g * jnp.cos(x),
}
BLOBS = {
    "x": np.array([0.3, -0.7, 1.1], np.float32),
    "w": np.array([0.9, 0.4, -0.6], np.float32),
    "i": np.array([2, 0, 2]),
}
GRAPH = """Scale(x) -> h; Tanh(h) -> h; Sin(h) -> s; Mul(s, w) -> m; Sub(m, h) -> d;
    EnsureDense(d) -> d; Gather(d, i) -> out"""


def check(text, kernels=(), **makers):
    registry = registry_with(**({"Scale": direct, "Tanh": use_output, "Sin": use_input} | makers))
    return jgradcheck.check(registry.to_function(ops(text), "out", KERNELS | dict(kernels)), BLOBS)


def blamed(report):
    assert report.verdict == "fail", report
    return [culprit.name for culprit in report.culprits]


def test_sound_graph_passes():
    report = check(GRAPH)
    assert report.ok, report
    assert {leaf.path for leaf in report.leaves} == {"blobs['x']", "blobs['w']"}


def test_wrong_gradient_kernel_is_named():
    assert blamed(check(GRAPH, {"TanhGradient": lambda y, g: g * (1 - y)})) == ["Tanh"]


def test_wrong_maker_is_named_with_its_line():
    def forgets_the_sign(op, g_output):
        return None, [g_output[0], g_output[0]]

    report = check(GRAPH, Sub=forgets_the_sign)
    assert blamed(report) == ["Sub"]
    (culprit,) = report.culprits
    assert (culprit.file, culprit.line) == (__file__, inspect.getsourcelines(forgets_the_sign)[1])


def test_wrong_sparse_maker_is_named():
    def negated(op, g_output):
        rows = create_operator("Negative", g_output, "rows")
        return rows, [GradientSlice(op.inputs[1], "rows"), None]

    assert blamed(check(GRAPH, Gather=negated)) == ["Gather"]


@pytest.mark.parametrize("output", ["s", "h"])
def test_in_place_operator_that_needs_its_input_is_caught(output):
    report = check(f"Scale(x) -> h; Sin(h) -> {output}; Tanh({output}) -> out")
    assert report.ok if output == "s" else blamed(report) == ["Sin"]


def test_output_without_a_gradient_is_not_held_against_its_operator():
    def first_only(op, g_output):
        return create_operator("ScaleGradient", g_output[0], "x_grad"), ["x_grad"]

    kernels = {"Pair": lambda x: (1.5 * x, x**2), "TanhGradient": lambda y, g: g}
    assert blamed(check("Pair(x) -> h, aux; Tanh(h) -> out", kernels, Pair=first_only)) == ["Tanh"]


def test_stop_is_named_and_does_not_hide_a_wrong_kernel():
    text = "StopGradient(x) -> x; Mul(x, w) -> h; Tanh(h) -> out"
    report = check(text, {"TanhGradient": lambda y, g: g})
    assert sorted(blamed(report)) == ["StopGradient", "Tanh"]
