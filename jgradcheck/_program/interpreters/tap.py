"""Record the values inside a running program, however deep in calls and loops they are.

We also count the trips of loops this way, in order to choose a limit for them.
"""

import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jgradcheck._program.core.features import has_solver
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.primitives import is_solver
from jgradcheck._program.core.record import record
from jgradcheck._program.core.sharding import plain, replicated
from jgradcheck._program.core.trace import Program, evaluate
from jgradcheck._program.core.walk import Site, in_combiner, is_call
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._runtime.host import to_host
from jgradcheck._runtime.scope import interruptible

# A probe is given an equation, its operands and its results. It returns what to record, or None.
Probe = Callable[[Site, Sequence[Any], Sequence[Any]], Any]

# The limit on a solver's trips has to be generous. In float64 a solver may need several times its
# usual trips, and more still near the edge of its domain.
_TRIPS_ALLOWED_PER_TRIP_SEEN = 64
# This many are always added, because the loops of a backward rule are not counted at all.
MIN_TRIP_LIMIT = 4096
_MAX_TRIP_LIMIT = 2**31 - 1  # The trips are counted in an int32.


class _Tapped(Interpreter):
    def __init__(self, x64: bool, probe: Probe) -> None:
        super().__init__(x64)
        self._probe = probe
        self.sites: list[Site] = []
        self.seen: list[tuple[int, Any]] = []  # (position in `sites`, what the probe gave)
        self._returned: dict[int, Any] = {}

    def run_returning(self, jaxpr: Any, inputs: Sequence[Any]) -> dict[int, Any]:
        """What the probe gave outside all loops and branches. A callback compiles far slower."""
        self(jaxpr, inputs)
        returned, self._returned = self._returned, {}
        return returned

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        results = super().apply(site, operands)
        if in_combiner(site):
            return results
        values = self._probe(site, [*map(plain, operands)], [*map(plain, results)])
        if values is not None:
            whole = jax.tree.map(replicated, values)
            if all(is_call(up.eqn) and up.name != "shard_map" for up in site.ancestors()):
                self._returned[len(self.sites)] = whole
            else:
                record(partial(self._record, len(self.sites)), whole)
            self.sites.append(site)
        return results

    def _record(self, position: int, values: Any) -> None:
        self.seen.append((position, values))


def watcher(program: Program, probe: Probe) -> Callable[..., dict[Site, list[Any]]]:
    """A function that runs the program on given arguments, and returns what `probe` recorded.

    Its result maps each equation to a list, with one item for each time that the equation ran. Call
    it first at the user's own point, because the first call sets the trip limit for all later ones.
    """
    tapped = _Tapped(program.x64, probe)
    returned: dict[int, Any] = {}
    jitted = None  # It is made at the first call, which sets the trip limit.

    def run(inputs: list[Any]) -> None:
        nonlocal jitted
        jitted = jitted or _jit_by_structure(partial(tapped.run_returning, program.jaxpr), inputs)
        returned.update(jax.tree.map(to_host, jitted(inputs)))

    def watch(*args: Any) -> dict[Site, list[Any]]:
        if tapped.trip_limit is None and has_solver(program):
            tapped.trip_limit = trip_limit(program, args)
        seen: dict[Site, list[Any]] = defaultdict(list)
        from_callbacks = recorded(run, [*program.consts, *args], tapped.seen)
        for position, values in sorted([*returned.items(), *from_callbacks], key=itemgetter(0)):
            seen[tapped.sites[position]].append(values)
        returned.clear()
        return dict(seen)

    return watch


def _jit_by_structure(fn: Callable[..., Any], inputs: list[Any]) -> Callable[..., Any]:
    """`jax.jit(fn)` for a list like `inputs`. It reuses the code of an earlier, equal trace."""
    trees = []

    def flat(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(fn(args))
        trees.append(tree)
        return leaves

    traced = Program.trace(flat, inputs).pruned
    jitted = jit_once(traced.structure, partial(evaluate, traced.jaxpr))
    return lambda args: jax.tree.unflatten(trees[0], jitted([*traced.consts, *args]))


def recorded(run: Callable[..., Any], inputs: list[Any], log: list[Any]) -> list[Any]:
    """Call `run(inputs)`, and return what its callbacks appended to `log`.

    When the inputs are spread over several hosts, the callbacks fire on one host only. That host
    then sends its log to the others, so that all of them return the same list.
    """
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


# Cached executables append to this list, so it must outlive any one call. The lock keeps two
# threads from mixing their counts.
_trips: list[int] = []
_counting = threading.Lock()


class _Counting(Interpreter):
    def loop(self, site: Site, operands: list[Any]) -> tuple[Any, list[Any]]:
        trips, results = super().loop(site, operands)
        if self.every_loop or is_solver(site.eqn):
            record(lambda count: _trips.append(int(count)), trips)
        return trips, results


def most_trips(program: Program, args: Sequence[Any], *, every_loop: bool = True) -> int:
    """The most trips that any `while` loop makes at `args`. Without `every_loop`, any solver."""
    counter = _Counting(program.x64)
    counter.every_loop = every_loop
    key = "trips", every_loop, program.structure
    run = jit_once(key, partial(counter, program.jaxpr), brief=True)
    with _counting:
        return max(recorded(run, [*program.consts, *args], _trips), default=0)


def trip_limit(program: Program, args: Sequence[Any]) -> int:
    """The number of trips after which a solver is taken to be endless, at points near `args`."""
    limit = (
        _TRIPS_ALLOWED_PER_TRIP_SEEN * most_trips(program, args, every_loop=False) + MIN_TRIP_LIMIT
    )
    # The limit is a constant of the compiled code. We round it up to a power of 16, so that a check
    # at another point is likely to get the same limit and reuse that code.
    return min(16 ** int(np.ceil(np.log2(limit) / 4) or 1), _MAX_TRIP_LIMIT)
