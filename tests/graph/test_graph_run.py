"""Running a built backward pass, and checking its makers numerically."""

import collections
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graph_notation import direct, ops, registry_with, use_input, use_output

from jgradcheck.graph import create_operator

KERNELS = {
    "Scale": lambda x, by=1.5: by * x,
    "ScaleGradient": lambda g, by=1.5: by * g,
    "Tanh": jnp.tanh,
    "TanhGradient": lambda y, g: g * (1 - y**2),
    "Sin": jnp.sin,
    "SinGradient": lambda x, g: g * jnp.cos(x),
    "Mix": lambda a, b: (a + 2 * b, 3 * a - b),
    "MixGradient": lambda g, h: (g + 3 * h, 2 * g - h),
}
PLAIN = KERNELS | {
    "Add": jnp.add,
    "Sub": jnp.subtract,
    "Mul": jnp.multiply,
    "Negative": jnp.negative,
    "StopGradient": jax.lax.stop_gradient,
}
X = np.array([0.3, -0.7, 1.1], np.float32)
W = np.array([0.9, 0.4, -0.6], np.float32)


def mix(op, g_output):
    zeros = [f"{blob}_zeros" for blob in op.outputs]
    fills = [
        create_operator("ConstantFill", blob, name)
        for blob, name, g in zip(op.outputs, zeros, g_output, strict=True)
        if g is None
    ]
    made, g_input = direct(op, [g or name for g, name in zip(g_output, zeros, strict=True)])
    return [*fills, made], g_input


def registry(**makers):
    return registry_with(
        **({"Scale": direct, "Tanh": use_output, "Sin": use_input, "Mix": mix} | makers)
    )


def function(text, outputs="out", kernels=(), **makers):
    return registry(**makers).to_function(ops(text), outputs, KERNELS | dict(kernels))


def gradient(fn, blobs):
    return jax.grad(lambda b: sum(y.sum() for y in jax.tree.leaves(fn(b))), allow_int=True)(blobs)


def interpret(operators, blobs):
    blobs = dict(blobs)
    for op in operators:
        results = PLAIN[op.type](*(blobs[name] for name in op.inputs))
        blobs.update(zip(op.outputs, jax.tree.leaves(results), strict=True))
    return blobs


def random_graph(rng):
    """Forks, repeated reads, stops, and writes in place or over another blob."""
    blobs, graph = ["a", "b"], []
    for count in range(rng.randint(3, 9)):
        kind = rng.choice(
            [kind for kind in PLAIN if not kind.endswith("Gradient")] + ["StopGradient"]
        )
        inputs = rng.choices(blobs[-4:], k=2 if kind in {"Add", "Sub", "Mul", "Mix"} else 1)
        output = rng.choices([f"h{count}", rng.choice(inputs), rng.choice(blobs)], [5, 4, 1])[0]
        if kind == "Sin" and output in inputs:  # Wrong by construction, and tested below.
            output = f"h{count}"
        outputs = [output, f"k{count}"] if kind == "Mix" else [output]
        graph.append(create_operator(kind, inputs, outputs))
        blobs = [blob for blob in blobs if blob not in outputs] + outputs
        if kind == "StopGradient":
            graph.append(create_operator("Add", [output, rng.choice(blobs)], f"s{count}"))
            blobs.append(f"s{count}")
    written = sorted({blob for op in graph for blob in op.outputs})
    return graph, [blobs[-1], *rng.sample(written, k=min(len(written), rng.randint(0, 2)))]


@pytest.mark.parametrize("accumulate", ["in-place", "split-all"])
def test_random_graphs_agree_with_jax(accumulate):
    seen = collections.Counter()
    for seed in range(600):
        rng = random.Random(f"{accumulate}{seed}")
        graph, outputs = random_graph(rng)
        try:
            fn = registry().to_function(graph, outputs, KERNELS, accumulate=accumulate)
        except RuntimeError as error:
            assert "overwrit" in str(error)
            continue

        def plain(blobs, graph=graph, outputs=outputs):
            results = interpret(graph, blobs)
            return {blob: results[blob] for blob in outputs}

        point = {"a": jnp.asarray(X), "b": jnp.asarray(W)}
        cotangents = {blob: jnp.asarray(X + rng.random()) for blob in outputs}
        (y, pullback), (expected, plain_pullback) = jax.vjp(fn, point), jax.vjp(plain, point)
        jax.tree.map(
            lambda a, b, seed=seed: np.testing.assert_allclose(a, b, 1e-4, 1e-5, err_msg=str(seed)),
            (fn(point), y, pullback(cotangents)),
            (expected, expected, plain_pullback(cotangents)),
        )
        backward, _ = registry().backward_pass(graph, {y: f"g_{y}" for y in outputs})
        seen["forks"] += any(op.type == "Sum" for op in backward)
        seen["clashes"] += any("renamed" in str(op) for op in backward)
        seen["in place"] += any(set(op.inputs) & set(op.outputs) for op in graph)
        seen["stops"] += any(op.type == "StopGradient" for op in graph)
    assert min(seen.values()) >= 5, seen


@pytest.mark.parametrize(
    "text, ys, expected",
    [
        ("Mul(x, two) -> m1; Mul(m1, three) -> m2", ["m2", "m1"], 8),
        ("Mul(x, two) -> m1; Mul(x, three) -> m2; Sub(m1, one) -> s", ["m2", "s"], 5),
    ],
    ids=["C26", "C27"],
)
def test_several_results(text, ys, expected):
    blobs = {"x": 1.0, "one": 1.0, "two": 2.0, "three": 3.0}
    assert gradient(function(text, ys), blobs)["x"] == expected


@pytest.mark.parametrize("first", ["", "EnsureDense(w) -> w;"])
def test_sparse_gradients_add_repeated_rows(first):
    fn = function(first + "Gather(w, i) -> a; Gather(w, j) -> b; Mul(a, b) -> out")
    w, i, j = jnp.arange(8.0).reshape(4, 2), jnp.array([0, 0, -1]), jnp.array([3, 0, 1])
    found = jax.jit(lambda w: gradient(fn, {"w": w, "i": i, "j": j})["w"])(w)
    np.testing.assert_allclose(found, jax.grad(lambda w: (w[i] * w[j]).sum())(w))


def test_function_composes_with_jit_vmap_and_grad():
    fn = function("Scale(x, by=2) -> x; Print(x) -> ; Sin(x) -> out")
    second = jax.jit(jax.vmap(jax.grad(jax.grad(lambda x: fn({"x": x})))))(X)
    np.testing.assert_allclose(second, -4 * np.sin(2 * X), rtol=1e-5)


def test_the_built_pass_is_what_runs():
    fn = function("Tanh(x) -> out", kernels={"TanhGradient": lambda y, g: 7 * g})
    np.testing.assert_array_equal(gradient(fn, {"x": X})["x"], [7, 7, 7])


def test_gradient_of_a_later_version_is_not_the_inputs():
    fn = function("StopGradient(x) -> h; Scale(w) -> x; Add(x, h) -> out")
    np.testing.assert_array_equal(gradient(fn, {"x": X, "w": W})["x"], [0, 0, 0])


def differentiating(text, kernels=(), **makers):
    return lambda: gradient(function(text, "out", kernels, **makers), {"x": X, "w": W[:1]})


MISUSE = [
    (
        ValueError,
        "nothing for Tanh, TanhGradient",
        lambda: registry().to_function(ops("Tanh(x) -> y"), "y"),
    ),
    (TypeError, "kernels must", lambda: function("Tanh(x) -> out", kernels={"Tanh": 1})),
    (ValueError, 'outputs names "out"', lambda: function("Tanh(x) -> y")),
    (ValueError, "outputs is empty", lambda: function("Tanh(x) -> y", [])),
    (TypeError, "blobs must be a dict", lambda: function("Tanh(x) -> out")(X)),
    (ValueError, r"blobs lacks \['x'\]", lambda: function("Tanh(x) -> out")({"y": X})),
    (ValueError, r"(?s)do not broadcast.*While running Add", differentiating("Add(x, w) -> out")),
    (ValueError, "returned 2 array", differentiating("Tanh(x) -> out", {"Tanh": lambda x: (x, x)})),
    (
        ValueError,
        r"Sin.* has shape \(\), not \(3,\)",
        differentiating("Tanh(x) -> h; Sin(h) -> out", {"SinGradient": lambda x, g: g.sum()}),
    ),
    (
        ValueError,
        'maker for Sin gives "x_grad"',
        differentiating("Sin(x) -> out", Sin=lambda op, g: (None, ["x_grad"])),
    ),
]


@pytest.mark.parametrize("error, message, call", MISUSE)
def test_misuse_is_explained(error, message, call):
    with pytest.raises(error, match=message):
        call()
