"""The stages for an estimator, on made-up summaries of draws."""

from dataclasses import replace

import numpy as np

from jgradcheck._judge import expectation as stages
from jgradcheck._judge.expectation import BiasBounds, Confirmation, SlopeSample
from jgradcheck._judge.findings import Agreement, Doubt, Fault
from jgradcheck._numerics.dataflow import FLOAT32
from jgradcheck._numerics.moments import Moments

SMOOTH = BiasBounds(None, FLOAT32, FLOAT32, 1e-6, None, 1)
JUMPS = replace(SMOOTH, jump=1.0)
DRAWS = 10**6


def moments(mean, deviation, *, heavy=False):
    largest = abs(mean) + 4 * deviation
    tail = largest * np.geomspace(0.01 if heavy else 0.9, 1, 129)
    return Moments(DRAWS, mean, deviation**2 * (DRAWS - 1), tail)


def sample(true=1.0, claimed=1.0, noise=1.0, **changed):
    parts = {
        "true": moments(true, noise),
        "claimed": moments(claimed, noise),
        "gap": moments(true - claimed, noise),
        "values": moments(1.0, 1.0),
    }
    return SlopeSample(1.0, **parts | changed)


def reason(aligned, setting=SMOOTH, across=None, *, is_constant=True):
    return stages.judge_draws(aligned, across, setting, 1, lambda: is_constant).reason


def test_a_bias_must_be_beyond_chance_and_the_floor():
    assert stages.is_biased(sample(claimed=0.99), SMOOTH, 1)
    assert not stages.is_biased(sample(claimed=0.996), SMOOTH, 1)
    assert not stages.is_biased(sample(claimed=0.9995, noise=0), SMOOTH, 1)
    assert not stages.is_biased(sample(claimed=0.9), replace(SMOOTH, rtol=0.2), 1)
    assert not stages.is_biased(sample(gap=moments(0.5, 1, heavy=True)), SMOOTH, 1)


def test_an_unseen_jump_may_explain_a_gap():
    large = sample(claimed=0.9, values=moments(1e4, 1))
    assert stages.is_biased(large, SMOOTH, 1)
    assert not stages.is_biased(large, JUMPS, 1)


def test_the_chance_is_shared_among_looks_and_leaves():
    assert 5 < SMOOTH.sigmas(1) < SMOOTH.sigmas(9) < replace(SMOOTH, leaves=50).sigmas(9) < 7


def test_a_shorter_segment_must_show_the_same_bias():
    def outcome(**shorter):
        return stages.confirmation(sample(claimed=0.8), sample(**shorter), SMOOTH, 1)

    assert outcome(claimed=0.85) is Confirmation.CONFIRMED
    assert {outcome(claimed=x) for x in (0.95, 0.5, 1.2)} == {Confirmation.CHANGED}
    assert outcome() is Confirmation.REFUTED
    assert outcome(noise=50) is Confirmation.OPEN


def test_a_pass_needs_a_useful_sensitivity_and_light_tails():
    assert reason(sample()) is Agreement.MEASURED
    assert reason(sample(noise=20)) is Doubt.TOO_FEW_DRAWS
    assert reason(sample(noise=20), replace(SMOOTH, rtol=0.1)) is Agreement.MEASURED
    assert reason(sample(), replace(SMOOTH, jump=1e5)) is Doubt.TOO_FEW_DRAWS
    assert reason(sample(gap=moments(0, 1, heavy=True))) is Doubt.HEAVY_TAIL
    assert reason(replace(sample(), claimed=moments(1, 1, heavy=True))) is Doubt.HEAVY_TAIL


def test_a_gap_in_the_other_direction_delays_a_pass():
    suspicious = sample(claimed=0.995)
    assert reason(sample(), across=sample()) is Agreement.MEASURED
    assert reason(sample(), across=suspicious) is Doubt.TOO_FEW_DRAWS
    assert reason(sample(gap=moments(0, 1, heavy=True)), across=suspicious) is Doubt.HEAVY_TAIL


def flat(mean, noise):
    return replace(sample(0, mean, noise), true=moments(0, 0))


def test_a_function_that_does_not_change():
    assert reason(flat(0, 0)) is reason(flat(1e-8, 0)) is Agreement.ZERO_GRADIENT
    assert reason(flat(0, 1)) is Agreement.ZERO_GRADIENT
    assert reason(flat(0.1, 1)) is Doubt.TOO_FEW_DRAWS


def test_one_whose_change_is_only_lost_in_rounding():
    assert reason(flat(0, 0), is_constant=False) is Doubt.UNRESOLVED
    assert reason(sample(), is_constant=False) is Agreement.MEASURED
    assert reason(flat(1e-8, 0), replace(SMOOTH, cancellation=1e-9)) is Doubt.TOO_FEW_DRAWS


def test_one_that_only_rounding_moves():
    rounded = replace(flat(0, 1e-8), true=moments(0, 0.01))
    assert reason(rounded, JUMPS) is Agreement.ZERO_GRADIENT
    assert reason(rounded, JUMPS, is_constant=False) is Doubt.TOO_FEW_DRAWS


def test_one_that_could_jump():
    assert reason(flat(0, 1e-8), JUMPS) is Agreement.ZERO_GRADIENT
    assert reason(flat(0, 0), JUMPS) is reason(flat(0, 1e-3), JUMPS) is Doubt.RARE_EVENT
    assert reason(flat(0, 1e-8), replace(JUMPS, jump=1e4)) is Doubt.RARE_EVENT


def test_the_draws_at_the_point():
    assert stages.judge_point(0, 4096, 0, 0).reason is Agreement.EMPTY
    assert stages.judge_point(1, 4096, 9, 9).reason is Doubt.UNDEFINED
    assert stages.judge_point(1, 4096, 0, 9).reason is Fault.NON_FINITE
    assert stages.judge_point(1, 4096, 0, 1) is None
    assert stages.judge_point(1, 10**8, 0, 9) is None
