"""A solver's result depends a little on its starting guess, and its rule rightly ignores that."""

import jax
import jax.numpy as jnp
import pytest
from libraries import require
from twins import names, sine

from jgradcheck import audit, check

A, GUESS = jnp.array([0.3, 0.8]), jnp.array([1.0, 2.0])


def implicit(update, tolerance, share_of_a):
    """The fixed point of `update`. Its rule is right if `share_of_a` is `update`'s slope in `a`."""

    @jax.custom_vjp
    def solve(a, guess):
        return jax.lax.while_loop(
            lambda pair: jnp.abs(pair[0] - pair[1]).max() > tolerance,
            lambda pair: (pair[1], update(a, pair[1])),
            (guess, update(a, guess)),
        )[1]

    def backward(x, g):
        return share_of_a * g / (1 + jnp.sin(x) / 2), jnp.zeros_like(x)

    solve.defvjp(lambda a, guess: (solve(a, guess),) * 2, backward)
    return solve


def verdicts(solve):
    return [leaf.verdict for leaf in check(solve, A, GUESS).leaves]


@pytest.mark.parametrize(("tolerance", "verdict"), [(1e-5, "inconclusive"), (0.3, "fail")])
def test_a_guess_is_no_fault_unless_the_result_depends_on_it(tolerance, verdict):
    assert verdicts(implicit(lambda a, x: jnp.cos(x) / 2 + a, tolerance, 1))[1] == verdict


@pytest.mark.parametrize(("share", "verdict"), [(1e-4, "pass"), (0, "fail")])
def test_a_weak_parameter_is_not_taken_for_a_guess(share, verdict):
    assert verdicts(implicit(lambda a, x: jnp.cos(x) / 2 + 1e-4 * a, 1e-6, share))[0] == verdict


@pytest.mark.slow
def test_an_audit_leaves_the_buffers_of_an_ode_solver_to_its_rule():
    diffrax = require("diffrax")

    def end(y):
        term = diffrax.ODETerm(lambda t, y, _: -jnp.tanh(y))
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.5, sine(1.1)(y), max_steps=2).ys

    report = audit(end, A)
    assert names(report) == {"suspect"}
    assert "maybe_set" not in {rule.name for rule in report.rules}
