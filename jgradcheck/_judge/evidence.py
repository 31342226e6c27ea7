"""The measurements that the judge can ask for about one leaf. `_measure/` implements them.

A measurement is made only when the judge calls for it, so an ordinary pass pays for few of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from jgradcheck._judge.differences import Differences, Effort, EntryGap, Kind, Location
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.dataflow import Dataflow
from jgradcheck._report.results import Cause, Verdict


class Precision(Enum):
    """A way to evaluate the function and its derivative. The last two are variants of `WIDENED`."""

    OWN = auto()  # In the user's dtypes. This derivative is the one that the user gets.
    WIDENED = auto()  # The user's trace, with every float as float64.
    RETRACED = auto()  # Called anew with float64 inputs, so that its constants are exact too.
    AMPLIFIED = auto()  # Widened, with a leaf's tiny term scaled up where it joins a larger sum.
    OBSERVED = auto()  # Allowing for hidden rounding: a narrower dtype inside foreign code.


@dataclass(frozen=True)
class Facts:
    """What is known about a leaf before anything runs."""

    flow: Dataflow
    empty: bool = False
    traced: bool = True
    surrogate: bool = False  # Differences are taken on another function than the one under test.
    overflowed: bool = False  # An argument became infinite when JAX cast it from float64.
    # The derivative is judged as one rule, with no rules inside it to check alone. That holds for a
    # rule that is itself being checked alone, an edited copy, and a derivative that was supplied.
    judged_as_one_rule: bool = False


@dataclass(frozen=True)
class Roundoffs:
    """The unit roundoffs that remain at some precision."""

    values: float
    derivative: float
    constants: float


@dataclass(frozen=True)
class Mismatch:
    """The output entry at which two versions of the value differ most."""

    output: str
    found: float
    expected: float
    error: float
    position: int | None = None  # Among the floating-point outputs, if it is one of them.


@dataclass(frozen=True)
class Singularity:
    """Why a leaf has no derivative, and whether an entry that does have one is wrong."""

    cause: Cause
    location: Location
    wrong_entry: EntryGap | None = None
    non_finite_entry: bool = False


@dataclass(frozen=True)
class PlainSlope:
    """The slope along one direction by plain autodiff, which is without custom rules and stops."""

    change: float  # How far it is from the claimed slope.
    size: float  # The size of the claimed slope.
    complete: bool = True  # False if some rule had to stay, as one around a callback must.


@dataclass(frozen=True)
class PartResult:
    """The verdict on a part of the function, such as a rule that was checked alone."""

    verdict: Verdict
    error: float
    sensitivity: float


class ValueEvidence(Protocol):
    """Measurements at the point itself, which all leaves share."""

    finite_share: float  # The share of the outputs that are finite.

    @property
    def is_repeatable(self) -> bool:
        """Whether the function gives the same results each time that it runs."""

    @property
    def traces_alike(self) -> bool:
        """Whether a second trace gives the same values, as it does without host randomness."""

    @property
    def reference_mismatch(self) -> Mismatch | None:
        """Where the value differs from that of `compare`'s reference, beyond rounding."""

    @property
    def forward_mismatch(self) -> Mismatch | None:
        """Where the value that comes with the derivative differs from that of a plain call."""


class CoarseEvidence(Protocol):
    """The leaf along one direction, at `STAIRCASE_STEPS`."""

    gaps: Sequence[Comparison]  # One-sided differences: at each step, and then at each step back.

    def gaps_further_out(self) -> Sequence[float]:
        """On each side: the difference at the longest step, less the slope claimed out there."""

    def jump_at_edge(self) -> float:
        """How abruptly the gap appears as the step grows. Infinite if rounding hides that."""


class SlopeEvidence(Protocol):
    """Random directions through the leaf. The other methods follow up the last `differences`."""

    def differences(self, effort: Effort) -> Differences:
        """Compare the claimed derivative with finite differences along them."""

    def claims_zero(self) -> bool:
        """Whether the claimed derivative is zero, or nothing but rounding."""

    def location(self) -> Location:
        """The direction with the widest gap, or one whose claimed slope is not finite."""

    def error_by_step(self) -> tuple[tuple[float, float], ...]:
        """For the report's plot: each step, with the relative gap of its central difference."""

    def dominant_entry(self) -> EntryGap | None:
        """The entry that holds most of the gap, if one does."""

    def worst_entry(self) -> EntryGap | None:
        """An entry that is beyond the tolerance, after every entry has moved alone."""

    def singularity(self) -> Singularity:
        """For a leaf that is not differentiable: why, and what its other entries show."""

    def coarse_steps(self, kind: Kind) -> CoarseEvidence | None:
        """None if differences at `STAIRCASE_STEPS` show no gap."""


class RoundingEvidence(Protocol):
    """The gradient that the user really gets, against the same gradient in float64."""

    error: float  # Relative to the leaf's gradient. Infinite if the real one is not finite.
    value_overflows: bool

    @property
    def has_lost_entries(self) -> bool:
        """Whether some entry that matters is off by `MIN_ERROR_OF_LOST_ENTRY`."""

    def is_lost_beyond_rounding(self) -> bool:
        """Whether entries are lost that rounding would keep, given full range and wide sums."""

    def value_errors(self) -> Sequence[float]:
        """Along the gradient that is lost: the relative error of the value's change, by step."""

    def elasticity(self) -> float:
        """The outputs' relative change for a relative change of the leaf: small in a flat tail."""

    def plain_error(self) -> float | None:
        """The rounding error of plain autodiff in the user's dtypes. None if it cannot run."""

    def errors_nearby(self) -> Sequence[float]:
        """Typical errors nearby: the real gradient's, plain autodiff's, and rounding's alone."""

    def location(self) -> Location:
        """The worst entry."""


class PrecisionEvidence(Protocol):
    """The leaf at one `Precision`."""

    precision: Precision
    roundoffs: Roundoffs

    def same_values(self) -> bool:
        """Whether it gives the user's values, to within their rounding."""

    def same_derivative(self) -> bool:
        """Whether it gives the user's derivative, to within its rounding."""

    def slopes(self, *, long_steps: bool = False) -> SlopeEvidence:
        """For the leaf alone. With `long_steps`, entries smaller than 1 move as if they were 1."""

    def is_constant(self) -> bool:
        """Whether the outputs keep every bit, even when the leaf takes long steps."""

    def largest_effect(self) -> float:
        """The largest relative change of an output, when the leaf moves by half of its scale."""

    def slope_variation(self) -> float:
        """How far the claimed slope ranges over the longest staircase step, as a share of it."""

    def has_infinite_slope_elsewhere(self) -> bool:
        """Whether forward mode multiplies another leaf's infinite slope by its zero tangent."""

    def cancellation(self, at: Location) -> float:
        """How far float64's own rounding can move the claimed slope along a direction."""

    def rounding(self) -> RoundingEvidence:
        """How much of this derivative survives in the user's dtypes."""


class RuleEvidence(Protocol):
    """The custom rules and stops that the leaf's derivative passes through."""

    def plain_slope(self, at: Location) -> PlainSlope | None:
        """None if plain autodiff cannot run."""

    def checked_alone(self, *, irreplaceable: bool = False) -> Sequence[PartResult]:
        """All the rules, or only those that plain autodiff cannot replace, such as a kernel's."""

    def first_calls_alone(self) -> Sequence[PartResult]:
        """One call of each rule, as far as the first that fails."""

    def code_around(self) -> PartResult:
        """The function with its irreplaceable rules cut out."""


class AutodiffEvidence(SlopeEvidence, Protocol):
    """A supplied gradient against autodiff that has passed, entry by entry in float64.

    Its `differences` take no step. Only `dominant_entry`, the worst outlier, is measured anew.
    """

    def has_outlier(self) -> bool:
        """Whether some entry is further from autodiff's than rounded constants can explain."""


@dataclass(frozen=True)
class GroupResult:
    """What moving the leaf together with others showed."""

    at_precision: PrecisionEvidence
    slopes: SlopeEvidence
    agreed: bool  # If not, the group's gap was narrowed down to this leaf, and perhaps to others.


@dataclass(frozen=True)
class Evidence:
    """All that the judge can learn about one leaf."""

    facts: Facts
    values: ValueEvidence
    rules: RuleEvidence
    at: Callable[[Precision], PrecisionEvidence | None]  # None if the function cannot run that way.
    own: PrecisionEvidence  # The one at `Precision.OWN`, which always runs.
    group: Callable[[], GroupResult | None]  # None if the leaf has to be measured alone.
    # None unless the gradient was supplied, and autodiff of the function is right for this leaf.
    autodiff: Callable[[], tuple[PrecisionEvidence, AutodiffEvidence] | None]
