"""A check works under the user's settings, and the user's code works after a check."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import normal, sine

from jgradcheck import check, watch
from jgradcheck._runtime.x64 import enable_x64
from jgradcheck._watch.settings import Settings


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_a_check_reuses_a_key_without_consuming_it(factor, verdict):
    rule, key = sine(factor), jax.random.key(0)
    with jax.debug_key_reuse(True):
        report = check(lambda x, key: rule(x) * jax.random.normal(key, (4,)), normal(4), key)
        assert report.verdict == verdict
        jax.random.normal(key)
        with pytest.raises(jax.errors.KeyReuseError):
            jax.random.normal(key)


@pytest.mark.usefixtures("keep_compiled_code")
def test_a_watch_does_not_consume_a_key():
    @jax.custom_jvp
    def dropout(x, key):
        return x * jax.random.bernoulli(key, 0.5, x.shape)

    dropout.defjvps(lambda t, y, x, key: t * (y != 0), None)
    with jax.debug_key_reuse(True), watch(__file__) as watching:
        dropout(normal(4), jax.random.key(0))
    assert watching.report.ok


def untraceable(fn):
    def step_by_step(p):
        result = fn(p)
        bool(p[0] > 0)
        return result

    return step_by_step


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, untraceable])
def test_a_closed_over_numpy_array_is_converted_afresh_after_a_check(wrap):
    times = np.linspace(0, 4, 7)
    fn = wrap(lambda p: p[0] * jnp.exp(-p[1] * times))
    assert check(fn, jnp.array([1.5, 0.5])).ok
    times[0] = 0.1
    with enable_x64(True):
        np.testing.assert_array_equal(jnp.array([1.0, 2.0])[0] * times, times)
    np.testing.assert_array_equal(jnp.array([1.0, 2.0])[0] * times, times.astype("float32"))


@pytest.mark.parametrize(
    "setting",
    ["x = " + "[" * 5000 + "]" * 5000, "[tool.jgradcheck.intended" + ".a" * 2000 + "]"],
    ids=["arrays", "tables"],
)
def test_a_toml_file_that_is_nested_too_deeply(setting, tmp_path):
    (tmp_path / "pyproject.toml").write_text(setting)
    with pytest.raises(ValueError, match=r"pyproject\.toml"):
        Settings.nearest(tmp_path)


@pytest.mark.parametrize("setting", [gc.disable, gc.enable])
def test_the_garbage_collector_is_left_as_it_was_even_after_an_error(setting):
    setting()
    try:
        with pytest.raises(ZeroDivisionError):
            check(lambda x: 1 / 0, 1.0)
        assert gc.isenabled() == (setting is gc.enable)
    finally:
        gc.enable()
