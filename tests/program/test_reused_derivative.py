"""A second check reuses the derivative's trace, but never after anything in it has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import primitives
from jax.interpreters import ad
from twins import normal, with_backward, with_slope

from jgradcheck import check
from jgradcheck._problem import problem
from jgradcheck._program.transforms import reused


@pytest.fixture(autouse=True)
def traced(monkeypatch):
    """An item for each time that a derivative was traced. The smallest one may be reused."""
    calls, share = [], problem.with_shared_equations
    monkeypatch.setattr(reused, "_MIN_PLAIN_EQUATIONS", 0)
    monkeypatch.setattr(problem, "with_shared_equations", lambda p: calls.append(p) or share(p))
    return calls


def in_a_loop(fn):
    return lambda x: jax.lax.map(fn, x)


@pytest.mark.parametrize("around", [lambda fn: fn, in_a_loop])
@pytest.mark.parametrize("modes", ["rev", "fwd"])
def test_a_rule_whose_variable_changes_is_judged_as_it_now_stands(around, modes, traced):
    factor = 1.0

    def loss(x, batch):  # A new rule each time, since JAX remembers the body of a loop.
        return (around(with_slope(jnp.sin, lambda x: factor * jnp.cos(x)))(x) * batch).sum()

    def verdict(seed):
        return check(
            loss, normal(3, seed=seed), normal(3, seed=seed + 1), wrt=0, modes=modes
        ).verdict

    assert verdict(0) == "pass"
    traced.clear()
    assert (verdict(1), traced) == ("pass", [])
    factor = 1.1
    assert verdict(1) == "fail"
    factor = 1.0
    assert verdict(2) == "pass"


def test_an_array_that_only_the_rule_reads_is_never_stale(traced):
    scales = slopes = normal(3)

    def loss(x):
        return with_backward(lambda x: x * scales, lambda g, x: (g * slopes,))(x).sum()

    assert check(loss, normal(3)).ok
    scales = normal(3, seed=1)  # The two were one array, and now they are not.
    assert check(loss, normal(3)).verdict == "fail"
    traced.clear()
    slopes = scales + 0
    assert (check(loss, normal(3)).verdict, traced) == ("pass", [])


def test_an_array_that_the_rule_makes_is_never_stale():
    factor = 2
    rule = with_backward(lambda x: 2 * x, lambda g, x: (g * np.full(3, factor, "float32"),))
    assert check(rule, normal(3)).ok
    factor = 3
    assert check(rule, normal(3)).verdict == "fail"


def test_a_rule_that_is_told_which_operands_move():
    factor, product = 1.0, jax.custom_jvp(lambda x, y: x * y)

    def rule(xs, ts):
        if isinstance(ts[1], jax.custom_derivatives.SymbolicZero):
            return product(*xs), factor * xs[1] * ts[0]
        return product(*xs), xs[1] * ts[0] + xs[0] * ts[1]

    def fn(x):
        return product(x, jax.lax.stop_gradient(0 * x + 2))

    product.defjvp(rule, symbolic_zeros=True)
    assert check(fn, normal(3)).ok
    factor = 1.1
    assert check(fn, normal(3)).verdict == "fail"


def test_a_new_rule_for_one_of_jax_s_own_primitives(monkeypatch):
    assert check(jax.lax.sinh, normal(3)).ok
    monkeypatch.setitem(ad.primitive_jvps, primitives.sinh_p, lambda x, t: (jax.lax.sinh(*x), *t))
    assert check(jax.lax.sinh, normal(3)).verdict == "fail"


def test_equal_programs_from_other_lines_name_their_own():
    def first(x):
        return jnp.sqrt(x * x).sum() * 0

    def second(x):
        return jnp.sqrt(x * x).sum() * 0

    for fn in (first, second):
        (culprit,) = check(fn, jnp.zeros(2)).culprits
        assert culprit.line == fn.__code__.co_firstlineno + 1
