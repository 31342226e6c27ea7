"""What the screen computes at one point, and what it reads from that.

Every operation in a kernel takes time to compile, and each new shape compiles it again. So the
kernel gives raw results, and NumPy reduces them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._explore.screening import STEPS, Readings
from jgradcheck._explore.space import Points
from jgradcheck._program.core.trace import Flat
from jgradcheck._program.interpreters.widen import wide

# The step along each of two directions. The point itself is computed just as its neighbours are.
_BOTH_SIDES = np.concatenate([STEPS, -STEPS])
_MOVES = np.concatenate([[[0, 0]], *(np.outer(_BOTH_SIDES, axis) for axis in np.eye(2))])
EVALUATIONS_PER_POINT = len(_MOVES) + 2
# A value that the user's dtypes get this wrong has overflowed or cancelled on its way.
_MAX_VALUE_ERROR = 1 / 4
# A gradient within this factor of its dtype's largest number overflows by its own size.
_OVERFLOW_MARGIN = 2**8


@dataclass(frozen=True)
class Runs:
    """The ways to run a subject.

    Attributes:
        values: Its outputs, in float64.
        exact: Its outputs and derivatives, in float64.
        own: The same in the user's dtypes.
        own_again: Like `own`, but a loop or callback that is cut off gives 1 and not NaN.
    """

    values: Flat
    exact: Flat
    own: Flat
    own_with_ones: Flat | None = None
    map: Callable[..., Any] = jax.lax.map


@dataclass(frozen=True)
class RowFormat:
    """The dtypes of the slots and outputs, how many slots are checked, and in which mode."""

    slots: tuple[Any, ...]
    outputs: tuple[Any, ...]
    checked: int
    reverse: bool

    def parts(self, row: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The point, the two directions and the weights."""
        count, end = self.checked, len(self.slots)
        directions = row[end : end + count], row[end + count : end + 2 * count]
        return row[:end], directions, row[end + 2 * count :]


def measure_point(runs: Runs, row_format: RowFormat, row: Sequence[Any]) -> list[Any]:
    """Whether it ran to its end, the weighted sum after each move, and the runs of autodiff.

    Those are one in the user's dtypes, and then one in float64 for each seed.
    """
    point, directions, weights = row_format.parts(row)
    xs = point[: row_format.checked]
    seeds = [weights] if row_format.reverse else directions
    dtypes = [*row_format.slots[: row_format.checked], *row_format.slots]
    dtypes += row_format.outputs if row_format.reverse else row_format.slots[: row_format.checked]
    inputs = [x.astype(dtype) for x, dtype in zip([*xs, *point, *seeds[0]], dtypes, strict=True)]
    own = list(runs.own(*inputs))

    def sum_after(move: Any) -> Any:
        moved = (x + move[0] * a + move[1] * b for x, a, b in zip(xs, *directions, strict=True))
        pairs = zip(weights, runs.values(*moved, *point), strict=True)
        return sum(jnp.where(w != 0, w * y, 0).real.sum() for w, y in pairs)

    def measured() -> list[Any]:
        exact = [y for seed in seeds for y in runs.exact(*xs, *point, *seed)]
        return [runs.map(sum_after, _MOVES), *(y.astype(wide(y.dtype)) for y in exact)]

    def blank() -> list[Any]:
        exact = [jnp.zeros(y.shape, wide(y.dtype)) for _ in seeds for y in own]
        return [jnp.zeros(len(_MOVES)), *exact]

    if runs.own_with_ones is None:
        ended, (sums, *exact) = jnp.array(True), measured()
    else:
        # It ended if it makes no difference what a loop or a callback gives when it is cut off.
        pairs = zip(own, runs.own_with_ones(*inputs), strict=True)
        ended = jnp.array([jnp.array_equal(a, b, equal_nan=True) for a, b in pairs]).all()
        sums, *exact = jax.lax.cond(ended, measured, blank)
    return [ended, sums, *own, *exact]


def slope_terms(derivative: Flat, row_format: RowFormat, row: Sequence[Any]) -> Any:
    """For each direction, the terms of autodiff's slope of the weighted sum."""
    (point, directions, weights), split = row_format.parts(row), len(row_format.outputs)

    def derived(seeds: Sequence[Any]) -> Sequence[Any]:
        return derivative(*point[: row_format.checked], *point, *seeds)[split:]

    def terms(arrays: Sequence[Any], factors: Sequence[Any]) -> Any:
        pairs = zip(arrays, factors, strict=True)
        return jnp.concatenate([jnp.where(f != 0, x * f, 0).real.ravel() for x, f in pairs])

    if row_format.reverse:
        gradients = derived(weights)
        return jnp.stack([terms(gradients, direction) for direction in directions])
    return jnp.stack([terms(derived(direction), weights) for direction in directions])


def readings(row_format: RowFormat, rows: Points, results: Sequence[np.ndarray]) -> Readings:
    """From the rows of several points, and what `glance` gave for them."""
    (_, directions, weights), split = row_format.parts(rows), len(row_format.outputs)
    ended, sums, *runs = results
    each = split + (row_format.checked if row_format.reverse else split)
    own, *exact = (runs[start : start + each] for start in range(0, len(runs), each))
    if row_format.reverse:
        terms = np.stack([_terms(exact[0][split:], direction) for direction in directions], axis=1)
    else:
        terms = np.stack([_terms(run[split:], weights) for run in exact], axis=1)

    def norm(flat: np.ndarray) -> np.ndarray:
        return np.linalg.norm(flat, axis=-1)

    values, own_values = _terms(exact[0][:split], weights), _terms(own[:split], weights)
    real, true = _flat(own[split:]), _flat(exact[0][split:])
    magnitude, here = np.abs(values).sum(axis=1), sums[:, :1]
    values_match = norm(own_values - values) <= _MAX_VALUE_ERROR * norm(values)
    largest = min(float(jnp.finfo(y.dtype).max) for y in own[split:])
    comparable = values_match & (np.abs(true).max(axis=1, initial=0) < largest / _OVERFLOW_MARGIN)
    # Large terms may cancel in a value, and their size shows in its slope.
    reach = magnitude + np.nan_to_num(np.abs(terms[:, 0]).sum(axis=1), posinf=0)
    return Readings(
        sums=np.stack([np.hstack([here, side]) for side in np.hsplit(sums[:, 1:], 2)], axis=1),
        analytic=terms.sum(axis=2),
        size=norm(terms),
        magnitude=magnitude,
        defined=ended & np.isfinite(own_values).all(axis=1) & np.isfinite(sums[:, 0]),
        forward_gap=np.nan_to_num(np.abs(values.sum(axis=1) - sums[:, 0]) / reach, posinf=1),
        rounding=np.where(comparable, norm(real - true) / norm(true), 0.0),
        has_nan=np.isnan(real).any(axis=1) & comparable,
    )


def outside_domain() -> Readings:
    """Those of one point that the function refuses."""
    nan, false, pair = np.full(1, np.nan), np.zeros(1, bool), np.full((1, 2), np.nan)
    sums = np.full((1, 2, len(_BOTH_SIDES) + 1), np.nan)
    return Readings(sums, pair, pair, nan, false, nan, nan, false)


def _terms(arrays: Sequence[np.ndarray], factors: Sequence[np.ndarray]) -> np.ndarray:
    """The terms of a weighted sum. One whose factor is zero is zero, even against a NaN."""
    pairs = zip(arrays, factors, strict=True)
    return _flat([np.where(f != 0, x.astype(wide(x.dtype)) * f, 0).real for x, f in pairs])


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    parts = (p for x in arrays for p in ((x.real, x.imag) if np.iscomplexobj(x) else (x,)))
    return np.hstack([part.reshape(len(part), -1).astype(np.float64) for part in parts])
