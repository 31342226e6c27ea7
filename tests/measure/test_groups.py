"""All leaves are probed together, and none is judged less sharply for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import names, normal, sine, with_slope

from jgradcheck import check


def leaves(count, size=3, dtype=jnp.float32):
    return list(normal(count, size, dtype=dtype))


def sines(weights, factors=1.0):
    """A weighted sum of sines with a row for each leaf, whose slope is off by that row's factor."""
    rule = with_slope(jnp.sin, lambda x: np.reshape(factors, (-1, 1)).astype("f4") * jnp.cos(x))
    return lambda xs: (np.float32(weights)[:, None] * rule(jnp.stack(xs))).sum()


def with_verdict(report, verdict):
    return [i for i, leaf in enumerate(report.leaves) if leaf.verdict == verdict]


@pytest.mark.parametrize("count", [4, 400])
def test_evaluations_do_not_grow_with_the_leaves(count):
    report = check(sines(np.ones(count), np.ones(count)), leaves(count))
    assert report.ok
    assert report.evaluations <= 64
    assert max(leaf.sensitivity for leaf in report.leaves) < 1e-5


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(jnp.sin, id="many outputs"),
        pytest.param(lambda x: jnp.sin(x[1:] * x[0]).sum(), id="coupled"),
        pytest.param(lambda x: jnp.sin(x[5:]).sum(), id="unused leaves"),
        pytest.param(lambda x: jax.nn.softplus(x).sum(), id="comparisons"),
        pytest.param(lambda x: jax.scipy.special.erf(x).sum(), id="a rounded constant"),
    ],
)
def test_ordinary_functions_agree_together(fn):
    report = check(lambda xs: fn(jnp.stack(xs)), leaves(40))
    assert report.ok
    assert report.evaluations <= 64


@pytest.mark.parametrize("weight", [1e-4, 1e-9])
def test_one_wrong_leaf_among_400_is_caught_however_small(weight):
    weights, factors = np.ones((2, 400))
    weights[123], factors[123] = weight, 1.01
    report = check(sines(weights, factors), leaves(400))
    assert with_verdict(report, "fail") == [123]
    assert len(with_verdict(report, "pass")) == 399
    assert report.evaluations < 1000


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**16), leaf=st.integers(0, 11))
def test_twice_a_leafs_own_sensitivity_is_caught(seed, leaf):
    weights, factors = 10.0 ** np.random.default_rng(seed).uniform(-5, 0, 12), np.ones(12)
    sound = check(sines(weights, factors), leaves(12), seed=seed)
    assert sound.ok
    factors[leaf] += 2 * sound.leaves[leaf].sensitivity
    assert with_verdict(check(sines(weights, factors), leaves(12), seed=seed), "fail") == [leaf]


@pytest.mark.parametrize("modes", ["rev", "fwd"])
@pytest.mark.parametrize("seed", range(3))
def test_opposite_errors_in_two_equal_leaves_do_not_cancel(seed, modes):
    equal = [jnp.float32([0.7])] * 3
    assert check(sines(np.ones(3), np.ones(3)), equal, seed=seed, modes=modes).ok
    report = check(sines(np.ones(3), [1.001, 0.999, 1]), equal, seed=seed, modes=modes)
    assert with_verdict(report, "fail") == [0, 1]


@pytest.mark.parametrize(("factor", "wrong"), [(1, []), (0, [2])])
def test_a_gradient_of_zero_is_probed_at_its_own_scale(factor, wrong):
    report = check(sines([1e3, 1, 1e-6, 0], [1, 1, factor, 1]), leaves(4))
    assert with_verdict(report, "fail") == wrong
    assert (report.leaves[3].verdict, report.leaves[3].sensitivity) == ("pass", np.inf)


@pytest.mark.parametrize(("factor", "wrong"), [(1, []), (1.01, [0])])
def test_a_leaf_that_is_strong_in_one_output_is_still_seen_in_another(factor, wrong):
    def fn(a, b):
        return 1e6 * jnp.sin(a) + jnp.cos(b), 1e-3 * sine(factor)(a) + jnp.exp(b)

    assert with_verdict(check(fn, *leaves(2)), "fail") == wrong


@pytest.mark.parametrize(
    "singular", [jnp.abs, jnp.floor, jnp.median, lambda x: jnp.sqrt(x + 1e-30)]
)
def test_a_leaf_without_a_derivative_leaves_the_others_their_verdicts(singular):
    def fn(xs, at_zero):
        return sines(np.ones(9), [1] * 8 + [1.01])(xs) + singular(at_zero).sum()

    report = check(fn, leaves(9), jnp.zeros(3))
    assert [leaf.verdict for leaf in report.leaves] == ["pass"] * 8 + ["fail", "inconclusive"]


@pytest.mark.parametrize(("levels", "verdict"), [(4, "pass"), (2**16, "inconclusive")])
def test_a_staircase_in_one_leaf_of_many(levels, verdict):
    def fn(xs, quantised):
        steps = jnp.round(quantised * levels) / levels
        return jax.nn.softplus(jnp.stack(xs)).sum() + (steps + jnp.sin(quantised)).sum()

    report = check(fn, leaves(9), jnp.float32([0.3]))
    assert [leaf.verdict for leaf in report.leaves] == ["pass"] * 9 + [verdict]


def test_half_precision_constants_are_made_exact_for_all_leaves_at_once():
    def fn(xs):
        return jax.scipy.special.erf(jnp.stack(xs)).astype(jnp.float32).sum()

    report = check(fn, leaves(30, dtype=jnp.bfloat16))
    assert report.ok
    assert report.evaluations <= 64


def test_many_wrong_leaves_each_get_their_error_and_a_few_are_explained():
    factors = np.r_[np.full(390, 1.1), np.ones(10)]
    report = check(sines(np.ones(400), factors), leaves(400))
    assert with_verdict(report, "fail") == list(range(390))
    assert [leaf.error for leaf in report.leaves[:390]] == pytest.approx([0.1] * 390, rel=1e-3)
    assert names(report) == {"suspect"}
    explained = [leaf for leaf in report.leaves if leaf.index is not None]
    assert 3 <= len(explained) < 390
    assert f"not sought in {390 - len(explained)} leaves" in report.notes[0]
    assert str(report).count("finite differences") == 3
    assert report.evaluations < 5 * 400
