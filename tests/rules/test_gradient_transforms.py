"""multiply_gradients, clip_gradient_norms, transform_gradients and row-sparse gradients."""

import json
import runpy
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import DictKey
from libraries import require_imports_of

from jgradcheck import (
    IndexedSlices,
    clip_gradient_norms,
    densify,
    multiply_gradients,
    transform_gradients,
)
from jgradcheck.testing import assert_trees_close

G = np.float32([1, 2, 3])
SCALED = np.float32([3.7, 7.4, 11.1])
DATA = Path(__file__).parents[1] / "data"
RECORDED = json.loads((DATA / "slim_golden.json").read_text())["entries"]


@dataclass(eq=False)
class Variable:
    name: str
    value: object = None


def clip(grad, max_norm):
    return clip_gradient_norms([(grad, "w")], max_norm)[0][0]


@pytest.mark.parametrize("by_name", [False, True])
def test_s1_dense_gradient_is_multiplied(by_name):
    variable, other = Variable("w"), Variable("b")
    pairs = [(G, variable), (G, other)]
    (grad, same), untouched = multiply_gradients(pairs, {"w" if by_name else variable: 3.7})
    assert_trees_close(grad, SCALED)
    assert same is variable
    assert untouched[0] is G and untouched[1] is other
    assert pairs[0][0] is G and G.tolist() == [1, 2, 3]


def test_the_variable_outranks_its_name():
    variable = Variable("w")
    assert_trees_close(multiply_gradients([(G, variable)], {"w": 5, variable: 2})[0][0], 2 * G)


def test_an_unhashable_variable_is_found_by_name():
    variable = namedtuple("Parameter", "name value")("w", jnp.ones(3))
    assert_trees_close(multiply_gradients([(G, variable)], {"w": 3.7})[0][0], SCALED)


def test_s2_slices_change_only_their_values():
    slices, variable = IndexedSlices(G, np.arange(3), [3]), Variable("w", np.zeros((1, 3)))
    ((grad, same),) = multiply_gradients([(slices, variable)], {variable: 3.7})
    assert_trees_close(grad.values, SCALED)
    assert grad.indices is slices.indices and grad.dense_shape == (3,) and same is variable


def test_s3_multiplier_may_be_traced():
    @jax.jit
    def step(flag):
        return multiply_gradients([(G, "w")], {"w": jnp.where(flag, 3.7, 1.0)})[0][0]

    assert_trees_close([step(True), step(False)], [SCALED, G])


@pytest.mark.parametrize(
    ("pairs", "multipliers", "error", "message"),
    [
        pytest.param((None, "w"), {"w": 3.7}, ValueError, "must be a list", id="S4-bare-pair"),
        pytest.param([(None, "w")], {"w": 3.7}, ValueError, "that is None", id="S4-none"),
        pytest.param([(G, "w")], 3, ValueError, "must be a dict", id="S5-number"),
        pytest.param([(G, "w")], {}, ValueError, "is empty", id="S5-empty"),
        ([(G, "w")], None, ValueError, "is empty"),
        ([(G, "w")], G, ValueError, "must be a dict"),
        ([G], {"w": 2}, ValueError, r"grads_and_vars\[0\].*pair"),
        ([(G, jnp.ones(3))], {"w": 2}, TypeError, "name or a path"),
        ([(G, "w")], {"w": np.ones((2, 3))}, ValueError, r"broadcasts to .* \(3,\)"),
        ([(G, "w")], {"w": "2"}, ValueError, "must be a number"),
        ([(G, "w")], {"w": None}, ValueError, "must be a number"),
        ([(np.arange(3), "w")], {"w": 0.5}, TypeError, "floating-point"),
    ],
)
def test_multiply_refuses_misuse(pairs, multipliers, error, message):
    with pytest.raises(error, match=message):
        multiply_gradients(pairs, multipliers)


@pytest.mark.parametrize(
    ("grad", "max_norm", "expected"),
    [
        pytest.param(G, 1, G / 14**0.5, id="S6-dense"),
        pytest.param(
            IndexedSlices(G, np.array([0, 1, 4]), [3]),
            1,
            IndexedSlices(G / 14**0.5, np.array([0, 1, 4]), [3]),
            id="S6-slices",
        ),
        pytest.param(None, 1, None, id="S6-none"),
        pytest.param(
            IndexedSlices(np.float32([[3, 0], [4, 0], [0, 12]]), np.array([1, 1, 3]), (4, 2)),
            6.5,
            IndexedSlices(np.float32([[1.5, 0], [2, 0], [0, 6]]), np.array([1, 1, 3]), (4, 2)),
            id="S7",
        ),
        pytest.param(np.complex64([3, 4j]), 1, np.complex64([0.6, 0.8j]), id="complex"),
        pytest.param(np.zeros((0, 3), "f4"), 1, np.zeros((0, 3)), id="empty"),
        pytest.param(np.zeros(2, "f4"), 1, np.zeros(2), id="zero"),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_clipping(grad, max_norm, expected, transform):
    assert_trees_close(transform(clip)(grad, max_norm), expected)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float16", 1e4), ("bfloat16", 1e30), ("float32", 8e37), ("float32", 1e-30)]
)
def test_clipping_survives_squares_that_leave_the_dtype(dtype, size):
    limit = min(1.0, size)
    clipped = jax.jit(clip)(jnp.asarray([3 * size, 4 * size], dtype), limit)
    assert clipped.dtype == dtype
    eps = float(jnp.finfo(dtype).eps)
    assert_trees_close(clipped, np.array([0.6, 0.8]) * limit, rtol=2 * eps, atol=0)


def test_a_nan_spreads_to_its_own_gradient_only():
    result = transform_gradients({"bad": np.float32([1, np.nan]), "good": G}, clip_norm=10)
    assert np.isnan(result["bad"]).all()
    np.testing.assert_array_equal(result["good"], G)


@pytest.mark.parametrize(("point", "limit"), [(0 * G, 1.0), (G, 0.0)])
def test_an_unclipped_gradient_has_the_identity_for_its_derivative(point, limit):
    jacobian = jax.jit(jax.jacrev(lambda g: transform_gradients(g, clip_norm=limit)))(point)
    assert_trees_close(jacobian, np.eye(3))


@pytest.mark.parametrize("seed", range(20))
def test_clipping_keeps_the_direction_and_bounds_the_norm(seed):
    rng = np.random.default_rng(seed)
    grad = np.float32(rng.normal(size=(4, 3)) * 10 ** rng.uniform(-12, 12))
    limit = 10 ** rng.uniform(-12, 12)
    expected = grad * min(1, limit / np.linalg.norm(np.float64(grad)))
    assert_trees_close(clip(grad, limit), expected, atol=0)


@pytest.mark.parametrize(
    ("max_norm", "error"),
    [(0, ValueError), (-1.0, ValueError), (np.nan, ValueError), (G, TypeError), (None, TypeError)],
)
def test_clip_refuses_a_bad_norm(max_norm, error):
    with pytest.raises(error, match="max_norm"):
        clip(G, max_norm)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"multipliers": {"w": 10}, "clip_norm": 1}, [0.6, 0.8]),
        ({}, [0.3, 0.4]),
        ({"multipliers": {}, "clip_norm": 0}, [0.3, 0.4]),
    ],
)
def test_s8_multiplication_comes_before_clipping(options, expected):
    result = jax.jit(transform_gradients)({"w": np.float32([0.3, 0.4])}, **options)
    assert_trees_close(result, {"w": np.array(expected)})


@pytest.mark.parametrize(
    "key",
    ["dense/bias", "['dense']['bias']", ("dense", "bias"), (DictKey("dense"), DictKey("bias"))],
)
def test_the_longest_path_wins_in_any_spelling(key):
    grads = {"dense": {"bias": G, "kernel": G, "frozen": None}, "dense2": [G]}
    expected = {"dense": {"bias": 3 * G, "kernel": 2 * G, "frozen": None}, "dense2": [G]}
    assert_trees_close(transform_gradients(grads, multipliers={"dense": 2, key: 3}), expected)


def test_paths_reach_attributes_and_positions():
    Model = namedtuple("Model", "layers")
    result = transform_gradients(Model([G, G]), multipliers={"layers/1": 2, ("layers", 0): 3})
    assert_trees_close(result, Model([3 * G, 2 * G]))


def test_a_misspelt_path_warns():
    with pytest.warns(UserWarning, match=r"\['dense/bais'\].*'dense/bias'") as caught:
        result = transform_gradients({"dense": {"bias": G}}, multipliers={"dense/bais": 2})
    assert caught[0].filename == __file__
    assert result["dense"]["bias"] is G


def test_naming_an_absent_gradient_is_refused():
    with pytest.raises(ValueError, match="is None"):
        transform_gradients({"w": None}, multipliers={"w": 2})


def test_dtypes_are_kept_and_integer_parameters_are_skipped():
    params = {"m": {"w": jnp.ones(2, jnp.bfloat16), "n": jnp.arange(2)}}
    grads = jax.grad(lambda p: p["m"]["w"].sum(), allow_int=True)(params)
    result = transform_gradients(grads, multipliers={"m": jnp.float32(2)}, clip_norm=jnp.float32(9))
    assert result["m"]["n"] is grads["m"]["n"]
    assert result["m"]["w"].dtype == jnp.bfloat16 and result["m"]["w"].tolist() == [2, 2]


def decoded(value):
    if value is None:
        return None
    if "indices" in value:
        indices = np.array(value["indices"])
        return IndexedSlices(decoded(value["values"]), indices, value["dense_shape"])
    return np.array(value["data"], value["dtype"]).reshape(value["shape"])


@pytest.mark.parametrize("entry", RECORDED, ids=lambda entry: entry["id"])
def test_results_agree_with_tf_slim(entry):
    inputs, outputs = entry["inputs"], entry["outputs"]
    grads = {name: decoded(grad) for name, grad in inputs["grads"].items()}

    def run():
        if entry["api"] == "multiply_then_clip":
            return transform_gradients(
                grads, multipliers=inputs["multipliers"], clip_norm=inputs["max_norm"]
            )
        pairs = [(grad, name) for name, grad in grads.items()]
        if entry["api"] == "multiply_gradients":
            return {name: g for g, name in multiply_gradients(pairs, inputs["multipliers"])}
        return {name: g for g, name in clip_gradient_norms(pairs, inputs["max_norm"])}

    if "raises" in outputs:
        with pytest.raises(ValueError):
            run()
        return
    result, expected = run(), {name: decoded(grad) for name, grad in outputs["grads"].items()}
    assert_trees_close(result, expected, atol=0)
    assert [a.dtype for a in jax.tree.leaves(result)] == [
        b.dtype for b in jax.tree.leaves(expected)
    ]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("batch", [(), (9,), (3, 3)])
def test_densified_rows_are_the_gradient_of_a_lookup(seed, batch):
    rng = np.random.default_rng(seed)
    table, ids = jnp.zeros((4, 2)), rng.integers(4, size=batch)
    rows = np.float32(rng.normal(size=(*batch, 2)))
    (expected,) = jax.vjp(lambda t: t[ids], table)[1](rows)
    assert_trees_close(densify(IndexedSlices(rows, ids, table.shape)), expected)
    assert_trees_close(jax.jit(densify)(IndexedSlices(rows, ids, None), table), expected)


def test_densify_maps_over_a_tree_and_like_overrides_the_shape():
    grads = {"rows": IndexedSlices(G, np.array([0, 4, 0]), [3]), "dense": G, "absent": None}
    result = densify(grads, {"rows": np.zeros(5), "dense": G, "absent": G})
    assert result["rows"].tolist() == [4, 0, 0, 0, 2]
    assert result["dense"] is G and result["absent"] is None


@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_out_of_range_is_refused_or_under_jit_dropped(row):
    slices = IndexedSlices(G, np.array([0, 1, row]), [3])
    with pytest.raises(ValueError, match=rf"\[0, 3\), but holds {row}"):
        densify(slices)
    assert jax.jit(densify)(slices).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("indices", "shape", "error", "message"),
    [
        ([0, 1, 2], None, ValueError, "pass `like`"),
        ([0, 1, 2], (3, 2), ValueError, r"must have shape \(3, 2\)"),
        ([0.0, 1.0, 2.0], (3,), TypeError, "must be integers"),
        ([0, 1, 2], 3, TypeError, "dense_shape"),
    ],
)
def test_densify_refuses_slices_that_do_not_fit(indices, shape, error, message):
    with pytest.raises(error, match=message):
        densify(IndexedSlices(G, np.array(indices), shape))


def test_the_optax_example_learns(capsys):
    example = Path(__file__).parents[2] / "examples" / "optax_transforms.py"
    require_imports_of(example.read_text())
    runpy.run_path(str(example), run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 100
