"""The gradient that the user really gets: honest rounding passes, and a loss names its rule."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from twins import names, normal, on_host, sine, with_slope

from jgradcheck import Cause, GradientError, assert_gradients, audit, check, compare

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn


def assert_lost(report, culprits):
    assert (report.verdict, report.leaves[0].cause) == ("fail", Cause.LOST_IN_DTYPE), report
    assert names(report) == culprits


def with_backward(fn, backward):
    @jax.custom_vjp
    def suspect(x):
        return fn(x)

    suspect.defvjp(lambda x: (fn(x), x), lambda x, g: (backward(x, g).astype(x.dtype),))
    return suspect


def running_sum(rows, dtype):
    start = jnp.zeros(rows.shape[1:], dtype)
    return jax.lax.scan(lambda total, row: (total + row.astype(dtype), None), start, rows)[0]


def kernel_sum(rows, dtype):
    def body(rows_ref, out_ref):
        def add(i, total):
            return total + rows_ref[i, :].astype(dtype)

        out_ref[...] = jax.lax.fori_loop(0, len(rows), add, jnp.zeros(rows.shape[1:], dtype))

    return pl.pallas_call(body, jax.ShapeDtypeStruct(rows.shape[1:], dtype), interpret=True)(rows)


@pytest.mark.parametrize("summed", [running_sum, kernel_sum])
@pytest.mark.parametrize("rows", [512, 800])
def test_a_narrow_accumulator(summed, rows):
    data = normal(rows, 8, dtype=BF16) / 10

    def loss(accumulator):
        add_bias = with_backward(lambda b: data + b, lambda b, g: summed(g, accumulator))
        return lambda b: jnp.mean(jax.nn.relu(add_bias(b)).astype(F32) ** 2)

    assert check(loss(F32), jnp.ones(8, BF16)).ok
    assert_lost(check(loss(BF16), jnp.ones(8, BF16)), {"suspect"})


def test_a_sum_that_stalls_in_plain_autodiff():
    def loss(b):
        def step(total, _):
            return total + b.astype(F32).sum(), None

        return jax.lax.scan(step, F32(0), length=2048)[0]

    assert check(loss, normal(3)).ok
    assert_lost(check(loss, normal(3, dtype=BF16)), {"loss"})


def test_a_narrow_residual():
    def log_sum_exp(saved):
        def backward(z, g):
            return g[:, None] * jnp.exp(z - jax.nn.logsumexp(z, -1, keepdims=True).astype(saved))

        return with_backward(lambda z: jax.nn.logsumexp(z, -1), backward)

    z = 3 * normal(8, 32) + 200
    assert check(log_sum_exp(F32), z).ok
    assert_lost(check(log_sum_exp(BF16), z), {"suspect"})
    assert_lost(audit(log_sum_exp(BF16), z), {"suspect"})
    assert check(log_sum_exp(BF16), z, max_rounding=math.inf).ok


@pytest.mark.parametrize("narrow_forward", [False, True])
@pytest.mark.parametrize("loss_scale", [1e-5, 1e5], ids=["underflow", "overflow"])
def test_an_fp8_cotangent_must_be_scaled(loss_scale, narrow_forward):
    data = normal(64, 8)

    def forward(w):
        return (data @ w).astype(FP8).astype(F32) if narrow_forward else data @ w

    def loss(scale_of):
        def backward(w, g):
            return data.T @ (g / scale_of(g)).astype(FP8).astype(F32) * scale_of(g)

        matmul = with_backward(forward, backward)
        return lambda w: loss_scale * jnp.sum(jax.nn.softplus(matmul(w)))

    w = normal(8, 8) / 3
    assert check(loss(lambda g: jnp.abs(g).max() / 256), w).ok
    assert_lost(check(loss(lambda g: 1.0), w), {"suspect"})


def test_a_rule_that_underflows_fails_even_where_the_value_hides_the_change():
    def loss(dtype):
        send = with_backward(lambda x: x, lambda x, g: g.astype(dtype))
        return lambda x: 2.3 + 1e-9 * jnp.sin(send(x)).sum()

    assert check(loss(BF16), normal(8)).ok
    assert_lost(check(loss(F16), normal(8)), {"suspect"})


@pytest.mark.parametrize("x", [11.0, 12.0, 13.0, 14.0, 15.0])
def test_a_rule_that_works_from_a_saturated_result_does_not_fail(x):
    def sigmoid(x):
        return 1 / (1 + jnp.exp(-x))

    rule = with_backward(sigmoid, lambda x, g: g * sigmoid(x) * (1 - sigmoid(x)))
    assert check(rule, jnp.array([x])).verdict != "fail"


def test_a_rule_that_underflows_beside_a_callback():
    on_the_host = with_slope(lambda x: on_host(np.sin, x), jnp.cos)

    def loss(dtype):
        send = with_backward(lambda x: x, lambda x, g: g.astype(dtype))
        return lambda x: 1e-9 * on_the_host(send(x)).sum()

    assert check(loss(BF16), normal(8)).ok
    assert_lost(check(loss(F16), normal(8)), {"suspect"})


def test_an_8_bit_residual_may_not_lose_most_of_a_gradient():
    rule = with_backward(jnp.sin, lambda x, g: g * jnp.cos(x.astype(jnp.float8_e5m2).astype(F32)))
    assert check(rule, normal(64) / 2).ok
    assert_lost(check(rule, 10 * normal(64)), {"suspect"})


def test_a_sound_softmax_rule_is_not_blamed_for_saturation():
    def backward(z, g):
        y = jax.nn.softmax(z)
        return y * (g - g @ y)

    softmax = with_backward(jax.nn.softmax, backward)
    assert check(softmax, jnp.array([20.0, 1.0, -1.0])).verdict != "fail"


def test_float16_underflows_without_loss_scaling():
    def loss(scale):
        return lambda w: (w * 1000).astype(F32).mean() * scale

    assert check(loss(1.0), normal(4096, dtype=F16)).ok
    assert_lost(check(loss(1e-4), normal(4096, dtype=F16)), {"<lambda>"})


def test_a_function_that_is_flat_in_its_dtype_is_undecided():
    tanh = with_slope(jnp.tanh, lambda x: 1 - jnp.tanh(x) ** 2)
    flat = check(tanh, jnp.array([9.5, 10.0]))
    assert flat.verdict == "inconclusive" and flat.leaves[0].rounding > 0.99
    assert check(tanh, jnp.array([9.5, 10.0]), max_rounding=math.inf).ok
    assert check(tanh, jnp.array([9.5, 10.0, 0.3, -1.0])).ok


def layers(x):
    w = normal(64, 64, dtype=BF16) / 8
    return jnp.tanh(jnp.tanh(x @ w) @ w).astype(F32).sum()


def test_rounding_is_the_distance_from_the_exact_gradient():
    x = normal(4, 64, dtype=BF16)
    real, exact = (np.asarray(jax.jit(jax.grad(layers))(v), float) for v in (x, x.astype(F32)))
    distance = np.linalg.norm(real - exact) / np.linalg.norm(exact)
    assert check(layers, x).leaves[0].rounding == pytest.approx(distance, rel=0.5)


@pytest.mark.parametrize("mode", ["rev", "fwd"])
def test_max_rounding(mode):
    x = normal(4, 64, dtype=BF16)
    rounding = check(layers, x, modes=mode).leaves[0].rounding
    assert check(layers, x, modes=mode, max_rounding=2 * rounding).ok
    report = check(layers, x, modes=mode, max_rounding=rounding / 2)
    assert_lost(report, set())
    assert "max_rounding" in report.leaves[0].detail


def test_max_rounding_in_the_other_calls():
    x = normal(16, dtype=BF16)
    assert compare(sine(), jnp.sin, x, max_rounding=0.1).ok
    assert compare(sine(), jnp.sin, x, max_rounding=1e-5).verdict == "fail"
    assert audit(sine(), x, max_rounding=1e-5).verdict == "fail"
    with pytest.raises(GradientError):
        assert_gradients(sine(), x, max_rounding=1e-5)


@pytest.mark.parametrize("bad", [0, -1.0, math.nan, "inf", True])
def test_max_rounding_must_be_a_positive_number(bad):
    with pytest.raises((TypeError, ValueError), match="`max_rounding` must be"):
        check(jnp.sin, 1.0, max_rounding=bad)


def test_the_headline_gives_rounding_that_exceeds_the_sensitivity():
    def headline(fn):
        return str(check(fn, normal(16))).splitlines()[0]

    assert "rounding" not in headline(jnp.sin)
    assert "but for rounding of" in headline(lambda x: jnp.sin(x.astype(BF16)))
