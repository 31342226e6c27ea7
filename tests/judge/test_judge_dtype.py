"""Whether a gradient whose formula is right survives the user's dtypes."""

import math

import pytest
from evidence import (
    AT_WORST_ROUNDING,
)
from judge_cases import (
    FLOAT32_ONLY,
    OFF,
    PASS,
    VALUE_OVERFLOWS,
    WRONG,
    ZERO,
    Cases,
)

from jgradcheck._judge.findings import Agreement, Doubt, Fault

CASES = Cases()
case = CASES.add

IS_ZERO = Agreement.ZERO_GRADIENT
LOST = {"rounding_error": 1.0, "has_lost_entries": True, "is_lost_beyond_rounding": True}
FLAT_VALUE = {"value_errors": (1.0, 0.0, 1.0)}
IMPRECISE = {"rule": True, "rounding_error": 0.03}

# Underflow and overflow.
case(
    "a gradient that underflows fails",
    Fault.LOST_IN_DTYPE,
    LOST,
    expect={"error": 1.0, "location": AT_WORST_ROUNDING},
)
case(
    "a gradient that underflows in a rule is lost, not imprecise",
    Fault.LOST_IN_DTYPE,
    LOST,
    rule=True,
)
case("a gradient that overflows fails", Fault.LOST_IN_DTYPE, rounding_error=math.inf)
case("a zero gradient that overflows fails", Fault.LOST_IN_DTYPE, ZERO, rounding_error=math.inf)
case("a value that overflows is undecided", Doubt.VALUE_OVERFLOWS, VALUE_OVERFLOWS)
case("a zero gradient has nothing to lose to rounding", IS_ZERO, ZERO, LOST)

# The user's limit.
case(
    "an infinite max_rounding allows even an overflow",
    PASS,
    rounding_error=math.inf,
    max_rounding=math.inf,
)
case("a zero gradient is not held to max_rounding", IS_ZERO, ZERO, LOST, max_rounding=0.1)
case("rounding over max_rounding fails", Fault.OVER_MAX_ROUNDING, max_rounding=1e-8)
case("an imprecise rule passes under max_rounding", PASS, IMPRECISE, max_rounding=0.1)
case(
    "a max_rounding that the own dtype cannot resolve is undecided",
    Doubt.ROUNDING_UNKNOWN,
    FLOAT32_ONLY,
    max_rounding=1e-8,
)
case("a max_rounding that the own dtype can resolve passes", PASS, FLOAT32_ONLY, max_rounding=0.1)
case(
    "a constant function in its own dtype is not held to max_rounding",
    IS_ZERO,
    FLOAT32_ONLY,
    ZERO,
    is_constant=True,
    max_rounding=0.1,
)

# Lost entries.
case(
    "a gradient that is rounded away where the value is flat is undecided",
    Doubt.FLAT_IN_DTYPE,
    LOST,
    FLAT_VALUE,
    is_lost_beyond_rounding=False,
)
case(
    "30% lost to underflow where the value is flat is undecided",
    Doubt.FLAT_IN_DTYPE,
    LOST,
    FLAT_VALUE,
    rounding_error=0.3,
)
case("30% lost to rounding where the value is flat passes", PASS, FLAT_VALUE, rounding_error=0.3)
case("lost entries that rounding explains pass", PASS, LOST, is_lost_beyond_rounding=False)
case(
    "a gradient that loses only minor entries passes",
    PASS,
    LOST,
    rounding_error=0.01,
    has_lost_entries=False,
)

# Rules against plain autodiff. Nearby errors are the real one, plain autodiff's and rounding's.
EXPLAINED = IMPRECISE | {"errors_nearby": (0.03, 1e-7, 0.03)}
case("a rule that loses far more than plain autodiff fails", Fault.IMPRECISE_RULE, IMPRECISE)
case(
    "a rule that loses more than rounding explains fails even where the value is flat",
    Fault.IMPRECISE_RULE,
    LOST,
    FLAT_VALUE,
    rule=True,
)
case(
    "an imprecise rule fails if the value is noisy but not saturated",
    Fault.IMPRECISE_RULE,
    EXPLAINED,
    FLAT_VALUE,
    elasticity=1.0,
)
case(
    "an imprecise rule fails if the saturated value still follows the slope",
    Fault.IMPRECISE_RULE,
    EXPLAINED,
)
case(
    "a rule that is as precise as its saturated value is undecided",
    Doubt.FLAT_IN_DTYPE,
    EXPLAINED,
    value_errors=(0.02, 0.04),
)
case("an imprecise rule passes if plain autodiff loses as much", PASS, IMPRECISE, plain_error=0.01)
case(
    "an imprecise rule passes if plain autodiff loses as much nearby",
    PASS,
    IMPRECISE,
    errors_nearby=(0.03, 0.02, 0.0),
)
case(
    "a rule that is imprecise at this point only passes",
    PASS,
    IMPRECISE,
    errors_nearby=(1e-7, 1e-7, 0.0),
)
case("a rule may lose one rounding in 8 bits", PASS, IMPRECISE, working=2.0**-4)
case(
    "a rule may not lose a third even in 8 bits",
    Fault.IMPRECISE_RULE,
    IMPRECISE,
    working=2.0**-3,
    rounding_error=0.35,
)
case("a rule may lose what rtol allows", PASS, IMPRECISE, rtol=0.05)
case(
    "an imprecise rule is undecided without plain autodiff",
    Doubt.ROUNDING_UNKNOWN,
    IMPRECISE,
    plain_error=None,
)
case(
    "a flat value is reported before the lack of plain autodiff",
    Doubt.FLAT_IN_DTYPE,
    LOST,
    FLAT_VALUE,
    rule=True,
    plain_error=None,
)

# Rounding in float64 itself.
CANCELS = {"differences": OFF, "cancellation": 1.0}
case("a gap from cancellation is marked", WRONG, CANCELS, expect={"by_cancellation": True})
case("a wrong formula is not marked", WRONG, differences=OFF, expect={"by_cancellation": False})
case(
    "a rule alone is spared the test for cancellation",
    WRONG,
    CANCELS,
    judged_as_one_rule=True,
    not_measured="cancellation",
)
case(
    "a leaf that one difference failed is spared it",
    WRONG,
    group_differences=OFF,
    group_agreed=False,
    not_measured="cancellation",
)


@pytest.mark.parametrize("name", CASES)
def test_rounding(name):
    CASES[name].check()
