"""Candidate points with special values, such as zeros, ties and extreme scales.

Each is the example with one kind of value put into one part of a leaf: for instance a zero in one
entry, or a large scale in one row. They are made several at a time, so every array here has a
leading axis over the points.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product

import numpy as np

from jgradcheck._explore.space import Points, Slot, Space
from jgradcheck._numerics.arrays import median

# Values range over this many decades on each side of the example's. Far beyond that, even `gelu`
# overflows.
DECADES = 6
# A relative change of up to this much keeps signs and sizes, but breaks any tie or symmetry.
_JITTER = 0.2
_SIMPLE_NUMBERS = (1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, np.pi / 2, np.pi, 2 * np.pi)


@dataclass(frozen=True)
class Draw:
    """The inputs from which a kind of value is drawn, with some helpers for drawing.

    Attributes:
        x: The leaf in each point.
        constants: Those that the program compares the leaf with.
        others: The other floating-point leaves in each point.
    """

    rng: np.random.Generator
    slot: Slot
    x: np.ndarray
    constants: Sequence[float]
    others: Sequence[np.ndarray]

    @property
    def each(self) -> tuple[int, ...]:
        """The shape of an array that has one number for each point, and broadcasts with `x`."""
        return (len(self.x),) + (1,) * (self.x.ndim - 1)

    @property
    def typical(self) -> float:
        return median(np.abs(self.x[0]).reshape(-1))

    def one_of(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
        return np.asarray(values)[self.rng.integers(len(values), size=self.each)]

    def decades(self, low: float = -DECADES, high: float = DECADES) -> np.ndarray:
        return 10.0 ** self.rng.uniform(low, high, self.each)

    def entry_of(self, array: np.ndarray) -> np.ndarray:
        flat = array.reshape(len(array), -1)
        picked = flat[np.arange(len(flat)), self.rng.integers(flat.shape[1], size=len(flat))]
        return picked.reshape(self.each)

    def axis(self) -> int:
        return int(self.rng.integers(1, self.x.ndim))


# Parts of a leaf, as masks.


def _positions(d: Draw) -> np.ndarray:
    return np.arange(d.x[0].size).reshape(d.x.shape[1:])


def _one_entry(d: Draw) -> np.ndarray:
    return _positions(d) == d.rng.integers(d.x[0].size, size=d.each)


def _one_row(d: Draw) -> np.ndarray:
    """The entries along one axis, such as a row, or all those at one index of that axis."""
    if d.x.ndim < 3:
        return _a_run(d)
    axis = d.axis()
    across = tuple(a for a in range(1, d.x.ndim) if a != axis)
    return np.asarray(_one_entry(d).any(axis if d.rng.integers(2) else across, keepdims=True))


def _a_run(d: Draw) -> np.ndarray:
    """The start or the end of the last axis, such as the rotation in a 6-vector of motion."""
    length = d.x.shape[-1] if d.x.ndim > 1 else 1
    before = np.arange(length) < d.rng.integers(1, max(length, 2), size=d.each)
    return before ^ d.one_of([False, True])


_PARTS: dict[str, Callable[[Draw], np.ndarray]] = {
    "whole": lambda d: np.ones((), bool),
    "entry": _one_entry,
    "row": _one_row,
    "all but one": lambda d: ~_one_entry(d),
    "some": lambda d: d.rng.random(d.x.shape) < 0.5,
}

# Kinds of value. Each returns None for a leaf that it does not apply to.


def _tied_within(d: Draw) -> np.ndarray:
    if d.x.ndim > 2 and d.rng.integers(2):  # Equal rows, and so a singular matrix.
        return np.roll(d.x, 1, axis=d.axis())
    extreme = d.x.reshape(len(d.x), -1).max(axis=1).reshape(d.each)
    return np.where(d.one_of([True, False, False]), extreme, d.entry_of(d.x) * d.one_of([1, 1, -1]))


def _tied_between(d: Draw) -> np.ndarray | None:
    others = [other for other in d.others if other.size]
    others = [other for other in others if other.shape == d.x.shape] or others
    if not others:
        return None
    other = others[d.rng.integers(len(others))]
    values = (other if other.shape == d.x.shape else d.entry_of(other)) * d.one_of([1, 1, 1, -1])
    return values if np.iscomplexobj(d.x) else values.real


def _matrix(d: Draw) -> np.ndarray | None:
    if d.x.ndim < 3:
        return None
    eye = np.eye(*d.x.shape[-2:])
    kinds = [eye, eye * d.x, eye * np.round(d.x), eye * d.entry_of(d.x), np.tril(d.x), np.triu(d.x)]
    if d.x.shape[-1] == d.x.shape[-2]:
        kinds += [d.x + d.x.mT, d.x - d.x.mT, d.x @ d.x.mT]
    return np.choose(d.rng.integers(len(kinds), size=d.each), kinds)


def _in_range(d: Draw) -> np.ndarray | None:
    """The ends of the user's range, values very near them, and values spread evenly over it."""
    if d.slot.bounds is None:
        return None
    reach = 10.0**DECADES * d.typical
    low, high = d.slot.bounds.low, d.slot.bounds.high
    low, high = (end if np.isfinite(end) else np.sign(end) * reach for end in (low, high))
    near_an_end = d.decades(-2 * DECADES, 0)
    shares = [d.rng.random(d.x.shape), near_an_end, 1 - near_an_end, d.one_of([0.0, 1.0])]
    share = np.choose(d.rng.integers(len(shares), size=d.each), shares)
    return low * (1 - share) + high * share


def _near_constant(d: Draw) -> np.ndarray | None:
    if not d.constants:
        return None
    beside = d.one_of([0, 1, -1]) * d.decades(-4, 0)
    return d.one_of(d.constants) * d.one_of([1, 1, -1]) * (1 + beside)


def _on_an_axis(d: Draw) -> np.ndarray | None:
    if not np.iscomplexobj(d.x):
        return None
    return np.choose(d.rng.integers(3, size=d.each), [d.x.real, 1j * d.x.imag, d.x.conj()])


def jittered(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return x * (1 + _JITTER * rng.uniform(-1, 1, x.shape))


Kind = Callable[[Draw], np.ndarray | None]

_FLOAT_KINDS: dict[str, Kind] = {
    "zero": lambda d: np.zeros(()),
    "scale": lambda d: d.x * d.decades(),
    "sign": lambda d: np.choose(d.rng.integers(3, size=d.each), [-d.x, abs(d.x), -abs(d.x)]),
    "tie": _tied_within,
    "tie between leaves": _tied_between,
    "number": lambda d: d.one_of(_SIMPLE_NUMBERS),
    "matrix": _matrix,
    "range": _in_range,
    "constant": _near_constant,
    "size": lambda d: d.one_of([-1, 1]) * d.typical * d.decades(),
    "moderate scale": lambda d: d.x * d.one_of([-1, 1]) * d.decades(-1, 2),
    "shift": lambda d: d.x + d.one_of([-1, 1]) * d.typical * d.decades(0, DECADES / 2),
    "whole number": lambda d: np.round(d.x * d.decades(0, 1)),
    "axis": _on_an_axis,
    "nearby": lambda d: jittered(d.x, d.rng),
}


def _span(d: Draw) -> tuple[int, int]:
    """The user's range for an integer leaf, or else that of its example."""
    if d.x.dtype == bool:
        return 0, 1
    bounds = d.slot.bounds
    return (int(bounds.low), int(bounds.high)) if bounds else (int(d.x.min()), int(d.x.max()))


_INTEGER_KINDS: dict[str, Kind] = {
    "repeat": lambda d: d.entry_of(d.x),
    "extreme": lambda d: d.one_of(_span(d)),
    "sentinel": lambda d: d.one_of(d.constants) if d.constants else None,
    "any": lambda d: d.rng.integers(*_span(d), size=d.x.shape, endpoint=True),
    "order": lambda d: d.rng.permuted(d.x, axis=d.axis()) if d.x.ndim > 1 else None,
}


def zero_points(space: Space, leaves: Sequence[int]) -> Iterator[Points]:
    """Yield single points with a zero in one of `leaves`, and the example's values elsewhere.

    First the whole of each leaf is zero, as a bias is at the start of training, and then one entry.
    Random candidates would miss some leaves of a large model, so these are made one by one.
    """
    for whole, k in product((True, False), leaves):
        if whole or space.example[k].size > 1:
            points = space.repeated(1)
            points[k].flat[slice(None) if whole else np.argmax(np.isfinite(points[k]))] = 0
            yield points


def special_points(
    space: Space, varied: Sequence[int], constants: Mapping[int, Sequence[float]], size: int
) -> Iterator[tuple[str, Points]]:
    """Yield, without end, a kind of value and `size` points that have it in a `varied` slot.

    The first rounds put every kind into every part of a leaf. Some later rounds change all leaves
    at once, and some combine two changes.
    """
    rng = np.random.default_rng([space.options.seed, 7])
    slots = [k for k in varied if space.example[k].size]
    floats = [k for k in slots if space.slots[k].is_float]
    integers = [k for k in slots if k not in floats]
    moves = [
        (part, name, kind, group)
        for part, (kinds, group) in product(
            _PARTS, [(_FLOAT_KINDS, floats), (_INTEGER_KINDS, integers)]
        )
        for name, kind in kinds.items()
        if group
    ]

    def change(points: Points, part: str, kind: Kind, k: int) -> bool:
        others = [x for j, x in enumerate(points) if j != k and space.slots[j].is_float]
        draw = Draw(rng, space.slots[k], points[k], constants.get(k, ()), others)
        if (values := kind(draw)) is not None:
            points[k] = np.where(_PARTS[part](draw), values, points[k]).astype(points[k].dtype)
        return values is not None

    for turn in count() if moves else ():
        for number, (part, name, kind, group) in enumerate(moves):
            points, round_number = space.repeated(size), turn // min(len(group), 2)
            if round_number % 4 == 3:
                first_part, _, first, first_group = moves[rng.integers(len(moves))]
                change(points, first_part, first, first_group[rng.integers(len(first_group))])
            all_leaves = round_number % 4 == 1 and len(group) > 1
            chosen = group if all_leaves else [group[(number + turn + turn // 8) % len(group)]]
            if sum(change(points, part, kind, k) for k in chosen):
                yield name, points
