"""Lingvo's own uses of its numeric gradient, L1 to L11, and the same models under `check`."""

from functools import partial

import jax
import numpy as np
import pytest
import sequence_models as models
from twins import names, scaled

from jgradcheck import check, compute_numeric_gradient
from jgradcheck._runtime.x64 import enable_x64
from jgradcheck.testing import assert_golden, assert_trees_close

ELMAN = {
    f"l1-{layers}-{length}-{batch}": partial(models.elman, layers, length, batch)
    for layers, length, batch in [(1, 7, 5), (2, 7, 5), (4, 7, 5), (8, 5, 3)]
}
LANGUAGE = {
    "l2": models.lstm_lm,
    "l3": partial(models.lstm_lm, condition=7),
    "l4": partial(models.transformer_lm, 1),
    "l5": partial(models.transformer_lm, 4, run=models.pipelined),
    "l6": partial(models.transformer_lm, 3, width=4, hidden=6, tokens=False),
}
TRANSLATION = {
    "l10-plain": partial(models.translation_decoder, joined=False),
    "l10-joined": partial(models.translation_decoder, joined=True),
}
OTHERS = {"l8": models.mixture_lm, "l9": models.depthwise_convolution, "l11": models.speech_decoder}
x64 = enable_x64(True)


def each(builders):
    return pytest.mark.parametrize("build", builders.values(), ids=builders.keys())


def gradient(loss, params):
    # These programs run once, so optimising them would only slow the tests down.
    return jax.jit(jax.grad(loss), compiler_options={"xla_backend_optimization_level": 0})(params)


@each(ELMAN)
@x64
def test_l1_stacked_elman(build):
    loss, params = build()
    numeric = compute_numeric_gradient(loss, params)
    assert_trees_close(gradient(loss, params), numeric)
    for name, value in params.items():
        alone = gradient(lambda x, name=name: loss(params | {name: x}), value)
        assert_trees_close(alone, numeric[name])


@each(LANGUAGE)
@x64
def test_l2_to_l6_language_models(build):
    loss, params = build()
    # Lingvo allows 0.005, which is larger than many of these gradients.
    assert_trees_close(gradient(loss, params), compute_numeric_gradient(loss, params, delta=1e-6))


def with_a_wrong_rule():
    loss, params = models.lstm_lm()
    doubled = scaled(lambda bias: bias, 2.0)
    return lambda p: loss(p | {"lstm": p["lstm"] | {"b": doubled(p["lstm"]["b"])}}), params


def test_l7_a_wrong_rule_is_caught():
    with enable_x64(True):
        loss, params = with_a_wrong_rule()
        numeric = compute_numeric_gradient(loss, params, delta=1e-6)
        with pytest.raises(AssertionError, match=r"\['lstm'\]\['b'\]"):
            assert_trees_close(gradient(loss, params), numeric, atol=0.005)
    report = check(*with_a_wrong_rule())
    assert [leaf.path for leaf in report.leaves if leaf.verdict == "fail"] == ["p['lstm']['b']"]
    assert names(report) == {"suspect"}


@x64
def test_l8_mixture_of_experts():
    loss, params = models.mixture_lm()
    found = gradient(loss, params), compute_numeric_gradient(loss, params, delta=1e-6, step=11)
    assert_trees_close(*jax.tree.map(lambda g: np.ravel(g)[::11], found))


def test_l9_depthwise_convolution():
    loss, params = models.depthwise_convolution()
    # Lingvo needs 1e-2, because its differences are in float32.
    assert_trees_close(gradient(loss, params), compute_numeric_gradient(loss, params))


@each(TRANSLATION)
@x64
def test_l10_translation_decoder(build):
    loss, params = build()
    numeric = compute_numeric_gradient(loss, params, delta=1e-5)
    assert numeric.keys() == params.keys()
    assert_trees_close(gradient(loss, params), numeric)


@pytest.mark.parametrize("stage", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
@x64
def test_l11_speech_decoder(stage):
    loss, params = models.speech_decoder()
    loss = stage(loss)
    for _ in range(2):
        assert_golden(3.540705, loss(params))
    assert_trees_close(gradient(loss, params), compute_numeric_gradient(loss, params))


@each(ELMAN | LANGUAGE | TRANSLATION | OTHERS)
@pytest.mark.slow
def test_the_models_pass_check_in_float32(build):
    loss, params = build()
    report = check(loss, params)
    assert report.ok, report
    assert [leaf.dtype for leaf in report.leaves] == ["float32"] * len(jax.tree.leaves(params))
