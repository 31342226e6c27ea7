"""The probes that one comparison rests on, and how their number and steps grow with the effort."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jgradcheck._judge.differences import Differences, Effort, Kind
from jgradcheck._measure.group import Group
from jgradcheck._measure.probe import Reading
from jgradcheck._numerics.comparison import Comparison, averaged, pooled

# With four directions of a kind, the chance that all miss nine tenths of an error is 1 in 5,000.
_DIRECTIONS_OF_A_KIND = 4


class Survey(ABC):
    """A group along a few directions. A subclass says how the outputs are reduced to one number.

    `OutputSurvey` finds each output's slope and then sums those. It is sharper, and makes the final
    measurement of a leaf alone. `SumSurvey` sums the outputs first, so its cost does not grow with
    their number. It screens many leaves at once.

    Attributes:
        kinds: The directions that it starts with.
        readings: One for each direction that has been measured at the present effort.
    """

    repeated_kinds: Sequence[Kind]  # Those that `Effort.MORE_DIRECTIONS` adds to.

    def __init__(self, group: Group, kinds: Sequence[Kind]) -> None:
        self.group, self.kinds, self.effort = group, kinds, Effort.QUICK
        self.readings: list[Reading] = []

    @abstractmethod
    def _read(self, kind: Kind, index: int) -> Reading:
        """Measure one direction, with the present effort."""

    def measure(self, effort: Effort) -> Differences:
        """More directions are added to the readings that there are. Other efforts start anew."""
        # In narrow arithmetic the quick steps are all the steps.
        free = Effort.QUICK if self.group.in_float64 else Effort.ALL_STEPS
        added, self.effort = effort & ~self.effort, effort
        if added not in free | Effort.MORE_DIRECTIONS or not self.readings:
            self.group = replace(self.group, careful=Effort.MEASURED_NOISE in effort)
            self.readings = []
            self._start()
        if Effort.MORE_DIRECTIONS in effort:
            self._add_directions()
        return self.differences()

    def _start(self) -> None:
        self.readings += [self._read(kind, 0) for kind in self.kinds]

    def _add_directions(self) -> None:
        for kind in self.repeated_kinds:
            indices = range(len(self._of_kind(kind)), _DIRECTIONS_OF_A_KIND)
            self.readings += [self._read(kind, index) for index in indices]

    def _of_kind(self, kind: Kind) -> list[Reading]:
        return [reading for reading in self.readings if reading.probe.kind is kind]

    def _steps(self, quick: np.ndarray) -> np.ndarray:
        steps = self.group.all_steps
        if Effort.ALL_STEPS in self.effort:
            return steps
        return steps[steps >= quick[-1]] if Effort.COARSE_STEPS in self.effort else quick

    def _comparison(self, reading: Reading) -> Comparison:
        """What the judge sees of one reading."""
        return reading.comparison

    def differences(self) -> Differences:
        comparisons = {}
        for kind in dict.fromkeys(reading.probe.kind for reading in self.readings):
            combine = averaged if kind is Kind.ALIGNED else pooled
            comparisons[kind] = combine(list(map(self._comparison, self._of_kind(kind))))
        return Differences(comparisons, self.group.tolerance, self.effort, self.group.in_float64)

    def widest(self, among: Sequence[Reading]) -> tuple[Reading, Comparison]:
        """The reading whose gap is the largest multiple of what is allowed to its kind."""
        kinds, relative = self.differences().comparisons, self.group.tolerance.relative
        pairs = [(r, replace(r.comparison, size=kinds[r.probe.kind].size)) for r in among]
        return max(pairs, key=lambda pair: pair[1].excess(relative))
