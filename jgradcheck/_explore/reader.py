"""Take readings of autodiff and of differences at many points, in one compiled, vmapped kernel."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._evaluate.kernel import Kernel
from jgradcheck._explore.clock import Clock
from jgradcheck._explore.float64 import host_for_float64
from jgradcheck._explore.reach import seconds_to_compile
from jgradcheck._explore.readings import (
    EVALUATIONS_PER_POINT,
    RowFormat,
    Runs,
    measure_point,
    outside_domain,
    readings,
    slope_terms,
    value_terms,
)
from jgradcheck._explore.screening import (
    MeasuredNoise,
    Readings,
)
from jgradcheck._explore.space import Points, row
from jgradcheck._explore.subject import SearchSubject, random_like
from jgradcheck._numerics.dataflow import BFLOAT16, FLOAT64, Dataflow
from jgradcheck._program.analyses.cost import footprint
from jgradcheck._program.core.dtypes import roundoff
from jgradcheck._program.core.features import is_batchable
from jgradcheck._program.core.trace import Program
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.stepwise import LoopLimiter
from jgradcheck._program.interpreters.widen import EXAGGERATION, Dithered, Perturbed, Widened, wide
from jgradcheck._program.transforms.hosted import off_the_mesh
from jgradcheck._runtime.deadline import Deadline
from jgradcheck._runtime.errors import Attempt, marking_own_bugs
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import interruptible, no_warnings
from jgradcheck._runtime.x64 import enable_x64, x64_enabled

_BYTES_PER_ENTRY = 32  # Float64, for the point, two directions and the gradient.
# If one run computes fewer entries than this, optimising the kernel costs more than it saves.
_MIN_ENTRIES_TO_OPTIMISE = 2**11


class Reader:
    """Measures points of one space, in one mode of autodiff.

    Attributes:
        weights: A random array for each output. They reduce the outputs to one weighted sum, and
            in reverse mode they are the cotangents.
        evaluations: How often the function has run.
    """

    def __init__(
        self, subject: SearchSubject, batch: int, trip_limit: int | None, clock: Clock
    ) -> None:
        self._clock, self._started = clock, set[Kernel]()
        self.subject, self.space, self.traces = subject, subject.space, subject.traces
        self._host = host_for_float64()
        if self.traces and self._host is not None:
            self.traces = self.traces.on_host(jax.default_backend())
        self._batch, self.trip_limit, self.evaluations = batch, trip_limit, 0
        self._x64, self._guards = x64_enabled(), (Deadline(), LoopLimiter())
        rng, space = np.random.default_rng([self.space.options.seed, 9]), self.space
        self._random_signs = [
            [random_like(x, rng) for x in space.example[: space.checked]] for _ in "ab"
        ]
        inputs = [*map(jnp.asarray, subject.inputs(space.example))] if not self.traces else []
        self.outputs = self.traces.primal.outputs if self.traces else subject.fn(*inputs)
        # The weights are rounded so that even bfloat16 holds them exactly. The runs in float64 and
        # in the user's dtypes then get the same cotangent.
        drawn = (random_like(y, rng, wide(y.dtype)) for y in self.outputs)
        self.weights = [np.asarray(np.round(w / BFLOAT16) * BFLOAT16) for w in drawn]

    def repeated_weights(self, count: int) -> Points:
        return [np.broadcast_to(w, (count, *w.shape)) for w in self.weights]

    def rows(self, points: Points, directions: list[Points], weights: Points | None) -> Points:
        weights = weights or self.repeated_weights(len(points[0]))
        return [*points, *directions[0], *directions[1], *weights]

    def read(self, points: Points, directions: list[Points], weights: Points | None) -> Readings:
        rows = self.rows(points, directions, weights)
        self.evaluations += len(points[0]) * EVALUATIONS_PER_POINT
        with no_warnings():
            parts = list(self._compiled(rows) if self.traces else self._step_by_step(rows))
        columns = ([getattr(part, field.name) for part in parts] for field in fields(Readings))
        return Readings(*map(np.concatenate, columns))

    @cached_property
    def _dataflows(self) -> list[Dataflow]:
        if self.traces:
            return self.traces.flows
        dtypes = (slot.dtype for slot in self.space.slots[: self.space.checked])
        return [Dataflow(u, u, FLOAT64, FLOAT64) for u in map(roundoff, dtypes)]

    @property
    def _opens_kernels(self) -> bool:
        """Whether to run Pallas kernels in float64, as nothing else limits the precision."""
        narrow = any(flow.opaque_in_derivative > FLOAT64 for flow in self._dataflows)
        return narrow and all(flow.only_kernels for flow in self._dataflows)

    # A function that can be traced.

    @property
    def device(self) -> Any:
        return self._host or jax.local_devices()[0]

    def kernel(self, single: Callable[..., Any], key: Any, programs: Sequence[Program]) -> Kernel:
        """Compile `single`, a function of one point that runs `programs`, for batches of points."""
        batch = self._batch if all(map(is_batchable, programs)) else 1
        held, computed = footprint(programs[0])
        return Kernel(
            marking_own_bugs()(single),
            (key, self.trip_limit, self._x64, *(program.structure for program in programs)),
            batch=batch,
            bytes_each=held * _BYTES_PER_ENTRY,
            brief=self.device.platform == "cpu"
            and (batch == 1 or computed < _MIN_ENTRIES_TO_OPTIMISE),
            device=self.device,
            max_memory=self.space.options.max_memory,
        )

    def run(self, kernel: Kernel, programs: Sequence[Program], rows: Points) -> list[list[Any]]:
        """The kernel's outputs on the host, batch by batch."""
        self._clock.require(0.0 if kernel in self._started else seconds_to_compile(programs))
        self._started.add(kernel)
        consts = [program.consts for program in programs]
        with enable_x64(True), off_the_mesh(self._host), jax.default_device(self.device):
            if self._host is not None:
                consts = jax.device_put(consts, self._host)
            # The screen counts its own evaluations, so this meter only looks at the clock.
            batches = kernel(consts, rows, Meter(on_count=self._clock.require))
            return [[np.asarray(y)[:count] for y in outputs] for count, outputs in batches]

    @cached_property
    def _kernel(self) -> Kernel:
        assert self.traces is not None
        target, derivative = self.traces.values.jaxpr, self.traces.derivative.jaxpr
        exact = Widened(self._x64, self.trip_limit, self._opens_kernels)
        own, own_with_ones = (Interpreter(self._x64, self.trip_limit) for _ in range(2))
        exact.every_loop = own.every_loop = own_with_ones.every_loop = True
        own_with_ones.blank = 1.0
        may_stop = self.trip_limit is not None or any(flow.foreign for flow in self._dataflows)
        row_format = self._row_format

        def single(consts: list[list[Any]], row: list[Any]) -> list[Any]:
            runs = Runs(
                lambda *xs: exact(target, [*consts[1], *xs]),
                lambda *xs: exact(derivative, [*consts[0], *xs]),
                lambda *xs: own(derivative, [*consts[0], *xs]),
                (lambda *xs: own_with_ones(derivative, [*consts[0], *xs])) if may_stop else None,
            )
            return measure_point(runs, row_format, row)

        return self.kernel(
            single, ("screen", row_format), [self.traces.derivative, self.traces.values]
        )

    @cached_property
    def _noise_kernel(self) -> Kernel:
        assert self.traces is not None
        target, derivative = self.traces.values.jaxpr, self.traces.derivative.jaxpr
        row_format = self._row_format
        exact, perturbed, dithered = (
            kind(self._x64, self.trip_limit, self._opens_kernels)
            for kind in (Widened, Perturbed, Dithered)
        )
        exact.every_loop = perturbed.every_loop = dithered.every_loop = True

        def single(consts: list[list[Any]], row: list[Any]) -> list[Any]:
            def slopes(run: Interpreter) -> Any:
                return slope_terms(lambda *xs: run(derivative, [*consts[0], *xs]), row_format, row)

            def values(run: Interpreter) -> Any:
                return value_terms(lambda *xs: run(target, [*consts[1], *xs]), row_format, row)

            here = values(exact)
            return [
                jnp.linalg.norm(slopes(dithered) - slopes(exact), axis=1),
                jnp.linalg.norm(values(perturbed) - here) / EXAGGERATION,
                jnp.abs(values(dithered) - here).max(initial=0),
            ]

        return self.kernel(
            single, ("noise", row_format), [self.traces.derivative, self.traces.values]
        )

    def noise(self, rows: Points, chosen: np.ndarray) -> MeasuredNoise:
        """Simulate rounding errors at the `chosen` ones among some rows. The others get zeros."""
        found = MeasuredNoise.zeros(len(rows[0]))
        if self.traces is None:
            return found
        self.evaluations += 5 * len(chosen)
        kernel, programs = self._noise_kernel, [self.traces.derivative, self.traces.values]
        with Attempt("simulate rounding errors") as attempt, no_warnings():
            batches = self.run(kernel, programs, row(rows, chosen))
        if attempt.error is None:  # Some operations do not accept perturbed operands.
            for whole, parts in zip(found, zip(*batches, strict=True), strict=True):
                whole[chosen] = np.nan_to_num(np.concatenate(parts), nan=np.inf)
        return found

    @property
    def _row_format(self) -> RowFormat:
        slots, outputs = (tuple(x.dtype for x in xs) for xs in (self.space.slots, self.outputs))
        return RowFormat(slots, outputs, self.space.checked, self.subject.mode == "rev")

    def _compiled(self, rows: Points) -> Iterator[Readings]:
        assert self.traces is not None
        start = 0
        for results in self.run(self._kernel, [self.traces.derivative, self.traces.values], rows):
            stop = start + len(results[0])
            yield readings(self._row_format, row(rows, slice(start, stop)), results)
            start = stop

    # A function that needs concrete values.

    def _step_by_step(self, rows: Points) -> Iterator[Readings]:
        subject, (deadline, limiter) = self.subject, self._guards
        derivative = subject.derivative(subject.fn)

        def own(*xs: Any) -> Sequence[Any]:
            with enable_x64(self._x64):
                return derivative(*xs)

        def loop(fn: Callable[..., Any], moves: np.ndarray) -> Any:
            return np.array([fn(move) for move in moves])

        def measure(inputs: list[Any]) -> list[Any]:
            with Attempt("run the derivative at a candidate", unless=(TimeoutError,)):
                runs = Runs(subject.target, derivative, own, map=loop)
                return measure_point(runs, self._row_format, inputs)
            # If only the rule raises, its gradient counts as NaN. So the point is suspicious where
            # the function is smooth, and a rule may still refuse a point without a derivative.
            runs = Runs(
                subject.target, subject.with_nan_derivative, subject.with_nan_derivative, map=loop
            )
            return measure_point(runs, self._row_format, inputs)

        for k in range(len(rows[0])):
            self._clock.require()
            inputs = row(rows, k)
            attempt = Attempt("run the function at a candidate")
            with attempt, enable_x64(True), interruptible():
                results = deadline(limiter, measure, [*map(jnp.asarray, inputs)])
            if attempt.error is not None:
                yield outside_domain(sum(w.size for w in self.weights))
                continue
            yield readings(self._row_format, row(rows, [k]), [np.asarray(y)[None] for y in results])
