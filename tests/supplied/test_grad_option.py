"""What `grad` may return, which options it combines with, and where it is accepted."""

import jax
import jax.numpy as jnp
import pytest
from twins import normal

from jgradcheck import GradientError, assert_gradients, audit, check, explore
from jgradcheck.testing import GradientTestCase

PARAMS, X = {"w": normal(3, 2), "b": normal(2)}, normal(4, 3)
TWINS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.5, "fail")])
BOTH = ["params['b']", "params['w']"]


def loss(params, x):
    return jnp.tanh(x @ params["w"] + params["b"]).sum()


def with_metrics(params, x):
    return loss(params, x), {"mean": x.mean(), "count": 4}


gradient = jax.grad(loss)


def times(factor, grad):
    return lambda *args: jax.tree.map(lambda g: factor * g, grad(*args))


@TWINS
@pytest.mark.parametrize(
    ("grad", "wrt", "paths"),
    [
        (gradient, None, BOTH),
        (jax.grad(loss, (0, 1)), None, [*BOTH, "x"]),
        (jax.grad(loss, (1, 0)), (1, 0), [*BOTH, "x"]),
        (jax.grad(loss, 1), 1, ["x"]),
        (jax.grad(loss, (1,)), [1], ["x"]),
        (gradient, "params['b']", ["params['b']"]),
        (lambda *args: gradient(*args)["b"], "params['b']", ["params['b']"]),
        (gradient, lambda path: "'b'" in path, ["params['b']"]),
    ],
)
def test_the_leaves_that_it_covers(grad, wrt, paths, factor, verdict):
    report = check(loss, PARAMS, X, grad=times(factor, grad), wrt=wrt)
    assert {leaf.path: leaf.verdict for leaf in report.leaves} == dict.fromkeys(paths, verdict)


@TWINS
def test_auxiliary_data(factor, verdict):
    def pair(*args):
        return times(factor, gradient)(*args), "aux"

    def both(*args):
        return with_metrics(*args), pair(*args)[0]

    for fn, grad in (with_metrics, times(factor, gradient)), (with_metrics, pair), (both, True):
        assert check(fn, PARAMS, X, grad=grad, has_aux=True).verdict == verdict


@TWINS
def test_a_jacobian_of_several_outputs(factor, verdict):
    def fn(params):
        return {"y": jnp.sin(X @ params["w"]), "size": 4, "total": params["b"].sum()}

    def jacobian(params):
        blocks = jax.jacobian(lambda p: fn(p) | {"size": None})(params)
        return blocks | {"total": {"w": None, "b": factor * blocks["total"]["b"]}}

    assert [leaf.verdict for leaf in check(fn, PARAMS, grad=jacobian).leaves] == [verdict, "pass"]


@TWINS
def test_intended(factor, verdict):
    def fn(x):
        return (x * jax.lax.stop_gradient(jnp.sin(x))).sum()

    report = check(fn, normal(3), grad=times(factor, jnp.sin), intended=["stop_gradient"])
    assert report.verdict == verdict
    assert 'intended=["fn"]' in str(check(fn, normal(3), grad=jnp.sin))


def test_constrain():
    def fn(a):
        return (a**2).sum()

    def right_if_symmetric(a):
        return 2 * a + jnp.array([[0, 1], [-1, 0]])

    a, symmetric = jnp.array([[2.0, 1], [1, 3]]), {"a": "symmetric"}
    assert check(fn, a, grad=right_if_symmetric, constrain=symmetric).ok
    assert not check(fn, a, grad=right_if_symmetric).ok
    assert not check(fn, a, grad=times(2, right_if_symmetric), constrain=symmetric).ok


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1 + 3e-5, "fail")])
def test_exhaustive(factor, verdict):
    def grad(x):
        return jnp.cos(x).at[77].multiply(factor)

    x = normal(4000) / 4
    assert check(lambda x: jnp.sin(x).sum(), x, grad=grad, exhaustive=True).verdict == verdict


def changed(**leaves):
    return lambda *args: gradient(*args) | leaves


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"grad": changed(w=jnp.ones((2, 3)))},
            ValueError,
            r"\(2, 3\) for params\['w'\].*\(3, 2\)",
        ),
        ({"grad": changed(b=jnp.ones(2, int))}, TypeError, r"int32.*params\['b'\].*float32"),
        ({"grad": changed(b=jnp.ones(2, complex))}, TypeError, "real floats"),
        ({"grad": changed(c=1.0)}, TypeError, r"\['c'\].*params\['b'\] \(2,\)"),
        ({"grad": lambda p, x: {"w": p["w"]}}, TypeError, r"no gradient for params\['b'\] \(2,\)"),
        ({"grad": lambda p, x: jnp.ones(8)}, TypeError, r"\(8,\).*params\['w'\] \(3, 2\)"),
        ({"grad": jax.value_and_grad(loss)}, TypeError, "`grad=True`"),
        ({"grad": changed(b=jnp.ones((4, 2)))}, ValueError, "each device's copy"),
        ({"grad": gradient, "wrt": 1}, TypeError, r"x \(4, 3\)"),
        ({"grad": True}, TypeError, r"must return a pair \(value, gradient\)"),
        ({"grad": PARAMS}, TypeError, "`grad` must be a function"),
        ({"grad": gradient, "order": 2}, ValueError, "`order=2` cannot be used with `grad`"),
        ({"grad": gradient, "modes": "fwd"}, ValueError, "`modes` cannot be used with `grad`"),
    ],
)
def test_what_does_not_fit_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        check(loss, PARAMS, X, **options)


def test_calls_that_cannot_take_it():
    with pytest.raises(TypeError, match="has_aux=True"):
        check(with_metrics, PARAMS, X, grad=gradient)
    with pytest.raises(ValueError, match="wrt=1"):
        check(lambda n, x: n * x.sum(), 2, X, grad=lambda n, x: x)
    with pytest.raises(TypeError, match="`grad` is not an option"):
        audit(loss, PARAMS, X, grad=gradient)
    with pytest.raises(TypeError, match="`reference` and `grad`"):
        explore(loss, PARAMS, X, grad=gradient, reference=loss)


def test_every_assertion_takes_it(gradcheck):
    for assertion in assert_gradients, gradcheck, GradientTestCase().assertGradients:
        assert assertion(loss, PARAMS, X, grad=gradient).leaves[0].supplied_by == "loss"
        with pytest.raises(GradientError):
            assertion(loss, PARAMS, X, grad=times(1.5, gradient))


def test_an_assertion_on_a_step_warns():
    with pytest.warns(UserWarning, match="was not judged"):
        assert_gradients(lambda x: x - jax.grad(lambda x: jnp.sin(x).sum())(x), normal(3))


@pytest.mark.parametrize("broken", [False, True])
def test_a_search_finds_the_rows_that_accumulation_drops(broken):
    def fn(w, x):
        return jnp.sin(x * w).sum()

    def grad(w, x):
        used = x[: len(x) // 2 * 2] if broken else x
        return (used * jnp.cos(used * w)).sum()

    report = explore(fn, jnp.float32(0.7), normal(4), grad=grad, vary="shapes", budget=1024)
    assert report.ok != broken
    assert report.ok or len(report.witness.args[1]) % 2 == 1
