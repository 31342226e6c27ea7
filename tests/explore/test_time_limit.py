"""A search ends in time and says what it left out. No test here reads the real clock."""

import itertools
import math

import jax.numpy as jnp
import pytest
from twins import normal, with_backward

from jgradcheck import Report, explore
from jgradcheck._explore import among_values, clock, reach, screen
from jgradcheck._explore.space import Space
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._options import Options

X = jnp.abs(normal(3))
SIGNED_SQUARE = with_backward(lambda x: x * jnp.abs(x), lambda g, x: (2 * g * x,))


@pytest.fixture
def now(monkeypatch):
    """A list that holds the time, which stands still unless the test changes it."""
    time = [0.0]
    monkeypatch.setattr(clock, "monotonic", lambda: time[0])
    return time


def takes(monkeypatch, now, owner, name, seconds):
    real = getattr(owner, name)

    def slow(*args, **keywords):
        now[0] += seconds
        return real(*args, **keywords)

    monkeypatch.setattr(owner, name, slow)


def test_a_search_that_has_the_time_does_not_depend_on_the_clock(monkeypatch, now):
    unlimited = explore(jnp.sin, X, vary="values", budget=512, timeout=math.inf)
    takes(monkeypatch, now, screen.Screen, "read", 1)
    report = explore(jnp.sin, X, vary="values", budget=512)
    assert now[0] > 0 and report == unlimited and "time limit" not in str(report)


def test_slow_screening_leaves_time_to_confirm_what_it_saw(monkeypatch, now):
    takes(monkeypatch, now, among_values.AmongValues, "_screen_batch", 10)
    report = explore(jnp.sin, X, vary="values")
    assert report.ok and report.search.cut_short and report.search.points < 2048
    assert "Left out: the remaining values.\nThe time limit cut the search short" in str(report)
    assert Report.from_json(report.to_json()).search == report.search
    assert explore(SIGNED_SQUARE, X, vary="values").verdict == "fail"


def test_a_find_survives_when_time_runs_out_while_it_is_simplified(monkeypatch, now):
    takes(monkeypatch, now, among_values, "simplified", 100)
    report = explore(SIGNED_SQUARE, X, vary="values", budget=512)
    assert report.verdict == "fail" and report.search.left_out == ("simplifying the witness",)


@pytest.mark.parametrize("tick", [0.3, 7, 100])
def test_time_may_run_out_at_any_stage(monkeypatch, tick):
    monkeypatch.setattr(clock, "monotonic", itertools.count(step=tick).__next__)
    report = explore(jnp.sin, X, budget=512, timeout=10)
    assert report.ok and report.search.cut_short and report.search.left_out


def test_a_program_that_cannot_be_compiled_in_time_is_not_started(now):
    report = explore(jnp.sin, X, timeout=0.01)
    assert report.ok and report.search.points == 1 and not report.search.cut_short
    assert "more than `timeout`" in report.search.left_out[0]


def test_a_python_loop_is_not_traced_at_a_length_that_is_out_of_reach(monkeypatch, now):
    monkeypatch.setattr(reach, "_MAX_SECONDS_PER_SHAPE", 0.0)
    lengths = []

    def pairwise(x):
        lengths.append(len(x))
        return sum(a * b for a in x for b in x)

    report = explore(pairwise, normal(2), vary="shapes", budget=64)
    assert report.ok and report.search.shapes and max(lengths) <= 16
    assert "so large" in report.search.left_out[0] and not report.search.cut_short


def test_the_cost_of_code_that_cannot_be_traced_is_counted_in_operations():
    def cost(fn, length):
        space = Space(fn, (jnp.ones(length),), Options(), {}, integers=False)
        subject = SearchSubject(space, "rev")
        return reach.seconds_for_shape(subject, subject)

    def looped(x):
        return sum(x for _ in range(int(x.sum())))

    def vectorised(x):
        return x * int(x.sum())

    assert cost(looped, 32) > 4 * cost(looped, 2) and cost(vectorised, 32) == cost(vectorised, 2)


@pytest.mark.parametrize(
    ("cost", "reachable"),
    [
        (lambda n: 1, True),
        (lambda n: None if n % 3 else 1, True),
        (lambda n: 1 + n / 100, True),
        (lambda n: n, False),
        (lambda n: 1 + (n // 16) ** 2, False),
        (lambda n: 2**n, False),
    ],
)
def test_growth_is_seen_before_it_is_paid_for(cost, reachable):
    paid = []
    assert reach.can_trace(1025, 3, lambda n: paid.append(cost(n)) or cost(n), 100) == reachable
    assert max(filter(None, paid)) <= 200


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"timeout": 0}, ValueError, "`timeout` must be a positive number of seconds, or math.inf"),
        ({"timeout": None}, TypeError, "math.inf for no limit"),
        ({"timeout": "60"}, TypeError, "`timeout` must be"),
        ({"reference": 1}, TypeError, "`reference` must be a function"),
        ({"reference": jnp.sin, "surrogate": jnp.sin}, TypeError, "cannot be used together"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        explore(jnp.sin, X, **options)
