"""A watch samples the executions 1, 2, 4, 8 and so on, however a step is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax._src import api, pjit, stages

import jgradcheck
from jgradcheck._watch import replay
from jgradcheck._watch.executions import is_sampled
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.session import Session
from jgradcheck._watch.settings import Settings

pytestmark = pytest.mark.usefixtures("keep_compiled_code")
SHAPE = jax.ShapeDtypeStruct((2,), "float32")


def counting_step(wrong_from=np.inf):
    """A step that adds 1 to its state, with a rule that is wrong from some value on."""

    @jax.custom_jvp
    def wave(x):
        return jnp.sin(x)

    wave.defjvps(lambda t, _, x: t * jnp.cos(x) * jnp.where(x >= wrong_from, 2, 1))
    return lambda x: x + 1 + 0 * jax.grad(lambda x: wave(x).sum())(x)


WAYS_TO_RUN = {
    "eager": lambda step: step,
    "jit": jax.jit,
    "donated": lambda step: jax.jit(step, donate_argnums=0),
    "compiled from shapes": lambda step: jax.jit(step, donate_argnums=0).lower(SHAPE).compile(),
    "traced": lambda step: jax.jit(step).trace(SHAPE).lower().compile(),
}


def run(step, steps):
    x = jnp.ones(2)
    for _ in range(steps):
        x = step(x)
    return x


def recording_of(program):
    session = Session(Scope.of([__file__]), Settings(), explore=False, seed=0)
    session.start()
    try:
        program()
    finally:
        session.stop()
    return session._recorder.recording


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_each_sample_has_the_arguments_of_its_step(way):
    recording = recording_of(lambda: run(WAYS_TO_RUN[way](counting_step()), 40))
    samples = [x for capture in recording.captures for x in replay.samples(capture, {})]
    assert all(float(x.leaves[0][0]) == x.step for x in samples)
    assert {x.step for x in samples} >= {1, 2, 4, 8, 16, 32}
    assert [record.executions for record in recording.records.values()] == [40]


@pytest.mark.parametrize(("wrong_from", "verdict", "step"), [(99, "pass", 1), (5.5, "fail", 8)])
def test_a_rule_that_goes_wrong_later_is_caught_at_the_next_sample(wrong_from, verdict, step):
    with jgradcheck.watch(__file__) as watch:
        last = run(WAYS_TO_RUN["donated"](counting_step(wrong_from)), 10)
    (rule,) = [rule for rule in watch.report.rules if rule.calls]
    assert (rule.verdict, rule.step, rule.checked, rule.executions) == (verdict, step, 4, 10)
    assert "4 of 10" in str(watch.report)
    assert ("That was at step 8 of 10." in str(watch.report)) == (verdict == "fail")
    np.testing.assert_array_equal(last, [11, 11])


def test_the_trips_of_a_loop_count_as_steps():
    step = counting_step(wrong_from=9.5)
    epoch = jax.jit(lambda x: jax.lax.fori_loop(0, 5, lambda _, x: step(x), x))
    with jgradcheck.watch(__file__) as watch:
        run(epoch, 3)
    (rule,) = [rule for rule in watch.report.rules if rule.calls]
    assert (rule.verdict, rule.step, rule.executions) == ("fail", 10, 15)


def test_a_long_run_keeps_one_sample_for_each_doubling():
    recording = recording_of(lambda: run(WAYS_TO_RUN["donated"](counting_step()), 5000))
    assert len(recording.captures) == 13
    assert recording.bytes_held == 13 * 8


@given(st.integers(1, 10**6))
def test_the_second_half_of_any_run_has_a_sample(steps):
    last_sampled = 1 << (steps.bit_length() - 1)
    assert is_sampled(last_sampled)
    assert steps < 2 * last_sampled
    assert is_sampled(steps) == (steps == last_sampled)


def test_sampling_a_donating_step_neither_traces_nor_compiles_again(monkeypatch):
    traces, step, events = [], counting_step(), []
    jitted = jax.jit(lambda x: (traces.append(1), step(x))[1], donate_argnums=0)

    def note(event, seconds, **details):
        events.append(event)

    def program():
        run(jitted, 1)
        monkeypatch.setattr("jax._src.monitoring._event_duration_secs_listeners", [note])
        run(jitted, 40)
        assert not [event for event in events if "backend_compile" in event]
        jax.jit(lambda x: x - 1)(np.ones(7))  # The listener does hear of a compilation.

    recording_of(program)
    assert (traces, sum("backend_compile" in event for event in events)) == ([1], 1)


def test_debug_nans_still_works_in_a_watch_and_after_it():
    log = jax.jit(jnp.log)

    def raises_on_the_shortcut():
        with jax.debug_nans(True):
            log(jnp.ones(2)), log(jnp.ones(2))
            with pytest.raises(FloatingPointError):
                log(-jnp.ones(2))
        assert np.isnan(log(-jnp.ones(2))).all()

    recording_of(raises_on_the_shortcut)
    raises_on_the_shortcut()


def test_a_jax_that_lacks_a_patched_function_is_refused(monkeypatch):
    patched = lambda: (jax.custom_vjp.__call__, pjit._infer_params, stages.Traced.lower)  # noqa: E731
    before = patched()
    monkeypatch.delattr(api, "_nan_check_posthook")
    refusal = pytest.raises(RuntimeError, match=r"cannot run with JAX .*_nan_check_posthook")
    with refusal, jgradcheck.watch(__file__):
        pass
    assert patched() == before
