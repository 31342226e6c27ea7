"""The pytest option and the command line, on a small project."""

import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from jgradcheck.__main__ import main
from jgradcheck._watch.definitions import definitions
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.settings import Settings
from jgradcheck.testing import load_reports

RULES = """
import jax
import jax.numpy as jnp

@jax.custom_jvp
def sound(x):
    return jnp.sin(x)

sound.defjvps(lambda t, _, x: t * jnp.cos(x))

@jax.custom_vjp
def broken(x):
    return jnp.sin(x)

broken.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.sin(x),))

reverse = jax.custom_jvp(lambda x: x)
reverse.defjvps(lambda t, _, x: -t)

@jax.custom_jvp
def unused(x):
    return x
"""
TESTS = """
import os
os.environ["JAX_ENABLE_X64"] = "1"  # It counts only if JAX is not imported yet.

import jgradcheck.graph
import jax
import pytest
from shop import rules

X = jax.numpy.array([0.3, 0.7])

@pytest.mark.parametrize("n", range(4))
def test_sound(n):
    assert jax.jit(lambda x: rules.sound(rules.reverse(x)))(X).dtype == "float64"

def test_broken():
    rules.broken(X)
"""


@pytest.fixture
def project(pytester):
    pytester.makepyfile(**{"shop/__init__": "", "shop/rules": RULES, "test_shop": TESTS})
    pytester.makepyprojecttoml('[tool.jgradcheck]\nintended = ["reverse"]')
    return pytester


def states(report):
    return {rule.name: (rule.verdict, rule.calls, rule.intended) for rule in report.rules}


@pytest.mark.pinned_only
def test_a_run_on_two_workers_reports_each_rule_once_and_fails(project):
    flags = "-p", "no:jaxtyping", "--gradcheck-watch=shop"
    files = "--gradcheck-report=r.json", "--junitxml=r.xml"
    result = project.runpytest_subprocess(*flags, "-n2", *files)
    result.assert_outcomes(passed=5)
    assert result.ret == 1
    assert result.outlines[-1] == "gradcheck watch FAILED: 1 wrong rule (broken)."
    suite = ElementTree.parse(project.path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("6", "1")
    assert "Culprit: `broken`" in suite.find("testcase[@name='watch']/failure").text
    (report,) = load_reports(project.path / "r.json")["--gradcheck-watch=shop"]
    assert states(report) == {
        "sound": ("pass", 4, False),
        "broken": ("fail", 1, False),
        "reverse": ("inconclusive", 4, True),
        "unused": ("inconclusive", 0, False),
    }
    result.stdout.fnmatch_lines(
        [
            "Culprit: `broken` at *rules.py:10*",
            "Replay: pytest test_shop.py::test_broken --gradcheck-watch=shop",
            "4 custom rules in shop: 1 wrong, 1 right, 1 intended, 1 not called.",
            "fail *broken *shop/rules.py:10 *1 *test_shop.py::test_broken",
            "pass *sound *shop/rules.py:4 *4 *test_shop.py::test_sound*",
            "intended *reverse *",
            "not called *unused *shop/rules.py:19 *0",
        ]
    )


@pytest.mark.pinned_only
def test_uncalled_and_intended_rules_leave_the_status_alone(project):
    flags = "-p", "no:jaxtyping", "--gradcheck-watch=shop", "--gradcheck-report=r.html"
    assert project.runpytest_subprocess(*flags, "-k", "sound").ret == 0
    assert "1 right, 1 intended, 2 not called" in (project.path / "r.html").read_text()


def test_the_command_watches_a_script_and_its_own_modules(project):
    project.makepyfile(
        train="""
        import sys
        import jax
        from shop import rules

        assert __name__ == "__main__" and sys.argv[1:] == ["--seed", "7"]
        jax.grad(lambda x: jax.nn.relu(rules.broken(x)))(0.5)
        sys.exit()
        """
    )
    words = ["watch", "--report", "r.json", "train.py", "--seed", "7"]
    result = subprocess.run([sys.executable, "-m", "jgradcheck", *words], text=True, stdout=-1)
    assert result.returncode == 1
    assert f"Replay: jgradcheck {shlex.join(words)}" in result.stdout
    (report,) = load_reports("r.json")["train.py"]
    assert {name: calls for name, (_, calls, _) in states(report).items()} == {
        "broken": 1,
        "sound": 0,
        "reverse": 0,
        "unused": 0,
    }


@pytest.mark.parametrize(("script", "status"), [("", 0), ("exit(3)", 3), ("1 / 0", 1)])
def test_the_command_keeps_the_scripts_status(script, status, project, monkeypatch, capsys):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    monkeypatch.setattr(sys, "argv", [])
    project.makepyfile(train=script.replace("exit", "raise SystemExit"))
    assert main(["watch", "--package", "shop", "train.py"]) == status
    assert "No custom rule of shop was called" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "table", "words"),
    [
        (["--gradcheck-watch=shoop"], "", "no package 'shoop'"),
        (["--gradcheck-explore"], "", "needs --gradcheck-watch"),
        (["--gradcheck-watch=shop"], 'intended = "reverse"', "must be a list of names"),
        (["--gradcheck-watch=shop"], "intented = []", "has no key `intented`"),
    ],
)
def test_usage_errors(flags, table, words, project):
    project.makepyprojecttoml(f"[tool.jgradcheck]\n{table}")
    result = project.runpytest("-p", "no:hypothesispytest", *flags)
    assert (result.ret, words in result.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)


def test_the_table_is_read_as_editors_save_it(tmp_path):
    file = tmp_path / "pyproject.toml"
    file.write_bytes(b'\xef\xbb\xbf[tool.jgradcheck]\r\nintended = ["a"]\r\n')
    assert Settings.nearest(tmp_path / "deeper").intended == ("a",)
    file.write_text("[tool.jgradcheck]", encoding="utf-16")
    with pytest.raises(ValueError, match="not valid TOML in UTF-8"):
        Settings.nearest(tmp_path)


def test_a_scope_holds_its_own_files(project):
    for name in ("shop", "shop.rules", "shop/rules.py"):
        assert Scope.of([name]).files()[-1] == str(project.path / "shop" / "rules.py")
    assert not Scope.of(["shop"]).holds(str(project.path / "shopping.py"))
    assert not Scope.of(["shop"]).holds(str(project.path / "shop" / "rules_test.py"))
    everything = Scope.of([])
    assert everything.holds("test_shop.py")
    assert not any(everything.holds(module.__file__) for module in (os, pytest))
    assert "shop" not in sys.modules


def test_definitions_in_every_spelling(tmp_path):
    (file := tmp_path / "m.py").write_bytes(
        b"""\xef\xbb\xbf
from jax import custom_vjp as rule
@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def a(n, x): ...
class Layer:
    @staticmethod
    @eqx.filter_custom_vjp
    def b(x): ...
def factory():
    def plain(x): ...
    c = rule(plain)
    c.defvjp(lambda x: x, backward)
def backward(): ...
if isinstance(a, jax.custom_jvp):
    @jgradcheck.fn_with_custom_grad(backward)
    def d(x): ...
y = nn.custom_vjp(backward, forward_fn=f)(layer, x)
"""
    )
    found = {d.name: (d.kind, d.line, sorted(d.lines)) for d in definitions(str(file))}
    assert found == {
        "a": ("custom_jvp", 3, [3]),
        "b": ("custom_vjp", 6, [6]),
        "c": ("custom_vjp", 11, [10, 12, 13]),
        "d": ("custom_vjp", 15, [15]),
        "backward": ("custom_vjp", 17, [13]),
    }
