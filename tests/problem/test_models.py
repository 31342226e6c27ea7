"""Models as they are: settings that cannot be traced, explicit sharding, and Refs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from libraries import require
from twins import names, normal, scaled

from jgradcheck import audit, check

SOUND, BROKEN = scaled(jnp.sin, 1.0), scaled(jnp.sin, 1.01)


def assert_twins(build, *args, call=check, **options):
    sound, broken = (call(build(activation), *args, **options) for activation in (SOUND, BROKEN))
    assert sound, sound
    assert (broken.verdict, names(broken)) == ("fail", {"suspect"})
    return sound


@jax.tree_util.register_dataclass
@dataclass
class Layer:
    w: jax.Array
    gain: float
    rate: float
    share: float


LAYER = Layer(normal(4), 1.5, 0.1, 0.5)


def forward(activation):
    def apply(layer):
        kept = layer.w[: int(4 * float(layer.share))]
        return activation(layer.gain * kept) / (1 - layer.rate if layer.rate > 0 else 1)

    return apply


def paths(report):
    return [leaf.path for leaf in report.leaves]


@pytest.mark.parametrize("wrt", [None, "layer"])
def test_only_the_floats_that_cannot_be_traced_are_held(wrt):
    report = assert_twins(forward, LAYER, wrt=wrt)
    assert paths(report) == ["layer.w", "layer.gain"]
    assert report.notes[0].startswith("Held fixed and not checked: layer.rate, layer.share.")


def test_a_float_that_wrt_names_is_never_dropped():
    report = check(forward(jnp.sin), LAYER, wrt=["layer", "layer.rate"])
    assert report and paths(report) == ["layer.w", "layer.gain", "layer.rate"]
    with pytest.raises(jax.errors.ConcretizationTypeError):
        check(forward(jnp.sin), LAYER, wrt="layer.share")


def test_a_float_outside_a_module_is_checked_step_by_step():
    report = check(lambda p: BROKEN(p["a"]) * p["w"] if p["a"] > 0 else 0.0, {"a": 0.5, "w": 2.0})
    assert [leaf.verdict for leaf in report.leaves] == ["fail", "pass"]


@pytest.mark.parametrize("key", [None, jax.random.key(1)], ids=["default", "training"])
def test_equinox_attention(key):
    attention, x = require("equinox").nn.MultiheadAttention, normal(3, 2)
    layer = attention(1, 2, dropout_p=0.0 if key is None else 0.2, key=jax.random.key(0))
    report = check(lambda model: model(x, x, x, key=key).sum(), layer)
    assert report and len(report.leaves) == 4 and "model.dropout.p" in report.notes[0]


def test_a_float_that_the_user_stops_is_checked():
    report = check(lambda layer: layer.w * jax.lax.stop_gradient(layer.gain), LAYER)
    assert [leaf.path for leaf in report.leaves if leaf.verdict == "fail"] == ["layer.gain"]


@pytest.fixture
def explicit_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        yield


@pytest.mark.usefixtures("explicit_mesh")
def test_explicit_sharding():
    x = jax.device_put(normal(4, 2), jax.P("d"))
    assert_twins(lambda activation: activation, x, call=audit, exhaustive=True)


@pytest.mark.usefixtures("explicit_mesh")
def test_a_reduced_parameter():
    w = jax.device_put(normal(2, 2), jax.P(None, None, reduced={"d"}))
    x = jax.device_put(normal(4, 2), jax.P("d"))
    assert_twins(lambda activation: lambda w, x: activation(x @ w).sum(), w, x, wrt=0)
    report = check(lambda w: jnp.where(x @ w > 0, jnp.sqrt(x @ w), 0).sum(), w)
    assert "`sqrt`" in report.culprits[0].why


def test_a_ref_whose_length_is_that_of_the_batch_of_steps():
    a = normal(8, 2)

    def build(activation):
        def loss(x):
            ref = jax.new_ref(jnp.zeros(8))
            ref[...] = a @ x

            def step(i, _):
                ref[...] = activation(ref[...])

            jax.lax.fori_loop(0, 2, step, None)
            return (ref[...] ** 2).sum()

        return loss

    assert_twins(build, normal(2))


def test_a_rule_that_takes_a_ref():
    def build(activation):
        @jax.custom_vjp
        def suspect(ref, x):
            return jnp.sin(x)

        def backward(saved, g):
            saved[0][...] = g
            return None, *jax.vjp(activation, saved[1])[1](g)

        suspect.defvjp(lambda ref, x: (jnp.sin(x), (ref, x)), backward)
        return lambda x: suspect(jax.new_ref(jnp.zeros(3)), x)

    assert_twins(build, normal(3))


def test_a_ref_argument_is_state_unless_it_is_asked_for():
    state = jax.new_ref(jnp.ones(2))

    def loss(x, state):
        state[...] += 1
        return x * BROKEN(state[...])

    report = check(loss, normal(2), state)
    assert report and "state is a Ref" in report.notes[0]
    assert names(check(loss, normal(2), state, wrt="state")) == {"suspect"}
    assert state[...].tolist() == [1, 1]
