"""A large input runs piece by piece, and neither its point nor its gradient exists in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from twins import names, normal, scaled, tampered, with_slope

from jgradcheck import Cause, check
from jgradcheck._evaluate.pieces import Pieces
from jgradcheck._numerics.steps import between_kinks
from jgradcheck._program.core.trace import Program, evaluate
from jgradcheck._program.transforms.split import into_pieces

OPERATIONS = [
    lambda a, b: a @ b,
    lambda a, b: a.T,
    lambda a, b: jnp.sin(a),
    lambda a, b: a - b,
    lambda a, b: a.sum() * b,
    lambda a, b: a.sum() + jnp.ones((3, 3)),
    lambda a, b: jnp.concatenate(jnp.split(a, [1])[::-1]),
]
INDEX = st.integers(0, 99)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), INDEX, INDEX), max_size=10),
    st.lists(INDEX, min_size=1, max_size=4),
    st.sampled_from([1, 10, 30]),
)
def test_the_pieces_compute_what_the_program_does(steps, returned, least):
    def fn(*xs):
        values = list(xs)
        for operation, i, j in steps:
            values.append(operation(values[i % len(values)], values[j % len(values)]))
        return [*(values[-1 - k % len(values)] for k in returned), 2.0]

    xs = [normal(3, 3, seed=seed) for seed in range(4)]
    program, values, outputs = Program.trace(fn, xs), {}, {}
    for piece in into_pieces(program.jaxpr, least):
        given = [xs[k] for k in piece.inputs] + [values[var] for var in piece.reads]
        results = evaluate(piece.jaxpr, given)
        values |= zip(piece.writes, results, strict=False)
        outputs |= zip(piece.outputs, results[len(piece.writes) :], strict=True)
        assert all(piece.depends >> k & 1 for k in piece.inputs)
        for var in piece.expired:
            del values[var]
    assert not values
    for k, expected in enumerate(fn(*xs)):
        np.testing.assert_array_equal(outputs[k], expected)


def test_no_cut_stores_as_much_as_it_frees():
    x = normal(8, 8)
    assert len(into_pieces(Program.trace(lambda x: [jnp.sin(jnp.cos(x))], [x]).jaxpr, 1)) == 1


def chain(activation, dtype=jnp.float32, layers=24, width=16):
    def loss(ws):
        h = normal(1, width, dtype=dtype)
        for w in ws:
            h = h + activation(h @ w.T / width)
        return (h.astype(jnp.float32) ** 2).sum()

    return jax.jit(loss), [normal(width, width, dtype=dtype, seed=k) for k in range(layers)]


@pytest.fixture
def most_widened(monkeypatch):
    """The most float64 matrices of 16 by 16 that were in memory after any piece."""
    counts, run = [0], Pieces.run

    def count():
        return sum((x.shape, x.dtype) == ((16, 16), np.float64) for x in jax.live_arrays())

    def spy(*args):
        for outputs in run(*args):
            counts.append(count() - before)
            yield outputs

    before = count()
    monkeypatch.setattr(Pieces, "run", spy)
    return lambda: max(counts)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_only_a_few_leaves_are_ever_in_float64(dtype, all_large, most_widened):
    loss, ws = chain(scaled(jnp.tanh, 1), dtype)
    report = check(loss, ws)
    assert report.ok and report.evaluations <= 40
    assert 0 < most_widened() <= len(ws) / 3


@pytest.mark.pinned_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_a_supplied_gradient_takes_no_run_of_autodiff_for_each_leaf(factor, verdict, all_large):
    loss, ws = chain(jnp.tanh, layers=12, width=4)

    def accumulated(ws):
        totals = jax.lax.map(lambda k: [k * g for g in jax.grad(loss)(ws)], jnp.full(2, factor))
        return [total.mean(0) for total in totals]

    report = check(loss, ws, grad=accumulated)
    assert report.verdict == verdict
    assert verdict == "fail" or report.evaluations < 20 + len(ws) / 2


@pytest.mark.pinned_only
def test_a_wrong_layer_fails_the_leaves_before_it_and_no_others(all_large):
    activations = iter([jnp.tanh, jnp.tanh, scaled(jnp.tanh, 1.1), jnp.tanh, jnp.tanh])
    report = check(*chain(lambda x: next(activations)(x), layers=5))
    assert [leaf.verdict for leaf in report.leaves] == 3 * ["fail"] + 2 * ["pass"]
    assert names(report) == {"suspect"}


@pytest.mark.parametrize(("tiny", "verdict"), [(1.0, "pass"), (2.0**-40, "fail")])
def test_entries_that_underflow_are_told_from_those_that_rounding_spoils(tiny, verdict, all_large):
    def through_half(g):
        return g.at[0].set((g[0] * tiny).astype(jnp.float16).astype(g.dtype) / tiny)

    def loss(a, b):  # In bfloat16, the two terms of each gradient cancel to a few bits.
        return sum(
            jnp.sum(rule(x) - 0.99 * x, dtype="f4") for rule, x in zip(rules, (a, b), strict=True)
        )

    rules = jnp.sin, tampered(jnp.exp, through_half)
    report = check(loss, *(normal(64, dtype=jnp.bfloat16, seed=k) / 8 for k in range(2)))
    assert [leaf.verdict == "fail" for leaf in report.leaves] == [False, verdict == "fail"]
    assert (report.leaves[1].cause is Cause.LOST_IN_DTYPE) == (verdict == "fail")


def test_one_evaluation_must_fit_in_max_memory(all_large):
    loss, ws = chain(jnp.tanh, layers=8)
    assert check(loss, ws, max_memory=4 * 8 * 16**2).ok  # That is half of the point in float64.
    with pytest.raises(ValueError, match="Raise `max_memory`"):
        check(loss, ws, max_memory=1000)


@pytest.mark.pinned_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_many_kinks_take_no_more_evaluations_than_none(factor, verdict):
    x = normal(2**12, 8)

    def loss(w, v):
        return scaled(jax.nn.relu, factor)(x @ w).mean(0) @ v

    report = check(loss, normal(8, 64), normal(64))
    assert [leaf.verdict for leaf in report.leaves] == [verdict, "pass"]
    assert verdict == "fail" or report.evaluations <= 32


@pytest.mark.pinned_only
@pytest.mark.parametrize("seed", range(3))
def test_steps_are_skipped_only_where_one_wrong_entry_would_still_show(seed, all_large):
    x = normal(64, 64, seed=seed)

    def off_by(error):
        wrong = tampered(jnp.sin, lambda g: g.at[seed, 7].add(error))
        return check(lambda x: wrong(x).sum(), x, seed=seed)

    sound, broken = off_by(0.0), off_by(1e-3)
    assert sound.ok and sound.evaluations < 15 and len(sound.leaves[0].error_by_step) >= 3
    assert (broken.verdict, broken.leaves[0].index) == ("fail", (seed, 7))


@pytest.mark.parametrize(("entry", "cause"), [(0.5, None), (0.0, Cause.KINK)])
def test_a_kink_that_one_central_difference_averages_is_still_found(entry, cause, all_large):
    rounded_off = with_slope(jnp.abs, lambda x: jnp.tanh(1e6 * x))  # Its slope has no branch.
    report = check(lambda x: rounded_off(x).sum(), normal(64).at[7].set(entry))
    assert (report.ok, report.leaves[0].cause) == (cause is None, cause)


@given(st.integers(0, 2**40))
def test_the_steps_of_one_estimate_cross_less_than_one_kink(kinks):
    quick = 2.0 ** -np.arange(12, 24, 3)
    steps = between_kinks(quick, kinks)
    assert steps[1] * kinks < 1 and len(steps) == len(quick)
    assert kinks > 2**14 or steps is quick
