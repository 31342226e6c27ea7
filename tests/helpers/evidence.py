"""Evidence built by hand, so that the judge can be tested without measuring anything."""

from dataclasses import fields, replace

from jgradcheck._judge.evidence import (
    Arithmetic,
    Differences,
    Evidence,
    Facts,
    NearbyRounding,
    Need,
    PlainSlope,
    Rounding,
    Route,
)
from jgradcheck._judge.tolerance import tolerance_for
from jgradcheck._judge.verdict import judge
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.dataflow import FLOAT32, FLOAT64, Dataflow
from jgradcheck._options import Options

EXACT = Arithmetic(values=FLOAT64, derivative=FLOAT64, constants=FLOAT64)
FLOAT32_PATH = Dataflow(
    working=FLOAT32, constants=FLOAT64, opaque=FLOAT64, opaque_in_derivative=FLOAT64
)

# A sound float32 leaf with a slope of 1, whose trace can be widened.
SOUND = {
    "repeatable": True,
    "traces_alike": True,
    "reference_gap": None,
    "forward_gap": None,
    "finite_share": 1.0,
    "arithmetic": {Route.OWN: Arithmetic(FLOAT32, FLOAT32, FLOAT32), Route.WIDENED: EXACT},
    "membership": None,
    "distinct_rules": (),
    "same_values": True,
    "same_derivative": True,
    "lone_defect": None,
    "worst_entry": None,
    "rough_elsewhere": False,
    "is_noise": False,
    "is_constant": False,
    "slope_swing": 0.0,
    "plain_slope": PlainSlope(change=0.0, size=1.0),
    "rules_alone": (),
    "rounding": Rounding(error=1e-7),
    "lost_beyond_rounding": False,
    "value_errors": (0.0, 0.0, 0.0),
    "elasticity": 1e-4,
    "plain_rounding": 1e-7,
    "rounding_nearby": NearbyRounding(real=1.0, plain=1e-7, emulated=1e-7),
}


def slope(gap=0.0, *, analytic=1.0, bar=1e-10, curvature=0.0):
    return Comparison(analytic, analytic + gap, bar, abs(analytic), curvature)


def decide(**given):
    """The decision on the sound leaf, changed by `given`, and the needs that led to it.

    A keyword is a field of `Dataflow`, `Facts` or `Options`, or else a measurement. That is its result,
    a dictionary of results by route, or a function of its arguments. For `differences` the result
    is the comparisons, or one for all directions, and `rough` and `incomplete` are keywords too.
    """

    def changes(kind):
        return {field.name: given[field.name] for field in fields(kind) if field.name in given}

    path = replace(FLOAT32_PATH, **changes(Dataflow))
    options = Options(**{k: v for k, v in changes(Options).items() if k != "surrogate"})
    tolerance = tolerance_for(path.working, path, FLOAT64, options.rtol)
    results = SOUND | {"differences": slope()} | given

    def read(result, need):
        if callable(result):
            return result(*need.arguments)
        by_route = isinstance(result, dict) and isinstance(next(iter(result)), Route)
        return result.get(need.arguments[0]) if by_route else result

    def measure(need):
        result = read(results[need.name], need)
        if need.name != "differences":
            return result
        flags = {name: read(given.get(name, False), need) for name in ("rough", "incomplete")}
        comparisons = result if isinstance(result, dict) else {"aligned": result}
        return Differences(comparisons, tolerance, **flags)

    evidence = Evidence(Facts(path, **changes(Facts)))
    while isinstance(answer := judge(evidence, options), Need):
        evidence = evidence.adding(answer, measure(answer))
    return answer, list(evidence.measured)
