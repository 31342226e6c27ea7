"""The state that the parts of one search share, and their way to run a full check."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jgradcheck._explore.against_plain import ComparingScreen
from jgradcheck._explore.clock import Clock
from jgradcheck._explore.float64 import is_emulated
from jgradcheck._explore.plan import Plan
from jgradcheck._explore.policy import is_find
from jgradcheck._explore.raising import raising_find
from jgradcheck._explore.reach import seconds_to_screen
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.space import Point, Space
from jgradcheck._explore.subject import SearchSubject
from jgradcheck._explore.trial import Find, Trial
from jgradcheck._judge.verdict import overall
from jgradcheck._options import SearchOptions
from jgradcheck._program.analyses.indices import indexes_out_of_range
from jgradcheck._report.results import Search, Verdict
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter


class Searcher:
    """One search around an example.

    Attributes:
        screens: One for each mode, once `start` has made them.
        sound: A point where the judge has passed the gradient, once one is known.
        raised: The first place where a rule raised an error. It is reported only if nothing else
            is found, since a gradient that is silently wrong is the worse fault.
        notes: Sentences on the limits of the search, for the report if nothing is found.
        points, shapes, contexts, skipped, unreached: What `Search` will report.
    """

    def __init__(self, space: Space, search: SearchOptions, meter: Meter, *, passed: bool) -> None:
        self.vary, self.meter, self.notes = search.vary, meter, list[str]()
        self.points, self.shapes, self.contexts, self.skipped = 1, 0, 0, int(not passed)
        self.unreached: Sequence[str] = ()
        # Processes that share a computation must all take the same steps, and their clocks differ.
        self.clock = Clock(search.timeout if jax.process_count() == 1 else math.inf)
        self.checks, self._made = Meter(on_count=self.clock.require), list[Screen]()
        self.space, self._search, self._passed = space, search, passed
        self.screens: list[Screen] = []
        self.sound: Point | None = None
        self.raised: Find | None = None

    def start(self) -> None:
        """Make the plan and compile the screens. If that is out of reach, there are no screens."""
        self.clock.require()
        first = self._traceable(self.space)
        self.space = first.space
        self.sound = self.space.example if self._passed else None
        if (seconds := seconds_to_screen(first)) > self._search.timeout:
            self.clock.leave_out(
                f"the search itself, as a program of this size takes about {seconds:.2g} s to "
                "compile, which is more than `timeout`"
            )
            return
        self.clock.require(seconds)
        self.trip_limit = max(filter(None, (s.trip_limit() for s in first.sides)), default=None)
        plans = (Plan.of(side, self.trip_limit, self._search.budget) for side in first.sides)
        self.plan = min(plans, key=lambda plan: plan.points)
        modes = self.space.options.modes
        subjects = [first, *(SearchSubject(self.space, mode) for mode in modes[1:])]
        screens = [self.screen(subject, self.plan.batch) for subject in subjects]
        # Emulated float64 lacks some operations. Anywhere else, an error here is not expected.
        expected = () if is_emulated() else (Exception,)
        with Attempt("screen the example in emulated float64", unless=expected) as attempt:
            for screen in screens:
                screen.leave_out_masked()
        if attempt.error is not None:
            self.clock.leave_out(
                "the search itself, as this backend cannot run the function in float64 (add `cpu` "
                "to JAX_PLATFORMS)"
            )
            return
        self.screens = screens
        self.meter.expect(self.plan.work(self.vary) * len(subjects))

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
        settings = subject, batch, self.trip_limit, self.clock
        plain = [self.screen(side, batch) for side in subject.sides[1:]]
        self._made.append(ComparingScreen(plain[0], *settings) if plain else Screen(*settings))
        return self._made[-1]

    def trial(self, args: tuple[Any, ...]) -> Trial:
        return Trial.at(self.space, args)

    def verdict(self, trial: Trial) -> Verdict:
        """Run a full check. An exception is inconclusive, and so is a failure that is no find."""
        self.clock.require()
        with Attempt("check the function at a candidate") as attempt:
            decisions = trial.decisions(self.checks)
        if attempt.error is not None:  # The function refuses this point, shape or context.
            return Verdict.INCONCLUSIVE
        if is_find(decisions, rounding_counts=trial.rounding_counts):
            return Verdict.FAIL
        verdict = overall(decision.verdict for decision in decisions)
        return verdict if verdict is Verdict.PASS else Verdict.INCONCLUSIVE

    def confirms(self, trial: Trial) -> bool:
        return self.verdict(trial) is Verdict.FAIL

    def raising(self, trial: Trial, summary: str) -> Find | None:
        """A find if the trial's function runs, and its derivative raises an error."""
        if trial.options.grad is not None:  # A step may refuse a batch that it cannot split evenly.
            return None
        self.clock.require()
        return raising_find(trial, summary, self.trip_limit)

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
        return self.checks.evaluations + sum(screen.evaluations for screen in self._made)

    def record(self) -> Search:
        return Search(
            points=self.points,
            shapes=self.shapes,
            contexts=self.contexts,
            skipped=self.skipped,
            unreached=tuple(self.unreached),
            left_out=tuple(self.clock.left_out),
            cut_short=self.clock.cut_short,
            against_reference=self.space.plain_version is not None,
        )
