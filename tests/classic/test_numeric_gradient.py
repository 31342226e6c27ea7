"""`compute_numeric_gradient`: its contract, and functions that resist widening or autodiff."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from twins import normal, on_host

from jgradcheck import compute_numeric_gradient
from jgradcheck._program.interpreters.widen import Widened
from jgradcheck._runtime import progress as _progress
from jgradcheck._runtime.x64 import enable_x64
from jgradcheck.testing import assert_trees_close


@enable_x64(True)
def test_delta_is_an_absolute_central_step_and_step_skips_entries():
    x = np.arange(1.0, 8.0).reshape(7, 1)
    found = compute_numeric_gradient(lambda x: (x**3).sum(), x, delta=0.5, step=3)
    expected = np.where(np.arange(7)[:, None] % 3 == 0, 3 * x**2 + 0.25, 0.0)
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(x.ravel(), np.arange(1.0, 8.0))


def test_a_pytree_comes_back_with_none_for_what_stays_fixed():
    x = {"w": normal(2, 3), "rest": (2.0, np.array([1, 0]), "sum", np.ones((0, 2), np.float32))}

    def loss(x):
        scale, rows, how, empty = x["rest"]
        return scale * getattr(jnp, how)(x["w"][rows] ** 2) + empty.sum()

    found = compute_numeric_gradient(loss, x)
    rest = (np.sum(x["w"] ** 2), None, None, np.ones((0, 2)))
    assert_trees_close(found, {"w": 4 * x["w"], "rest": rest})
    assert all(type(g) is np.ndarray and g.dtype == np.float32 for g in jax.tree.leaves(found))
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32, np.complex64])
def test_every_dtype_gets_its_gradient_to_the_last_place(dtype):
    x = normal(6, dtype=dtype)
    found = compute_numeric_gradient(lambda x: 1000 + (x * x).real.sum(), x)
    assert found.dtype == dtype
    np.testing.assert_array_almost_equal_nulp(*(np.complex64(g).view("f4") for g in (found, 2 * x)))


def test_step_counts_complex_entries():
    found = compute_numeric_gradient(lambda z: ((1 + 2j) * z).real.sum(), np.zeros(3, "c8"), step=2)
    np.testing.assert_allclose(found, [1 + 2j, 0, 1 + 2j])


def newton_root(x):
    def step(y):
        return (y + x / y) / 2

    return jax.lax.while_loop(lambda y: jnp.abs(y * y - x).max() > 1e-6, step, x).sum()


@pytest.mark.parametrize(
    "fn",
    [
        newton_root,
        lambda x: on_host(np.sqrt, x).sum(),
        lambda x: np.sqrt(np.asarray(x)).sum(),
    ],
    ids=["while", "callback", "numpy"],
)
def test_functions_that_autodiff_refuses(fn):
    x = jnp.array([0.5, 2.0, 3.0])
    with pytest.raises((ValueError, TypeError)):
        jax.grad(fn)(x)
    np.testing.assert_allclose(compute_numeric_gradient(fn, x), 0.5 / np.sqrt(x), rtol=1e-6)


def test_no_rule_is_traced():
    fn = jax.custom_vjp(jnp.sin)
    fn.defvjp(lambda x: pytest.fail("forward rule"), lambda *_: pytest.fail("backward rule"))
    assert compute_numeric_gradient(fn, 1.0) == pytest.approx(np.cos(1.0))


@pytest.mark.parametrize("traceable", [True, False])
def test_a_dropout_mask_is_the_one_that_the_users_dtype_draws(traceable):
    def loss(x):
        kept = jax.random.uniform(jax.random.key(0), x.shape, x.dtype) < 0.5
        return (x * kept).sum() if traceable or x[0] < 100 else 0.0

    x = normal(16)
    assert_trees_close(compute_numeric_gradient(loss, x, delta=0.1), jax.grad(loss)(x), atol=1e-4)


def test_a_step_that_a_narrow_callback_rounds_away_is_reported():
    def loss(x):
        return on_host(np.square, x.astype(jnp.bfloat16)).astype(np.float32).sum()

    with pytest.warns(RuntimeWarning, match="Raise `delta`") as caught:
        compute_numeric_gradient(loss, jnp.array([3.0]))
    assert caught[0].filename == __file__
    assert compute_numeric_gradient(loss, jnp.array([3.0]), delta=0.5) == 6


def test_the_functions_own_errors_come_through():
    def refuse(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        compute_numeric_gradient(refuse, 1.0)
    with pytest.raises(Exception, match="mine"):
        compute_numeric_gradient(lambda x: on_host(refuse, x), jnp.float32(1))


def test_a_closed_over_value_is_never_stale():
    held = {}
    for held["scale"] in (normal(3), normal(3, seed=1)):
        found = compute_numeric_gradient(lambda x: held["scale"] @ x, np.ones(3, np.float32))
        np.testing.assert_allclose(found, held["scale"], rtol=1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("moving", [0, 1], ids=["sharded", "beside"])
def test_sharded_arrays(kind, moving):
    mesh = Mesh(jax.devices("cpu"), "d", axis_types=(kind,))
    operands = [jax.device_put(normal(8, 2), NamedSharding(mesh, PartitionSpec("d"))), normal(2, 3)]

    def loss(x):
        return jnp.sin(x @ operands[1] if moving == 0 else operands[0] @ x).sum()

    x, w = map(np.asarray, operands)
    expected = [np.cos(x @ w) @ w.T, x.T @ np.cos(x @ w)][moving]
    assert_trees_close(compute_numeric_gradient(loss, operands[moving]), expected, atol=1e-5)


def test_a_trace_that_cannot_run_in_float64_runs_in_its_own_dtype(monkeypatch):
    def unsupported(*args):
        raise NotImplementedError("float64")

    monkeypatch.setattr(Widened, "bind", unsupported)
    x = normal(11)
    found = compute_numeric_gradient(lambda x: jnp.sinh(x).sum(), x, delta=1e-2)
    assert_trees_close(found, np.cosh(x), atol=1e-3)


def test_strict_promotion_rules_do_not_cost_precision():
    x = {"z": normal(2, dtype=np.complex64), "w": normal(2, 2)}

    def loss(x):
        return (x["z"].imag @ x["w"]).sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_trees_close(compute_numeric_gradient(loss, x), jax.grad(loss)(x))
        alone = compute_numeric_gradient(lambda w: loss(x | {"w": w}), x["w"])
    assert_trees_close(alone, jax.grad(loss)(x)["w"])


def test_a_long_run_in_a_terminal_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_LONG_SECONDS", 0)
    for terminal in (False, True):
        monkeypatch.setattr("sys.stderr.isatty", lambda terminal=terminal: terminal)
        compute_numeric_gradient(jnp.sin, 1.0)
        assert ("to go" in capsys.readouterr().err) == terminal


def contractions(count):
    """Random einsums of two operands, with batched, summed and free axes in any order."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        batched, summed, left, right = (
            "".join(letters[: rng.integers(3)]) for letters in ("ab", "cd", "ef", "gh")
        )
        groups = batched + summed + left, batched + summed + right, batched + left + right
        yield "{},{}->{}".format(*("".join(rng.permutation(list(g) or [""])) for g in groups))


LENGTHS = dict(zip("abcdefgh", itertools.cycle([2, 3, 2, 1])))


@pytest.mark.parametrize("spec", ["ce,cg->eg", *contractions(8)])
@pytest.mark.parametrize("side", [0, 1])
def test_one_moved_entry_passes_through_any_product(spec, side):
    operands = [normal(*map(LENGTHS.get, axes)) for axes in spec.split("->")[0].split(",")]

    def loss(x):
        y = jnp.einsum(spec, *((operands[0], x) if side else (x, operands[1])))
        y = jnp.atleast_1d(y * jax.nn.sigmoid(y + normal(*y.shape[-1:])))
        return jnp.sin(y @ normal(y.shape[-1], 3)).sum()

    x = operands[side]
    assert_trees_close(compute_numeric_gradient(loss, x), jax.jit(jax.grad(loss))(x), atol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: w * w.T,
        lambda w: w @ w,
        lambda w: jnp.where(w > 0, w, 0.1 * w) @ normal(3, 3) + w,
        lambda w: jax.checkpoint(jax.nn.gelu)(normal(2, 3) @ w) @ w.T,
        lambda w: jnp.tanh(normal(2, 3) @ w @ jnp.array([[np.inf, 1.0], [0.0, 2.0], [0.0, 3.0]])),
    ],
    ids=["transposed", "squared", "residual", "tied", "infinite"],
)
@enable_x64(True)
def test_a_leaf_that_is_used_twice_agrees_with_a_plain_loop(fn):
    loss, w = jax.jit(lambda w: jnp.sin(fn(w)).sum()), np.asarray(normal(3, 3), np.float64)
    moves = 1e-4 * np.eye(9).reshape(9, 3, 3)
    expected = np.reshape([(loss(w + d) - loss(w - d)) / 2e-4 for d in moves], (3, 3))
    assert_trees_close(compute_numeric_gradient(loss, w), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("fn", "x", "options", "error", "words"),
    [
        (jnp.sin, np.ones(2), {}, ValueError, r"`fn` must return one real scalar.*\[2\]"),
        (jnp.sin, 1j, {}, ValueError, "`fn` must return one real scalar.*complex"),
        (jnp.sin, 1, {}, ValueError, "`x` holds nothing"),
        (None, 1.0, {}, TypeError, "`fn` must be callable"),
        (jnp.sin, 1.0, {"delta": -1.0}, ValueError, "`delta`"),
        (jnp.sin, 1.0, {"step": 0}, ValueError, "`step`"),
        (jnp.sin, 1.0, {"step": 1e-3}, TypeError, "`step`"),
    ],
)
def test_bad_arguments_are_named(fn, x, options, error, words):
    with pytest.raises(error, match=words):
        compute_numeric_gradient(fn, x, **options)


def test_a_tracer_is_refused():
    with pytest.raises(TypeError, match="`x` holds a tracer"):
        jax.jit(lambda x: compute_numeric_gradient(jnp.sin, x))(1.0)
