"""`intended`, `known_failures` and `fail_on`, in a project whose modules have rules of one name."""

import sys
from importlib import import_module

import pytest

import jgradcheck

pytestmark = pytest.mark.usefixtures("keep_compiled_code")
MODULE = """
import jax

FACTOR = 1

@jax.custom_jvp
def act(x):
    return x * x

act.defjvps(lambda t, _, x: 2 * FACTOR * x * t)
"""


@pytest.fixture
def watch_shop(tmp_path, monkeypatch):
    """Runs the rules of the modules that are named, each with its factor, under some settings."""
    (tmp_path / "shop").mkdir()
    for name, text in {"__init__": "", "old": MODULE, "new": MODULE}.items():
        (tmp_path / "shop" / f"{name}.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(table, package="shop", at=0.7, **factors):
        (tmp_path / "pyproject.toml").write_text(f"[tool.jgradcheck]\n{table}")
        with jgradcheck.watch(package) as watch:
            for name, factor in factors.items():
                module = import_module(f"shop.{name}")
                module.FACTOR = factor
                module.act(at)
        return watch.report

    yield run
    for name in ("shop", "shop.old", "shop.new"):
        sys.modules.pop(name, None)


def test_a_qualified_name_leaves_its_namesake_checked(watch_shop):
    assert watch_shop('intended = ["shop.old.act"]', old=2, new=1).ok
    report = watch_shop('intended = ["shop.old.act"]', old=2, new=2)
    assert [rule.file[-6:] for rule in report.rules if rule.verdict == "fail"] == ["new.py"]


def test_a_bare_name_for_two_rules_says_so(watch_shop):
    report = watch_shop('intended = ["act"]', old=2, new=2)
    assert report.ok
    assert "The name 'act' matches 2 rules. To declare only this one, write 'shop.new.act'." in (
        rule.detail for rule in report.rules
    )


def test_the_printed_lines_accept_a_failure_until_it_is_mended(watch_shop):
    text = str(watch_shop("", old=2, new=1))
    assert text.endswith("\ngradcheck watch FAILED: 1 wrong rule (act).")
    pasted = text.rpartition("[tool.jgradcheck]\n")[2].splitlines()[0]
    assert pasted == 'known_failures = ["shop.old.act"]'
    known = watch_shop(pasted, old=2, new=1)
    assert known.ok
    assert "1 known to be wrong, 1 right" in str(known)
    assert watch_shop(pasted, old=2, new=2).verdict == "fail"
    mended = watch_shop(pasted, old=1)
    assert (mended.verdict, mended.known_failures) == ("fail", ())
    assert mended.objections == ("1 known failure now right (act)",)


def test_a_known_failure_that_is_gone_fails_unless_its_module_is_not_watched(watch_shop):
    table = 'known_failures = ["shop.old.removed"]'
    report = watch_shop(table, new=1)
    assert report.objections == ("1 known failure matching no rule (shop.old.removed)",)
    assert watch_shop(table, "shop.new", new=1).ok


def test_fail_on(watch_shop):
    assert watch_shop('fail_on = ["inconclusive"]', new=1).ok
    assert watch_shop('fail_on = ["not called"]', new=1).verdict == "fail"
    assert watch_shop("", at=float("nan"), new=1).verdict == "inconclusive"
    assert watch_shop('fail_on = ["inconclusive"]', at=float("nan"), new=1).verdict == "fail"
    with pytest.raises(ValueError, match=r"holds 'skipped'\. Choose from 'inconclusive' and"):
        watch_shop('fail_on = ["skipped"]')
