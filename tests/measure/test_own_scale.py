"""No pass without evidence: tiny leaves, zero gradients, staircases and flat tails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import names, normal, scaled, sine, with_slope

from jgradcheck import check
from jgradcheck._runtime.x64 import enable_x64


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(digits=st.integers(8, 24), mode=st.sampled_from(["rev", "fwd"]))
def test_a_tiny_leaf_is_measured_at_its_own_scale(digits, mode):
    def loss(factor):
        return lambda a, b: (a**2).sum() + 10.0**-digits * sine(factor)(b).sum()

    sound = check(loss(1), normal(100), normal(3), modes=mode)
    assert sound.ok
    assert sound.leaves[1].sensitivity < 1 / 16
    broken = check(loss(0.8), normal(100), normal(3), modes=mode)
    assert [leaf.verdict for leaf in broken.leaves] == ["pass", "fail"]
    assert names(broken) == {"suspect"}


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0.8, "fail")])
def test_large_outputs_that_a_leaf_cannot_reach_do_not_blur_it(factor, verdict):
    def fn(a, b):
        return a**2, 1e-16 * sine(factor)(b)

    assert check(fn, normal(100), normal(3)).verdict == verdict


def test_a_stopped_slope_under_a_huge_offset_does_not_pass_as_zero():
    def stopped(x):
        return 1e20 + jax.lax.stop_gradient(jnp.sin(x))

    assert check(lambda x: 1e20 + jnp.sin(x), normal(3)).ok
    assert check(stopped, normal(3)).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (-1, "fail")])
def test_a_tiny_bias_in_code_that_cannot_be_traced(factor, verdict):
    def loss(b):
        value = jnp.mean((normal(32, 8) + scaled(lambda b: b, factor)(b)) ** 2)
        assert value > 0
        return value

    assert check(loss, 1e-6 * normal(8)).verdict == verdict


def bisection(a):
    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        above = middle * middle > a
        return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

    return jax.lax.fori_loop(0, 20, halve, (jnp.zeros_like(a), jnp.full_like(a, 10)))[0]


def test_a_search_needs_the_slope_that_it_follows():
    a = jnp.array([2.0, 3.0])
    bare = check(bisection, a)
    assert bare.verdict == "inconclusive"
    assert "bisection" in bare.leaves[0].detail
    assert check(with_slope(bisection, lambda a: 0.5 / jnp.sqrt(a)), a).ok
    zero = check(with_slope(bisection, jnp.zeros_like), a)
    assert (zero.verdict, names(zero)) == ("fail", {"suspect"})


@pytest.mark.parametrize(
    "fn", [jnp.round, lambda x: jnp.floor(4 * x).sum(), lambda x: jnp.argmax(x) * 1.0]
)
def test_a_coarse_staircase_passes_between_its_steps(fn):
    report = check(fn, 3 * normal(20))
    assert report.ok
    assert "The gradient is zero for" in str(report)


TAILS = {
    "gelu": (jax.nn.gelu, [-7.0, 1.0, 2.0]),
    "gelu alone": (jax.nn.gelu, [-7.0]),
    "log": (lambda c: c * jnp.log(1 + 2 / c), [5e6]),
    "tanh": (lambda x: 1 + jnp.tanh(x), [-17.0, -7.0, 0.5]),
    "staircase": (lambda x: jnp.log(1 - jax.nn.sigmoid(x)), [33.0, 34.0, 35.0]),
    "softmax": (jax.nn.softmax, [40.0, 1.0, -3.0]),
    "exp": (jnp.exp, [1.0, 1000.0]),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", TAILS)
def test_a_sound_function_never_fails_in_its_tail(name, dtype):
    fn, point = TAILS[name]
    with enable_x64(dtype == "float64"):
        assert check(fn, np.array(point, dtype), exhaustive=True).verdict != "fail"


def test_a_tail_does_not_hide_a_wrong_entry_beside_it():
    with enable_x64(True):
        assert check(jax.nn.gelu, np.array([-7.0, 1.0, 2.0])).ok
        assert check(scaled(jax.nn.gelu, 1.001), np.array([-7.0, 1.0, 2.0])).verdict == "fail"


@pytest.mark.parametrize("mask", [-1e9, np.finfo(np.float32).min])
def test_masked_attention_rows(mask):
    real = jnp.arange(8) < 6

    def attend(q, k):
        return jax.nn.softmax(q @ k.T / 4 + jnp.where(real[:, None] & real, 0, mask))

    q, k = normal(8, 16), normal(8, 16, seed=1)
    assert check(attend, q, k).verdict != "fail"
    assert check(scaled(attend, -1), q, k).verdict == "fail"


def test_cancellation_beside_a_removable_singularity_is_no_kink():
    assert check(jnp.sinc, jnp.array([0.0, 0.5])).ok
    assert (
        check(lambda x: jnp.sinc(x) + jnp.abs(x), jnp.array([0.0, 0.5])).verdict == "inconclusive"
    )
