"""A declared stop or rule is trusted, and everything around it is still judged."""

import ast
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.lax import stop_gradient
from libraries import require
from twins import names, normal, on_host, sine

from jgradcheck import assert_gradients, audit, check, compare

X = normal(3)
BROKEN = sine(1.01)


def target(x):
    return stop_gradient(jnp.cos(x))


def identity_with(backward):
    @jax.custom_vjp
    def detour(x):
        return x

    detour.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return detour


@jax.custom_jvp
def quantise(x):
    return jnp.round(4 * x) / 4


quantise.defjvps(lambda t, _, x: t)
reverse = identity_with(lambda g: -0.3 * g)


def assert_twins(build, *args, **options):
    """`build(activation)` passes with the sine, and with a broken one names that alone."""
    sound = assert_gradients(build(jnp.sin), *args, **options)
    assert all(leaf.sensitivity < 1e-4 for leaf in sound.leaves)
    broken = check(build(BROKEN), *args, **options)
    assert (broken.verdict, names(broken)) == ("fail", {"suspect"})
    return sound


def in_scan(step):
    def loop(x):
        last, rows = jax.lax.scan(lambda c, k: (step(c) + k * x, c), x, X, reverse=True)
        return last + rows.sum(0)

    return loop


def in_while(step):
    def loop(x):
        limit = 2 + (x.sum() > 0)
        return jax.lax.while_loop(lambda c: c[0] < limit, lambda c: (c[0] + 1, step(c[1])), (0, x))[
            1
        ]

    return jax.vmap(loop)


def in_rule(step):
    @jax.custom_vjp
    def outer(x):
        return step(x)

    outer.defvjp(lambda x: (step(x), x), lambda x, g: jax.vjp(step, x)[1](g))
    return outer


def in_shard_map(step):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:3]), ("d",))
    return jax.shard_map(step, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))


CONTEXTS = {
    "jit of vmap": lambda step: jax.jit(jax.vmap(step)),
    "scan": in_scan,
    "while": in_while,
    "cond": lambda step: lambda x: jax.lax.cond(x[0] < 9, jax.checkpoint(step), jnp.cos, x),
    "rule": in_rule,
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_stop_is_held_wherever_it_stands(context):
    def build(activation):
        return CONTEXTS[context](lambda x: activation(x) * target(x))

    modes = ("fwd",) if context == "while" else ("rev",)
    report = assert_twins(build, X, intended=["target"], modes=modes)
    assert f"`target` at {__file__}:{target.__code__.co_firstlineno + 1}" in report.notes[0]


RULES = {
    "reversal": reverse,
    "straight-through": quantise,
    "clip": identity_with(lambda g: jnp.clip(g, -0.01, 0.01)),
    "fp8": identity_with(lambda g: (g * 1e-4).astype(jnp.float8_e4m3fn).astype(g.dtype)),
    "constant": identity_with(jnp.ones_like),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_fault_behind_a_trusted_rule_is_caught(rule):
    def build(activation):
        return in_scan(lambda x: jnp.tanh(RULES[rule](activation(x))))

    sound = assert_twins(build, X, intended=[RULES[rule]])
    assert not sound.preface  # The stand-in for a rule takes a gradient, but the user does not.


def test_a_fault_behind_a_trusted_kernel_is_caught():
    @jax.custom_vjp
    def kernel(x):
        return on_host(np.round, x)

    kernel.defvjp(lambda x: (kernel(x), None), lambda _, g: (on_host(np.negative, g),))
    assert_twins(lambda activation: lambda x: kernel(3 * activation(x)) ** 2, X, intended="kernel")


def test_the_figures_of_a_failure_are_those_of_the_real_gradient():
    def loss(x):
        return jnp.tanh(reverse(BROKEN(x))).sum()

    (leaf,) = check(loss, X, intended=[reverse]).leaves
    assert leaf.analytic == pytest.approx(float(jax.grad(loss)(X)[leaf.index]), rel=1e-5)


@pytest.mark.pinned_only
def test_an_ema_target_and_a_straight_through_stop_at_order_two():
    def build(activation):
        def loss(x):
            average = jax.tree.map(lambda v: stop_gradient(0.9 + 0.1 * v), x)
            h = activation(x)
            return ((h + stop_gradient(jnp.sign(h) - h) - average) ** 2 * x).sum()

        return loss

    assert_twins(build, X, intended=["loss"], order=2)


@pytest.mark.slow
def test_a_sampler_is_trusted_by_its_name():
    def build(activation):
        return lambda x: jax.random.gamma(jax.random.key(0), 2 + activation(x)) * x

    assert_twins(build, X[0], intended=[jax.random.gamma])


def test_a_rule_goes_by_the_name_of_the_library_function_that_calls_it():
    scale_gradient = require("optax").scale_gradient
    assert check(lambda x: scale_gradient(x, 0.5), X).verdict == "fail"
    assert check(lambda x: scale_gradient(x, 0.5), X, intended=[scale_gradient])


def test_a_function_does_not_vouch_for_the_stops_of_those_that_it_calls():
    def features(x):
        return stop_gradient(x) * x

    def loss(x):
        return features(x) * stop_gradient(x)

    report = check(loss, X, intended=["loss"])
    assert (report.verdict, names(report)) == ("fail", {"features"})
    assert check(loss, X, intended=["stop_gradient"])


def test_a_rule_given_as_an_object_is_told_from_its_namesake():
    other = identity_with(lambda g: 2 * g)

    def loss(x):
        return jax.vmap(reverse)(x) * jax.jit(other)(x)

    assert check(loss, X, intended=[reverse]).verdict == "fail"
    assert check(loss, X, intended=[jax.jit(other), reverse])


class Agent:
    def __call__(self, x):
        return reverse(x) * x * jax.tree.map(lambda v: stop_gradient(v), x)


def pasted(report):
    return ast.literal_eval(re.search(r"intended=(\[.*\])", " ".join(str(report).split()))[1])


def test_the_line_to_paste_mends_the_failure():
    intended = pasted(check(Agent(), X))
    assert intended == ["detour", "Agent.__call__"]
    assert check(Agent(), X, intended=intended)
    assert "intended" not in str(check(BROKEN, X))


def test_a_harmless_stop_is_not_named_beside_a_faulty_rule():
    def shifted(x):
        return jnp.log(jnp.exp(x - stop_gradient(x)) * jnp.exp(stop_gradient(x)))

    assert names(check(lambda x: shifted(BROKEN(x)), X)) == {"suspect"}


def test_a_stop_after_a_loop_without_a_gradient_is_named():
    def equilibrium(x):
        def step(z):
            return jnp.tanh(z / 2 + x)

        solved = jax.lax.while_loop(lambda z: jnp.abs(step(z) - z).max() > 1e-6, step, x)
        return step(stop_gradient(solved))

    report = check(equilibrium, X)
    assert names(report) == {"equilibrium"}
    assert check(equilibrium, X, intended=pasted(report))


def test_the_stop_of_a_library_is_offered_by_its_own_function():
    eqx = require("equinox")

    def loss(rate):
        return eqx.nn.Dropout(rate)(normal(8), key=jax.random.key(0))

    assert pasted(check(loss, jnp.float32(0.3))) == ["Dropout.__call__"]
    for item in ("Dropout.__call__", "loss"):
        assert check(loss, jnp.float32(0.3), intended=[item])


def test_a_lambda_vouches_for_no_other():
    first = lambda x: x * stop_gradient(x)  # noqa: E731
    second = lambda x: x + stop_gradient(x)  # noqa: E731
    assert check(lambda x: first(second(x)), X, intended=[first]).verdict == "fail"
    assert check(lambda x: first(second(x)), X, intended=[first, second])


def test_an_equinox_rule_by_name_and_by_object():
    eqx = require("equinox")

    @eqx.filter_custom_jvp
    def flip(x):
        return x

    flip.def_jvp(lambda xs, ts: (xs[0], -ts[0]))
    for item in ("flip", flip):
        assert "`flip`" in assert_gradients(flip, X, intended=[item]).notes[0]


@pytest.mark.parametrize(
    ("fn", "intended", "error", "message"),
    [
        (target, ["targt"], ValueError, "'targt' matches nothing.*: 'target'"),
        (target, [reverse], ValueError, "'detour' matches nothing"),
        (jax.nn.logsumexp, ["stop_gradient"], ValueError, "leave `intended` out"),
        (target, [1], TypeError, "`intended` must be a list"),
        (lambda x: target(x) if x[0] else x, ["target"], TypeError, "cannot be traced"),
    ],
)
def test_a_bad_declaration_is_refused(fn, intended, error, message):
    with pytest.raises(error, match=message):
        check(fn, X, intended=intended)


def test_audit_and_compare_take_declarations():
    def loss(activation, x):
        return reverse(activation(x)) * target(x)

    def reference(x):
        return jnp.sin(x) * jnp.cos(x)

    options = {"intended": [reverse, target]}
    assert audit(partial(loss, sine()), X, **options)
    assert names(audit(partial(loss, BROKEN), X, **options)) == {"suspect"}
    assert compare(partial(loss, jnp.sin), reference, X, **options)
    assert names(compare(partial(loss, BROKEN), reference, X, **options)) == {"suspect"}
    assert compare(partial(loss, jnp.sin), jnp.sin, X, **options).verdict == "fail"


STEPS = [target, reverse, quantise, jnp.tanh]


@pytest.mark.pinned_only
@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(steps=st.permutations(STEPS), place=st.integers(0, 3))
def test_a_fault_is_caught_in_any_order_of_departures(steps, place):
    def build(activation):
        def chain(x):
            for i, step in enumerate(steps):
                x = activation(x) if i == place else x
                x = x / 2 + step(x)
            return x

        return chain

    assert_twins(build, X, intended=STEPS[:3])


def test_aux_is_left_out_and_does_not_blunt_the_check():
    def build(activation):
        @jax.jit
        def loss(x):
            metrics = {
                "half": (x.astype(jnp.bfloat16) * 0.3).sum(),
                "host": on_host(np.sin, target(x)),
            }
            return activation(x).sum(), metrics

        return loss

    assert_twins(build, X, has_aux=True)
    assert audit(build(sine()), X, has_aux=True)
    assert compare(build(jnp.sin), lambda x: (jnp.sin(x).sum(), "other"), X, has_aux=True)


def test_has_aux_needs_a_pair():
    with pytest.raises(TypeError, match=r"`fn` must return a pair .* returned one array"):
        check(jnp.sin, normal(2), has_aux=True)
    with pytest.raises(TypeError, match="`reference` must return a pair"):
        compare(lambda x: (x, 1), jnp.sin, X, has_aux=True)
