"""What a GPU or a TPU does differently, simulated on CPU devices."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jax.experimental import pallas as pl
from twins import names, normal, sine, with_slope

from jgradcheck import audit, check, compute_gradient_error, explore
from jgradcheck._evaluate import evaluators, kernel, memory
from jgradcheck._problem.problem import Problem
from jgradcheck._program.core import fingerprint
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import sites
from jgradcheck._program.transforms import hosted

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
ON_THE_HOST = "float64 on the host cpu"


@pytest.fixture
def tpu(monkeypatch):
    """There is no fast float64, so it runs on the host, which is the first device."""
    monkeypatch.setattr(evaluators, "FAST_FLOAT64", set())


def mesh_without_the_host(shape, axes, axis_type):
    devices = jax.devices()[2 : 2 + int(np.prod(shape))]
    return jax.make_mesh(shape, axes, (axis_type,) * len(axes), devices=devices)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "fail")])
def test_platform_dependent_is_judged_on_the_devices_branch(factor, verdict, tpu, monkeypatch):
    """Here the device is a CPU too, so the host must be left no choice of its own to make."""
    x = normal(64, dtype=jnp.bfloat16)
    rewrite, backends = hosted.hosted, []

    def spy(program, backend):
        backends.append(backend)
        rewritten = rewrite(program, backend)
        assert "cond" not in {site.name for site in sites(rewritten.jaxpr)}
        return rewritten

    monkeypatch.setattr("jgradcheck._problem.problem.hosted", spy)
    report = check(lambda x: lax.platform_dependent(x, cpu=sine(factor), default=jnp.sin), x)
    assert (report.verdict, report.route, set(backends)) == (verdict, ON_THE_HOST, {"cpu"})


@pytest.mark.parametrize(("backend", "value"), [("tpu", 2), ("gpu", 3), ("cpu", 4)])
def test_the_host_takes_each_backends_branch(backend, value):
    def fn(x):
        times = {"tpu": lambda x: 2 * x, "cuda": lambda x: 3 * x, "default": lambda x: 4 * x}
        return [lax.platform_dependent(x, **times)]

    assert hosted.hosted(Program.trace(fn, [jnp.ones(())]), backend)(jnp.ones(())) == [value]


def sine_kernel(x, interpret):
    def body(x_ref, y_ref):
        y_ref[...] = jnp.sin(x_ref[...])

    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(body, out_shape=out, interpret=interpret)(x)


def test_the_host_interprets_a_kernel_that_the_device_compiles():
    x = normal(8, 128)
    program = Program.trace(lambda x: [sine_kernel(x, interpret=False)], [x])
    with pytest.raises(ValueError, match="interpret"):
        program(x)
    np.testing.assert_allclose(hosted.hosted(program, "tpu")(x)[0], jnp.sin(x), rtol=1e-6)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.016, "fail")])
def test_a_kernel_is_widened_on_the_host(factor, verdict, tpu):
    fn = with_slope(lambda x: sine_kernel(x, interpret=True), lambda x: factor * jnp.cos(x))
    report = check(fn, normal(8, 128, dtype=jnp.bfloat16))
    assert (report.verdict, report.route) == (verdict, ON_THE_HOST)


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "fail")])
def test_a_function_under_a_mesh_is_widened_on_the_host(axis_type, factor, verdict, tpu):
    mesh = mesh_without_the_host((2,), ("d",), axis_type)
    x = jax.device_put(normal(64, dtype=jnp.bfloat16), jax.NamedSharding(mesh, jax.P("d")))

    def fn(x):
        on_each = jax.shard_map(
            lambda x: lax.psum(sine(factor)(x), "d"), in_specs=jax.P("d"), out_specs=jax.P()
        )
        return on_each(x) * jnp.ones(32, x.dtype)

    with jax.set_mesh(mesh):
        report = check(fn, x)
    assert (report.verdict, report.route) == (verdict, ON_THE_HOST)
    assert names(report) == ({"suspect"} if factor != 1 else set())


def test_a_search_under_a_mesh_runs_on_the_host(tpu):
    lurking = with_slope(jnp.sin, lambda x: jnp.where(x > 50, 0, jnp.cos(x)))
    with jax.set_mesh(mesh_without_the_host((2,), ("d",), AUTO)):
        assert explore(lurking, normal(4), vary="values", budget=256).verdict == "fail"


@pytest.mark.parametrize(
    ("inputs", "body", "outputs"),
    [
        (jax.P("a", "b"), lambda x: x * lax.axis_index("b") + lax.axis_index("a"), jax.P("b", "a")),
        (jax.P(("b", "a")), lambda x: lax.psum(x, "a"), jax.P("b")),
        (jax.P(None, "a"), lambda x: lax.ppermute(x, "a", [(0, 1), (1, 0)]), jax.P(None, "a")),
        (jax.P("b"), lambda x: lax.all_gather(x, "b", tiled=True), jax.P(None, "b")),
        (jax.P("b"), lambda x: lax.psum_scatter(x, "b", tiled=True), jax.P("b")),
    ],
)
def test_the_host_computes_what_the_devices_of_a_shard_map_do(inputs, body, outputs):
    mesh, x = mesh_without_the_host((2, 3), ("a", "b"), AUTO), np.asarray(normal(18, 6))
    fn = jax.shard_map(body, mesh=mesh, in_specs=inputs, out_specs=outputs)
    (found,) = hosted.hosted(Program.trace(lambda x: [fn(x)], [x]), "tpu")(x)
    assert found.devices() == {jax.devices()[0]}
    np.testing.assert_allclose(found, jax.jit(fn)(x), atol=1e-6)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_complex64_products_round_to_tf32(factor, verdict, monkeypatch):
    table = mlir._platform_specific_lowerings["cpu"]
    exact = table[lax.dot_general_p]

    def tf32(x):
        if x.dtype == jnp.complex64:
            return lax.complex(tf32(x.real), tf32(x.imag))
        return lax.reduce_precision(x, 8, 10) if x.dtype == jnp.float32 else x

    def lowering(context, a, b, **params):
        rounding = mlir.lower_fun(lambda a, b: (tf32(a), tf32(b)))
        return exact.rule(
            context, *rounding(context.replace(avals_out=context.avals_in), a, b), **params
        )

    monkeypatch.setattr(Problem, "backend", "gpu")
    monkeypatch.setattr(fingerprint, "_kept", type(fingerprint._kept)())
    # No other test has these shapes, so JAX's own caches keep nothing that matters.
    w, z = normal(17, 17, dtype=jnp.complex64) / 16, normal(17, 5, dtype=jnp.complex64)
    with mock.patch.dict(table):
        mlir.register_lowering(lax.dot_general_p, lowering, platform="cpu")
        report = check(lambda z: sine(factor)(w @ z), z)
    assert report.verdict == verdict
    assert factor != 1 or report.leaves[0].rounding > 1e-4


def test_without_a_cpu_device(monkeypatch):
    """As with JAX_PLATFORMS=cuda, where `jax.debug.callback` cannot run."""
    real = xla_bridge.local_devices

    def local_devices(process_index=None, backend=None, *args, **kwargs):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return real(process_index, backend, *args, **kwargs)

    monkeypatch.setattr(xla_bridge, "local_devices", local_devices)
    monkeypatch.setattr(jax, "local_devices", local_devices)
    a, x = 2 * jnp.eye(3) + 0.1, normal(3)
    assert check(lambda b: jax.scipy.sparse.linalg.cg(a, b)[0], x).ok
    assert names(check(sine(1.5), x)) == names(audit(sine(1.5), x)) == {"suspect"}
    assert compute_gradient_error(jnp.sin, [x]) < 1e-3


@pytest.mark.parametrize("error", [ValueError, jax.errors.JaxRuntimeError])
@pytest.mark.parametrize("fits", [2, 0])
def test_a_batch_that_runs_out_of_memory_is_halved(error, fits, monkeypatch):
    jitted, tried = kernel.Kernel._jitted, []

    def cramped(self, size):
        tried.append(size)
        if size > fits:
            raise error("RESOURCE_EXHAUSTED: Out of memory")
        return jitted(self, size)

    monkeypatch.setattr(kernel.Kernel, "_jitted", cramped)
    if fits:
        report = check(jnp.sin, normal(3))
        assert (report.verdict, report.notes, tried[:3]) == ("pass", (), [8, 4, 2])
    else:
        with pytest.raises(ValueError, match="does not fit"):
            check(jnp.sin, normal(3))


def test_a_batch_takes_half_of_the_devices_free_memory_unless_hosts_must_agree(monkeypatch):
    device = mock.Mock(memory_stats=lambda: {"bytes_limit": 1000, "bytes_in_use": 200})
    assert memory.budget(None, device) == 400
    assert memory.budget(64, device) == 64
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    assert memory.budget(None, device) == 250
