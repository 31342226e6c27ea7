"""A search stays inside its limits, survives bad candidates, and reports like any other check."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import normal, on_host, with_backward

from jgradcheck import GradientError, Report, explore
from jgradcheck.testing import GradientTestCase

X = normal(3)
VALUES = {"vary": "values", "budget": 512}
# The rule of x |x| forgets the sign.
SIGNED_SQUARE = with_backward(lambda x: x * jnp.abs(x), lambda g, x: (2 * g * x,))


def square(x):
    return SIGNED_SQUARE(x)


def test_within_keeps_a_fault_out_or_reaches_it():
    assert explore(square, jnp.abs(X), **VALUES).verdict == "fail"
    assert explore(square, X, within={"x": (0, math.inf)}, **VALUES)

    def far(x):
        return SIGNED_SQUARE(1e9 - x)

    assert explore(far, X, within={"x": (-1, 1)}, **VALUES)
    assert explore(far, X, within={"x": (-1, 1e10)}, **VALUES).verdict == "fail"


def test_every_candidate_respects_within_constrain_and_wrt():
    seen = []

    def spy(a, data, ids):
        def note(a, data, ids):
            seen.append((a, data, ids))
            return a

        noted = jax.lax.stop_gradient(a)
        return (a * data).sum() + 0 * on_host(note, noted, data, ids).sum()

    a, data, ids = jnp.array([[2.0, 1.0], [1.0, 3.0]]), jnp.float32(0.7), jnp.array([1, 2])
    limits = {"within": {"a": (-4, 4), "ids": (0, 3)}, "constrain": {"a": "symmetric"}, "wrt": "a"}
    assert explore(spy, a, data, ids, vary=("values", "integers"), budget=64, **limits)
    matrices, floats, integers = map(np.array, zip(*seen, strict=True))
    assert len(np.unique(integers)) == 4 and integers.min() == 0
    assert (floats == data).all()
    assert np.allclose(matrices, matrices.mT)
    assert 3.9 < np.abs(matrices).max() <= 4 * (1 + 1 / 8)  # Differences step beyond the point.


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"within": {"y": (0, 1)}}, ValueError, "key 'y' matches no array.*Choose from: x"),
        ({"within": {"x": (2, 1)}}, ValueError, r"'x' is \(2, 1\), an empty range"),
        ({"within": {"x": 1}}, ValueError, "two numbers"),
        ({"within": (0, 1)}, TypeError, "`within` must be a dict"),
        ({"vary": ["value"]}, ValueError, "`vary` must be some of 'values'"),
        ({"budget": 0}, ValueError, "`budget` must be 1 or more"),
        ({"atol": 1}, TypeError, "`atol` is not an option"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        explore(square, X, **options)


def test_a_loop_that_never_ends_costs_only_its_candidate():
    def newton(a):
        def step(x):
            return (x + a / x) / 2

        return jax.lax.while_loop(lambda x: ~(jnp.abs(x * x - a) < 1e-6 * a), step, 1.0 + 0 * a)

    sound, broken = (with_backward(newton, slope) for slope in (root_slope(1), root_slope(2)))
    report = explore(sound, 2.0, **VALUES)
    assert report.ok and report.search.skipped > 50
    assert explore(broken, 2.0, **VALUES).witness.args[0] > 50


def root_slope(factor):
    return lambda g, a: (g / (2 * jnp.sqrt(a)) * jnp.where(a > 50, factor, 1),)


def test_a_candidate_that_raises_costs_only_itself():
    def logarithm(x):
        if x.min() <= 0:
            raise ValueError("not positive")
        return jnp.log(x)

    report = explore(logarithm, jnp.abs(X), vary="values", budget=16)
    assert report.ok and 0 < report.search.skipped < 16
    with pytest.raises(ValueError, match="not positive"):
        explore(logarithm, -jnp.abs(X))


def test_a_pass_says_what_was_tried_and_what_was_never_reached():
    def capped(x):
        return jnp.where(x > 7, 7.0, x) + jnp.where(x < 0.5, 0.0, x**3)

    report = explore(capped, X, within={"x": (-5, 5)}, budget=512)
    search, line = report.search, capped.__code__.co_firstlineno + 1
    assert (search.points, search.shapes, search.contexts) == (512, 4, 9)
    assert search.unreached == (f"`... > 7` was never true in `capped` at {__file__}:{line}",)
    assert "Tried 512 points, 4 other shapes and 9 contexts" in str(report)
    assert "Never reached" in report._repr_html_()
    assert Report.from_json(report.to_json()).search == search


def test_an_example_at_a_kink_is_skipped_and_one_that_is_wrong_is_the_witness():
    assert explore(jnp.abs, X.at[0].set(0), **VALUES)
    assert explore(square, -jnp.abs(X)).witness.summary == "it is wrong at the example itself"


def test_a_witness_survives_json_and_stays_text_in_html():
    def loss(params, key, label):
        return square(params["<b>"]) * params["scale"]

    params = {"<b>": jnp.abs(X).astype(jnp.bfloat16), "scale": 2.0}
    report = explore(loss, params, jax.random.key(3), "text", **VALUES)
    loaded = Report.from_json(report.to_json())
    assert str(loaded) == str(report) and "<b>" not in report._repr_html_()
    ours, theirs = report.witness.args, loaded.witness.args
    assert theirs[0]["<b>"].dtype == jnp.bfloat16 and (theirs[0]["<b>"] == ours[0]["<b>"]).all()
    assert (theirs[0]["scale"], theirs[1], theirs[2]) == (ours[0]["scale"], ours[1], "text")
    assert loaded.plot().axes
    with pytest.raises(ValueError, match="damaged"):
        Report.from_json(report.to_json().replace('"base64": "', '"base64": "A'))


def test_the_fixture_asserts(gradcheck):
    assert gradcheck.explore(square, X, within={"x": (0, 9)}, **VALUES).kind == "explore"
    with pytest.raises(GradientError, match="To reproduce"):
        gradcheck.explore(square, jnp.abs(X), **VALUES)


class ExploreTest(GradientTestCase):
    def test_absltest_asserts(self):
        self.assertNoWitness(square, X, within={"x": (0, 9)}, **VALUES)
        with self.assertRaises(GradientError):
            self.assertNoWitness(square, jnp.abs(X), **VALUES)
