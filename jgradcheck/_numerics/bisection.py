"""Find the leaves or entries that cause some trouble, without measuring each of them."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np


def split(positions: range, ways: int) -> list[range]:
    """Up to `ways` consecutive parts of about equal length."""
    count = min(ways, len(positions))
    ends = (len(positions) * k // count for k in range(count + 1))
    return [positions[start:stop] for start, stop in pairwise(ends)]


def bisect(positions: range, score: Callable[[range], float], ways: int = 2) -> Iterator[range]:
    """The smallest parts of `positions` that still show the trouble, the highest scores first.

    A negative score clears a part, and nothing inside it is measured. A part is yielded when it is
    a single position, or when all of its own parts are cleared, so that the trouble needs several
    positions at once. Parts are measured only as results are asked for, so the first one takes
    about `ways * log(len(positions))` scores.
    """
    parts = split(positions, ways) if len(positions) > 1 else []
    scores = {part: np.nan_to_num(score(part), nan=np.inf) for part in parts}
    suspects = sorted((part for part in parts if scores[part] >= 0), key=lambda p: -scores[p])
    if not suspects:
        yield positions
    for part in suspects:
        yield from bisect(part, score, ways)


def largest_share(size: int, gap: Callable[[range], float], least: float = 0.0) -> int | None:
    """The position that holds most of a signed `gap`, which is a sum over the positions.

    One wrong entry keeps its gap as the range around it shrinks, while rounding that is spread over
    all entries fades away. So the result is None once no part has a gap of `least`.
    """
    # With running totals, the second half of each range follows from the first by subtraction.
    total_before = {0: 0.0}

    def score(part: range) -> float:
        if part.stop not in total_before:
            total_before[part.stop] = total_before[part.start] + gap(part)
        return abs(total_before[part.stop] - total_before[part.start]) - least

    score(range(size))
    found = next(bisect(range(size), score))
    return found.start if len(found) == 1 else None
