"""For a large input: which leaves have entries that the user's dtypes lose, found on the device.

All leaves share each run of the emulated gradient here. Only a leaf that rounding does not explain
is then brought to the host, by `Rounding`.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.evaluators import Evaluators
from jgradcheck._judge.thresholds import MIN_ERROR_OF_LOST_ENTRY, NOISE_SAFETY_FACTOR
from jgradcheck._numerics.dataflow import BFLOAT16, Dataflow
from jgradcheck._runtime.host import to_host

# Each opposite pair of these points flips about every branch that the real rounding can flip.
SAMPLES = 16
_SAMPLE_ROUNDINGS = 8  # How far the samples lie from the point, in unit roundoffs.


def sample_step(flow: Dataflow) -> float:
    """Even where a leaf meets an 8-bit float, the samples must stay near the point."""
    return _SAMPLE_ROUNDINGS * min(flow.working, BFLOAT16)


class LostEntries:
    """Compares the user's gradient with that of `exact`."""

    def __init__(self, evaluators: Evaluators, exact: Evaluator) -> None:
        self._evaluators, self._exact, self._own = evaluators, exact, evaluators.own
        self.has_any, self._unexplained = cache(self._has_any), cache(self._find_unexplained)

    def _gradients(self, leaf: int) -> Iterator[object]:
        return (side.at_point.derivatives[leaf] for side in (self._own, self._exact))

    def _has_any(self, leaf: int) -> bool:
        """False too for a leaf whose distance cannot be found on the device."""
        share, distance = MIN_ERROR_OF_LOST_ENTRY, self._exact.distance(leaf, self._own)
        if distance is None:
            return False
        gradients = self._gradients(leaf)
        return self._exact.leaves.has_entry_beyond(leaf, gradients, distance, share, share)

    def rounding_explains(self, leaf: int) -> bool:
        return leaf not in self._unexplained(sample_step(self._own.flows[leaf]))

    def _find_unexplained(self, step: float) -> set[int]:
        """Among the leaves with this sample step."""
        exact, emulation = self._exact, self._evaluators.rounded or self._exact
        alike = (leaf for leaf, flow in enumerate(self._own.flows) if sample_step(flow) == step)
        # For each leaf that is still in doubt: how far the samples so far have moved each entry.
        spreads = dict.fromkeys(filter(self.has_any, exact.in_order(alike)), np.float32(0))
        for point in exact.neighbours(step, SAMPLES):
            if not spreads:
                break
            sample = emulation.run(point).derivatives
            for leaf in list(spreads):
                gradients = *self._gradients(leaf), sample[leaf]
                entries = exact.leaves.xs[leaf], exact.leaves.scale_of_zero(leaf)
                limits = MIN_ERROR_OF_LOST_ENTRY, NOISE_SAFETY_FACTOR
                spreads[leaf], count = exact.leaves.apply(
                    leafwise.lost_beyond_spread, *gradients, spreads[leaf], *entries, *limits
                )
                if not to_host(count):
                    del spreads[leaf]
            del sample  # The next gradient may need its memory.
        return set(spreads)
