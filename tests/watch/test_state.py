"""A rule is checked after the run, and must then be the rule that was called."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgradcheck
from jgradcheck._watch import limits

X = np.array([0.3, 0.7, 1.1], np.float32)
TWINS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
FACTOR = 1
OPTIONS = {"factor": 1}
FLAGS = SimpleNamespace(factor=1)


class Defaults:
    factor = 1

    def read(self):
        return self.factor


LAYER = Defaults()

pytestmark = pytest.mark.usefixtures("keep_compiled_code")


def sine(factor):
    """Its derivative is scaled by what `factor()` gives."""
    rule = jax.custom_vjp(lambda x: jnp.sin(x))
    rule.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor() * g * jnp.cos(x),))
    return rule


def the_rule_called_by(run):
    with jgradcheck.watch(__file__) as watch:
        run()
    (rule,) = (rule for rule in watch.report.rules if rule.calls)
    return rule


PLACES = {
    "global": (lambda: FACTOR, lambda patch: partial(patch.setitem, globals(), "FACTOR")),
    "key": (lambda: OPTIONS["factor"], lambda patch: partial(patch.setitem, OPTIONS, "factor")),
    "attribute": (lambda: FLAGS.factor, lambda patch: partial(patch.setattr, FLAGS, "factor")),
    "class": (lambda: LAYER.read(), lambda patch: partial(patch.setattr, Defaults, "factor")),
    "instance": (LAYER.read, lambda patch: partial(patch.setitem, vars(LAYER), "factor")),
}


@TWINS
@pytest.mark.parametrize("place", PLACES)
def test_a_variable_has_the_value_that_it_had_in_the_call(place, factor, verdict, monkeypatch):
    read, setter = PLACES[place]
    write, later = setter(monkeypatch), 3 - factor

    def run():
        if factor != 1:
            write(factor)
        sine(read)(X)
        write(later)

    assert the_rule_called_by(run).verdict == verdict
    assert read() == later


@TWINS
def test_a_closure_over_a_loop_variable(factor, verdict):
    def run():
        for scale in (2.0, 3.0):
            rule = jax.custom_jvp(lambda x: scale * jnp.sin(x))  # noqa: B023
            rule.defjvps(lambda t, _, x, slope=factor * scale: slope * t * jnp.cos(x))
            jax.jit(rule)(X)

    assert the_rule_called_by(run).verdict == verdict


@TWINS
def test_each_rule_from_a_factory_is_checked(factor, verdict):
    def run():
        for _ in range(2 * limits.SAMPLES):
            sine(lambda: 1)(X)
        sine(lambda: factor)(X)

    assert the_rule_called_by(run).verdict == verdict


def power(wrong_at):
    @partial(jax.custom_jvp, nondiff_argnums=(1,))
    def raised(x, p):
        return x**p

    raised.defjvp(
        lambda p, xs, ts: (xs[0] ** p, (p + (p == wrong_at)) * xs[0] ** (p - 1) * ts[0]),
    )
    return raised


@pytest.mark.parametrize(("wrong_at", "verdict"), [(None, "pass"), (2.5, "fail")])
def test_each_setting_is_checked_up_to_a_limit(wrong_at, verdict, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLES", 1)
    monkeypatch.setattr(limits, "SETTINGS", 2)
    rule = power(wrong_at)
    found = the_rule_called_by(lambda: [rule(X, p) for p in (1.5, 1.5, 2.5, 3.5)])
    assert found.verdict == verdict
    assert "Only its first 2 sets of settings were checked." in found.detail


def test_a_tracer_in_a_global_is_not_kept_from_the_leak_checker():
    def with_context(x):
        OPTIONS["factor"] = x[0]
        y = sine(lambda: OPTIONS["factor"])(x)
        OPTIONS["factor"] = 1
        return y

    def run():
        with jax.checking_leaks():
            jax.jit(with_context)(X)

    found = the_rule_called_by(run)
    assert (found.verdict, "checking for leaks" in found.detail) == ("inconclusive", True)


def plain_cube(x):
    return x**3


cube = jax.custom_jvp(plain_cube)
cube.defjvps(lambda t, _, x: 2 * x**2 * t)


def test_the_printed_code_calls_the_rule_and_not_the_function_inside_it():
    watched = the_rule_called_by(lambda: cube(X)).report
    for report in (watched, jgradcheck.explore(cube, X)):
        assert report.witness.code.splitlines()[-1] == "jgradcheck.check(cube, x)"
