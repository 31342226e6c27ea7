"""The last stage: does a gradient whose formula is right survive the user's dtypes?"""

import math
from dataclasses import replace

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.evidence import Evidence, Precision, RoundingEvidence
from jgradcheck._judge.findings import Agreement, Doubt, Fault, SlopeFinding
from jgradcheck._numerics.dataflow import Dataflow
from jgradcheck._options import Options

Objection = Fault | Doubt | None


def judge_rounding(evidence: Evidence, options: Options, finding: SlopeFinding) -> SlopeFinding:
    limit = options.max_rounding
    # A relative error means nothing where the true gradient is zero.
    has_scale = finding.reason not in (Agreement.ZERO_GRADIENT, Agreement.STATIONARY_POINT)
    if finding.at_precision.precision is Precision.OWN:
        # Differences were compared with the real gradient itself, so they bound its rounding.
        unknown = has_scale and limit is not None and finding.sensitivity > limit
        return finding.because(Doubt.ROUNDING_UNKNOWN) if unknown else finding

    rounding = finding.at_precision.rounding()
    finding = replace(finding, rounding=rounding.error if has_scale else math.nan)
    if limit == math.inf:
        return finding
    if rounding.value_overflows:
        return finding.because(Doubt.VALUE_OVERFLOWS)
    objection: Objection = None
    if math.isinf(rounding.error):
        objection = Fault.LOST_IN_DTYPE
    elif has_scale and limit is not None:
        objection = Fault.OVER_MAX_ROUNDING if rounding.error > limit else None
    elif has_scale:
        objection = _judge_lost_entries(rounding)
        if not isinstance(objection, Fault):  # However flat the value, a rule may be at fault.
            of_rules = _judge_rules(evidence.facts.flow, options, rounding)
            objection = of_rules if isinstance(of_rules, Fault) else objection or of_rules
    if objection is None:
        return finding
    return replace(finding, reason=objection, error=rounding.error, location=rounding.location())


def mark_cancellation(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """Note where a gap comes from rounding in float64 itself, and not from a wrong formula.

    The gradient of `(1 - cos(x)) / x**2` at 1e-7 is such a case. It fails all the same. Finding out
    compiles the derivative again, which we spare a rule that is checked alone and a large model.
    """
    if evidence.facts.judged_as_one_rule or finding.differences.in_group:
        return finding
    noise = finding.at_precision.cancellation(finding.locate())
    is_noise = finding.comparison.gap <= limits.NOISE_SAFETY_FACTOR * noise
    return replace(finding, by_cancellation=is_noise)


def _judge_lost_entries(rounding: RoundingEvidence) -> Objection:
    """Losing part of the gradient is a fault if the value itself still shows that change."""
    # Rounding alone does not explain an underflow, an overflow, or a sum that stops growing.
    unexplained = rounding.has_lost_entries and rounding.is_lost_beyond_rounding()
    if unexplained and _value_follows_slope(rounding):
        return Fault.LOST_IN_DTYPE
    limit = limits.MIN_ERROR_OF_LOST_ENTRY if unexplained else limits.MAX_ROUNDING_WHERE_FLAT
    if rounding.error > limit and not _value_follows_slope(rounding):
        return Doubt.FLAT_IN_DTYPE
    return None


def _judge_rules(flow: Dataflow, options: Options, rounding: RoundingEvidence) -> Objection:
    """A custom rule must be about as accurate as plain autodiff of its function."""
    error, safety = rounding.error, limits.NOISE_SAFETY_FACTOR
    one_pass = min(limits.MAX_ROUNDINGS_PER_PASS * flow.working, limits.MIN_ERROR_OF_LOST_ENTRY)
    if not flow.rule or error <= max(one_pass, limits.MAX_FREE_ROUNDING, options.rtol or 0.0):
        return None
    if (plain := rounding.plain_error()) is None:
        return Doubt.ROUNDING_UNKNOWN
    if error <= safety * plain:
        return None
    # Either figure may be luck at one point, so the rule must be worse at points nearby too.
    real_nearby, plain_nearby, emulated_nearby = rounding.errors_nearby()
    if min(error, real_nearby) <= safety * plain_nearby:
        return None
    # In a flat tail, a rule that works from the result, as y * (1 - y) does, has only the digits
    # that the result has. Rounding then explains its error, and the value is no more precise.
    is_saturated = rounding.elasticity() < limits.MAX_ELASTICITY_IN_SATURATION
    is_explained = is_saturated and real_nearby <= safety * emulated_nearby
    if is_explained and not _value_follows_slope(rounding, min(error, 1.0) / safety):
        return Doubt.FLAT_IN_DTYPE
    return Fault.IMPRECISE_RULE


def _value_follows_slope(
    rounding: RoundingEvidence, within: float = limits.MIN_ERROR_OF_LOST_ENTRY
) -> bool:
    """Whether the value in its own dtype does so at two steps or more. One could be luck."""
    return sum(error < within for error in rounding.value_errors()) > 1
