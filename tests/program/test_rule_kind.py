"""Which equations count as custom rules, and where their parts are found."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jgradcheck._program.core.isolate import run_equation
from jgradcheck._program.core.rules import closed_over_count, primal_jaxpr, rule_kind, with_primal
from jgradcheck._program.core.walk import Site, sites


def sine(x):
    """In older JAX, `lax.sin` has a second positional parameter, which a rule would be given."""
    return lax.sin(x)


def with_vjp(fn):
    rule = jax.custom_vjp(fn)
    rule.defvjp(lambda x: (fn(x), None), lambda _, g: (7 * g,))
    return rule


def with_jvp(fn):
    rule = jax.custom_jvp(fn)
    rule.defjvps(lambda t, y, x: 7 * t)
    return rule


def last_equation(fn, *args):
    return jax.make_jaxpr(fn)(*args).eqns[-1]


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (with_vjp(sine), "custom_vjp"),
        (with_jvp(sine), "custom_jvp"),
        (lax.sin, None),
        (lax.stop_gradient, None),
        (jax.jit(with_vjp(sine)), None),  # The rule is the equation inside the call.
    ],
)
def test_the_kind_is_the_same_for_an_equation_and_its_site(fn, kind):
    eqn = last_equation(fn, 1.0)
    assert rule_kind(eqn) == rule_kind(Site(eqn)) == kind


@pytest.mark.parametrize("make", [with_vjp, with_jvp])
def test_the_parts_of_a_rule(make):
    eqn = last_equation(lambda scale, x: make(lambda x: lax.mul(scale, x))(x), 2.0, 1.0)
    assert [site.name for site in sites(primal_jaxpr(eqn))] == ["mul"]
    assert closed_over_count(eqn) == 1


def test_the_constants_of_a_scan_are_not_those_of_a_rule():
    eqn = last_equation(lambda a: lax.scan(lambda c, _: (a * c, None), a, length=2), 1.0)
    assert closed_over_count(eqn) == 0


@pytest.mark.parametrize("make", [with_vjp, with_jvp])
def test_a_rule_keeps_its_derivative_around_another_function(make):
    x = jnp.float32(1)
    eqn = last_equation(make(sine), x)
    rule = with_primal(eqn, jax.make_jaxpr(lax.add)(x, x), closed_over=list(eqn.invars))
    assert run_equation(rule, [2 * x, x]) == [3]
    assert jax.grad(lambda y: run_equation(rule, [2 * x, y])[0])(x) == 7
