"""Precisions, memory, compiled code, sharding and several hosts."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import ad, mlir
from twins import names, normal, on_host, sine

from jgradcheck import Report, check
from jgradcheck._evaluate import evaluators, kernel, staged
from jgradcheck._program.core import primitives
from jgradcheck._runtime import progress as _progress


def layer(rule):
    return lambda w, x: rule(x @ w).sum()


@pytest.fixture
def runs(monkeypatch):
    """The batch size and the arguments of each run of the difference kernel."""
    seen, jitted = [], kernel.Kernel._jitted

    def spy(self, size):
        real = jitted(self, size)

        def run(shared, rows):
            seen.append((size, shared))
            return real(shared, rows)

        run.lower = real.lower
        return run

    monkeypatch.setattr(kernel.Kernel, "_jitted", spy)
    return seen


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.0002, "fail")])
def test_without_fast_float64_differences_run_on_the_host(factor, verdict, monkeypatch, runs):
    monkeypatch.setattr(evaluators, "FAST_FLOAT64", set())
    under_test, derive = [], staged.Staged._differentiate

    def spy(self, point, seeds):
        results = derive(self, point, seeds)
        under_test.extend(results[-1].devices() if not self.widened else ())
        return results

    monkeypatch.setattr(staged.Staged, "_differentiate", spy)
    host, accelerator = jax.devices()[:2]
    x = jax.device_put(normal(2, 3), accelerator)
    report = check(lambda w: layer(sine(factor))(w, x), jax.device_put(normal(3, 3), accelerator))
    assert (report.verdict, report.route) == (verdict, "float64 on the host cpu")
    assert {device for _, shared in runs for device in shared[1][0].devices()} == {host}
    assert under_test[0] == accelerator


@pytest.mark.parametrize(("dtype", "error"), [(jnp.float32, 0.005), (jnp.bfloat16, 0.15)])
def test_without_a_host_differences_are_in_the_own_dtype(dtype, error, monkeypatch, runs):
    def no_host():
        raise RuntimeError("Unknown backend cpu")

    monkeypatch.setattr(evaluators, "FAST_FLOAT64", set())
    monkeypatch.setattr(evaluators, "host_device", no_host)
    x = normal(500, dtype=dtype)
    sound = check(sine(), x)
    assert (sound.verdict, sound.route) == ("pass", "the function's own dtype on cpu")
    assert "Unknown backend cpu" in sound.notes[0]
    assert {shared[1][0].dtype for _, shared in runs} == {x.dtype}
    assert names(check(sine(1 + error), x)) == {"suspect"}


@pytest.mark.parametrize(
    ("backend", "precision", "dtype"),
    [
        ("cpu", None, None),
        ("gpu", None, np.float16),
        ("tpu", None, jnp.bfloat16),
        ("tpu", "highest", None),
    ],
)
def test_products_round_as_the_backend_does(backend, precision, dtype):
    (eqn,) = jax.make_jaxpr(lambda a: jnp.dot(a, a, precision=precision))(normal(2, 2)).eqns
    assert primitives.product_dtype(eqn, backend) == dtype


@pytest.mark.parametrize("leaves", [4, 100])
def test_compilations_do_not_grow_with_the_leaves(leaves, compilations):
    def loss(ws):
        return jnp.tanh(jnp.stack(ws)).sum(0).prod()

    first, second = ([normal(2, seed=base + i) for i in range(leaves)] for base in (0, leaves))
    compilations.clear()
    assert check(loss, first).ok
    assert 0 < len(compilations) <= 6
    compilations.clear()
    assert check(loss, second).ok
    assert not compilations


@pytest.mark.parametrize("modes", ["rev", "fwd"])
def test_a_second_check_of_a_large_input_compiles_nothing(modes, compilations, all_large):
    def loss(w, v):
        return jax.nn.relu(sine()(w @ v)).sum()

    assert check(loss, normal(3, 3), normal(3, 3, seed=1), modes=modes).ok
    args = normal(3, 3, seed=2), normal(3, 3, seed=3)
    compilations.clear()
    assert check(loss, *args, modes=modes).ok
    assert not compilations


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_librarys_primitive_is_compiled_anew_only_if_its_code_changed(by_callback, compilations):
    primitive = core.Primitive("library_sine")
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(lambda x: jax.jit(primitive.bind)(x))
    ad.defjvp(primitive, lambda t, x: t * jnp.cos(x))

    def verdict_with(factor):
        def lowered(x):
            return on_host(lambda y: factor * np.sin(y), x) if by_callback else factor * jnp.sin(x)

        mlir.register_lowering(primitive, mlir.lower_fun(lowered, multiple_results=False))
        compilations.clear()
        return check(primitive.bind, x).verdict

    x = normal(3)
    assert (verdict_with(1), verdict_with(1), bool(compilations)) == ("pass", "pass", by_callback)
    assert verdict_with(1.5) == "fail"


def test_a_second_failure_compiles_nothing(compilations):
    def loss(x):
        return jnp.tanh(sine(1.5)(x)).sum()

    assert names(check(loss, normal(3))) == {"suspect"}
    x = normal(3, seed=1)
    compilations.clear()
    assert names(check(loss, x)) == {"suspect"}
    assert not compilations


@pytest.mark.parametrize(
    ("progress", "delay", "shown"), [(None, 0, True), (None, 1e9, False), (False, 0, False)]
)
def test_a_long_failure_is_announced_before_its_entry_is_sought(
    progress, delay, shown, capsys, monkeypatch
):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(_progress, "_LONG_SECONDS", delay)
    monkeypatch.setattr("jgradcheck._explain.report.leaf_results", interrupt)
    with pytest.raises(KeyboardInterrupt):
        check(sine(1.5), normal(3), progress=progress)
    printed = capsys.readouterr().err
    assert ("fails, in 1 of 1 leaf" in printed, "Culprit: `suspect`" in printed) == (shown, shown)


@pytest.mark.parametrize("kind", [float, lambda c: np.full(3, c, "f4"), lambda c: jnp.full(3, c)])
def test_closed_over_values_are_never_stale(kind):
    state = {}

    @jax.custom_jvp
    def fn(x):
        return state["value"] * x

    fn.defjvps(lambda t, _, x: state["slope"] * t)
    for value, slope, verdict in [(2.5, 2.5, "pass"), (2.5, 3.5, "fail"), (3.5, 3.5, "pass")]:
        state.update(value=kind(value), slope=kind(slope))
        assert check(fn, normal(3)).verdict == verdict


def test_batches_shrink_to_fit_and_then_it_is_refused(runs):
    def fn(w, x):
        return jnp.sin(x @ w)

    args = normal(64, 64), normal(256, 64)
    sizes = []
    for max_memory in (None, 400_000):
        runs.clear()
        assert check(fn, *args, max_memory=max_memory).ok
        sizes.append(max(size for size, _ in runs))
    assert sizes == [8, 1]
    with pytest.raises(ValueError, match="Raise `max_memory`"):
        check(fn, *args, max_memory=1000)


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_progress(progress, shown, capsys, monkeypatch):
    monkeypatch.setattr(_progress, "_LONG_SECONDS", 0)
    check(jnp.sin, normal(3), progress=progress)
    assert ("to go" in capsys.readouterr().err) == shown


@pytest.mark.pinned_only
@pytest.mark.parametrize("factor", [1, 1.1])
def test_the_estimate_covers_diagnosis_and_stays_near_the_truth(factor, monkeypatch):
    seen, count = [], _progress.Meter.count

    def spy(meter, evaluations):
        count(meter, evaluations)
        if "subchecks" in meter.later:  # It is the check's own, and not that of a rule alone.
            seen.append((meter.doing, meter.evaluations, meter.evaluations + meter.remaining))

    monkeypatch.setattr(_progress.Meter, "count", spy)
    report = check(lambda xs: sine(factor)(jnp.stack(xs)).sum(), list(normal(20, 40)))
    assert ("diagnosing" in {doing for doing, _, _ in seen}) == (factor != 1)
    assert seen[-1][1] == report.evaluations
    estimates = [total for _, done, total in seen if done > report.evaluations / 10]
    assert report.evaluations / 2 < min(estimates) <= max(estimates) < 2 * report.evaluations


def test_an_interrupt_stops_the_check_cleanly(monkeypatch):
    def interrupted(self, size):
        raise KeyboardInterrupt

    before = dict(jax.config.values)
    monkeypatch.setattr(kernel.Kernel, "_jitted", interrupted)
    with pytest.raises(KeyboardInterrupt):
        check(jnp.sin, normal(3), progress=True)
    assert jax.config.values == before


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_sharded_arguments_stay_sharded(axis_type, factor, verdict, runs):
    mesh = jax.make_mesh((8,), ("model",), axis_types=(axis_type,))
    columns = jax.NamedSharding(mesh, jax.P(None, "model"))
    w = jax.device_put(normal(4, 16), columns)
    with jax.set_mesh(mesh):
        report = check(lambda w, x: sine(factor)(x @ w), w, np.asarray(normal(2, 4)), wrt="w")
    assert (report.verdict, report.route) == (verdict, "float64 on cpu")
    assert names(report) == ({"suspect"} if factor != 1 else set())
    arrays = [array for _, shared in runs for array in (shared[1][0], shared[2][0])]
    assert {a.addressable_shards[0].data.shape for a in arrays if a.shape == w.shape} == {(4, 2)}


@pytest.mark.slow
def test_every_process_gets_the_same_report(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).parents[1] / "helpers" / "two_hosts.py"
    commands = [[sys.executable, script, str(port), str(i), tmp_path / f"{i}"] for i in range(2)]
    processes = [subprocess.Popen(command) for command in commands]
    try:
        assert [process.wait(timeout=200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for name, verdict, culprits in [("sound", "pass", set()), ("broken", "fail", {"suspect"})]:
        first, second = ((tmp_path / f"{i}.{name}").read_text() for i in range(2))
        assert first == second
        report = Report.from_json(first)
        assert (report.verdict, names(report)) == (verdict, culprits)
