"""The tolerances that follow from a leaf's dtypes."""

from dataclasses import replace

from evidence import (
    FLOAT32_FLOW,
)

from jgradcheck._judge.tolerance import (
    Tolerance,
    allowance,
    same_function_rtol,
    tolerance_for,
    value_tolerance,
)
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT16, FLOAT32, FLOAT64


def test_the_allowance_of_each_dtype():
    units = (2.0**-3, BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
    assert [allowance(u) for u in units] == [2.0**n for n in (-5, -7, -9, -17, -23)]


def test_only_rounded_constants_allow_a_smooth_function_to_bend():
    def bend(constants):
        flow = replace(FLOAT32_FLOW, constants=constants)
        return tolerance_for(FLOAT32, flow, FLOAT64, None).max_smooth_bend

    assert (bend(FLOAT64), bend(FLOAT32), bend(BFLOAT16)) == (0, 2.0**-17, 2.0**-17)


def test_rtol_is_exact_and_leaves_no_room_for_small_gaps():
    default, given = (tolerance_for(FLOAT32, FLOAT32_FLOW, FLOAT64, x) for x in (None, 1e-3))
    assert (default.relative, default.small_gap_limit) == (2.0**-17, 2.0**-14)
    assert (given.relative, given.small_gap_limit) == (1e-3, 1e-3)


def test_a_negligible_gap_shrinks_where_one_wrong_entry_could_hide_in_it():
    tolerance = Tolerance(relative=1.0, small_gap_limit=8.0)
    assert [tolerance.negligible(n) for n in (1, 2**18, 2**20)] == [1 / 64, 1 / 64, 1 / 128]


def test_values_may_differ_by_a_solvers_tolerance_or_by_rtol():
    plain = FLOAT32_FLOW
    assert value_tolerance([plain], None) == 2.0**-14
    assert value_tolerance([plain, replace(plain, solver=True)], None) == 1e-3
    assert value_tolerance([plain], 0.1) == 0.1


def test_two_evaluations_of_a_function_may_differ_by_their_rounding_or_by_a_floor():
    assert (same_function_rtol(BFLOAT16), same_function_rtol(FLOAT32)) == (2.0**-4, 2.0**-12)
