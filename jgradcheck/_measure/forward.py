"""Forward mode with many leaves, for one push of each leaf and a few of all of them together.

A gradient shows every leaf at once, but a push shows only the sum over the leaves that move. So
each leaf is pushed once alone, along its default tangent, to learn how large its effect is. All
other pushes move many leaves, each scaled so that none drowns another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._judge.differences import Kind
from jgradcheck._judge.thresholds import MAX_FREE_ROUNDING, MIN_ERROR_OF_LOST_ENTRY
from jgradcheck._measure.group import Group
from jgradcheck._measure.probe import Claimed, Probe
from jgradcheck._numerics.arrays import masked_product, norm
from jgradcheck._numerics.bisection import split

# With no more leaves than this, each is pushed alone along every direction. It is also how many
# share a push in the user's dtypes, where each is charged with the rounding of them all.
MANY_LEAVES = 64


def _pushed(evaluator: Evaluator, direction: Direction, times: float = 1.0) -> np.ndarray:
    """The outputs' tangent, with all the leaves of a direction moving."""
    factors = direction.factors.items()
    return evaluator.push({i: direction.array(i) * (k * times) for i, k in factors}).tangent()


def can_share_pushes(group: Group) -> bool:
    """Whether it saves evaluations, and the derivative is proportional to its tangents.

    A rule that clips its tangent is not, and scaling its leaf down would hide that.
    """
    evaluator = group.evaluator
    if evaluator.reverse or len(group.leaves) <= MANY_LEAVES:
        return False
    direction = group.draw(Kind.ABSOLUTE, 0, evaluator.weights)
    # A power of two scales a linear function's answer exactly.
    return np.array_equal(_pushed(evaluator, direction), -4 * _pushed(evaluator, direction, -1 / 4))


@dataclass(frozen=True, eq=False)
class ForwardProbe(Probe):
    """A probe whose leaves' shares come from their default tangents.

    Attributes:
        is_default: Whether it moves along those, so that the shares are exact. If not, they only
            give the sizes that tolerances are relative to, and the claim takes a push of its own.
    """

    is_default: bool = False

    @staticmethod
    def of(group: Group, kind: Kind, index: int, weights: np.ndarray) -> "ForwardProbe":
        direction = group.draw(kind, index, weights)  # Its arrays are drawn only when used.
        if is_default := kind is not Kind.ABSOLUTE and index == 0:
            direction = replace(direction, array=group.evaluator.default_tangent)
        return ForwardProbe(group, direction, weights, kind, is_default=is_default)

    def _sum_terms(self, leaf: int) -> tuple[float, float]:
        evaluator, least = self.group.evaluator, self.group.least_scale(leaf, self.kind)
        # Every entry moves at least this much further than along the default tangent.
        growth = max(1.0, least / (evaluator.leaves.sizes(leaf)[1] or np.inf))
        terms = growth * masked_product(evaluator.tangent(leaf), self.weights)
        return float(terms.sum()), norm(terms)

    @cached_property
    def total(self) -> Claimed:
        shares = super().total
        if self.is_default:
            return shares
        terms = masked_product(_pushed(self.group.evaluator, self.direction), self.weights)
        return Claimed(float(terms.sum()), max(norm(terms), shares.norm))


def rounding_bounds(own: Evaluator, exact: Evaluator) -> dict[int, float]:
    """Bounds on the relative error of the user's tangents, for the leaves where that is harmless.

    Leaves of about one size are pushed together, and the whole error counts against each of them.
    The other leaves are left out, and have to be pushed alone.
    """
    if own.reverse or len(own.xs) <= MANY_LEAVES or not np.isfinite(own.at_point.tangent()).all():
        return {}
    sizes = {leaf: norm(exact.derivative(leaf)) for leaf in range(len(own.xs))}
    ranked = sorted((leaf for leaf in sizes if 0 < sizes[leaf] < np.inf), key=sizes.__getitem__)
    # A smaller error cannot make an output count as lost, even if it all lies in that one.
    harmless = min(MAX_FREE_ROUNDING, MIN_ERROR_OF_LOST_ENTRY / own.outputs.size**0.5)

    def bounds(leaves: Sequence[int]) -> dict[int, float]:
        # The weakest moves as it would alone, so that an underflow in it still shows.
        factors = {i: 2.0 ** np.ceil(np.log2(sizes[leaves[0]] / sizes[i])).item() for i in leaves}
        real, true = (_pushed(x, Direction(x.default_tangent, factors)) for x in (own, exact))
        gap = norm(np.where(own.weights != 0, real - true, 0.0))
        return {leaf: gap / (factors[leaf] * sizes[leaf]) for leaf in leaves}

    parts = split(range(len(ranked)), -(-len(ranked) // MANY_LEAVES)) if ranked else []
    found = (bounds(ranked[part.start : part.stop]) for part in parts)
    return {leaf: bound for each in found for leaf, bound in each.items() if bound <= harmless}
