"""What a watch sees of the rules in this file, and what it leaves alone."""

import gc
import weakref
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax._src import core, pjit
from twins import normal

import jgradcheck
from jgradcheck import Report
from jgradcheck._runtime.x64 import enable_x64
from jgradcheck._watch import limits, replay
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.session import Session
from jgradcheck._watch.settings import Settings

X = np.array([0.3, 0.7, 1.1], np.float32)
BATCH = np.stack([X, X + 1, X + 2, X + 3])
TWINS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])

pytestmark = pytest.mark.usefixtures("keep_compiled_code")


def sine(factor=1):
    @jax.custom_vjp
    def squash(x):
        return jnp.sin(x)

    squash.defvjp(lambda x: (squash(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return squash


def watched(run, **options):
    """The rules that `run` calls."""
    with jgradcheck.watch(__file__, **options) as watch:
        run()
    return [rule for rule in watch.report.rules if rule.calls]


def recorded(run):
    """The samples that would be checked."""
    session = Session(Scope.of([__file__]), Settings(), explore=False, seed=0)
    session.start()
    try:
        run()
    finally:
        session.stop()
    return [
        x for capture in session._recorder.recording.captures for x in replay.samples(capture, {})
    ]


def total(fn):
    return lambda x: fn(x).sum()


def scanned(rule):
    return lambda xs: lax.scan(lambda carry, x: (carry, rule(x)), 0.0, xs)[1]


def looped(rule):
    def step(state):
        return state[0] + 1, state[1] + rule(jnp.asarray(BATCH)[state[0]])

    return lambda xs: lax.while_loop(lambda state: state[0] < 4, step, (0, xs[0]))[1]


def sharded(rule):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    spec = jax.P("d")
    return jax.shard_map(lambda x: rule(x[0])[None], mesh=mesh, in_specs=spec, out_specs=spec)


def through_a_jaxpr(fn):
    def call(x):
        closed = jax.make_jaxpr(fn)(x)
        return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, x)[0]

    return call


CONTEXTS = {
    "vmap": jax.vmap,
    "vmap along another axis": lambda rule: lambda xs: jax.vmap(rule, 1)(xs.T),
    "scan": scanned,
    "while": looped,
    "shard_map": sharded,
    "jit of shard_map": lambda rule: jax.jit(sharded(rule)),
    "jit of grad of shard_map": lambda rule: jax.jit(jax.grad(total(sharded(rule)))),
    "lower and compile": lambda rule: lambda xs: jax.jit(scanned(rule)).lower(xs).compile()(xs),
    "donation": lambda rule: lambda xs: jax.jit(jax.vmap(rule), donate_argnums=0)(jnp.array(xs)),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_first_and_last_arguments_are_recorded(context):
    found = recorded(lambda: CONTEXTS[context](sine())(BATCH))
    assert sorted({tuple(np.asarray(x.leaves[0])) for x in found}) == [tuple(X), tuple(X + 3)]


LAYERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "jaxpr": through_a_jaxpr,
    "vmap": lambda fn: lambda x: jax.vmap(fn)(x[None])[0],
    "scan": lambda fn: lambda x: scanned(fn)(x[None])[0],
    "cond": lambda fn: lambda x: lax.cond(x[0] > 0, lambda: fn(x), lambda: fn(-x)),
}


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(sorted(LAYERS)), max_size=4), st.none() | st.integers(0, 4))
def test_any_nesting_gives_the_real_arguments(layers, grad_at):
    rule, steps = sine(), [LAYERS[name] for name in layers]
    if grad_at is not None:
        steps.insert(grad_at, lambda fn: jax.grad(total(fn)))
    fn = lambda x: rule(2 * x)  # noqa: E731
    for step in steps:
        fn = step(fn)
    found = recorded(lambda: fn(jnp.asarray(X)))
    assert {tuple(np.asarray(x.leaves[0])) for x in found} == {tuple(2 * X)}
    assert any(x.differentiated for x in found) == (grad_at is not None)


@TWINS
def test_a_rule_is_checked_and_named(factor, verdict):
    (rule,) = watched(lambda: jax.jit(jax.grad(total(scanned(sine(factor)))))(BATCH))
    assert (rule.name, rule.kind, rule.file) == ("squash", "custom_vjp", __file__)
    assert (rule.verdict, rule.calls, rule.signatures) == (verdict, 1, ("float32[3]",))
    assert [culprit.name for culprit in rule.report.culprits] == ["squash"] * (factor != 1)


def of_jvp(factor):
    @partial(jax.custom_jvp, nondiff_argnums=(0,))
    def mine(power, x, scale=1.5):
        return scale * x**power

    mine.defjvp(lambda n, xs, ts: jax.jvp(lambda x, s: s * x**n, xs, (factor * ts[0], ts[1])))
    return partial(mine, 3, scale=2.0)


def of_custom_gradient(factor):
    @jax.custom_gradient
    def mine(x):
        return jnp.sin(x), lambda g: (factor * g * jnp.cos(x),)

    return mine


def of_ours(factor):
    @jgradcheck.fn_with_custom_grad(lambda xs, _, ys, gs: ([factor * gs[0] * jnp.cos(xs[0])], []))
    def mine(x):
        return jnp.sin(x)

    return mine


def of_equinox_vjp(factor):
    @eqx.filter_custom_vjp
    def mine(x, weights):
        return jnp.sin(x) * weights

    mine.def_fwd(lambda perturbed, x, weights: (jnp.sin(x) * weights, None))
    mine.def_bwd(lambda saved, g, perturbed, x, weights: factor * g * jnp.cos(x) * weights)
    return lambda x: mine(x, jnp.asarray(X))


def of_equinox_jvp(factor):
    @eqx.filter_custom_jvp
    def mine(x):
        return jnp.sin(x)

    mine.def_jvp(lambda xs, ts: (jnp.sin(xs[0]), factor * ts[0] * jnp.cos(xs[0])))
    return mine


def of_a_closure(factor):
    def layer(x):
        shift = lax.stop_gradient(jnp.cos(x))

        @jax.custom_vjp
        def mine(y):
            return jnp.sin(y + shift)

        mine.defvjp(lambda y: (mine(y), y), lambda y, g: (factor * g * jnp.cos(y + shift),))
        return scanned(mine)(x[None])

    return jax.jit(layer)


@TWINS
@pytest.mark.parametrize(
    "make", [of_jvp, of_custom_gradient, of_ours, of_equinox_vjp, of_equinox_jvp, of_a_closure]
)
def test_every_kind_of_rule_is_seen_when_it_is_only_evaluated(make, factor, verdict):
    (rule,) = watched(lambda: make(factor)(jnp.asarray(X)))
    assert (rule.name, rule.verdict, rule.file) == ("mine", verdict, __file__), rule.detail


def test_the_call_that_defjvps_makes_of_its_own_rule_is_not_another():
    rule = jax.custom_jvp(lambda x: jnp.sin(x))
    rule.defjvps(lambda t, _, x: t * jnp.cos(x))
    (found,) = watched(lambda: jax.grad(total(rule))(X))
    assert (found.verdict, found.calls, found.detail) == ("pass", 1, "")


def test_a_rule_is_checked_in_the_precision_that_it_was_called_in():
    def run():
        with enable_x64(True):
            sine(1 + 1e-5)(jnp.asarray(X, jnp.float64))

    (rule,) = watched(run)
    assert (rule.verdict, rule.signatures) == ("fail", ("float64[3]",))


@jax.custom_vjp
def weighted(x, w):
    return x * w


weighted.defvjp(lambda x, w: (x * w, w), lambda w, g: (g * w, None))


@pytest.mark.parametrize(
    ("use", "verdict"),
    [
        (lambda x: jax.grad(lambda x: weighted(x, X).sum())(x), "pass"),
        (lambda x: weighted(x, 2.0), "pass"),
        (lambda x: weighted(x, x + 1), "inconclusive"),
        (lambda x: jax.grad(jax.jit(lambda w: weighted(X, w).sum()))(x), "fail"),
    ],
)
def test_a_missing_derivative_is_a_fault_if_it_is_asked_for(use, verdict):
    (rule,) = watched(lambda: use(jnp.asarray(X)))
    assert rule.verdict == verdict
    assert verdict == "fail" or "no derivative for w" in rule.detail


def test_a_rule_that_could_not_be_checked_says_why():
    @jax.custom_vjp
    def unfinished(x):
        return x

    def backward(_, g):
        raise NotImplementedError("to do")

    unfinished.defvjp(lambda x: (x, None), backward)
    with jgradcheck.watch(__file__) as watch:
        unfinished(X), jax.eval_shape(sine(), X)
    details = {rule.name: (rule.verdict, rule.detail) for rule in watch.report.rules if rule.calls}
    assert watch.report.verdict == "inconclusive"
    assert details["squash"][0] == details["unfinished"][0] == "inconclusive"
    assert "got no values" in details["squash"][1]
    assert "NotImplementedError: to do" in details["unfinished"][1]


@pytest.mark.pinned_only
@TWINS
def test_the_rule_around_an_intended_one_is_judged_on_the_rest(factor, verdict):
    inner = sine(-1)

    @jax.custom_jvp
    def outer(x):
        return inner(x) * x

    outer.defjvps(lambda t, _, x: t * (jax.grad(total(inner))(x) * x + factor * inner(x)))
    with jgradcheck.watch(__file__, intended=["squash", "gone"]) as watch:
        inner(X)
    assert watch.report.ok
    assert [rule.name for rule in watch.report.rules if rule.intended] == ["squash"]
    assert watch.report.notes == ("`intended` item 'gone' matches no rule.",)
    rules = watched(lambda: outer(X), intended=[inner])
    assert [(r.verdict, r.intended) for r in rules if r.name == "outer"] == [(verdict, False)]


@pytest.mark.pinned_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (2, "fail")])
def test_a_rule_for_symmetric_matrices_raises_no_alarm(factor, verdict):
    @jax.custom_jvp
    def square(a):
        return a @ a.T

    square.defjvps(lambda t, _, a: factor * (t @ a + a @ t))
    (rule,) = watched(lambda: square(np.outer(X, X)))
    assert rule.verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (2, "fail")])
def test_an_output_without_a_derivative_raises_no_alarm(factor, verdict):
    @jax.custom_vjp
    def solve(x):
        return jnp.sin(x), {"residual": x.sum()}

    solve.defvjp(
        lambda x: (solve(x), x), lambda x, g: (factor * g[0] * jnp.cos(x) + 0 * g[1]["residual"],)
    )
    (rule,) = watched(lambda: solve(X))
    assert (rule.verdict, "output[1]['residual']" in rule.detail) == (verdict, factor == 1)


@pytest.mark.pinned_only
@TWINS
def test_a_statistic_does_not_make_an_operand_look_forgotten(factor, verdict):
    @jax.custom_vjp
    def solve(x, w):
        return x + jnp.sin(w), 1e3 * w.sum()

    solve.defvjp(lambda x, w: (solve(x, w), w), lambda w, g: (g[0], factor * g[0] * jnp.cos(w)))
    (rule,) = watched(lambda: jax.grad(lambda x: solve(x, X)[0].sum())(X))
    assert rule.verdict == verdict
    assert verdict == "pass" or rule.report.leaves[1].output.startswith("output[0]")


@pytest.mark.pinned_only
@pytest.mark.parametrize(("argnum", "verdict"), [(0, "inconclusive"), (1, "fail")])
def test_the_setting_of_an_adaptive_loop_is_a_fault_only_if_it_is_differentiated(argnum, verdict):
    @jax.custom_jvp
    def refine(x, tolerance):
        error = lax.while_loop(lambda e: e > tolerance, lambda e: e - 2.0**-16, jnp.float32(0.6))
        return jnp.sin(x) + error

    refine.defjvp(lambda xs, ts: (refine(*xs), jnp.cos(xs[0]) * ts[0]))
    (rule,) = watched(lambda: jax.grad(refine, argnum)(X[0], np.float32(0.55)))
    assert (rule.verdict, "another course" in rule.detail) == (verdict, argnum == 0)


@pytest.mark.pinned_only
def test_a_call_at_a_kink_is_skipped_unless_it_is_the_only_one():
    @jax.custom_jvp
    def size(x):
        return jnp.abs(x)

    size.defjvps(lambda t, _, x: t * jnp.sign(x))
    (alone,), (beside,) = watched(lambda: size(0.0)), watched(lambda: (size(0.0), size(X)))
    assert (alone.verdict, beside.verdict) == ("inconclusive", "pass")


@pytest.mark.pinned_only
def test_exploring_finds_what_the_recorded_arguments_miss():
    @jax.custom_jvp
    def lurking(x):
        return jnp.sin(x)

    lurking.defjvps(lambda t, _, x: t * jnp.where(x > 20, 0, jnp.cos(x)))
    (plain,), (explored,) = (watched(lambda: lurking(X), explore=flag) for flag in (False, True))
    assert (plain.verdict, explored.verdict) == ("pass", "fail")
    assert explored.report.witness.args[0].max() > 20


def test_memory_is_bounded(monkeypatch):
    rule = sine()
    arrays = [np.ones(n, np.float32) for n in range(1, limits.SIGNATURES + 3)]

    def many_calls():
        for x in 20 * arrays:
            rule(x)

    later_steps = len([2, 4, 8, 16])
    assert len(recorded(many_calls)) == limits.SIGNATURES * (limits.SAMPLES + later_steps)
    monkeypatch.setattr(limits, "BYTES", 4)
    (found,) = watched(lambda: rule(X))
    assert (found.verdict, "did not fit" in found.detail) == ("inconclusive", True)
    (found,) = watched(lambda: (rule(X[:1]), rule(X)))
    assert (found.verdict, found.signatures) == ("pass", ("float32[1]",))
    assert "Another call was not checked: its arrays did not fit" in found.detail


def test_the_users_arrays_are_neither_kept_nor_read_later():
    x, y, rule = X.copy(), jnp.asarray(X) + 1, sine()
    alive = weakref.ref(y)

    def run():
        nonlocal y
        rule(x), rule(y)
        x[:], y = 0, None
        gc.collect()
        assert alive() is None

    assert [tuple(np.asarray(s.leaves[0])) for s in recorded(run)] == [tuple(X), tuple(X + 1)]


def test_programs_and_compilations_are_as_without_a_watch():
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compilations.extend([name] * name.endswith("compile_duration"))
    )

    def observe():
        fn, x = jax.jit(jax.grad(total(scanned(sine())))), jnp.asarray(BATCH)
        compilations.clear()
        with jax.checking_leaks(), jax.transfer_guard("disallow"):
            fn(x), fn(x)
        jaxpr = jax.make_jaxpr(fn)(x)
        seen.append((len(compilations), str(jaxpr), jaxpr.effects, fn.lower(x).as_text()))

    seen = []
    observe()
    assert recorded(observe)
    assert seen[0] == seen[1]


def patched():
    binds = core.Primitive.bind, getattr(core.Primitive, "_true_bind", None)
    calls = jax.custom_vjp.__call__, jax.custom_jvp.__call__
    return *binds, *calls, core.eval_jaxpr, jax.core.eval_jaxpr, pjit._infer_params


def test_watches_nest_and_nothing_stays_patched():
    before = patched()
    with jgradcheck.watch(__file__) as outer:
        assert patched() != before
        (inner,) = watched(lambda: sine()(X))
    assert [rule.calls for rule in outer.report.rules if rule.calls] == [inner.calls] == [1]
    with pytest.raises(KeyError), jgradcheck.watch(__file__) as broken:
        raise KeyError
    assert patched() == before
    with pytest.raises(RuntimeError, match="when the `with` block ends"):
        _ = broken.report


def test_a_check_inside_a_watch_names_the_same_culprit():
    def nan_at_zero(x):
        return jnp.linalg.norm(x) ** 2

    reports = [jgradcheck.check(nan_at_zero, jnp.zeros(2))]
    with jgradcheck.watch(__file__):
        reports.append(jgradcheck.check(nan_at_zero, jnp.zeros(2)))
    assert reports[0].culprits == reports[1].culprits != ()


def test_the_report_is_stored_whole_and_its_code_shows_the_fault():
    squash = sine(2)
    with jgradcheck.watch(__file__) as watch:
        squash(normal(2))
    report = watch.report
    assert Report.from_json(report.to_json()).to_json() == report.to_json()
    assert (report.kind, report.verdict, report.culprits[0].name) == ("watch", "fail", "squash")
    for shown in (str(report), report._repr_html_()):
        assert all(words in shown for words in ("1 wrong", "not called", "constant factor"))
    *setup, call = report.rules[0].report.witness.code.splitlines()
    exec("\n".join(setup), variables := {"squash": squash})
    assert eval(call, variables).verdict == "fail"


@pytest.mark.parametrize(
    ("packages", "options", "words"),
    [
        (["no_such_package"], {}, "no package 'no_such_package'"),
        (["jax.no_such_module"], {}, "no package"),
        ([""], {}, "no package"),
        ([jax], {}, "by a string"),
        ([], {"seed": -1}, "`seed`"),
        ([], {"explore": "yes"}, "`explore`"),
        ([], {"intended": [1]}, "`intended`"),
    ],
)
def test_bad_input_names_the_cause(packages, options, words):
    with (
        pytest.raises((TypeError, ValueError), match=words),
        jgradcheck.watch(*packages, **options),
    ):
        pass
