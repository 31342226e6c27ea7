"""Does the gradient survive the user's precision? The real one against the widened one."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jgradcheck._program.path import roundoff
from jgradcheck._report.results import Cause
from jgradcheck._study.bench import Bench
from jgradcheck._study.finding import Evidence, Finding, Outcome
from jgradcheck._study.routes import Routes
from jgradcheck._verdict.comparison import norm
from jgradcheck._verdict.tolerance import agreement

# The emulated rounding is a sample, so a real error must be this multiple of it to count.
_MARGIN = 4
# Each opposite pair of these flips about every branch that the real rounding can flip.
_SAMPLES = 16
_SAMPLE_ROUNDINGS = 8  # How far the samples lie from the point, in unit roundoffs.
_RUINED = 1 / 2  # Not one bit of such a gradient is right.
_BLOCK = 2**18  # Entries whose temporaries stay in the cache.


def survival(routes: Routes, finding: Finding, leaf: int, largest: float) -> tuple[Finding, float]:
    """The finding, failed if rounding cannot explain the real gradient, and that one's error.

    `largest` is the largest signal among the leaves: the scale for a gradient that is zero.
    """
    own, bench = routes.own, finding.bench
    assert bench is not None
    x, u = routes.subject.xs[leaf], own.evaluator.paths[leaf].working
    # Losing half the digits is the least that calls for an explanation.
    gross = min(4 * u**0.5, 1 / 4)
    exact = bench.derivative(leaf)
    gap = own.derivative(leaf) - exact
    np.abs(gap, out=gap)
    scale = bench.scale(leaf) if bench.reverse else np.ones(1)
    noticeable = agreement(roundoff(x.dtype))
    if norm(gap) <= noticeable * norm(exact) and _is_slight(gap, exact, scale, gross):
        return finding, 0.0
    exact = np.where(np.isfinite(exact) & (scale > 0), exact, 0.0)
    gap[np.isnan(gap)] = np.inf
    gap[(gap < float(jnp.finfo(x.dtype).tiny)) | (scale == 0)] = 0  # Too small to be held at all.
    if finding.zero and norm(gap * scale) <= gross * largest:
        return finding, 0.0
    error = norm(gap) / (norm(exact) or np.inf) if np.isfinite(gap).all() else np.inf
    lost = _stands_out(gap, gross * np.abs(exact), scale)
    if lost.any() and np.isfinite(gap).all():
        # Rounding excuses no gradient that is mostly lost, if the value itself resolves the loss.
        # Only ill conditioning does, and the exact gradient shows that at the same neighbours.
        resolution = _SAMPLE_ROUNDINGS * u * norm(np.nan_to_num(own.weights * bench.evaluator.base))
        ruined = error > _RUINED and not finding.zero and norm(gap * scale) > resolution
        excuse = (
            bench if ruined and _is_one_sided(gap, exact, own.derivative(leaf)) else routes.rounded
        )
        lost &= _beyond_rounding(excuse, leaf, u, exact, gap, scale, lost)
    if not lost.any():
        return finding, error if error > noticeable and not finding.zero else 0.0
    position = int(np.argmax(np.where(lost, gap * scale, -1)))
    evidence = Evidence(bench.plain_direction(leaf), bench.weights, under_test=own)
    if bench.reverse:
        evidence = replace(evidence, entry=position, errors=np.where(lost, gap / np.abs(exact), 0))
    else:
        evidence = replace(evidence, output=position)
    failed = replace(
        finding,
        outcome=Outcome.DISAGREES,
        cause=Cause.LOST_IN_DTYPE,
        error=max(error, norm(gap * scale) / (norm(exact * scale) or 1.0)),
        evidence=evidence,
    )
    return failed, 0.0


def _is_one_sided(gap: np.ndarray, exact: np.ndarray, real: np.ndarray) -> bool:
    """Whether the real gradient only falls short, as a stalled sum does and noise does not."""
    return bool(norm(np.where(np.abs(real) > np.abs(exact), gap, 0.0)) < norm(gap) / _MARGIN**2)


def _is_slight(gap: np.ndarray, exact: np.ndarray, scale: np.ndarray, gross: float) -> bool:
    """Whether nothing stands out in any block: the usual case, in little memory."""
    scale = np.broadcast_to(scale, gap.shape)
    blocks = (slice(start, start + _BLOCK) for start in range(0, gap.size, _BLOCK))
    return not any(_stands_out(gap[b], gross * np.abs(exact[b]), scale[b]).any() for b in blocks)


def _stands_out(gap: np.ndarray, allowed: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The entries whose gap exceeds both their own allowance and the leaf's typical one.

    They are compared as they are, and as effects of a relative change in the input.
    """
    root = np.sqrt(max(gap.size, 1))
    return (gap > allowed) & (
        (gap > norm(allowed) / root) | (gap * scale > norm(allowed * scale) / root)
    )


def _beyond_rounding(
    rounded: Bench,
    leaf: int,
    u: float,
    exact: np.ndarray,
    gap: np.ndarray,
    scale: np.ndarray,
    suspects: np.ndarray,
) -> np.ndarray:
    spread = np.zeros_like(gap)
    for point in rounded.neighbours(_SAMPLE_ROUNDINGS * u, _SAMPLES):
        sample = np.abs(rounded.derivative(leaf, point) - exact)
        spread = np.maximum(spread, np.where(np.isfinite(sample), sample, gap))
        suspects = suspects & _stands_out(gap, _MARGIN * spread, scale)
        if not suspects.any():
            break
    return suspects
