"""`check(..., exhaustive=True)`: it finds what random directions miss, and accuses nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, on_host, tampered, with_slope

from jgradcheck import check
from jgradcheck._runtime.x64 import enable_x64

pytestmark = pytest.mark.slow

MODES = pytest.mark.parametrize("mode", ["rev", "fwd"])


def off_at(shape, index, error):
    """Ones, but for `1 + error` at one index."""
    factor = np.ones(shape)
    factor[index] += error
    return factor


def sine_with(factor, op=jnp.sin):
    return with_slope(op, lambda x: jnp.cos(x) * factor.astype(x.dtype))


def positive(*shape, dtype=np.float32):
    """Where the sine's slope is far from zero."""
    return jax.device_put(np.random.default_rng(0).uniform(0.2, 1.0, shape).astype(dtype))


def assert_located(build, x, index, error, *, subtle=True, **options):
    """`build(factor)` passes with no error. With one it fails at `index`, and only exhaustively."""
    sound, broken = (build(off_at(x.shape, index, size)) for size in (0.0, error))
    report = check(sound, x, exhaustive=True, **options)
    assert report.ok, report
    assert report.evaluations >= 2 * x.size
    if subtle:
        assert check(broken, x, **options).ok
    report = check(broken, x, exhaustive=True, **options)
    assert report.verdict == "fail", report
    assert [leaf.index for leaf in report.leaves] == [index]
    return report


def summed(factor):
    return lambda x: sine_with(factor)(x).real.astype(float).sum()


@MODES
@pytest.mark.parametrize(
    ("dtype", "error"),
    [("bfloat16", 0.06), ("float16", 0.015), ("float32", 5e-5), ("float64", 8e-7)],
)
def test_one_slightly_wrong_entry_in_each_dtype(dtype, error, mode):
    with enable_x64(dtype == "float64"):
        x = positive(64, 32, dtype=jnp.dtype(dtype))
        report = assert_located(summed, x, (41, 7), error, modes=mode)
    assert names(report) == {"suspect"}


@MODES
def test_a_complex_entry(mode):
    x = positive(32, 32) * (1 + 1j)
    assert_located(summed, x, (30, 2), 5e-5, modes=mode)


@MODES
def test_vector_outputs(mode):
    def build(factor):
        return lambda x: {"rows": sine_with(factor)(x).sum(1), "count": jnp.int32(3)}

    assert_located(build, positive(8, 256), (5, 200), 5e-5, modes=mode)


@MODES
def test_a_callback(mode):
    def build(factor):
        return sine_with(factor, lambda x: on_host(np.sin, x))

    assert_located(build, positive(24), (17,), 0.01, subtle=False, modes=mode)


@MODES
def test_a_function_that_cannot_be_traced(mode):
    def build(factor):
        return lambda x: sine_with(factor)(x).sum() if x[0] > 0 else x[0]

    assert_located(build, positive(24), (17,), 0.01, subtle=False, modes=mode)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_cast_hidden_in_untraceable_code_is_no_failure(dtype):
    def fn(x):
        return jnp.sin(x).sum() + jnp.sin(x[3].astype(dtype)) if x[0] > 0 else x[0]

    assert check(fn, positive(20), exhaustive=True).verdict != "fail"


def test_a_weight_in_a_network_with_small_and_large_leaves():
    x, params = normal(4, 128), [normal(128, 128) / 11, normal(128), normal(128, 3)]

    def build(factor):
        product = tampered(jnp.matmul, lambda gradient: gradient * factor)
        return lambda p: (jnp.tanh(product(x, p[0]) + p[1]) @ p[2]).sum()

    assert check(build(np.float32(1)), params, exhaustive=True).ok
    broken = build(off_at((128, 128), (99, 3), 2e-4).astype(np.float32))
    assert check(broken, params).ok
    assert [leaf.index for leaf in check(broken, params, exhaustive=True).leaves] == [
        (99, 3),
        None,
        None,
    ]


def test_an_entry_among_many_that_the_first_step_overshoots():
    def build(factor):
        log = with_slope(jnp.log, lambda x: factor.astype(x.dtype) / x)
        return lambda x: log(x).sum()

    assert_located(build, positive(1000) * 1e-20, (900,), 5e-5)


@pytest.mark.parametrize("max_memory", [30_000, 200_000])
def test_small_batches(max_memory):
    assert_located(summed, positive(300), (299,), 5e-5, max_memory=max_memory)


def test_rtol_allows_each_entry_that_error():
    x, fn = positive(2000), summed(off_at(2000, 5, 0.02))
    assert check(fn, x, exhaustive=True, rtol=0.03).ok
    assert check(fn, x, exhaustive=True, rtol=0.005).leaves[0].index == (5,)


def fixed_point(x):
    """The solution of y = tanh(x + A y), to a tolerance, with the derivative of the exact one."""
    a = normal(len(x), len(x)) / len(x)

    def residual(y):
        return jnp.tanh(x + a @ y) - y

    def solve(f, y):
        return jax.lax.while_loop(lambda y: jnp.abs(f(y)).max() > 1e-5, lambda y: y + f(y), y)

    return jax.lax.custom_root(
        residual, 0 * x, solve, lambda g, y: jnp.linalg.solve(jax.jacobian(g)(y), y)
    ).sum()


SOUND = {
    "gelu in bfloat16": (lambda x: jax.nn.gelu(x).sum(), normal(500, dtype=jnp.bfloat16)),
    "zeros of the slope": (lambda x: jax.nn.gelu(x).sum(), jnp.linspace(-0.7535, -0.7515, 300)),
    "kinks a step away": (lambda x: jax.nn.relu(x).sum(), normal(300) * 1e-7),
    "many scales": (lambda x: jnp.sqrt(x).sum(), jnp.logspace(-30, 30, 100)),
    "zero gradient": (lambda x: jax.nn.softmax(x).sum(), normal(100)),
    "masked outputs": (jax.nn.log_softmax, normal(40).at[::3].set(-jnp.inf)),
    "few rows used": (lambda x: jax.nn.gelu(x[:2] @ x[2]).sum(), normal(300, 4, dtype=np.float16)),
    "bfloat16 callback": (
        with_slope(lambda x: on_host(np.sin, x), jnp.cos),
        positive(12, dtype=jnp.bfloat16),
    ),
    "solver": (fixed_point, normal(20)),
}


@MODES
@pytest.mark.parametrize(("fn", "x"), SOUND.values(), ids=SOUND.keys())
def test_awkward_sound_gradients_pass(fn, x, mode):
    report = check(fn, x, exhaustive=True, modes=mode)
    assert report.ok, report


def test_constraints_and_second_derivatives():
    a = normal(4, 4) @ normal(4, 4).T + 4 * jnp.eye(4)
    options = {"constrain": {"a": "symmetric"}, "order": 2, "exhaustive": True}
    assert check(lambda a: jnp.linalg.cholesky(a), a, **options).ok


@pytest.mark.parametrize("seed", range(4))
def test_any_entry_is_found_under_any_seed(seed):
    index = tuple(int(i) for i in np.random.default_rng(seed).integers((64, 32)))
    assert_located(summed, positive(64, 32), index, 1e-4 * (-1) ** seed, subtle=False, seed=seed)
