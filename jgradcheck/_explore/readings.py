"""What the screen's kernel computes at one point, and how its results become `Readings`.

Every operation in a kernel takes time to compile, and each new shape compiles it again. The kernel
therefore returns raw arrays, and NumPy reduces them on the host.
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

# Each row of `_MOVES` holds a step along the first direction and one along the second. The row of
# zeros makes the value at the point come from the same code as its neighbours, with the same
# rounding.
_BOTH_SIDES = np.concatenate([STEPS, -STEPS])
_MOVES = np.concatenate([[[0, 0]], *(np.outer(_BOTH_SIDES, axis) for axis in np.eye(2))])
EVALUATIONS_PER_POINT = len(_MOVES) + 2
# If the value in the user's dtypes is off by more than this fraction, it has overflowed or
# cancelled on its way. We then cannot blame the gradient for its own rounding error.
_MAX_VALUE_ERROR = 1 / 4
# A true gradient within this factor of its dtype's largest number may overflow in any
# implementation, so a NaN there is not suspicious.
_OVERFLOW_MARGIN = 2**8


@dataclass(frozen=True)
class Runs:
    """The ways in which the kernel runs the function.

    Attributes:
        values: Its outputs, in float64.
        exact: Its outputs and derivatives, in float64.
        own: The same in the user's dtypes.
        own_with_ones: Like `own`, but a loop or callback that is cut off gives 1 and not NaN. None
            if nothing can be cut off.
        map: Applies a function to each move. It is a Python loop for code that cannot be traced.
    """

    values: Flat
    exact: Flat
    own: Flat
    own_with_ones: Flat | None = None
    map: Callable[..., Any] = jax.lax.map


@dataclass(frozen=True)
class RowFormat:
    """How to read the flat list of arrays, called a row, that the kernel gets for one point.

    Attributes:
        slots: The dtype of each slot.
        outputs: The dtype of each output.
        checked: How many of the slots are differentiated.
        reverse: Whether the mode is reverse.
    """

    slots: tuple[Any, ...]
    outputs: tuple[Any, ...]
    checked: int
    reverse: bool

    def parts(self, row: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Split a row into the point, its two directions and the weights of the outputs."""
        count, end = self.checked, len(self.slots)
        directions = row[end : end + count], row[end + count : end + 2 * count]
        return row[:end], directions, row[end + 2 * count :]


def measure_point(runs: Runs, row_format: RowFormat, row: Sequence[Any]) -> list[Any]:
    """Run the function and its derivative at one point, and the function at its neighbours.

    The result is a flat list: whether the function ran to its end; the weighted sum of its outputs
    after each of `_MOVES`; the outputs and derivatives in the user's dtypes; and those in float64.
    The last come once in reverse mode, and once for each direction in forward mode.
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
        # A loop or callback that is cut off returns a filler value. If two different fillers give
        # the same results, then nothing that matters was cut off.
        pairs = zip(own, runs.own_with_ones(*inputs), strict=True)
        ended = jnp.array([jnp.array_equal(a, b, equal_nan=True) for a, b in pairs]).all()
        sums, *exact = jax.lax.cond(ended, measured, blank)
    return [ended, sums, *own, *exact]


def slope_terms(derivative: Flat, row_format: RowFormat, row: Sequence[Any]) -> Any:
    """For each direction, the terms that add up to autodiff's slope of the weighted sum."""
    (point, directions, weights), split = row_format.parts(row), len(row_format.outputs)

    def derived(seeds: Sequence[Any]) -> Sequence[Any]:
        return derivative(*point[: row_format.checked], *point, *seeds)[split:]

    if row_format.reverse:
        gradients = derived(weights)
        return jnp.stack([_traced_terms(gradients, direction) for direction in directions])
    return jnp.stack([_traced_terms(derived(direction), weights) for direction in directions])


def value_terms(values: Flat, row_format: RowFormat, row: Sequence[Any]) -> Any:
    """The terms that add up to the weighted sum of the outputs."""
    point, _, weights = row_format.parts(row)
    return _traced_terms(values(*point[: row_format.checked], *point), weights)


def _traced_terms(arrays: Sequence[Any], factors: Sequence[Any]) -> Any:
    pairs = zip(arrays, factors, strict=True)
    return jnp.concatenate([jnp.where(f != 0, x * f, 0).real.ravel() for x, f in pairs])


def readings(row_format: RowFormat, rows: Points, results: Sequence[np.ndarray]) -> Readings:
    """Reduce the `results` that `measure_point` gave for the `rows` of several points."""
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
    own_derivative, exact_derivative = (
        _flat(_of_moving_leaves(run[split:], directions[0]) if row_format.reverse else run[split:])
        for run in (own, exact[0])
    )
    magnitude, here = np.abs(values).sum(axis=1), sums[:, :1]
    values_match = norm(own_values - values) <= _MAX_VALUE_ERROR * norm(values)
    largest = min(float(jnp.finfo(y.dtype).max) for y in own[split:])
    in_range = np.abs(exact_derivative).max(axis=1, initial=0) < largest / _OVERFLOW_MARGIN
    comparable, error = values_match & in_range, norm(own_derivative - exact_derivative)
    # A value can be small because large terms cancel in it. Those terms still show in its slope, so
    # we add that to the scale against which a gap in the value is measured.
    value_scale = magnitude + np.nan_to_num(np.abs(terms[:, 0]).sum(axis=1), posinf=0)
    return Readings(
        sums=np.stack([np.hstack([here, side]) for side in np.hsplit(sums[:, 1:], 2)], axis=1),
        analytic=terms.sum(axis=2),
        size=norm(terms),
        magnitude=magnitude,
        values=values,
        ended=ended,
        defined=ended & np.isfinite(own_values).all(axis=1) & np.isfinite(sums[:, 0]),
        forward_gap=np.nan_to_num(np.abs(values.sum(axis=1) - sums[:, 0]) / value_scale, posinf=1),
        rounding=np.where(comparable, error / norm(exact_derivative), 0.0),
        has_nan=np.isnan(own_derivative).any(axis=1) & comparable,
    )


def outside_domain(outputs: int) -> Readings:
    """The readings of one point at which the function raised, for that many output entries."""
    nan, false, pair = np.full(1, np.nan), np.zeros(1, bool), np.full((1, 2), np.nan)
    sums = np.full((1, 2, len(_BOTH_SIDES) + 1), np.nan)
    values = np.full((1, outputs), np.nan)
    return Readings(sums, pair, pair, nan, values, false, false, nan, nan, false)


def _of_moving_leaves(gradients: Sequence[np.ndarray], direction: Points) -> list[np.ndarray]:
    """The gradients, with zeros for a leaf that is held still. Nothing is known of its slope."""
    pairs = zip(gradients, direction, strict=True)
    moves = ((g, d.any(axis=tuple(range(1, d.ndim)), keepdims=True)) for g, d in pairs)
    return [np.where(moving, g, np.zeros_like(g)) for g, moving in moves]


def _terms(arrays: Sequence[np.ndarray], factors: Sequence[np.ndarray]) -> np.ndarray:
    """The terms of a weighted sum. A factor of zero gives zero, even where the array is NaN."""
    pairs = zip(arrays, factors, strict=True)
    return _flat([np.where(f != 0, x.astype(wide(x.dtype)) * f, 0).real for x, f in pairs])


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    parts = (p for x in arrays for p in ((x.real, x.imag) if np.iscomplexobj(x) else (x,)))
    return np.hstack([part.reshape(len(part), -1).astype(np.float64) for part in parts])
