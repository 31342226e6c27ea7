"""`grad=` with NumPy and SciPy code, while JAX's 64-bit types are off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import rosen, rosen_der
from scipy.sparse.linalg import aslinearoperator
from twins import normal

from jgradcheck import Cause, check, explore

X = np.random.default_rng(0).normal(size=10_000)
TWINS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])


def test_a_sound_objective_gets_only_fresh_float64_arrays():
    seen, buffer, x = [], np.empty(X.size), X.copy()

    def jac(x):
        seen.append((type(x), x.dtype))
        buffer[:] = rosen_der(x)
        x[:] = np.nan
        return buffer

    report = check(rosen, x, grad=jac)
    assert report.ok and report.evaluations <= 100 and report.leaves[0].sensitivity < 1e-6
    assert set(seen) == {(np.ndarray, np.dtype("float64"))}
    assert (x == X).all() and jnp.ones(1).dtype == "float32"


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, X.size - 1))
def test_one_wrong_entry_among_10000(entry):
    report = check(rosen, X, grad=lambda x: rosen_der(x) + (np.arange(x.size) == entry))
    assert (report.verdict, report.leaves[0].index) == ("fail", (entry,))
    assert report.evaluations <= 400


@TWINS
@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, sparse.csr_matrix, aslinearoperator])
def test_a_jacobian_names_its_row_and_column(form, factor, verdict):
    def jacobian(x):
        matrix = np.diff(np.diag(2 * x), axis=0)
        matrix[2, 3] *= factor
        return form(matrix)

    report = check(lambda x: np.diff(x**2), X[:6], grad=jacobian)
    assert report.verdict == verdict
    assert report.ok or "row 2, column 3" in str(report)


@pytest.mark.parametrize("xp", [np, jnp])
def test_a_transposed_jacobian(xp):
    def fn(x):
        return xp.cumsum(x**2)

    def jacobian(x):
        return xp.tril(xp.tile(2 * x, (4, 1)))

    x = xp.asarray(X[:4])
    assert check(fn, x, grad=jacobian).ok
    assert check(fn, x, grad=lambda x: jacobian(x).T).leaves[0].cause is Cause.TRANSPOSED


@TWINS
def test_a_list_as_the_point_and_a_function_that_returns_both(factor, verdict):
    assert (
        check(lambda x: (rosen(x), factor * rosen_der(x)), [1.3, 0.7], grad=True).verdict == verdict
    )


@TWINS
def test_jax_in_float32_behind_a_numpy_interface(factor, verdict):
    def f(x):
        return jnp.sin(x) @ x

    def jac(x):
        return np.asarray(factor * jax.grad(f)(x), float)

    assert check(lambda x: float(f(x)), X[:5], grad=jac).verdict == verdict
    assert check(lambda x: np.sin(x) @ x, X[:5], grad=jac).verdict == verdict


@TWINS
def test_a_numpy_gradient_of_a_jax_function(factor, verdict):
    report = check(lambda x: jnp.sin(x).sum(), normal(5), grad=lambda x: factor * np.cos(x))
    assert report.verdict == verdict


@pytest.mark.parametrize(("large", "unit"), [(1e8, 1e7), (1e13, 1e7), (1.0, 1e17)])
def test_a_zero_in_other_units_than_its_neighbours(large, unit):
    def residuals(p):
        return p[0] / large + p[1] * unit * np.linspace(3, 6, 8) - 3

    def judged(sign):
        def jac(p):
            return sign * np.array([np.ones(8) / large, unit * np.linspace(3, 6, 8)]) @ residuals(p)

        return check(lambda p: residuals(p) @ residuals(p) / 2, np.array([large, 0]), grad=jac)

    sound, negated = judged(1), judged(-1)
    assert sound.verdict != "fail" and not negated.ok and "is zero" not in str(sound)
    assert unit > 1e7 or (sound.ok and negated.verdict == "fail")


def test_code_that_raises_beyond_a_bound_is_undecided_on_it():
    def fn(x):
        if (x < 0).any():
            raise ValueError("negative")
        return (x * x + x).sum()

    assert check(fn, np.array([0.0, 2.0]), grad=lambda x: 2 * x + 1).verdict == "inconclusive"
    assert check(fn, np.array([0.1, 2.0]), grad=lambda x: 2 * x + 1).ok


def test_an_error_of_the_gradient_comes_through():
    with pytest.raises(IndexError, match="out of bounds"):
        check(rosen, X[:3], grad=lambda x: x[7])


def huber(x):
    return np.where(abs(x) < 3, x * x / 2, 3 * abs(x) - 4.5).sum()


def unclipped(x):
    return x.copy()


@pytest.mark.slow
def test_a_search_gives_code_that_reproduces_its_find():
    assert explore(huber, X[:2], grad=lambda x: x.clip(-3, 3), vary="values", budget=24).ok
    witness = explore(huber, X[:2], grad=unclipped, vary="values", budget=48).witness
    *setup, call = witness.code.splitlines()
    names = {"huber": huber, "unclipped": unclipped}
    exec("\n".join(setup), names)
    assert eval(call, names).verdict == "fail" and abs(witness.args[0]).max() > 3
