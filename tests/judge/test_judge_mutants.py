"""Every condition in the judge must matter: forcing it true or false must fail a test here."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
from hypothesis import is_hypothesis_test
from mutants import mutants

from jgradcheck import _judge

MODULES = [module.name for module in pkgutil.iter_modules(_judge.__path__)]


@pytest.fixture(scope="module")
def checks():
    """The cases of this folder, and its tests that take no arguments."""
    found = []
    here = Path(__file__)
    for path in sorted(set(here.parent.glob("test_*.py")) - {here}):
        members = vars(importlib.import_module(path.stem))
        tests = (test for name, test in members.items() if name.startswith("test_"))
        quick = (test for test in tests if not is_hypothesis_test(test))
        found += [test for test in quick if not inspect.signature(test).parameters]
        found += [case.check for case in members.get("CASES", {}).values()]
    assert all_pass(found), "A test that fails anyway would seem to catch every mutant."
    return found


def all_pass(checks):
    for position, check in enumerate(checks):
        try:
            check()
        except Exception:
            checks.insert(0, checks.pop(position))  # It is likely to catch the next mutant too.
            return False
    return True


@pytest.mark.parametrize("module", MODULES)
def test_every_condition_is_guarded_by_a_test(module, checks):
    survivors = []
    for words, mutant in mutants(importlib.import_module(f"{_judge.__name__}.{module}")):
        with mutant:
            if all_pass(checks):
                survivors.append(words)
    assert not survivors, "\n".join(survivors)


def test_methods_and_properties_have_mutants():
    module = importlib.import_module(f"{_judge.__name__}.differences")
    mutated = {words.partition(",")[0] for words, _ in mutants(module)}
    assert {"EntryGap.is_wrong", "Differences.has_wide_bound"} <= mutated
