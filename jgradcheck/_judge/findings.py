"""What the judge can conclude: its reasons, a finding about one leaf, and the decision."""

import math
from dataclasses import dataclass, fields, replace
from enum import Enum, auto
from typing import Self

from jgradcheck._judge.differences import Differences, Location
from jgradcheck._judge.evidence import PrecisionEvidence, SlopeEvidence
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._report.results import Verdict


class Agreement(Enum):
    """Why a leaf passes. The report states every reason but the first."""

    MEASURED = auto()
    EMPTY = auto()
    ZERO_GRADIENT = auto()
    STATIONARY_POINT = auto()
    ROUNDED_CONSTANTS = auto()
    IN_PARTS = auto()


class Fault(Enum):
    """Why a leaf fails."""

    REFERENCE_DIFFERS = auto()
    FORWARD_DIFFERS = auto()
    DISAGREES = auto()
    SLIGHTLY_OFF = auto()  # A small gap, which rounded constants were shown not to cause.
    NON_FINITE = auto()
    WRONG_RULE = auto()
    MISSES_SLOPE = auto()  # That of a solver, or of a rule's function, which moves in tiny steps.
    LOST_IN_DTYPE = auto()
    IMPRECISE_RULE = auto()
    OVER_MAX_ROUNDING = auto()
    BIASED = auto()


class Doubt(Enum):
    """Why a leaf is inconclusive."""

    SKIPPED = auto()
    INPUT_OVERFLOWS = auto()
    NOT_REPEATABLE = auto()
    KINK = auto()
    JUMP = auto()
    UNDEFINED = auto()
    TOO_FAST = auto()
    UNRESOLVED = auto()
    SMALL_GAP = auto()
    LOOSE_SOLVER = auto()
    STARTING_GUESS = auto()  # A rule gives it no gradient, and the solver all but forgets it.
    SAMPLER = auto()
    CANCELS_IN_USE = auto()  # A rule is wrong alone, but only in a way that the function cancels.
    OPERAND_AT_REST = auto()  # A primitive is wrong alone, in an operand that does not move.
    STAIRCASE = auto()
    GUARD = auto()  # The point is in a narrow band with another slope than the function around it.
    VALUE_OVERFLOWS = auto()
    FLAT_IN_DTYPE = auto()
    ROUNDING_UNKNOWN = auto()
    TOO_FEW_DRAWS = auto()
    HEAVY_TAIL = auto()
    RARE_EVENT = auto()  # No draw has jumped, though the leaf can make one do so.
    UNCONFIRMED_BIAS = auto()


Reason = Agreement | Fault | Doubt

# The faults in which the formula is wrong, and those in which only its rounding is.
GAPS = (Fault.DISAGREES, Fault.SLIGHTLY_OFF)
LOSSES = (Fault.LOST_IN_DTYPE, Fault.IMPRECISE_RULE, Fault.OVER_MAX_ROUNDING)


@dataclass(frozen=True)
class Finding:
    """What the evidence shows so far. An agreement is not yet a pass: see `verdict.judge`."""

    reason: Reason
    error: float = math.nan
    sensitivity: float = math.inf
    rounding: float = math.nan
    failing_rtol: float | None = None  # Set if there is a real gap inside the tolerance.
    by_cancellation: bool = False  # The gap is the rounding of the derivative, even in float64.

    def because(self, reason: Reason) -> Self:
        return replace(self, reason=reason)

    def without_measurements(self) -> "Finding":
        """A copy that keeps no array alive."""
        return Finding(**{field.name: getattr(self, field.name) for field in fields(Finding)})


@dataclass(frozen=True, kw_only=True)
class SlopeFinding(Finding):
    """A finding from finite differences, with the measurements that later stages follow up."""

    at_precision: PrecisionEvidence
    slopes: SlopeEvidence
    differences: Differences
    comparison: Comparison  # The worst one: along a direction, or for a single entry.
    location: Location | None = None  # Set where a single entry shows the trouble.

    def locate(self) -> Location:
        return self.location or self.slopes.location()

    def as_zero_gradient(self) -> Self:
        return replace(self, reason=Agreement.ZERO_GRADIENT, error=0.0, sensitivity=math.inf)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    finding: Finding
