"""Find how much of a leaf is wrong: one entry, some rows, a block, or all of it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jgradcheck._explain.fault_search import FaultSearch
from jgradcheck._numerics.arrays import only
from jgradcheck._numerics.comparison import Comparison

Box = list[range]

_MEASURED = 32  # In a leaf with no more entries than this, we measure each one alone.
# In a larger leaf we measure this many, which is enough to tell "nearly all" from "some".
_SAMPLE = 16
# We call a region wrong if this share of it is, since a few entries may be right by chance.
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Extent:
    """The positions that were measured alone and are wrong, and the extent in words."""

    wrong: dict[int, Comparison]
    words: str


def find(search: FaultSearch, first: int | None) -> Extent:
    """The extent of a fault. `first` is a position that is known to be wrong, if there is one.

    In a large leaf we bisect each axis, to find the smallest box outside which all is right.
    """
    group, direction = search.group, search.direction
    shape = group.x.shape

    def alone(position: int) -> Comparison:
        return search.compare(only(direction, position))

    moving = np.flatnonzero(direction)
    complete = len(moving) <= _MEASURED
    if first is None and not complete:
        first = search.wrong_position()
    measured = {i: alone(i) for i in (moving.tolist() if complete else [first or 0])}
    box = [range(n) for n in shape]

    def is_wrong(mask: np.ndarray) -> bool:
        # The errors may cancel by chance along one direction, so we try a second one too.
        moves = (v * np.repeat(mask, group.width) for v in (direction, search.redrawn()))
        return any(search.is_wrong(search.compare(move)) for move in moves)

    if not complete:
        assert first is not None
        if not is_wrong(np.arange(group.x.size) != first // group.width):
            return Extent(measured, "one entry")
        inside = np.unravel_index(first // group.width, shape)
        box = [_bounds(shape, axis, int(inside[axis]), is_wrong) for axis in range(len(shape))]
        picks = [search.rng.integers(side.start, side.stop, _SAMPLE) for side in box]
        sample = np.ravel_multi_index(picks, shape) * group.width + first % group.width
        measured |= {int(i): alone(i) for i in np.unique(sample) if direction[i]}

    wrong = {i: c for i, c in measured.items() if search.is_wrong(c) or i == first}
    if not wrong:  # Each entry's error is within the noise, and only their sum is beyond it.
        worst = max(measured, key=lambda i: measured[i].gap)
        return Extent({worst: measured[worst]}, "spread over the leaf")
    # An entry too small to show a relative error says nothing about the extent.
    significant = {i // group.width for i, c in measured.items() if c.scale > search.typical / 2}
    entries = {i // group.width for i in wrong}
    if complete:
        minor = {i // group.width for i in measured} - significant - entries
        if len(entries) > 1 and not significant - entries and len(minor) < len(entries):
            return Extent(wrong, "the whole leaf")
        return Extent(wrong, words(shape, np.array(sorted(entries))))
    return Extent(wrong, _box_words(shape, box, len(entries) / len(significant | entries)))


def words(shape: tuple[int, ...], entries: np.ndarray) -> str:
    """The extent of a known set of flat `entries`."""
    if len(entries) == 1:
        return "one entry"
    box = [range(i.min(), i.max() + 1) for i in np.unravel_index(entries, shape)]
    if len(entries) == np.prod([len(side) for side in box]):
        return _box_words(shape, box, 1.0)
    return f"{len(entries)} of {np.prod(shape)} entries"


def _bounds(
    shape: tuple[int, ...], axis: int, inside: int, is_wrong: Callable[[np.ndarray], bool]
) -> range:
    """The shortest range of one axis that holds all that is wrong."""
    along = np.arange(shape[axis]).reshape([-1 if i == axis else 1 for i in range(len(shape))])

    def last_wrong(positions: np.ndarray, known: int) -> int:
        low, high = known, shape[axis] - 1
        middle = high  # We try the far end first, because a fault usually spans the whole axis.
        while low < high:
            if is_wrong(np.broadcast_to(positions >= middle, shape).reshape(-1)):
                low = middle
            else:
                high = middle - 1
            middle = (low + high + 1) // 2
        return low

    end = shape[axis] - 1
    return range(end - last_wrong(end - along, end - inside), last_wrong(along, inside) + 1)


def _box_words(shape: tuple[int, ...], box: Box, share: float) -> str:
    narrowed = [axis for axis, side in enumerate(box) if len(side) < shape[axis]]
    if not narrowed:
        region = "the whole leaf"
    elif len(shape) <= 2 and len(narrowed) == 1:
        side = box[narrowed[0]]
        one, many = ("entry", "entries") if len(shape) == 1 else _AXES[narrowed[0]]
        region = f"{one} {side.start}" if len(side) == 1 else f"{many} {side.start} to {side[-1]}"
    else:
        spans = [
            ":" if axis not in narrowed else f"{side.start}" + f":{side.stop}" * (len(side) > 1)
            for axis, side in enumerate(box)
        ]
        region = f"the block [{', '.join(spans)}]"
    return region if share >= _NEARLY_ALL else f"scattered entries of {region}"


_AXES = [("row", "rows"), ("column", "columns")]
