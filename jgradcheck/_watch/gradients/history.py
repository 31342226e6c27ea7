"""What is kept of the executions of one place that takes a gradient. This bounds the memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jgradcheck._watch import limits
from jgradcheck._watch.executions import is_sampled
from jgradcheck._watch.gradients.loss import Loss
from jgradcheck._watch.gradients.tap import Summary

_MIN_LOSS_SCALE = 2  # A scalar under this has not been scaling anything up.


@dataclass(eq=False)
class Execution:
    """One execution of a gradient.

    Attributes:
        shards: The loss's inputs on the host, for each device that handed them over.
        lowest: The least value that each scalar input has had at a later execution, by its path.
        lowered_at: The first later step at which one of those was smaller than it is here.
        scale: The path of the loss scale, once that is known to be why the gradient overflowed.
    """

    loss: Loss
    test: str
    step: int
    summary: Summary
    shards: dict[int, list[np.ndarray]] = field(default_factory=dict)
    lowest: dict[str, float] = field(default_factory=dict)
    lowered_at: int = 0
    scale: str = ""

    @property
    def scalars(self) -> dict[str, float]:
        paths = (self.loss.paths[k] for k in self.loss.scalars)
        return dict(zip(paths, self.summary.scalars, strict=True))

    @property
    def leaves(self) -> list[str]:
        """The paths of the leaves whose gradient was not finite."""
        return [self.loss.paths[self.loss.differentiated[k]] for k in self.summary.non_finite]

    @property
    def has_spoilt_weights(self) -> bool:
        inputs = (zip(self.loss.positions, shard, strict=True) for shard in self.shards.values())
        weights = (x for pairs in inputs for k, x in pairs if k in self.loss.differentiated)
        return not all(np.isfinite(x).all() for x in weights)

    def add_shard(self, device: int, inputs: list[np.ndarray]) -> None:
        """An array that is the same on an earlier device, as the weights are, is kept once."""
        if self.shards:
            pairs = zip(next(iter(self.shards.values())), inputs, strict=True)
            inputs = [old if old.tobytes() == new.tobytes() else new for old, new in pairs]
        self.shards[device] = inputs

    def note_later(self, later: "Execution") -> None:
        own = self.scalars
        for path, value in later.scalars.items():
            self.lowest[path] = min(value, self.lowest.get(path, value))
            if not self.lowered_at and value < own.get(path, value):
                self.lowered_at = later.step


@dataclass
class History:
    """The executions of one place.

    Attributes:
        announce: Tells the user of a gradient that is not finite.
        calls: How often Python took the gradient here.
        samples: Executions with a finite gradient.
        non_finite: The first execution whose gradient was not finite with a NaN among its inputs,
            and the first without one.
        suspects: Further such executions, which may be the overflow of a loss scale.
        overflows: The steps at which that was so, and the scale then came down.
        patience: The most executions that it took to come down.
        unexamined: How many suspects found no room.
        trouble: Why the arguments could not be recorded.
    """

    call_site: str
    test: str
    announce: Callable[[Execution, bool], None]
    calls: int = 0
    executions: int = 0
    samples: list[Execution] = field(default_factory=list)
    non_finite: dict[bool, Execution] = field(default_factory=dict)
    suspects: list[Execution] = field(default_factory=list)
    overflows: list[int] = field(default_factory=list)
    patience: int = 1
    unexamined: int = 0
    trouble: str = ""
    limits_met: set[str] = field(default_factory=set)
    scales: set[str] = field(default_factory=set)
    steps: Counter[int] = field(default_factory=Counter)
    _test_of_steps: str = ""
    _owes_sample: bool = False
    _has_announced_suspect: bool = False

    def hear(self, loss: Loss, test: str, summary: Summary) -> Execution | None:
        """Count an execution on one device. Returns it if its inputs are wanted."""
        if test != self._test_of_steps:
            self.steps, self._test_of_steps = Counter(), test
        self.steps[summary.device] += 1
        execution = Execution(loss, test, self.steps[summary.device], summary)
        if summary.device == 0:
            self.executions += 1
            self._owes_sample |= is_sampled(execution.step)
        for suspect in self.suspects:
            if suspect.test == test and suspect.step < execution.step:
                suspect.note_later(execution)
        if summary.non_finite:
            return self._hear_non_finite(execution)
        if summary.device == 0 and self._owes_sample:
            self._owes_sample = False
            return self._add_sample(execution)
        return None

    def _add_sample(self, execution: Execution) -> Execution | None:
        signatures = {sample.loss.signature for sample in self.samples}
        if execution.loss.signature not in signatures and len(signatures) >= limits.SIGNATURES:
            self.limits_met.add(f"Only {limits.SIGNATURES} sets of shapes and dtypes were checked.")
            return None
        while len(self.samples) >= _room_for(execution.loss, limits.GRADIENT_SAMPLES):
            del self.samples[1]  # The first step and the latest ones differ most.
        self.samples.append(execution)
        return execution

    def _hear_non_finite(self, execution: Execution) -> Execution | None:
        for kept in (*self.non_finite.values(), *self.suspects):
            if (kept.test, kept.step) == (execution.test, execution.step):
                return kept  # It is the same step, on another device.
        if self._has_one_like(execution):
            return None
        scalars = execution.scalars.items()
        if not any(x >= _MIN_LOSS_SCALE or path in self.scales for path, x in scalars):
            self.confirm(execution)
            return execution
        if not self._has_announced_suspect:
            self._has_announced_suspect = True
            self.announce(execution, True)
        if len(self.suspects) >= _room_for(execution.loss, limits.OVERFLOW_SUSPECTS):
            self.unexamined += 1
            return None
        self.suspects.append(execution)
        return execution

    def confirm(self, execution: Execution) -> None:
        """Take an execution for a real fault, and not for the overflow of a loss scale."""
        if execution in self.suspects:
            self.suspects.remove(execution)
        kept = self.non_finite.get(False)
        is_earlier = kept and kept.test == execution.test and kept.step > execution.step
        if is_earlier or not self._has_one_like(execution):
            self.non_finite[execution.summary.has_nan_input] = execution
            self.announce(execution, False)

    def _has_one_like(self, execution: Execution) -> bool:
        """After a NaN that the loss itself made, those in the weights are only its consequence."""
        return False in self.non_finite or execution.summary.has_nan_input in self.non_finite


def _room_for(loss: Loss, least: int) -> int:
    """How many copies of a loss's inputs to keep. Small ones cost little, so we keep more."""
    fitting = limits.SMALL_COPIES_BYTES // max(loss.size, 1)
    return max(least, min(fitting, limits.MOST_SMALL_COPIES))
