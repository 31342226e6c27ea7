"""Features far narrower than a step of 0.1%: guards are caught, and continuous ones measured."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import normal, scaled, with_backward

from jgradcheck import check
from jgradcheck._runtime.x64 import enable_x64


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(digits=st.floats(4, 15), depth=st.sampled_from([0.0, 1e-6, 0.1, -0.9]))
def test_a_guard_is_caught_at_any_width_unless_it_keeps_the_slope(digits, depth):
    with enable_x64(True):
        width = jnp.asarray(10.0**-digits)

        def guarded(inside):
            return lambda x: jnp.where(abs(x) < width, inside(x), jnp.exp(x))

        assert not check(guarded(jnp.ones_like), depth * width).ok
        assert check(guarded(lambda x: 1 + x), depth * width).ok


@pytest.mark.parametrize(("slope", "verdict"), [(1, "pass"), (0, "inconclusive")])
def test_a_guard_in_one_entry_of_one_leaf(slope, verdict):
    def loss(angles, scale):
        safe = jnp.where(abs(angles) < 1e-6, slope * angles, jnp.sin(angles))
        return (safe * scale).sum()

    report = check(loss, jnp.float32([0.4, -4.4e-8, 1.2]), normal(3))
    assert [leaf.verdict for leaf in report.leaves] == [verdict, "pass"]
    assert ("guard" in report.leaves[0].detail) == (verdict != "pass")


@pytest.mark.parametrize("width", [1e-5, 1e-10])
@pytest.mark.parametrize(("slope", "verdict"), [(0.5, "pass"), (0.0, "inconclusive")])
def test_a_guard_in_one_of_several_outputs(width, slope, verdict):
    def growth(x):
        inside = jnp.abs(x) < width
        safe = jnp.where(inside, 1.0, x)
        return jnp.where(inside, 1 + slope * x, jnp.expm1(safe) / safe)

    assert check(growth, jnp.array([0.3, 0.0, -0.7])).verdict == verdict


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        pytest.param(
            lambda x: jnp.where(abs(x) < 1e-6, 0, x - 1e-6 * jnp.sign(x)), 1e-8, id="dead zone"
        ),
        pytest.param(lambda x: jnp.where(x > 1e-9, 1e-9, jnp.maximum(x, -1e-9)), 3e-10, id="clip"),
        pytest.param(
            lambda x: jnp.where(x < 9e3, jnp.exp(-(((x - 6e3) * 100) ** 2)), 0),
            6e3 + 2**-8,
            id="peak",
        ),
    ],
)
def test_a_narrow_feature_that_is_continuous_is_measured(fn, x):
    with enable_x64(True):
        assert check(fn, x).ok
        assert (
            check(with_backward(fn, lambda g, x: (g * (1.1 * jax.grad(fn)(x) + 0.1),)), x).verdict
            == "fail"
        )


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_narrow_peak_in_numpy_code(factor, verdict):
    def peak(x):
        return np.exp(-(((np.asarray(x) - 6562.8) / 0.003) ** 2) / 2)

    def backward(g, x):
        return (factor * g * peak(x) * (6562.8 - x) / 0.003**2,)

    with enable_x64(True):
        assert check(with_backward(peak, backward), 6562.801).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_an_exact_rule_at_large_equal_inputs(factor, verdict):
    def share(x):
        difference = x[0] - x[1]
        return jnp.where(abs(difference) < 1, difference, jnp.sign(difference))

    with enable_x64(True):
        assert check(scaled(share, factor), jnp.array([2e7, 2e7])).verdict == verdict


@pytest.mark.parametrize("seed", range(3))
def test_a_function_that_is_faster_than_the_finest_steps_does_not_fail(seed):
    def attention(x):
        return (jax.nn.softmax(x @ x.T) @ x).sum()

    with enable_x64(True):
        x = jnp.array([[-333053.5625, -0.3], [-333053.5625, -0.9], [-333053.5625, -1.0]])
        assert check(attention, x, seed=seed).verdict == "inconclusive"
