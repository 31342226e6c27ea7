"""What the evaluators of a traced function share, whether its input is small or large."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator, Point, Setting
from jgradcheck._evaluate.kernel import Kernel, Single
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
    """Runs traces through an interpreter. In the user's dtypes, the derivative is simply jitted.

    `Batched` does that for a small input, and `Streamed` for a large one.
    """

    def __init__(self, setting: Setting, traces: Traces, interpreter: Interpreter, device: Any):
        widened = isinstance(interpreter, Widened)
        super().__init__(setting, traces.flows, widened=widened, device=device)
        self.traces, self.interpreter = traces, interpreter
        self.runs_on = device or self.xs[0].addressable_shards[0].device
        self._consts: dict[Program, list[Any]] = {}
        self._programs: dict[str, Any] = {}  # What a subclass has compiled, by its role.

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

    @abstractmethod
    def _interpret(
        self, role: str, program: Program, point: Point, seeds: Sequence[Any]
    ) -> Sequence[Any]:
        """One run of a trace. What is compiled for it is kept under the name of its `role`."""

    # The values.

    def _call(self) -> Sequence[Any]:
        return self._interpret("values", self.traces.primal, (), ())

    def rows(self, count: int, outputs: Sequence[Any]) -> np.ndarray:
        """The first `count` rows of a kernel's batch, on the host."""
        return self.outputs.pack_rows([to_host(y)[:count] for y in outputs], count)

    def independent_outputs(self, leaves: Sequence[int]) -> list[slice]:
        moving = union([1 << leaf for leaf in leaves])
        pairs = zip(self.outputs.spans, self.traces.values.dependencies, strict=True)
        return [span for span, mask in pairs if not mask & moving]

    def noise_floor(self, roundoff: float) -> np.ndarray:
        measured = self._intermediate_noise if roundoff <= FLOAT64 else None
        return super().noise_floor(roundoff) if measured is None else measured

    @cached_property
    def _intermediate_noise(self) -> np.ndarray | None:
        """How far each output moves when every intermediate result is off by a rounding."""
        if (perturbed := self.perturbed) is None:
            return None
        # Every result is perturbed, whichever leaf moves. Moving one only draws other errors.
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

    # The claimed derivative.

    def _differentiate(self, point: Point, seeds: Sequence[Any]) -> Sequence[Any]:
        if self.widened:
            return self._interpret("derivative", self.traces.derivative, point, seeds)
        consts = self.consts(self.traces.derivative)
        return self._users_derivative([*consts, *(point or self.leaves.point), *seeds])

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
