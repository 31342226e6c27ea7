"""Each rule of judgement, on evidence built by hand. Every condition in the judge must matter."""

import math
import subprocess
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
from evidence import EXACT, FLOAT32_PATH, decide, slope
from hypothesis import given, settings
from hypothesis import strategies as st
from mutants import mutants

from jgradcheck import Cause, Verdict, _judge
from jgradcheck._explore.screening import Crossing
from jgradcheck._judge.evidence import (
    Arithmetic,
    Effort,
    EntryGap,
    JointGap,
    Membership,
    NearbyRounding,
    PartResult,
    PlainSlope,
    Roughness,
    Rounding,
    Route,
)
from jgradcheck._judge.findings import Agreement, Decision, Doubt, Fault, Finding, Together
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

OWN, WIDENED, RETRACED, MAGNIFIED = Route
VERDICTS = {Agreement: "pass", Fault: "fail", Doubt: "inconclusive"}
PASS, WRONG = Agreement.MEASURED, Fault.DISAGREES
CASES = {}


@dataclass
class Case:
    reason: Agreement | Fault | Doubt
    evidence: dict
    expected: dict  # Fields of the finding.
    not_measured: str

    def check(self):
        decision, needs = decide(**self.evidence)
        assert decision.finding.reason is self.reason
        assert decision.verdict == VERDICTS[type(self.reason)]
        for name, value in self.expected.items():
            found = getattr(decision.finding, name)
            assert found == (
                pytest.approx(value, 0.01, nan_ok=True) if type(value) is float else value
            )
        assert self.not_measured not in {need.name for need in needs}


def case(name, reason, *situations, expect=None, not_measured="", **evidence):
    """`situations` and `evidence` are merged into the keywords of `decide`."""
    assert name not in CASES
    merged = {key: value for part in (*situations, evidence) for key, value in part.items()}
    CASES[name] = Case(reason, merged, expect or {}, not_measured)


def routes(**arithmetic):
    """The situation in which these routes can run, besides the function as it stands."""
    return {"arithmetic": {OWN: NARROW} | {Route[k.upper()]: v for k, v in arithmetic.items()}}


def with_effort(effort, then, otherwise):
    return lambda route, spent: then if effort in spent else otherwise


def rules(*results):
    return {"rule": True, "rules_alone": results}


NARROW, HALF = Arithmetic(FLOAT32, FLOAT32, FLOAT32), Arithmetic(BFLOAT16, BFLOAT16, BFLOAT16)
ROUNDED_CONSTANTS = replace(EXACT, constants=FLOAT32)
SOUND_RULE = PartResult(Verdict.PASS, error=0.0, sensitivity=1e-5)
WRONG_RULE = PartResult(Verdict.FAIL, error=0.5, sensitivity=1e-5)
SKIPPED_RULE = PartResult(Verdict.INCONCLUSIVE, error=math.nan, sensitivity=math.inf)
# The tolerance of the float32 leaf is 7.6e-6, and its grey band ends at 6.1e-5.
AGREES, GREY, OFF, BLURRED = slope(), slope(3e-5), slope(0.5), slope(bar=10.0)
WRONG_ENTRY, GREY_ENTRY = EntryGap(OFF, typical=1.0), EntryGap(GREY, typical=1.0)
CAREFUL = Effort.FULL_LADDER | Effort.MEASURED_NOISE

# The values at the point.
case(
    "a sound leaf", PASS, expect={"effort": Effort.QUICK, "sensitivity": 7.63e-6, "rounding": 1e-7}
)
case("an empty leaf", Agreement.EMPTY, empty=True, exhaustive=True, not_measured="worst_entry")
case("an input that overflowed", Doubt.INPUT_OVERFLOWS, overflowed=True)
case("two runs differ", Doubt.NOT_REPEATABLE, repeatable=False)
case("the reference differs", Fault.REFERENCE_DIFFERS, reference_gap=0.1)
case("the forward rule differs", Fault.FORWARD_DIFFERS, forward_gap=0.1)
case("two traces differ", Doubt.NOT_REPEATABLE, forward_gap=0.1, traces_alike=False)

# Differences on one route.
case("a plain gap", WRONG, differences=OFF, expect={"effort": CAREFUL, "error": 1 / 3})
case(
    "a gap that only one direction sees",
    WRONG,
    differences={"aligned": AGREES, "relative": slope(0.25)},
    expect={"error": 0.2},
)
case(
    "a uniform gap is sized by the aligned direction",
    WRONG,
    differences={"aligned": slope(-0.2), "relative": slope(-0.3)},
    expect={"error": 0.25},
)
case(
    "a gap where the aligned slope is zero",
    WRONG,
    differences={"aligned": slope(analytic=0.0), "relative": slope(0.25)},
    expect={"error": 0.2},
)
case(
    "a uniform gap in a tiny slope",
    WRONG,
    differences={"aligned": slope(-2e-4, analytic=1e-3), "relative": slope(-0.3)},
    expect={"error": 0.25},
)
case("wide bars decide nothing", Doubt.UNRESOLVED, differences=BLURRED)
case("a sensitivity of 10% is of no use", Doubt.UNRESOLVED, differences=slope(bar=0.1))
case("even in 8 bits", Doubt.UNRESOLVED, differences=slope(bar=0.05), working=2.0**-3)
case("unless rtol allows as much", PASS, differences=slope(bar=0.1), rtol=0.1)
case("one very wrong entry", WRONG, lone_defect=WRONG_ENTRY)
case("one entry that is slightly off", PASS, lone_defect=GREY_ENTRY)
case("one entry that is mostly cancellation", PASS, lone_defect=EntryGap(OFF, typical=1e6))
case("one large entry within its own tolerance", PASS, lone_defect=EntryGap(GREY, typical=1e-3))
case("a gap that is noise", PASS, differences=with_effort(CAREFUL, slope(bar=1e-3), OFF))
case(
    "wide bars call for the full ladder",
    PASS,
    differences=slope(bar=1e-4),
    expect={"effort": Effort.FULL_LADDER},
)
case(
    "so does an output with no slope", PASS, incomplete=True, expect={"effort": Effort.FULL_LADDER}
)
case(
    "a trace of a gap calls for more directions",
    WRONG,
    differences=with_effort(Effort.MORE_DIRECTIONS, OFF, slope(2e-7)),
)
AVERAGING_RESOLVES = {"differences": with_effort(Effort.MORE_DIRECTIONS, AGREES, BLURRED)}
case("noise averages out in narrow arithmetic", PASS, routes(), AVERAGING_RESOLVES)
case("cancellation averages out under rtol", PASS, AVERAGING_RESOLVES, rtol=1e-3)
case("otherwise more directions are no use", Doubt.UNRESOLVED, AVERAGING_RESOLVES)
case("nor are they needed once resolved", PASS, routes(), expect={"effort": Effort.QUICK})

# Points with no derivative, and gradients that are not finite.
KINK = {"rough": True, "roughness": Roughness(Cause.KINK)}
NAN = {"differences": slope(analytic=math.nan)}
case("a kink", Doubt.KINK, KINK, expect={"effort": CAREFUL})
case("a wrong entry beside a kink", WRONG, KINK, roughness=Roughness(Cause.KINK, WRONG_ENTRY))
case("a grey entry beside a kink", Doubt.KINK, KINK, roughness=Roughness(Cause.KINK, GREY_ENTRY))
case("a NaN beside a kink", Fault.NON_FINITE, KINK, roughness=Roughness(Cause.KINK, None, True))
case("a NaN gradient", Fault.NON_FINITE, NAN, expect={"effort": Effort.FULL_LADDER})
case("a NaN beside an infinite value", Doubt.UNDEFINED, NAN, finite_share=0.5)
case("a NaN from another leaf's pole", Doubt.UNDEFINED, NAN, rough_elsewhere=True)
OVERFLOWS = {"rounding": Rounding(0.0, value_overflows=True)}
case("no finite value", Doubt.UNDEFINED, finite_share=0.0)
case("no finite value but in float64", Doubt.VALUE_OVERFLOWS, OVERFLOWS, finite_share=0.0)
case("no finite value and no float64", Doubt.UNDEFINED, routes(), OVERFLOWS, finite_share=0.0)

# The choice of route.
ALL_ROUTES = routes(widened=EXACT, retraced=EXACT)
ISLAND = routes(widened=NARROW, retraced=EXACT)
UNTRACED = routes(retraced=EXACT) | {"traced": False, "foreign": True}
RETRACE_DIFFERS = {"same_values": {WIDENED: True, RETRACED: False}}
case("widened by default", PASS, ALL_ROUTES, expect={"route": WIDENED})
case("the own dtype as a last resort", PASS, routes(), expect={"route": OWN})
case("a new trace where widening fails", PASS, routes(retraced=EXACT), expect={"route": RETRACED})
case("a new trace without the island", PASS, ISLAND, expect={"route": RETRACED})
case("but not of foreign code", PASS, ISLAND, foreign=True, expect={"route": WIDENED})
case("nor of another function", PASS, ISLAND, RETRACE_DIFFERS, expect={"route": WIDENED})
case(
    "nor if it gains nothing",
    PASS,
    routes(widened=NARROW, retraced=NARROW),
    expect={"route": WIDENED},
)
case(
    "a new trace with a finer island",
    PASS,
    routes(widened=HALF, retraced=NARROW),
    expect={"route": RETRACED},
)
case("widening changes the value", PASS, ISLAND, same_values=False, expect={"route": OWN})
case("a gap around an island", WRONG, ISLAND, foreign=True, differences={WIDENED: OFF, OWN: AGREES})
case("it mends the gradient", PASS, ISLAND, same_derivative=False, expect={"route": WIDENED})
case(
    "it breaks the gradient",
    PASS,
    ISLAND,
    same_derivative=False,
    differences={WIDENED: OFF, OWN: AGREES},
)
case("wide inputs acquit untraced code", PASS, UNTRACED, expect={"route": RETRACED})
case("if they give its values", PASS, UNTRACED, same_values=False, expect={"route": OWN})
case("but never convict it", PASS, UNTRACED, differences={RETRACED: OFF, OWN: AGREES})

UNFAITHFUL = {"same_values": False}
CODE_ROUNDS = {"differences": {WIDENED: OFF, OWN: AGREES}}
case("a faithful route is not asked twice", WRONG, CODE_ROUNDS)
case("agreement needs no second opinion", PASS, UNFAITHFUL, expect={"route": WIDENED})
case("code that rounds on purpose", PASS, UNFAITHFUL, CODE_ROUNDS, expect={"route": OWN})
case(
    "a blunt second opinion",
    WRONG,
    UNFAITHFUL,
    differences={WIDENED: slope(0.05), OWN: slope(bar=0.05)},
)
case("both routes disagree", WRONG, UNFAITHFUL, differences=OFF, expect={"route": WIDENED})
OWN_IS_BLURRED = {"differences": {WIDENED: OFF, OWN: BLURRED}}
case("a gap in another function", Doubt.UNRESOLVED, UNFAITHFUL, OWN_IS_BLURRED)
case("a gap in the same function", WRONG, OWN_IS_BLURRED, same_derivative=False)
WIDENED_IS_BLURRED = {"differences": {WIDENED: BLURRED, OWN: AGREES}}
case("only the own dtype resolves it", PASS, UNFAITHFUL, WIDENED_IS_BLURRED)
case("which float64 would have, too", Doubt.UNRESOLVED, WIDENED_IS_BLURRED, same_derivative=False)
case(
    "an own dtype alone convicts nothing",
    Doubt.UNRESOLVED,
    UNFAITHFUL,
    differences={WIDENED: BLURRED, OWN: OFF},
)

CONSTANTS = routes(widened=ROUNDED_CONSTANTS, retraced=EXACT) | {"constants": FLOAT32}
GREY_UNTIL_RETRACED = {"differences": {WIDENED: GREY, RETRACED: AGREES}}
BLAMED_ON_CONSTANTS = Agreement.ROUNDED_CONSTANTS
case("exact constants close a grey gap", PASS, CONSTANTS, GREY_UNTIL_RETRACED)
case("if there are rounded ones", BLAMED_ON_CONSTANTS, ALL_ROUTES, GREY_UNTIL_RETRACED)
case(
    "and it is the same function",
    BLAMED_ON_CONSTANTS,
    CONSTANTS,
    GREY_UNTIL_RETRACED,
    RETRACE_DIFFERS,
)
case(
    "and it is exact",
    BLAMED_ON_CONSTANTS,
    CONSTANTS,
    GREY_UNTIL_RETRACED,
    routes(widened=EXACT, retraced=NARROW),
)
case("no gap, no new trace", PASS, CONSTANTS, expect={"route": WIDENED})
case("a plain gap, no new trace", WRONG, CONSTANTS, differences=OFF, expect={"route": WIDENED})

# A real gap inside the tolerance.
SMALL = {"differences": slope(4e-6)}
case("a real gap is noted", PASS, SMALL, expect={"failing_rtol": 2e-6})
case("a negligible one is not", PASS, differences=slope(1e-7), expect={"failing_rtol": None})
case("nor one that rtol allows", PASS, SMALL, rtol=1e-5, expect={"failing_rtol": None})
case("nor a solver's", PASS, differences=slope(5e-4), solver=True, expect={"failing_rtol": None})
case(
    "one beyond the constants needs no new trace", PASS, CONSTANTS, SMALL, expect={"route": WIDENED}
)
case(
    "one that constants explain is measured without them",
    PASS,
    CONSTANTS,
    differences={WIDENED: slope(4e-6, curvature=100.0), RETRACED: AGREES},
    expect={"route": RETRACED, "failing_rtol": None},
)

# The grey band.
IN_GREY = {"differences": GREY}
RULES_CAUSE_IT = {"plain_slope": PlainSlope(change=3e-5, size=1.0)}
OPAQUE = {"plain_slope": PlainSlope(change=0.0, size=1.0, complete=False)}
SOLVER_GAP = {"solver": True, "differences": slope(3e-3)}
SLIGHT = Fault.SLIGHTLY_OFF
case(
    "a grey gap that plain autodiff has too",
    BLAMED_ON_CONSTANTS,
    IN_GREY,
    expect={"sensitivity": 3.76e-5, "effort": CAREFUL | Effort.MORE_DIRECTIONS},
)
case("one that rules cause", SLIGHT, IN_GREY, RULES_CAUSE_IT)
case("one with no plain autodiff", Doubt.GREY_GAP, IN_GREY, plain_slope=None)
case(
    "one where plain autodiff is far off", Doubt.GREY_GAP, IN_GREY, plain_slope=PlainSlope(1.0, 1.0)
)
case("one beyond wide bars", Doubt.GREY_GAP, differences=slope(0.10003, bar=0.1))
case("a surrogate has none", SLIGHT, IN_GREY, surrogate=True)
case("a gap too large for any constant", SLIGHT, working=BFLOAT16, differences=slope(0.02))
case("an opaque rule that is sound", BLAMED_ON_CONSTANTS, IN_GREY, OPAQUE, rules(SOUND_RULE))
case("an opaque rule that is wrong", SLIGHT, IN_GREY, OPAQUE, rules(WRONG_RULE))
case("one that was skipped", Doubt.GREY_GAP, IN_GREY, OPAQUE, rules(SKIPPED_RULE))
case(
    "one that is undecided",
    Doubt.GREY_GAP,
    IN_GREY,
    OPAQUE,
    rules(replace(SKIPPED_RULE, sensitivity=0.0)),
)
case(
    "one that is too blunt",
    Doubt.GREY_GAP,
    IN_GREY,
    OPAQUE,
    rules(replace(SOUND_RULE, sensitivity=0.01)),
)
case("an opaque rule alone", SLIGHT, IN_GREY, OPAQUE, whole=False)
case("a rule that plain autodiff replaces", BLAMED_ON_CONSTANTS, IN_GREY, whole=False)
case("a loose solver", Doubt.LOOSE_SOLVER, SOLVER_GAP)
case("a loose solver alone", Doubt.LOOSE_SOLVER, SOLVER_GAP, OPAQUE, whole=False)
case(
    "a loose solver and a surrogate",
    Doubt.LOOSE_SOLVER,
    SOLVER_GAP,
    surrogate=True,
    not_measured="plain_slope",
)
case("a rule beside a solver", SLIGHT, SOLVER_GAP, plain_slope=PlainSlope(3e-3, 1.0))

CURVED = {"constants": FLOAT32, "differences": slope(3e-5, curvature=1e3)} | RULES_CAUSE_IT
STATIONARY = slope(1e-8, analytic=0.0, curvature=1.0)
case("a gap that the curvature excuses", Doubt.GREY_GAP, CURVED)
case("the same under rtol", Doubt.GREY_GAP, CURVED, plain_slope=PlainSlope(0.0, 1.0), rtol=1e-5)
case("unless a rule fails alone", SLIGHT, CURVED, rules(WRONG_RULE))
case("a rule is no witness against itself", Doubt.GREY_GAP, CURVED, rules(WRONG_RULE), whole=False)
case("nor one that is meant to differ", Doubt.GREY_GAP, CURVED, rules(WRONG_RULE), surrogate=True)
case(
    "a stationary point",
    Agreement.STATIONARY_POINT,
    constants=FLOAT32,
    differences=STATIONARY,
    expect={"sensitivity": math.inf, "rounding": math.nan},
)
case(
    "stationary along one direction only",
    Doubt.GREY_GAP,
    constants=FLOAT32,
    differences={"aligned": AGREES, "relative": STATIONARY},
)
case("a sampler", Doubt.SAMPLER, sampler=True, differences=OFF)
case("a wrong rule beside a sampler", WRONG, rules(WRONG_RULE), sampler=True, differences=OFF)
case("a sampler that agrees", PASS, sampler=True)

# Zero gradients, and leaves that are tiny.
FLAT = slope(analytic=0.0)
ZERO, IS_ZERO = {"differences": FLAT, "is_noise": True}, Agreement.ZERO_GRADIENT
HIDDEN_SLOPE = {"plain_slope": PlainSlope(change=1e-12, size=0.0)}
case("a zero gradient", IS_ZERO, ZERO, HIDDEN_SLOPE, expect={"rounding": math.nan})
case("a stop that hides a slope", Doubt.UNRESOLVED, ZERO, HIDDEN_SLOPE, stop=True)
case("a rule that hides one", Doubt.UNRESOLVED, ZERO, HIDDEN_SLOPE, rule=True)
case("a stop that hides none", IS_ZERO, ZERO, stop=True)
case("a stop that cannot be taken out", Doubt.UNRESOLVED, ZERO, stop=True, plain_slope=None)
case("a stop that is meant", IS_ZERO, ZERO, HIDDEN_SLOPE, stop=True, surrogate=True)
case(
    "rounding, not a stop",
    IS_ZERO,
    ZERO,
    HIDDEN_SLOPE,
    stop=True,
    differences=slope(analytic=1e-17),
)
case("a zero from a wrong foreign rule", Doubt.UNRESOLVED, ZERO, rules(WRONG_RULE), foreign=True)
case("a zero from a sound one", IS_ZERO, ZERO, rules(SOUND_RULE), foreign=True)
case(
    "a zero from that rule alone",
    IS_ZERO,
    ZERO,
    rule=True,
    foreign=True,
    whole=False,
    not_measured="rules_alone",
)
case("a zero that plain autodiff confirms", IS_ZERO, ZERO, rules(WRONG_RULE))
case("a zero in narrow arithmetic", Doubt.UNRESOLVED, ZERO, routes())
case("of a function that is constant", IS_ZERO, ZERO, routes(), is_constant=True)
case(
    "a zero in untraced code", IS_ZERO, ZERO, UNTRACED, is_constant=True, expect={"route": RETRACED}
)
case(
    "behind a hidden cast",
    WRONG,
    ZERO,
    UNTRACED,
    differences={RETRACED: FLAT, OWN: slope(1.0, analytic=0.0)},
)


def at_long_steps(comparison):
    return {"differences": with_effort(Effort.LONG_STEPS, comparison, BLURRED)}


def magnified(comparison):
    differences = {WIDENED: BLURRED, MAGNIFIED: comparison}
    return routes(widened=EXACT, magnified=EXACT) | {"differences": differences}


case("long steps resolve a tiny leaf", PASS, routes(), at_long_steps(AGREES))
case("or convict it", WRONG, routes(), at_long_steps(OFF))
case("unless they overshoot", Doubt.UNRESOLVED, routes(), at_long_steps(slope(-1.0)))
case("or leave a grey gap", Doubt.UNRESOLVED, routes(), at_long_steps(GREY))
case("float64 needs none", Doubt.UNRESOLVED, at_long_steps(AGREES))
case("a magnified leaf passes", PASS, magnified(AGREES), expect={"route": MAGNIFIED})
case("or fails", WRONG, magnified(OFF))
case(
    "if its gradient is the same",
    Doubt.UNRESOLVED,
    magnified(AGREES),
    same_derivative={WIDENED: True, MAGNIFIED: False},
)
case(
    "a kink that magnifying makes",
    Doubt.UNRESOLVED,
    magnified(AGREES),
    KINK,
    rough={MAGNIFIED: True},
)
case(
    "a resolved leaf is not magnified",
    PASS,
    routes(widened=EXACT, magnified=EXACT),
    expect={"route": WIDENED},
)

# Kernels that cannot be widened.
KERNEL = routes(widened=HALF) | {"opaque_in_derivative": BFLOAT16, "around_rules": SOUND_RULE}
LOST_IN_KERNEL = KERNEL | {"differences": BLURRED}
case("a wrong kernel that the whole hides", Fault.WRONG_RULE, KERNEL, rules(WRONG_RULE))
case("a sound kernel in a resolved whole", PASS, KERNEL, rules(SOUND_RULE))
case("float32 hides nothing", PASS, KERNEL, routes(widened=NARROW), rules(WRONG_RULE))
case(
    "unless it is unresolved",
    Fault.WRONG_RULE,
    LOST_IN_KERNEL,
    routes(widened=NARROW),
    rules(WRONG_RULE),
)
case("a wrong kernel that the whole shows", WRONG, KERNEL, rules(WRONG_RULE), differences=OFF)
case("sound in all its parts", Agreement.IN_PARTS, LOST_IN_KERNEL, rules(SOUND_RULE))
case("a skipped kernel vouches for nothing", Doubt.UNRESOLVED, LOST_IN_KERNEL, rules(SKIPPED_RULE))
case("nor does an absent one", Doubt.UNRESOLVED, LOST_IN_KERNEL, rules())
case(
    "nor a sound one for the code around it",
    Doubt.UNRESOLVED,
    LOST_IN_KERNEL,
    rules(SOUND_RULE),
    around_rules=WRONG_RULE,
)


def wrong_rule_around(opaque):
    return (SOUND_RULE,) if opaque else (SOUND_RULE, WRONG_RULE)


AROUND = LOST_IN_KERNEL | {"rule": True, "rules_alone": wrong_rule_around}
case("a wrong rule around a sound kernel", Fault.WRONG_RULE, AROUND, around_rules=WRONG_RULE)
NOISY = KERNEL | {"rule": True, "rules_alone": wrong_rule_around}
case(
    "a gap that the kernel's noise excuses",
    Fault.WRONG_RULE,
    NOISY,
    differences=slope(0.02, bar=0.02),
)
case("no gap, so the other rules are not tried", PASS, NOISY)
case("one that may not matter", Doubt.UNRESOLVED, AROUND, around_rules=SKIPPED_RULE)
for unlike in [
    {"whole": False},
    {"traced": False},
    {"rule": False},
    {"surrogate": True},
    {"opaque_in_derivative": FLOAT64},
]:
    case(f"no parts if {unlike}", Doubt.UNRESOLVED, LOST_IN_KERNEL, rules(SOUND_RULE), unlike)

# The sweep.
SWEEP = {"exhaustive": True, "worst_entry": WRONG_ENTRY}
case("no sweep unless asked", PASS, SWEEP, exhaustive=False)
case("no sweep of a doubt either", Doubt.KINK, SWEEP, KINK, exhaustive=False)
case("a clean sweep", PASS, exhaustive=True)
case("a sweep finds a wrong entry", WRONG, SWEEP)
case("in a zero gradient", WRONG, SWEEP, ZERO)
case("in the grey band", WRONG, SWEEP, IN_GREY)
case("beside a kink", WRONG, SWEEP, KINK)
case(
    "a grey entry is judged as a grey leaf is",
    SLIGHT,
    SWEEP,
    RULES_CAUSE_IT,
    worst_entry=GREY_ENTRY,
)
case("and settles no doubt", Doubt.KINK, SWEEP, KINK, worst_entry=GREY_ENTRY)
case("a sampler is not swept", Doubt.SAMPLER, SWEEP, sampler=True, differences=OFF)
case(
    "a sloped entry at a stationary point",
    SLIGHT,
    SWEEP,
    RULES_CAUSE_IT,
    constants=FLOAT32,
    differences=STATIONARY,
    worst_entry=GREY_ENTRY,
)

# Staircases.
SEARCH = ZERO | {"stepped": True, "coarse_gaps": (slope(0.3, analytic=0.0),) * 6}
case("a search", Doubt.STAIRCASE, SEARCH)
case("a search that runs to a tolerance", Fault.MISSES_SLOPE, SEARCH, solver=True)
case("a rule with the slope of one step", Fault.MISSES_SLOPE, SEARCH, whole=False)
case("a program with such a rule", Fault.MISSES_SLOPE, SEARCH, rules(WRONG_RULE))
case("a fine quantiser", Doubt.STAIRCASE, SEARCH, whole=False, quantised=True)
WAVE = {"stepped": True, "coarse_gaps": (slope(-1.0),) * 6}
case("a fast wave", Doubt.UNRESOLVED, WAVE, slope_swing=2.0)
case("a search beside a gentle wave", Doubt.STAIRCASE, WAVE, slope_swing=0.1)
case("a coarse staircase", IS_ZERO, SEARCH, coarse_gaps=(FLAT,) * 6)
case("a jump nearby", IS_ZERO, SEARCH, coarse_gaps=tuple(slope(g, analytic=0.0) for g in (1, 2, 4)))
case("a wrong entry comes first", WRONG, SEARCH, SWEEP, not_measured="rounding")

# The gradient that the user really gets.
LOST = {"rounding": Rounding(1.0, entries_lost=True), "lost_beyond_rounding": True}
VALUE_IS_FLAT = {"value_errors": (1.0, 0.0, 1.0)}
IMPRECISE = {"rule": True, "rounding": Rounding(0.03)}
case("underflow", Fault.LOST_IN_DTYPE, LOST, expect={"error": 1.0})
case("underflow in a rule", Fault.LOST_IN_DTYPE, LOST, rule=True)
case("overflow", Fault.LOST_IN_DTYPE, rounding=Rounding(math.inf))
case("overflow of a zero gradient", Fault.LOST_IN_DTYPE, ZERO, rounding=Rounding(math.inf))
case("overflow of the value", Doubt.VALUE_OVERFLOWS, OVERFLOWS)
case("the mathematics alone", PASS, rounding=Rounding(math.inf), max_rounding=math.inf)
case("a zero gradient is all rounding", IS_ZERO, ZERO, LOST)
case("also under a limit", IS_ZERO, ZERO, LOST, max_rounding=0.1)
case("over max_rounding", Fault.OVER_MAX_ROUNDING, max_rounding=1e-8)
case("under max_rounding", PASS, IMPRECISE, max_rounding=0.1)
case(
    "a limit that the own dtype cannot resolve", Doubt.ROUNDING_UNKNOWN, routes(), max_rounding=1e-8
)
case("one that it can", PASS, routes(), max_rounding=0.1)
case("one on a constant", IS_ZERO, routes(), ZERO, is_constant=True, max_rounding=0.1)
case("flat in its dtype", Doubt.FLAT_IN_DTYPE, LOST, VALUE_IS_FLAT, lost_beyond_rounding=False)
case(
    "a third is lost where it is flat",
    Doubt.FLAT_IN_DTYPE,
    LOST,
    VALUE_IS_FLAT,
    rounding=Rounding(0.3, True),
)
case("a third is rounding where it is flat", PASS, VALUE_IS_FLAT, rounding=Rounding(0.3))
case("rounding explains the loss", PASS, LOST, lost_beyond_rounding=False)
case("a few minor entries are lost", PASS, LOST, rounding=Rounding(0.01))
case("a rule loses far more than plain autodiff", Fault.IMPRECISE_RULE, IMPRECISE)
case("even where the value is flat", Fault.IMPRECISE_RULE, LOST, VALUE_IS_FLAT, rule=True)
RESIDUAL = IMPRECISE | {"rounding_nearby": NearbyRounding(real=0.03, plain=1e-7, emulated=0.03)}
case(
    "a noisy value that is not flat", Fault.IMPRECISE_RULE, RESIDUAL, VALUE_IS_FLAT, elasticity=1.0
)
case("a narrow residual", Fault.IMPRECISE_RULE, RESIDUAL)
case(
    "a rule with the digits of a flat value",
    Doubt.FLAT_IN_DTYPE,
    RESIDUAL,
    value_errors=(0.02, 0.04),
)
case("plain autodiff loses as much", PASS, IMPRECISE, plain_rounding=0.01)
case("or does so nearby", PASS, IMPRECISE, rounding_nearby=NearbyRounding(0.03, 0.02, 0.0))
case(
    "the rule is unlucky at this point",
    PASS,
    IMPRECISE,
    rounding_nearby=NearbyRounding(1e-7, 1e-7, 0.0),
)
case("one rounding in fp8", PASS, IMPRECISE, working=2.0**-4)
case(
    "a third lost in fp8", Fault.IMPRECISE_RULE, IMPRECISE, working=2.0**-3, rounding=Rounding(0.35)
)
case("a loss that rtol allows", PASS, IMPRECISE, rtol=0.05)
case("no plain autodiff to hold it to", Doubt.ROUNDING_UNKNOWN, IMPRECISE, plain_rounding=None)
case(
    "flat, and no plain autodiff",
    Doubt.FLAT_IN_DTYPE,
    LOST,
    VALUE_IS_FLAT,
    rule=True,
    plain_rounding=None,
)

# A leaf in a set. Alone, it would be blurred.
AGREED, SUSPECT = Membership(WIDENED, agreed=True), Membership(WIDENED, agreed=False)
RETRACED_SET = routes(widened=EXACT, retraced=EXACT) | {"membership": Membership(RETRACED, True)}
CONVICTED = {"membership": SUSPECT, "distinct_rules": (SOUND_RULE, WRONG_RULE)}
ALONE = Doubt.UNRESOLVED


def in_set(found, careful=None):
    def differences(route, effort):
        if Effort.JOINT not in effort:
            return BLURRED
        return careful if careful and CAREFUL in effort else found

    return {"differences": differences}


def rough_in_set(effort):
    return {"rough": lambda route, spent: spent == Effort.JOINT | effort}


case("a set agrees", PASS, in_set(AGREES), membership=AGREED, expect={"sensitivity": 7.63e-6})
case("a set agrees on no value", Doubt.UNDEFINED, membership=AGREED, finite_share=0.0)
case("a set agrees too loosely", ALONE, in_set(BLURRED), membership=AGREED)
case("a set agrees once retraced", PASS, in_set(AGREES), RETRACED_SET, expect={"route": RETRACED})
case("a retraced set is another", ALONE, in_set(AGREES), RETRACED_SET, same_values=False)
case(
    "a set agrees, and precision decides the rest",
    PASS,
    in_set(AGREES),
    membership=AGREED,
    same_derivative=False,
)
case(
    "a set is silent",
    Agreement.ZERO_GRADIENT,
    in_set(slope(analytic=0.0)),
    membership=AGREED,
    is_noise=True,
    expect={"effort": Effort.JOINT},
)
case(
    "a set shows no staircase",
    PASS,
    in_set(AGREES),
    membership=AGREED,
    stepped=True,
    coarse_gaps=(),
)
case("one difference passes nothing", ALONE, in_set(AGREES), CONVICTED)
case("one difference fails", WRONG, in_set(OFF, BLURRED), CONVICTED, expect={"error": 1 / 3})
case("one difference is slightly off", Fault.SLIGHTLY_OFF, in_set(GREY), CONVICTED)
case("one difference at no good step", ALONE, in_set(OFF), CONVICTED, rough_in_set(Effort.QUICK))
case("one difference of another function", ALONE, in_set(OFF), CONVICTED, same_values=False)
case("a surrogate convicts no rule", ALONE, in_set(OFF, BLURRED), CONVICTED, surrogate=True)
case("a part convicts no rule", ALONE, in_set(OFF, BLURRED), CONVICTED, whole=False)
case("one difference with all noise", WRONG, in_set(OFF), membership=SUSPECT)
case("one difference is noise", ALONE, in_set(OFF, BLURRED), membership=SUSPECT)
case("one difference is grey", ALONE, in_set(GREY), membership=SUSPECT)
case("a step does not hold", ALONE, in_set(OFF), rough_in_set(CAREFUL), membership=SUSPECT)


@pytest.mark.parametrize("name", CASES)
def test_rule_of_judgement(name):
    CASES[name].check()


def test_a_set_spends_no_tolerance():
    def outcome(effort=Effort.QUICK, **changes):
        clean = JointGap(gap=5e-8, bar=1e-9, size=10.0, telling=1e-7, allowed=1e-5)
        return _judge.judge_together(replace(clean, **changes), effort)

    full, more = Effort.FULL_LADDER, Effort.MORE_DIRECTIONS
    assert outcome() is Together.AGREES
    assert outcome(gap=1e-6) is outcome(more, gap=1e-6) is Together.DIFFERS
    assert outcome(gap=math.nan) is Together.DIFFERS
    assert outcome(gap=1e-6, constants=FLOAT32) is more
    assert outcome(more, gap=1e-6, constants=FLOAT32) is Together.AGREES
    assert outcome(more, gap=2e-5, constants=FLOAT32, size=1e3) is Together.CONSTANTS_MAY_DIFFER
    assert outcome(more, gap=5e-6, constants=BFLOAT16) is Together.CONSTANTS_MAY_DIFFER
    assert outcome(rough=True) is outcome(bar=1e-4) is full
    assert outcome(bar=1e-4, gap=1.0) == CAREFUL
    assert outcome(gap=1e-6, constants=FLOAT32, allowed=math.inf) is Together.CONSTANTS_MAY_DIFFER
    assert outcome(allowed=math.inf) is Effort.COARSE_RUNGS
    assert outcome(Effort.COARSE_RUNGS, allowed=math.inf) is Together.AGREES
    assert outcome(full, rough=True) is Together.ROUGH
    assert outcome(full, bar=1e-4) is Effort.CLOSE_RUNGS
    assert outcome(full | Effort.CLOSE_RUNGS, bar=1e-4) is Together.BLURRED


def test_allowances():
    units = (2.0**-3, BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
    assert [_judge.allowance(u) for u in units] == [2.0**n for n in (-5, -7, -9, -17, -23)]


def test_only_rounded_constants_make_seams():
    def seam(constants):
        path = replace(FLOAT32_PATH, constants=constants)
        return _judge.tolerance_for(FLOAT32, path, FLOAT64, None).seam

    assert (seam(FLOAT64), seam(FLOAT32), seam(BFLOAT16)) == (0, 2.0**-17, 2.0**-17)


def test_values_may_differ_by_a_solvers_tolerance_or_by_rtol():
    plain = FLOAT32_PATH
    assert _judge.value_tolerance([plain], None) == 2.0**-14
    assert _judge.value_tolerance([plain, replace(plain, solver=True)], None) == 1e-3
    assert _judge.value_tolerance([plain], 0.1) == 0.1


def test_only_a_sharp_pass_clears_a_rule():
    def clears(verdict, sensitivity):
        return _judge.clears_rule([Decision(verdict, Finding(PASS, 0.0, sensitivity))], rtol=1e-3)

    assert clears(Verdict.PASS, 1e-3)
    assert not clears(Verdict.PASS, 0.05)
    assert not clears(Verdict.FAIL, 1e-3)


def test_a_gauge_cancels_in_the_real_cotangent_alone():
    passed = Decision(Verdict.PASS, Finding(PASS, 0.0, 1e-5))
    unmeasured = Decision(Verdict.PASS, Finding(Agreement.ZERO_GRADIENT))
    failed = Decision(Verdict.FAIL, Finding(Fault.DISAGREES, 0.5, 0.5))
    assert _judge.is_gauge([passed], [failed])
    assert not _judge.is_gauge([passed, failed], [failed])
    assert not _judge.is_gauge([unmeasured], [failed])
    assert not _judge.is_gauge([passed], [passed])
    assert _judge.as_gauge(failed).verdict == "inconclusive"
    assert _judge.as_gauge(passed) == passed


def test_a_loss_to_rounding_is_a_find_only_where_rounding_counts():
    lost, wrong = (Decision(Verdict.FAIL, Finding(why)) for why in (Fault.LOST_IN_DTYPE, WRONG))
    undecided = Decision(Verdict.INCONCLUSIVE, Finding(Doubt.KINK))
    assert _judge.is_find([lost], rounding_counts=True)
    assert _judge.is_find([lost, wrong], rounding_counts=False)
    assert not _judge.is_find([lost], rounding_counts=False)
    assert not _judge.is_find([undecided], rounding_counts=True)


def test_only_a_branch_between_two_sides_of_one_function_is_bridged():
    branch = Crossing(inside=1.0, left=0.5, right=0.5, chord=0.5, blur=0.0)
    assert _judge.is_bridged(branch)
    kink, clip, pole = {"left": 0.0, "right": 1.0}, {"chord": 0.75}, {"blur": 0.2}
    assert not any(_judge.is_bridged(replace(branch, **other)) for other in (kink, clip, pole))
    assert not _judge.is_bridged(replace(branch, left=0.3, right=0.7))


def test_nothing_checked_is_no_pass():
    assert _judge.overall([]) == "inconclusive"
    assert _judge.overall([Verdict.PASS]) == "pass"
    assert _judge.overall([Verdict.PASS, Verdict.FAIL, Verdict.INCONCLUSIVE]) == "fail"


def test_the_verdicts_of_a_watch():
    passed, failed, undecided = Verdict
    assert [_judge.of_watched_call(failed, in_doubt=x) for x in (False, True)] == [
        failed,
        undecided,
    ]
    assert _judge.of_watched_rule([[undecided, passed], [passed]]) is passed
    assert _judge.of_watched_rule([[undecided], [passed]]) is undecided
    assert _judge.of_watched_rule([[passed, failed], [undecided]]) is failed
    meant = SimpleNamespace(verdict=undecided, calls=1, intended=True)
    uncalled = SimpleNamespace(verdict=undecided, calls=0, intended=False)
    wrong = SimpleNamespace(verdict=failed, calls=1, intended=False)
    assert _judge.of_watch([meant, uncalled], complete=True) is passed
    assert _judge.of_watch([meant], complete=False) is undecided
    assert _judge.of_watch([meant, wrong], complete=True) is failed


def test_every_condition_in_the_judge_is_guarded_by_a_test():
    tests = [
        test_allowances,
        test_a_set_spends_no_tolerance,
        test_only_rounded_constants_make_seams,
        test_values_may_differ_by_a_solvers_tolerance_or_by_rtol,
        test_only_a_sharp_pass_clears_a_rule,
        test_a_gauge_cancels_in_the_real_cotangent_alone,
        test_a_loss_to_rounding_is_a_find_only_where_rounding_counts,
        test_only_a_branch_between_two_sides_of_one_function_is_bridged,
        test_nothing_checked_is_no_pass,
        test_the_verdicts_of_a_watch,
        *(case.check for case in CASES.values()),
    ]

    def all_pass():
        for test in tests:
            try:
                test()
            except Exception:
                tests.remove(test)
                tests.insert(0, test)  # It is likely to catch the next mutant too.
                return False
        return True

    assert all_pass()
    survivors = []
    for words, mutant in mutants(_judge):
        with mutant:
            survivors += [words] if all_pass() else []
    assert not survivors, "\n".join(survivors)


SIZES = st.floats(-12, 2).map(lambda digits: 10.0**digits)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(gap=SIZES, bar=SIZES, curvature=SIZES, u=st.sampled_from([FLOAT64, FLOAT32, BFLOAT16]))
def test_a_pass_is_useful_or_named_and_a_failure_is_beyond_the_bar(gap, bar, curvature, u):
    found = slope(gap, bar=bar, curvature=curvature)
    decision, _ = decide(differences=found, working=u, constants=u)
    if decision.finding.reason is PASS:
        assert gap <= decision.finding.sensitivity <= 1 / 16
    if decision.verdict == "fail":
        assert gap > bar


def test_the_judge_does_not_import_jax():
    code = "import sys, jgradcheck._judge; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
