"""Run a program piece by piece, making each input only when a piece needs it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import jax

from jgradcheck._evaluate import memory
from jgradcheck._evaluate.leaves import Moved
from jgradcheck._program.core.fingerprint import fingerprint, jit_with
from jgradcheck._program.core.trace import Program, evaluate
from jgradcheck._program.transforms.split import Piece, into_pieces
from jgradcheck._runtime.scope import interruptible

Outputs = dict[int, jax.Array]  # By their position among the program's outputs.
# What each piece gave at the point. A piece that no moving leaf reaches need not run again.
Memo = dict[Piece, list[jax.Array]]

# The jitted pieces of all programs, by structure. A copy with a rule taken out shares most of them.
_in_use = WeakValueDictionary[Hashable, Any]()


@dataclass(frozen=True)
class Inputs:
    """The inputs of one run, in order, and the settings of JAX that it needs."""

    consts: Sequence[Any]
    point: Sequence[Any]
    seeds: Sequence[Any]
    scope: Callable[[], Any]


class Pieces:
    """A program that is split and jitted. Equal pieces, such as a model's layers, compile once.

    Attributes:
        has_run: Whether it has run to its end, so that every piece is known to compile.
    """

    def __init__(self, program: Program, least: float, *, brief: bool, in_place: bool) -> None:
        self._consts, self.pieces = program.consts, into_pieces(program.jaxpr, least)
        self.has_run = False
        self._jitted: dict[Piece, Any] = {}
        for piece in self.pieces:
            key = fingerprint(piece.jaxpr, program.x64), brief, in_place
            jitted = jit_with(partial(evaluate, piece.jaxpr), brief=brief, in_place=in_place)
            self._jitted[piece] = _in_use.setdefault(key, jitted)

    def run(self, inputs: Inputs, memo: Memo | None = None) -> Iterator[Outputs]:
        """The outputs of each piece in turn. The next piece runs only when it is asked for.

        Leaves are moved before their piece and not inside it. XLA would otherwise fuse the move
        into a chain of products, which JAX 0.10 on a CPU runs thirty times slower.
        """
        point, first_leaf = inputs.point, len(self._consts) + len(inputs.consts)
        fixed = [*self._consts, *inputs.consts, *[None] * len(point), *inputs.seeds]
        moving = point.mask << first_leaf if isinstance(point, Moved) else -1
        values: dict[Any, jax.Array] = {}
        results: list[jax.Array] = []
        for piece in self.pieces:
            is_unchanged = memo is not None and not piece.depends & moving
            if memo is not None and is_unchanged and piece in memo:
                results = memo[piece]
            else:
                leaves = [k - first_leaf for k in piece.inputs if fixed[k] is None]
                with inputs.scope(), interruptible(), memory.refusing_too_large():
                    arrays = {leaf: point[leaf] for leaf in leaves}
                    given = [arrays.get(k - first_leaf, fixed[k]) for k in piece.inputs]
                    # Dispatch runs one piece ahead at most, since each holds memory from its start.
                    jax.block_until_ready(results)
                    results = self._jitted[piece]([*given, *map(values.get, piece.reads)])
                    if piece is self.pieces[-1]:
                        jax.block_until_ready(results)
                if isinstance(point, Moved):
                    point.recycle(arrays)
                del arrays, given
            if memo is not None and is_unchanged:
                memo[piece] = results
            values.update(zip(piece.writes, results, strict=False))
            for var in piece.expired:
                del values[var]
            self.has_run |= piece is self.pieces[-1]
            yield dict(zip(piece.outputs, results[len(piece.writes) :], strict=True))

    @cached_property
    def peak_bytes(self) -> int:
        """The most that one run needs at once, by the compiler's account.

        It counts the inputs of the piece that runs, the values in between, and no other input.
        """
        peak, alive, needs = 0, dict[Any, int](), dict[Any, int]()
        for piece in self.pieces:
            if (jitted := self._jitted[piece]) not in needs:
                compiled = jitted.lower([var.aval for var in piece.jaxpr.invars]).compile()
                needs[jitted] = memory.bytes_to_run(compiled, default=0)
            given = sum(map(_bytes, piece.jaxpr.invars[: len(piece.inputs)]))
            peak = max(peak, sum(alive.values()) + given + needs[jitted])
            alive |= {var: _bytes(var) for var in piece.writes}
            for var in piece.expired:
                del alive[var]
        return peak


def _bytes(var: Any) -> int:
    return int(var.aval.size * var.aval.dtype.itemsize)


def gathered(parts: Iterable[Outputs]) -> list[jax.Array]:
    outputs = {k: y for part in parts for k, y in part.items()}
    return [outputs[k] for k in range(len(outputs))]


class OnDemand(Sequence[jax.Array]):
    """Some outputs of a run, of which only those of the latest piece are in memory.

    Asking for them in the order in which they come takes one run. Going back starts another.

    Args:
        start: Starts a run.
        positions: Those of the outputs that it stands for.
    """

    def __init__(self, start: Callable[[], Iterator[Outputs]], positions: range) -> None:
        self._start, self._positions = start, positions
        self._run: Iterator[Outputs] | None = None
        self._latest, self._passed = Outputs(), set[int]()

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        return self.output(self._positions[index])

    def output(self, position: int) -> jax.Array:
        """Any output of the program."""
        while position not in self._latest:
            if self._run is None or position in self._passed:
                self._run, self._passed = self._start(), set()
            # The next piece may need the memory. And if it raises, this run cannot go on.
            run, self._run, self._latest = self._run, None, {}
            self._latest, self._run = next(run), run
            self._passed.update(self._latest)
        return self._latest[position]
