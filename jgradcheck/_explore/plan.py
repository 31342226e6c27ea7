"""How much a search tries. Limits count work and not time, so that a seed replays a search."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jgradcheck._explore.readings import EVALUATIONS_PER_POINT
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._program.analyses.cost import footprint
from jgradcheck._program.core.control_flow import known_trips
from jgradcheck._program.core.features import is_batchable
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import sites

# A new shape or context has to be compiled, which takes as long as screening this many points.
POINTS_PER_COMPILATION = 256
_USUAL_POINTS = 4096
# Enough to put each kind of value into the whole of a leaf, and into some parts of it.
_FEWEST_POINTS = 64
# Each leaf gets two points with zeros, and those may take up half of the budget.
_POINTS_PER_LEAF = 4
# A function with callbacks cannot be batched, and each point takes milliseconds.
_UNBATCHED_POINTS = 384
# A function that cannot be traced runs step by step, and each point takes tens of milliseconds.
_UNTRACED_POINTS = 96
# The array entries that screening may compute in all, which takes a few seconds on a CPU.
_SCREEN_ENTRIES = 2**31
_BATCH_ENTRIES = 2**20
_LARGEST_BATCH = 256
# A run of the kernel cannot be interrupted. Even if all its loops run to their limit, it should
# compute no more entries than this, which takes a second or two.
_MAX_ENTRIES_IN_LOOPS = 2**29
_FEWEST_COMPILED = 4
# The points are made in about this many chunks, each with one kind of value. That is enough to
# put every kind into every part of a leaf several times.
_CHUNKS = 512
# Solving for the thresholds along one line takes about as long as screening this many points.
_POINTS_PER_LINE = 128


@dataclass(frozen=True)
class Plan:
    """The most of each thing that a search tries.

    Attributes:
        points: The points to screen.
        zeros: How many of those may go to a zero in one leaf after another.
        shapes: The other shapes to screen.
        confirmations: The suspicious points that get a full check.
        batch: The points in one run of the kernel.
        chunk: The points that are made together, with one kind of value.
        lines: The lines along which thresholds are solved for, in each of two rounds.
    """

    points: int
    zeros: int
    shapes: int
    confirmations: int
    batch: int
    chunk: int
    lines: int

    @staticmethod
    def of(subject: SearchSubject, trip_limit: int | None, budget: int | None) -> "Plan":
        entries = sum(x.size for x in subject.space.example)
        affordable, largest_batch = _UNTRACED_POINTS, _LARGEST_BATCH
        if subject.traces is not None:
            program = subject.traces.derivative
            entries = max(entries, footprint(program)[0])
            # In a batch, a loop runs as long as its slowest point's.
            each = EVALUATIONS_PER_POINT * (1 + sum(footprint(program))) * (trip_limit or 1) ** 0.5
            most = _USUAL_POINTS if is_batchable(program) else _UNBATCHED_POINTS
            affordable = min(int(_SCREEN_ENTRIES / each), most)
            worst = EVALUATIONS_PER_POINT * _most_entries(program, trip_limit or 0)
            largest_batch = min(max(_MAX_ENTRIES_IN_LOOPS // (1 + worst), 1), _LARGEST_BATCH)
        points = budget or max(
            affordable, _FEWEST_POINTS, _POINTS_PER_LEAF * len(subject.space.slots)
        )
        # Large arrays make each point more expensive, but not the compilation. So we try fewer
        # shapes only for a program so large that even the fewest points exceed the budget.
        effort = budget or (_USUAL_POINTS if affordable >= _FEWEST_POINTS else 0)
        compiled = max(effort // POINTS_PER_COMPILATION, _FEWEST_COMPILED)
        batch = min(max(_BATCH_ENTRIES // max(entries, 1), 1), largest_batch, points)
        batch = 1 << (batch.bit_length() - 1)
        return Plan(
            points=points,
            zeros=points // 2,
            shapes=compiled,
            confirmations=compiled,
            batch=batch,
            chunk=min(max(points // _CHUNKS, 1), batch),
            lines=max(min(points, _USUAL_POINTS) // _POINTS_PER_LINE, 2),
        )

    def work(self, vary: Sequence[str]) -> int:
        """The total work for the progress bar, in units of one screened point."""
        points = self.points * bool({"values", "integers"} & set(vary))
        return points + POINTS_PER_COMPILATION * (
            self.shapes * ("shapes" in vary) + _FEWEST_COMPILED * ("contexts" in vary)
        )


def _most_entries(program: Program, trip_limit: int) -> int:
    """The entries that `while` loops compute if each runs to the limit. Nested loops multiply."""
    total = 0
    for site in sites(program.jaxpr):
        around = list(site.ancestors())
        if any(up.name == "while" for up in around):
            trips = (trip_limit if up.name == "while" else known_trips(up.eqn) for up in around)
            total += math.prod(trips) * sum(getattr(v.aval, "size", 0) for v in site.eqn.outvars)
    return total
