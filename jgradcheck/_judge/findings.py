"""What the judge can conclude: its reasons, a finding about one leaf, and the decision."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from jgradcheck._judge.evidence import Effort, Need, Route
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._report.results import Verdict


class Agreement(Enum):
    """Why a leaf passes. All but the first are the named reasons, which the report prints."""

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
    SLIGHTLY_OFF = auto()  # In the grey band, where something other than a constant causes it.
    NON_FINITE = auto()
    WRONG_RULE = auto()
    MISSES_SLOPE = auto()  # That of a solver, or of a rule's function, which moves in tiny steps.
    LOST_IN_DTYPE = auto()
    IMPRECISE_RULE = auto()
    OVER_MAX_ROUNDING = auto()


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
    GREY_GAP = auto()
    LOOSE_SOLVER = auto()
    SAMPLER = auto()
    GAUGE = auto()  # A rule is wrong alone, but only in a way that the function cancels.
    STAIRCASE = auto()
    VALUE_OVERFLOWS = auto()
    FLAT_IN_DTYPE = auto()
    ROUNDING_UNKNOWN = auto()


class Together(Enum):
    """What one direction shows about a set of leaves. For all but the first, the set is split."""

    AGREES = auto()
    DIFFERS = auto()
    CONSTANTS_MAY_DIFFER = auto()
    BLURRED = auto()
    ROUGH = auto()


Reason = Agreement | Fault | Doubt

GAPS = (Fault.DISAGREES, Fault.SLIGHTLY_OFF)
LOSSES = (Fault.LOST_IN_DTYPE, Fault.IMPRECISE_RULE, Fault.OVER_MAX_ROUNDING)

_NOT_COMPARED = Comparison(math.nan, math.nan, math.nan, math.nan)


@dataclass(frozen=True)
class Finding:
    """What the evidence shows so far. An agreement is no pass until `_pass` has seen it."""

    reason: Reason
    error: float = math.nan
    sensitivity: float = math.inf
    rounding: float = math.nan
    route: Route = Route.OWN
    effort: Effort = Effort.QUICK
    basis: Need | None = None  # The measurement that shows it, where an explanation starts.
    gap: Comparison = _NOT_COMPARED  # The worst comparison in that measurement.
    failing_rtol: float | None = None  # Set if a gap inside the tolerance is real.

    def because(self, reason: Reason) -> "Finding":
        return replace(self, reason=reason)


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    finding: Finding
