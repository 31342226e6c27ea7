import inspect

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

from jgradcheck import GradientError, check_grads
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


def test_arguments_are_those_of_jax():
    ours, theirs = (inspect.signature(f) for f in (check_grads, jax.test_util.check_grads))
    assert list(ours.parameters) == list(theirs.parameters)


def test_both_modes_and_every_order_by_default():
    assert covered(jnp.multiply, [X, 2.0], 2) == {(1, "fwd"), (1, "rev"), (2, "fwd"), (2, "rev")}


@pytest.mark.parametrize(("modes", "mode"), [("rev", "rev"), (["lin", "fwd"], "fwd")])
def test_modes_as_jax_takes_them(modes, mode):
    assert covered(jnp.sin, (X,), 1, modes) == {(1, mode)}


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


def test_atol_does_not_hide_a_wrong_gradient():
    with pytest.raises(GradientError, match="`atol` has no effect"):
        check_grads(sin_with_vjp(-1), (X,), 1, ["rev"], atol=10.0)


def test_a_kink_is_a_warning_at_the_callers_line():
    with pytest.warns(RuntimeWarning, match="could not be judged") as caught:
        check_grads(jnp.abs, (0.0,), 1, ["rev"])
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "bad",
    [
        {"args": 1.0},
        {"order": 0},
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
