"""The evaluator of a large input, which widens each leaf only where the program uses it.

The point and its gradient in float64 would take eight times the memory of bfloat16 parameters.
Here the program runs in pieces instead, so that only a few leaves of either exist at a time.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._evaluate import leafwise, memory
from jgradcheck._evaluate.evaluator import NUDGE, DerivativeRun, Point
from jgradcheck._evaluate.leaves import AT_REST, Direction, floats
from jgradcheck._evaluate.pieces import Inputs, Memo, OnDemand, Outputs, Pieces, gathered
from jgradcheck._evaluate.staged import BATCH, RUNS, Staged
from jgradcheck._problem.vectors import place
from jgradcheck._program.analyses.cost import has_long_kernel
from jgradcheck._program.core.fingerprint import kept
from jgradcheck._program.core.trace import Program
from jgradcheck._program.interpreters.branches import branches
from jgradcheck._program.interpreters.widen import Widened
from jgradcheck._runtime.errors import Attempt

# A piece takes at least this many entries of leaves. That repays its dispatch, and in float64 it
# still fits in a processor's cache.
ENTRIES_PER_PIECE = 2**19


class Streamed(Staged):
    """Runs the traces of a large input one point at a time, and reduces on the device."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._memo: Memo = {}
        self._device_weights: tuple[np.ndarray, list[Any]] | None = None

    def pieces(
        self, role: str, program: Program, seeds: Sequence[Any] = (), run: Any = None
    ) -> Pieces:
        """A program as `run` interprets it, for seeds like these."""

        def build() -> Pieces:
            flat = partial(run or self.interpreter, program.jaxpr)
            consts, dtype = self.consts(program), self.leaves.dtype
            with self.scope():
                xs = [jax.typeof(x) for x in self.leaves.xs]
                xs = [x.update(dtype=dtype(x.dtype), weak_type=False) for x in xs]
                traced = Program.trace(lambda *args: flat(args), [*consts, *xs, *seeds]).pruned
            brief, in_place = self._is_brief(program, RUNS), has_long_kernel(program)
            # In the user's dtypes there is nothing to widen, and a cut might change the rounding.
            least = ENTRIES_PER_PIECE if self.widened else math.inf
            return Pieces(traced, least, brief=brief, in_place=in_place)

        if role not in self._programs:
            key = self._key(("pieces", role, self.device, ENTRIES_PER_PIECE), program)
            self._programs[role] = kept(key, build)
        return self._programs[role]

    def _inputs(self, program: Program, point: Point = (), seeds: Sequence[Any] = ()) -> Inputs:
        return Inputs(self.consts(program), point or self.leaves.at(AT_REST, 0), seeds, self.scope)

    def _interpret(
        self, role: str, program: Program, point: Point, seeds: Sequence[Any]
    ) -> Sequence[Any]:
        return gathered(self.pieces(role, program, seeds).run(self._inputs(program, point, seeds)))

    # The values.

    @cached_property
    def _values(self) -> Pieces:
        pieces = self.pieces("along", self.traces.values)
        if (allowed := self.setting.options.max_memory) is not None:
            with self.scope():
                memory.require_fit(pieces.peak_bytes, allowed)
        return pieces

    def _outputs_along(self, direction: Direction, steps: np.ndarray) -> Iterator[list[Any]]:
        """The outputs after each step."""
        return self._side_by_side(self._values, self.traces.values, direction, steps.tolist())

    def _side_by_side(
        self,
        pieces: Pieces,
        program: Program,
        direction: Direction,
        steps: Sequence[float],
        seeds: Sequence[Any] = (),
    ) -> Iterator[list[Any]]:
        """A program's results after each step.

        Several steps go through the pieces side by side. A leaf's direction is then drawn once for
        all of them, and dropped when its piece is done.
        """
        leaves, memo = self.leaves, self._memo if program is self.traces.values else None
        recent = lru_cache(max(len(piece.inputs) for piece in pieces.pieces))
        on_device = recent(lambda leaf: leaves.as_direction(leaf, direction.array(leaf)))
        shared = replace(direction, array=on_device)
        batch = BATCH if self.outputs.size <= leafwise.LARGE else 1
        for start in range(0, len(steps), batch):
            points = [leaves.at(shared, step) for step in steps[start : start + batch]]
            runs = [pieces.run(self._inputs(program, x, seeds), memo) for x in points]
            by_piece = list(zip(*runs, strict=True))
            self.meter.count(len(runs))
            yield from map(gathered, zip(*by_piece, strict=True))
            del by_piece, runs  # The next batch may need this memory.

    def along(self, direction: Direction, steps: np.ndarray) -> np.ndarray:
        values = np.empty((len(steps), self.outputs.size))
        for row, outputs in zip(values, self._outputs_along(direction, steps), strict=True):
            row[:] = self.outputs.pack(outputs)
        return values

    def sum_along(self, direction: Direction, steps: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each step is summed as it comes. In float64, only scalars leave the device."""

        def summed(outputs: Sequence[Any]) -> float:
            if not self.widened or weights.size == 1:
                return self.weighted_changes(self.outputs.pack(outputs)[None], weights).item()
            triples = zip(outputs, self._device_base, self._device_cotangents(weights), strict=True)
            return sum(floats([self.leaves.apply(leafwise.weighted_change, *x) for x in triples]))

        return np.array(list(map(summed, self._outputs_along(direction, steps))))

    @cached_property
    def _device_base(self) -> list[Any]:
        (base,) = self._outputs_along(AT_REST, np.zeros(1))
        return base

    def _device_cotangents(self, weights: np.ndarray) -> list[Any]:
        if self._device_weights is None or self._device_weights[0] is not weights:
            with self.scope():
                pairs = zip(self.cotangents(weights), self._device_base, strict=True)
                self._device_weights = weights, [place(c, like) for c, like in pairs]
        return self._device_weights[1]

    # The claimed derivative.

    def tangent_dtype(self, dtype: Any) -> Any:
        """The pieces widen a tangent where they use it, as they do any other input."""
        return leafwise.direction_dtype(dtype) if self.widened else dtype

    @property
    def _streams_gradient(self) -> bool:
        """A supplied gradient is kept whole, since its leaves need not come in autodiff's order."""
        return self.widened and self.reverse and self.setting.problem.claim.author is None

    def _run_derivative(self, point: Point, seeds: Sequence[Any]) -> DerivativeRun:
        if not self._streams_gradient:
            return super()._run_derivative(point, seeds)
        program, count, meter = self.traces.derivative, len(self.outputs.arrays), self.meter
        pieces = self.pieces("derivative", program, seeds)
        inputs = self._inputs(program, point, seeds)
        if not pieces.has_run:  # An error must come now, while another precision can be chosen.
            for _ in pieces.run(inputs):
                pass

        def start() -> Iterator[Outputs]:
            meter.count(1)
            return pieces.run(inputs)

        gradients = OnDemand(start, range(count, count + len(self.xs)))
        return DerivativeRun(self.outputs, list(map(gradients.output, range(count))), gradients)

    def in_order(self, leaves: Iterable[int]) -> list[int]:
        if not self._streams_gradient:
            return list(leaves)
        return sorted(leaves, key=self._ranks.__getitem__)

    @cached_property
    def _ranks(self) -> dict[int, int]:
        """For each leaf, the position of the piece that gives its gradient."""
        pieces = self.pieces("derivative", self.traces.derivative, self.cotangents(self.weights))
        count = len(self.outputs.arrays)
        return {k - count: rank for rank, x in enumerate(pieces.pieces) for k in x.outputs}

    def _is_clear_of_ties(self) -> bool:
        """A tie changes a branch on one side of the point or the other, so we compare branches.

        They are cheaper to compute than gradients, but only a large input repays compiling them.
        """
        interpreter, program = self.interpreter, self.traces.derivative
        if self.traces.has_opaque or not isinstance(interpreter, Widened):
            return False
        seeds = self.cotangents(self.weights)
        with Attempt("record the branches") as attempt:  # One inside a loop cannot be read.
            pieces = self.pieces("branches", program, seeds, partial(_checksums, interpreter))
        if attempt.error:
            return False
        steps, around = [0.0, NUDGE, -NUDGE], self.towards_neighbours(0)
        here, *beside = map(floats, self._side_by_side(pieces, program, around, steps, seeds))
        return all(taken == here for taken in beside)


def _checksums(interpreter: Widened, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    return [leafwise.checksum(jnp, choice) for choice in branches(interpreter, jaxpr, inputs)]
