"""Move every entry of a leaf alone, and look closely at those that seem wrong."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jgradcheck._differences.ladder import changes
from jgradcheck._differences.sweep import columns
from jgradcheck._study.finding import Evidence, Finding, Outcome
from jgradcheck._study.search import part
from jgradcheck._study.trial import Trial
from jgradcheck._study.view import View
from jgradcheck._verdict.comparison import norm
from jgradcheck._verdict.tolerance import GREY

_CLEARED_IN_A_ROW = 64  # Suspects are tried worst first. After this many, the rest are noise.


def sweep(view: View, finding: Finding, advance: Callable[[float], None]) -> Finding:
    """`finding`, unless one of the leaf's entries is wrong."""
    weights = Trial(view, view.short).weights
    direction = view.draw(view.absolute)
    whole = view.weighted_slope(direction, weights, view.short)
    # The middle rung of the best three: it has no extrapolation here to lean on.
    step = view.short[int(whole.rung[0]) + 1 + view.exact]
    positions = np.flatnonzero(direction)
    used, base = weights != 0, view.evaluator.base
    numeric = np.zeros(direction.size)
    for rows, up, down in columns(
        view.evaluator, view.leaf, positions, step * direction[positions]
    ):
        up, down = (changes(side[:, used], base[used]) @ weights[used] for side in (up, down))
        numeric[positions[rows]] = (up - down) / (2 * step)
        advance(len(up) / len(positions))

    if view.bench.reverse:
        analytic = view.terms(direction, weights)
    else:
        analytic = np.zeros(direction.size)
        for i in positions:
            analytic[i] = view.terms(part(direction, i, i + 1), weights).sum()
    tolerance = view.tolerance
    typical = norm(analytic) / np.sqrt(max(len(positions), 1))
    # An entry far below the typical one is mostly cancellation among the rounded constants.
    floor = max(tolerance.constants, tolerance.scatter) * typical
    rounding = view.noise * norm(np.where(used, weights * base, 0.0)) / step
    allowed = tolerance.relative * np.abs(analytic) + floor + 2 * rounding
    excess = np.nan_to_num(np.abs(analytic - numeric) / allowed, nan=0.0, posinf=np.inf)
    excess[~np.isfinite(numeric)] = 2.0  # The step left the domain, so it needs the full ladder.
    suspects = np.flatnonzero(excess > 1)
    for entry in suspects[np.argsort(-excess[suspects], kind="stable")][:_CLEARED_IN_A_ROW]:
        alone = part(direction, entry, entry + 1)
        found = view.compare(alone, weights, view.full)
        if not found.exceeds(tolerance.relative, tolerance) or found.gap <= floor:
            continue
        bar = norm(view.jitter(alone, weights, view.nudge))
        found = replace(found, bar=found.bar + bar)
        if found.exceeds(tolerance.relative, tolerance):
            beyond = found.exceeds(tolerance.grey, tolerance) and found.gap > GREY * floor
            outcome = Outcome.DISAGREES if beyond else Outcome.GREY
            evidence = Evidence(direction, weights, int(entry))
            return replace(finding, outcome=outcome, error=found.error, evidence=evidence)
    return finding
