"""The evaluator of a function that cannot be traced: one plain call for each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator, Setting
from jgradcheck._numerics.dataflow import FLOAT64, Dataflow
from jgradcheck._problem.vectors import to_vector
from jgradcheck._program.analyses.dataflow import narrowest_cast
from jgradcheck._program.core.dtypes import roundoff
from jgradcheck._program.core.trace import Flat, differentiate
from jgradcheck._program.interpreters.stepwise import LoopLimiter
from jgradcheck._runtime.deadline import Deadline
from jgradcheck._runtime.scope import interruptible


class Eager(Evaluator):
    """Calls the function on concrete arrays, as `jax.grad` does outside `jit`."""

    def __init__(self, setting: Setting, fn: Flat, target: Flat, *, widened: bool, device: Any):
        narrowest = max(roundoff(y.dtype) for y in setting.outputs.arrays)
        narrowest = max(narrowest, narrowest_cast(fn, setting.xs))
        paths = []
        for x in setting.xs:
            working = max(roundoff(x.dtype), narrowest)
            paths.append(Dataflow(working, working, FLOAT64, FLOAT64, foreign=True, stepped=True))
        super().__init__(setting, paths, widened=widened, device=device)
        self._fn, self._target = fn, target
        self._deadline, self._limiter = Deadline(), LoopLimiter()

    def _values(self, leaf: int, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        outputs, x = self.outputs, to_vector(self.xs[leaf])
        values = np.full((len(steps), outputs.size), np.nan)
        endless = np.inf
        self.meter.count(len(steps))
        for row in np.argsort(np.abs(steps)):
            if abs(steps[row]) >= endless:
                break
            point = list(self.leaves.point)
            point[leaf] = self.leaves.placed(leaf, x + steps[row] * direction)
            try:
                with interruptible():
                    values[row] = outputs.pack(self._deadline(self._limiter, self._target, *point))
            except Exception as error:  # Outside the domain, unless it is the point itself.
                if steps[row] == 0:
                    raise
                endless = abs(steps[row]) if isinstance(error, TimeoutError) else endless
        return values

    def _base(self) -> np.ndarray:
        return self._values(0, np.zeros(to_vector(self.xs[0]).size), np.zeros(1))[0]

    def _plain_values(self) -> Sequence[Any]:
        return self._fn(*self.leaves.point)

    def _derive(self, point: Sequence[Any], seeds: Sequence[Any]) -> Sequence[Any]:
        return differentiate(self._fn, self.setting.mode, len(point))(*point, *seeds)
