"""Every dtype: a sound gradient passes, and the smallest error that we promise to see is caught."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import names, normal, scaled, sine, tampered, with_slope

from jgradcheck import Cause, check
from jgradcheck._runtime.x64 import enable_x64

SMALLEST_ERROR = {"float64": 1e-6, "float32": 1.2e-4, "float16": 4e-3, "bfloat16": 1.6e-2}
OPS = {
    "erf": (jax.scipy.special.erf, [(40,)]),
    "gelu": (jax.nn.gelu, [(8, 16)]),
    "softmax": (jax.nn.softmax, [(8, 16)]),
    "matmul": (jnp.matmul, [(16, 32), (32, 8)]),
    "cumprod": (lambda x: jnp.cumprod(1 + x / 4), [(10,)]),
    "mean_square": (lambda x: jnp.mean(x * x), [(3000,)]),
}


@pytest.mark.parametrize("dtype", SMALLEST_ERROR)
@pytest.mark.parametrize("name", OPS)
def test_smallest_promised_error_is_caught(name, dtype):
    op, shapes = OPS[name]
    with enable_x64(dtype == "float64"):
        args = [normal(*shape, dtype=jnp.dtype(dtype)) for shape in shapes]
        assert check(op, *args).ok
        broken = check(scaled(op, 1 + SMALLEST_ERROR[dtype]), *args)
    assert broken.verdict == "fail"
    assert names(broken) == {"suspect"}


@pytest.mark.parametrize("seed", range(3))
def test_a_small_gap_in_a_large_leaf_is_traced_to_its_rule(seed):
    op, shapes = OPS["mean_square"]
    report = check(scaled(op, 1 + 3e-5), normal(*shapes[0]), seed=seed)
    assert (report.verdict, names(report)) == ("fail", {"suspect"})


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    name=st.sampled_from(list(OPS)),
    dtype=st.sampled_from(list(SMALLEST_ERROR)),
    sign=st.sampled_from([-1, 1]),
    size=st.sampled_from([0.01, 1, 3]),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_twice_the_stated_sensitivity_is_always_caught(name, dtype, sign, size, seed):
    op, shapes = OPS[name]
    with enable_x64(dtype == "float64"):
        args = [size * normal(*shape, dtype=jnp.dtype(dtype), seed=seed) for shape in shapes]
        sound = check(op, *args, seed=seed)
        assert sound.ok
        error = 2 * sign * sound.leaves[-1].sensitivity
        assert check(scaled(op, 1 + error), *args, seed=seed).verdict == "fail"


@pytest.mark.parametrize("mode", ["rev", "fwd"])
def test_complex(mode):
    z = normal(6, dtype=jnp.complex64)
    assert check(lambda z: (jnp.abs(sine()(z)), z.conj() * z[0]), z, modes=(mode,)).ok
    assert check(lambda z: jnp.abs(sine(1 + 1e-3j)(z)), z, modes=(mode,)).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.002, "fail")])
def test_a_narrow_argument_does_not_blunt_the_others(factor, verdict):
    def fn(x, other):
        return sine(factor)(x), other * 0.3

    assert check(fn, normal(3), normal(2, dtype=jnp.bfloat16)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "fail")])
def test_hard_coded_casts_with_rounded_constants(factor, verdict):
    def fn(x):
        h = scaled(jnp.sin, factor)(x.astype(jnp.bfloat16))
        for _ in range(6):
            h = jax.scipy.special.erf(h)
        return h.astype(jnp.float32)

    assert check(fn, normal(20)).verdict == verdict


@pytest.mark.parametrize("scale", [1e-30, 1e-7, 1e25])
def test_the_verdict_does_not_depend_on_units(scale):
    for factor, verdict in [(1, "pass"), (1.01, "fail")]:
        rule = sine(factor)
        assert check(lambda x, f=rule: scale * f(x), normal(4)).verdict == verdict
        assert check(lambda x, f=rule: f(x / scale), scale * normal(4)).verdict == verdict


def test_overflow_in_a_rule_is_seen_only_in_the_users_dtype():
    asinh = with_slope(jnp.arcsinh, lambda y: jax.lax.rsqrt(y * y + 1))
    assert check(lambda x: asinh(jnp.exp(x)), jnp.array([0.5, 20.0, 40.0])).ok
    report = check(lambda x: asinh(jnp.exp(x)), jnp.array([0.5, 20.0, 48.0]))
    (leaf,) = report.leaves
    assert (leaf.cause, leaf.index, leaf.analytic) == (Cause.LOST_IN_DTYPE, (2,), 0)
    assert names(report) == {"suspect"}


@pytest.mark.parametrize(("dtype", "verdict"), [(jnp.float32, "pass"), (jnp.bfloat16, "fail")])
def test_a_sum_that_stalls_is_lost(dtype, verdict):
    @jax.custom_vjp
    def total(b):
        return 2048 * b

    def backward(_, g):
        steps = jax.lax.fori_loop(
            0, 2048, lambda _, s: s + g.astype(dtype), jnp.zeros_like(g, dtype)
        )
        return (steps.astype(g.dtype),)

    total.defvjp(lambda b: (total(b), None), backward)
    report = check(total, normal(3, dtype=jnp.bfloat16))
    assert (report.verdict, names(report)) == (verdict, {"total"} if verdict == "fail" else set())


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_a_product_that_names_an_algorithm(factor, verdict):
    def fn(a, b):
        return jnp.tanh(jnp.dot(a, b, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32)).sum()

    assert check(scaled(fn, factor), normal(16, 16) / 3, normal(16, 8)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_code_that_rounds_on_purpose_is_judged_in_its_own_dtype(factor, verdict):
    def turns(x):
        whole = jax.lax.optimization_barrier(x + 1.5 * 2**23) - 1.5 * 2**23
        return jnp.sin(2 * np.pi * (x - whole))

    fn = with_slope(turns, lambda x: factor * 2 * np.pi * jnp.cos(2 * np.pi * x))
    assert check(fn, jnp.array([0.1, 1.3, -2.2, 7.6])).verdict == verdict


def test_a_zero_gradient_passes_and_a_spurious_one_does_not():
    def total(x):
        return jax.nn.standardize(x).sum()

    assert check(total, normal(16)).leaves[0].sensitivity == np.inf
    assert check(total, normal(16)).ok
    assert check(tampered(total, lambda g: g + 1e-4), normal(16)).verdict == "fail"


@pytest.mark.parametrize(("sign", "verdict"), [(1, "pass"), (-1, "fail")])
def test_large_outputs_do_not_hide_small_ones(sign, verdict):
    def fn(x):
        return jnp.append(1e5 * x**2, 1e-4 * sine(sign)(x[0]))

    assert check(fn, normal(5)).verdict == verdict


@pytest.mark.parametrize("tiny", [1e-9, 1e-20])
def test_a_tiny_input_does_not_hide_its_entry(tiny):
    x = jnp.array([0.8, tiny, -1.3])
    guarded = with_slope(jnp.sinh, lambda x: jnp.where(abs(x) < 1e-6, 0, jnp.cosh(x)))
    assert check(lambda x: jnp.sinh(x).sum(), x).ok
    assert check(lambda x: guarded(x).sum(), x).leaves[0].index == (1,)


def test_one_wrong_entry_is_not_lost_in_a_wide_tolerance():
    x = jnp.linspace(0.5, 1.5, 2**15).astype(jnp.bfloat16)
    assert check(jnp.square, x).ok
    report = check(tampered(jnp.square, lambda g: g.at[777].set(0)), x)
    assert (report.verdict, report.leaves[0].index) == ("fail", (777,))


def test_a_stationary_point_with_rounded_constants():
    third, tenth = jnp.bfloat16(0.3), jnp.bfloat16(0.1)

    def cubic(slope_at_one):
        return with_slope(
            lambda x: tenth * x**3 - third * x, lambda x: third * (x * x - 1) + slope_at_one
        )

    assert check(cubic(0), jnp.ones(2, jnp.bfloat16)).ok
    assert check(cubic(0.125), jnp.ones(2, jnp.bfloat16)).verdict == "fail"
