"""Bisection finds the positions that cause some trouble, and measures few parts to do so."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from jgradcheck._numerics.bisection import bisect, largest_share, split

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
SIZES, WAYS = st.integers(1, 600), st.integers(2, 9)


@st.composite
def with_culprits(draw, least=1, most=6):
    """A range that need not start at zero, and some positions in it, in any order."""
    start, size = draw(st.integers(0, 50)), draw(st.integers(least, 600))
    position = st.integers(start, start + size - 1)
    culprits = draw(st.lists(position, min_size=least, max_size=most, unique=True))
    return range(start, start + size), culprits


def recorded(measure):
    """The same function, and the list of the parts that it gets called with."""
    parts = []

    def recording(part):
        parts.append(part)
        return measure(part)

    return recording, parts


def holds_any(culprits, score=0.0):
    return lambda part: score if any(x in part for x in culprits) else -1.0


def levels(size, ways):
    return next(n for n in range(size + 1) if ways**n >= size)


@quick
@given(start=st.integers(0, 50), size=SIZES, ways=st.integers(1, 9))
def test_a_split_covers_its_range_in_order_with_even_parts(start, size, ways):
    positions = range(start, start + size)
    parts = split(positions, ways)
    lengths = [len(part) for part in parts]
    assert [x for part in parts for x in part] == list(positions)
    assert len(parts) == min(ways, size)
    assert max(lengths) - min(lengths) <= 1


@quick
@given(problem=with_culprits(), ways=WAYS, score=st.sampled_from([0.0, 1.0, math.inf, math.nan]))
def test_every_culprit_is_found_once_by_any_score_that_is_not_negative(problem, ways, score):
    positions, culprits = problem
    found = bisect(positions, holds_any(culprits, score), ways)
    assert sorted(map(list, found)) == [[x] for x in sorted(culprits)]


@quick
@given(problem=with_culprits(), ways=WAYS)
def test_no_part_is_measured_twice_or_inside_one_that_was_cleared(problem, ways):
    positions, culprits = problem
    score, parts = recorded(holds_any(culprits))
    list(bisect(positions, score, ways))
    cleared = [x for part in parts if not any(c in part for c in culprits) for x in part]
    assert len(set(parts)) == len(parts)
    assert sorted(cleared) == [x for x in positions if x not in culprits]


@quick
@given(problem=with_culprits(), ways=WAYS, worst=st.sampled_from([100.0, math.nan]))
def test_the_worst_culprit_comes_first_after_logarithmically_many_scores(problem, ways, worst):
    positions, (first, *others) = problem
    score, parts = recorded(lambda part: worst if first in part else holds_any(others, 1.0)(part))
    assert list(next(bisect(positions, score, ways))) == [first]
    assert len(parts) <= ways * levels(len(positions), ways)


@quick
@given(problem=with_culprits(least=2, most=2), ways=WAYS)
def test_trouble_that_needs_two_positions_ends_at_the_last_part_with_both(problem, ways):
    positions, pair = problem

    def holds_both(part):
        return all(x in part for x in pair)

    (found,) = bisect(positions, lambda part: 1.0 if holds_both(part) else -1.0, ways)
    assert holds_both(found)
    assert not any(map(holds_both, split(found, ways)))


@quick
@given(size=SIZES, sign=st.sampled_from([-1, 1]), rng=st.randoms(use_true_random=True))
def test_one_wrong_entry_is_found_among_rounding_with_one_gap_for_each_halving(size, sign, rng):
    gaps, wrong = [rng.uniform(-0.2, 0.2) / size for _ in range(size)], rng.randrange(size)
    gaps[wrong] += sign
    gap, parts = recorded(lambda part: sum(gaps[part.start : part.stop]))
    assert largest_share(size, gap, least=0.5) == wrong
    assert len(parts) <= 1 + levels(size, 2)


@quick
@given(size=st.integers(2, 600), sign=st.sampled_from([-1, 1]))
def test_a_gap_that_is_spread_over_all_entries_has_no_largest_share(size, sign):
    def gap(part):
        return sign * len(part) / size

    assert largest_share(size, gap, least=1.5 / size) is None
    assert largest_share(size, gap) in range(size)


@quick
@given(problem=with_culprits(least=2, most=2))
def test_the_larger_of_two_wrong_entries_holds_the_gap_whatever_their_signs(problem):
    positions, (larger, smaller) = problem
    for other in (-0.3, 0.3):
        gaps = {larger: 1.0, smaller: other}

        def gap(part, gaps=gaps):
            return sum(gaps.get(x, 0.0) for x in part)

        assert largest_share(positions.stop, gap, least=0.5) == larger
