"""Where there is no derivative, or none can be measured, the answer says so."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, on_host, sine, with_slope

from jgradcheck import Cause, check
from jgradcheck._runtime import deadline

SINGULAR = {
    "relu": (jax.nn.relu, [1.0, 0.0], Cause.KINK),
    "slight_kink": (lambda w: ((w - 1) ** 2 + 1e-5 * abs(w)).sum(), [0.0, 0.4], Cause.KINK),
    "norm": (jnp.linalg.norm, [0.0, 0.0, 0.0], Cause.KINK),
    "tie": (jnp.max, [1.0, 1.0, 1.0], Cause.KINK),
    "odd_kink": (jnp.median, [1.0, 1.0, 1.0], Cause.KINK),
    "joint_kink": (lambda x: jax.nn.relu(x).min(), [0.0] * 8, Cause.KINK),
    "cusp": (jnp.cbrt, [0.0, 1.0], Cause.KINK),
    "jump": (lambda x: x * jnp.floor(x), [2.0, 0.4], Cause.JUMP),
    "outside": (jnp.arccosh, [0.2, 2.0], Cause.UNDEFINED),
    "edge": (jnp.sqrt, [0.0, 2.0], Cause.UNDEFINED),
}


@pytest.mark.parametrize("mode", ["rev", "fwd"])
@pytest.mark.parametrize("name", SINGULAR)
def test_no_derivative_here_but_one_nearby(name, mode):
    fn, point, cause = SINGULAR[name]
    x = jnp.array(point)
    report = check(fn, x, modes=(mode,))
    assert (report.verdict, report.leaves[0].cause, report.culprits) == ("inconclusive", cause, ())
    assert check(fn, x + np.linspace(1.3, 1.45, len(x), dtype="f4"), modes=(mode,)).ok


@pytest.mark.parametrize(("slope", "words"), [(0.5, "lies between"), (3.0, "does not lie between")])
def test_a_kink_reports_both_slopes(slope, words):
    fn = with_slope(jnp.abs, lambda x: jnp.where(x == 0, slope, jnp.sign(x)))
    (leaf,) = check(fn, jnp.linspace(0.5, 1.5, 5000).at[77].set(0)).leaves
    assert (leaf.index, leaf.analytic) == ((77,), slope)
    assert leaf.slopes == pytest.approx((-1, 1))
    assert words in leaf.detail


def test_a_jump_has_an_infinite_slope_on_one_side():
    assert check(lambda x: x * jnp.floor(x), 2.0).leaves[0].slopes == pytest.approx((np.inf, 2))


@pytest.mark.parametrize(("kinks", "mode"), [(1, "rev"), (1, "fwd"), (50, "rev")])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (1.5, "fail")])
def test_a_wrong_entry_beside_kinks_still_fails(kinks, mode, factor, verdict):
    x = jnp.zeros(kinks + 1).at[-1].set(1)
    (leaf,) = check(lambda x: abs(x).sum() + sine(factor)(x[-1]), x, modes=(mode,)).leaves
    assert leaf.verdict == verdict
    assert (leaf.index == (kinks,)) == (verdict == "fail")


def test_a_nan_beside_a_kink_still_fails():
    def fn(x):
        return abs(x[0]) + jnp.where(x > -1, jnp.sqrt(x + 1), 0).sum()

    assert check(fn, jnp.array([0.0, 2.0])).verdict == "inconclusive"
    assert check(fn, jnp.array([0.0, -2.0])).leaves[0].cause is Cause.NON_FINITE


def test_kinks_that_cancel_are_judged_as_usual():
    def logistic(z):
        return jax.nn.relu(z) + jnp.log1p(jnp.exp(-jnp.abs(z)))

    def huber(z):
        return jnp.where(abs(z) <= 1, z * z / 2, abs(z) - 0.5)

    assert check(huber, jnp.array([1.0, -1.0, 0.3])).ok
    report = check(lambda z: logistic(z) + jax.nn.relu(z + 5), jnp.array([0.8, 0.0]))
    assert (report.verdict, names(report)) == ("fail", {"logistic"})


@pytest.mark.parametrize(
    ("fn", "point"),
    [
        (jnp.log, [2e-6, 1e-30, 0.8]),
        (jnp.abs, [1e-7, -1e-20]),
        (jax.nn.log_softmax, [0.3, -np.inf, 1.2]),
        (lambda d: jnp.cos(d / 8e-8 + 1), [0.0]),
        (lambda x: jnp.log(1 + 1e-9 * x), [0.3, 2.0]),
        (lambda x: jax.nn.gelu(x, approximate=False), [-9.0, -7.0, -5.0, 1.0]),
        (jnp.floor, [0.5]),
    ],
)
def test_awkward_but_smooth(fn, point):
    x = jnp.array(point)
    assert check(fn, x).ok
    assert check(lambda x: fn(x) + jax.lax.stop_gradient(fn(x) + x), x).verdict == "fail"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.append(1e20, sine(-1)(x)).sum(),
        lambda x: jnp.sin(1e15 * x),
        lambda x: -jax.nn.log_softmax(jnp.append(40.0, x))[0],
    ],
)
def test_what_differences_cannot_resolve_is_undecided(fn):
    report = check(fn, normal(3))
    assert (report.verdict, report.leaves[0].cause) == ("inconclusive", Cause.UNRESOLVED)


def test_a_function_that_is_not_repeatable():
    rng = np.random.default_rng(0)
    noisy = with_slope(lambda x: on_host(lambda x: x * rng.random(), x), jnp.ones_like)
    report = check(noisy, normal(3))
    assert (report.verdict, report.leaves[0].cause) == ("inconclusive", Cause.NOT_REPEATABLE)
    # Drawn while tracing, the number is a constant of the one trace that is checked.
    assert check(lambda x: x * rng.random(), normal(3)).ok


@pytest.mark.slow
@pytest.mark.parametrize(("sign", "verdict"), [(1, "inconclusive"), (-1, "fail")])
def test_a_samplers_gradient_is_not_called_wrong(sign, verdict):
    report = check(lambda a: sine(sign)(jax.random.gamma(jax.random.key(0), a)), jnp.array([2.0]))
    assert (report.verdict, names(report)) == (verdict, {"suspect"} if sign < 0 else set())


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_a_callback_that_raises_outside_its_domain(factor, verdict):
    def log_det(r):
        return 2 * np.log(np.linalg.cholesky(np.array([[1, r], [r, 1]]))[1, 1])

    fn = with_slope(lambda r: on_host(log_det, r), lambda r: -2 * factor * r / (1 - r * r))
    assert check(fn, 0.98).verdict == verdict


def traced_series(r):
    return jax.lax.while_loop(
        lambda s: s[1] > 1e-12, lambda s: (s[0] + s[1], s[1] * r), (0 * r, 1 + 0 * r)
    )[0]


def python_series(r):
    total, term = 0.0, 1.0
    while term > 1e-12:
        total, term = total + term, term * float(r)
    return np.float32(total)


@pytest.mark.slow
@pytest.mark.parametrize(
    "series", [traced_series, python_series, lambda r: on_host(python_series, r)]
)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_a_loop_that_never_ends_after_a_step(series, factor, verdict, monkeypatch):
    monkeypatch.setattr(deadline, "_GRACE_SECONDS", 0.3)
    monkeypatch.setattr(deadline, "_SLOWDOWN", 5)
    fn = with_slope(lambda r: jnp.asarray(series(r)), lambda r: factor / (1 - r) ** 2)
    assert check(fn, 0.97).verdict == verdict


def test_a_loop_that_never_ends_at_the_nearest_bfloat16(monkeypatch):
    monkeypatch.setattr(deadline, "_GRACE_SECONDS", 0.3)

    def edge(r):
        while r >= 1:
            pass
        return np.float32(r * r)

    assert check(with_slope(lambda r: jnp.asarray(edge(r)), lambda r: 2 * r), 0.999).ok


@pytest.mark.parametrize(("angle", "verdict"), [(1e-7, "pass"), (1e-3, "inconclusive")])
def test_the_seam_of_a_float32_approximation_is_no_kink(angle, verdict):
    def pieces(x):
        return jnp.sin(x) + jnp.where(x > 0.5, angle * (x - 0.5), 0)

    assert check(pieces, jnp.array([0.5, 0.2])).verdict == verdict


@pytest.mark.parametrize(("y", "verdict"), [(0.0, "inconclusive"), (1.0, "fail")])
def test_a_nan_tangent_is_excused_only_by_an_infinite_slope_in_another_leaf(y, verdict):
    """Forward mode multiplies the slope of `sqrt` by the zero tangent of the leaf at rest."""
    inner = jnp.sin if y == 0 else sine(np.nan)
    report = check(lambda x, y: inner(x) + jnp.sqrt(y), normal(2), jnp.full(2, y), modes=("fwd",))
    assert report.leaves[0].verdict == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(0, "pass"), (1e-6, "inconclusive"), (1, "fail")])
def test_a_zero_gradient_in_float32_passes_only_if_the_value_keeps_every_bit(slope, verdict):
    claims_zero = with_slope(lambda x: on_host(lambda x: 1 + slope * x, x), jnp.zeros_like)
    assert check(claims_zero, jnp.array([0.3, 0.5])).verdict == verdict
