"""Rules that are built on hijax are rules like any other."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from twins import names, normal, on_host

from jgradcheck import audit, check, explore, watch
from jgradcheck._program.core.hijax import base_class
from jgradcheck._watch.definitions import definitions
from jgradcheck._watch.internals import context_flags, with_flags

pytestmark = [
    pytest.mark.skipif("custom_vjp3" not in context_flags(), reason="This JAX has no hijax rules."),
    pytest.mark.usefixtures("keep_compiled_code", "on_hijax"),
]
needs_defremat = pytest.mark.skipif(
    not hasattr(jax.custom_vjp, "defremat"), reason="This JAX has no `defremat`."
)
X = normal(3)


@pytest.fixture
def on_hijax():
    with with_flags({name: True for name in context_flags() if name.endswith("3")}):
        yield


def with_vjp(factor, extra=lambda x: 0):
    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def wave(rate, x):
        return jnp.sin(rate * x) + extra(x)

    def backward(rate, x, g):
        return (factor * rate * g * jnp.cos(rate * x),)

    wave.defvjp(lambda rate, x: (wave(rate, x), x), backward)
    return lambda x: wave(2.0, x)


def as_primitive(factor, function=jnp.sin):
    class wave(base_class()):
        def __init__(self, x):
            self.in_avals, self.out_aval, self.params = (jax.typeof(x),), jax.typeof(x), {}
            super().__init__()

        def expand(self, x):
            return function(x) + jnp.zeros(x.shape)  # These zeros are float64 if traced too late.

        def vjp_fwd(self, nonzero, x):
            return self(x), x

        def vjp_bwd_retval(self, x, g):
            return (factor * g * jnp.cos(x),)

    return lambda x: wave(x)(x)


def with_remat(factor):
    @jax.custom_vjp
    def wave(x):
        return jnp.sin(x)

    def again(x, g):
        return (factor * g * jnp.cos(x),)

    wave.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))
    wave.defremat(lambda x: (jnp.sin(x), ()), lambda _, x: (jnp.sin(x), x), again)
    return wave


def in_scan(fn):
    return jax.jit(lambda x: lax.scan(lambda c, _: (fn(c), None), x, length=2)[0])


def rows(report):
    return [(rule.name, rule.kind, rule.verdict) for rule in report.rules if rule.calls != 0]


CASES = pytest.mark.parametrize(
    ("make", "around", "kind"),
    [
        (with_vjp, lambda fn: jax.checkpoint(jax.vmap(fn)), "custom_vjp"),
        (as_primitive, in_scan, "hijax"),
    ],
)


@CASES
def test_audit_culprits_and_intended_see_the_rule(make, around, kind):
    sound, broken = around(make(1.0)), around(make(1.5))
    assert rows(audit(sound, X)) == [("wave", kind, "pass")]
    assert rows(audit(broken, X)) == [("wave", kind, "fail")]
    (culprit,) = check(broken, X).culprits
    assert (culprit.name, culprit.file) == ("wave", __file__)
    assert "Its backward function is" in culprit.why
    assert check(broken, X, intended=["wave"]).ok


@CASES
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_a_watch_sees_the_rule(make, around, kind, factor, verdict):
    with watch(__file__) as watching:
        jax.jit(around(make(factor)))(X)
    assert rows(watching.report) == [("wave", kind, verdict)]


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_an_intended_stop_inside_a_rule_leaves_the_rule_under_test(factor, verdict):
    rule = with_vjp(factor, extra=lambda x: lax.stop_gradient(x))
    assert check(rule, X, intended="stop_gradient").verdict == verdict


def test_a_stop_under_a_checkpoint_is_named():
    def halted(x):
        return x * lax.stop_gradient(x)

    assert names(check(jax.checkpoint(halted), X)) == {"halted"}
    assert check(jax.checkpoint(halted), X, intended="halted").ok


@pytest.mark.parametrize(("factor", "culprits"), [(1.0, set()), (1.5, {"wave"})])
def test_a_primitive_around_a_callback(factor, culprits):
    report = check(as_primitive(factor, partial(on_host, np.sin)), X)
    assert (report.ok, names(report)) == (not culprits, culprits)


@needs_defremat
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_the_rule_for_rematerialisation(factor, verdict):
    wave = with_remat(factor)
    assert audit(wave, X).ok  # Outside a checkpoint, the other rule runs.
    assert audit(jax.checkpoint(wave), X).verdict == verdict
    report = explore(wave, X, vary=("contexts",))
    assert report.verdict == verdict
    if not report.ok:
        assert report.witness.context == "under jax.checkpoint"
        assert "`again`" in report.culprits[0].why
    with watch(__file__) as watching:
        wave(X)
    assert rows(watching.report) == [("wave", "custom_vjp", verdict)]


def test_a_primitive_that_is_never_called_can_be_listed(tmp_path):
    file = tmp_path / "ops.py"
    file.write_text(
        "class Rule(hijax.HiPrim):\n    def jvp(self, xs, ts): ...\n"
        "class NoRule(hijax.HiPrim):\n    def expand(self, x): ...\n"
    )
    assert [(each.name, each.kind) for each in definitions(str(file))] == [("Rule", "hijax")]


@pytest.mark.parametrize("make", [with_vjp, as_primitive])
def test_a_second_check_compiles_only_if_the_rule_or_its_function_changed(make, compilations):
    assert check(make(1.0), X).ok
    other = normal(3, seed=1)
    compilations.clear()
    assert check(make(1.0), other).ok and not compilations
    assert check(make(1.1), X).verdict == "fail"
    assert check(make(1.0, jnp.tanh), X).verdict == "fail"
