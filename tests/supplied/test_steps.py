"""`grad=` with JAX code: training steps and hand-written backward passes, sound and broken."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from libraries import require
from twins import names, normal, sine

from jgradcheck import Cause, Report, check

PARAMS, X = {"w": normal(3, 2), "b": normal(2)}, normal(8, 3)
WEIGHTS = jnp.array([1.0, 1, 1, 0, 1, 0, 1, 1])


def summed(params, x, weights):
    return weights @ jnp.tanh(x @ params["w"] + params["b"]).sum(1)


def loss(params, x, weights):
    return summed(params, x, weights) / weights.sum()


def judged(grad, params=PARAMS, **options):
    return check(loss, params, X, WEIGHTS, grad=grad, **options)


def scaled(tree, factor):
    return jax.tree.map(lambda g: g * factor, tree)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def accumulated(fn, params, x, weights):
    def add(total, batch):
        return jax.tree.map(jnp.add, total, jax.grad(fn)(params, *batch)), None

    zeros = jax.tree.map(jnp.zeros_like, params)
    return jax.lax.scan(add, zeros, (x.reshape(4, 2, 3), weights.reshape(4, 2)))[0]


def prose(report):
    return " ".join(str(report).split())


@pytest.mark.pinned_only
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mean_of_means(dtype):
    params = cast(PARAMS, dtype)
    sound = judged(lambda p, x, w: scaled(accumulated(summed, p, x, w), 1 / w.sum()), params)
    broken = judged(lambda *args: scaled(accumulated(loss, *args), 1 / 4), params)
    assert (sound.verdict, broken.verdict) == ("pass", "fail")
    assert f"{__file__}:{loss.__code__.co_firstlineno + 1} divides by a count" in prose(broken)


def test_autodiff_that_passes_spares_all_further_differences():
    def too_large(params, x, weights):
        return scaled(accumulated(summed, params, x, weights), 4 / weights.sum())

    plain, report = check(loss, PARAMS, X, WEIGHTS, wrt=0), judged(too_large)
    assert report.evaluations <= plain.evaluations + 3
    assert str(report).startswith("Your gradient `too_large` of `loss` is wrong at params[")
    assert "4 times the true derivative. That is the number of microbatches" in prose(report)
    leaf = report.leaves[0]
    true = float(jax.grad(loss)(PARAMS, X, WEIGHTS)["b"][leaf.index])
    assert (leaf.analytic, leaf.numeric) == pytest.approx((4 * true, true), rel=1e-5)
    assert str(Report.from_json(report.to_json())) == str(report)


@pytest.mark.parametrize(
    ("reduce_bias", "words"),
    [
        (jax.lax.psum, None),
        (jax.lax.pmean, "The number of devices is 4"),
        (lambda g, axis: g, "one device's share"),
    ],
)
def test_a_reduction_over_devices(reduce_bias, words):
    def local(params, x, weights):
        total = jax.lax.psum(weights.sum(), "data")
        g = jax.grad(lambda p: summed(p, x, weights) / total)(params)
        return {"w": jax.lax.psum(g["w"], "data"), "b": reduce_bias(g["b"], "data")}

    mesh, specs = Mesh(jax.devices()[:4], ("data",)), (P(), P("data"), P("data"))
    report = judged(jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False))
    assert report.ok == (words is None)
    if words:
        assert words in prose(report) and "It is right in params['w']." in str(report)
        assert ("share" in str(report)) == ("share" in words)


@pytest.mark.parametrize(("reduce", "verdict"), [(jax.lax.psum, "pass"), (lambda g, _: g, "fail")])
def test_pmap(reduce, verdict):
    def grad(params, x, weights):
        def local(params, x, weights):
            return reduce(jax.grad(summed)(params, x, weights), "data")

        mapped = jax.pmap(local, "data", in_axes=(None, 0, 0))
        copies = mapped(params, x.reshape(4, 2, 3), weights.reshape(4, 2))
        return jax.tree.map(lambda g: g[0] / weights.sum(), copies)

    assert judged(grad).verdict == verdict


def test_replicated_state_is_not_taken_for_a_share_of_the_data():
    def grad(params, x, weights):
        def local(params, state, x, weights):
            mean = jax.lax.pmean(jax.grad(loss)(params, x, weights + 0.5), "data")
            return jax.tree.map(lambda g: g + 0.9 * state, mean)

        mapped = jax.pmap(local, "data", in_axes=(None, 0, 0, 0))
        copies = mapped(params, jnp.zeros(4), x.reshape(4, 2, 3), weights.reshape(4, 2))
        return jax.tree.map(lambda g: g[0], copies)

    text = prose(judged(grad))
    assert "divides by a count" in text and "share" not in text


@pytest.mark.parametrize(("skips", "words"), [(True, "skipping an overflow"), (False, "too large")])
def test_a_loss_scale_that_overflows(skips, words):
    def grad(x):
        g = jax.grad(lambda x: 2.0**20 * jnp.sin(x).astype("f4").sum())(x.astype("f2"))
        return jnp.where(jnp.isfinite(g).all() | (not skips), g.astype("f4") / 2**20, 0)

    assert words in prose(check(lambda x: jnp.sin(x).sum(), normal(3), grad=grad))


@pytest.mark.parametrize("unscales_in", ["float32", "float16"])
def test_a_loss_scale(unscales_in):
    def tiny(*args):
        return 1e-8 * loss(*args)

    def grad(params, x, weights):
        half = jax.grad(lambda p: 2.0**24 * tiny(p, x, weights))(cast(params, "float16"))
        return scaled(scaled(cast(half, unscales_in), 2.0**-12), 2.0**-12)

    report = check(tiny, PARAMS, X, WEIGHTS, grad=grad)
    assert report.ok == (unscales_in == "float32")
    assert report.ok or "flushed to zero in float16" in prose(report)


def test_half_precision_is_allowed_for_the_pass_but_not_for_the_total():
    x = normal(256, 3) + 2

    def fn(w, x):
        return jnp.mean(jnp.sin(8 * (x @ w)) + 8 * x @ w)

    def half_pass(w, x):
        return jax.grad(fn)(w.astype("bfloat16"), x.astype("bfloat16"))

    def half_total(w, x):
        def add(total, row):
            return total + jax.grad(fn)(w, row[None]).astype(total.dtype), None

        return jax.lax.scan(add, jnp.zeros(3, "bfloat16"), x)[0] / len(x)

    assert check(fn, normal(3), x, grad=half_pass).ok
    assert check(fn, normal(3), x, grad=half_total).leaves[0].cause is Cause.LOST_IN_DTYPE


@pytest.mark.parametrize("broken", [False, True])
def test_the_function_that_feeds_only_wrong_leaves_is_named(broken):
    def fn(p):
        return (p["out"] * jnp.tanh(X @ p["w"] + p["b"])).sum()

    def tanh_backward(g, y):
        return g * (1 - (y if broken else y * y))

    def affine_backward(g):
        return X.T @ g, g.sum(0)

    def grad(p):
        y = jnp.tanh(X @ p["w"] + p["b"])
        w, b = affine_backward(tanh_backward(p["out"], y))
        return {"w": w, "b": b, "out": affine_backward(y)[1]}

    report = check(fn, PARAMS | {"out": normal(2, seed=1)}, grad=grad)
    assert (report.ok, names(report)) == (not broken, {"tanh_backward"} if broken else set())


def test_a_wrong_rule_is_named_only_if_the_gradient_uses_it():
    def fn(x):
        return sine(1.5)(x).sum()

    def by_hand(x):
        return 3 * jnp.cos(x)

    assert check(fn, normal(3), grad=jnp.cos).ok
    assert names(check(fn, normal(3), grad=jax.grad(fn))) == {"suspect"}
    assert names(check(fn, normal(3), grad=by_hand)) == {"by_hand"}


@pytest.mark.pinned_only
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 199), st.integers(0, 199), st.sampled_from([0.0, 0.999, -1.0]))
def test_one_wrong_entry_among_40000_is_found(row, column, factor):
    def fn(w, factors):
        return jnp.sin(w).sum()

    w, ones = normal(200, 200), jnp.ones((200, 200))
    grad = lambda w, factors: factors * jnp.cos(w)  # noqa: E731
    (leaf,) = check(fn, w, ones.at[row, column].set(factor), grad=grad).leaves
    assert (leaf.verdict, leaf.index, leaf.extent) == ("fail", (row, column), "one entry")
    assert check(fn, w, ones, grad=grad).ok


@pytest.mark.pinned_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_entries_and_outputs_count_whatever_their_units(factor, verdict):
    units, wrong = jnp.array([1.0, 1e-12]), jnp.array([1, factor])
    by_input = check(
        lambda x: jnp.sin(units * x).sum(),
        0.7 / units,
        grad=lambda x: wrong * units * jnp.cos(units * x),
    )
    by_output = check(lambda x: units * jnp.sin(x), 0.7, grad=lambda x: wrong * units * jnp.cos(x))
    assert (by_input.verdict, by_output.verdict) == (verdict, verdict)


def test_rounded_constants_at_a_minimum_are_no_fault():
    x = jnp.float32([1, 1 + 1e-7, 1 - 1e-7])
    report = check(lambda x: (x**3 / 3 - x).sum(), x, grad=lambda x: 0.1 * (10 * x * x) - 1)
    assert report.verdict != "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_step_that_cannot_be_traced(factor, verdict):
    def grad(x):
        gradient = jnp.cos(x.astype("float16"))
        return factor * gradient if jnp.isfinite(gradient).all() else 0 * gradient

    assert check(lambda x: jnp.sin(x).sum(), normal(4), grad=grad).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0.5, "fail")])
def test_an_nnx_step(factor, verdict):
    nnx, optax = require("flax.nnx"), require("optax")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, use_bias=False, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))

    def fn(model, x):
        return jnp.sin(model(x) + 1).mean()

    def grad(model, x):
        optimizer = nnx.Optimizer(model, optax.trace(0.0), wrt=nnx.Param)
        optimizer.update(model, scaled(nnx.grad(fn)(model, x), factor))
        return optimizer.opt_state.trace

    before = jax.tree.leaves(model)
    report = check(fn, model, X, grad=grad)
    assert (report.verdict, len(report.leaves)) == (verdict, 3)
    assert "leaves them out" in report.notes[0] and "mean" in report.notes[0]
    assert all(old is new for old, new in zip(before, jax.tree.leaves(model), strict=True))


def test_donated_arguments_survive():
    x = X.copy()
    grad = jax.jit(jax.grad(jax.checkpoint(loss)), donate_argnums=(0, 1))
    assert check(loss, PARAMS, x, WEIGHTS, grad=grad).ok
    assert not (x.is_deleted() or PARAMS["w"].is_deleted())


def step(params, x):
    value, gradient = jax.value_and_grad(loss)(params, x, WEIGHTS)
    return jax.tree.map(lambda p, g: 0.99 * p - 0.1 * g, params, gradient), value


@pytest.mark.parametrize(
    ("fn", "is_step"),
    [
        pytest.param(step, True, id="parameters and a loss"),
        pytest.param(lambda *args: jax.jit(step)(*args)[1], True, id="a loss alone"),
        pytest.param(lambda p, x: loss(step(p, x)[0], x, WEIGHTS), False, id="MAML"),
        pytest.param(partial(jax.value_and_grad(loss), weights=WEIGHTS), False, id="forces"),
    ],
)
def test_a_plain_check_of_a_step_says_what_it_did_not_judge(fn, is_step):
    report = check(fn, PARAMS, X, wrt=0)
    opening = " ".join(str(report).splitlines()[:4])
    assert report.ok
    assert ("was not judged" in opening and "grad=" in opening) == is_step
    assert ("was not judged" in report._repr_html_()) == is_step
