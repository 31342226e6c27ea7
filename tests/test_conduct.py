"""A check ends, can be interrupted, and leaves nothing behind."""

import builtins
import threading
import warnings
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from libraries import require
from twins import normal, on_host, sine, with_slope

from jgradcheck import check
from jgradcheck._runtime.scope import no_warnings


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_step_that_trips_an_equinox_guard_is_outside_the_domain(factor, verdict, monkeypatch):
    eqx, prompts = require("equinox"), []
    monkeypatch.setattr(builtins, "input", prompts.append)
    report = check(lambda x: sine(factor)(eqx.error_if(x, x > 1, "too large")), jnp.float32(0.999))
    assert (report.verdict, prompts) == (verdict, [])


@pytest.mark.parametrize(("power", "verdict"), [(2, "pass"), (1, "fail")])
def test_a_loop_in_untraceable_code_that_never_ends_past_the_point(power, verdict):
    @jax.jit
    def series(r):
        def going(state):
            return jnp.abs(state[1]) > 1e-7

        return jax.lax.while_loop(going, lambda s: (s[0] + s[1], s[1] * r), (0 * r, 1 + 0 * r))[0]

    geometric = with_slope(series, lambda r: 1 / (1 - r) ** power)
    assert check(lambda r: geometric(r) if r > 0 else r, jnp.float32(0.95)).verdict == verdict


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize("when", [0, 1, 4, 9])
def test_ctrl_c_in_a_callback(when, traced):
    calls = count()

    def host(x):
        if next(calls) == when:
            raise KeyboardInterrupt
        return np.sin(x)

    rule = with_slope(lambda x: on_host(host, x), jnp.cos)
    with pytest.raises(KeyboardInterrupt):
        check(lambda x: rule(x) if traced or x[0] else x, normal(2))


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_donated_arguments_survive(factor, verdict):
    x, state = normal(3) + 0, normal(3, seed=1) + 0
    step = jax.jit(lambda x, state: (sine(factor)(x), state + 1), donate_argnums=(0, 1))
    report = check(lambda x, state: step(x, state) if x[0] else x, x, state, wrt=0)
    assert report.verdict == verdict and not x.is_deleted() and not state.is_deleted()


def test_silence_in_threads_that_overlap_is_theirs_alone_and_ends():
    entered, leave = threading.Semaphore(0), [threading.Event(), threading.Event()]

    def quiet(until):
        with no_warnings():
            warnings.warn("unheard", stacklevel=1)
            entered.release()
            until.wait()

    with warnings.catch_warnings(record=True, action="always") as heard:
        before = list(warnings.filters)
        threads = [threading.Thread(target=quiet, args=(event,)) for event in leave]
        for thread in threads:
            thread.start()
            entered.acquire()
        warnings.warn("heard", stacklevel=1)
        for thread, event in zip(threads, leave, strict=True):  # The first in is the first out.
            event.set()
            thread.join()
        assert warnings.filters == before
    assert [str(warning.message) for warning in heard] == ["heard"]
