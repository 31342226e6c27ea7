"""Move the entries of a leaf one at a time: the outputs on either side, or their tangents."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._evaluate.evaluator import Evaluator
from jgradcheck._evaluate.kernel import Kernel
from jgradcheck._evaluate.leaves import Direction
from jgradcheck._evaluate.staged import Staged
from jgradcheck._problem.vectors import width
from jgradcheck._program.analyses.cost import compilation_cost, footprint
from jgradcheck._program.core.trace import Program
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.patch import Patch, Patched
from jgradcheck._program.interpreters.widen import Widened, wide

_CPU_BATCH = 512  # A smaller batch pays more for dispatch, and a larger one leaves the cache.
_ACCELERATOR_BATCH = 4096  # Enough to keep a large GPU busy with a small model.


def columns(
    evaluator: Evaluator, leaf: int, positions: np.ndarray, steps: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """The outputs with one position of the leaf moved up by its step, and down by it.

    Yields a range of `positions`, and the two arrays with a row for each position in the range.
    """
    if not isinstance(evaluator, Staged):
        for row, vector in enumerate(_directions(evaluator, leaf, positions, steps)):
            up, down = evaluator.along(Direction.of(leaf, vector), np.array([1.0, -1.0]))
            yield slice(row, row + 1), up[None], down[None]
        return
    moves = np.repeat(positions, 2), np.stack([steps, -steps], axis=1).reshape(-1)
    done, held = 0, np.empty((0, evaluator.outputs.size))
    for values in _runs(evaluator, evaluator.traces.values, [], leaf, *moves):
        held = np.concatenate([held, values]) if len(held) else values  # A batch may split a pair.
        if pairs := len(held) // 2:
            yield slice(done, done + pairs), held[0 : 2 * pairs : 2], held[1 : 2 * pairs : 2]
            done, held = done + pairs, held[2 * pairs :]


def tangents(
    evaluator: Evaluator, leaf: int, positions: np.ndarray, sizes: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """Forward mode along one position at a time: a range of `positions`, and a row for each."""
    if not (isinstance(evaluator, Staged) and evaluator.widened):
        for row, direction in enumerate(_directions(evaluator, leaf, positions, sizes)):
            yield slice(row, row + 1), evaluator.push({leaf: direction}).tangent()[None]
        return
    with evaluator.scope():
        zeros = evaluator.leaves.with_zeros({}, [wide(x.dtype) for x in evaluator.xs])
    done = 0
    for values in _runs(evaluator, evaluator.traces.derivative, zeros, leaf, positions, sizes):
        yield slice(done, done + len(values)), values
        done += len(values)


def _directions(
    evaluator: Evaluator, leaf: int, positions: np.ndarray, sizes: np.ndarray
) -> Iterator[np.ndarray]:
    x = evaluator.xs[leaf]
    for position, size in zip(positions, sizes, strict=True):
        direction = np.zeros(x.size * width(x.dtype))
        direction[position] = size
        yield direction


def _runs(
    evaluator: Staged,
    program: Program,
    seeds: Sequence[Any],
    leaf: int,
    positions: np.ndarray,
    steps: np.ndarray,
) -> Iterator[np.ndarray]:
    """The program's last outputs for each move of the leaf, or of its seed if there are seeds."""
    fixed, arrays = (evaluator.leaves.point, list(seeds)) if seeds else ([], evaluator.leaves.point)
    with evaluator.scope():
        shared = evaluator.consts(program), fixed, arrays, jax.device_put(np.int32(leaf))
        steps = steps.astype(jax.dtypes.canonicalize_dtype(np.float64))
    kernel = _kernel(evaluator, program, leaf)
    batches = kernel(shared, [positions.astype(np.int32), steps], evaluator.meter)
    while True:
        with evaluator.scope():  # Not around the yield, or the caller would be inside it.
            count, outputs = next(batches, (0, []))
        if not count:
            return
        yield evaluator.rows(count, outputs)


def _kernel(evaluator: Staged, program: Program, leaf: int) -> Kernel:
    """A leaf's own kernel shares all the work that does not depend on the entry that moves.

    Leaves too small to repay a compilation have one kernel between them. The choice depends on the
    program alone, so that a second look at a few entries finds its kernel compiled.
    """
    sizes = [x.size * width(x.dtype) for x in evaluator.xs]
    (held, computed), compiling = footprint(program), compilation_cost(program)
    small = tuple(i for i, n in enumerate(sizes) if 2 * n * (computed + n) <= compiling)
    moving = small if leaf in small else (leaf,)
    moved = sum(sizes[i] for i in moving)
    interpreter = evaluator.interpreter
    whole = len(evaluator.leaves.unmoved(leaf).sharding.device_set) == 1
    if len(moving) == 1 and whole and type(interpreter) is Widened:
        interpreter = Patched(interpreter.x64, interpreter.trip_limit, interpreter.kernels)
    on_cpu = evaluator.runs_on.platform == "cpu"
    batch = min(_CPU_BATCH if on_cpu else _ACCELERATOR_BATCH, 2 << moved.bit_length())
    count = len(evaluator.outputs.arrays)
    single = partial(_moved, interpreter, program.jaxpr, moving, count)
    role = "entries", isinstance(interpreter, Patched), moving, count
    size = held - sum(x.size for x in evaluator.xs) + moved
    brief = on_cpu and 2 * moved * (computed + moved) <= compiling
    return evaluator.kernel(single, role, program, batch, size, brief)


def _moved(
    interpreter: Interpreter, jaxpr: Any, moving: tuple[int, ...], count: int, shared: Any, row: Any
) -> list[Any]:
    (consts, fixed, arrays, leaf), (position, step) = shared, row
    arrays = list(arrays)
    for i in moving:
        x, entry = arrays[i], position
        change = step.astype(x.dtype)
        if width(x.dtype) == 2:
            entry = position >> 1
            change = jnp.where(position & 1, change * np.asarray(1j, x.dtype), change)
        if isinstance(interpreter, Patched):
            arrays[i] = Patch.of_entry(x, entry, change)
        else:
            entries = jax.lax.iota(np.int32, x.size).reshape(x.shape)
            arrays[i] = x + jnp.where(entries == jnp.where(leaf == i, entry, -1), change, 0)
    return interpreter(jaxpr, [*consts, *fixed, *arrays])[-count:]
