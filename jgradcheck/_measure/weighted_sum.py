"""What several leaves are judged by together: one weighted sum of the outputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jgradcheck._evaluate import leafwise
from jgradcheck._evaluate.evaluator import Derived
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._evaluate.staged import Staged
from jgradcheck._judge.evidence import Effort
from jgradcheck._measure.view import View
from jgradcheck._numerics import directions, ladder
from jgradcheck._numerics.comparison import finite_sizes, norm
from jgradcheck._numerics.ladder import Slopes
from jgradcheck._problem.vectors import place

# A ladder's expected noise must be this far below the gap that its weakest leaf is allowed, so that
# it does not blunt the sensitivity of the others.
_HEADROOM = 16


@dataclass(frozen=True)
class Kind:
    """A direction, and how the leaves share in the slope along it."""

    direction: Direction
    aligned: bool = False  # Autodiff's terms all have one sign, so a uniform error is sure to show.
    equalised: bool = True  # Strong leaves move less, so that all contribute alike.


ALIGNED = Kind(Direction((5, 0)), aligned=True)
NATURAL = Kind(Direction((5, 1), weighted=False), equalised=False)
SILENT = Kind(Direction((5, 1), absolute=True), equalised=False)  # For leaves without a gradient.
ABSOLUTE = tuple(Kind(Direction((5, 2 + k), absolute=True)) for k in range(4))


@dataclass(frozen=True)
class Share:
    """One leaf's part of a slope by autodiff, with its size as a `Comparison` has it."""

    analytic: float
    size: float
    spread: float = 0.0  # The norm of its terms.


class WeightedSum:
    """The outputs, summed with weights that even out their slopes along some leaves."""

    def __init__(self, evaluator: Staged, leaves: Sequence[int], rtol: float | None) -> None:
        self.evaluator = evaluator
        self.views = {leaf: View(evaluator, leaf, rtol, Effort.QUICK) for leaf in leaves}
        self.strictest = min(self.views.values(), key=lambda view: view.tolerance.relative)
        self.weights = evaluator.weights
        if self.weights.size > 1:
            evaluator.forget_gradient()  # Other weights give another.
            spans, tolerance = evaluator.outputs.spans, self.strictest.tolerance.relative
            self.weights = directions.equalising(self._sketches(), spans, tolerance)
            self.weights *= evaluator.weights
        self.size = norm(finite_sizes(evaluator.base) * self.weights)
        self.noise = self.strictest.noise * self.size
        self._shares: dict[tuple[Kind, int], Share] = {}

    def _sketches(self) -> Iterator[Slopes]:
        """The outputs' slopes from one difference, on the relative scale and on the absolute."""
        evaluator, step = self.evaluator, float(self.strictest.short[0])
        for kind in (NATURAL, ABSOLUTE[0]):
            yield ladder.one_rung(
                step, self._sides(kind, step), evaluator.base, self.strictest.noise
            )

    def _sides(self, kind: Kind, step: float) -> np.ndarray:
        evaluator, moves = self.evaluator, {leaf: self.drawn(kind, leaf) for leaf in self.views}
        with evaluator.precision():
            return evaluator.rows(evaluator.batches(moves, np.array([step, -step])), 2)

    @property
    def _gradient(self) -> Derived:
        return self.evaluator.pulled(self.weights)

    def drawn(self, kind: Kind, leaf: int) -> Any:
        guided = kind.aligned and self.evaluator.reverse
        guide = self._gradient.array(leaf) if guided else None
        return self.evaluator.leaves.drawn(kind.direction, leaf, guide)

    def share(self, kind: Kind, leaf: int) -> Share:
        if (kind, leaf) not in self._shares:
            evaluator, direction = self.evaluator, self.drawn(kind, leaf)
            if evaluator.reverse:
                gradient = self._gradient.array(leaf)
                total, squares = evaluator.leaves.sums(leafwise.terms, gradient, direction)
            else:
                tangent = evaluator.push({leaf: direction}).tangent()
                total, squares = leafwise.on_host(leafwise.terms, tangent, self.weights)
            total, spread = float(total), math.sqrt(squares)
            # Forward mode cannot align a direction, and a uniform error shows in the sum alone.
            size = abs(total) if kind.aligned else max(abs(total), spread)
            self._shares[kind, leaf] = Share(total, size, spread)
        return self._shares[kind, leaf]

    def allowed(self, kind: Kind, leaf: int) -> float:
        """The gap that a leaf's tolerance allows, if it moves as far as it would alone."""
        return self.views[leaf].tolerance.relative * self.share(kind, leaf).size

    def jitter(self, leaf: int) -> float:
        """Autodiff's own noise, relative to a leaf's gradient. NaN where it is not known."""
        evaluator = self.evaluator
        if evaluator.setting.linear or self.share(ALIGNED, leaf).size == 0:
            return 0.0
        if not evaluator.reverse or not (wobble := evaluator.wobbles[leaf]).size > 0:
            return math.nan
        return wobble.gap / wobble.size

    def is_silent(self, leaf: int) -> bool:
        """Whether a leaf's gradient is zero, or nothing but rounding."""
        if self.can_resolve(leaf):
            return False
        if self.share(ALIGNED, leaf).size == 0:
            return self.share(SILENT, leaf).size == 0
        faint = self.share(ALIGNED, leaf).spread <= self.noise / self.strictest.full[0]
        return faint and 2 * self.jitter(leaf) >= 1

    def can_resolve(self, leaf: int) -> bool:
        allowed = [self.allowed(kind, leaf) for kind in (ALIGNED, ABSOLUTE[0])]
        return all(0 < gap < math.inf and self.ladder_for(gap) is not None for gap in allowed)

    def ladder_for(self, allowed: float) -> np.ndarray | None:
        """The finest short ladder whose noise is far below a gap. None if there is none."""
        full, short = self.strictest.full, self.strictest.short
        # The coarsest rung of all is too bent to be of use without many finer ones.
        starts = reversed(range(1, max(int(np.argmax(full == short[0])), 1) + 1))
        ladders = (full[start : start + len(short)] for start in starts)
        return next((h for h in ladders if _HEADROOM * self._rounding / h[2] <= allowed), None)

    @cached_property
    def _rounding(self) -> float:
        """The expected noise in one value. The inputs round too, even if the value cancels."""
        spreads = finite_sizes(np.array([self.share(ALIGNED, i).spread for i in self.views]))
        return max(self.noise, self.strictest.noise * norm(spreads))

    def changes(self, kind: Kind, factors: Mapping[int, float], steps: np.ndarray) -> np.ndarray:
        """How the sum changes at each step, when the leaves that have a factor move."""
        evaluator = self.evaluator
        moves = {leaf: self.drawn(kind, leaf) for leaf in factors}
        with evaluator.precision():
            batches = evaluator.batches(moves, steps, factors)
            if evaluator.large and self.weights.size > 1:
                return np.array([self._change_on_device(outputs) for _, outputs in batches])
            rows = (row for batch in batches for row in evaluator.rows([batch], batch[0]))
            return np.array([ladder.changes(row, evaluator.base) @ self.weights for row in rows])

    def _change_on_device(self, outputs: Sequence[Any]) -> float:
        triples = zip(outputs, *self._on_device, strict=True)
        return sum(
            self.evaluator.leaves.sums(leafwise.weighted_change, *arrays)[0] for arrays in triples
        )

    @cached_property
    def _on_device(self) -> tuple[list[Any], list[Any]]:
        """The outputs at the point, and their cotangents, each as a batch of one."""
        evaluator = self.evaluator
        ((_, base),) = evaluator.batches({}, np.zeros(1))
        cotangents = evaluator.outputs.cotangents(self.weights, [y.dtype for y in base])
        return base, [place(c[None], y) for c, y in zip(cotangents, base, strict=True)]

    def climb(self, steps: np.ndarray, changes: np.ndarray, floor: float = 0.0) -> Slopes:
        evaluator, views = self.evaluator, self.views.values()
        known = ladder.Conditions(
            self.strictest.noise,
            scale=max(1.0, *map(evaluator.leaves.typical, self.views)),
            quantised=all(view.path.quantised for view in views),
            solver=any(view.path.solver for view in views),
            seam=min(view.tolerance.seam for view in views),
        )
        size = np.full(1, self.size)
        return ladder.climb(steps, size + changes[:, None], size, np.full(1, floor), known)
