"""Where differences confirm plain autodiff, it tells the wrong leaves from the right ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import names, normal, scaled, with_slope

from jgradcheck import check
from jgradcheck._measure import grouping, subcheck

LEAVES = 24


@pytest.fixture(autouse=True)
def costly(monkeypatch):
    """Every function counts as one on which a difference for each leaf would take too long."""
    monkeypatch.setattr(subcheck, "affordable_evaluations", lambda program: 1)


def weighted_sum(fn):
    return lambda xs: (fn(jnp.stack(xs)) * np.arange(1, LEAVES + 1)[:, None]).sum()


def leaves():
    return [normal(2, seed=k) for k in range(LEAVES)]


def failed(report):
    assert {leaf.verdict for leaf in report.leaves} <= {"pass", "fail"}
    return {k for k, leaf in enumerate(report.leaves) if leaf.verdict == "fail"}


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, LEAVES - 1), max_size=LEAVES - 2), st.sampled_from([1e-3, -0.5]))
def test_exactly_the_wrong_leaves_fail_and_each_has_its_own_error(wrong, error):
    errors = jnp.float32([error * (1 + k / LEAVES) * (k in wrong) for k in range(LEAVES)])
    report = check(weighted_sum(scaled(jnp.sin, 1 + errors[:, None])), leaves())
    assert failed(report) == wrong
    found = [report.leaves[k].error for k in wrong]
    np.testing.assert_allclose(found, np.abs(errors)[list(wrong)], rtol=0.01)


def test_it_takes_no_difference_for_each_leaf(monkeypatch):
    fn = weighted_sum(scaled(jnp.sin, 1.1))
    report = check(fn, leaves())
    monkeypatch.setattr(subcheck.Subcheck, "_plain_in_float64", lambda self: None)
    by_differences = check(fn, leaves())
    assert failed(report) == failed(by_differences) == set(range(LEAVES))
    assert report.evaluations < by_differences.evaluations - 2 * LEAVES


@pytest.mark.parametrize(
    "identity",
    [lambda x: jnp.where(x == 0, 0, x), lambda x: x + 0 * jnp.sqrt(x * x)],
    ids=["zero", "nan"],
)
def test_a_leaf_whose_rule_mends_plain_autodiff_is_not_blamed(identity):
    def fn(x):
        mended = with_slope(identity, jnp.ones_like)(x[:1])
        return jnp.concatenate([mended, x[1:3], scaled(jnp.sin, 1.1)(x[3:])])

    report = check(weighted_sum(fn), [jnp.float32([0, 1]), *leaves()[1:]])
    assert failed(report) == set(range(3, LEAVES))


def test_a_stop_is_found_that_way_too():
    def cut(x):
        return jnp.concatenate([x[:2], x[2:] * jax.lax.stop_gradient(x[2:])])

    report = check(weighted_sum(cut), leaves())
    assert (failed(report), names(report)) == (set(range(2, LEAVES)), {"cut"})


def unevenly(error):
    """Each leaf's two entries are equal, and their opposite errors nearly cancel when aligned."""
    points = [jnp.full(2, 0.5 + k / 64) for k in range(LEAVES)]
    factors = 1 + jnp.float32([error, -error])
    return check(weighted_sum(scaled(jnp.sin, factors)), points)


def test_an_uneven_error_near_the_tolerance_needs_few_leaves_measured_alone(monkeypatch):
    assert unevenly(0.0).ok
    report = unevenly(3e-5)
    monkeypatch.setattr(grouping.Grouping, "_look_again", lambda *args: None)
    one_by_one = unevenly(3e-5)
    assert failed(report) >= failed(one_by_one) and names(report) == {"suspect"}
    assert report.evaluations < one_by_one.evaluations * 2 / 3


def test_the_verdict_and_the_culprit_do_not_wait_for_leaves_that_are_measured_alone(caplog):
    with caplog.at_level("INFO", "jgradcheck"):
        check(weighted_sum(scaled(jnp.sin, 1.1)), leaves(), exhaustive=True)
    culprit = next(k for k, line in enumerate(caplog.messages) if "Culprit: `suspect`" in line)
    assert "fails, in xs[0]" in caplog.messages[culprit - 1] and culprit < 5
