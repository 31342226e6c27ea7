"""Every verdict, and every threshold that a verdict rests on.

`judge` is a pure function of the evidence. Where it lacks a measurement, it returns the need for
it, and is called again once that is made. The functions below are in the order in which a leaf
meets them: the values, the mathematics, and then the gradient that the user really gets.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from jgradcheck._judge.evidence import (
    Arithmetic,
    Differences,
    Effort,
    EntryGap,
    Evidence,
    JointGap,
    Need,
    NotMeasured,
    PartResult,
    Route,
)
from jgradcheck._judge.findings import (
    Agreement,
    Decision,
    Doubt,
    Fault,
    Finding,
    Reason,
    Together,
)
from jgradcheck._judge.thresholds import (
    MAX_FREE_ROUNDING,
    MAX_NEGLIGIBLE_GAP,
    MAX_ROUNDING_WHERE_FLAT,
    MAX_ROUNDINGS_PER_PASS,
    MAX_SENSITIVITY_FOR_PASS,
    MIN_ERROR_OF_LOST_ENTRY,
    MIN_GAP_FOR_NOTE,
    NOISE_SAFETY_FACTOR,
    RTOLS_IN_SENSITIVITY,
    SMALL_GAP_FACTOR,
)
from jgradcheck._judge.tolerance import allowance
from jgradcheck._numerics.dataflow import FLOAT32, FLOAT64, Tolerance
from jgradcheck._options import Options
from jgradcheck._report.results import Cause, Verdict, worst

_ROUGH = {
    Cause.KINK: Doubt.KINK,
    Cause.JUMP: Doubt.JUMP,
    Cause.UNDEFINED: Doubt.UNDEFINED,
    Cause.UNRESOLVED: Doubt.TOO_FAST,
}
# The doubts about a whole leaf under which single entries can still be shown to be wrong.
_SWEPT_DOUBTS = (Doubt.KINK, Doubt.JUMP, Doubt.UNRESOLVED, Doubt.GREY_GAP, Doubt.LOOSE_SOLVER)
_CAREFUL = Effort.FULL_LADDER | Effort.MEASURED_NOISE
SKIPPED = Decision(Verdict.INCONCLUSIVE, Finding(Doubt.SKIPPED))


def judge(evidence: Evidence, options: Options) -> Decision | Need:
    """The decision on one leaf, or the measurement that it waits for."""
    try:
        finding = _judge_values(evidence) or _judge_mathematics(evidence)
        if isinstance(finding.reason, Agreement):
            return _pass(evidence, options, finding)
        if options.exhaustive and finding.reason in _SWEPT_DOUBTS:
            swept = _judge_entries(evidence, finding)
            finding = swept if swept.reason is Fault.DISAGREES else finding
        return _refuse(finding)
    except NotMeasured as missing:
        return missing.need


def judge_together(found: JointGap, effort: Effort) -> Together | Effort:
    """What a set of leaves shows along one direction, or the further effort that it calls for.

    No tolerance is spent on a set. It agrees only if each leaf, had it the whole gap, would agree
    without a closer look, or if several directions show no more than float32 constants can cause.
    """
    real_gap = found.gap - found.bar
    if found.rough or not found.bar <= found.allowed:
        if Effort.FULL_LADDER not in effort:
            # Finer steps may be absorbed, so they overrule a plain gap only if the noise is known.
            return _CAREFUL if real_gap > SMALL_GAP_FACTOR * found.allowed else Effort.FULL_LADDER
        if found.rough:
            return Together.ROUGH
        # Among a million ReLUs only fine steps cross no kink, and the next rung is mostly noise.
        return Together.BLURRED if Effort.CLOSE_RUNGS in effort else Effort.CLOSE_RUNGS
    if real_gap <= found.telling:
        # Without a gradient there is no size to go by, and coarser steps may yet show a slope.
        settled = found.allowed < math.inf or effort & (Effort.COARSE_RUNGS | Effort.FULL_LADDER)
        return Together.AGREES if settled else Effort.COARSE_RUNGS
    # The leaves' signs are random, so the gaps that constants cause add up as the norm does.
    slight = found.telling + MAX_ROUNDINGS_PER_PASS * min(found.constants, FLOAT32) * found.size
    if real_gap <= min(slight, found.allowed) and found.allowed < math.inf:
        return Together.AGREES if Effort.MORE_DIRECTIONS in effort else Effort.MORE_DIRECTIONS
    if real_gap <= MAX_ROUNDINGS_PER_PASS * found.constants * found.size:
        return Together.CONSTANTS_MAY_DIFFER
    return Together.DIFFERS


def least_telling_gap(tolerance: Tolerance, entries: int) -> float:
    """The relative gap that may be an error half missed, or one wrong entry among `entries`."""
    return tolerance.relative * min(MAX_NEGLIGIBLE_GAP, SMALL_GAP_FACTOR / entries**0.5)


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst of the verdicts. Where nothing was checked, nothing has passed."""
    return worst(list(verdicts) or [Verdict.INCONCLUSIVE])


def _refuse(finding: Finding) -> Decision:
    failed = isinstance(finding.reason, Fault)
    return Decision(Verdict.FAIL if failed else Verdict.INCONCLUSIVE, finding)


def _pass(evidence: Evidence, options: Options, finding: Finding) -> Decision:
    """The only place that makes a pass. An agreement has three more checks to survive."""
    if finding.reason is not Agreement.EMPTY:
        if options.exhaustive:
            finding = _judge_entries(evidence, finding)
        if isinstance(finding.reason, Agreement):
            finding = _judge_staircase(evidence, finding)
        if isinstance(finding.reason, Agreement):
            finding = _judge_precision(evidence, options, finding)
    if not isinstance(finding.reason, Agreement):
        return _refuse(finding)
    return Decision(Verdict.PASS, finding)


def _judge_values(evidence: Evidence) -> Finding | None:
    """A finding, if the values at the point decide the matter without any step."""
    if evidence.facts.overflowed:
        return Finding(Doubt.INPUT_OVERFLOWS)
    if not evidence.repeatable():
        return Finding(Doubt.NOT_REPEATABLE)
    if (error := evidence.reference_gap()) is not None:
        return Finding(Fault.REFERENCE_DIFFERS, error)
    if (error := evidence.forward_gap()) is not None:
        if not evidence.traces_alike():
            return Finding(Doubt.NOT_REPEATABLE)
        return Finding(Fault.FORWARD_DIFFERS, error)
    if evidence.facts.empty:
        return Finding(Agreement.EMPTY, error=0.0)
    return None


def _judge_mathematics(evidence: Evidence) -> Finding:
    """Is the derivative right in exact arithmetic?"""
    finding = _with_other_leaves(evidence) or _on_best_route(evidence)
    if finding.reason is Agreement.ZERO_GRADIENT:
        finding = _judge_zero(evidence, finding)
    if finding.reason is Doubt.UNRESOLVED:
        finding = _at_own_scale(evidence, finding)
    if evidence.facts.path.sampler and finding.reason in (Fault.DISAGREES, Doubt.GREY_GAP):
        # The gradient of a rejection sampler is the distribution's, and not that of one draw.
        return finding.because(Fault.DISAGREES if _has_wrong_rule(evidence) else Doubt.SAMPLER)
    if finding.reason is Doubt.GREY_GAP:
        return _judge_grey_gap(evidence, finding)
    if finding.reason is Doubt.UNRESOLVED or isinstance(finding.reason, Agreement):
        return _judge_parts(evidence, finding)
    return finding


def _with_other_leaves(evidence: Evidence) -> Finding | None:
    """What the leaf's set shows about it. None if it has to be measured alone."""
    membership = evidence.membership()
    if membership is None or evidence.finite_share() == 0:
        return None
    route = membership.route
    if not membership.agreed:
        return _by_one_difference(evidence, route) if _is_faithful(evidence, route) else None
    if route is Route.RETRACED and not _is_faithful(evidence, route):
        return None
    found, finding = _joint_finding(evidence, route, Effort.JOINT)
    if is_resolved(found):
        return finding.because(Agreement.MEASURED)
    if evidence.is_noise(route, Effort.JOINT):
        return replace(finding, reason=Agreement.ZERO_GRADIENT, error=0.0, sensitivity=math.inf)
    return None


def _by_one_difference(evidence: Evidence, route: Route) -> Finding | None:
    """One difference can fail a leaf, at a step that its set has shown to be good.

    A rule on its path must be wrong alone, or else the step must hold with all noise measured.
    """
    found, finding = _joint_finding(evidence, route, Effort.JOINT)
    if found.rough or not finding.gap.strays(found.tolerance.relative):
        return None
    facts = evidence.facts
    if facts.whole and not facts.surrogate and _any_fails(evidence.distinct_rules()):
        return finding.because(Fault.DISAGREES if is_plainly_wrong(found) else Fault.SLIGHTLY_OFF)
    found, finding = _joint_finding(evidence, route, Effort.JOINT | _CAREFUL)
    return finding.because(Fault.DISAGREES) if is_plainly_wrong(found) and not found.rough else None


def _joint_finding(evidence: Evidence, route: Route, effort: Effort) -> tuple[Differences, Finding]:
    found = evidence.differences(route, effort)
    (gap,), basis = found.comparisons.values(), Need("differences", (route, effort))
    finding = Finding(Doubt.UNRESOLVED, gap.error, sensitivity(found), gap=gap, basis=basis)
    return found, replace(finding, route=route, effort=effort)


def _on_best_route(evidence: Evidence) -> Finding:
    """Differences on the widest route that still computes the user's function."""
    path = evidence.facts.path
    if not evidence.facts.traced:
        # Code that we cannot trace may hide a cast, so wider inputs can only acquit it.
        if _is_faithful(evidence, Route.RETRACED):
            finding = _on_route(evidence, Route.RETRACED)
            if isinstance(finding.reason, Agreement):
                return finding
        return _on_route(evidence, Route.OWN)

    widened = evidence.arithmetic(Route.WIDENED)
    if widened is None or widened.derivative > FLOAT64:
        # A new trace may get rid of an island. Foreign code may take float64 and compute in less.
        noise = widened.derivative if widened else path.working
        retraced = None if path.foreign else evidence.arithmetic(Route.RETRACED)
        if retraced and retraced.derivative < noise and _is_faithful(evidence, Route.RETRACED):
            return _on_route(evidence, Route.RETRACED)
        if widened is None or not evidence.same_values(Route.WIDENED):
            return _on_route(evidence, Route.OWN)
        # If the widened gradient is right and the user's is another, precision will decide.
        finding = _on_route(evidence, Route.WIDENED)
        if finding.reason is Agreement.MEASURED or evidence.same_derivative(Route.WIDENED):
            return finding
        return _on_route(evidence, Route.OWN)

    finding = _on_route(evidence, Route.WIDENED)
    retrace = _is_worth_exact_constants(evidence, finding) and _is_faithful(
        evidence, Route.RETRACED
    )
    if retrace and _arithmetic(evidence, Route.RETRACED).derivative <= FLOAT64:
        return _on_route(evidence, Route.RETRACED)
    if isinstance(finding.reason, Agreement) or _is_faithful(evidence, Route.WIDENED):
        return finding
    return _second_opinion(evidence, finding, _on_route(evidence, Route.OWN))


def _is_faithful(evidence: Evidence, route: Route) -> bool:
    if evidence.arithmetic(route) is None:
        return False
    return evidence.same_values(route) and evidence.same_derivative(route)


def _is_worth_exact_constants(evidence: Evidence, finding: Finding) -> bool:
    """Whether there is a small gap, and rounded constants are left that might be its cause."""
    if evidence.facts.path.constants <= FLOAT64:
        return False
    if finding.reason is Doubt.GREY_GAP:
        return True
    notable = finding.reason is Agreement.MEASURED and _is_notable(evidence, finding)
    return notable and finding.failing_rtol is None


def _second_opinion(evidence: Evidence, widened: Finding, own: Finding) -> Finding:
    """Widening may have changed the meaning, as it does for code that rounds on purpose."""
    gaps = (Fault.DISAGREES, Fault.NON_FINITE, Doubt.GREY_GAP)
    same_values = evidence.same_values(Route.WIDENED)
    if widened.reason not in gaps:
        return own if own.reason is Agreement.MEASURED and not same_values else widened
    if own.reason is Agreement.MEASURED:
        would_have_seen_it = 2 * own.sensitivity < widened.error
        return own if would_have_seen_it else widened
    return widened if same_values or own.reason in gaps else own


def _on_route(evidence: Evidence, route: Route, effort: Effort = Effort.QUICK) -> Finding:
    """What differences on one route show, once they have had all the effort that they call for."""
    found = evidence.differences(route, effort)
    if (needed := _effort_needed(evidence, route, found)) not in effort:
        return _on_route(evidence, route, effort | needed)

    basis = Need("differences", (route, effort))
    finding = Finding(Doubt.UNRESOLVED, route=route, effort=effort, basis=basis)
    if found.rough:
        return _judge_rough(evidence, finding, found)
    if evidence.finite_share() == 0:
        overflows = route is not Route.OWN and evidence.rounding(route).value_overflows
        return Finding(Doubt.VALUE_OVERFLOWS if overflows else Doubt.UNDEFINED, route=route)
    if not _is_finite(found):
        return _judge_non_finite(evidence, finding)

    tolerance, comparisons = found.tolerance, found.comparisons.values()
    widest = max(comparisons, key=lambda comparison: comparison.excess(tolerance.relative))
    finding = replace(finding, error=_error(found), sensitivity=sensitivity(found), gap=widest)
    if is_plainly_wrong(found):
        return finding.because(Fault.DISAGREES)
    # A gap inside the tolerance of a large leaf may still come from one very wrong entry.
    if (entry := evidence.lone_defect(route, effort)) and is_wrong_entry(entry, tolerance):
        return replace(finding, reason=Fault.DISAGREES, basis=Need("lone_defect", (route, effort)))
    if widest.strays(tolerance.relative):
        return finding.because(Doubt.GREY_GAP)
    if is_resolved(found):
        return _with_failing_rtol(evidence, finding.because(Agreement.MEASURED))
    if evidence.is_noise(route, effort):
        return replace(finding, reason=Agreement.ZERO_GRADIENT, error=0.0, sensitivity=math.inf)
    return finding


def _effort_needed(evidence: Evidence, route: Route, found: Differences) -> Effort:
    if found.rough:
        return _CAREFUL
    if not _is_finite(found):
        return Effort.FULL_LADDER
    if is_plainly_wrong(found):
        return _CAREFUL
    relative, comparisons = found.tolerance.relative, found.comparisons.values()
    if any(c.strays(relative) for c in comparisons):
        return _CAREFUL | Effort.MORE_DIRECTIONS
    needed = Effort.QUICK
    if found.incomplete or any(c.bar > relative * c.scale for c in comparisons):
        needed |= Effort.FULL_LADDER
    # More directions average out the noise of narrow arithmetic, and chance cancellation.
    improvable = not _is_exact(evidence, route) or found.tolerance.stated
    suspicious = any(c.strays(MAX_NEGLIGIBLE_GAP * relative) for c in comparisons)
    if suspicious or (improvable and not is_resolved(found)):
        needed |= Effort.MORE_DIRECTIONS
    return needed


def _arithmetic(evidence: Evidence, route: Route) -> Arithmetic:
    """Of a route that is known to run."""
    arithmetic = evidence.arithmetic(route)
    assert arithmetic is not None
    return arithmetic


def _is_exact(evidence: Evidence, route: Route) -> bool:
    return _arithmetic(evidence, route).values <= FLOAT64


def _is_finite(found: Differences) -> bool:
    return all(math.isfinite(c.analytic) for c in found.comparisons.values())


def is_plainly_wrong(found: Differences) -> bool:
    """Whether a gap is beyond the bar, the grey band, and what constants do to the curvature."""
    return any(c.exceeds(found.tolerance.grey, found.tolerance) for c in found.comparisons.values())


def is_wrong_entry(entry: EntryGap, tolerance: Tolerance) -> bool:
    """The same for one entry. An error that a leaf is allowed may be uneven across it."""
    limit = SMALL_GAP_FACTOR * tolerance.relative
    beyond_own = entry.comparison.exceeds(limit, tolerance)
    return beyond_own and entry.comparison.gap > limit * entry.typical


def sensitivity(found: Differences) -> float:
    return min(c.sensitivity(found.tolerance.relative) for c in found.comparisons.values())


def is_resolved(found: Differences) -> bool:
    """Whether agreement would mean something."""
    stated = found.tolerance.relative if found.tolerance.stated else 0.0
    return sensitivity(found) <= max(MAX_SENSITIVITY_FOR_PASS, RTOLS_IN_SENSITIVITY * stated)


def _error(found: Differences) -> float:
    """The aligned direction measures a uniform error exactly. The others see what it averages."""
    aligned = found.comparisons["aligned"]
    others = [c.gap / c.scale for c in found.comparisons.values() if c.gap > c.bar]
    uniform = NOISE_SAFETY_FACTOR * aligned.gap / (aligned.scale or 1.0) >= max(others, default=0.0)
    return aligned.error if uniform else max(others)


def _tolerance(evidence: Evidence, finding: Finding) -> Tolerance:
    return evidence.differences(finding.route, finding.effort).tolerance


def _is_notable(evidence: Evidence, finding: Finding) -> bool:
    tolerance = _tolerance(evidence, finding)
    if tolerance.stated or evidence.facts.path.solver:
        return False
    found = finding.gap
    return (
        found.gap
        > NOISE_SAFETY_FACTOR * found.bar + MIN_GAP_FOR_NOTE * tolerance.relative * found.size
    )


def _with_failing_rtol(evidence: Evidence, finding: Finding) -> Finding:
    """Mark a gap that is inside the tolerance, though no constant on this route can explain it."""
    arithmetic, gap = _arithmetic(evidence, finding.route), finding.gap
    if not _is_notable(evidence, finding):
        return finding
    if gap.gap <= SMALL_GAP_FACTOR * arithmetic.constants * max(gap.size, gap.curvature):
        return finding
    # Half of the gap leaves room for the bar, and for the other directions of another run.
    return replace(finding, failing_rtol=gap.gap / gap.size / 2)


def _judge_rough(evidence: Evidence, finding: Finding, found: Differences) -> Finding:
    """Undecided, unless an entry that does have a derivative is wrong."""
    roughness = evidence.roughness(finding.route, finding.effort)
    finding = replace(finding, basis=Need("roughness", (finding.route, finding.effort)))
    if roughness.non_finite_entry:
        return _judge_non_finite(evidence, finding)
    if (entry := roughness.wrong_entry) and is_wrong_entry(entry, found.tolerance):
        return replace(finding, reason=Fault.DISAGREES, error=entry.comparison.error)
    return finding.because(_ROUGH[roughness.cause])


def _judge_non_finite(evidence: Evidence, finding: Finding) -> Finding:
    """A NaN gradient is a fault, unless it is zero times an infinity of the function's own."""
    if evidence.finite_share() < 1 or evidence.rough_elsewhere(finding.route):
        return finding.because(Doubt.UNDEFINED)
    return replace(finding, reason=Fault.NON_FINITE, error=math.inf)


def _judge_zero(evidence: Evidence, finding: Finding) -> Finding:
    """Autodiff gives zero, and differences see no slope. But could they have seen one?"""
    assert finding.basis is not None
    facts, unresolved = evidence.facts, finding.because(Doubt.UNRESOLVED)
    if not _is_exact(evidence, finding.route):
        return finding if evidence.is_constant(finding.route) else unresolved
    if not facts.traced:
        # A hidden cast would absorb the fine steps that float64 inputs invite.
        coarse = _on_route(evidence, Route.OWN, Effort.LONG_STEPS)
        return coarse if _is_clear_disagreement(coarse) else finding
    overridden = facts.path.rule or facts.path.stop
    if overridden and finding.gap.size == 0 and not facts.surrogate:
        # A rule or a stop may have dropped a slope that is too small to show beside the value.
        plain = evidence.plain_slope(finding.basis)
        if plain is None or 0 < MAX_SENSITIVITY_FOR_PASS * plain.change <= finding.gap.bar:
            return unresolved
        # A rule around foreign code stays in plain autodiff, so it has to pass alone.
        if facts.path.foreign and facts.whole and not _all_pass(evidence.rules_alone(opaque=True)):
            return unresolved
    return finding


def _is_clear_disagreement(finding: Finding) -> bool:
    """Long steps may overshoot the function's own scale. Then they find no clear slope."""
    return (
        finding.reason is Fault.DISAGREES
        and abs(finding.gap.numeric) > NOISE_SAFETY_FACTOR * finding.gap.bar
    )


def _at_own_scale(evidence: Evidence, finding: Finding) -> Finding:
    """A leaf whose effect is lost in the value's rounding gets longer steps, or is magnified."""
    if not _is_exact(evidence, finding.route):
        longer = _on_route(evidence, finding.route, Effort.LONG_STEPS)
        if longer.reason is Agreement.MEASURED or _is_clear_disagreement(longer):
            return longer
    if evidence.arithmetic(Route.MAGNIFIED) and evidence.same_derivative(Route.MAGNIFIED):
        magnified = _on_route(evidence, Route.MAGNIFIED)
        if magnified.reason in (Agreement.MEASURED, Fault.DISAGREES, Doubt.GREY_GAP):
            return magnified
    return finding


def _judge_grey_gap(evidence: Evidence, finding: Finding) -> Finding:
    """A gap beyond the tolerance, which rounded constants or a solver might still explain."""
    facts, gap, tolerance = evidence.facts, finding.gap, _tolerance(evidence, finding)
    # Where the slope crosses zero, it is a small difference of terms as large as the curvature.
    if gap.scale <= tolerance.constants * gap.curvature and _is_stationary(evidence, finding):
        return replace(finding, reason=Agreement.STATIONARY_POINT, sensitivity=math.inf)
    if tolerance.stated:
        return _slightly_off(evidence, finding)
    arithmetic = _arithmetic(evidence, finding.route)
    # Even a float64 program may hold an approximation that was fitted for float32.
    narrowest = max(arithmetic.constants, arithmetic.derivative, FLOAT32)
    beyond_constants = gap.strays(SMALL_GAP_FACTOR * allowance(narrowest))
    if (beyond_constants or facts.surrogate) and not facts.path.solver:
        return _slightly_off(evidence, finding)

    rules = Verdict.INCONCLUSIVE if facts.surrogate else _rules_behind_gap(evidence, finding)
    if rules is Verdict.FAIL:
        return _slightly_off(evidence, finding)
    if facts.path.solver:
        return finding.because(Doubt.LOOSE_SOLVER)
    if rules is Verdict.INCONCLUSIVE or finding.sensitivity > MAX_SENSITIVITY_FOR_PASS:
        return finding.because(Doubt.GREY_GAP)
    # The gap is there without any rule or stop, so it is owed to JAX's own rounded constants. It
    # could cancel as much of an error.
    blunted = finding.sensitivity + finding.error
    return replace(finding, reason=Agreement.ROUNDED_CONSTANTS, sensitivity=blunted)


def _rules_behind_gap(evidence: Evidence, finding: Finding) -> Verdict:
    """The verdict on the rules and stops on the leaf's path: do they cause its small gap?"""
    assert finding.basis is not None
    facts, tolerance = evidence.facts, _tolerance(evidence, finding)
    if (plain := evidence.plain_slope(finding.basis)) is None:
        return Verdict.INCONCLUSIVE
    if plain.change > NOISE_SAFETY_FACTOR * tolerance.grey * plain.size:
        return Verdict.INCONCLUSIVE  # That is far more than the gap, so plain autodiff is no guide.
    if plain.change > tolerance.relative * plain.size:
        return Verdict.FAIL
    if plain.complete:
        return Verdict.PASS
    if not facts.whole:  # It is an opaque rule, alone. Only its own solver can take the blame.
        return Verdict.INCONCLUSIVE if facts.path.solver else Verdict.FAIL
    rules = evidence.rules_alone(opaque=True)
    if _any_fails(rules):
        return Verdict.FAIL
    cleared = _all_pass(rules) and all(rule.sensitivity <= finding.error for rule in rules)
    return Verdict.PASS if cleared else Verdict.INCONCLUSIVE


def _slightly_off(evidence: Evidence, finding: Finding) -> Finding:
    """A fault. But where the curvature is large enough to excuse it, a rule must fail alone."""
    tolerance = _tolerance(evidence, finding)
    certain = finding.gap.exceeds(tolerance.relative, tolerance) or _has_wrong_rule(evidence)
    return finding.because(Fault.SLIGHTLY_OFF if certain else Doubt.GREY_GAP)


def _is_stationary(evidence: Evidence, finding: Finding) -> bool:
    """Whether two roundings of the input could bring the slope to zero, along every direction."""
    found = evidence.differences(finding.route, finding.effort)
    reach = found.tolerance.constants
    return all(c.scale <= c.bar + reach * c.curvature for c in found.comparisons.values())


def _judge_parts(evidence: Evidence, finding: Finding) -> Finding:
    """Through a whole model, a narrow island hides errors that show in its rule alone."""
    facts, arithmetic = evidence.facts, _arithmetic(evidence, finding.route)
    has_parts = facts.whole and facts.traced and facts.path.rule and not facts.surrogate
    unresolved = finding.reason is Doubt.UNRESOLVED
    coarse = unresolved or arithmetic.values > FLOAT32
    if not (has_parts and coarse and facts.path.opaque_in_derivative > FLOAT64):
        return finding
    rules = evidence.rules_alone(opaque=True)
    # A gap that only the island's noise excuses may come from any rule on the path.
    has_gap = finding.error > allowance(arithmetic.derivative)
    suspects = evidence.rules_alone(opaque=False) if has_gap else rules
    if _any_fails(suspects):
        error = max(rule.error for rule in suspects if rule.verdict is Verdict.FAIL)
        return replace(finding, reason=Fault.WRONG_RULE, error=error)
    if not unresolved or not rules or not _all_pass(rules):
        return finding
    # The rules vouch only for themselves. The code around them needs evidence of its own.
    around = evidence.around_rules()
    if around.verdict is Verdict.PASS:
        weakest = max(part.sensitivity for part in (*rules, around))
        return replace(finding, reason=Agreement.IN_PARTS, sensitivity=weakest)
    if around.verdict is Verdict.FAIL and _has_wrong_rule(evidence):
        return replace(finding, reason=Fault.WRONG_RULE, error=around.error)
    return finding


def _has_wrong_rule(evidence: Evidence) -> bool:
    """Whether a rule on the path fails alone. With a surrogate, it may be meant to."""
    facts = evidence.facts
    return facts.whole and not facts.surrogate and _any_fails(evidence.rules_alone(opaque=False))


def _any_fails(parts: Sequence[PartResult]) -> bool:
    return any(part.verdict is Verdict.FAIL for part in parts)


def _all_pass(parts: Sequence[PartResult]) -> bool:
    return all(part.verdict is Verdict.PASS for part in parts)


def clears_rule(tied: Sequence[Decision], rtol: float) -> bool:
    """Whether a rule's fault is gone when its operands move together, as the program moves them."""
    sharp = (decision.finding.sensitivity <= 2 * rtol for decision in tied)
    return all(decision.verdict is Verdict.PASS for decision in tied) and all(sharp)


def is_gauge(as_used: Sequence[Decision], scrambled: Sequence[Decision]) -> bool:
    """Whether a rule's fault cancels in its real cotangent, and shows in a scrambled copy of it.

    A fault that the copy hides too lies in entries that are merely unused, and is no gauge.
    """
    cancels = not any(decision.verdict is Verdict.FAIL for decision in as_used)
    measured = any(math.isfinite(decision.finding.sensitivity) for decision in as_used)
    return cancels and measured and any(decision.verdict is Verdict.FAIL for decision in scrambled)


def as_gauge(decision: Decision) -> Decision:
    """It is no pass: a real fault may cancel in one function, and show in the next."""
    if decision.verdict is not Verdict.FAIL:
        return decision
    return _refuse(decision.finding.because(Doubt.GAUGE))


def _judge_entries(evidence: Evidence, finding: Finding) -> Finding:
    """The sweep of `exhaustive=True`, whatever the reason for the agreement was."""
    entry = evidence.worst_entry(finding.route, finding.effort)
    if entry is None:
        return finding
    basis = Need("worst_entry", (finding.route, finding.effort))
    found = replace(finding, error=entry.comparison.error, basis=basis, gap=entry.comparison)
    if is_wrong_entry(entry, _tolerance(evidence, finding)):
        return found.because(Fault.DISAGREES)
    return _judge_grey_gap(evidence, found)


def _judge_staircase(evidence: Evidence, finding: Finding) -> Finding:
    """A search is flat between its steps, but follows a steady slope over a few of them."""
    stepped = evidence.facts.path.stepped
    if not stepped or not (coarse := evidence.coarse_gaps(finding.route, finding.effort)):
        return finding
    # Curvature changes a gap's sign with the side, and a lone jump doubles it as the step halves.
    gaps = [c.numeric - c.analytic for c in coarse]
    mean = sum(gaps) / len(gaps)
    steady = all(abs(gap - mean) <= MIN_ERROR_OF_LOST_ENTRY * abs(mean) for gap in gaps)
    limit = max(MAX_SENSITIVITY_FOR_PASS, _tolerance(evidence, finding).grey)
    if not steady or not all(c.strays(limit) for c in coarse):
        return finding
    # A wave that is far shorter than the steps leaves a steady gap too. But there autodiff's own
    # slope swings as widely along the step, so that its mean may well be the chord's.
    if evidence.slope_swing(finding.route) * coarse[0].size > MIN_ERROR_OF_LOST_ENTRY * abs(mean):
        return finding.because(Doubt.UNRESOLVED)
    # Steps may be what the author means. A solver or a rule stands for the function above them.
    path, is_rule_alone = evidence.facts.path, not evidence.facts.whole
    reason: Reason = Doubt.STAIRCASE
    if not path.quantised and (path.solver or is_rule_alone or _has_wrong_rule(evidence)):
        reason = Fault.MISSES_SLOPE
    return replace(finding, reason=reason, error=coarse[0].error)


def _judge_precision(evidence: Evidence, options: Options, finding: Finding) -> Finding:
    """Does the gradient survive the user's dtypes?"""
    limit, route = options.max_rounding, finding.route
    has_scale = finding.reason not in (Agreement.ZERO_GRADIENT, Agreement.STATIONARY_POINT)
    if route is Route.OWN:
        # Differences were held against the real gradient itself, so they bound its rounding.
        unknown = has_scale and limit is not None and finding.sensitivity > limit
        return finding.because(Doubt.ROUNDING_UNKNOWN) if unknown else finding

    rounding = evidence.rounding(route)
    finding = replace(finding, rounding=rounding.error if has_scale else math.nan)
    if limit == math.inf:
        return finding
    if rounding.value_overflows:
        return finding.because(Doubt.VALUE_OVERFLOWS)
    objection: Fault | Doubt | None = None
    if math.isinf(rounding.error):
        objection = Fault.LOST_IN_DTYPE
    elif has_scale and limit is not None:
        objection = Fault.OVER_MAX_ROUNDING if rounding.error > limit else None
    elif has_scale:
        objection = _judge_loss(evidence, route)
        if not isinstance(objection, Fault):  # However flat the value, a rule may be at fault.
            rules = _judge_rules_rounding(evidence, options, route)
            objection = rules if isinstance(rules, Fault) else objection or rules
    if objection is None:
        return finding
    return replace(
        finding, reason=objection, error=rounding.error, basis=Need("rounding", (route,))
    )


def _judge_loss(evidence: Evidence, route: Route) -> Fault | Doubt | None:
    """A gradient that is largely lost is a fault if the value keeps the change that it loses."""
    rounding = evidence.rounding(route)
    # Rounding alone does not explain an underflow, an overflow or a sum that stalls.
    unexplained = rounding.entries_lost and evidence.lost_beyond_rounding(route)
    if unexplained and _value_resolves(evidence, route):
        return Fault.LOST_IN_DTYPE
    ruined = rounding.error > (MIN_ERROR_OF_LOST_ENTRY if unexplained else MAX_ROUNDING_WHERE_FLAT)
    if ruined and not _value_resolves(evidence, route):
        return Doubt.FLAT_IN_DTYPE
    return None


def _judge_rules_rounding(
    evidence: Evidence, options: Options, route: Route
) -> Fault | Doubt | None:
    """A rule promises to be about as accurate as plain autodiff of its function."""
    path, error = evidence.facts.path, evidence.rounding(route).error
    free = max(
        min(MAX_ROUNDINGS_PER_PASS * path.working, MIN_ERROR_OF_LOST_ENTRY),
        MAX_FREE_ROUNDING,
        options.rtol or 0.0,
    )
    if not path.rule or error <= free:
        return None
    if (plain := evidence.plain_rounding(route)) is None:
        return Doubt.ROUNDING_UNKNOWN
    if error <= NOISE_SAFETY_FACTOR * plain:
        return None
    # Either figure may be luck at one point, so the rule must be worse around it too.
    nearby = evidence.rounding_nearby(route)
    if min(error, nearby.real) <= NOISE_SAFETY_FACTOR * nearby.plain:
        return None
    # In a flat tail, a rule that works from the result, as y * (1 - y) does, has only the digits
    # that the result has. Rounding then explains its error, and the value is no more precise.
    saturated = (
        evidence.elasticity(route) < MIN_ERROR_OF_LOST_ENTRY
        and nearby.real <= NOISE_SAFETY_FACTOR * nearby.emulated
    )
    if saturated and not _value_resolves(evidence, route, min(error, 1.0) / NOISE_SAFETY_FACTOR):
        return Doubt.FLAT_IN_DTYPE
    return Fault.IMPRECISE_RULE


def _value_resolves(
    evidence: Evidence, route: Route, within: float = MIN_ERROR_OF_LOST_ENTRY
) -> bool:
    """Whether the value, in its own dtype, follows the slope. At one step it might by luck."""
    return sum(error < within for error in evidence.value_errors(route)) > 1
