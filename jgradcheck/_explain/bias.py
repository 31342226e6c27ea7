"""Explain a biased estimator: its worst entry, the pattern of the bias, and the line at fault."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jgradcheck._explain.rules import at_line
from jgradcheck._judge.expectation import SlopeSample
from jgradcheck._measure.rounds import LeafRounds
from jgradcheck._problem.expectation import Expectation
from jgradcheck._problem.vectors import width
from jgradcheck._program.analyses import forensics
from jgradcheck._program.analyses.authors import authors
from jgradcheck._program.analyses.forensics import Place
from jgradcheck._program.core.rules import rule_kind
from jgradcheck._program.core.walk import Site, sites
from jgradcheck._report.results import Cause, Culprit

_ENTRIES_TRIED = 5
_ERRORS_OF_CHANCE = 3.5  # A figure within this many standard errors of another is taken for it.
_MIN_ERRORS_OF_QUOTED_GAP = 4
_MAX_LINES_NAMED = 3

_MISSING = "The estimator's mean is zero, though the true slope is not. A term is missing."
_NO_FACTOR = "No one factor explains the gap, so look for a term that is missing or wrong."
_JUMP = (
    "A draw and a leaf together decide {} here, so the function jumps. Autodiff goes around the "
    "jump, and misses what it adds to the slope of the mean. Add a score-function term, sum over "
    "the outcomes, or smooth the step."
)
_STOP = "The path is cut here, at {}. Nothing else in the function can bias its gradient."


@dataclass(frozen=True)
class _Measured:
    """Draws along a direction of some length, which may be that of one entry."""

    sample: SlopeSample
    length: float
    entry: int | None = None

    @property
    def significance(self) -> float:
        gap = self.sample.gap
        return abs(gap.mean) / gap.error if gap.error else math.inf * bool(gap.mean) or 0


def particulars(rounds: LeafRounds) -> dict[str, Any]:
    """The fields of a biased leaf's result. They take some further draws."""
    segments, measured = rounds.segments, list(_measured(rounds))
    x = segments.sampler.problem.xs[segments.leaf]
    entries = [each for each in measured if each.entry is not None]
    clear = [each for each in entries if each.significance >= _MIN_ERRORS_OF_QUOTED_GAP]
    quoted = max(clear, key=lambda x: abs(x.sample.gap.mean) / x.length, default=measured[0])
    cause, detail = _pattern(rounds, measured, quoted)
    claimed, true = quoted.sample.claimed, quoted.sample.true
    index = None
    if quoted.entry is not None and width(x.dtype) == 1:
        index = tuple(map(int, np.unravel_index(quoted.entry, x.shape)))
    return {
        "cause": cause,
        "detail": detail,
        "index": index,
        "analytic": claimed.mean / quoted.length,
        "analytic_uncertainty": claimed.error / abs(quoted.length),
        "numeric": true.mean / quoted.length,
        "uncertainty": true.error / abs(quoted.length),
    }


def _measured(rounds: LeafRounds) -> Iterator[_Measured]:
    """The draws that confirmed the bias, and then others for as long as the budget lasts."""
    segments, suspicion, scale = rounds.segments, rounds.suspicion, rounds.segments.scale
    assert suspicion is not None
    step, mean = suspicion.shorter.step, rounds.at_point.mean(segments.leaf)

    def length(direction: np.ndarray) -> float:
        return float(np.linalg.norm(direction * scale))

    if scale.size == 1:
        yield _Measured(suspicion.shorter, float(suspicion.direction[0] * scale[0]), 0)
        return
    yield _Measured(suspicion.shorter, length(suspicion.direction))
    # The draws with random signs say little yet if the bias was plain, and then the mean does.
    ranks = [np.argsort(-np.abs(guess)) for guess in (rounds.gap_by_entry, mean * scale)]
    entries = list(dict.fromkeys(np.stack(ranks, axis=1).ravel().tolist()))[:_ENTRIES_TRIED]
    directions: list[tuple[np.ndarray, int | None]] = [(segments.towards(mean), None)]
    directions += [(np.arange(scale.size) == entry, entry) for entry in entries]
    draws = segments.sampler.rounded(2 * suspicion.shorter.gap.count)
    for direction, entry in directions:
        if draws <= segments.sampler.left:
            yield _Measured(segments.sample(direction, step, draws), length(direction), entry)


def _pattern(
    rounds: LeafRounds, measured: Sequence[_Measured], quoted: _Measured
) -> tuple[Cause | None, str]:
    samples, bounds = [each.sample for each in measured], rounds.segments.bounds

    def fits(factor: float) -> bool:
        return all(
            abs(x.claimed.mean - factor * x.true.mean)
            <= _ERRORS_OF_CHANCE * _error_of_misfit(x, factor) + bounds.floor(x)
            for x in samples
        )

    if all(abs(x.true.mean) <= _ERRORS_OF_CHANCE * x.true.error for x in samples):
        return None, "The estimator's mean is not zero, though the true slope is."
    if fits(0):
        return Cause.ZERO, _MISSING
    factor, error = _factor(samples)
    clear = sum(
        each.significance >= _ERRORS_OF_CHANCE for each in measured if each.entry is not None
    )
    is_scalar = len(measured) == 1 and quoted.entry is not None
    if not fits(factor) or (len(measured) == 1 and not is_scalar):
        return None, _NO_FACTOR if len(measured) > 1 else ""
    if fits(-1):
        return Cause.FLIPPED_SIGN, "The estimator's mean has the wrong sign."
    sentence = f"The estimator's mean is {factor:.3g} ± {error:.1g} times the true slope."
    hint = _hint(rounds.segments.sampler.problem, factor, error)
    if is_scalar or clear == 1:  # One number is always some multiple of another.
        return None, f"{sentence} {hint or 'Look for a term that is missing or wrong.'}"
    alike = f"{sentence.removesuffix('.')}, in each entry as far as the draws can tell."
    return Cause.CONSTANT_FACTOR, f"{alike} {hint}".strip()


def _error_of_misfit(sample: SlopeSample, factor: float) -> float:
    """The standard error of `claimed - factor * true`. The three variances give the covariance."""
    claimed, true, gap = (x.error**2 for x in (sample.claimed, sample.true, sample.gap))
    return math.sqrt(max(claimed + factor**2 * true - factor * (claimed + true - gap), 0))


def _factor(samples: Sequence[SlopeSample]) -> tuple[float, float]:
    """The ratio of the claimed slopes to the true ones, and its standard error."""
    true, claimed = np.transpose([(x.true.mean, x.claimed.mean) for x in samples])
    factor = float(claimed @ true / (true @ true))
    errors = np.array([_error_of_misfit(sample, factor) for sample in samples])
    weights = true / np.maximum(errors, np.abs(true).max() * np.finfo("float32").eps) ** 2
    return float(weights @ claimed / (weights @ true)), float(weights @ true) ** -0.5


def _hint(problem: Expectation, factor: float, error: float) -> str:
    """A sentence on the factor, if the length of a sum in the estimator explains it."""
    hints: dict[float, str] = {}
    of_leaves = {length for x in problem.xs for length in x.shape}  # Those count no samples.
    for n in sorted(forensics.lengths_of_sums(problem.estimator) - of_leaves - {0, 1}):
        hints[n] = f"That fits {n}: look for a sum over {n} terms in place of their mean."
        hints[1 / n] = f"That fits 1/{n}: look for a mean over {n} terms in place of their sum."
        hints[1 - 1 / n] = (
            f"That fits {n - 1}/{n}: look for a baseline that is the mean of {n} samples, and "
            "includes the sample that it is subtracted from."
        )
    nearest = min(hints, key=lambda each: abs(each - factor), default=math.inf)
    is_sharp = _ERRORS_OF_CHANCE * error < min(abs(factor), abs(1 - factor))
    return hints[nearest] if is_sharp and abs(nearest - factor) <= _ERRORS_OF_CHANCE * error else ""


def culprits(problem: Expectation, leaves: Sequence[int]) -> list[Culprit]:
    """Autodiff of a smooth function is unbiased. So a lone departure from that is the cause."""
    if (author := problem.author) is not None:
        why = "Its mean over the keys is not the gradient of the function's mean."
        return [
            Culprit(name=author.name, file=author.file, line=author.line, call_site=None, why=why)
        ]
    mask, draws = sum(1 << leaf for leaf in leaves), problem.draws

    def lines(found: dict[Site, int]) -> list[Place]:
        places = (Place.as_written(site) for site, reached in found.items() if reached & mask)
        return list({place.line: place for place in places}.values())

    branches, stops = lines(draws.branches), lines(draws.stops)
    rules = (site for site in sites(problem.values.jaxpr) if rule_kind(site))
    has_own_rule = any(not authors(site).function.in_jax for site in rules)
    places = branches or stops
    if has_own_rule or (branches and stops) or len(places) > _MAX_LINES_NAMED:
        return []
    return [at_line(x, (_JUMP if branches else _STOP).format(x.operation)) for x in places]
