"""What `check` says about functions built with our rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgradcheck import check, fn_with_custom_grad, recompute_grad, rev_block, transform_gradients

W, X = np.float32(np.random.default_rng(0).uniform(-1, 1, (2, 3, 3)))


def project(w, x):
    return jnp.tanh(x @ w)


def assert_blames(report, fn):
    assert report.verdict == "fail"
    assert [(c.name, c.file) for c in report.culprits] == [(fn.__name__, __file__)]


@pytest.mark.parametrize("explicit", [True, False])
def test_a_wrong_grad_fn_is_reported_under_the_users_function(explicit):
    def loss_with(factor):
        @fn_with_custom_grad
        def decorate(inputs, variables, outputs, output_grads, vjp):
            grad_inputs, grad_vars = vjp(output_grads)
            return grad_inputs, [factor * grad for grad in grad_vars]

        def loss(w, x):
            def closure(x):
                return project(w, x)

            return (decorate(project, w) if explicit else decorate(closure))(x).sum()

        return loss

    assert check(loss_with(1.0), W, X).verdict == "pass"
    report = check(loss_with(1.1), W, X)
    assert {leaf.path: leaf.verdict for leaf in report.leaves} == {"w": "fail", "x": "pass"}
    (culprit,) = report.culprits
    assert (culprit.name, culprit.file) == ("project" if explicit else "closure", __file__)
    assert not explicit or culprit.line == project.__code__.co_firstlineno


def test_a_second_run_that_differs_is_reported_under_the_users_function():
    def same_both_times(w, x, is_recomputing):
        return project(w, x)

    def drifting(w, x, is_recomputing):
        return project(w, x + 0.1 * is_recomputing)

    assert check(recompute_grad(same_both_times), W, X).verdict == "pass"
    assert_blames(check(recompute_grad(drifting), W, X), drifting)


@jax.custom_vjp
def broken_sin(x):
    return jnp.sin(x)


broken_sin.defvjp(lambda x: (jnp.sin(x), x), lambda x, dy: (-jnp.cos(x) * dy,))


@pytest.mark.slow
def test_a_wrong_rule_inside_a_reversible_block_is_the_culprit():
    def block_with(g):
        return lambda w, x: rev_block(x, -x, project, g, 2, f_variables=jnp.stack([w, w.T]))

    assert check(block_with(jnp.sin), W, X).verdict == "pass"
    assert_blames(check(block_with(broken_sin), W, X), broken_sin)


def test_the_transforms_can_be_differentiated():
    def transformed(grads, factor, limit):
        return transform_gradients(grads, multipliers={"clipped": factor}, clip_norm=limit)

    assert check(transformed, {"clipped": W, "kept": X / 10}, 3.0, 1.0).verdict == "pass"
