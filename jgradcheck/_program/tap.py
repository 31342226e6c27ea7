"""Watch the values inside a program, however deep in calls and loops."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jgradcheck._program.fingerprint import jit_once
from jgradcheck._program.interpret import Interpreter
from jgradcheck._program.primitives import is_solver
from jgradcheck._program.trace import Program
from jgradcheck._program.walk import Site

# What to record of an equation, given its operands and results; None to record nothing.
Probe = Callable[[Site, Sequence[Any], Sequence[Any]], Any]

# In float64 a solver may need several times its usual trips, more near the edge of its domain,
# and the loops of a backward rule are not counted at all.
_TRIP_FACTOR = 64
_SPARE_TRIPS = 4096


class _Tapped(Interpreter):
    def __init__(self, x64: bool, probe: Probe, record: Callable[[Site, Any], None]) -> None:
        super().__init__(x64)
        self._probe = probe
        self._record = record

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        results = super().apply(site, operands)
        combiner = site.parent and site.parent.name.startswith(("scatter", "reduce", "select_and"))
        if not combiner and (seen := self._probe(site, operands, results)) is not None:
            jax.debug.callback(partial(self._record, site), seen)
        return results


def watcher(program: Program, probe: Probe) -> Callable[..., dict[Site, list[Any]]]:
    """A function of the program's arguments that gives what `probe` saw at each equation."""
    seen: dict[Site, list[Any]] = defaultdict(list)
    interpreter = _Tapped(program.x64, probe, lambda site, values: seen[site].append(values))
    run = jax.jit(partial(interpreter, program.jaxpr))

    def watch(*args: Any) -> dict[Site, list[Any]]:
        seen.clear()
        jax.block_until_ready(run([*program.consts, *args]))
        jax.effects_barrier()
        return dict(seen)

    return watch


_trips: list[int] = []  # Written by cached executables, so it cannot belong to one call.


class _Counting(Interpreter):
    def loop(self, site: Site, operands: list[Any]) -> tuple[Any, list[Any]]:
        trips, results = super().loop(site, operands)
        if is_solver(site.eqn):
            jax.debug.callback(lambda count: _trips.append(int(count)), trips)
        return trips, results


def trip_limit(program: Program, args: Sequence[Any]) -> int:
    """A count of trips beyond which a solver's loop is taken to be endless near `args`."""
    _trips.clear()
    count = partial(_Counting(program.x64), program.jaxpr)
    run = jit_once(("trips", program.structure), count, brief=True)
    jax.block_until_ready(run([*program.consts, *args]))
    jax.effects_barrier()
    limit = _TRIP_FACTOR * max(_trips, default=0) + _SPARE_TRIPS
    # The limit is compiled in, so it is coarse enough to be the same at the next point.
    return min(16 ** int(np.ceil(np.log2(limit) / 4) or 1), 2**31 - 1)
