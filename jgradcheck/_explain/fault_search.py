"""Compare parts of a leaf that is known to be wrong, to find the fault's extent and pattern."""

from functools import cached_property

import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._measure.probe import Probe
from jgradcheck._measure.search import EntrySearch
from jgradcheck._numerics.arrays import only
from jgradcheck._numerics.comparison import Comparison

# A wrong part's error is under this share of the whole's only by an unlikely cancellation.
_MIN_SHARE_OF_ERROR = 1 / 16


class FaultSearch(EntrySearch):
    """Compares the claimed slope with differences, along any vector through the leaf."""

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.group.evaluator.seed, 6, self.group.leaf])

    def claimed(self, vector: np.ndarray, weights: np.ndarray) -> float:
        return Probe.along(self.group, vector, weights).total.slope

    def redrawn(self) -> np.ndarray:
        """Another random direction, on the same scale."""
        key = self.rng.integers(2**32, dtype=np.uint32)
        return leafwise.drawn(np, self.direction, key, 0.0, 0.0, 1.0, None)

    def compare(self, vector: np.ndarray) -> Comparison:
        probe = Probe.along(self.group, vector, self.weights)
        if self._one_step:
            return self._reading.at_one_step(probe)
        return probe.measure(self._reading.best_steps).comparison

    def wrong_position(self) -> int | None:
        """A position that holds much of the gap.

        Most faults spread over the whole leaf. Then the largest term has as much of the gap as any,
        and trying it first saves a bisection, which takes long in a large leaf.
        """
        evaluator = self.group.evaluator
        if evaluator.large and evaluator.reverse:
            terms = evaluator.terms(self.group.leaf, self.direction, self.weights)
            largest = int(np.argmax(np.abs(terms)))
            found = self.compare(only(self.direction, largest))
            if self.is_wrong(found) and found.error >= self.whole.error / 2:
                return largest
        return self.widest_gap()

    def is_wrong(self, part: Comparison) -> bool:
        """Whether a part shares in the gap of a leaf that is known to be wrong."""
        # An error near the tolerance is below it in many entries, which are no less wrong.
        least = min(_MIN_SHARE_OF_ERROR * self.whole.error, self.group.tolerance.relative)
        return part.exceeds(least)
