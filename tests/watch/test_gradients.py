"""`watch(gradients=True)` on small training runs: sound, and with a row of padding at one step."""

import signal
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export
from libraries import require
from twins import normal

import jgradcheck
from jgradcheck import Report, Witness
from jgradcheck._report.witness_file import save_witness
from jgradcheck._watch import limits
from jgradcheck._watch.gradients import checks, history, listener

pytestmark = pytest.mark.usefixtures("keep_compiled_code")
MESH = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
W = np.asarray(normal(3, 2))


def unit(h):
    return h / (jnp.linalg.norm(h, axis=-1, keepdims=True) + 1e-6)


def loss(w, x):
    return jnp.mean((unit(x @ w) - 0.3) ** 2)


GRADIENT = jax.grad(loss)  # It is made before any watch begins.


def batch(step, flat_at=None):
    x = np.random.default_rng(step).standard_normal((4, 3), np.float32)
    x[2] *= step != flat_at
    return jnp.asarray(x)


def donating(step):
    return jax.jit(step, donate_argnums=0)


def train(gradient, flat_at=None, steps=3, wrap=donating):
    step, w = wrap(lambda w, x: w - 0.1 * gradient(w, x)), jnp.array(W)
    for number in range(1, steps + 1):
        w = step(w, batch(number, flat_at))
    return w


def watched(program):
    with jgradcheck.watch(__file__, gradients=True) as watch:
        program()
    (row,) = [row for row in watch.report.rules if row.kind == "grad"]
    return watch.report, row


def in_closure(w, x):
    data = {"x": x, "unused": 2 * x}

    def of_weights(w):
        return loss(w, data["x"]) * data["unused"].ndim, x.sum()

    return jax.grad(of_weights, has_aux=True)(w)[0]


def with_settings(w, x):
    def configured(w, x, rate, kept):
        return loss(w, x[kept]) * (rate if rate > 0 else 1)

    return jax.grad(configured)(w, x, 0.5, np.array([True, False, True, True]))


def on_devices(w, x):
    def local(w, x):
        return jax.grad(lambda w: jax.lax.pmean(loss(w, x), "d"))(w)

    return jax.shard_map(local, mesh=MESH, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P())(w, x)


def with_equinox(w, x):
    def of_model(model, x):
        return loss(model["activation"](model["w"]), x)

    return eqx.filter_grad(of_model)({"w": w, "activation": jnp.tanh}, x)["w"]


def with_nnx(w, x):
    nnx = require("flax.nnx")

    class Model(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(w)

    return nnx.grad(lambda model, x: loss(model.w[...], x))(Model(), x).w[...]


WAYS = {
    "plain": (GRADIENT, "what matters is x[2, :], which is all 0."),
    "closure": (in_closure, "what matters is data['x'][2, :], which is all 0."),
    "settings": (with_settings, "what matters is x[2, :], which is all 0."),
    "vmap": (lambda w, x: jax.vmap(GRADIENT, (None, 0))(w, x).mean(0), "example 2 of the `vmap`"),
    "shard_map": (on_devices, "those of device 2"),
    "equinox": (with_equinox, "not finite in model['w']"),
    "nnx": (with_nnx, "not finite in model.w"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_sound_run_passes_with_the_same_bits(way):
    gradient, results = WAYS[way][0], []
    report, row = watched(lambda: results.append(train(gradient)))
    assert (report.verdict, row.checked, row.executions) == ("pass", 2, 3)
    np.testing.assert_array_equal(results[0], train(gradient))


@pytest.mark.parametrize("way", WAYS)
def test_the_first_nan_is_explained(way, capsys):
    gradient, words = WAYS[way]
    report, row = watched(lambda: train(gradient, flat_at=3, steps=5))
    assert (report.verdict, row.step, words in row.detail) == ("fail", 3, True)
    assert [culprit.name for culprit in row.report.culprits] == ["unit"]
    assert capsys.readouterr().err.count("jgradcheck: at step") == 1


@pytest.mark.parametrize(("flat_at", "verdict"), [(None, "pass"), (3, "fail")])
def test_a_run_without_jit(flat_at, verdict):
    assert watched(lambda: train(GRADIENT, flat_at, wrap=lambda f: f))[0].verdict == verdict


def test_a_nan_inside_a_scan_that_the_optimiser_skips():
    def step(w, x):
        gradient = GRADIENT(w, x)
        return jnp.where(jnp.isfinite(gradient).all(), w - 0.1 * gradient, w), None

    batches = jnp.stack([batch(number, 11) for number in range(1, 14)])
    report, row = watched(lambda: jax.lax.scan(step, W, batches))
    assert (row.name, row.verdict, row.step, row.executions) == ("loss", "fail", 11, 13)
    np.testing.assert_array_equal(report.witness.args[1], batch(11, 11))
    assert str(Report.from_json(report.to_json())) == str(report)


@pytest.mark.pinned_only
def test_a_nan_in_the_data_is_no_fault_and_does_not_hide_a_later_one():
    def program(flat_at):
        gradient = jax.jit(lambda w, x: GRADIENT(w, x))
        for number in range(1, 6):
            gradient(W, batch(number, flat_at).at[1, 2].mul(np.nan if number == 3 else 1))

    _, row = watched(lambda: program(None))
    assert (row.verdict, row.step) == ("inconclusive", 3)
    assert "came in with the arguments: x[1, 2] is NaN" in row.detail
    _, row = watched(lambda: program(5))
    assert (row.verdict, row.step) == ("fail", 5)


def test_a_mask_of_infinities_is_not_blamed_for_the_nan_of_a_fully_masked_row():
    def attention(w, x, mask):
        return jnp.sum(jax.nn.softmax(x @ w + mask)[:, 0])

    def program():
        gradient = jax.jit(jax.grad(attention))
        for masked_rows in ([0], [0], [0, 3]):
            mask = jnp.zeros((4, 2)).at[3, 0].set(-np.inf).at[np.array(masked_rows), 1].set(-np.inf)
            gradient(W, batch(1), mask)

    _, row = watched(program)
    assert (row.verdict, row.step, row.report.culprits[0].name) == ("fail", 3, "attention")
    assert "what matters is mask[3, 1], which is -inf" in row.detail


def test_ctrl_c_in_a_callback_reaches_the_program_as_itself(monkeypatch, request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    hear = history.History.hear

    def interrupted(self, *args):
        if self.executions == 1:
            signal.raise_signal(signal.SIGINT)
        return hear(self, *args)

    monkeypatch.setattr(history.History, "hear", interrupted)
    with jgradcheck.watch(__file__, gradients=True), pytest.raises(KeyboardInterrupt):
        train(GRADIENT, steps=10**4)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_loss_that_leaves_its_domain_fails_at_the_line():
    def logarithm(w, x):
        return jnp.log(jnp.sum((x @ w) ** 2, axis=-1)).mean()

    _, row = watched(lambda: train(jax.grad(logarithm), flat_at=3))
    assert (row.verdict, row.step) == ("fail", 3)
    assert "The loss itself is not finite here" in row.report.leaves[0].detail
    assert row.report.culprits[0].why.endswith("at `log`.")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])
def test_stops_are_listed_and_the_rest_is_judged(factor, verdict):
    wave = jax.custom_jvp(jnp.sin)
    wave.defjvps(lambda t, _, x: factor * t * jnp.cos(x))

    def bootstrapped(w, x):
        return jnp.mean((wave(x @ w) - jax.lax.stop_gradient(x[::-1] @ w)) ** 2)

    _, row = watched(lambda: train(jax.grad(bootstrapped), steps=1))
    assert row.verdict == verdict
    assert "trusting the stop_gradient in" in row.detail


def scaled_run(*, backs_away, flat_at=None):
    def scaled(w, x, scale):
        product = x.astype("float16") @ w.astype("float16")
        return scale * jnp.mean((unit(product.astype("float32")) - 0.3) ** 2)

    gradient, scale = jax.jit(lambda *args: jax.grad(scaled)(*args)), 2.0**24
    for number in range(1, 9):
        is_finite = np.isfinite(gradient(W, batch(number, flat_at), jnp.float32(scale))).all()
        scale /= 1 if is_finite or not backs_away else 64


@pytest.mark.pinned_only
def test_overflow_that_loss_scaling_backs_away_from_is_listed_and_hides_no_nan():
    report, row = watched(lambda: scaled_run(backs_away=True))
    assert (report.verdict, "The loss scale made it overflow at" in row.detail) == ("pass", True)
    _, row = watched(lambda: scaled_run(backs_away=True, flat_at=7))
    assert (row.verdict, row.step, row.report.culprits[0].name) == ("fail", 7, "unit")


def test_overflow_under_a_scale_that_never_comes_down_fails():
    _, row = watched(lambda: scaled_run(backs_away=False))
    assert (row.verdict, row.step, row.report.leaves[0].cause) == ("fail", 1, "lost in dtype")


def test_an_overflow_that_ruins_the_weights_is_reported_at_its_own_step():
    def half(w, x, scale):
        return scale * jnp.sum(x.astype("float16") @ w.astype("float16"), dtype="float32")

    def gradient(w, x):
        return jax.grad(half)(w, x, jnp.float32(2**20))

    _, row = watched(lambda: train(gradient))
    assert (row.verdict, row.step) == ("fail", 1)


@pytest.mark.pinned_only
def test_a_gradient_that_underflows_later_in_the_run_fails():
    def half(w, x, weight):
        return weight * jnp.tanh(x.astype("float16") @ w.astype("float16")).astype("float32").sum()

    def program(decay):
        gradient = jax.jit(lambda *args: jax.grad(half)(*args))
        for number in range(4):
            gradient(W / 2, batch(1), jnp.float32(decay**number))

    assert watched(lambda: program(0.5))[0].ok
    _, row = watched(lambda: program(2.0**-10))
    assert (row.verdict, row.step, row.report.leaves[0].cause) == ("fail", 4, "lost in dtype")


def test_memory_is_bounded(monkeypatch):
    kept = []
    monkeypatch.setattr(limits, "SMALL_COPIES_BYTES", 0)
    monkeypatch.setattr(checks.GradientChecks, "_outcomes", lambda _, x: kept.append(x) or [])
    watched(lambda: train(GRADIENT, flat_at=70, steps=140))
    assert [sample.step for sample in kept[0].samples] == [1, 32, 64]
    assert [execution.step for execution in kept[0].non_finite.values()] == [70]


def test_a_model_that_is_too_large_is_listed_as_not_checked(monkeypatch):
    monkeypatch.setattr(listener, "host_budget", lambda: 10)
    _, row = watched(lambda: train(GRADIENT, flat_at=3))
    assert (row.verdict, row.step) == ("inconclusive", 3)
    assert "At step 3 it was not finite in w. It was not checked: its arguments take" in row.detail


def test_checks_and_exports_inside_a_watch_are_left_alone():
    def program():
        step = jax.jit(lambda w, x: GRADIENT(w, x))
        step(W, batch(1))
        assert jgradcheck.check(loss, W, batch(1), grad=step)
        assert "callback" not in export.export(step)(W, batch(1)).mlir_module()

    report, row = watched(program)
    assert (report.verdict, row.executions) == ("pass", 1)


def test_the_report_comes_even_if_the_block_raises(capsys):
    with pytest.raises(KeyboardInterrupt), jgradcheck.watch(__file__, gradients=True) as watch:
        train(GRADIENT, flat_at=3)
        raise KeyboardInterrupt
    assert watch.report.verdict == "fail"
    assert "Culprit: `unit`" in capsys.readouterr().err


def test_a_plain_check_names_the_argument_that_holds_a_nan():
    report = jgradcheck.check(loss, W, batch(1).at[1, 2].set(np.nan), wrt="w")
    assert report.notes == ("The arguments are not all finite: x[1, 2] is NaN.",)
    assert not jgradcheck.check(loss, W, batch(1, 1), wrt="w").notes
    (note,) = jgradcheck.check(lambda x: jnp.log(x - 2).sum(), batch(1)).notes
    assert note.startswith(f"The value stops being finite at {__file__}") and "`log`" in note


SCRIPT = """
import sys
import jax, jax.numpy as jnp

def loss(params, x):
    return jnp.sqrt(jnp.sum((x @ params["w"]) ** 2, axis=-1)).mean()

if __name__ == "__main__":
    gradient = jax.jit(jax.grad(loss))
    for step in range(1, 5):
        gradient({"w": jnp.ones((3, 2), "bfloat16")}, jnp.ones((2, 3)).at[1].set(step - 3))
    sys.exit(7)
"""


@pytest.mark.slow
def test_the_command_saves_a_witness_and_prints_lines_that_check_it(pytester):
    pytester.makepyfile(train=SCRIPT)
    words = ["-m", "jgradcheck", "watch", "--gradients", "--witness", "w.npz", "train.py"]
    done = subprocess.run([sys.executable, *words], text=True, capture_output=True)
    assert (done.returncode, "at step 3, the gradient of `loss`" in done.stderr) == (7, True)
    assert not np.load("w.npz", allow_pickle=False)["x"][1].any()
    printed = done.stdout.partition("To reproduce:\n\n")[2].partition("\n\nAutodiff")[0]
    code = "\n".join(line.removeprefix("    ") for line in printed.splitlines())
    replayed = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True)
    assert "originates in this line, at `sqrt`" in replayed.stdout


@pytest.mark.slow
def test_the_pytest_option(pytester):
    pytester.makepyfile(
        test_train=SCRIPT.replace('if __name__ == "__main__"', "def test_it()")[:-12]
    )
    result = pytester.runpytest_subprocess("-p", "no:jaxtyping", "--gradcheck-gradients")
    result.assert_outcomes(passed=1)
    assert (result.ret, result.outlines[-1]) == (
        1,
        "gradcheck watch FAILED: 1 wrong gradient (loss).",
    )
    assert "at step 3 of test_train.py::test_it, the gradient of `loss`" in result.stderr.str()


ARRAYS = st.builds(
    lambda dtype, shape: jnp.arange(np.prod(shape)).reshape(shape).astype(dtype),
    st.sampled_from(["float32", "bfloat16", "int32", "bool", "complex64", "float8_e4m3fn"]),
    st.sampled_from([(), (2, 3)]),
)
TREES = st.recursive(
    ARRAYS | st.none() | st.integers(0, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab/"), inner),
    max_leaves=4,
)


@pytest.mark.pinned_only
@settings(max_examples=20, deadline=None, derandomize=True)
@given(TREES)
def test_a_witness_file_gives_its_arguments_back(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("witness") / "w.npz"
    save_witness(path, Witness(args=(tree,), context=None, summary="", code="", names=("file",)))
    (loaded,) = jgradcheck.load_witness(path)
    assert repr(loaded) == repr(jax.tree.map(lambda x: x, tree))


def test_a_model_in_a_witness_file_needs_a_template(tmp_path):
    models = [eqx.nn.Linear(2, 2, key=jax.random.key(k)) for k in range(2)]
    args, path = (models[0], jax.random.key(5)), tmp_path / "w.npz"
    code = "\n\nmodel, key = report.witness.args"
    witness = Witness(args=args, context=None, summary="", code=code, names=("model", "key"))
    assert save_witness(path, witness).endswith(f"load_witness({str(path)!r}, model=model)")
    assert eqx.tree_equal(jgradcheck.load_witness(path, model=models[1]), args)
    with pytest.raises(TypeError, match="holds only the arrays of `model`"):
        jgradcheck.load_witness(path)
    with pytest.raises(ValueError, match=r"has an array model\.weight"):
        jgradcheck.load_witness(path, model={})
    path.write_text("not an archive")
    with pytest.raises(ValueError, match="is no witness that jgradcheck saved"):
        jgradcheck.load_witness(path)
