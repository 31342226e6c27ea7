"""The arrays that a loss closes over, such as the batch of the step that it is defined in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import CellType
from typing import Any

import jax

from jgradcheck._watch import internals, limits
from jgradcheck._watch.callers import tracers_in

_UNNAMED = "closed_over"


@dataclass(frozen=True)
class Closure:
    """The variables that hold arrays which change from step to step.

    Attributes:
        cells: Each variable's name and cell. Its value is a pytree with such an array.
        unnamed: The tracers that the loss reached in another way, as through an attribute.
    """

    cells: Sequence[tuple[str, CellType]]
    unnamed: list[Any]

    @staticmethod
    def of(function: Any, objects: Sequence[Any], changes: Callable[[Any], bool]) -> "Closure":
        """`objects` are the arguments that are no arrays. They too may hold tracers."""
        cells = [(name, x) for name, x in _cells(function) if any(map(changes, _leaves(x)))]
        if internals.is_outside_traces():
            return Closure(cells, [])
        named = {id(leaf) for _, cell in cells for leaf in _leaves(cell)}
        reached = tracers_in([function, *objects], limits.OBJECTS_AROUND_LOSS)
        return Closure(cells, [x for x in reached if changes(x) and id(x) not in named])

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.cells] + ([_UNNAMED] if self.unnamed else [])

    def values(self) -> list[Any]:
        """One for each of `names`, as the variables are now."""
        return [x.cell_contents for _, x in self.cells] + ([self.unnamed] if self.unnamed else [])

    @contextmanager
    def holding(self, values: Sequence[Any]) -> Iterator[None]:
        """For the length of the block, the variables have these values."""
        with ExitStack() as stack:
            for (_, cell), value in zip(self.cells, values, strict=False):
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = value
            yield


def _cells(function: Any) -> list[tuple[str, CellType]]:
    """The variables that a function closes over, and those of the functions that it holds."""
    functions, cells = [function], dict[int, tuple[str, CellType]]()
    for each in functions:
        held = [getattr(each, name, None) for name in ("__wrapped__", "func", "__func__")]
        names = getattr(getattr(each, "__code__", None), "co_freevars", ())
        for name, cell in zip(names, getattr(each, "__closure__", None) or (), strict=False):
            with suppress(ValueError):  # The cell is empty.
                held.append(cell.cell_contents)
                cells.setdefault(id(cell), (name, cell))
        new = [x for x in held if callable(x) and not any(x is seen for seen in functions)]
        functions += new[: limits.FUNCTIONS_SEARCHED - len(functions)]
    return list(cells.values())


def _leaves(cell: CellType) -> list[Any]:
    with suppress(TypeError, ValueError):  # The keys of a dictionary cannot be sorted.
        return jax.tree.leaves(cell.cell_contents)
    return []
