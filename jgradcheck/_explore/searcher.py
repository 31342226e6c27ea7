"""The state that the parts of one search share, and their way to run a full check."""

from collections.abc import Sequence
from typing import Any

from jgradcheck._explore.plan import Plan
from jgradcheck._explore.policy import is_find
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.space import Point, Space
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._explore.trial import Trial
from jgradcheck._judge.verdict import overall
from jgradcheck._options import SearchOptions
from jgradcheck._program.analyses.indices import indexes_out_of_range
from jgradcheck._report.results import Search, Verdict
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter


class Searcher:
    """One search around an example whose own check did not fail.

    Attributes:
        screens: One for each mode.
        sound: A point where the judge has passed the gradient, once one is known.
        notes: Sentences on the limits of the search, for the report if nothing is found.
        points, shapes, contexts, skipped, unreached: What `Search` will report.
    """

    def __init__(self, space: Space, search: SearchOptions, meter: Meter, *, passed: bool) -> None:
        self.vary, self.meter, self.notes = search.vary, meter, list[str]()
        self.points, self.shapes, self.contexts, self.skipped = 1, 0, 0, int(not passed)
        self.unreached: Sequence[str] = ()
        self.left_out: dict[str, None] = {}
        self._checks, self._made = Meter(), list[Screen]()

        first = self._traceable(space)
        self.space = first.space
        self.sound: Point | None = self.space.example if passed else None
        self._trip_limit = first.trip_limit()
        self.plan = Plan.of(first, self._trip_limit, search.budget)
        subjects = [first, *(SearchSubject(self.space, mode) for mode in space.options.modes[1:])]
        self.screens = [self.screen(subject, self.plan.batch) for subject in subjects]
        for screen in self.screens:
            screen.leave_out_masked()
        meter.expect(self.plan.work(self.vary) * len(subjects))

    def _traceable(self, space: Space) -> SearchSubject:
        """The subject of the first mode. Integers are held fixed if it can be traced only so."""
        subject = SearchSubject(space, space.options.modes[0])
        if subject.traces is None and not all(slot.is_float for slot in space.slots):
            floats = SearchSubject(space.without_integers(), subject.mode)
            if floats.traces is not None:
                self.notes.append("The integer arrays were not varied: they cannot be traced.")
                return floats
        if subject.traces is None:
            self.notes.append(
                "The function cannot be traced, so the search could not aim at the thresholds of "
                "its comparisons."
            )
        return subject

    def screen(self, subject: SearchSubject, batch: int) -> Screen:
        """A new screen, whose evaluations count towards those of the search."""
        self._made.append(Screen(subject, batch, self._trip_limit))
        return self._made[-1]

    def leave_out(self, what: str) -> None:
        self.left_out[what] = None

    def trial(self, args: tuple[Any, ...]) -> Trial:
        return Trial(self.space.fn, args, self.space.options)

    def verdict(self, trial: Trial) -> Verdict:
        """Run a full check. An exception is inconclusive, and so is a failure that is no find."""
        with Attempt("check the function at a candidate") as attempt:
            decisions = trial.decisions(self._checks)
        if attempt.error is not None:  # The function refuses this point, shape or context.
            return Verdict.INCONCLUSIVE
        if is_find(decisions, rounding_counts=trial.rounding_counts):
            return Verdict.FAIL
        verdict = overall(decision.verdict for decision in decisions)
        return verdict if verdict is Verdict.PASS else Verdict.INCONCLUSIVE

    def confirms(self, trial: Trial) -> bool:
        return self.verdict(trial) is Verdict.FAIL

    def keeps_indices_in_range(self, trial: Trial) -> bool:
        """Whether the trial's shapes keep the function's own indices in range.

        JAX clamps an index such as that of `x[5]` when `x` gets shorter, and drops its gradient.
        That is no fault of the function, unless the example has such an index too.
        """
        new = trial.problem()
        if new.program is None or not indexes_out_of_range(new.program, new.xs):
            return True
        old = self.trial(self.space.args(self.space.example)).problem()
        return old.program is not None and indexes_out_of_range(old.program, old.xs)

    @property
    def evaluations(self) -> int:
        return self._checks.evaluations + sum(screen.evaluations for screen in self._made)

    def record(self) -> Search:
        return Search(
            points=self.points,
            shapes=self.shapes,
            contexts=self.contexts,
            skipped=self.skipped,
            unreached=tuple(self.unreached),
        )
