"""A narrow branch with the wrong slope, such as a small-angle series with a wrong coefficient.

An ordinary check passes there, because small steps stay inside the branch and so agree with
autodiff. But the branch is meant to approximate the function around it. We therefore check against
a surrogate: the mean of the function's values a little way to each side of the branch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jgradcheck._explore.policy import NARROW_BRANCH_RTOL, is_wrong_narrow_branch
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.screening import BranchSlopes
from jgradcheck._explore.space import Point, stacked
from jgradcheck._explore.thresholds import Thresholds
from jgradcheck._explore.trial import Script, Trial, without_aux
from jgradcheck._problem.arguments import is_floating
from jgradcheck._program.analyses.forensics import Place
from jgradcheck._program.interpreters import margins
from jgradcheck._report.results import Culprit
from jgradcheck._runtime.errors import call_user

# The distances at which we look for the edges of the branch, relative to entries of size 1 or more.
# A wider branch is taken to be a deliberate piece of the function, and not an approximation.
_DISTANCES = 2.0 ** -np.arange(40, 4.9, -0.5)

_WHY = (
    "{} opens a narrow branch. The slopes on its two sides agree with each other and not with the "
    "one inside, and the value jumps at its edges."
)
_CODE = """\
def mean_of_sides(fn):
    def at(sign, *args):
        leaves, tree = jax.tree.flatten(args)
        moved = (x + sign * shifts[k] if k in shifts else x for k, x in enumerate(leaves))
        return fn(*tree.unflatten(moved))

    return lambda *args: jax.tree.map(lambda a, b: (a + b) / 2, at(1, *args), at(-1, *args))"""


def narrow_branch_trial(
    screen: Screen, thresholds: Thresholds, point: Point, reference: Point
) -> Trial | None:
    """The check that shows a wrong narrow branch at the point. None if it lies in none."""
    space, one = screen.space, stacked([point])
    if space.options.grad is not None:  # The branch belongs to the function, and `grad` follows it.
        return None
    outer = float(screen(one, reference=reference).outer_slopes[0])
    direction = screen.directions(one, reference)[1]
    steps = np.concatenate([_DISTANCES, -_DISTANCES, [0]])

    def along(steps: np.ndarray) -> list[np.ndarray]:
        moves = [np.multiply.outer(steps, d[0]) for d in direction]
        rest = [np.repeat(x, len(steps), axis=0) for x in one[space.checked :]]
        return [x + move for x, move in zip(point, moves, strict=False)] + rest

    def measured(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = [np.repeat(d, len(steps), axis=0) for d in direction]
        readings = screen.read(along(steps), [directions, directions], None)
        return readings.sums[:, 1, 0], readings.analytic[:, 1]

    slopes = measured(steps)[1]
    # A step has left the branch if autodiff's slope there is nearer to the outer slope.
    inside, outside = slopes[-1], np.abs(slopes - outer) < np.abs(slopes - slopes[-1])
    sides = outside[:-1].reshape(2, -1)
    if not sides.any(axis=1).all():
        return None
    # On each side, the index of the shortest distance that is outside.
    edges = sides.argmax(axis=1)
    reach = 2 * _DISTANCES[edges.max()]
    ends = np.array([reach, -reach, 0])
    (right, left, _), (right_slope, left_slope, _) = measured(ends)
    # The slopes just within and just beyond each edge show whether that edge is sharp.
    beside = np.maximum(edges[:, None] + [-1, 0], 0)
    within, beyond = np.take_along_axis(slopes[:-1].reshape(2, -1), beside, axis=1).T
    edge_error = np.abs(
        [*(within - inside)[edges > 0], *(beyond - [right_slope, left_slope])]
    ).max()
    branch = BranchSlopes(inside, left_slope, right_slope, (right - left) / (2 * reach), edge_error)
    if not is_wrong_narrow_branch(branch) or not (culprits := _opened_by(thresholds, along(ends))):
        return None
    checked = zip(space.slots, direction, strict=False)
    shifts = {slot.position: (reach * d[0]).astype(slot.dtype) for slot, d in checked if d.any()}
    options = space.options
    surrogate = _mean_of_sides(without_aux(options.surrogate or space.fn, options), shifts)
    rtol = max(NARROW_BRANCH_RTOL, options.rtol or 0)
    return Trial(
        without_aux(space.fn, options),
        space.args(point),
        replace(options, surrogate=surrogate, rtol=rtol, has_aux=False),
        context="inside a narrow branch, against a surrogate: the mean of the function "
        f"{reach:.1g} away on both sides",
        script=Script(_CODE, {"shifts": shifts}, surrogate="mean_of_sides({})"),
        rounding_counts=False,
        culprits=culprits,
    )


def _opened_by(thresholds: Thresholds, points: list[np.ndarray]) -> tuple[Culprit, ...]:
    """The comparisons that go another way at the last point than at those on its two sides."""
    if not thresholds.sites:
        return ()
    *sides, here = thresholds.counts(points)
    flips = (np.array(sides) != here).any(axis=2).sum(axis=0)
    flips *= [margins.compares_floats(site) for site in thresholds.sites]
    chosen = (
        site for site, n in zip(thresholds.sites, flips, strict=True) if n and n == flips.max()
    )
    places = {place.line: place for place in map(Place.of, chosen)}
    return tuple(
        Culprit(
            name=line.name,
            file=line.file,
            line=line.line,
            call_site=str(place.caller) if place.caller else None,
            why=_WHY.format(place.operation),
        )
        for line, place in places.items()
    )


def _mean_of_sides(fn: Callable[..., Any], shifts: dict[int, np.ndarray]) -> Callable[..., Any]:
    def sides(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)

        def at(sign: int) -> Any:
            moved = [x + sign * shifts[i] if i in shifts else x for i, x in enumerate(leaves)]
            return call_user(fn, *jax.tree.unflatten(tree, moved))

        return jax.tree.map(lambda a, b: (a + b) / 2 if is_floating(a) else a, at(1), at(-1))

    return sides
