"""The evaluator of a function that cannot be traced: one plain call for each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator, Point, Setting
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._numerics.dataflow import FLOAT64, Dataflow
from jgradcheck._problem.vectors import to_vector
from jgradcheck._program.analyses.dataflow import narrowest_cast
from jgradcheck._program.core.dtypes import narrowest, roundoff
from jgradcheck._program.interpreters.stepwise import LoopLimiter
from jgradcheck._runtime.deadline import Deadline
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.scope import interruptible

_MAY_HOLD_ANYTHING = {"foreign": True, "stepped": True, "threshold": True}


class Eager(Evaluator):
    """Calls the function on concrete arrays, as `jax.grad` does outside `jit`."""

    def __init__(self, setting: Setting, *, widened: bool, device: Any = None):
        problem, claimed = setting.problem, setting.problem.claim.roundoff
        inside = max(narrowest(problem.outputs.arrays), narrowest_cast(problem.fn, problem.xs))
        working = [max(roundoff(x.dtype), inside, claimed) for x in problem.xs]
        flows = [Dataflow(u, u, FLOAT64, claimed, **_MAY_HOLD_ANYTHING) for u in working]
        super().__init__(setting, flows, widened=widened, device=device)
        self._fn, self._values = problem.fn, problem.value_function(setting.mode)
        self._derivative = problem.claim.derivative(problem.fn, setting.mode, len(self.xs))
        self._deadline, self._limiter = Deadline(), LoopLimiter()

    def along(self, direction: Direction, steps: np.ndarray) -> np.ndarray:
        if steps.any():
            _ = self.base  # The first call has no time limit, so it must be at the point.
        values = np.full((len(steps), self.outputs.size), np.nan)
        moves = {leaf: direction.vector(leaf) * k for leaf, k in direction.factors.items()}
        self.meter.count(len(steps))
        shortest_endless_step = np.inf
        for row in np.argsort(np.abs(steps)):
            if abs(step := steps[row]) >= shortest_endless_step:
                break
            point = list(self.leaves.point)
            for leaf, move in moves.items():
                point[leaf] = self.leaves.placed(leaf, to_vector(self.xs[leaf]) + step * move)
            # An error means that the step left the domain, unless it happens at the point itself.
            attempt = Attempt("evaluate a step", unless=() if step else (Exception,))
            with attempt, self.scope(), interruptible():
                values[row] = self.outputs.pack(self._deadline(self._limiter, self._values, *point))
            if isinstance(attempt.error, TimeoutError):
                shortest_endless_step = abs(step)
        return values

    def _call(self) -> Sequence[Any]:
        return self._fn(*self.leaves.point)

    def _differentiate(self, point: Point, seeds: Sequence[Any]) -> Sequence[Any]:
        if not point:
            return self._derivative(*self.leaves.point, *seeds)
        with Attempt("take the derivative beside the point"):
            return self._derivative(*point, *seeds)
        likes = [*self.outputs.arrays, *(self.xs if self.reverse else self.outputs.arrays)]
        return [np.full(like.shape, np.nan, like.dtype) for like in likes]  # It left the domain.
