"""Reports built by hand, for tests of how they are shown and stored."""

import math
from dataclasses import replace

from hypothesis import strategies as st

from jgradcheck import Cause, Culprit, LeafResult, Report, RuleResult, Verdict
from jgradcheck._report.results import worst

SOUND = LeafResult(
    path="params['dense']['kernel']",
    order=1,
    mode="rev",
    verdict=Verdict.PASS,
    error=3e-11,
    sensitivity=1.21e-4,
    shape=(4, 8),
    dtype="float32",
    error_by_step=((1e-1, 1e-3), (1e-3, 1e-7), (1e-5, 3e-11), (1e-7, 1e-9)),
)
WRONG = LeafResult(
    path="params['dense']['bias']",
    order=1,
    mode="rev",
    verdict=Verdict.FAIL,
    error=2.0,
    sensitivity=1e-4,
    cause=Cause.FLIPPED_SIGN,
    detail="Equal size, opposite sign: look for a missing minus in the backward rule.",
    shape=(4, 8),
    dtype="float32",
    index=(3, 1),
    extent="row 3",
    output="output['loss']",
    analytic=-0.412,
    numeric=0.4121,
    uncertainty=0.0003,
    slopes=(0.412, 0.4122),
    error_by_step=((1e-1, 2.1), (1e-3, 2.0), (1e-5, 2.0), (1e-7, 2.0)),
    wrong_entries=((24, 1.5), (25, 2.0), (31, 0.02)),
)
KINKED = LeafResult(
    path="x",
    order=1,
    mode="fwd",
    verdict=Verdict.INCONCLUSIVE,
    error=math.nan,
    sensitivity=math.inf,
    cause=Cause.KINK,
    detail="The slopes on the two sides differ. Move the point off the kink.",
    shape=(3,),
    dtype="complex64",
    index=(0,),
    analytic=complex(0.5, -math.inf),
    slopes=(-1.25, 1.75 + 2j),
)
CULPRIT = Culprit(
    name="swish",
    file="layers.py",
    line=12,
    call_site="model.py:40",
    why="Checked alone, its backward rule is off by 200%.",
)
RULE = RuleResult(
    name="swish",
    kind="custom_vjp",
    file="layers.py",
    line=12,
    call_site=None,
    verdict=Verdict.FAIL,
    error=2.0,
    sensitivity=1e-6,
)


def report_of(*leaves, **fields):
    fields = {"function": "loss", "route": "float64 on cpu", "evaluations": 48, "seed": 17} | fields
    return Report(verdict=worst(leaf.verdict for leaf in leaves), leaves=leaves, **fields)


def copies(leaf, n):
    return [replace(leaf, path=f"{leaf.path}[{i}]") for i in range(n)]


EVERYTHING = report_of(
    SOUND, KINKED, WRONG, culprits=(CULPRIT,), rules=(RULE,), notes=("A ReLU flips in bfloat16.",)
)

_floats = st.floats()
_numbers = _floats | st.builds(complex, _floats, _floats)
_sizes = st.floats(min_value=0) | st.just(math.nan)
_leaves = st.builds(
    LeafResult,
    order=st.integers(1, 3),
    mode=st.sampled_from(["rev", "fwd"]),
    error=_sizes,
    sensitivity=_sizes,
    cause=st.none() | st.sampled_from(Cause),
    detail=st.text(),
    shape=st.lists(st.integers(0, 9), max_size=3).map(tuple),
    index=st.none() | st.lists(st.integers(0, 9), max_size=3).map(tuple),
    analytic=st.none() | _numbers,
    numeric=st.none() | _numbers,
    uncertainty=st.none() | _sizes,
    slopes=st.none() | st.tuples(_numbers, _numbers),
    error_by_step=st.lists(st.tuples(_floats, _floats), max_size=3).map(tuple),
    wrong_entries=st.lists(st.tuples(st.integers(0, 99), _floats), max_size=3).map(tuple),
)
any_report = st.builds(
    Report,
    leaves=st.lists(_leaves, max_size=4).map(tuple),
    culprits=st.lists(st.builds(Culprit), max_size=2).map(tuple),
    rules=st.lists(st.builds(RuleResult), max_size=2).map(tuple),
    notes=st.lists(st.text() | st.sampled_from(["NaN", "Infinity"]), max_size=2).map(tuple),
    seed=st.integers(),
)
