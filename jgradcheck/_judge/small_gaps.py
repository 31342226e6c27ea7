"""Gaps that are beyond the tolerance, but within what several rounded constants can add up to.

A slightly wrong rule causes such a gap too. To tell the two apart, we take the rules and stops out
of the program: a gap that remains is the constants', and one that goes away is the rules'.
"""

import math
from dataclasses import replace

from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.evidence import Evidence
from jgradcheck._judge.findings import Agreement, Doubt, Fault, SlopeFinding
from jgradcheck._judge.parts import all_pass, any_fails, has_wrong_rule
from jgradcheck._judge.tolerance import allowance
from jgradcheck._numerics.dataflow import FLOAT32
from jgradcheck._report.results import Verdict


def judge_small_gap(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    facts, roundoffs = evidence.facts, finding.at_precision.roundoffs
    if _is_stationary(finding):
        return replace(finding, reason=Agreement.STATIONARY_POINT, sensitivity=math.inf)
    # Even a float64 program may hold an approximation that was fitted for float32.
    narrowest = max(roundoffs.constants, roundoffs.derivative, FLOAT32)
    of_constants = limits.MAX_SMALL_GAP_IN_TOLERANCES * allowance(narrowest)
    too_large = finding.comparison.exceeds(of_constants)
    has_no_excuse = (too_large or facts.surrogate) and not facts.flow.solver
    if has_no_excuse or finding.differences.tolerance.is_rtol:
        return _slightly_off(evidence, finding)

    rules = Verdict.INCONCLUSIVE if facts.surrogate else _verdict_on_rules(evidence, finding)
    if rules is Verdict.FAIL:
        return _slightly_off(evidence, finding)
    if facts.flow.solver:
        return finding.because(Doubt.LOOSE_SOLVER)
    if rules is Verdict.INCONCLUSIVE or finding.sensitivity > limits.MAX_SENSITIVITY_FOR_PASS:
        return finding.because(Doubt.SMALL_GAP)
    # The constants' gap could cancel an error of the same size, so the check is less sensitive.
    sensitivity = finding.sensitivity + finding.error
    return replace(finding, reason=Agreement.ROUNDED_CONSTANTS, sensitivity=sensitivity)


def _is_stationary(finding: SlopeFinding) -> bool:
    """Whether two roundings of a constant could bring the slope to zero, along every direction."""
    reach, worst = finding.differences.tolerance.of_curvature, finding.comparison
    comparisons = finding.differences.comparisons.values()
    everywhere = all(c.scale <= c.bound + reach * c.curvature for c in comparisons)
    return everywhere and worst.scale <= reach * worst.curvature


def _verdict_on_rules(evidence: Evidence, finding: SlopeFinding) -> Verdict:
    """Fail if the rules and stops cause the gap, and pass if they are shown not to."""
    facts, tolerance = evidence.facts, finding.differences.tolerance
    plain = evidence.rules.plain_slope(finding.locate())
    # If plain autodiff is much further off than the gap, it is no guide to the gap's cause.
    far_off = limits.NOISE_SAFETY_FACTOR * tolerance.small_gap_limit
    if plain is None or plain.change > far_off * plain.size:
        return Verdict.INCONCLUSIVE
    if plain.change > tolerance.relative * plain.size:
        return Verdict.FAIL
    if plain.complete:
        return Verdict.PASS
    if facts.judged_as_one_rule:  # It is itself irreplaceable, so only a solver can excuse it.
        return Verdict.INCONCLUSIVE if facts.flow.solver else Verdict.FAIL
    rules = evidence.rules.checked_alone(irreplaceable=True)
    if any_fails(rules):
        return Verdict.FAIL
    sharp_enough = all(rule.sensitivity <= finding.error for rule in rules)
    return Verdict.PASS if all_pass(rules) and sharp_enough else Verdict.INCONCLUSIVE


def _slightly_off(evidence: Evidence, finding: SlopeFinding) -> SlopeFinding:
    """A fault. But where the curvature is large enough to excuse it, a rule must fail alone."""
    tolerance = finding.differences.tolerance
    beyond_curvature = finding.comparison.exceeds(tolerance.relative, tolerance.of_curvature)
    certain = beyond_curvature or has_wrong_rule(evidence)
    return finding.because(Fault.SLIGHTLY_OFF if certain else Doubt.SMALL_GAP)
