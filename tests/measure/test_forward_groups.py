"""In forward mode, many leaves take about one push each, and no fault hides among them."""

import jax
import jax.numpy as jnp
import pytest
from twins import normal, sine, with_slope

from jgradcheck import Cause, check
from jgradcheck._measure import forward

COUNT, SUSPECT = 24, 5


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(forward, "MANY_LEAVES", 12)


def checked(rule, size=1.0, weight=1.0, reduce=jnp.sum):
    def fn(xs):
        others = jnp.sin(jnp.stack([x for k, x in enumerate(xs) if k != SUSPECT]))
        return reduce(others.sum(0) + weight * rule(xs[SUSPECT]))

    xs = [normal(4, seed=k) * (size if k == SUSPECT else 1) for k in range(COUNT)]
    return check(fn, xs, modes="fwd")


def failed(report):
    return [k for k, leaf in enumerate(report.leaves) if leaf.verdict != "pass"]


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.asarray])
@pytest.mark.parametrize("weight", [1e-3, 1e3])
def test_a_small_error_shows_in_a_weak_leaf_and_in_a_strong_one(weight, reduce):
    sound = checked(sine(), weight=weight, reduce=reduce)
    assert sound.ok and sound.evaluations < COUNT + 100
    assert max(leaf.rounding for leaf in sound.leaves) < 2.0**-10
    assert failed(checked(sine(1.001), weight=weight, reduce=reduce)) == [SUSPECT]


def test_an_error_in_a_tiny_entry_shows():
    def fn(factor):
        rule = with_slope(jnp.sin, lambda x: jnp.cos(x).at[0].multiply(factor))
        return checked(rule, size=jnp.float32([1e-12, 1, 1, 1]))

    assert (failed(fn(1)), failed(fn(1.1))) == ([], [SUSPECT])


def test_a_rule_that_clips_its_tangent_is_not_hidden_by_scaling_its_leaf_down():
    def clipping(limit):
        rule = jax.custom_jvp(lambda x: jnp.sin(x))
        rule.defjvps(lambda t, _, x: jnp.cos(x) * jnp.clip(t, -limit, limit))
        return checked(rule, size=0.01, weight=1e3)

    assert (failed(clipping(1e9)), failed(clipping(0.25))) == ([], [SUSPECT])


def test_a_tangent_that_underflows_in_one_leaf_shows():
    def through_half(tiny):
        rule = jax.custom_jvp(lambda x: jnp.sin(x))
        rule.defjvps(lambda t, _, x: jnp.cos(x) * (t * tiny).astype("f2").astype("f4") / tiny)
        return checked(rule)

    lossy = through_half(2.0**-40)
    assert (failed(through_half(1.0)), failed(lossy)) == ([], [SUSPECT])
    assert lossy.leaves[SUSPECT].cause is Cause.LOST_IN_DTYPE


@pytest.mark.parametrize("tiny", [1.0, 2.0**-40])
def test_a_slope_that_is_small_by_chance_does_not_make_rounding_look_large(tiny):
    rule = jax.custom_jvp(lambda x: jnp.sin(x))
    rule.defjvps(lambda t, _, x: jnp.cos(x) * (t * tiny).astype("f2").astype(t.dtype) / tiny)

    def fn(xs):
        return jnp.sin(jnp.stack(xs[1:])).sum(dtype="f4") + rule(xs[0]).sum(dtype="f4")

    xs = [normal(16, dtype=jnp.bfloat16, seed=k) for k in range(COUNT)]
    reports = [check(fn, xs, modes="fwd", seed=seed) for seed in range(3)]
    assert all(failed(report) == ([] if tiny == 1 else [0]) for report in reports)
    assert max(leaf.rounding for report in reports for leaf in report.leaves[1:]) < 0.03
