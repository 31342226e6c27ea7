"""Say why a function follows one slope at tiny steps, and another at steps of about 0.1%.

A bisection and a fine quantiser both do that at every point. A narrow branch, such as
`where(abs(x - 1) < 1e-6, 1, x)`, does it at one point only. Each has its own remedy.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jgradcheck._evaluate.leaves import Direction
from jgradcheck._explain.wording import Wording
from jgradcheck._judge.differences import Kind
from jgradcheck._judge.findings import Doubt
from jgradcheck._judge.thresholds import (
    MAX_SENSITIVITY_FOR_PASS,
    NOISE_SAFETY_FACTOR,
    STAIRCASE_STEPS,
)
from jgradcheck._measure.group import Group
from jgradcheck._measure.judged import Judged
from jgradcheck._numerics.arrays import finite_sizes, norm
from jgradcheck._report.figures import ratio

_NARROW_BRANCH = (
    "The point lies in a narrow branch, such as a guard. {Claim} gives the slope inside that "
    "branch, which is {error} off the slope on both sides of it. Give the branch that slope too."
)
_QUANTISER = (
    "{Claim} is right between the tiny steps of a quantiser, but over a few of them the function "
    "follows another slope. To get that slope, pass the gradient straight through the rounding."
)


def sentence(judged: Judged, wording: Wording) -> str:
    """What to say in place of the usual sentence, which is about a search. Empty if that fits."""
    group, finding = judged.group, judged.finding
    assert group is not None
    if _changes_nearby(group, finding.error):
        return wording.fill(_NARROW_BRANCH, error=ratio(finding.error))
    if finding.reason is Doubt.STAIRCASE and group.flow.quantised:
        return wording.fill(_QUANTISER)
    return ""


def guarded_entry(judged: Judged, wording: Wording) -> dict[str, Any]:
    """The fields that name the entry under a guard. Empty if none can be found.

    Outside the band the claimed derivative is right, so we look for where it changes most.
    """
    group, finding = judged.group, judged.finding
    assert group is not None
    evaluator, leaf = group.evaluator, group.leaf
    here = evaluator.derivative(leaf)
    for kind in (Kind.RELATIVE, Kind.ABSOLUTE) if evaluator.reverse else ():
        vector, sides = group.draw(kind, 0, evaluator.weights).vector(leaf), []
        for step in (STAIRCASE_STEPS[-1], -STAIRCASE_STEPS[-1]):
            point = evaluator.leaves.at(Direction.of(leaf, vector), step)
            sides.append(evaluator.derivative(leaf, point))
        outside = np.mean(sides, axis=0)
        # A smooth derivative changes by opposite amounts on the two sides, which cancel here.
        errors = finite_sizes((here - outside) / np.maximum(np.abs(here), np.abs(outside)))
        worst = int(np.argmax(errors * finite_sizes(vector * (here - outside))))
        if errors[worst] > MAX_SENSITIVITY_FOR_PASS:
            index = tuple(map(int, np.unravel_index(worst // group.width, group.x.shape)))
            error = abs(here[worst] - outside[worst]) / abs(outside[worst] or here[worst])
            detail = wording.summary(replace(finding, error=float(error)))[1]
            return {"index": index, "detail": detail}
    return {}


def _changes_nearby(group: Group, error: float) -> bool:
    """Whether the claimed derivative moves by about `error` on both sides of the point.

    It does so when it leaves a narrow branch. On a staircase it is the same on every step.
    """
    evaluator, leaf = group.evaluator, group.leaf
    here = evaluator.derivative(leaf)
    nearby = (evaluator.derivative(leaf, p) for p in evaluator.neighbours(STAIRCASE_STEPS[-1], 2))
    return all(NOISE_SAFETY_FACTOR * norm(d - here) > error * norm(d) for d in nearby)
