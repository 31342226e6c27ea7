"""How much a search tries. It is counted in work and not in time, so that a seed replays it."""

from collections.abc import Sequence
from dataclasses import dataclass

from jgradcheck._explore.readings import EVALUATIONS_PER_POINT
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._program.analyses.cost import footprint
from jgradcheck._program.core.features import is_batchable

POINTS_PER_COMPILATION = (
    256  # A shape or context has to be compiled, which takes as long as this many points.
)
_USUAL_POINTS = 4096
_FEWEST_POINTS = 64  # Each kind of value, in the whole of a leaf and in some parts of it.
_UNBATCHED_POINTS = 384  # With callbacks, each point takes milliseconds,
_UNTRACED_POINTS = 96  # and step by step, tens of them.
_SCREEN_ENTRIES = 2**31  # A few seconds' worth on a CPU.
_BATCH_ENTRIES = 2**20
_LARGEST_BATCH = 256
_FEWEST_COMPILED = 4
_ROUNDS = 512  # Of candidates of one kind. Several laps of all kinds and parts fit in that.
_POINTS_PER_LINE = 128  # Solving along a line takes about as long as screening these.


@dataclass(frozen=True)
class Plan:
    """The most of each thing that a search tries.

    Attributes:
        batch: The points in one run of the kernel.
        chunk: The points that are made together, with one kind of value.
        lines: Those along which thresholds are solved for, in each of two rounds.
    """

    points: int
    shapes: int
    confirmations: int
    batch: int
    chunk: int
    lines: int

    @staticmethod
    def of(subject: SearchSubject, trip_limit: int | None, budget: int | None) -> "Plan":
        entries = sum(x.size for x in subject.space.example)
        affordable = _UNTRACED_POINTS
        if subject.traces is not None:
            program = subject.traces.derivative
            entries = max(entries, footprint(program)[0])
            # In a batch, a loop runs as long as its slowest point's.
            each = EVALUATIONS_PER_POINT * (1 + sum(footprint(program))) * (trip_limit or 1) ** 0.5
            most = _USUAL_POINTS if is_batchable(program) else _UNBATCHED_POINTS
            affordable = min(int(_SCREEN_ENTRIES / each), most)
        points = budget or max(affordable, _FEWEST_POINTS)
        # What makes a point dear makes compiling no dearer, unless the program is large.
        effort = budget or (_USUAL_POINTS if affordable >= _FEWEST_POINTS else 0)
        compiled = max(effort // POINTS_PER_COMPILATION, _FEWEST_COMPILED)
        batch = min(max(_BATCH_ENTRIES // max(entries, 1), 1), _LARGEST_BATCH, points)
        batch = 1 << (batch.bit_length() - 1)
        return Plan(
            points=points,
            shapes=compiled,
            confirmations=compiled,
            batch=batch,
            chunk=min(max(points // _ROUNDS, 1), batch),
            lines=max(min(points, _USUAL_POINTS) // _POINTS_PER_LINE, 2),
        )

    def work(self, vary: Sequence[str]) -> int:
        """For the progress bar, in points."""
        points = self.points * bool({"values", "integers"} & set(vary))
        return points + POINTS_PER_COMPILATION * (
            self.shapes * ("shapes" in vary) + _FEWEST_COMPILED * ("contexts" in vary)
        )
