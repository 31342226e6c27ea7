"""A `scan`, `cond` or `while` that is taken apart and rebuilt computes what it did before."""

from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

from jgradcheck._program.core import control_flow
from jgradcheck._program.core.control_flow import CondParts, ScanParts, WhileParts


def scan(scale, start, xs):
    return lax.scan(lambda c, x: (scale * c + x, c * x), start, xs, reverse=True)


def scan_without_rows(start):
    return lax.scan(lambda c, _: (2 * c, c), start, length=3)


def switch(index, x):
    return lax.switch(index, [jnp.sin, jnp.cos, jnp.exp], x)


def loop(bound, factor, x):
    return lax.while_loop(lambda y: y < bound, lambda y: y * factor, x)


CASES = {
    "scan": (scan, 0.5, 1.0, np.arange(4.0)),
    "scan without rows": (scan_without_rows, 1.0),
    "cond": (switch, 2, 0.3),
    "while": (loop, 10.0, 2.0, 1.0),
    "batched while": (jax.vmap(loop, (None, None, 0)), 10.0, 2.0, np.array([1.0, 7.0, 20.0])),
}


def equation(fn, *args):
    """The last equation of `fn`, which is its control flow, and that equation's operands."""
    args = [jnp.asarray(x) for x in args]
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    *before, eqn = jaxpr.eqns
    known = dict(zip(jaxpr.invars, args, strict=True))

    def read(atoms):
        return [a.val if isinstance(a, core.Literal) else known[a] for a in atoms]

    for step in before:  # Such as the clamp of a switch's index.
        known[step.outvars[0]] = step.primitive.bind(*read(step.invars), **step.params)
    return eqn, read(eqn.invars)


def run(body, inputs):
    return core.jaxpr_as_fun(body)(*inputs)


def assert_same(found, expected):
    for a, b in zip(found, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_a_rebuilt_equation_gives_the_same_results(case):
    fn, *args = CASES[case]
    assert_same(control_flow.rebuild(*equation(fn, *args), run), fn(*args))


@pytest.mark.parametrize("case", CASES)
def test_values_may_be_pytrees(case):
    def run_boxed(body, inputs):
        return [{"value": y} for y in run(body, [x["value"] for x in inputs])]

    fn, *args = CASES[case]
    eqn, operands = equation(fn, *args)
    boxed = [{"value": x} for x in operands]
    results = control_flow.rebuild(eqn, boxed, run_boxed, itemgetter("value"))
    assert_same([y["value"] for y in results], fn(*args))


def test_operands_are_sorted_by_their_role():
    parts = ScanParts.of(equation(*CASES["scan"])[0], ["scale", "start", "xs"])
    assert (parts.consts, parts.carry, parts.xs) == (["scale"], ["start"], ["xs"])
    parts = CondParts.of(equation(*CASES["cond"])[0], ["index", "x"])
    assert (parts.index, parts.operands, len(parts.branches)) == ("index", ["x"], 3)
    eqn, _ = equation(*CASES["while"])
    test, body = control_flow.bodies_with_operands(eqn, ["bound", "factor", "x"])
    assert (test[1], body[1]) == (["bound", "x"], ["factor", "x"])


def test_further_results_of_a_scan_body_are_stacked():
    parts = ScanParts.of(*equation(*CASES["scan without rows"]))
    *_, further = parts.rebuild(lambda body, inputs: [*run(body, inputs), -inputs[0]])
    assert further.tolist() == [-1, -2, -4]


@pytest.mark.parametrize(("limit", "trips", "result"), [(None, 4, 16), (9, 4, 16), (2, 2, 4)])
def test_the_trips_of_a_loop_are_counted_and_limited(limit, trips, result):
    parts = WhileParts.of(*equation(*CASES["while"]))
    assert parts.rebuild_counting(run, limit) == (trips, [result])


def test_only_a_scan_has_a_known_count_of_trips():
    counts = [control_flow.known_trips(equation(*CASES[k])[0]) for k in ("scan", "cond", "while")]
    assert counts == [4, 1, 1]
