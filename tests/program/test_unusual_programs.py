"""Programs that our own `vmap`, widening or recording could get wrong."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from twins import normal, scaled, sine, with_backward

from jgradcheck import audit, check
from jgradcheck._evaluate import memory
from jgradcheck._program.core.features import is_batchable
from jgradcheck._program.core.primitives import product_dtype
from jgradcheck._program.core.trace import Program


def noisy(x, key):
    return x * jax.random.normal(key, x.shape)


def in_branch(x, key):
    return lax.cond(x.sum() < 100, noisy, lambda x, key: x, x, key)


def in_loop(x, key):
    return lax.while_loop(lambda x: abs(x).sum() < 100, lambda x: 9 * noisy(x, key), x)


def with_key_from_data(x, key):
    return noisy(x, jax.random.fold_in(key, x.argmax()))


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_an_rbg_draw_under_control_flow_is_measured(factor, verdict):
    key, rule = jax.random.key(0, impl="rbg"), sine(factor)
    assert check(lambda x: in_branch(rule(x), key), normal(4)).verdict == verdict


@pytest.mark.parametrize(
    ("draw", "impl", "is_safe"),
    [
        (noisy, "rbg", True),
        (in_branch, "threefry2x32", True),
        (in_branch, "rbg", False),
        (in_loop, "rbg", False),
        (with_key_from_data, "unsafe_rbg", False),
    ],
)
def test_only_draws_that_vmap_would_change_are_not_batched(draw, impl, is_safe):
    key = jax.random.key(0, impl=impl)
    assert is_batchable(Program.trace(lambda x: [draw(x, key)], [normal(4)])) == is_safe


def test_the_three_pass_float8_product_is_not_exact():
    preset = getattr(lax.DotAlgorithmPreset, "F8E4M3FN_F8E4M3FN_F32_X3", None)
    if preset is None:
        pytest.skip("This JAX has no such preset.")
    (eqn,) = jax.make_jaxpr(lambda a: jnp.dot(a, a, precision=preset))(normal(2, 2)).eqns
    assert product_dtype(eqn, "gpu") == jnp.bfloat16


def test_without_a_memory_analysis_the_estimate_decides():
    device = SimpleNamespace(platform="tpu")

    def compiled(size):
        return SimpleNamespace(memory_analysis=lambda: None)

    assert memory.batch_size(8, 100, 450, device, compiled) == 4
    with pytest.raises(memory.TooLargeError):
        memory.batch_size(8, 100, 50, device, compiled)


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.00005, "fail")])
def test_a_kernel_over_a_mesh_of_cores_is_widened(factor, verdict):
    """It accepts only float32, in which differences could not resolve the broken twin."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    if jax.__version_info__ < (0, 10, 2):
        pytest.skip("In this JAX, `pl.kernel` is built in another way.")
    if jax.__version_info__ < (0, 12):
        mesh = pltpu.create_tensorcore_mesh("core", num_cores=1)
    else:
        mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=1)

    def body(x_ref, y_ref):
        def scoped(held_ref):
            held_ref[...] = jnp.sin(x_ref[...].astype("float32"))
            y_ref[...] = held_ref[...] + 100

        pl.run_scoped(scoped, pltpu.VMEM((8,), jnp.float32))

    kernel = pl.kernel(body, jax.ShapeDtypeStruct((8,), jnp.float32), mesh=mesh, interpret=True)
    rule = with_backward(kernel, lambda g, x: (factor * g * jnp.cos(x),))
    assert check(rule, normal(8)).verdict == verdict


def test_recording_a_sharded_operand_prints_no_warning(capfd):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(np.asarray(normal(4, 2)), jax.NamedSharding(mesh, jax.P("rows")))
    assert audit(scaled(jnp.sin, 1.0), x).ok
    assert "rematerialization" not in capfd.readouterr().err
