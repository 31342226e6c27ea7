"""The evaluator of a small input: a few compiled programs, whatever the number of leaves."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.evaluator import Point
from jgradcheck._evaluate.kernel import Kernel
from jgradcheck._evaluate.leafwise import direction_dtype
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._evaluate.staged import BATCH, RUNS, Staged
from jgradcheck._program.analyses.cost import footprint, has_long_kernel
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.trace import Program
from jgradcheck._program.interpreters.interpret import Interpreter


class Batched(Staged):
    """Runs each trace whole, and several steps at once."""

    @cached_property
    def step_kernel(self) -> Kernel:
        """It moves the leaves itself, so that one batch holds several steps."""
        program = self.traces.values
        single = partial(_stepped, self.interpreter, program.jaxpr)
        batch = 1 if has_long_kernel(program) else BATCH
        brief = self._is_brief(program, RUNS * len(self.xs))
        return self.kernel(single, "along", program, batch, footprint(program)[0], brief)

    def _batches(self, direction: Direction, steps: np.ndarray) -> Iterator[tuple[int, list[Any]]]:
        """The values after each step, as `Kernel` gives them. Call this inside `scope`."""
        leaves, dtypes = self.leaves, [direction_dtype(x.dtype) for x in self.xs]
        scaled = {leaf: direction.array(leaf) * k for leaf, k in direction.factors.items()}
        shared = self.consts(self.traces.values), leaves.point, leaves.with_zeros(scaled, dtypes)
        return self.step_kernel(shared, [steps.astype(np.float32)], self.meter)

    def along(self, direction: Direction, steps: np.ndarray) -> np.ndarray:
        values, done = np.empty((len(steps), self.outputs.size)), 0
        with self.scope():
            for count, outputs in self._batches(direction, steps):
                values[done : done + count] = self.rows(count, outputs)
                done += count
                del outputs  # The next batch may need this memory.
        return values

    def sum_along(self, direction: Direction, steps: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each batch is summed as it comes."""
        with self.scope():
            batches = (self.rows(*batch) for batch in self._batches(direction, steps))
            return np.concatenate([self.weighted_changes(rows, weights) for rows in batches])

    def _interpret(
        self, role: str, program: Program, point: Point, seeds: Sequence[Any]
    ) -> Sequence[Any]:
        if role not in self._programs:
            run, brief = partial(self.interpreter, program.jaxpr), self._is_brief(program, RUNS)
            key, in_place = self._key(role, program), has_long_kernel(program)
            self._programs[role] = jit_once(key, run, brief=brief, in_place=in_place)
        return self._programs[role]([*self.consts(program), *(point or self.leaves.point), *seeds])


def _stepped(interpreter: Interpreter, jaxpr: Any, shared: Any, row: Any) -> list[Any]:
    consts, point, directions = shared

    def move(x: Any, direction: Any) -> Any:
        dtype = direction_dtype(x.dtype)
        step = jax.lax.convert_element_type(row[0], dtype)
        return (x.astype(dtype) + step * direction.astype(dtype)).astype(x.dtype)

    return interpreter(jaxpr, [*consts, *map(move, point, directions)])
