"""The evaluator of a traced function: a few compiled programs, whatever the number of leaves."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._evaluate.evaluator import NUDGE, Evaluator, Setting
from jgradcheck._evaluate.kernel import Kernel, Single
from jgradcheck._evaluate.leafwise import checksum, direction_dtype
from jgradcheck._numerics.comparison import finite_sizes
from jgradcheck._numerics.dataflow import FLOAT64
from jgradcheck._problem.problem import Traces
from jgradcheck._problem.vectors import to_host
from jgradcheck._program.analyses.cost import footprint
from jgradcheck._program.core.features import is_batchable
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.trace import Program, evaluate
from jgradcheck._program.interpreters.branches import branches
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.widen import EXAGGERATION, Dithered, Perturbed, Widened

_BATCH = 8  # One short ladder, both sides.
# Below this many computed entries in all its runs, optimising a program costs more than it saves.
_BRIEF_ENTRIES = 2**29
_RUNS = 32  # About how often a derivative runs, and the kernel for each leaf.
# Relative steps at which noise is sampled: far enough to be clear of a tie at the point itself.
_NOISE_STEPS = 2.0**-36 * np.arange(1, _BATCH + 1)


class Staged(Evaluator):
    """Runs traces through an interpreter. Unwidened, the derivative is run just as JAX jits it."""

    def __init__(
        self, setting: Setting, traces: Traces, interpreter: Interpreter, device: Any = None
    ) -> None:
        widened = isinstance(interpreter, Widened)
        super().__init__(setting, traces.flows, widened=widened, device=device)
        self.traces, self.interpreter = traces, interpreter
        self.runs_on = device or setting.xs[0].addressable_shards[0].device
        self._consts: dict[Program, list[Any]] = {}
        self._jitted: dict[str, Any] = {}

    def consts(self, program: Program) -> list[Any]:
        if program not in self._consts:
            self._consts[program] = [self._moved(value) for value in program.consts]
        return self._consts[program]

    def _moved(self, value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return jax.device_put(np.asarray(value), self.device)
        return value if self.device is None else jax.device_put(value, self.device)

    def key(self, role: Hashable, program: Program) -> Hashable:
        interpreter = self.interpreter
        return role, type(interpreter).__name__, *vars(interpreter).values(), program.structure

    def _is_brief(self, program: Program, runs: int) -> bool:
        return self.runs_on.platform == "cpu" and runs * sum(footprint(program)) < _BRIEF_ENTRIES

    def kernel(self, single: Single, role: Hashable, batch: int, *, brief: bool) -> Kernel:
        """A batched kernel over the target, or a loop where vmap would change it."""
        target = self.traces.target
        return Kernel(
            single,
            self.key(role, target),
            batch=batch if is_batchable(target) else 1,
            bytes_each=footprint(target)[0] * (8 if self.widened else 4),
            brief=brief,
            device=self.runs_on,
            max_memory=self.setting.max_memory,
        )

    @cached_property
    def ladder_kernel(self) -> Kernel:
        """Small leaves move inside a vmapped kernel. Large ones are moved first, one by one.

        Then those that do not move cost nothing, and XLA cannot fuse the move into a chain of
        products, which JAX 0.10 on a CPU runs thirty times slower.
        """
        target = self.traces.target
        brief = self._is_brief(target, _RUNS * len(self.xs))
        single = partial(_as_given if self.large else _stepped, self.interpreter, target.jaxpr)
        return self.kernel(single, ("along", self.large), 1 if self.large else _BATCH, brief=brief)

    def batches(
        self, directions: Mapping[int, Any], steps: np.ndarray, factors: Mapping[int, float] = {}
    ) -> Iterator[tuple[int, list[Any]]]:
        """The outputs after each step, as `Kernel` gives them. Call it inside `precision`.

        A leaf's direction is multiplied by its factor, which is a power of two.
        """
        consts = self.consts(self.traces.target)
        if self.large:
            runs = self._moved_first(consts, directions, steps, factors)
        else:
            scaled = {leaf: v * factors.get(leaf, 1.0) for leaf, v in directions.items()}
            arrays = self.leaves.spread(scaled, [direction_dtype(x.dtype) for x in self.xs])
            runs = self.ladder_kernel(
                (consts, self.leaves.point, arrays), [steps.astype(np.float32)]
            )
        for count, outputs in runs:
            self.meter.count(count)
            yield count, outputs
            del outputs

    def _moved_first(
        self,
        consts: list[Any],
        directions: Mapping[int, Any],
        steps: np.ndarray,
        factors: Mapping[int, float],
    ) -> Iterator[tuple[int, list[Any]]]:
        arrays = {
            leaf: self.leaves.placed(leaf, direction, direction_dtype(self.xs[leaf].dtype))
            for leaf, direction in directions.items()
        }
        point = [
            None if leaf in arrays else self.leaves.resting(leaf) for leaf in range(len(self.xs))
        ]
        for step in steps.tolist():
            for leaf, array in arrays.items():
                point[leaf] = self.leaves.moved(
                    leaf, array, step * factors.get(leaf, 1.0), point[leaf]
                )
            yield from self.ladder_kernel((consts, point), [np.zeros(1, np.float32)])

    def rows(self, batches: Iterable[tuple[int, list[Any]]], count: int) -> np.ndarray:
        """The `count` rows of some batches, on the host."""
        values, done = np.empty((count, self.outputs.size)), 0
        for size, outputs in batches:
            arrays = [to_host(y)[:size] for y in outputs]
            values[done : done + size] = self.outputs.pack_rows(arrays, size)
            done += size
        return values

    def _values(self, leaf: int, direction: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.rows(self.batches({leaf: direction}, steps), len(steps))

    def _base(self) -> np.ndarray:
        return self.rows(self.batches({}, np.zeros(1)), 1)[0]

    def unreached(self, leaf: int) -> list[slice]:
        pairs = zip(self.outputs.spans, self.traces.target.dependencies, strict=True)
        return [span for span, mask in pairs if not mask >> leaf & 1]

    def noise_floor(self, leaf: int) -> np.ndarray:
        measured = self._intermediate_noise if self.noise(leaf) <= FLOAT64 else None
        return super().noise_floor(leaf) if measured is None else measured

    def _run_by(self, kind: type[Widened]) -> "Staged | None":
        """The same evaluator with another kind of widened interpreter, if it has one."""
        exact = self.interpreter
        if not isinstance(exact, Widened):
            return None
        interpreter = kind(exact.x64, exact.trip_limit, exact.kernels)
        other = Staged(self.setting, self.traces, interpreter, self.device)
        other.leaves = self.leaves
        return other

    @cached_property
    def dithered(self) -> "Staged | None":
        return self._run_by(Dithered) if type(self.interpreter) is Widened else None

    @cached_property
    def _intermediate_noise(self) -> np.ndarray | None:
        """How far each output moves when every intermediate result is off by a rounding."""
        if (perturbed := self._run_by(Perturbed)) is None:
            return None
        line = 0, self.plain_direction(0), _NOISE_STEPS
        try:
            noisy, values = perturbed.along(*line), self.along(*line)
        except Exception:  # Some operation cannot be perturbed where it stands.
            return None
        moves = finite_sizes(noisy - values) / EXAGGERATION
        # An output that a few roundings take out of its domain has no digit to rely on.
        undefined = np.isfinite(values) & ~np.isfinite(noisy)
        return np.where(undefined, np.maximum(np.abs(values), 1.0), moves).max(axis=0)

    def _is_clear_of_ties(self) -> bool:
        """Any tie changes a branch on one side of the point or the other.

        Branches are cheaper to compute than gradients, but only a large input repays compiling.
        """
        interpreter, program = self.interpreter, self.traces.derivative
        opaque = any(path.foreign or path.opaque_in_derivative > FLOAT64 for path in self.flows)
        if opaque or not self.large or not isinstance(interpreter, Widened):
            return False
        run = jit_once(
            self.key("branches", program), partial(_checksums, interpreter, program.jaxpr)
        )

        def taken(point: Sequence[Any]) -> list[float]:
            self.meter.count(1)
            with self.precision():
                found = run([*self.consts(program), *point, *self.cotangents(self.weights)])
            return [float(to_host(checksum)) for checksum in found]

        try:
            here = taken(self.leaves.point)
        except NotImplementedError:
            return False
        return all(taken(point) == here for point in self.neighbours(NUDGE, 2))

    def _plain_values(self) -> Sequence[Any]:
        return self._run("values", self.traces.primal, self.leaves.point)

    def _derive(self, point: Sequence[Any], seeds: Sequence[Any]) -> Sequence[Any]:
        program = self.traces.derivative
        if self.widened:
            return self._run("derivative", program, [*point, *seeds])
        return self._as_it_stands([*self.consts(program), *point, *seeds])

    @cached_property
    def _as_it_stands(self) -> Any:
        program = self.traces.derivative
        return jit_once(program.structure, partial(evaluate, program.jaxpr))

    def lowered_gradient(self) -> Any:
        """The user's gradient, ready to compile. A later `pull` finds the result."""
        seeds = self.cotangents(self.weights)
        return self._as_it_stands.lower(
            [*self.consts(self.traces.derivative), *self.leaves.point, *seeds]
        )

    def compiles(self) -> bool:
        """Whether the user's derivative can be lowered and compiled."""
        jaxpr = self.traces.derivative.jaxpr
        try:
            self._as_it_stands.lower(
                [getattr(v.aval, "inner_aval", v.aval) for v in jaxpr.invars]
            ).compile()
        except Exception:
            return False
        return True

    def _run(self, role: str, program: Program, args: Sequence[Any]) -> Sequence[Any]:
        if role not in self._jitted:
            run, brief = partial(self.interpreter, program.jaxpr), self._is_brief(program, _RUNS)
            self._jitted[role] = jit_once(self.key(role, program), run, brief=brief)
        return self._jitted[role]([*self.consts(program), *args])


def _stepped(interpreter: Interpreter, jaxpr: Any, shared: Any, row: Any) -> list[Any]:
    consts, point, directions = shared

    def move(x: Any, direction: Any) -> Any:
        dtype = direction_dtype(x.dtype)
        step = jax.lax.convert_element_type(row[0], dtype)
        return (x.astype(dtype) + step * direction.astype(dtype)).astype(x.dtype)

    return interpreter(jaxpr, [*consts, *map(move, point, directions)])


def _as_given(interpreter: Interpreter, jaxpr: Any, shared: Any, row: Any) -> list[Any]:
    consts, point = shared
    return interpreter(jaxpr, [*consts, *point])


def _checksums(interpreter: Widened, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    return [checksum(jnp, choice)[0] for choice in branches(interpreter, jaxpr, inputs)]
