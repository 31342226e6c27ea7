"""A backward pass under construction, in which operators refer to values and not yet to names.

Makers choose names without seeing the rest of the graph, so two values that are alive at once can
want the same one: after `Add(x, b) -> x` the gradient of `b` is `x_grad`, which the operator that
made `x` may write again. Holding values until the end lets such clashes be found and mended.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jgradcheck.graph._operator import Gradient, Operator, joined


@dataclass(eq=False, slots=True)
class BlobValue:
    """What one write puts in a blob. `writer` is None if it is there before the backward pass."""

    name: str
    writer: Operator | None = None
    last_read: int = -1


# One value for a dense gradient; indices and values for a sparse one.
Values = tuple[BlobValue, ...]


def named(values: Values) -> Gradient:
    return joined([value.name for value in values])


class Draft:
    """The gradient operators so far. Renaming a value renames it in all of them."""

    def __init__(self) -> None:
        self._entries: list[tuple[Operator, Values, Values]] = []
        self._given: dict[str, BlobValue] = {}
        self._latest: dict[str, BlobValue] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def given(self, name: str) -> BlobValue:
        """What `name` holds when the backward pass starts."""
        if name not in self._given:
            self._given[name] = BlobValue(name)
        return self._given[name]

    def latest(self, name: str) -> BlobValue:
        """What was last written to `name`."""
        return self._latest.get(name) or self.given(name)

    def emit(self, op: Operator, reads: Sequence[BlobValue]) -> Values:
        """Append `op`, reading `reads`, and return the values that it writes."""
        for value in reads:
            value.last_read = len(self)
        writes = tuple(BlobValue(str(name), op) for name in op.outputs)
        self._latest.update((value.name, value) for value in writes)
        self._entries.append((op, tuple(reads), writes))
        return writes

    def finish(self, results: Iterable[BlobValue], blobs: Iterable[str]) -> list[Operator]:
        """The operators, with a new name for any write that would destroy a value still needed.

        `results` are needed to the end. No new name is one of `blobs`.
        """
        for value in results:
            value.last_read = len(self)
        taken = {*blobs, *self._given, *(v.name for _, _, writes in self._entries for v in writes)}
        holders, clashes = dict(self._given), Counter[str]()
        operators = []
        for position, (op, reads, writes) in enumerate(self._entries):
            for value in writes:
                wanted = value.name
                if wanted in holders and holders[wanted].last_read > position:
                    while value.name in taken:
                        value.name = f"_{wanted}_renamed_{clashes[wanted]}"
                        clashes[wanted] += 1
                holders[value.name] = value
            operators.append(replace(op, inputs=_names(reads), outputs=_names(writes)))
        return operators


def _names(values: Values) -> tuple[str, ...]:
    return tuple(value.name for value in values)
