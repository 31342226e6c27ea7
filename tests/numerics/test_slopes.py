"""Slopes and error bounds from plain NumPy values, with no autodiff."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jgradcheck._numerics.arrays import norm
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._numerics.slopes import Conditions, best_estimates
from jgradcheck._numerics.steps import all_steps

STEPS = all_steps(FLOAT64)


def slopes(fn, x, floor=0.0):
    values = fn(x + np.concatenate([STEPS, -STEPS]))[:, None]
    with np.errstate(all="ignore"):
        return best_estimates(
            STEPS,
            values,
            fn(np.array([x])),
            np.array([floor]),
            Conditions(FLOAT64, significance=3.0),
        )


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(x=st.floats(-3, 3), frequency=st.floats(0.01, 1000), offset=st.floats(0, 1e6))
def test_the_bound_holds_the_true_slope(x, frequency, offset):
    found = slopes(lambda t: offset + np.sin(frequency * t), x)
    assert not found.nondifferentiable[0]
    assert (
        abs(found.slope[0] - frequency * np.cos(frequency * x)) <= found.bound[0] < 1e-3 * frequency
    )


@pytest.mark.parametrize(
    ("fn", "kind"),
    [(np.abs, "kink"), (np.sign, "jump"), (lambda t: np.where(t < 0, np.nan, t), "undefined")],
)
def test_a_point_with_no_derivative_and_one_beside_it(fn, kind):
    assert getattr(slopes(fn, 0.0), kind)[0]
    assert not slopes(fn, 0.5).nondifferentiable[0]


def test_a_floor_of_noise_keeps_a_flat_tail_from_looking_exact():
    def tail(t):
        return 1 + np.tanh(t)

    found = slopes(tail, -19.0, floor=FLOAT64)
    assert abs(found.slope[0] - np.cosh(19.0) ** -2) <= found.bound[0]
    assert not found.nondifferentiable[0]


@pytest.mark.parametrize(("resolution", "seen"), [(1e-6, 1.0), (1.0, 0.0)])
def test_only_a_fine_staircase_has_a_coarse_slope(resolution, seen):
    found = slopes(lambda t: np.floor(t / resolution) * resolution, 0.4000004)
    assert found.slope[0] == 0
    assert found.coarse_slope[0] == pytest.approx(seen, abs=0.01)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(gap=st.floats(-1, 1), bound=st.floats(1e-9, 1e-3), sign=st.sampled_from([-1, 1]))
def test_an_error_of_twice_the_sensitivity_exceeds_the_tolerance(gap, bound, sign):
    agreeing = Comparison(analytic=1.0, numeric=1 + gap * bound, bound=bound, size=1.0)
    scaled = 1 + 2 * sign * agreeing.sensitivity(1e-4)
    assert not agreeing.exceeds(1e-4)
    assert Comparison(scaled, agreeing.numeric, bound, scaled).exceeds(1e-4)


@pytest.mark.parametrize("unit", [1e-200, 1.0, 1e200])
def test_a_norm_has_the_whole_range(unit):
    with np.errstate(all="ignore"):
        assert norm(np.array([3.0, 4.0]) * unit) / unit == pytest.approx(5)
