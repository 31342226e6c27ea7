"""The running mean, spread and tail of a sample that arrives in batches."""

import math
from dataclasses import dataclass, field

import numpy as np

# The tail is judged by this many of the largest values. The estimate is then good to about 9%.
_TAIL_SIZE = 128


@dataclass
class Moments:
    """What is kept of a sample of numbers.

    Attributes:
        squares: The sum of the squared distances from the mean.
        tail: The largest absolute values, in rising order.
    """

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    tail: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def add(self, values: np.ndarray) -> None:
        """Chan's update, which does not lose a small spread beside a large mean."""
        if not values.size:
            return
        mean, count = float(values.mean()), self.count + values.size
        between = (mean - self.mean) ** 2 * self.count * values.size / count
        self.squares += float(np.square(values - mean).sum()) + between
        self.mean += (mean - self.mean) * values.size / count
        sizes = np.concatenate([self.tail, np.abs(values)])
        start = max(sizes.size - _TAIL_SIZE - 1, 0)
        self.count, self.tail = count, np.sort(np.partition(sizes, start)[start:])

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1))

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.deviation)

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return self.deviation / math.sqrt(self.count) if self.count > 1 else math.inf

    @property
    def largest(self) -> float:
        return float(self.tail[-1]) if self.tail.size else 0.0

    def tail_index(self, floor: float = 0.0) -> float:
        """Hill's estimate of k, if the chance of a value over x falls as x^(-1/k).

        The variance is finite for k under 1/2, and the mean for k under 1. A rare event also gives
        a large k, until it has come up about a hundred times. Values under `floor` count as that.
        """
        if self.tail.size <= _TAIL_SIZE:
            return math.inf
        tail = np.maximum(self.tail, max(floor, np.finfo(float).tiny))
        return float(np.mean(np.log(tail[1:]) - np.log(tail[0])))
