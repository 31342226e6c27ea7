"""An evaluator, with the measurements that all of its leaves share."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from jgradcheck._differences import directions
from jgradcheck._differences.evaluator import Derived, Evaluator
from jgradcheck._differences.vectors import to_host, to_vector
from jgradcheck._verdict.comparison import norm

# A tie of three is resolved the same way at eight random neighbours once in thousands of times.
NEIGHBOURS = 8
# Some dozens of units in float64's last place: it breaks ties, and leaves smooth slopes alone.
NUDGE = 2.0**-46
# A nudge moves a smooth gradient this much only if its condition number is in the millions.
_UNSTEADY = 2.0**-24
_KEPT_ENTRIES = 2**20  # The neighbours of a point this small are kept, not made again.


class Bench:
    """An evaluator, a seed, and a plain random cotangent such as a user's program would give."""

    def __init__(self, evaluator: Evaluator, seed: int, weights: np.ndarray) -> None:
        self.evaluator, self.seed, self.weights = evaluator, seed, weights
        self.reverse = evaluator.setting.mode == "rev"
        self._neighbours: dict[tuple[int, float], list] = {}

    def rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *purpose])

    def scale(self, leaf: int) -> np.ndarray:
        return directions.relative_scale(to_host(self.evaluator.setting.xs[leaf]))

    def plain_direction(self, leaf: int) -> np.ndarray:
        scale = self.scale(leaf)
        return scale * directions.signed(self.rng(0, leaf), scale.size)

    def run(self, point: list | None = None) -> Derived:
        """Autodiff with the plain seed of every leaf at once."""
        if self.reverse:
            return self.evaluator.pull(self.weights, point)
        leaves = range(len(self.evaluator.setting.xs))
        return self.evaluator.push({leaf: self.plain_direction(leaf) for leaf in leaves}, point)

    @cached_property
    def plain(self) -> Derived:
        return self.run()

    def derivative(self, leaf: int, point: list | None = None) -> np.ndarray:
        """One leaf's gradient, or the outputs' tangent, for the plain seed."""
        if self.reverse:
            return (self.run(point) if point else self.plain).gradient(leaf)
        tangent = self.evaluator.push({leaf: self.plain_direction(leaf)}, point).tangent()
        return np.where(self.weights != 0, tangent, 0.0)

    def neighbours(self, step: float, count: int = NEIGHBOURS) -> Iterator[list]:
        """Points a relative `step` away in every leaf, in opposite pairs.

        The first pair moves all entries the same way, which some kinks need in order to show.
        """
        xs = self.evaluator.setting.xs
        for k in range(count):
            point = self._neighbours.get((k, step)) or [
                self._nudged(leaf, k, step) for leaf in range(len(xs))
            ]
            if sum(x.size for x in xs) <= _KEPT_ENTRIES:
                self._neighbours[k, step] = point
            yield point

    def _nudged(self, leaf: int, k: int, step: float) -> object:
        scale = self.scale(leaf)
        direction = directions.signed(self.rng(1, leaf, k // 2), scale.size)
        moved = np.multiply(np.abs(direction) if k < 2 else direction, scale, dtype=np.float64)
        moved *= -step if k % 2 else step
        moved += to_vector(self.evaluator.setting.xs[leaf])
        return self.evaluator.placed(leaf, moved)

    @cached_property
    def unsteady(self) -> set[int]:
        """The leaves whose derivative changes abruptly next to the point.

        One-sided slopes miss a kink that is odd, like a median's, or that opens only when several
        entries move together. Autodiff itself shows those, in a few runs for all leaves.
        """
        paths = () if self.evaluator.setting.linear else self.evaluator.paths
        calm = {leaf for leaf, path in enumerate(paths) if path.piecewise}
        watched = set(calm)
        for point in self.neighbours(NUDGE) if calm and self.evaluator.widened else ():
            near = self.run(point)
            if self.reverse:
                calm = {i for i in calm if _close(near.gradient(i), self.plain.gradient(i))}
            elif not _close(near.tangent(), self.plain.tangent()):
                return watched
            del near, point
        return watched - calm


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    return norm(a - b) <= _UNSTEADY * norm(b)
