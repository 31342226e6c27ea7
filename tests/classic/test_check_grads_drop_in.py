import inspect
from functools import partial

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

from jgradcheck import GradientError, check_grads, check_jvp, check_vjp
from jgradcheck._report.listeners import listening

X = np.array([0.3, 0.7, 1.1], np.float32)

pytestmark = pytest.mark.filterwarnings("error:Gradient of")


def sin_with_vjp(factor):
    @jax.custom_vjp
    def sin(x):
        return jnp.sin(x)

    sin.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return sin


def covered(*args, **options):
    with listening() as reports:
        assert check_grads(*args, **options) is None
    (report,) = reports
    return {(leaf.order, leaf.mode) for leaf in report.leaves}


@pytest.mark.parametrize("stand_in", [check_grads, check_jvp, check_vjp])
def test_arguments_are_those_of_jax(stand_in):
    ours, theirs = map(inspect.signature, (stand_in, getattr(jax.test_util, stand_in.__name__)))
    assert list(ours.parameters) == list(theirs.parameters)


def test_both_modes_and_every_order_by_default():
    assert covered(jnp.multiply, [X, 2.0], 2) == {(1, "fwd"), (1, "rev"), (2, "fwd"), (2, "rev")}


@pytest.mark.parametrize(
    ("modes", "read"),
    [("rev", ["rev"]), ({"lin", "fwd"}, ["lin", "fwd"]), ("fwd,rev", ["fwd", "rev"])],
)
def test_modes_as_jax_takes_them(modes, read):
    assert covered(jnp.sin, (X,), 1, modes) == {(1, mode) for mode in read}


def test_order_zero_checks_the_first_order_as_in_jax():
    assert covered(jnp.sin, (X,), 0, ["rev"]) == {(1, "rev")}
    with pytest.raises(GradientError):
        check_grads(sin_with_vjp(-1), (X,), 0, ["rev"])


def test_custom_vjp_works_with_the_default_modes():
    assert covered(sin_with_vjp(1), (X,), 1) == {(1, "rev")}
    with pytest.raises(GradientError):
        check_grads(sin_with_vjp(-1), (X,), 1)


def test_forward_mode_asked_for_by_name_is_not_dropped():
    with pytest.raises(TypeError, match="custom_vjp"):
        check_grads(sin_with_vjp(1), (X,), 1, modes=("fwd", "rev"))


def test_the_functions_own_type_error_comes_through():
    def f(x):
        raise TypeError("mine")

    with pytest.raises(TypeError, match=r"^mine"):
        check_grads(f, (X,), 1)


@pytest.mark.parametrize("rtol", [0.05, {np.float32: 0.05}, {"float32": 0.05, jnp.float16: 0.9}])
def test_rtol_allows_an_approximate_gradient_and_no_more(rtol):
    check_grads(sin_with_vjp(1.02), (X,), 1, ["rev"], rtol=rtol)
    with pytest.raises(GradientError):
        check_grads(sin_with_vjp(1.2), (X,), 1, ["rev"], rtol=rtol)


def test_another_dtypes_rtol_does_not_apply():
    with pytest.raises(GradientError):
        check_grads(sin_with_vjp(1.02), (X,), 1, ["rev"], rtol={np.dtype("float64"): 0.05})


def test_settings_tuned_for_jax_do_not_fail_a_sound_gradient():
    x = jnp.asarray(X, jnp.bfloat16)
    check_grads(jax.nn.gelu, (x,), 1, ["rev"], {np.float32: 1e-9}, 1e-9, 10.0)


def test_a_gap_within_atol_is_a_warning_and_one_beyond_it_an_error():
    with pytest.warns(RuntimeWarning, match="Only `atol` excuses this") as caught:
        check_grads(sin_with_vjp(1.05), (X,), 1, ["rev"], atol=0.1)
    assert [warning.filename for warning in caught] == [__file__]
    for factor, atol in [(1.5, 0.1), (np.nan, 1e9)]:
        with pytest.raises(GradientError):
            check_grads(sin_with_vjp(factor), (X,), 1, ["rev"], atol=atol)


def test_a_tolerance_may_be_keyed_by_the_outputs_dtype():
    def f(x):
        return sin_with_vjp(1.1)(x).astype(jnp.bfloat16)

    check_grads(f, (X,), 1, ["rev"], rtol={jnp.bfloat16: 0.2})
    with pytest.raises(GradientError):
        check_grads(f, (X,), 1, ["rev"], rtol={jnp.float16: 0.2})


def product(x, y):
    return {"p": jnp.sin(x) * y}


def test_check_jvp_judges_the_function_that_it_is_given():
    def doubled(args, tangents):
        return jax.jvp(product, args, (2 * tangents[0], tangents[1]))

    check_jvp(product, partial(jax.jvp, product), (X, 2.0))
    with pytest.raises(GradientError, match="`doubled` at") as caught:
        check_jvp(product, doubled, (X, 2.0), err_msg="in my suite")
    assert caught.value.__notes__ == ["in my suite"]


def test_a_rule_that_drops_the_tangents_sign_is_quoted_where_it_is_wrong():
    def unsigned(args, tangents):
        return jnp.sin(args[0]), jnp.cos(args[0]) * abs(tangents[0])

    with pytest.raises(GradientError) as caught:
        check_jvp(jnp.sin, unsigned, (X,))
    (leaf,) = caught.value.report.leaves
    assert leaf.analytic == pytest.approx(-leaf.numeric)


@pytest.mark.parametrize(("value", "slope"), [(1, 2), (2, 1)])
def test_check_vjp_judges_the_value_and_the_pullback(value, slope):
    def spoiled(x, y):
        pull = jax.vjp(product, x, y)[1]
        return product(x, value * y), lambda g: pull({"p": slope * g["p"]})

    check_vjp(product, partial(jax.vjp, product), (X, 2.0))
    with pytest.raises(GradientError):
        check_vjp(product, spoiled, (X, 2.0))


def test_a_kink_is_a_warning_at_the_callers_line():
    with pytest.warns(RuntimeWarning, match="could not be judged") as caught:
        check_grads(jnp.abs, (0.0,), 1, ["rev"])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "bad",
    [
        {"args": 1.0},
        {"order": 1.5},
        {"modes": ()},
        {"modes": ["reverse"]},
        {"atol": "tight"},
        {"rtol": -1.0},
        {"rtol": {"params": 0.1}},
        {"rtol": {np.float32: float("nan")}},
        {"eps": [1e-3]},
    ],
    ids=str,
)
def test_bad_input_names_the_argument(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        check_grads(**{"f": jnp.sin, "args": (X,), "order": 1} | bad)
