"""Fakes of the judge's protocols, so that it can be tested without measuring anything."""

from dataclasses import fields, replace

import numpy as np

from jgradcheck import Cause, Verdict
from jgradcheck._judge.differences import Differences, Kind, Location
from jgradcheck._judge.evidence import (
    Evidence,
    Facts,
    GroupResult,
    PartResult,
    PlainSlope,
    Precision,
    Roundoffs,
    Singularity,
)
from jgradcheck._judge.tolerance import tolerance_for
from jgradcheck._judge.verdict import judge
from jgradcheck._numerics.comparison import Comparison
from jgradcheck._numerics.dataflow import FLOAT32, FLOAT64, Dataflow
from jgradcheck._options import Options

IN_FLOAT64 = Roundoffs(values=FLOAT64, derivative=FLOAT64, constants=FLOAT64)
IN_FLOAT32 = Roundoffs(values=FLOAT32, derivative=FLOAT32, constants=FLOAT32)
FLOAT32_FLOW = Dataflow(
    working=FLOAT32, constants=FLOAT64, opaque=FLOAT64, opaque_in_derivative=FLOAT64
)
# Locations compare by identity, so a test can tell which measurement a finding points to.
AT_DIRECTION, AT_ENTRY, AT_SINGULARITY, AT_WORST_ROUNDING = (
    Location(np.ones(1), np.ones(1), entry=entry) for entry in (None, 1, 2, 3)
)


def slope(gap=0.0, *, analytic=1.0, bound=1e-10, curvature=0.0):
    return Comparison(analytic, analytic + gap, bound, abs(analytic), curvature)


# What is measured on a sound float32 leaf with a slope of 1, whose trace can be widened.
SOUND = {
    # The values.
    "finite_share": 1.0,
    "is_repeatable": True,
    "traces_alike": True,
    "reference_mismatch": None,
    "forward_mismatch": None,
    # The evaluations. A precision without roundoffs cannot run.
    "roundoffs": {Precision.OWN: IN_FLOAT32, Precision.WIDENED: IN_FLOAT64},
    "same_values": True,
    "largest_effect": 0.5,
    "same_derivative": True,
    "is_constant": False,
    "slope_variation": 0.0,
    "has_infinite_slope_elsewhere": False,
    "cancellation": 1e-16,
    # The slopes. Comparisons are given by kind of direction, or as one for the aligned direction.
    "differences": slope(),
    "long_step_differences": None,  # By default, long steps show what the usual ones do.
    "nondifferentiable": False,
    "incomplete": False,
    "claims_zero": False,
    "dominant_entry": None,
    "worst_entry": None,
    "singularity": Singularity(Cause.KINK, AT_SINGULARITY),
    # Coarse steps, along the relative direction and along the absolute one.
    "coarse_gaps": (),
    "absolute_coarse_gaps": (),
    "gaps_further_out": (1.0, 1.0),
    "jump_at_edge": 0.0,
    # The group. Without differences in one, the leaf has to be measured alone.
    "group_differences": None,
    "group_precision": Precision.WIDENED,
    "group_agreed": True,
    "group_nondifferentiable": False,
    # Autodiff that has passed. Without differences from it, the gradient is autodiff's own.
    "autodiff_differences": None,
    "has_outlier": False,
    # The rules.
    "plain_slope": PlainSlope(change=0.0, size=1.0),
    "checked_alone": (),
    "first_calls_alone": (),
    "code_around": PartResult(Verdict.PASS, error=0.0, sensitivity=1e-5),
    # The rounding.
    "rounding_error": 1e-7,
    "has_lost_entries": False,
    "value_overflows": False,
    "is_lost_beyond_rounding": False,
    "value_errors": (0.0, 0.0, 0.0),
    "elasticity": 1e-4,
    "plain_error": 1e-7,
    "errors_nearby": (1.0, 1e-7, 1e-7),
}


class FakeLeaf:
    """The sound leaf, changed by some keywords.

    A keyword is a field of `Dataflow`, `Facts` or `Options`, or else a measurement in `SOUND`. That
    is given as its result, as a dictionary of results by precision, or as a function of the effort
    (for `checked_alone`, of `irreplaceable`).

    Attributes:
        measured: The names of the measurements that the last decision asked for.
    """

    def __init__(self, **given):
        def take(kind):
            return {
                field.name: given.pop(field.name) for field in fields(kind) if field.name in given
            }

        flow = replace(FLOAT32_FLOW, **take(Dataflow))
        self.facts, self.options = Facts(flow, **take(Facts)), Options(**take(Options))
        if unknown := given.keys() - SOUND.keys():
            raise TypeError(f"There are no such measurements: {unknown}")
        self.results, self.measured = SOUND | given, set()

    @property
    def tolerance(self):
        flow = self.facts.flow
        return tolerance_for(flow.working, flow, FLOAT64, self.options.rtol)

    def decide(self):
        self.measured = set()
        values, rules, own = FakeValues(self), FakeRules(self), self._at(Precision.OWN)
        evidence = Evidence(self.facts, values, rules, self._at, own, self._group, self._autodiff)
        return judge(evidence, self.options)

    def read(self, name, precision=None, argument=None):
        self.measured.add(name)
        result = self.results[name]
        if isinstance(result, dict) and isinstance(next(iter(result)), Precision):
            result = result.get(precision)
        return result(argument) if callable(result) else result

    def _at(self, precision):
        return FakeAtPrecision(self, precision) if precision in self.results["roundoffs"] else None

    def _autodiff(self):
        if self.results["autodiff_differences"] is None:
            return None
        at = self._at(Precision.WIDENED)
        return at, FakeSlopes(self, at, "autodiff_differences")

    def _group(self):
        if self.results["group_differences"] is None:
            return None
        at = self._at(self.read("group_precision"))
        slopes = FakeSlopes(self, at, "group_differences")
        return GroupResult(at, slopes, self.read("group_agreed"))


class _Fake:
    def __init__(self, leaf, precision=None):
        self._leaf, self.precision = leaf, precision

    def _read(self, name, argument=None):
        return self._leaf.read(name, self.precision, argument)


def _method(name):
    """A method without arguments that returns the measurement of that name."""
    return lambda self: self._read(name)


class FakeValues(_Fake):
    finite_share = property(_method("finite_share"))
    is_repeatable = property(_method("is_repeatable"))
    traces_alike = property(_method("traces_alike"))
    reference_mismatch = property(_method("reference_mismatch"))
    forward_mismatch = property(_method("forward_mismatch"))


class FakeRules(_Fake):
    first_calls_alone = _method("first_calls_alone")
    code_around = _method("code_around")

    def plain_slope(self, at):
        assert isinstance(at, Location)
        return self._read("plain_slope")

    def checked_alone(self, *, irreplaceable=False):
        return self._read("checked_alone", irreplaceable)


class FakeAtPrecision(_Fake):
    roundoffs = property(_method("roundoffs"))
    same_values = _method("same_values")
    same_derivative = _method("same_derivative")
    is_constant = _method("is_constant")
    largest_effect = _method("largest_effect")
    slope_variation = _method("slope_variation")
    has_infinite_slope_elsewhere = _method("has_infinite_slope_elsewhere")

    def slopes(self, *, long_steps=False):
        differs = long_steps and self._leaf.results["long_step_differences"] is not None
        return FakeSlopes(self._leaf, self, "long_step_differences" if differs else "differences")

    def cancellation(self, at):
        assert isinstance(at, Location)
        return self._read("cancellation")

    def rounding(self):
        return FakeRounding(self._leaf, self.precision)


class FakeSlopes(_Fake):
    claims_zero = _method("claims_zero")
    dominant_entry = _method("dominant_entry")
    worst_entry = _method("worst_entry")
    singularity = _method("singularity")
    has_outlier = _method("has_outlier")

    def __init__(self, leaf, at_precision, measurement):
        super().__init__(leaf, at_precision.precision)
        self._measurement, self._efforts = measurement, []
        self._in_float64 = at_precision.roundoffs.values <= FLOAT64

    def differences(self, effort):
        # This also ends the loop of a mutant that would escalate for ever.
        assert effort not in self._efforts, "The same differences were asked for twice."
        self._efforts.append(effort)
        tolerance, in_group = self._leaf.tolerance, self._measurement == "group_differences"
        found = self._read(self._measurement, effort)
        by_kind = found if isinstance(found, dict) else {Kind.ALIGNED: found}
        share = tolerance.negligible(entries=1)
        flag = "group_nondifferentiable" if in_group else "nondifferentiable"
        return Differences(
            {kind: replace(c, negligible=share * c.size) for kind, c in by_kind.items()},
            tolerance,
            effort,
            in_float64=self._in_float64,
            nondifferentiable=bool(self._read(flag, effort)),
            incomplete=self._read("incomplete", effort),
            in_group=in_group,
        )

    def location(self):
        return AT_DIRECTION

    def error_by_step(self):
        return ()

    def coarse_steps(self, kind):
        gaps = self._read("coarse_gaps" if kind is Kind.RELATIVE else "absolute_coarse_gaps")
        return FakeCoarseSteps(self._leaf, gaps) if gaps else None


class FakeCoarseSteps(_Fake):
    gaps_further_out = _method("gaps_further_out")
    jump_at_edge = _method("jump_at_edge")

    def __init__(self, leaf, gaps):
        super().__init__(leaf)
        self.gaps = gaps


class FakeRounding(_Fake):
    error = property(_method("rounding_error"))
    has_lost_entries = property(_method("has_lost_entries"))
    value_overflows = property(_method("value_overflows"))
    is_lost_beyond_rounding = _method("is_lost_beyond_rounding")
    value_errors = _method("value_errors")
    elasticity = _method("elasticity")
    plain_error = _method("plain_error")
    errors_nearby = _method("errors_nearby")

    def location(self):
        return AT_WORST_ROUNDING
