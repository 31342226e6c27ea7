"""What has been measured about one leaf: frozen numbers, which only accumulate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import Any

from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.dataflow import FLOAT64, Dataflow, Tolerance
from jgradcheck._report.results import Cause, Verdict


class Route(Enum):
    """A way to evaluate the function and its derivative."""

    OWN = auto()  # As it stands. This derivative is the one that the user gets.
    WIDENED = auto()  # Its trace, with every float as float64.
    RETRACED = auto()  # Called anew with float64 inputs, so that its constants are exact.
    MAGNIFIED = auto()  # Widened, with a tiny leaf's term scaled up where it joins a larger sum.


class Effort(Flag):
    """How much work goes into differences, beyond a few directions on a short ladder."""

    QUICK = 0
    FULL_LADDER = auto()
    MEASURED_NOISE = auto()  # The bars allow for the rounding of intermediate results.
    MORE_DIRECTIONS = auto()
    LONG_STEPS = auto()  # Entries smaller than 1 move as if they were 1.
    COARSE_RUNGS = auto()  # The short ladder, and all the rungs above it.
    CLOSE_RUNGS = auto()  # The ladder descends from its best rung by halves, which adds less noise.
    JOINT = auto()  # The leaf moves in a set with others, or alone at the step that the set found.


@dataclass(frozen=True)
class Facts:
    """What is known about a leaf before anything runs."""

    path: Dataflow
    empty: bool = False
    traced: bool = True
    surrogate: bool = False  # Differences are taken on another function than autodiff's.
    overflowed: bool = False  # An argument became infinite when JAX cast it from float64.
    whole: bool = True  # The user's function, and not a rule or another part of it.


@dataclass(frozen=True)
class Arithmetic:
    """The unit roundoffs that are left on a route."""

    values: float
    derivative: float
    constants: float


@dataclass(frozen=True)
class Differences:
    """Autodiff against differences, with one comparison for each kind of direction."""

    comparisons: Mapping[str, Comparison]
    tolerance: Tolerance
    rough: bool = False  # Some entry or output has no derivative.
    incomplete: bool = False  # Some output gave no slope along some direction.


@dataclass(frozen=True)
class JointGap:
    """Autodiff against differences, along one direction in which a set of leaves moves."""

    gap: float
    bar: float
    size: float  # The norm of the leaves' shares in the slope.
    telling: float  # The least gap at which one of them, alone, would get a closer look.
    allowed: float  # The least gap that the tolerance of one of them allows. Infinite for zeros.
    constants: float = FLOAT64  # The unit roundoff of the narrowest constants on their paths.
    rough: bool = False


@dataclass(frozen=True)
class Membership:
    """The set that a leaf was probed in."""

    route: Route
    agreed: bool  # If not, the leaf is one of those that hold its gap.


@dataclass(frozen=True)
class EntryGap:
    """One entry, moved alone on the full ladder."""

    comparison: Comparison
    typical: float  # The size of a typical entry's slope. One far below it is mostly cancellation.


@dataclass(frozen=True)
class Roughness:
    """Why a leaf has no derivative, and what its other entries do."""

    cause: Cause
    wrong_entry: EntryGap | None = None
    non_finite_entry: bool = False


@dataclass(frozen=True)
class PlainSlope:
    """The slope along one direction by plain autodiff: without custom rules and stops."""

    change: float  # How far it is from the slope with them.
    size: float  # The size of that slope, which chance cancellation does not lessen.
    complete: bool = True  # False if some rule had to stay, as one around a callback must.


@dataclass(frozen=True)
class PartResult:
    """The verdict on a part of the function, such as a rule that was checked alone."""

    verdict: Verdict
    error: float
    sensitivity: float


@dataclass(frozen=True)
class Rounding:
    """The gradient that the user gets, against the one in exact arithmetic."""

    error: float  # Relative to the leaf's gradient. Infinite if the real one is not finite.
    entries_lost: bool = False  # Some entry is largely lost, and it is no minor one.
    value_overflows: bool = False


@dataclass(frozen=True)
class NearbyRounding:
    """Typical rounding errors at points nearby."""

    real: float
    plain: float  # Of plain autodiff, in the same dtypes.
    emulated: float  # Of the real gradient with rounding alone: full range, and wide sums.


@dataclass(frozen=True)
class Need:
    """A measurement: the name of a method of `Evidence`, and its arguments."""

    name: str
    arguments: tuple[Any, ...] = ()


class NotMeasured(Exception):
    def __init__(self, need: Need) -> None:
        self.need = need


@dataclass(frozen=True)
class Evidence:
    """Each method reads one measurement, or raises `NotMeasured` to ask for it.

    None stands for a measurement that found nothing or, where it says so, could not be made.
    """

    facts: Facts
    measured: Mapping[Need, Any] = field(default_factory=dict)

    def adding(self, need: Need, result: Any) -> "Evidence":
        return Evidence(self.facts, {**self.measured, need: result})

    def _read(self, name: str, *arguments: Any) -> Any:
        need = Need(name, arguments)
        if need not in self.measured:
            raise NotMeasured(need)
        return self.measured[need]

    def repeatable(self) -> bool:
        """Whether the function gives the same results each time that it runs."""
        return self._read("repeatable")

    def traces_alike(self) -> bool:
        """Whether a second trace gives the same values, as it does without host randomness."""
        return self._read("traces_alike")

    def reference_gap(self) -> float | None:
        """The relative gap to the values of `compare`'s reference, beyond their rounding."""
        return self._read("reference_gap")

    def forward_gap(self) -> float | None:
        """The same, between the values under autodiff and those of a plain call."""
        return self._read("forward_gap")

    def finite_share(self) -> float:
        """The share of the outputs that are finite at the point."""
        return self._read("finite_share")

    def arithmetic(self, route: Route) -> Arithmetic | None:
        """None if the route cannot run."""
        return self._read("arithmetic", route)

    def same_values(self, route: Route) -> bool:
        """Whether a route gives the user's values, to within their rounding."""
        return self._read("same_values", route)

    def same_derivative(self, route: Route) -> bool:
        return self._read("same_derivative", route)

    def membership(self) -> Membership | None:
        """None if the leaf has to be measured alone."""
        return self._read("membership")

    def differences(self, route: Route, effort: Effort) -> Differences:
        return self._read("differences", route, effort)

    def lone_defect(self, route: Route, effort: Effort) -> EntryGap | None:
        """The entry that holds most of the gap, if one does."""
        return self._read("lone_defect", route, effort)

    def worst_entry(self, route: Route, effort: Effort) -> EntryGap | None:
        """An entry beyond the tolerance, after every entry has moved alone."""
        return self._read("worst_entry", route, effort)

    def roughness(self, route: Route, effort: Effort) -> Roughness:
        return self._read("roughness", route, effort)

    def rough_elsewhere(self, route: Route) -> bool:
        """Whether forward mode multiplies another leaf's infinite slope by its zero tangent."""
        return self._read("rough_elsewhere", route)

    def is_noise(self, route: Route, effort: Effort) -> bool:
        """Whether autodiff's answer is zero, or nothing but rounding."""
        return self._read("is_noise", route, effort)

    def is_constant(self, route: Route) -> bool:
        """Whether the outputs keep every bit, even when the leaf takes long steps."""
        return self._read("is_constant", route)

    def coarse_gaps(self, route: Route, effort: Effort) -> tuple[Comparison, ...]:
        """Autodiff against one-sided differences, on both sides, at a few coarse steps.

        Empty if the leaf's set shows no gap there.
        """
        return self._read("coarse_gaps", route, effort)

    def slope_swing(self, route: Route) -> float:
        """How far autodiff's slope ranges over the coarsest of those steps, as a share of it."""
        return self._read("slope_swing", route)

    def plain_slope(self, basis: Need) -> PlainSlope | None:
        """Along the direction of another measurement. None if plain autodiff cannot run."""
        return self._read("plain_slope", basis)

    def rules_alone(self, *, opaque: bool) -> tuple[PartResult, ...]:
        """The rules on the leaf's path: all, or those that plain autodiff cannot replace."""
        return self._read("rules_alone", opaque)

    def distinct_rules(self) -> tuple[PartResult, ...]:
        """One call of each rule on the leaf's path, as far as the first that fails."""
        return self._read("distinct_rules")

    def around_rules(self) -> PartResult:
        """The function with those opaque rules cut out of it."""
        return self._read("around_rules")

    def rounding(self, route: Route) -> Rounding:
        """This and the next five hold the real gradient against the exact one on `route`."""
        return self._read("rounding", route)

    def lost_beyond_rounding(self, route: Route) -> bool:
        """Whether entries are lost that rounding would keep, given full range and wide sums."""
        return self._read("lost_beyond_rounding", route)

    def value_errors(self, route: Route) -> tuple[float, ...]:
        """Along the gradient that is lost: the relative error of the value's change, by step."""
        return self._read("value_errors", route)

    def elasticity(self, route: Route) -> float:
        """The value's relative change for a relative change of the leaf: small in a flat tail."""
        return self._read("elasticity", route)

    def plain_rounding(self, route: Route) -> float | None:
        """The rounding error of plain autodiff in the user's dtypes. None if it cannot run."""
        return self._read("plain_rounding", route)

    def rounding_nearby(self, route: Route) -> NearbyRounding:
        return self._read("rounding_nearby", route)
