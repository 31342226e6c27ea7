"""assert_golden, and its update mode on source files written for the purpose."""

import runpy

import jax.numpy as jnp
import numpy as np
import pytest

from jgradcheck.testing import assert_golden

HEADER = "from jgradcheck.testing import assert_golden\n"
VARIABLE = "JGRADCHECK_UPDATE_GOLDENS"


@pytest.fixture(autouse=True)
def not_updating(monkeypatch):
    """A run that updates real goldens must not mend the wrong ones in this file."""
    monkeypatch.delenv(VARIABLE, raising=False)


@pytest.fixture
def script(tmp_path):
    return tmp_path / "script.py"


@pytest.fixture
def update(script, monkeypatch):
    def run(body):
        script.write_bytes(body if isinstance(body, bytes) else (HEADER + body).encode())
        with monkeypatch.context() as patch:
            patch.setenv(VARIABLE, "1")
            runpy.run_path(str(script))

    return run


def test_a_close_value_passes_and_a_distant_one_fails():
    assert_golden(3.465736, jnp.log(32.0))
    with pytest.raises(AssertionError, match=rf"3\.46573.* golden is 3\.46575.*{VARIABLE}=1"):
        assert_golden(3.46575, jnp.log(32.0))
    assert_golden(3.46575, jnp.log(32.0), atol=1e-4)
    assert_golden(3.46575, jnp.log(32.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("golden", "actual"), [(np.nan, np.nan), (1.0, np.nan), (np.nan, 1.0), (1.0, np.inf)]
)
def test_nan_and_infinity_do_not_slip_through(golden, actual):
    with pytest.raises(AssertionError):
        assert_golden(golden, actual)


@pytest.mark.parametrize(
    ("actual", "error"), [(np.ones(2), ValueError), ("1.0", TypeError), (1j, TypeError)]
)
def test_only_real_scalars_are_taken(actual, error):
    with pytest.raises(error, match="`actual`"):
        assert_golden(1.0, actual)


@pytest.mark.parametrize(
    ("template", "recorded"),
    [
        ("assert_golden({}, 1 / 3)  # was -0.5\n", "0.333333"),
        ("assert_golden(actual=-2, golden={})", "-2.000000"),
        ("if True:\r\n    assert_golden(\r\n        {},\r\n        2.5,\r\n    )\r\n", "2.500000"),
        ("é = 'ü'; assert_golden({}, float(7))\n", "7.000000"),
        ("alias = assert_golden\nalias({}, 7)\n", "7.000000"),
        ("for _ in range(2):\n    assert_golden({}, 7)\n", "7.000000"),
        ("assert_golden({}, 1.25e-9, atol=0)\n", "1.25e-09"),
    ],
)
def test_update_rewrites_only_the_number_and_the_result_passes(update, script, template, recorded):
    update(template.format("-0.5"))
    assert script.read_bytes().decode() == HEADER + template.format(recorded)
    runpy.run_path(str(script))


@pytest.mark.parametrize(("start", "encoding"), [("", "utf-8-sig"), ("# coding: latin-1\n", "l1")])
def test_update_keeps_the_encoding(update, script, start, encoding):
    template = start + HEADER + "é = 1; assert_golden({}, 2)\n"
    update(template.format(0).encode(encoding))
    assert script.read_bytes() == template.format("2.000000").encode(encoding)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("x = 1.0\nassert_golden(x, 2.0)\n", ValueError, "plain number"),
        ("assert_golden(1 + 1, 3.0)\n", ValueError, "plain number"),
        ("assert_golden(1.0, float('nan'))\n", AssertionError, "cannot be recorded"),
        ("assert_golden(1.0, 2.0, update=False)\n", AssertionError, "off by 1"),
        ("exec('assert_golden(1.0, 2.0)')\n", ValueError, "Change it to 2.000000"),
    ],
)
def test_a_refused_update_leaves_the_file_alone(update, script, body, error, message):
    with pytest.raises(error, match=message):
        update(body)
    assert script.read_text() == HEADER + body


def test_one_call_cannot_record_two_values(update):
    with pytest.raises(ValueError, match="its own call"):
        update("for value in 1, 2:\n    assert_golden(0, value)\n")


def test_the_argument_updates_without_the_variable(script):
    script.write_text(HEADER + "assert_golden(0, 2, update=True)\n")
    runpy.run_path(str(script))
    assert "(2.000000, 2," in script.read_text()


def test_an_unclear_setting_is_refused(monkeypatch):
    monkeypatch.setenv(VARIABLE, "false")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        assert_golden(1.0, 1.0)


def test_a_pytest_run_fails_then_updates_then_passes(pytester, monkeypatch):
    pytester.makepyfile(
        test_recorded="""
        from jgradcheck import testing

        def test_two():
            testing.assert_golden(0, 0.25)
            testing.assert_golden(0, 0.5)
        """
    )
    pytester.runpytest().assert_outcomes(failed=1)
    with monkeypatch.context() as patch:
        patch.setenv(VARIABLE, "1")
        pytester.runpytest().assert_outcomes(passed=1)
    pytester.runpytest().assert_outcomes(passed=1)
