"""The two sides of a check can be replaced one at a time, with no change to the judge."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, sine

from jgradcheck import GradientError, check_jvp, check_vjp
from jgradcheck._options import Options
from jgradcheck._problem import pose
from jgradcheck._problem.sides import Values
from jgradcheck._run import report_on
from jgradcheck._runtime.scope import checking

X = normal(3)


@pytest.mark.parametrize(("factor", "verdict"), [(2, "pass"), (1, "fail")])
def test_a_new_source_of_values(factor, verdict):
    class Doubled(Values):
        is_surrogate = True

        def function(self, fn, xs, mode):
            return lambda *leaves: [2 * y for y in fn(*leaves)]

    fn, options = sine(factor), Options()
    with checking():
        problem = replace(pose.check(fn, [X], options), values=Doubled())
        assert report_on(fn, problem, options, "check").verdict == verdict


def failure(check, *args):
    with pytest.raises(GradientError) as caught:
        check(*args)
    return caught.value.report


def test_a_supplied_pullback_is_named_unless_a_rule_that_it_calls_is_wrong():
    def halved(x):
        return jnp.sin(x), lambda g: (g * jnp.cos(x) / 2,)

    assert names(failure(check_vjp, jnp.sin, halved, (X,))) == {"halved"}
    wrong = sine(1.5)
    assert names(failure(check_vjp, wrong, partial(jax.vjp, wrong), (X,))) == {"suspect"}


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_pullback_in_numpy_with_arguments_that_have_no_gradient(factor):
    def f(x, power, settings):
        return np.asarray(x) ** power

    def f_vjp(x, power, settings):
        slope = factor * power * np.asarray(x) ** (power - 1)
        return f(x, power, settings), lambda g: [g * slope, None, None]

    args = f, f_vjp, (X, 3, {"name": "cube", "unused": 1})
    if factor == 1:
        check_vjp(*args)
    else:
        assert names(failure(check_vjp, *args)) == {"f_vjp"}


def test_integer_arguments_and_outputs_get_the_tangents_that_jax_uses():
    def f(x, index):
        return jnp.sin(x)[index], jnp.argmax(x)

    check_jvp(f, partial(jax.jvp, f), (X, jnp.array([0, 2])))
    check_vjp(f, partial(jax.vjp, f), (X, jnp.array([0, 2])))


@pytest.mark.parametrize(
    ("f_vjp", "message"),
    [
        (jnp.sin, "`f_vjp` must return a pair"),
        (lambda x: (jnp.sin(x), lambda g: g), "structure"),
        (lambda x: (jnp.sin(x), lambda g: (g, g)), "structure"),
        (lambda x: (jnp.sin(x), lambda g: (g[:2],)), r"for x has shape \(2,\).*\(3,\)"),
    ],
)
def test_a_malformed_pullback_is_refused(f_vjp, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_vjp(lambda x: jnp.sin(x), f_vjp, (X,))
