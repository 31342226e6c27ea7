"""Central differences in each entry of a leaf, at one step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._differences.evaluator import Evaluator
from jgradcheck._differences.staged import Staged
from jgradcheck._differences.vectors import to_host, to_vector, width
from jgradcheck._program.interpret import Interpreter
from jgradcheck._program.path import footprint

_BATCH = {"cpu": 64}  # On a CPU a larger batch falls out of the cache.
_ACCELERATOR_BATCH = 4096
# A kernel for one leaf shares the work upstream of it, but takes about as long to compile as
# this many entries of intermediate results take to compute.
_ENTRIES_PER_COMPILATION = 2**25


def columns(
    evaluator: Evaluator, leaf: int, positions: np.ndarray, steps: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """The outputs with one position of the leaf moved up by its step, and down by it.

    Yields a range of `positions`, and the two arrays with a row for each position in the range.
    """
    if not isinstance(evaluator, Staged):
        yield from _one_by_one(evaluator, leaf, positions, steps)
        return
    xs, target = evaluator.setting.xs, evaluator.traces.target
    alone = len(xs) == 1 or 2 * len(positions) * footprint(target)[1] > _ENTRIES_PER_COMPILATION
    moving = (leaf,) if alone else tuple(range(len(xs)))
    single = partial(_moved, evaluator.interpreter, target.jaxpr, moving)
    batch = _BATCH.get(evaluator.runs_on.platform, _ACCELERATOR_BATCH)
    total = 2 * sum(xs[i].size for i in moving) * footprint(target)[1]
    brief = evaluator.runs_on.platform == "cpu" and total < _ENTRIES_PER_COMPILATION
    kernel = evaluator.kernel(single, ("columns", moving), batch, brief=brief)
    dtype = np.float64 if evaluator.widened else np.result_type(xs[leaf].dtype.type(0).real, "f4")
    rows = [
        np.full(2 * len(positions), leaf, np.int32),
        np.repeat(positions, 2).astype(np.int32),
        np.stack([steps, -steps], axis=1).reshape(-1).astype(dtype),
    ]
    done, held = 0, np.empty((0, evaluator.setting.outputs.size))
    with evaluator.precision():
        batches = kernel((evaluator.consts(target), evaluator.point), rows)
    while done < len(positions):
        with evaluator.precision():
            count, outputs = next(batches)
        evaluator.setting.meter.evaluations += count
        values = evaluator.setting.outputs.pack_rows([to_host(y)[:count] for y in outputs], count)
        held = np.concatenate([held, values])
        if pairs := len(held) // 2:
            yield slice(done, done + pairs), held[0 : 2 * pairs : 2], held[1 : 2 * pairs : 2]
            done, held = done + pairs, held[2 * pairs :]


def _one_by_one(
    evaluator: Evaluator, leaf: int, positions: np.ndarray, steps: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    size = to_vector(evaluator.setting.xs[leaf]).size
    for row, (position, step) in enumerate(zip(positions, steps, strict=True)):
        direction = np.where(np.arange(size) == position, step, 0.0)
        up, down = evaluator.along(leaf, direction, np.array([1.0, -1.0]))
        yield slice(row, row + 1), up[None], down[None]


def _moved(
    interpreter: Interpreter, jaxpr: Any, moving: tuple[int, ...], shared: Any, row: Any
) -> list[Any]:
    (consts, point), (leaf, position, step) = shared, row
    point = list(point)
    for i in moving:
        x, pair = point[i], np.int32(width(point[i].dtype))
        entries = jax.lax.iota(np.int32, x.size).reshape(x.shape)
        change = step.astype(x.dtype)
        if pair == 2:
            change = jnp.where(position % pair == 1, change * 1j, change)
        point[i] = jnp.where((leaf == i) & (entries == position // pair), x + change, x)
    return interpreter(jaxpr, [*consts, *point])
