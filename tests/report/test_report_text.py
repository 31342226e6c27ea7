import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_samples import (
    CULPRIT,
    EVERYTHING,
    KINKED,
    RULE,
    SOUND,
    WRONG,
    any_report,
    copies,
    report_of,
)

from jgradcheck import Cause
from jgradcheck._report.figures import bound


def test_failure_says_where_by_how_much_and_who():
    assert str(report_of(SOUND, WRONG, culprits=(CULPRIT,))).splitlines() == [
        "Gradient of `loss` is wrong at params['dense']['bias'][3, 1] (1 of 2 leaves differs).",
        "",
        "params['dense']['bias'][3, 1]: flipped sign, off by 200%",
        "  reverse mode        -0.412",
        "  finite differences   0.4121 ± 0.0003",
        "  measured on          output['loss']",
        "  leaf                 float32[4, 8]",
        "  extent               row 3",
        "  Equal size, opposite sign: look for a missing minus in the backward rule.",
        "",
        "Culprit: `swish` at layers.py:12, called at model.py:40",
        "  Checked alone, its backward rule is off by 200%.",
        "",
        "Autodiff on cpu; differences: float64 on cpu; 48 evaluations. Replay with seed=17.",
    ]


def test_pass_states_the_largest_finite_sensitivity_and_the_zero_gradients():
    sharp = replace(SOUND, path="x", sensitivity=1e-9)
    unused = replace(SOUND, path="unused", sensitivity=math.inf)
    text = str(report_of(sharp, SOUND, unused))
    assert "off by 0.013%" in text
    assert f"least sensitive: {SOUND.path}" in text
    assert "The gradient is zero for unused." in text
    assert "float64 on cpu" in text
    assert "would have been caught" not in str(report_of(unused))


def test_zero_second_derivative_is_not_called_a_zero_gradient():
    text = str(report_of(SOUND, replace(SOUND, order=2, sensitivity=math.inf)))
    assert "derivative of order 2 is zero" in text
    assert "gradient is zero" not in text


def test_undecided_leaf_shows_both_slopes():
    text = str(report_of(SOUND, KINKED))
    for part in ("could not be judged at x[0]", "-1.25", "1.75+2j", KINKED.detail):
        assert part in text


def test_worst_comes_first():
    slight = replace(WRONG, path="slight", error=0.01)
    nan = replace(WRONG, path="overflowed", error=math.nan, cause=Cause.NON_FINITE)
    text = str(report_of(KINKED, slight, WRONG, nan))
    places = [text.index(f"\n{leaf.path}[") for leaf in (nan, WRONG, slight, KINKED)]
    assert places == sorted(places)


def test_close_values_get_enough_digits_to_differ():
    text = str(report_of(replace(WRONG, analytic=1.000001, numeric=1.0)))
    assert "1.000001" in text


def test_differing_values_are_not_called_derivatives():
    text = str(report_of(replace(WRONG, cause=Cause.FORWARD_DIFFERS)))
    assert "expected value" in text
    assert "finite differences" not in text


@pytest.mark.parametrize("leaf", [SOUND, replace(SOUND, sensitivity=math.inf), WRONG, KINKED])
def test_500_leaves_stay_short(leaf):
    many = {"culprits": (CULPRIT,) * 50, "rules": (RULE,) * 50, "notes": ("A note.",) * 500}
    text = str(report_of(*copies(leaf, 500), **many))
    assert len(text.splitlines()) < 60
    assert len(text) < 3000
    assert "500 leaves" in text


def test_notes_and_rules_are_shown():
    assert "Note: A ReLU flips in bfloat16." in str(EVERYTHING)
    assert "fail: `swish` (custom_vjp) at layers.py:12" in str(EVERYTHING)


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1e-16, 1e3))
def test_printed_sensitivity_never_flatters(value):
    text = bound(value)
    printed = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    assert value * (1 - 1e-11) <= printed <= value * 1.11


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(any_report)
def test_any_report_prints(report):
    assert str(report).endswith(f"seed={report.seed}.")


def test_a_supplied_gradient_is_called_right_only_in_leaves_that_pass_every_check():
    sound, wrong = (replace(leaf, supplied_by="backward") for leaf in (SOUND, WRONG))
    passes_at_second_order = replace(sound, path=wrong.path, order=2)
    text = str(report_of(sound, wrong, passes_at_second_order))
    assert f"It is right in {sound.path}." in text
