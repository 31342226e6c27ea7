"""A rule vouches only for itself, and a small gap is judged the same wherever its rule lives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, on_host, sine, tampered, with_slope

from jgradcheck import audit, check

BF16 = jnp.bfloat16


@pytest.mark.parametrize("folder", ["checkout", "site-packages"])
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.047, "fail")])
def test_the_verdict_does_not_depend_on_where_a_rule_is_installed(folder, factor, verdict):
    source = (
        "@jax.custom_jvp\n"
        "def act(x): return jnp.sin(x)\n"
        f"act.defjvps(lambda t, y, x: ({factor} * (t * jnp.cos(x)).astype('f4')).astype(x.dtype))"
    )
    library = {"jax": jax, "jnp": jnp}
    exec(compile(source, f"/{folder}/library.py", "exec"), library)
    data = normal(6, 8, dtype=BF16)
    report = check(lambda w: library["act"](data @ w).astype("f4").sum(), normal(8, 4, dtype=BF16))
    assert (report.verdict, names(report)) == (verdict, {"act"} if verdict == "fail" else set())


def test_a_rule_that_was_skipped_keeps_an_audit_from_passing():
    def fn(x):
        return sine(-1)(jnp.outer(x, x)).sum() + sine()(x[0])

    report = audit(fn, normal(200), max_memory=20000)
    assert sorted(leaf.verdict for leaf in report.leaves) == ["inconclusive", "pass"]
    assert "could not be checked alone" in report.notes[0]
    assert audit(fn, normal(200)).verdict == "fail"


def test_a_sound_kernel_does_not_vouch_for_the_code_around_it():
    kernel = with_slope(lambda v: on_host(np.asarray, v), jnp.ones_like)

    def loss(term):
        return lambda a, b: kernel((jnp.sum(a * a) + 0.02 * term(b).sum()).reshape(1))

    def flipped(b):
        return 2 * jax.lax.stop_gradient(jnp.sin(b)) - jnp.sin(b)

    point = normal(8, dtype=BF16), normal(3, dtype=BF16)
    assert check(loss(jnp.sin), *point).ok
    assert not check(loss(flipped), *point).ok


def test_a_kernel_whose_effect_is_lost_in_the_whole_is_judged_in_parts():
    def loss(factor):
        first = with_slope(lambda v: on_host(np.sin, v), lambda v: factor * jnp.cos(v))
        last = with_slope(lambda v: on_host(np.asarray, v), jnp.ones_like)
        return lambda x: last(first(x) + 1000)

    x = normal(64, dtype=BF16)
    sound = check(loss(1), x)
    assert sound.ok
    assert "judged alone" in str(sound)
    assert names(check(loss(-1), x)) == {"suspect"}


def stationary_cubic():
    third, tenth = BF16(0.3), BF16(0.1)
    return with_slope(lambda x: tenth * x**3 - third * x, lambda x: third * (x * x - 1))


def test_a_named_reason_is_printed_and_does_not_skip_the_sweep():
    cubic, x = stationary_cubic(), jnp.ones(300, BF16)
    sound = check(cubic, x, exhaustive=True)
    assert sound.ok
    assert sound.evaluations >= 2 * x.size
    assert "The slope is zero to within" in str(sound)

    def cut(x):
        return cubic(x) + jax.lax.stop_gradient(0.125 * x * (jnp.arange(300) == 77))

    broken = check(cut, x, exhaustive=True)
    assert (broken.leaves[0].index, names(broken)) == ((77,), {"cut"})


def test_a_gap_inside_the_tolerance_is_noted_with_the_rtol_that_fails_it():
    def fn(factor):
        return lambda x: sine(factor)(x.astype("f4"))

    x = normal(32, dtype=BF16)
    assert check(fn(1), x).notes == ()
    report = check(fn(1.004), x)
    assert report.ok
    rtol = float(re.search(r"rtol=(\S+)", report.notes[0])[1])
    assert check(fn(1.004), x, rtol=rtol).verdict == "fail"
    assert check(fn(1), x, rtol=rtol).ok


def test_a_rule_that_is_wrong_only_for_its_real_cotangent_is_named():
    clipped = tampered(jnp.sin, lambda g: g.clip(-10, 10))
    assert check(lambda x: sine()(clipped(x)).sum(), normal(5)).ok
    report = check(lambda x: 1000 * sine()(clipped(x)).sum(), normal(5))
    assert [culprit.line for culprit in report.culprits] == [clipped.fun.__code__.co_firstlineno]


def test_a_failure_to_explain_leaves_the_verdict(monkeypatch):
    def broken(*args):
        raise RuntimeError("out of order")

    monkeypatch.setattr("jgradcheck._explain.leaf.quote", broken)
    monkeypatch.setattr("jgradcheck._explain.rules.culprits", broken)
    report = check(lambda x: sine(-1)(x), normal(3))
    assert report.verdict == "fail"
    assert "out of order" in report.leaves[0].detail
    assert "out of order" in report.notes[0]
