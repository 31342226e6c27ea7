"""A watch survives every error, and says so when the error is a bug of its own."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_bugs import plant_own_bug

import jgradcheck
from jgradcheck.__main__ import main
from jgradcheck._watch import recorder, replay, subject, taps, verify

X = np.array([0.3, 0.7, 1.1], np.float32)
OURS = "jgradcheck ran into a bug of its own"

pytestmark = pytest.mark.usefixtures("keep_compiled_code")


@jax.custom_jvp
def sound(x):
    return jnp.sin(x)


@jax.custom_jvp
def wrong(x):
    return jnp.sin(x)


@jax.custom_vjp
def raising(x):
    return jnp.sin(x)


sound.defjvps(lambda t, _, x: t * jnp.cos(x))
wrong.defjvps(lambda t, _, x: 2 * t * jnp.cos(x))
raising.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: {}["the user's mistake"])


def watched(*rules, **options):
    """Call each rule under its own `jit`. Returns the report, and its rows by name."""
    with jgradcheck.watch(__file__, **options) as watch:
        for rule in rules:
            np.testing.assert_allclose(jax.jit(lambda x, f=rule: f(x))(X), np.sin(X), rtol=1e-6)
    return watch.report, {rule.name: rule for rule in watch.report.rules}


def test_an_error_in_a_rule_is_the_users(caplog):
    report, rows = watched(raising, wrong)
    assert (rows["raising"].verdict, rows["wrong"].verdict) == ("inconclusive", "fail")
    assert rows["raising"].detail.startswith("It could not be checked: KeyError")
    assert OURS not in str(report) and "Could not" not in caplog.text


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (recorder, "tracers_in"),
        (recorder, "_variables"),
        (recorder, "_copy"),
        (replay, "_as_jaxpr"),
        (subject, "report_on"),
    ],
)
def test_a_bug_of_ours_is_named_and_costs_only_its_rule(monkeypatch, caplog, owner, name):
    plant_own_bug(monkeypatch, owner, name, calls=1)
    _, rows = watched(sound, wrong)
    assert (rows["sound"].verdict, rows["wrong"].verdict) == ("inconclusive", "fail")
    assert OURS in rows["sound"].detail and "planted" in rows["sound"].detail
    assert "NameError" in caplog.text


@pytest.mark.parametrize(("owner", "name"), [(recorder, "derivative_of"), (taps, "_defined_in")])
def test_a_bug_of_ours_that_may_hide_a_call_prevents_a_pass(monkeypatch, owner, name):
    plant_own_bug(monkeypatch, owner, name, calls=1)
    report, rows = watched(wrong, sound)
    assert (report.verdict, rows["sound"].verdict) == ("inconclusive", "pass")
    assert any(OURS in note for note in report.notes)


def test_a_bug_of_ours_is_named_though_another_call_passes(monkeypatch):
    plant_own_bug(monkeypatch, subject, "report_on", calls=1)
    _, rows = watched(sound, sound)
    assert rows["sound"].verdict == "pass" and OURS in rows["sound"].detail


def test_a_bug_of_ours_in_a_search_leaves_the_check_standing(monkeypatch):
    plant_own_bug(monkeypatch, verify, "search_around")
    report, _ = watched(sound, explore=True)
    assert report.ok and any(OURS in note for note in report.notes)


@pytest.mark.parametrize(
    ("code", "is_ours"),
    [("mistake", False), ("import jgradcheck._watch.verify as v; v.samples()", True)],
)
def test_a_script_is_told_whose_error_stopped_it(monkeypatch, tmp_path, capsys, code, is_ours):
    plant_own_bug(monkeypatch, verify, "samples")
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "script.py").write_text(code)
    assert main(["watch", "--package", str(script), str(script)]) == 1
    printed = capsys.readouterr().err
    assert "NameError" in printed and ("A bug in jgradcheck" in printed) == is_ours
