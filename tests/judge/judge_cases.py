"""A table of cases for the judge, and the situations that several stages' cases share."""

import math
from dataclasses import dataclass, replace
from operator import attrgetter

import pytest
from evidence import AT_ENTRY, IN_FLOAT32, IN_FLOAT64, SOUND, FakeLeaf, slope

from jgradcheck import Verdict
from jgradcheck._judge.differences import EntryGap
from jgradcheck._judge.evidence import PartResult, PlainSlope, Precision, Roundoffs
from jgradcheck._judge.findings import Agreement, Doubt, Fault, Reason
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT32

_VERDICTS = {Agreement: "pass", Fault: "fail", Doubt: "inconclusive"}
_PATHS = {
    "precision": "at_precision.precision",
    "effort": "differences.effort",
    "in_group": "differences.in_group",
}


@dataclass(frozen=True)
class Case:
    reason: Reason
    leaf: FakeLeaf
    expected: dict
    not_measured: str | None

    def check(self):
        decision = self.leaf.decide()
        assert decision.finding.reason is self.reason
        assert decision.verdict == _VERDICTS[type(self.reason)]
        for name, value in self.expected.items():
            expected = pytest.approx(value, 0.01, nan_ok=True) if type(value) is float else value
            assert attrgetter(_PATHS.get(name, name))(decision.finding) == expected, name
        assert self.not_measured not in self.leaf.measured


class Cases(dict):
    """Cases by name."""

    def add(self, name, reason, *situations, expect=None, not_measured=None, **changes):
        """Expect `reason` for the `FakeLeaf` that has the keywords in `situations` and `changes`.

        `expect` has fields of the finding, or its `precision`, `effort` or `in_group`.
        `not_measured` names a measurement that the judge must not pay for.
        """
        assert name not in self and not_measured in (None, *SOUND)
        given = {key: value for part in (*situations, changes) for key, value in part.items()}
        self[name] = Case(reason, FakeLeaf(**given), expect or {}, not_measured)


def precisions(**roundoffs):
    """The situation in which these precisions can run, besides the function's own float32."""
    wider = {Precision[name.upper()]: value for name, value in roundoffs.items()}
    return {"roundoffs": {OWN: IN_FLOAT32} | wider}


def with_effort(effort, then, otherwise):
    return lambda spent: then if effort in spent else otherwise


def rules(*results):
    return {"rule": True, "checked_alone": results}


OWN, WIDENED, RETRACED, AMPLIFIED, OBSERVED = Precision
PASS, WRONG = Agreement.MEASURED, Fault.DISAGREES
IN_BFLOAT16 = Roundoffs(BFLOAT16, BFLOAT16, BFLOAT16)

# The tolerance of the float32 leaf is 7.6e-6, and a gap is small up to 6.1e-5.
AGREES, SMALL_GAP, OFF, NOISY = slope(), slope(3e-5), slope(0.5), slope(bound=10.0)
FLAT, STATIONARY = slope(analytic=0.0), slope(1e-8, analytic=0.0, curvature=1.0)
WRONG_ENTRY = EntryGap(OFF, typical=1.0, location=AT_ENTRY)
SLIGHTLY_OFF_ENTRY = replace(WRONG_ENTRY, comparison=SMALL_GAP)

SOUND_RULE = PartResult(Verdict.PASS, error=0.0, sensitivity=1e-5)
WRONG_RULE = PartResult(Verdict.FAIL, error=0.5, sensitivity=1e-5)
SKIPPED_RULE = PartResult(Verdict.INCONCLUSIVE, error=math.nan, sensitivity=math.inf)

FLOAT32_ONLY = precisions()
UNTRACED = precisions(retraced=IN_FLOAT64) | {"traced": False, "foreign": True}
ROUNDED_CONSTANTS = {"constants": FLOAT32} | precisions(
    widened=replace(IN_FLOAT64, constants=FLOAT32), retraced=IN_FLOAT64
)
KINK = {"nondifferentiable": True}
ZERO = {"differences": FLAT, "claims_zero": True}
RULES_CAUSE_GAP = {"plain_slope": PlainSlope(change=3e-5, size=1.0)}
SWEEP = {"exhaustive": True, "worst_entry": WRONG_ENTRY}
VALUE_OVERFLOWS = {"rounding_error": 0.0, "value_overflows": True}
