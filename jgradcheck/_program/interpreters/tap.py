"""Watch the values inside a program, however deep in calls and loops."""

import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jgradcheck._program.core.features import has_solver
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.primitives import is_solver
from jgradcheck._program.core.record import record
from jgradcheck._program.core.sharding import plain, replicated
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, in_combiner
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._runtime.scope import interruptible

# What to record of an equation, given its operands and results; None to record nothing.
Probe = Callable[[Site, Sequence[Any], Sequence[Any]], Any]

# In float64 a solver may need several times its usual trips, more near the edge of its domain,
# and the loops of a backward rule are not counted at all.
_TRIP_FACTOR = 64
SPARE_TRIPS = 4096


class _Tapped(Interpreter):
    def __init__(self, x64: bool, probe: Probe) -> None:
        super().__init__(x64)
        self._probe = probe
        self.sites: list[Site] = []
        self.seen: list[tuple[int, Any]] = []  # (position in `sites`, what the probe gave)

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        results = super().apply(site, operands)
        if in_combiner(site):
            return results
        values = self._probe(site, [*map(plain, operands)], [*map(plain, results)])
        if values is not None:
            whole = jax.tree.map(replicated, values)
            record(partial(self._record, len(self.sites)), whole)
            self.sites.append(site)
        return results

    def _record(self, position: int, values: Any) -> None:
        self.seen.append((position, values))


def watcher(program: Program, probe: Probe) -> Callable[..., dict[Site, list[Any]]]:
    """A function of the program's arguments that gives what `probe` saw at each equation.

    Call it first at the point itself. That shows how long its loops may take anywhere else.
    """
    tapped = _Tapped(program.x64, probe)
    run = jax.jit(partial(tapped, program.jaxpr))

    def watch(*args: Any) -> dict[Site, list[Any]]:
        if tapped.trip_limit is None and has_solver(program):
            tapped.trip_limit = trip_limit(program, args)
        seen: dict[Site, list[Any]] = defaultdict(list)
        for position, values in recorded(run, [*program.consts, *args], tapped.seen):
            seen[tapped.sites[position]].append(values)
        return dict(seen)

    return watch


def recorded(run: Callable[..., Any], inputs: list[Any], log: list[Any]) -> list[Any]:
    """What a run's callbacks append to `log`. They fire on one host, which tells the others."""
    log.clear()
    with interruptible():
        jax.block_until_ready(run(inputs))
        jax.effects_barrier()
    if all(getattr(x, "is_fully_addressable", True) for x in inputs):
        return list(log)
    message = np.frombuffer(pickle.dumps(log), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(message.size)))
    shared = multihost_utils.broadcast_one_to_all(np.resize(message, size))
    return pickle.loads(np.asarray(shared, np.uint8).tobytes())


_trips: list[int] = []  # Written by cached executables, so it cannot belong to one call.
_counting = threading.Lock()


class _Counting(Interpreter):
    def loop(self, site: Site, operands: list[Any]) -> tuple[Any, list[Any]]:
        trips, results = super().loop(site, operands)
        if self.every_loop or is_solver(site.eqn):
            record(lambda count: _trips.append(int(count)), trips)
        return trips, results


def most_trips(program: Program, args: Sequence[Any], *, every_loop: bool = True) -> int:
    """The trips of the longest `while` loop, or of the longest solver's."""
    counter = _Counting(program.x64)
    counter.every_loop = every_loop
    key = "trips", every_loop, program.structure
    run = jit_once(key, partial(counter, program.jaxpr), brief=True)
    with _counting:
        return max(recorded(run, [*program.consts, *args], _trips), default=0)


def trip_limit(program: Program, args: Sequence[Any]) -> int:
    """A count of trips beyond which a solver's loop is taken to be endless near `args`."""
    limit = _TRIP_FACTOR * most_trips(program, args, every_loop=False) + SPARE_TRIPS
    # The limit is compiled in, so it is coarse enough to be the same at the next point.
    return min(16 ** int(np.ceil(np.log2(limit) / 4) or 1), 2**31 - 1)
