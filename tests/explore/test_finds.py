"""Each kind of lurking fault is found, shown by its printed code, and absent from its twin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import names, normal, on_host, with_backward

from jgradcheck import check, explore

pytestmark = pytest.mark.slow

X = normal(3)
SMALL = {"budget": 512}


def reproduced(report, **functions):
    """The report of the last line of the witness's code."""
    *body, last = report.witness.code.splitlines()
    namespace = {"report": report, **functions}
    exec("\n".join(body), namespace)
    return eval(last, namespace)


def found_in_twin(build, *args, **options):
    """The report on `build(True)`, once `build(False)` has passed and the witness has held."""
    options = SMALL | options
    sound = explore(build(False), *args, **options)
    assert (sound.verdict, sound.witness) == ("pass", None)
    broken = build(True)
    report = explore(broken, *args, **options)
    assert report.verdict == "fail"
    again = reproduced(report, **{report.function: broken, "fn": broken})
    assert again.verdict == "fail"
    return report


def sine_wrong_where(condition):
    def build(broken):
        return with_backward(
            jnp.sin, lambda g, x: (g * jnp.cos(x) * jnp.where(condition(x) & broken, 2.0, 1.0),)
        )

    return build


def test_a_window_on_an_inner_value_is_solved_for():
    def build(broken):
        sine = sine_wrong_where(lambda h: (h > 41.7) & (h < 41.701))(broken)
        return lambda w: sine(jnp.exp(w) + 1)

    report = found_in_twin(build, X, vary="values")
    (w,) = report.witness.args
    assert report.witness.context is None and names(report) == {"suspect"}
    assert np.isclose(np.exp(w) + 1, 41.7005, rtol=0, atol=5e-4).sum() == 1


def test_a_nan_at_zero_is_found_and_described():
    def build(broken):
        return lambda x: jnp.linalg.norm(x) ** 2 if broken else x @ x

    report = found_in_twin(build, X, vary="values")
    assert report.witness.summary == "all of x is exactly 0"
    assert "`norm`" in report.culprits[0].why


def test_a_tie_between_arguments_is_described():
    def build(broken):
        def larger(a, b):
            tail = jnp.log1p(jnp.exp(-jnp.abs(a - b)))
            return jnp.where(a > b, a, b) + tail if broken else jnp.logaddexp(a, b)

        return larger

    report = found_in_twin(build, X, normal(3, seed=1), vary="values")
    assert " equals " in report.witness.summary
    assert np.equal(*report.witness.args).sum() == 1


def test_a_narrow_branch_needs_its_context():
    def build(broken):
        def ratio(w):
            small = jnp.abs(w) < 1e-3
            safe = jnp.where(small, 1.0, w)
            return jnp.where(small, 1 + w * (1.0 if broken else 0.5), jnp.expm1(safe) / safe)

        return ratio

    report = found_in_twin(build, X, vary="values")
    assert "narrow branch" in report.witness.context and names(report) == {"ratio"}
    assert check(build(True), *report.witness.args)


def test_a_repeated_index_and_a_sentinel():
    def lookup(broken):
        def backward(g, table, ids):
            rows = jnp.zeros_like(table).at[ids]
            return rows.set(g) if broken else rows.add(g), None

        return with_backward(lambda table, ids: table[ids], backward)

    def ignoring(broken):
        def backward(g, x, ids):
            return (g if broken else g * (ids != -100)), None

        return with_backward(lambda x, ids: x * (ids != -100), backward)

    ids = jnp.array([2, 0, 1])
    assert len(set(found_in_twin(lookup, X, ids, vary="integers").witness.args[1].tolist())) == 2
    assert found_in_twin(ignoring, X, ids, vary="integers").witness.summary.endswith("is -100")


def test_an_odd_length():
    def build(broken):
        def backward(g, x):
            return (g * (jnp.arange(len(x)) < (len(x) // 2 * 2 if broken else len(x))),)

        return with_backward(jnp.sum, backward)

    report = found_in_twin(build, normal(6), vary="shapes")
    assert report.witness.summary == "the length is odd (here 1)"


def under_vmap(broken):
    @jax.custom_batching.custom_vmap
    def centred(g):
        return g - g.mean()

    centred.def_vmap(lambda _, __, g: (g - g.mean(None if broken else -1, keepdims=True), True))
    return with_backward(lambda x: x - x.mean(), lambda g, x: (centred(g),))


def with_symbolic_zeros(spoil):
    def build(broken):
        @jax.custom_vjp
        def pair(x, y):
            return x * y, x + y

        def forward(x, y):
            return pair(x.value, y.value), (x.value, y.value if x.perturbed else None)

        def backward(saved, gs):
            used = [not isinstance(g, jax.custom_derivatives.SymbolicZero) for g in gs]
            (x, y), (g, h) = saved, (g if u else 0 * X for g, u in zip(gs, used, strict=True))
            factor = 2.0 if broken and spoil(used, frozen=y is None) else 1.0
            return None if y is None else g * y + h, factor * (g * x + h)

        pair.defvjp(forward, backward, symbolic_zeros=True)
        return pair

    return build


def sine_with_cotangent(spoil):
    return lambda broken: with_backward(
        jnp.sin, lambda g, x: ((spoil(g) if broken else g) * jnp.cos(x),)
    )


CONTEXTS = {
    "under vmap": under_vmap,
    "with output[0] unused": with_symbolic_zeros(lambda used, frozen: not used[0]),
    "with x frozen": with_symbolic_zeros(lambda used, frozen: frozen),
    "with a cotangent of zero": sine_with_cotangent(lambda g: g / abs(g).max() * abs(g).max()),
    "with cotangents of about 65536": sine_with_cotangent(lambda g: jnp.clip(g, -448, 448)),
    "outside jit": sine_with_cotangent(lambda g: g if isinstance(g, jax.core.Tracer) else -g),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_context(context):
    build = CONTEXTS[context]
    args = (X, 1 + X) if "unused" in context or "frozen" in context else (X,)
    assert found_in_twin(build, *args, vary="contexts").witness.context == context
    assert check(build(True), *args)


def test_the_options_of_check_hold_at_every_point():
    def build(broken):
        sine = sine_wrong_where(lambda x: x > 5)(broken)
        return lambda x: (sine(x) * jax.lax.stop_gradient(jnp.cos(x)), {"mean": x.mean()})

    found_in_twin(build, X, vary="values", has_aux=True, intended="stop_gradient")


def test_forward_mode_at_order_two():
    def build(broken):
        @jax.custom_jvp
        def cosine(x):
            return jnp.cos(x)

        cosine.defjvps(lambda t, _, x: -t * jnp.sin(x) * jnp.where(broken & (x < -4), 0.0, 1.0))
        sine = jax.custom_jvp(lambda x: jnp.sin(x))
        sine.defjvps(lambda t, _, x: t * cosine(x))
        return sine

    report = found_in_twin(build, X, vary="values", modes="fwd", order=2)
    assert [leaf.order for leaf in report.leaves if leaf.verdict == "fail"] == [2]


def test_a_function_that_cannot_be_traced():
    def build(broken):
        def tail(x):
            return jax.lax.stop_gradient(x) if broken and x.min() < 0 else x * float(x[0] < 1e30)

        return tail

    found_in_twin(build, jnp.abs(X), vary="values", budget=8)


def test_a_long_witness_is_cut_down():
    build = sine_wrong_where(lambda x: x == 0)
    (x,) = explore(build(True), normal(300), **SMALL).witness.args
    assert x.size <= 4 and (x == 0).sum() == 1


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(edge=st.floats(4, 1e4), sign=st.sampled_from([1, -1]), seed=st.integers(0, 99))
def test_any_threshold_is_passed_and_a_seed_replays_it(edge, sign, seed):
    broken = sine_wrong_where(lambda x: sign * x > edge)(True)
    first, second = (explore(broken, X, vary="values", seed=seed, **SMALL) for _ in range(2))
    assert (sign * first.witness.args[0] > edge).sum() == 1
    assert first.witness == second.witness


def flat_guard(x):
    return jnp.where(jnp.abs(x) < 1e-5, 1.0, jnp.exp(x))


def host_softmax_backward(g, x):
    def pull(g, p):
        return p * (g - np.sum(g * p, dtype=np.float32))

    return (on_host(pull, g, jax.nn.softmax(x)),)


SOUND = {
    "kinks": lambda x: jnp.sort(jnp.abs(x)),
    "poles": lambda x: jnp.tan(x) + 1 / (x + 5),
    "overflow and a domain": lambda x: jnp.exp(x) + jnp.log(x + 3),
    "a narrow clip": lambda x: x + jnp.clip(x, -1e-4, 1e-4),
    "a guard that is flat": with_backward(flat_guard, lambda g, x: (g * jnp.exp(x),)),
    "a rule that cancels": jax.scipy.special.log_ndtr,
    "a callback that saturates": with_backward(jax.nn.softmax, host_softmax_backward),
}


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    assert explore(SOUND[name], X, vary="values", budget=256 if "callback" in name else 1024)


def test_a_fast_wave_is_no_staircase():
    assert check(jax.scipy.special.fresnel, jnp.array([2125.9, 0.5])).verdict != "fail"
    if hasattr(jax.scipy.special, "sici"):
        # JAX's own rule goes through sinc(x / pi), which in JAX 0.12 is 0 here, and so is wrong.
        sici = jax.custom_jvp(lambda x: jax.scipy.special.sici(x))
        sici.defjvps(lambda t, _, x: (t * jnp.sin(x) / x, t * jnp.cos(x) / x))
        assert check(sici, jnp.array([-5e7])).verdict != "fail"


def test_a_series_that_stops_at_once_is_no_fault_beside_a_quantiser():
    def build(factor):
        def series(x):
            def add_term(state):
                total, term, k = state
                return total + term, term * x / k, k + 1

            total = jax.lax.while_loop(lambda s: jnp.abs(s[1]) > 1e-7, add_term, (1.0, x, 2.0))[0]
            return total + jnp.floor(x + 0.5)

        return with_backward(series, lambda g, x: (factor * g * jnp.exp(x),))

    assert check(build(1), 0.0).verdict == "inconclusive"
    assert check(build(2), 0.25).verdict == "fail"


def test_check_allows_for_cancellation_inside_a_callback():
    saturated = X.at[0].set(30)
    assert check(SOUND["a callback that saturates"], saturated).verdict != "fail"
    doubled = with_backward(jax.nn.softmax, lambda g, x: host_softmax_backward(2 * g, x))
    assert check(doubled, X).verdict == "fail"
