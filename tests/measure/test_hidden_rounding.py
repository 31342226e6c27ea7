"""Rounding that no dtype of the function shows: in a callback, in a kernel or in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from twins import normal, on_host, with_backward

from jgradcheck import check, compare
from jgradcheck._runtime.x64 import enable_x64

BF16 = jnp.bfloat16
TWINS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.25, "fail")])


def through(dtype, x):
    return x.astype(dtype).astype(np.float64)


@TWINS
@pytest.mark.parametrize(
    "tanh",
    [
        pytest.param(lambda x: np.tanh(through(BF16, x)), id="input in bfloat16"),
        pytest.param(lambda x: through(np.float16, np.tanh(x) / 3) * 3, id="middle in float16"),
    ],
)
def test_a_callback_that_rounds_inside(tanh, factor, verdict):
    rule = with_backward(lambda x: on_host(tanh, x), lambda g, x: (factor * g / jnp.cosh(x) ** 2,))
    assert check(lambda x: (x + rule(x)).sum(), normal(64)).verdict == verdict


@TWINS
def test_a_callback_that_rounds_inside_the_backward_pass(factor, verdict):
    def backward(g, x):
        return (g * on_host(lambda x: factor * through(np.float16, np.cos(x)), x),)

    assert check(with_backward(jnp.sin, backward), normal(16)).verdict == verdict


@TWINS
def test_code_that_cannot_be_traced_and_rounds_inside(factor, verdict):
    def sine(x):
        return np.sin(np.asarray(x, np.float16)).astype(np.float32)

    rule = with_backward(sine, lambda g, x: (factor * g * jnp.cos(x),))
    assert check(rule, normal(32)).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outside", "inside"), [("f4", "f2"), ("f8", "f4"), ("f8", "f2"), ("f8", BF16)]
)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "fail"), (2, "fail")])
def test_a_term_that_fine_steps_do_not_move_is_still_measured(outside, inside, factor, verdict):
    def sine(x):
        return on_host(lambda x: np.sin(through(inside, x)), x)

    rule = with_backward(sine, lambda g, x: (factor * g * jnp.cos(x),))
    with enable_x64(True):
        x = jnp.linspace(-0.7, 0.6, 16, dtype=outside)
        report = check(lambda x, y: (rule(x) + x * x + y * y).sum(), x, x)
    assert [leaf.verdict for leaf in report.leaves] == [verdict, "pass"]
    if verdict == "fail":
        entry = float(x[report.leaves[0].index])
        assert report.leaves[0].numeric == pytest.approx(np.cos(entry) + 2 * entry, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(("outside", "inside"), [("f4", BF16), ("f4", "f2"), ("f8", "f4")])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0, "fail")])
def test_a_callback_that_rounds_only_one_of_its_terms(outside, inside, factor, verdict):
    def residual(x):
        return on_host(lambda x: x + np.sin(through(inside, x)), x)

    rule = with_backward(residual, lambda g, x: (g * (1 + factor * jnp.cos(x)),))
    with enable_x64(True):
        assert check(rule, jnp.linspace(-0.7, 0.9, 12, dtype=outside)).verdict == verdict


@pytest.mark.parametrize(("outside", "share"), [("f4", 2e-2), ("f4", 3e-3), ("f8", 2e-4)])
def test_a_small_rounded_term_in_a_curved_callback(outside, share):
    def curved(x):
        return on_host(lambda x: np.sin(2 * x) + share * np.tanh(through(BF16, x)), x)

    def rule(weight):
        return with_backward(
            curved, lambda g, x: (g * (2 * jnp.cos(2 * x) + weight / jnp.cosh(x) ** 2),)
        )

    with enable_x64(True):
        x = jnp.linspace(-0.7, 1.9, 12, dtype=outside)
        sound, without_term = check(rule(share), x), check(rule(0), x)
    assert sound.ok
    assert not without_term.ok or without_term.leaves[0].sensitivity > share


@pytest.mark.parametrize(
    "fn", [lambda x: x + np.sin(300 * x) / 300, lambda x: np.maximum(np.diff(x, append=0), 0)]
)
def test_waves_and_kinks_in_a_callback_are_not_taken_for_rounding(fn):
    rule = with_backward(lambda x: on_host(fn, x) + 9 * x, lambda g, x: (9 * g,))
    report = check(rule, normal(64))
    assert report.verdict == "fail" and report.leaves[0].uncertainty < 1e-2


@pytest.mark.parametrize(("inside", "verdict"), [(0.5, "pass"), (0.0, "fail")])
def test_a_guard_inside_a_callback(inside, verdict):
    def growth(x):
        safe = np.where(abs(x) < 1e-6, 1, x)
        return np.where(abs(x) < 1e-6, 1 + inside * x, np.expm1(safe) / safe)

    def backward(g, x):
        safe = jnp.where(abs(x) < 1e-6, 1, x)
        slope = (safe * jnp.exp(safe) - jnp.expm1(safe)) / safe**2
        return (g * jnp.where(abs(x) < 1e-6, inside, slope),)

    rule = with_backward(lambda x: on_host(growth, x), backward)
    with enable_x64(True):
        assert check(rule, jnp.array([0.3, 0.0, -0.7])).verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0, "pass"), (1, "fail")])
def test_a_callback_with_wide_steps_is_not_taken_for_one_that_rounds(slope, verdict):
    rule = with_backward(lambda x: on_host(np.floor, x), lambda g, x: (slope * g,))
    with enable_x64(True):
        assert check(lambda x: (x * rule(x)).sum(), 3 * normal(64).astype("f8")).verdict == verdict


def test_a_float32_callback_is_still_held_to_float32():
    rule = with_backward(lambda x: on_host(np.sin, x), lambda g, x: (1.001 * g * jnp.cos(x),))
    assert check(rule, normal(16)).verdict == "fail"


def softmax_kernel(residual):
    def kernel(x_ref, y_ref):
        weights = jnp.exp(x_ref[...].astype("f4"))
        y_ref[...] = (weights / weights.sum()).astype(y_ref.dtype)

    def forward(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)

    def backward(g, x):
        wide, g = x.astype("f4"), g.astype("f4")
        y = jnp.exp(wide - jax.nn.logsumexp(wide).astype(residual).astype("f4"))
        return ((y * (g - (g * y).sum())).astype(x.dtype),)

    return with_backward(forward, backward)


@pytest.mark.parametrize(("residual", "verdict"), [("f4", "pass"), (BF16, "fail")])
def test_a_narrow_residual_behind_a_kernel(residual, verdict):
    assert check(softmax_kernel(residual), 40 + normal(16)).verdict == verdict


@pytest.mark.parametrize(("residual", "verdict"), [("f4", "pass"), (BF16, "fail")])
def test_compare_holds_a_half_precision_kernel_to_its_reference(residual, verdict):
    def plain(x):
        return jax.nn.softmax(x.astype("f4")).astype(x.dtype)

    x = (40 + normal(16)).astype(BF16)
    assert compare(softmax_kernel(residual), plain, x).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(("accumulator", "verdict"), [("f4", "pass"), (BF16, "fail")])
def test_a_narrow_accumulator_in_a_kernel(accumulator, verdict):
    x = normal(4096, 8).astype(BF16)
    rows, row = pl.BlockSpec((8, 8), lambda i: (i, 0)), pl.BlockSpec((8,), lambda i: (0,))

    def scale(x_ref, w_ref, y_ref):
        y_ref[...] = x_ref[...] * w_ref[...]

    def accumulate(x_ref, g_ref, total_ref):
        before = jnp.where(pl.program_id(0) == 0, 0, total_ref[...].astype("f4"))
        part = (x_ref[...].astype("f4") * g_ref[...].astype("f4")).sum(0)
        total_ref[...] = (before + part).astype(accumulator)

    def call(kernel, like, in_specs, out_spec):
        return pl.pallas_call(
            kernel, like, grid=(512,), in_specs=in_specs, out_specs=out_spec, interpret=True
        )

    forward = call(scale, jax.ShapeDtypeStruct(x.shape, BF16), [rows, row], rows)
    backward = call(accumulate, jax.ShapeDtypeStruct((8,), accumulator), [rows, rows], row)
    rule = with_backward(lambda w: forward(x, w), lambda g, w: (backward(x, g).astype(BF16),))
    assert check(rule, jnp.ones(8, BF16)).verdict == verdict


def test_a_gradient_that_float64_loses_is_called_rounding_and_a_wrong_formula_is_not():
    with enable_x64(True):
        (lost,) = check(lambda x: (1 - jnp.cos(x)) / x**2, 1e-7).leaves
        (wrong,) = check(with_backward(jnp.cos, lambda g, x: (g * jnp.sin(x),)), 1e-7).leaves
    assert (lost.verdict, wrong.verdict) == ("fail", "fail")
    assert "rounding" in lost.detail and "rounding" not in wrong.detail


def test_an_inverse_at_a_singular_matrix_has_no_derivative_though_it_is_finite():
    c = -53682.78
    singular = jnp.float32([[0.1257, c, c], [0.1049, c, c], [c, c, c]])
    assert check(jnp.linalg.inv, singular).verdict == "inconclusive"
