"""The evaluator of a traced function: a few compiled programs, whatever the number of leaves."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator, Point, Setting
from jgradcheck._evaluate.kernel import Kernel, Single
from jgradcheck._evaluate.leafwise import direction_dtype
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._numerics.arrays import finite_sizes
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._problem.problem import Traces
from jgradcheck._problem.vectors import to_host
from jgradcheck._program.analyses.cost import footprint, has_long_kernel, kink_count
from jgradcheck._program.core.features import is_batchable
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.trace import Program, evaluate
from jgradcheck._program.core.walk import union
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.widen import EXAGGERATION, Widened
from jgradcheck._runtime.errors import Attempt

BATCH = 8  # The four quick steps, on both sides of the point.
# Below this many computed entries in all its runs, optimising a program costs more than it saves.
_MIN_ENTRIES_TO_OPTIMISE = 2**29
RUNS = 32  # About how often a derivative runs, and the kernel for each leaf.
# Relative steps at which noise is sampled: far enough to be clear of a tie at the point itself.
_NOISE_STEPS = 2.0**-36 * np.arange(1, BATCH + 1)


class Staged(Evaluator):
    """Runs traces through an interpreter. In the user's dtypes, the derivative is simply jitted."""

    def __init__(self, setting: Setting, traces: Traces, interpreter: Interpreter, device: Any):
        widened = isinstance(interpreter, Widened)
        super().__init__(setting, traces.flows, widened=widened, device=device)
        self.traces, self.interpreter = traces, interpreter
        self.runs_on = device or self.xs[0].addressable_shards[0].device
        self._consts: dict[Program, list[Any]] = {}
        self._jitted: dict[str, Any] = {}

    def with_interpreter(self, kind: type[Widened], *options: Any) -> "Staged | None":
        if not isinstance(exact := self.interpreter, Widened):
            return None
        interpreter = kind(exact.x64, exact.trip_limit, exact.kernels, *options)
        return type(self)(self.setting, self.traces, interpreter, self.device)

    def consts(self, program: Program) -> list[Any]:
        """What a program closes over, on this evaluator's device."""

        def placed(value: Any) -> Any:
            if not isinstance(value, jax.Array):
                return jax.device_put(np.asarray(value), self.device)
            return value if self.device is None else jax.device_put(value, self.device)

        if program not in self._consts:
            self._consts[program] = list(map(placed, program.consts))
        return self._consts[program]

    def _key(self, role: Hashable, program: Program) -> Hashable:
        """Equal for functions that compile to the same code."""
        interpreter = self.interpreter
        return role, type(interpreter).__name__, *vars(interpreter).values(), program.structure

    def _is_brief(self, program: Program, runs: int) -> bool:
        entries = runs * sum(footprint(program))
        return self.runs_on.platform == "cpu" and entries < _MIN_ENTRIES_TO_OPTIMISE

    def kernel(
        self, single: Single, role: Hashable, program: Program, batch: int, size: int, brief: bool
    ) -> Kernel:
        """A batched kernel that holds `size` entries for each row. It loops if vmap is unsafe."""
        return Kernel(
            single,
            self._key(role, program),
            batch=batch if is_batchable(program) else 1,
            bytes_each=size * (8 if self.widened else 4),
            brief=brief,
            device=self.runs_on,
            max_memory=self.setting.options.max_memory,
            in_place=has_long_kernel(program),
        )

    # The values.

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

    def rows(self, count: int, outputs: Sequence[Any]) -> np.ndarray:
        """The first `count` rows of a kernel's batch, on the host."""
        return self.outputs.pack_rows([to_host(y)[:count] for y in outputs], count)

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

    def independent_outputs(self, leaves: Sequence[int]) -> list[slice]:
        moving = union([1 << leaf for leaf in leaves])
        pairs = zip(self.outputs.spans, self.traces.values.dependencies, strict=True)
        return [span for span, mask in pairs if not mask & moving]

    def noise_floor(self, leaf: int) -> np.ndarray:
        measured = self._intermediate_noise if self.value_roundoff(leaf) <= FLOAT64 else None
        return super().noise_floor(leaf) if measured is None else measured

    @cached_property
    def _intermediate_noise(self) -> np.ndarray | None:
        """How far each output moves when every intermediate result is off by a rounding."""
        if (perturbed := self.perturbed) is None:
            return None
        direction = Direction(self.default_tangent, {0: 1.0})
        with Attempt("perturb the intermediate results") as attempt:
            noisy = perturbed.along(direction, _NOISE_STEPS)
        if attempt.error:
            return None
        values = self.along(direction, _NOISE_STEPS)
        moves = finite_sizes(noisy - values) / EXAGGERATION
        # An output that a few roundings take out of its domain has no digit to rely on.
        undefined = np.isfinite(values) & ~np.isfinite(noisy)
        return np.where(undefined, np.maximum(np.abs(values), 1.0), moves).max(axis=0)

    @cached_property
    def kink_count(self) -> int:
        is_piecewise = any(flow.piecewise for flow in self.flows) and not self.linear
        return kink_count(self.traces.derivative) if is_piecewise else 0

    def _call(self) -> Sequence[Any]:
        return self._interpret("values", self.traces.primal, self.leaves.point)

    # The claimed derivative.

    def _differentiate(self, point: Point, seeds: Sequence[Any]) -> Sequence[Any]:
        point = point or self.leaves.point
        if self.widened:
            return self._interpret("derivative", self.traces.derivative, [*point, *seeds])
        return self._users_derivative([*self.consts(self.traces.derivative), *point, *seeds])

    def _interpret(self, role: str, program: Program, args: Sequence[Any]) -> Sequence[Any]:
        if role not in self._jitted:
            run, brief = partial(self.interpreter, program.jaxpr), self._is_brief(program, RUNS)
            key, in_place = self._key(role, program), has_long_kernel(program)
            self._jitted[role] = jit_once(key, run, brief=brief, in_place=in_place)
        return self._jitted[role]([*self.consts(program), *args])

    @cached_property
    def _users_derivative(self) -> Any:
        program = self.traces.derivative
        return jit_once(program.structure, partial(evaluate, program.jaxpr))

    def lowered_gradient(self) -> Any:
        """The user's gradient, ready to compile. A later `pull` finds the compiled code."""
        consts, seeds = self.consts(self.traces.derivative), self.cotangents(self.weights)
        return self._users_derivative.lower([*consts, *self.leaves.point, *seeds])

    def compiles(self) -> bool:
        """Whether the user's derivative can be lowered and compiled."""
        avals = [getattr(v.aval, "inner_aval", v.aval) for v in self.traces.derivative.jaxpr.invars]
        with Attempt("compile the derivative") as attempt:
            self._users_derivative.lower(avals).compile()
        return attempt.error is None


def _stepped(interpreter: Interpreter, jaxpr: Any, shared: Any, row: Any) -> list[Any]:
    consts, point, directions = shared

    def move(x: Any, direction: Any) -> Any:
        dtype = direction_dtype(x.dtype)
        step = jax.lax.convert_element_type(row[0], dtype)
        return (x.astype(dtype) + step * direction.astype(dtype)).astype(x.dtype)

    return interpreter(jaxpr, [*consts, *map(move, point, directions)])
