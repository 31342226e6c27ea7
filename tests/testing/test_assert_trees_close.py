"""assert_trees_close."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgradcheck.testing import assert_trees_close


@pytest.mark.parametrize(
    ("actual", "same", "different", "message"),
    [
        (1.0, 1.0000019, 1.0000021, "off by 2.1e-06"),
        (np.inf, np.inf, -np.inf, "expected -inf"),
        (1e30, 1e30, np.inf, "expected inf"),
        (1.0, 1, np.nan, "NaN never matches"),
        (1 + 1j, np.complex64(1 + 1j), 1 - 1j, "off by 2"),
        (jnp.bfloat16(1), 1.0, 1.001, "off by 0.001"),
        (np.uint8(1), 1, np.uint8(3), r"off by 2\)"),
        (np.array([True]), np.ones(1), np.array([False]), "1 of 1 entries"),
        (np.ones(1), jnp.ones(1), np.ones(2), r"shape \(1,\), expected \(2,\)"),
        (np.ones((0, 2)), np.zeros((0, 2)), np.ones((2, 0)), "shape"),
        (np.zeros(2, jax.dtypes.float0), np.zeros(2), np.ones(2), "2 of 2"),
        (jax.random.key(10**8), jax.random.key(10**8), jax.random.key(10**8 + 1), "off by 1"),
        ("relu", "relu", "gelu", "expected 'gelu'"),
        (jnp.sin, jnp.sin, np.ones(2), "expected array"),
        ({"a": None}, {"a": None}, {"a": 0.0}, "structures differ"),
        ({"a": 1.0}, {"a": 1.0}, {"b": 1.0}, "structures differ"),
    ],
)
def test_a_match_passes_and_its_twin_fails(actual, same, different, message):
    assert_trees_close(actual, same)
    with pytest.raises(AssertionError, match=message):
        assert_trees_close(actual, different)


def test_a_nan_does_not_match_itself():
    tree = {"w": np.array([1.0, np.nan])}
    with pytest.raises(AssertionError, match=r"at \[1\].*NaN never matches"):
        assert_trees_close(tree, tree, atol=1e30)


def test_the_tolerance_is_relative_to_expected():
    assert_trees_close(1.0, 2.0, rtol=0.5)
    with pytest.raises(AssertionError):
        assert_trees_close(2.0, 1.0, rtol=0.5)


@pytest.mark.parametrize("seed", range(10))
def test_one_changed_entry_is_found_and_named(seed):
    rng = np.random.default_rng(seed)
    expected = {"layers": [rng.normal(size=(3, 4)) for _ in range(3)]}
    actual = jax.tree.map(np.copy, expected)
    layer, row, column = rng.integers(3, size=3)
    actual["layers"][layer][row, column] += 1e-4
    place = rf"actual\['layers'\]\[{layer}\]: 1 of 12 entries differ; at \[{row}, {column}\]"
    with pytest.raises(AssertionError, match=rf"1 of 3 leaves.*\n  {place}"):
        assert_trees_close(actual, expected)


def test_a_long_list_of_failures_is_cut_short():
    with pytest.raises(AssertionError, match=r"and 15 more$"):
        assert_trees_close([0.0] * 25, [1.0] * 25)


@pytest.mark.parametrize(
    ("value", "error"),
    [(-1, ValueError), (np.nan, ValueError), (np.inf, ValueError), (None, TypeError)],
)
def test_a_tolerance_that_means_nothing_is_refused(value, error):
    with pytest.raises(error, match="`atol`"):
        assert_trees_close(1.0, 1.0, atol=value)
