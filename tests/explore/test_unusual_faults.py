"""Finds that a check alone cannot make, and points and contexts that only look like finds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, on_host, scaled, with_backward

from jgradcheck import Report, explore
from jgradcheck._evaluate import evaluators
from jgradcheck._explore import repeated, screening
from jgradcheck._explore.clock import Clock
from jgradcheck._explore.trial import Trial
from jgradcheck._options import Options
from jgradcheck._runtime.progress import Meter

pytestmark = pytest.mark.slow

X = normal(3)
CONTEXTS = {"vary": "contexts", "budget": 8}
VALUES = {"vary": "values", "budget": 64}


def test_a_sum_that_loses_a_term_now_and_then_is_found_and_one_in_another_order_is_not():
    def shifted(loses_terms):
        calls, rng = itertools.count(1), np.random.default_rng(0)

        def total(_, g):
            # The terms cancel, so the order of the sum decides all of its digits.
            terms = rng.permutation(np.float32([*g, *-g]))
            return sum(terms[1:] if loses_terms and next(calls) % 100 == 0 else terms)

        def backward(g, x, shift):
            return g, on_host(total, shift, g)

        return with_backward(lambda x, shift: x, backward)

    args = X, jnp.float32(1)
    sound = Trial(shifted(False), args, Options(wrt=1))
    ((mode, traces),) = repeated.modes_to_repeat(sound)
    assert repeated.repeated_find(sound, mode, traces, Clock(), Meter()) is None
    report = explore(shifted(True), *args, wrt=1, **CONTEXTS)
    assert "repeated" in report.witness.context and names(report) == {"suspect"}
    assert [leaf.path for leaf in report.leaves] == ["args[1]"]
    assert "3 of 300 runs" in report.leaves[0].detail


def test_a_rule_that_raises_at_another_shape_is_found():
    def sine(length):
        return with_backward(jnp.sin, lambda g, x: (g.reshape(length or len(x)) * jnp.cos(x),))

    assert explore(sine(None), X, vary="shapes", budget=8)
    report = explore(sine(3), X, vary="shapes", budget=8)
    assert report.verdict == "fail" and report.witness.summary == "the length is 4"
    assert "raises an error where the function runs" in str(report)
    assert report.culprits[0].file == __file__
    assert str(Report.from_json(report.to_json())) == str(report)
    with pytest.raises((TypeError, ValueError), match="reshape"):
        exec(report.witness.code, {"suspect": sine(3), "fn": sine(3)})


def test_a_rule_may_refuse_to_broadcast():
    product = with_backward(jnp.multiply, lambda g, a, b: (g * b, g * a))
    report = explore(product, X[:2], X[1:], vary="shapes", budget=8)
    assert report.ok and report.search.shapes == 4


def test_a_rule_may_raise_at_a_kink_but_not_where_the_function_is_smooth():
    def refusing_zero(fn, slope):
        def backward(g, x):
            if x == 0:
                raise ZeroDivisionError("at zero")
            return (g * slope(x),)

        return with_backward(fn, backward)

    assert explore(refusing_zero(jnp.abs, jnp.sign), 0.5, vary="values", budget=2)
    report = explore(refusing_zero(jnp.sin, jnp.cos), 0.5, vary="values", budget=2)
    assert report.witness.args == (0.0,) and "ZeroDivisionError: at zero" in str(report)


def test_a_zero_at_the_edge_of_the_domain_is_tried_in_each_leaf():
    def power(guarded):
        def backward(g, y, x):
            base = jnp.where(x == 0, 1.0, x) if guarded else x
            return g * x**y * jnp.log(base), g * y * x ** (y - 1)

        return with_backward(lambda y, x: x**y, backward)

    assert explore(power(True), 2.5, 0.7, vary="values", budget=4)
    assert explore(power(False), 2.5, 0.7, vary="values", budget=4).witness.args == (2.5, 0.0)
    assert "a zero in 1 of" in str(explore(power(False), 2.5, 0.7, vary="values", budget=2))


def test_keys_that_draw_other_bits_under_vmap_are_no_fault():
    def dropout(x, bits):
        key = jax.random.wrap_key_data(bits, impl="rbg")
        return jnp.sin(x) * jax.random.bernoulli(key, 0.5, x.shape)

    assert explore(
        dropout, normal(8), jnp.arange(4, dtype="uint32"), budget=8, vary=("contexts", "integers")
    )


@pytest.mark.parametrize(
    ("fn", "slope", "symptom"),
    [
        (lambda t: 1 + t, 2.0, "GAP"),
        (lambda t: 1 + t + np.tanh(1e12 * t), 1e12, "SKIPPED"),
        (lambda t: 1 / (t + 1e-16), -1e32, "SKIPPED"),
    ],
)
def test_a_gap_counts_only_where_the_steps_resolve_the_function(fn, slope, symptom):
    sums = np.tile(fn(np.r_[0, screening.STEPS, -screening.STEPS]), (1, 2, 1))
    slopes, true, zero = np.full((1, 2), slope), np.ones(1, bool), np.zeros(1)
    values = sums[:, 0, :1]
    readings = screening.Readings(
        sums, slopes, abs(slopes), values[:, 0], values, true, true, zero, zero, ~true
    )
    tolerances = screening.ScreenTolerances(2.0**-53, 1.0, 0.0, 1e-5, 1e-4, 1e-3)
    with np.errstate(all="ignore"):
        assert screening.classify(readings, tolerances).symptoms[0] == screening.Symptom[symptom]


def test_a_search_needs_no_cpu_beside_an_accelerator(monkeypatch):
    def no_cpu():
        raise RuntimeError("Unknown backend cpu")

    monkeypatch.setattr(evaluators, "FAST_FLOAT64", set())
    monkeypatch.setattr(evaluators, "host_device", no_cpu)
    signed_square = with_backward(lambda x: x * jnp.abs(x), lambda g, x: (2 * g * x,))
    assert explore(scaled(jnp.sin, 1), X, **VALUES).search.points == 64
    assert explore(signed_square, jnp.abs(X), **VALUES).verdict == "fail"
