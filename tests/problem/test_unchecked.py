"""A report says what was not checked."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import normal, sine

from jgradcheck import Cause, check, compare
from jgradcheck._runtime.x64 import enable_x64


@dataclass
class Plain:
    layers: dict


@jax.tree_util.register_dataclass
@dataclass
class Registered:
    layers: dict


def loss(params, x):
    return sine(2)(params.layers["w"]) @ x


def test_an_argument_that_is_no_pytree():
    report = check(loss, Plain({"w": normal(3)}), normal(3))
    assert [leaf.path for leaf in report.leaves] == ["x"]
    assert "params holds arrays, but Plain is not a pytree" in report.notes[0]
    assert check(loss, Plain({"w": normal(3)}), normal(3), wrt="x").notes == ()
    assert check(loss, Registered({"w": normal(3)}), normal(3)).verdict == "fail"
    with pytest.raises(ValueError, match="Plain is not a pytree"):
        check(lambda params: loss(params, jnp.ones(3)), Plain({"w": normal(3)}))


def test_objects_without_float_arrays_get_no_note():
    arguments = Plain({"n": 3, "ids": np.arange(3)}), "name", jnp.tanh, jax.random.key(0)
    assert check(lambda x, *_: jnp.sin(x), normal(3), *arguments).notes == ()


@pytest.mark.parametrize("x", [np.array([1e300, 1.0]), 1e300])
def test_a_float64_input_that_overflows_float32(x):
    report = check(jnp.log, x)
    assert report.verdict == "inconclusive"
    assert "1e+300, which is infinite" in report.notes[0]
    with enable_x64(True):
        assert check(jnp.log, x).ok


def test_a_float64_input_that_underflows_float32():
    assert "1e-60, which is zero" in check(jnp.sin, np.array([1e-60, 1.0])).notes[0]
    assert check(jnp.sin, np.array([0.0, 1e-30, 0.1])).notes == ()


def test_compare_compares_integer_and_boolean_outputs():
    def top(index=jnp.argmax, limit=0.0):
        return lambda x: {"value": x.max(), "index": index(x), "large": x > limit}

    x = jnp.array([0.5, 2.0, -1.0])
    assert compare(top(), top(), x).ok
    (leaf,) = compare(top(index=jnp.argmin), top(), x).leaves
    assert (leaf.cause, leaf.output) == (Cause.FORWARD_DIFFERS, "output['index']")
    assert (leaf.analytic, leaf.numeric) == (2, 1)
    assert compare(top(limit=1.0), top(), x).leaves[0].output == "output['large'][0]"


def test_integer_outputs_that_cannot_be_paired_get_a_note():
    report = compare(lambda x: (x.max(), x.argmax()), jnp.max, normal(3))
    assert report.ok
    assert "not compared" in report.notes[0]
