"""The noise in the claimed derivative itself, as it shows between neighbouring points."""

import math

import numpy as np

from jgradcheck._evaluate.evaluator import NEIGHBOURS, NUDGE, Evaluator
from jgradcheck._judge.thresholds import MIN_TOLERANCE
from jgradcheck._numerics.arrays import finite_sizes, masked_product, norm
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._program.interpreters.widen import EXAGGERATION
from jgradcheck._runtime.errors import Attempt

WIDER_NUDGE = 64 * NUDGE  # A smooth derivative changes 64 times more there; a jump, no more.
# The finest third of the steps starts here. What a function does below it is taken for noise.
_RESOLUTION = 2.0**-33


class DerivativeNoise:
    """For one leaf. With `careful`, it also measures what opaque operations amplify.

    Attributes:
        is_narrow: Whether the derivative has arithmetic narrower than float64.
    """

    def __init__(self, evaluator: Evaluator, leaf: int, *, careful: bool = False) -> None:
        self._evaluator, self._leaf, self._careful = evaluator, leaf, careful
        self.is_narrow = evaluator.derivative_roundoff(leaf) > FLOAT64
        # The smallest relative move that changes how the derivative is rounded.
        self._nudge = 2 * evaluator.derivative_roundoff(leaf) if self.is_narrow else NUDGE
        self._ranges: dict[float, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def may_jump(self) -> bool:
        return not self.is_narrow and self._leaf in self._evaluator.discontinuous

    def of_slope(self, vector: np.ndarray, weights: np.ndarray, *, aligned: bool = False) -> float:
        """The noise in the claimed slope along a vector."""
        scatter, coherent = self._scatter(vector, weights), 0.0
        if aligned:  # A term that is all noise gave the direction its sign, so such terms add up.
            terms = self._evaluator.terms(self._leaf, vector, weights)
            coherent = float(scatter[2 * scatter >= np.abs(terms)].sum())
        of_opaque = self._of_opaque_operations(vector, weights)
        return max(norm(scatter) + coherent, of_opaque, self._below_resolution(vector, weights))

    def _below_resolution(self, vector: np.ndarray, weights: np.ndarray) -> float:
        """How much the slope changes, smoothly, within the steps that differences treat as noise.

        Differences cannot follow a function on that scale, and give its average slope instead. A
        softmax of scores near 1e11 is an example.
        """
        near = norm(self.term_ranges(vector, weights, self._nudge))
        size = norm(self._evaluator.terms(self._leaf, vector, weights))
        if self.is_narrow or not near * (_RESOLUTION / NUDGE) > MIN_TOLERANCE * size:
            return 0.0
        far = norm(self.term_ranges(vector, weights, WIDER_NUDGE))
        grows_with_distance = 1 / 2 < far / near / (WIDER_NUDGE / NUDGE) < 2
        return far * (_RESOLUTION / WIDER_NUDGE) if grows_with_distance else 0.0

    def of_cancellation(self, vector: np.ndarray, weights: np.ndarray) -> float:
        """How far the slope moves when every intermediate result is off by a float64 rounding."""
        evaluator = self._evaluator
        if evaluator.perturbed is not None and not evaluator.linear:
            with Attempt("perturb the derivative"):
                return self._change_under(evaluator.perturbed, vector, weights) / EXAGGERATION
        return 0.0

    def is_all_noise(self, vector: np.ndarray, weights: np.ndarray) -> bool:
        """Whether the claimed slope is zero, or nothing but rounding."""
        terms = self._evaluator.terms(self._leaf, vector, weights)
        return not terms.any() or 2 * norm(self._scatter(vector, weights)) >= norm(terms)

    def _scatter(self, vector: np.ndarray, weights: np.ndarray) -> np.ndarray:
        near = self.term_ranges(vector, weights, self._nudge)
        if not self.may_jump:
            return near
        # Right beside 0, the slope of sin(x) / x is all cancellation. Unlike a tie, that fades.
        return np.minimum(near, self.term_ranges(vector, weights, WIDER_NUDGE))

    def _of_opaque_operations(self, vector: np.ndarray, weights: np.ndarray) -> float:
        """How far the terms move when the operands of narrow, opaque code are rounded otherwise."""
        dithered = self._evaluator.dithered if self.is_narrow and self._careful else None
        return self._change_under(dithered, vector, weights) if dithered else 0.0

    def _change_under(self, other: Evaluator, vector: np.ndarray, weights: np.ndarray) -> float:
        changed, exact = (e.terms(self._leaf, vector, weights) for e in (other, self._evaluator))
        return norm(finite_sizes(changed - exact))

    def term_ranges(self, vector: np.ndarray, weights: np.ndarray, step: float) -> np.ndarray:
        """How far each term of the claimed slope ranges over neighbours a relative `step` away."""
        evaluator, leaf = self._evaluator, self._leaf
        # A gradient does not depend on the vector, so the last one for these weights is reused.
        is_known = step in self._ranges and self._ranges[step][0] is weights
        if not (evaluator.reverse and is_known):
            # At a tie we take twice the neighbours, because a failure may rest on their agreeing.
            count = NEIGHBOURS * (2 if leaf in evaluator.discontinuous else 1)
            low, high = np.inf, -np.inf
            for point in evaluator.neighbours(step, count):
                if evaluator.reverse:
                    near = evaluator.pull(weights, point).gradient(leaf)
                else:
                    near = evaluator.push({leaf: vector}, point).tangent()
                low, high = np.fmin(low, near), np.fmax(high, near)
            self._ranges[step] = weights, finite_sizes(np.subtract(high, low))
        factors = vector if evaluator.reverse else weights
        return np.abs(masked_product(self._ranges[step][1], factors))


def relative_scatter(evaluator: Evaluator, leaf: int) -> float:
    """A leaf's noise over its gradient, from runs that all leaves share. NaN if it is not known."""
    if evaluator.linear:
        return 0.0
    if not evaluator.reverse:
        return math.nan
    scatter = evaluator.gradient_scatter[leaf]
    return scatter.gap / (scatter.size or math.nan)
