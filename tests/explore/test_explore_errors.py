"""A search tolerates the errors of the user's function, and lets a bug of our own through."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_bugs import plant_own_bug
from twins import normal, with_backward

from jgradcheck import explore
from jgradcheck._explore import contexts, reader, readings, shapes, subject, trial
from jgradcheck._explore.space import Space
from jgradcheck._options import Options

X = jnp.abs(normal(3))


def wrong_below_zero(x):
    return with_backward(lambda x: x * jnp.abs(x), lambda g, x: (2 * g * x,))(x)


def untraceable(x):
    if x.min() <= 0:
        raise KeyError("not positive")
    return jnp.log(x)


def test_a_function_may_refuse_other_shapes():
    def three_only(x):
        return {3: jnp.sin}[len(x)](x)

    report = explore(three_only, X, vary="shapes", budget=64)
    assert report.ok and report.search.shapes == 0


def test_a_function_may_refuse_a_trace_and_some_points():
    report = explore(untraceable, X, vary="values", budget=8)
    assert report.ok and report.search.skipped > 0
    assert any("cannot be traced" in note for note in report.notes)


def test_a_function_may_refuse_vmap():
    @jax.custom_batching.custom_vmap
    def identity(x):
        return x

    identity.def_vmap(lambda *_: {}["no batches"])
    unbatchable = with_backward(identity, lambda g, x: (g,))
    report = explore(unbatchable, X, vary="contexts", budget=64)
    assert report.ok and report.search.skipped == 1


def test_a_function_may_refuse_the_smaller_shape_of_a_witness():
    def twelve_only(x):
        return {12: wrong_below_zero}[len(x)](x)

    report = explore(twelve_only, jnp.abs(normal(12)), vary=("values", "shapes"), budget=64)
    assert report.verdict == "fail" and report.witness.args[0].shape == (12,)


@pytest.mark.parametrize(
    ("owner", "name", "fn", "x", "vary"),
    [
        (subject, "constrained", jnp.sin, X, "values"),
        (readings, "wide", untraceable, X, "values"),
        (reader, "slope_terms", wrong_below_zero, X, "values"),
        (trial, "decisions", wrong_below_zero, X, "values"),
        (shapes, "_as_symmetric_as", jnp.sin, X, "shapes"),
        (shapes, "_as_symmetric_as", wrong_below_zero, jnp.abs(normal(12)), ("values", "shapes")),
        (contexts, "_are_close", jnp.sin, X, "contexts"),
    ],
)
def test_a_bug_of_ours_is_not_taken_for_a_refusal(monkeypatch, owner, name, fn, x, vary):
    plant_own_bug(monkeypatch, owner, name)
    with pytest.raises(NameError, match="planted"):
        explore(fn, x, vary=vary, budget=64)


def test_narrow_integers_survive_an_axis_that_is_longer_than_their_range():
    labels = (np.arange(200) % 5).astype(np.int8)
    space = Space(lambda x, y: x * y, (normal(200), labels), Options(), {}, integers=True)
    resized = shapes.Shapes(space).resized(shapes.Resize(((0, 0), (1, 0)), 199))
    assert (resized.example[1] == labels[:199]).all()
