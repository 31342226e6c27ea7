"""What the study of one leaf found, before blame settles the doubtful cases."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from jgradcheck._report.results import Cause

if TYPE_CHECKING:
    from jgradcheck._study.bench import Bench


class Outcome(Enum):
    AGREES = auto()
    GREY = auto()  # A gap that rounded constants or a solver's tolerance might explain.
    DISAGREES = auto()
    UNRESOLVED = auto()  # The error bars are too wide to say.
    ROUGH = auto()  # There is no derivative.


@dataclass(frozen=True)
class Evidence:
    """Where the trouble showed, for the diagnosis to start from.

    Attributes:
        direction: Over the leaf's entries.
        weights: Over the outputs.
        entry: The position in the leaf, if it is known already.
        output: The position among the outputs, if it is known already.
        under_test: Whose autodiff to quote, if not the bench that took the differences.
        errors: Each entry's relative error, zero for the sound ones, if all are known.
    """

    direction: np.ndarray
    weights: np.ndarray
    entry: int | None = None
    output: int | None = None
    under_test: "Bench | None" = None
    errors: np.ndarray | None = None


@dataclass(frozen=True)
class Finding:
    """
    Attributes:
        signal: The size of the weighted slope on the relative scale.
        bar: Its error bar.
        zero: Whether the gradient is zero, or nothing but rounding.
        excused: Whether a grey gap is small beside the curvature, as near a stationary point.
        facts: Fields of the leaf's result that are known already.
    """

    outcome: Outcome
    error: float = np.nan
    sensitivity: float = np.inf
    cause: Cause | None = None
    signal: float = 0.0
    bar: float = 0.0
    zero: bool = False
    excused: bool = False
    curve: tuple[tuple[float, float], ...] = ()
    bench: "Bench | None" = None
    evidence: Evidence | None = None
    facts: dict = field(default_factory=dict)

    @property
    def mismatch(self) -> bool:
        return self.outcome in (Outcome.GREY, Outcome.DISAGREES)
