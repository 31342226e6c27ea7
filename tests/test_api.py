"""The options, bad input, and what a check must leave as it was."""

import dataclasses
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, scaled, sine, with_slope

import jgradcheck
from jgradcheck import Cause, GradientError, InconclusiveError, assert_gradients, check
from jgradcheck._options import CheckOptions, Options

PARAMS = {"w": normal(3), "w2": normal(3, seed=1), "dense": {"b": normal(3, seed=2)}}


def model(params, x):
    return params["w"] * sine(2.0)(params["w2"]) + params["dense"]["b"] * x


@pytest.mark.parametrize(
    ("wrt", "paths"),
    [
        (1, ["x"]),
        (-1, ["x"]),
        ("params['w']", ["params['w']"]),
        ('params["dense"]', ["params['dense']['b']"]),
        (["x", "params['w2']"], ["params['w2']", "x"]),
        (lambda path: path.endswith("2']"), ["params['w2']"]),
    ],
)
def test_wrt(wrt, paths):
    report = check(model, PARAMS, normal(3), wrt=wrt)
    assert [leaf.path for leaf in report.leaves] == paths
    assert report.ok == ("params['w2']" not in paths)


def test_unnamed_arguments():
    assert [x.path for x in check(lambda *xs: xs[0] * xs[1], 1.0, 2.0).leaves] == [
        "args[0]",
        "args[1]",
    ]


@pytest.mark.parametrize(
    ("rtol", "verdict"), [(None, "fail"), (0.01, "fail"), (0.05, "pass"), (0.5, "pass")]
)
def test_rtol(rtol, verdict):
    assert check(sine(1.02), normal(4), rtol=rtol).verdict == verdict


@pytest.mark.parametrize(("error", "verdict"), [(0.01, "pass"), (0.5, "fail")])
def test_rtol_holds_when_the_outputs_gradients_cancel(error, verdict):
    def fn(x):  # Under a cotangent of opposite signs, little is left but the error.
        return jnp.stack([sine(1 + error)(x), sine(1 - error)(x)])

    assert {str(check(fn, 0.5, rtol=0.03, seed=seed).verdict) for seed in range(8)} == {verdict}


def straight_through(x):
    return x + jax.lax.stop_gradient(jnp.round(x) - x)


def test_surrogate():
    x = 3 * normal(6)
    (leaf,) = check(straight_through, x).leaves
    assert leaf.cause is Cause.STRAIGHT_THROUGH
    assert "`surrogate`" in leaf.detail
    assert check(straight_through, x, surrogate=lambda x: x, order=2).ok
    assert check(straight_through, x, surrogate=jnp.tanh).verdict == "fail"


def test_constrain_symmetric():
    def solve(a):
        return jax.scipy.linalg.solve(a, jnp.array([1.0, 2.0]), assume_a="pos")

    a = jnp.array([[4.0, 1.0], [1.0, 3.0]])
    assert names(check(solve, a)) == {"solve"}
    assert check(solve, a, constrain={"a": "symmetric"}).ok
    assert check(scaled(solve, 1.01), a, constrain={"args[0]": "symmetric"}).verdict == "fail"


@pytest.mark.parametrize(
    ("kind", "outside", "dtype"),
    [
        ("lower", lambda a: a[0, 1], jnp.float32),
        ("upper", lambda a: a[1, 0], jnp.float32),
        ("hermitian", lambda a: a[0, 1].imag + a[1, 0].imag, jnp.complex64),
        (lambda d: d - d.mean(), jnp.sum, jnp.float32),
    ],
)
def test_constraints_hide_only_what_is_outside_them(kind, outside, dtype):
    def fn(a, factor=1):
        return sine(factor)(a) + jax.lax.stop_gradient(outside(a))

    a = normal(3, 3, dtype=dtype)
    assert check(fn, a).verdict == "fail"
    assert check(fn, a, constrain={"a": kind}).ok
    assert check(lambda a: fn(a, 1.01), a, constrain={"a": kind}).verdict == "fail"


def test_the_same_seed_gives_the_same_report():
    first, again, other = (check(model, PARAMS, normal(3), seed=seed) for seed in (5, 5, 6))
    assert first.to_json() == again.to_json()
    assert first.leaves != other.leaves


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ((), {}, ValueError, "`args`"),
        ((2, "text"), {}, ValueError, "`args`"),
        ((1.0,), {"wrt": "y"}, ValueError, "`wrt`.*Choose from: x"),
        ((1.0,), {"wrt": []}, ValueError, "`wrt`"),
        ((1.0,), {"wrt": 3}, ValueError, "`wrt`"),
        ((1.0,), {"wrt": 0.5}, TypeError, "`wrt`"),
        ((1.0,), {"order": 0}, ValueError, "`order`"),
        ((1.0,), {"order": 11}, ValueError, "`order` must be at most 10"),
        ((1.0,), {"order": 1.5}, TypeError, "`order`"),
        ((1.0,), {"modes": ()}, ValueError, "`modes`"),
        ((1.0,), {"modes": ("back",)}, ValueError, "`modes`"),
        ((1.0,), {"rtol": -1}, ValueError, "`rtol`"),
        ((1.0,), {"rtol": np.nan}, ValueError, "`rtol`"),
        ((1.0,), {"seed": -1}, ValueError, "`seed`"),
        ((1.0,), {"surrogate": 3}, TypeError, "`surrogate`"),
        ((1.0,), {"surrogate": lambda x: jnp.ones(2)}, ValueError, "`surrogate`"),
        ((1.0,), {"constrain": "symmetric"}, TypeError, "`constrain`"),
        ((1.0,), {"constrain": {"y": "lower"}}, ValueError, "`constrain`"),
        ((1.0,), {"constrain": {"x": "round"}}, ValueError, "`constrain`"),
        ((1.0,), {"constrain": {"x": "symmetric"}}, ValueError, "`constrain`"),
        ((1.0,), {"constrain": {"x": jnp.abs}}, ValueError, "`constrain`"),
        ((1.0,), {"constrain": {"x": lambda d: 0 * d}}, ValueError, "`constrain`"),
        ((1.0,), {"exhaustive": "yes"}, TypeError, "`exhaustive`"),
        ((1.0,), {"max_memory": 0}, ValueError, "`max_memory`"),
        ((1.0,), {"progress": "on"}, TypeError, "`progress`"),
        ((1.0,), {"eps": 1e-3}, TypeError, "`eps`"),
    ],
)
def test_bad_input_names_the_argument(args, options, error, words):
    with pytest.raises(error, match=words):
        assert_gradients(lambda x: x * x, *args, **options)


def test_bad_functions():
    with pytest.raises(TypeError, match="`fn`"):
        check(normal(3), jnp.sin)
    with pytest.raises(ValueError, match=r"`fn` returned nothing"):
        check(jnp.argmax, normal(3))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: check(jnp.sin, x))(1.0)


def test_a_mode_that_jax_refuses_comes_with_the_mend():
    with pytest.raises(TypeError, match="custom_vjp") as raised:
        check(scaled(jnp.sin, 1), 1.0, modes=("fwd",))
    assert 'modes=("rev",)' in raised.value.__notes__[-1]
    with pytest.raises(ValueError, match="while_loop") as raised:
        check(lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: y * x, x), 2.0)
    assert 'modes=("fwd",)' in raised.value.__notes__[-1]


@pytest.mark.parametrize("where", ["function", "rule"])
def test_the_users_exception_comes_through_unchanged(where):
    mine = KeyError("mine")

    def explode(x):
        raise mine

    before = dict(jax.config.values)
    with pytest.raises(KeyError) as raised:
        check(explode if where == "function" else with_slope(jnp.sin, explode), 1.0)
    assert raised.value is mine
    assert jax.config.values == before


def test_arrays_and_configuration_are_as_before():
    def greedy(x, ids):
        ids += 1
        return jax.jit(sine(2.0), donate_argnums=0)(x)[ids]

    x, ids, before = normal(3), np.array([0, 1]), dict(jax.config.values)
    assert check(greedy, x, ids).verdict == "fail"
    np.testing.assert_array_equal(x, normal(3))
    np.testing.assert_array_equal(ids, [0, 1])
    assert jax.config.values == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "strictness",
    [
        lambda: jax.debug_nans(True),
        lambda: jax.disable_jit(True),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.checking_leaks(),
    ],
)
def test_strict_configurations(strictness):
    x = jnp.array([2e-6, 0.8])
    with strictness():
        assert check(jnp.log, x).ok
        assert names(check(with_slope(jnp.log, jnp.exp), x)) == {"suspect"}


def test_assertions_tell_wrong_from_undecided():
    assert assert_gradients(jnp.sin, 1.0).ok
    with pytest.raises(GradientError, match="flipped sign") as wrong:
        assert_gradients(sine(-1), 1.0, allow_inconclusive=True)
    with pytest.raises(InconclusiveError) as undecided:
        assert_gradients(jnp.abs, 0.0)
    assert (wrong.value.report.verdict, undecided.value.report.verdict) == ("fail", "inconclusive")
    assert not isinstance(undecided.value, GradientError)
    assert not assert_gradients(jnp.abs, 0.0, allow_inconclusive=True)


def test_importing_the_package_does_not_import_jax():
    loaded = "print('jax' in sys.modules)"
    code = f"import sys, jgradcheck; {loaded}; jgradcheck.check; {loaded}"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "False",
        "True",
    ]


def test_every_public_name_loads():
    assert all(getattr(jgradcheck, name).__name__ == name for name in jgradcheck.__all__)
    assert not hasattr(jgradcheck, "gradcheck")


def test_the_typed_options_are_those_of_check():
    parameters = inspect.signature(jgradcheck.check).parameters.values()
    keywords = {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}
    assert keywords == CheckOptions.__annotations__
    assert keywords.keys() == {field.name for field in dataclasses.fields(Options)}


@pytest.mark.parametrize("rtol", [1e-15, 1e300])
def test_an_extreme_rtol_passes_with_the_sensitivity_that_was_reached(rtol):
    (leaf,) = jgradcheck.check(jnp.sin, jnp.arange(1.0, 4.0), rtol=rtol).leaves
    assert leaf.verdict == "pass" and leaf.sensitivity >= max(rtol, 1e-13)


@pytest.mark.parametrize("name", ["rtol", "max_rounding", "max_memory"])
def test_a_number_beyond_float64_is_refused(name):
    with pytest.raises(ValueError, match=name):
        jgradcheck.check(jnp.sin, 1.0, **{name: 10**400})
