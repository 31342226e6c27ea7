"""Write the summary of a witness, which says what is special about its values or its shape."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jgradcheck._explore.reproduce import number
from jgradcheck._explore.shapes import Axis, Resize, Shapes
from jgradcheck._explore.simplify import SuspiciousPoint
from jgradcheck._explore.space import stacked

_ENTRIES_NAMED = 3
_LARGEST_BLOCK = 1024
# A relative change of this size is enough to break a tie in any dtype.
_TIE_BREAKING_STEP = 1 / 16


def values(suspect: SuspiciousPoint) -> str:
    """Describe the special entries of a point, as in "x[2] is exactly 0"."""
    phrases = [_leaf(suspect, k) for k, mask in enumerate(suspect.special) if mask.any()]
    more = len(phrases) - _ENTRIES_NAMED
    others = [f"{more} more leaves differ"] if more > 0 else []
    return ", and ".join([*phrases[:_ENTRIES_NAMED], *others]) or "the example itself"


def _leaf(suspect: SuspiciousPoint, k: int) -> str:
    slot, x, mask = suspect.screen.space.slots[k], suspect.point[k], suspect.special[k]
    special = x[mask]
    if (special == special[0]).all() and len(special) > 1:
        return f"{_region(slot.path, x == special[0], mask)} {_value(special[0], slot.dtype)}"
    if len(special) <= _ENTRIES_NAMED:
        return ", ".join(_entry(suspect, k, tuple(index)) for index in np.argwhere(mask))
    square = x.ndim == 2 and x.shape[0] == x.shape[1]
    if square and np.array_equal(x, np.eye(len(x)) * x[0, 0]):
        return f"{slot.path} is {number(x[0, 0], slot.dtype)} times the identity"
    sizes = f"from {np.abs(special).min():.2g} to {np.abs(special).max():.2g}"
    part = "the entries" if mask.all() else f"{len(special):,} entries"
    return f"{part} of {slot.path} have sizes {sizes}"


def _region(path: str, equal: np.ndarray, special: np.ndarray) -> str:
    """The subject and verb for the `special` entries, which are among the `equal` ones."""
    if equal.all():
        return f"all of {path} is"
    rows = np.flatnonzero(special.reshape(len(special), -1).any(axis=1))
    if equal[rows].all() and rows[-1] - rows[0] == len(rows) - 1:
        span = rows[0] if len(rows) == 1 else f"{rows[0]}:{rows[-1] + 1}"
        return f"all of {path}[{span}] is"
    if special.sum() <= _ENTRIES_NAMED:
        return " and ".join(_name(path, tuple(index)) for index in np.argwhere(special)) + " are"
    return f"{special.sum():,} entries of {path} are"


def _entry(suspect: SuspiciousPoint, k: int, index: tuple[int, ...]) -> str:
    slots, x = suspect.screen.space.slots, suspect.point[k]
    name, value, slot = _name(slots[k].path, index), x[index], slots[k]
    if x.dtype == bool:
        if x.ndim > 1 and (x[index[:-1]] == value).all():
            return f"all of {_name(slot.path, index[:-1])} is {value}"
        return f"{name} is {value}"
    twins = (
        _name(other.path, tuple(at))
        for other, y in zip(slots, suspect.point, strict=True)
        if other.is_float == slot.is_float
        for at in np.argwhere(y == value)
        if (other.path, tuple(at)) != (slot.path, index)
    )
    is_zero = slot.is_float and value == 0
    if not is_zero and (twin := next(twins, None)) and _needs_exact_value(suspect, k, index):
        return f"{name} equals {twin} ({number(value, slot.dtype)})"
    return f"{name} is {_value(value, slot.dtype)}"


def _needs_exact_value(suspect: SuspiciousPoint, k: int, index: tuple[int, ...]) -> bool:
    """Whether the fault goes away when an entry moves a little, one way or the other."""
    points, value = stacked([suspect.point] * 2), suspect.point[k][index]
    step = value * _TIE_BREAKING_STEP if suspect.screen.space.slots[k].is_float else 1
    points[k][(0, *index)], points[k][(1, *index)] = value + step, value - step
    return bool(
        (suspect.screen(points, reference=suspect.reference).symptoms != suspect.symptom).any()
    )


def _value(value: np.generic, dtype: np.dtype) -> str:
    return "exactly 0" if value == 0 and value.dtype.kind in "fc" else number(value, dtype)


def _name(path: str, index: tuple[int, ...]) -> str:
    return f"{path}[{', '.join(map(str, index))}]" if index else path


def shape(
    shapes: Shapes, resize: Resize, wrong_at: Mapping[int, bool], partner: Axis | None
) -> str:
    """Describe a shape, as in "the length is odd (here 3)".

    We choose the simplest property that holds for the lengths where the gradient is wrong, and for
    no other length in `wrong_at`.
    """
    length, subject = resize.length, lengths_of(shapes, resize.axes)
    properties = _properties(shapes, resize, wrong_at, partner)
    for words, holds in properties if sum(wrong_at.values()) > 1 else ():
        # A length of 1 is often right by accident.
        if holds(length) and all(holds(n) == wrong for n, wrong in wrong_at.items() if n > 1):
            return f"{subject} {words} (here {length})"
    return f"{subject} is {length}"


def lengths_of(shapes: Shapes, axes: Sequence[Axis]) -> str:
    """As in "the length of x and y"."""
    names = " and ".join(_axis(shapes, axis) for axis in axes[:_ENTRIES_NAMED])
    return f"the length of {names}" if len(shapes.lengths) > 1 else "the length"


def _axis(shapes: Shapes, axis: Axis) -> str:
    leaf, position = axis
    path = shapes.paths[leaf]
    return path if shapes.arrays[leaf].ndim == 1 else f"axis {position} of {path}"


def _properties(
    shapes: Shapes, resize: Resize, wrong_at: Mapping[int, bool], partner: Axis | None
) -> Iterator[tuple[str, Callable[[int], Any]]]:
    example = shapes.lengths[resize.axes[0]]
    yield "is odd", lambda n: n % 2 == 1
    yield "is even", lambda n: n % 2 == 0
    if partner is not None:
        yield f"differs from that of {_axis(shapes, partner)}", lambda n: n != example
    for block in range(3, min(example, _LARGEST_BLOCK) + 1):
        yield f"is not a multiple of {block}", partial(_leaves_remainder, block)
    longest_right = max(n for n, wrong in wrong_at.items() if not wrong)
    yield f"is more than {longest_right}", lambda n: n > longest_right
    yield f"is not {example}", lambda n: n != example


def _leaves_remainder(block: int, length: int) -> bool:
    return length % block != 0
