"""A search finds where a function departs from a plain version, and not where that one fails."""

import jax
import jax.numpy as jnp
from twins import normal

from jgradcheck import explore

X = normal(3)
VALUES = {"vary": "values", "budget": 256}


def reproduced(report, **functions):
    *body, last = report.witness.code.splitlines()
    exec("\n".join(body), functions)
    return eval(last, functions)


def plain(x):
    return jnp.log1p(jnp.exp(x))


def test_a_value_that_is_wrong_in_a_tail_is_found_and_an_overflow_of_the_reference_is_not():
    def fast(x):
        return jax.nn.softplus(x) + jnp.where(x > 30, 1.0, 0.0)

    sound = explore(jax.nn.softplus, X, reference=plain, **VALUES)
    assert sound.ok and "match the reference wherever" in str(sound)
    report = explore(fast, X, reference=plain, **VALUES)
    assert report.verdict == "fail" and report.witness.args[0].max() > 30
    assert report.witness.code.endswith("jgradcheck.compare(fast, plain, x)")
    assert reproduced(report, fast=fast, plain=plain).verdict == "fail"


def test_two_slopes_at_a_kink_are_both_right():
    assert explore(jax.nn.relu, X, reference=lambda x: jnp.maximum(x, 0), **VALUES)


def test_the_gradient_is_held_to_the_autodiff_of_the_reference():
    def rounded(x, limit=jnp.inf):
        passed = jnp.where(x > limit, 0, x)
        return passed + jax.lax.stop_gradient(jnp.round(x) - passed)

    assert explore(rounded, X, reference=rounded, **VALUES)
    report = explore(lambda x: rounded(x, 40), X, reference=rounded, **VALUES)
    assert report.verdict == "fail" and report.witness.args[0].max() > 40


def test_a_batching_rule_is_held_to_a_loop_over_the_reference():
    @jax.custom_batching.custom_vmap
    def double(x):
        return 2 * x

    double.def_vmap(lambda size, batched, x: (2 * x[::-1], True))
    functions = {"fn": lambda x: double(x), "reference": lambda x: 2 * x}
    options = {"vary": "contexts", "modes": ("fwd",), "budget": 8}
    report = explore(functions["fn"], X, reference=functions["reference"], **options)
    assert report.witness.context == "under vmap"
    assert reproduced(report, **functions).verdict == "fail"
