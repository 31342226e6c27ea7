"""A large input stays on the device, and what is done there is what the host would do."""

import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, scaled, sine

from jgradcheck import check, compare
from jgradcheck._evaluate import leafwise
from jgradcheck._measure.output_survey import OutputSurvey
from jgradcheck._program.interpreters import widen
from jgradcheck._runtime import host
from jgradcheck._runtime.x64 import enable_x64


@pytest.fixture
def traffic(monkeypatch):
    """The bytes of each array that is fetched from the device, or sent to it."""
    sizes, put = [], jax.device_put

    def fetch(array, *args):
        sizes.extend([array.nbytes] if isinstance(array, jax.Array) else [])
        return np.asarray(array, *args)

    def send(array, *args):
        sizes.extend([array.nbytes] if isinstance(array, np.ndarray) else [])
        return put(array, *args)

    monkeypatch.setattr(host, "np", SimpleNamespace(**vars(np) | {"asarray": fetch}))
    monkeypatch.setattr(jax, "device_put", send)
    return sizes


def cut(x):
    return x * jax.lax.stop_gradient(jax.nn.sigmoid(x))


def chain(activation, x):
    def loss(ws):
        h = x
        for w in ws:
            h = h + activation(h @ w / len(w) ** 0.5)
        return (h**2).mean()

    return loss


def test_only_scalars_leave_the_device(traffic):
    ws = [normal(1024, 1024, seed=seed) for seed in range(2)]
    loss = chain(jax.nn.relu, normal(2, 1024))
    assert check(loss, ws).ok
    traffic.clear()
    tracemalloc.start()  # It sees every array that NumPy makes, by whatever path.
    try:
        assert check(loss, ws).ok
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < max(traffic) <= 8
    assert peak < ws[0].nbytes / 2


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.complex64])
@pytest.mark.parametrize("shape", [(), (3, 70)])
def test_the_host_and_the_device_draw_and_sum_alike(dtype, shape):
    x, gradient = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype, seed=1)
    found = []
    with enable_x64(True), np.errstate(over="ignore"):
        for run in (leafwise.on_host, leafwise.on_device):
            wide = run(leafwise.moved, gradient, None, np.zeros((), widen.wide(dtype)), None)
            direction = run(
                leafwise.drawn, x, np.uint32(7), 1.0, 0.0, 1.0, run(leafwise.signs, wide)
            )
            found.append([*np.ravel(direction), *run(leafwise.terms, wide, direction)])
    np.testing.assert_allclose(*found, rtol=1e-6)
    parts = np.abs(np.real(found[0][:-2])) / np.abs(np.ravel(x).astype(complex))
    assert 0.499 < parts.min() <= parts.max() < 1.001
    assert np.real(found[0][-2]) ** 2 >= 0.999 * np.real(found[0][-1]) > 0


def test_the_terms_of_a_half_precision_gradient_are_summed_in_single_precision():
    gradient, direction = jnp.full((64, 64), 300, jnp.float16), jnp.full((64, 64), 1 + 2.0**-12)
    total, squares = leafwise.on_device(leafwise.terms, gradient, direction)
    term = 300 * (1 + 2.0**-12)
    np.testing.assert_allclose([total, squares], [64**2 * term, (64 * term) ** 2], rtol=1e-5)


@pytest.mark.pinned_only
@pytest.mark.parametrize("modes", ["rev", "fwd"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_many_outputs_are_summed_on_the_device(dtype, modes, all_large):
    def fn(factor):
        return lambda a, b: (jnp.exp(a) * b, 1e-7 * sine(factor)(b))

    args = normal(5, dtype=dtype), normal(5, dtype=dtype, seed=1)
    before = [np.array(x) for x in args]
    assert check(fn(1), *args, modes=modes).ok
    report = check(fn(1.01), *args, modes=modes)
    assert [leaf.verdict for leaf in report.leaves] == ["pass", "fail"]
    assert report.leaves[1].output.startswith("output[1]")
    np.testing.assert_array_equal(args, before)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_the_many_outputs_of_one_small_leaf_are_summed_too(factor, verdict, monkeypatch):
    monkeypatch.setattr(leafwise, "LARGE", 16)
    if verdict == "pass":  # That survey would keep all the steps of every output.
        monkeypatch.delattr(OutputSurvey, "_start")
    assert check(lambda x: sine(factor)(x[:, None] * x), normal(5)).verdict == verdict


def in_a_loop(fn):
    return lambda x: jax.lax.map(fn, x[None])


@pytest.mark.parametrize(
    "fn",
    [jnp.median, in_a_loop(jnp.median), lambda x: jax.nn.relu(jnp.minimum(x[0], 2 - x[1]) - 1)],
)
def test_a_tie_shows_in_the_branches_or_else_in_the_gradients_nearby(fn, all_large):
    assert check(fn, jnp.float32([1.5, 0.25, 2])).ok
    assert [leaf.cause for leaf in check(fn, jnp.ones(3)).leaves] == ["kink"]


def test_float64_arguments_are_never_donated(all_large):
    with enable_x64(True):
        x = normal(4, dtype=jnp.float64)
        assert check(lambda x: (x, jnp.abs(x)), x).ok
        assert not x.is_deleted()


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_directions_and_steps_keep_the_sharding(axis_type, all_large, monkeypatch):
    shards, run = set(), leafwise.on_device

    def spy(fn, *args):
        result = run(fn, *args)
        arrays = [x for x in jax.tree.leaves(result) if x.shape == (4, 512)]
        shards.update(x.addressable_shards[0].data.shape for x in arrays)
        return result

    monkeypatch.setattr(leafwise, "on_device", spy)
    mesh = jax.make_mesh((8,), ("model",), axis_types=(axis_type,))
    w = jax.device_put(normal(4, 512), jax.NamedSharding(mesh, jax.P(None, "model")))
    with jax.set_mesh(mesh):
        sound, broken = check(jnp.abs, w), check(cut, w)
    assert (sound.verdict, broken.verdict, shards) == ("pass", "fail", {(4, 64)})
    assert sound.evaluations <= 64


@pytest.mark.pinned_only
def test_one_call_of_a_rule_convicts_it_for_every_layer(all_large):
    ws = [normal(4, 4, seed=seed) for seed in range(6)]
    assert check(chain(scaled(jnp.tanh, 1), normal(2, 4)), ws).ok
    report = check(chain(scaled(jnp.tanh, 1.1), normal(2, 4)), ws)
    assert {leaf.verdict for leaf in report.leaves} == {"fail"}
    assert (names(report), len(report.rules)) == ({"suspect"}, 1)


@pytest.mark.pinned_only
def test_a_stop_is_found_without_any_rule(all_large):
    report = check(chain(cut, normal(2, 4)), [normal(4, 4, seed=seed) for seed in range(3)])
    assert {leaf.verdict for leaf in report.leaves} == {"fail"}
    assert names(report) == {"cut"} and "budget" not in str(report)


@pytest.mark.pinned_only
@pytest.mark.parametrize("activation", [cut, sine(1.1)], ids=["stop", "rule"])
def test_the_search_for_a_culprit_says_when_its_budget_runs_out(activation, monkeypatch):
    if activation is not cut:
        monkeypatch.setattr("jgradcheck._explain.alone._MAX_SUSPECTS", 0)
    monkeypatch.setattr("jgradcheck._explain.experiments.evaluations_for_culprit", lambda _: 0)
    report = check(chain(activation, normal(2, 4)), [normal(4, 4)])
    assert (report.verdict, report.culprits) == ("fail", ())
    assert "ran out of its budget" in report.notes[0]


@pytest.mark.pinned_only
def test_a_large_input_is_compared_with_its_reference(monkeypatch):
    monkeypatch.setattr(leafwise, "LARGE", 4)
    x = normal(8)
    assert compare(sine(), jnp.sin, x).ok
    assert compare(sine(1.1), jnp.sin, x).verdict == "fail"
    assert compare(lambda x: jnp.sin(x) + 0.1, jnp.sin, x).leaves[0].compared_with == "reference"
