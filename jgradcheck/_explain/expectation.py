"""The report of a check with `average_over`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from jgradcheck._evaluate.draws import Sampler
from jgradcheck._explain import bias
from jgradcheck._judge import thresholds as limits
from jgradcheck._judge.expectation import useful_sensitivity
from jgradcheck._judge.findings import Doubt, Fault
from jgradcheck._judge.verdict import overall
from jgradcheck._measure.rounds import LeafRounds
from jgradcheck._program.core.source import defined_at
from jgradcheck._report.figures import bound, count
from jgradcheck._report.results import Cause, Estimator, LeafResult, Report

_RARE_EVENT = (
    "In {} draws, moving the leaf never changed the function, though it can change what a draw "
    "does. Any slope comes from an event that is rarer than that. Check at a point where that "
    "event is common."
)
_HEAVY_TAIL = (
    "A few draws carry most of the spread{}, so a mean of {} draws proves nothing. That is a heavy "
    "tail or a rare event. Check at a point with tamer weights, or raise `max_draws` if it is a "
    "rare event."
)
_UNCONFIRMED = (
    "It is biased along a segment around the point, but a shorter segment has not confirmed that "
    "the bias is at the point itself. Raise `max_draws`, or check a little way off."
)
_NO_SLOPE = (
    "The slope of the mean is zero to within the noise of {} draws, so no bias can be measured "
    "against it. Check away from an optimum, or raise `max_draws` to at least {}."
)
_ROUNDING = (
    "The function's change is lost in its own rounding. Remove any large constant from it, or use "
    "a wider dtype."
)
_LEFT = "The draws stopped after another leaf had failed. To decide it, check it alone with `wrt`."
_UNSEEN_JUMP = (
    "A random branch can change the function by {:.3g}, and has not done so in {} draws. "
    "So rare an event could still change the slope. Check at a point where it is common."
)
_MIN_ERRORS_OF_SLOPE = 3
_LEAST_GROWTH = 2  # Advice on the draws is worth a new run only if it surely helps.
_NOISY = 20  # An estimator's deviation over its mean. A sound baseline leaves far less.
_MIN_DRAWS_FOR_TAIL = 4096  # Among fewer, the 128 largest values are not the tail.


def report_of(
    fn: Callable[..., Any], sampler: Sampler, leaves: Sequence[LeafRounds], seed: int
) -> Report:
    has_failed = any(isinstance(leaf.finding.reason, Fault) for leaf in leaves)
    problem, results = sampler.problem, [_result(x, has_failed) for x in leaves]
    biased = [k for k, leaf in enumerate(leaves) if leaf.finding.reason is Fault.BIASED]
    left_out = sum(leaf.aligned.non_finite for leaf in leaves if math.isfinite(leaf.finding.error))
    notes = [f"Left out as not finite: {count(left_out, 'draw')}."] if left_out else []
    return Report(
        function=defined_at(fn).name,
        verdict=overall(result.verdict for result in results),
        leaves=tuple(results),
        culprits=tuple(bias.culprits(problem, biased)) if biased else (),
        notes=(*problem.notes, *notes),
        evaluations=sampler.spent,
        seed=seed,
        backend=next(iter(problem.xs[0].devices())).platform,
        route="along segments, with a common key",
        averaged_over=problem.key_name,
        false_alarm_chance=limits.MAX_CHANCE_OF_FALSE_BIAS,
    )


def _result(rounds: LeafRounds, has_failed: bool) -> LeafResult:
    problem, leaf, finding = rounds.segments.sampler.problem, rounds.segments.leaf, rounds.finding
    result = LeafResult(
        path=problem.paths[leaf],
        order=1,
        mode="rev",
        verdict=rounds.verdict,
        error=float(finding.error),
        sensitivity=float(finding.sensitivity),
        shape=tuple(problem.xs[leaf].shape),
        dtype=problem.xs[leaf].dtype.name,
        supplied_by=problem.author.name if problem.author else "",
        estimator=Estimator(
            mean=rounds.at_point.size_of_mean(leaf),
            deviation=rounds.at_point.noise(leaf),
            draws=rounds.draws,
            convergence=tuple(rounds.history),
        ),
    )
    if finding.reason is Fault.BIASED:
        return replace(result, **bias.particulars(rounds))
    if finding.reason is Fault.NON_FINITE:
        share = f"{rounds.at_point.non_finite[leaf]:,} of {rounds.at_point.count:,}"
        detail = f"The estimator is NaN or infinite in {share} draws, where the function is finite."
        return replace(result, cause=Cause.NON_FINITE, detail=detail)
    if isinstance(finding.reason, Doubt):
        cause = Cause.UNDEFINED if finding.reason is Doubt.UNDEFINED else Cause.UNRESOLVED
        was_left = has_failed and not rounds.is_done
        return replace(result, cause=cause, detail=_LEFT if was_left else _why_undecided(rounds))
    return result


def _why_undecided(rounds: LeafRounds) -> str:
    reason, sample, bounds = rounds.finding.reason, rounds.aligned, rounds.segments.bounds
    draws, at_point = f"{sample.gap.count:,}", rounds.at_point
    if reason is Doubt.UNDEFINED:
        where = f"in {at_point.undefined:,} of {at_point.count:,} draws, so it has no mean"
        where = where if at_point.undefined else "on every segment through the point"
        return f"The function is NaN or infinite {where}. Check at a point inside its domain."
    if reason is Doubt.RARE_EVENT:
        return _RARE_EVENT.format(draws)
    if reason is Doubt.UNCONFIRMED_BIAS:
        return _UNCONFIRMED
    if reason is Doubt.UNRESOLVED:
        return _ROUNDING
    if reason is Doubt.HEAVY_TAIL and sample.gap.count >= _MIN_DRAWS_FOR_TAIL:
        index = max(bounds.tail_index(sample), sample.claimed.tail_index())
        fit = f" (a Pareto fit gives k = {index:.2f}, and the variance needs k < 0.5)" * (index < 2)
        return _HEAVY_TAIL.format(fit, draws)
    # A jump of that size would have shown as a true slope of half of it over the step.
    is_unseen = (bounds.jump or 0) > 4 * sample.true.largest * sample.step > 0
    unseen = f"{_UNSEEN_JUMP.format(bounds.jump, draws)} " if is_unseen else ""
    return unseen + _draws_needed(rounds)


def _draws_needed(rounds: LeafRounds) -> str:
    """An error falls with the root of the draws, so we can say about how many would decide."""
    sample, bounds, sampler = rounds.aligned, rounds.segments.bounds, rounds.segments.sampler
    if sample.gap.count < 2:
        return "The draws ran out before its turn. Raise `max_draws`, or check it alone with `wrt`."
    precise = min(sample.claimed, sample.true, key=lambda slope: slope.error)
    noise = _MIN_ERRORS_OF_SLOPE * precise.error
    slope = max(abs(precise.mean), noise)
    room = useful_sensitivity(bounds) * slope - bounds.floor(sample)
    if room <= 0:
        return _ROUNDING
    # The gap that chance will leave takes about two more standard errors.
    error = bounds.of_chance(sample, rounds.looks, sample.values.deviation) + 2 * sample.gap.error
    growth = max((error / room) ** 2, _LEAST_GROWTH)
    needed = f"{float(f'{sampler.spent * growth:.2g}'):,.0f}"
    if abs(precise.mean) < noise:
        return _NO_SLOPE.format(f"{sample.gap.count:,}", needed)
    reached = rounds.finding.sensitivity
    so_far = f"only a bias of {bound(reached)}" if reached < 1 else "no bias"
    is_noisy = bounds.jump is not None and sample.claimed.deviation > _NOISY * slope
    advice = " A baseline would cut the estimator's noise, and so the draws." if is_noisy else ""
    return f"So far {so_far} is ruled out. A `max_draws` of about {needed} would decide.{advice}"
