"""A bug of ours is never reported as the user's, and what is swallowed is logged."""

import logging

import jax.numpy as jnp
import pytest
from own_bugs import plant_own_bug
from twins import normal

from jgradcheck import check
from jgradcheck._numerics.arrays import distance
from jgradcheck._problem import problem
from jgradcheck._problem.arguments import Arguments
from jgradcheck._program.interpreters.widen import Widened
from jgradcheck._runtime.errors import Attempt

X = normal(3)


def untraceable(x):
    return jnp.sin(x) if x[0] > -100 else x


@pytest.mark.parametrize(
    ("owner", "name"), [(problem, "dataflows"), (Arguments, "rebuilt"), (Widened, "bind")]
)
def test_a_bug_of_ours_is_raised(owner, name, monkeypatch):
    plant_own_bug(monkeypatch, owner, name, calls=1)
    with pytest.raises(NameError, match="planted"):
        check(lambda x: jnp.sin(x) * 1.2345, X)


def test_a_numpy_error_of_ours_is_a_bug_too():
    with pytest.raises(ValueError, match="broadcast") as caught, Attempt("add"):
        distance(normal(2).__array__(), normal(3).__array__())
    assert "bug in jgradcheck" in caught.value.__notes__[0]


def test_the_users_errors_are_not_called_ours():
    with pytest.raises(TypeError, match="positional argument") as caught:
        check(lambda x, y: x, X)
    assert "jgradcheck" not in "".join(getattr(caught.value, "__notes__", ()))
    assert "cannot be traced" in check(untraceable, X).notes[0]


def test_the_log_has_what_was_swallowed_and_the_precision(caplog):
    check(untraceable, X)
    assert not [record for record in caplog.records if record.name == "jgradcheck"]
    with caplog.at_level(logging.DEBUG, logger="jgradcheck"):
        check(untraceable, X)
    assert "Could not trace the function" in caplog.text
    assert "TracerBoolConversionError" in caplog.text
    assert "x: Agreement.MEASURED, at retraced precision" in caplog.text
