"""`compute_gradient` and `compute_gradient_error`: recorded results, and the rest of the API."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import normal, on_host, scaled, sine, tampered, with_slope

from jgradcheck import compute_gradient, compute_gradient_error
from jgradcheck._runtime.x64 import enable_x64

DATA = Path(__file__).parents[1] / "data"
RECORDED = json.loads((DATA / "jacobian_golden.json").read_text())["entries"]
FUNCTIONS = {
    "real_3_to_2": lambda x: jnp.stack([x[0] * x[1] + x[2] ** 3, jnp.sin(x[0]) + 5 * x[2]]),
    "real_matrix_row_major": lambda x: x[:, 1:].T ** 3,
    "cube_explicit_delta": lambda x: x**3,
    "scalar": lambda x: x**3,
    "two_inputs": lambda a, b: a @ (b * b),
    "complex_to_complex": lambda z: jnp.stack(
        [z[0] * z[1], (2 + 3j) * z[0].conj(), z[1] ** 2 + 1j * z[0]]
    ),
    "complex_scalar_mul": lambda z: (5 + 7j) * z,
    "complex_to_real": lambda z: jnp.stack(
        [z[0].real ** 2 + z[0].imag ** 2, (z[0] * z[1]).imag, 3 * z[1].real - 7 * z[1].imag]
    ),
    "real_to_complex": lambda x: jnp.stack([x[0] * x[1] + 3j * x[2], x[2] ** 2 - 1j * x[0]]),
    "empty_identity": lambda x: x,
    "empty_input_nonempty_output": lambda x: x.sum(0),
    "nonempty_input_empty_output": lambda x: x[:0],
    "empty_wrong_shape": tampered(lambda x: x, jnp.transpose),
    "empty_nonzero_gradient": tampered(lambda x: x[:0], jnp.ones_like),
    "wrong_rule": scaled(jnp.square, 1.5),
    "gather_duplicates": lambda x: x[np.array([2, 0, 2])],
    "gather_duplicates_summed": lambda x: x[np.array([2, 0, 2])].sum(0),
    "unused_input": lambda a, b: 2 * a,
    "integer_input": lambda x: x.astype(np.float32),
    "square_float32": lambda x: x * x,
    "square_float16": lambda x: x * x,
    "square_bfloat16": lambda x: x * x,
    "mixed_dtype": lambda x: x.astype(np.float64) * 3,
    "default_init": lambda x: x * x,
}


def array(record):
    data = record["data"] if "data" in record else np.add(record["re"], 1j * np.array(record["im"]))
    return np.array(data, jnp.dtype(record["dtype"])).reshape(record["shape"])


def replay(entry):
    """The function, its inputs, `delta` and the layout of a recorded call."""
    version, name = entry["id"].split("_", 1)
    xs = [array(x) for x in entry["xs"]]
    if name == "default_init":
        xs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs]
    delta, layout = {"v1": (1e-3, "xy"), "v2": (1 / 1024, "yx")}[version]
    return FUNCTIONS[name], xs, entry["delta"] or delta, layout


def recorded(keep):
    entries = [entry for entry in RECORDED if keep(entry)]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["id"])


def is_double(entry):
    return entry["xs"][0]["dtype"] in ("float64", "complex128")


@recorded(lambda entry: "raises" not in entry)
@enable_x64(True)
def test_jacobians_agree_with_tensorflow(entry):
    fn, xs, delta, layout = replay(entry)
    pairs = compute_gradient(fn, xs, delta=delta, layout=layout)
    assert len(pairs) == len(xs)
    for (theoretical, numerical), *theirs in zip(
        pairs, entry["theoretical"], entry["numerical"], strict=True
    ):
        exact, measured = map(array, theirs)
        assert theoretical.shape == numerical.shape == exact.shape
        assert theoretical.dtype == numerical.dtype == exact.dtype
        np.testing.assert_allclose(theoretical.astype(float), exact.astype(float), 0, 1e-12)
        # In narrower dtypes TensorFlow's differences are noise, and ours are the derivative.
        expected = measured if is_double(entry) else exact
        np.testing.assert_allclose(numerical.astype(float), expected.astype(float), 0, 1e-9)
    if "max_error" in entry and is_double(entry):
        error = compute_gradient_error(fn, xs, delta=delta)
        assert error == pytest.approx(entry["max_error"], rel=0, abs=1e-9)


@recorded(lambda entry: entry.get("raises") == "ValueError")
@pytest.mark.parametrize("checker", [compute_gradient, compute_gradient_error])
@enable_x64(True)
def test_faulty_empty_gradients_raise_tensorflows_errors(entry, checker):
    fn, xs, _, _ = replay(entry)
    with pytest.raises(ValueError, match=re.escape(entry["message"])):
        checker(fn, xs)


def test_a_wrong_shape_that_is_not_empty_keeps_jaxs_own_error():
    with pytest.raises(ValueError, match="Custom VJP"):
        compute_gradient(tampered(lambda x: x, jnp.transpose), normal(2, 3))


def test_one_array_gives_a_pair_and_a_tuple_gives_a_list():
    x = normal(3)
    pair = compute_gradient(jnp.sum, x)
    (listed,) = compute_gradient(jnp.sum, (x,))
    assert isinstance(pair, tuple) and all(type(j) is np.ndarray for j in pair)
    np.testing.assert_array_equal(pair, listed)


@pytest.mark.parametrize("seed", range(3))
def test_both_jacobians_of_a_complex_linear_map_are_its_interleaved_matrix(seed):
    matrix = np.asarray(normal(2, 3, dtype=np.complex64, seed=seed))
    expected = np.kron(matrix.real, np.eye(2)) + np.kron(matrix.imag, [[0, -1], [1, 0]])
    z = normal(3, dtype=np.complex64, seed=seed)
    for found in compute_gradient(lambda z: matrix @ z, z, layout="yx"):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "complex64"])
def test_a_wrong_rule_shows_in_every_dtype(dtype):
    x, ulp = jax.ShapeDtypeStruct((5,), jnp.dtype(dtype)), float(jnp.finfo(dtype).eps)
    assert compute_gradient_error(sine(), x) < 2 * ulp + 1e-6
    assert compute_gradient_error(sine(1.1), x) > 0.05


def test_a_sample_is_uniform_repeatable_and_new_for_each_input():
    spec = jax.ShapeDtypeStruct((600,), jnp.bfloat16)
    (b, _), (a, _) = compute_gradient(jnp.vdot, [spec, spec])
    assert all(0 <= x.min() < 0.05 and 0.95 < x.max() < 1 for x in (a, b))
    assert (a != b).any()
    np.testing.assert_array_equal(compute_gradient(jnp.vdot, [spec, spec])[0][0], b)


def test_a_nan_in_any_input_makes_the_error_nan():
    def fn(a, b):
        return a + jnp.sqrt(b)

    assert compute_gradient_error(fn, [1.0, 1.0]) < 1e-6
    assert np.isnan(compute_gradient_error(fn, [1.0, 1e-6]))


@pytest.mark.parametrize(
    "op",
    [lambda x: on_host(np.sin, x), lambda x: jnp.sin(x) if x[0] < 100 else x],
    ids=["callback", "untraceable"],
)
def test_functions_that_cannot_be_vmapped_or_traced(op):
    assert compute_gradient_error(with_slope(op, jnp.cos), normal(3)) < 1e-6
    assert compute_gradient_error(with_slope(op, jnp.sin), normal(3)) > 0.1


def test_a_jacobian_too_large_for_memory_is_refused_before_any_call():
    calls = []

    def fn(x):
        jax.debug.callback(lambda: calls.append(1))
        return 2 * x

    with pytest.raises(ValueError, match=r"GiB.*jgradcheck\.check"):
        compute_gradient_error(fn, np.ones(2**22, np.float32))
    assert not calls


@pytest.mark.parametrize(
    ("fn", "x", "options", "error", "words"),
    [
        (jnp.sin, np.arange(2), {}, TypeError, "`x` must be a floating-point"),
        (jnp.add, [1.0, {"a": 1.0}], {}, TypeError, r"`x\[1\]`.*dict"),
        (jnp.sin, jax.ShapeDtypeStruct((2,), np.int32), {}, TypeError, "`x`.*int32"),
        (jnp.sin, [], {}, ValueError, "`x` holds nothing"),
        (3, 1.0, {}, TypeError, "`fn` must be callable"),
        (lambda x: (x, x), 1.0, {}, ValueError, "`fn` must return one"),
        (jnp.argmax, np.ones(2), {}, ValueError, "`fn` returned nothing"),
        (jnp.sin, 1.0, {"delta": 0}, ValueError, "`delta`"),
        (jnp.sin, 1.0, {"delta": None}, TypeError, "`delta`"),
        (jnp.sin, 1.0, {"layout": "ij"}, ValueError, "`layout`"),
    ],
)
def test_bad_arguments_are_named(fn, x, options, error, words):
    with pytest.raises(error, match=words):
        compute_gradient(fn, x, **options)
