"""Run a captured program again, to get the concrete arguments of the rules inside it."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jgradcheck._program.analyses.suspects import is_key, restored
from jgradcheck._program.core.control_flow import CONTROL_FLOW, platform_branch, rebuild
from jgradcheck._program.core.fingerprint import jit_briefly
from jgradcheck._program.core.isolate import of_primitive, with_constants_as_inputs
from jgradcheck._program.core.record import record
from jgradcheck._program.core.walk import (
    Site,
    is_float,
    is_jaxpr,
    opened,
    propagate,
)
from jgradcheck._program.interpreters.tap import recorded
from jgradcheck._program.interpreters.unsharded import NO_MESH, Unsharded
from jgradcheck._runtime.errors import marking_own_bugs
from jgradcheck._watch.recording import Capture
from jgradcheck._watch.sources import Source
from jgradcheck._watch.taps import Anchored, Call, EnclosingRun

# We keep the first and the last element of a batch, and the first and last iteration of a loop.
_ENDS = (0, -1)


@dataclass(frozen=True)
class Sample:
    """The concrete arguments of one call.

    Attributes:
        leaves: The leaves of the arguments, in the order of `call.tree`.
        differentiated: The positions among them that the user's autodiff followed.
        closure: By its id, the value of each tracer that the rule closes over.
        step: Which execution of the call this is. Each trip of a loop around it counts as one.
        trips: How often the call ran in that run of the program.
    """

    call: Call
    leaves: list[Any]
    differentiated: frozenset[int]
    closure: dict[int, Any]
    step: int
    trips: int


def samples(capture: Capture, compiled: dict[Any, Any]) -> Iterator[Sample]:
    """For each chosen call that ran: its first and its last arguments, in a batch or a loop.

    `compiled` keeps the last program, since the next capture is often a later step of the same.
    """
    tap = capture.tap
    inputs = [_on_one_device(source.value) for source in tap.sources]
    if isinstance(tap, Call):
        followed = [source.differentiated for source in tap.sources]
        pairs = list(zip(inputs, tap.sources, strict=True))
        ends = [[_batch_element(_without_key_type(x), s, end) for x, s in pairs] for end in _ENDS]
        yield from _distinct(tap, ends, followed, capture.calls[tap], 1)
        return
    layout = tuple((source.batch_axes, source.differentiated) for source in tap.sources)
    key = id(tap.operation), frozenset(capture.calls), layout, capture.x64
    if key not in compiled:
        replay = _Replay(capture)
        compiled.clear()
        compiled[key] = replay, jit_briefly(marking_own_bugs()(partial(replay.read_tap, tap)))
    replay, program = compiled[key]
    replay.seen, replay.trips = {}, Counter()
    recorded(program, inputs, [])
    for call, ends in replay.seen.items():
        trips = replay.trips[call]
        yield from _distinct(call, ends, replay.followed[call], capture.calls[call], trips)


def _on_one_device(value: Any) -> Any:
    if not isinstance(value, jax.Array) or len(value.sharding.device_set) == 1:
        return value
    return jax.device_put(value, jax.local_devices()[0])


def _without_key_type(value: Any) -> Any:
    return jax.random.key_data(value) if is_key(getattr(value, "dtype", float)) else value


def _batch_element(value: Any, source: Source, end: int) -> Any:
    """The first or last element along each axis that `vmap` or `shard_map` hid from the rule."""
    for axis in source.batch_axes:
        value = jax.lax.index_in_dim(value, end, axis, keepdims=False)
    return value


def _distinct(
    call: Call, ends: list[list[Any]], followed: list[bool], run: int, trips: int
) -> Iterator[Sample]:
    """The samples for the first and the last arguments, or a single one if those are equal."""
    first, last = ([np.asarray(x) for x in values] for values in ends)
    is_same = all(a.tobytes() == b.tobytes() for a, b in zip(first, last, strict=True))
    positions = [k for k, leaf in enumerate(call.leaves) if isinstance(leaf, Source)]
    differentiated = frozenset(k for k, flag in zip(positions, followed, strict=False) if flag)
    for trip, values in [(1, first)] if is_same else [(1, first), (trips, last)]:
        arrays = list(map(_as_typed, restored(call.sources, values, []), call.sources))
        arguments = dict(zip(positions, arrays, strict=False))
        closed = zip(call.closure, arrays[len(positions) :], strict=True)
        leaves = [arguments.get(k, leaf) for k, leaf in enumerate(call.leaves)]
        closure = {id(tracer): value for (tracer, _), value in closed}
        yield Sample(call, leaves, differentiated, closure, (run - 1) * trips + trip, trips)


def _as_typed(array: Any, source: Source) -> Any:
    """Give a replayed value the type that the rule originally got.

    A NumPy array stays one, since the rule may rely on that. A weakly typed scalar stays weak, so
    that it does not promote the dtype of other arrays.
    """
    if isinstance(source.value, np.ndarray | np.generic) and not source.batch_axes:
        return source.value
    is_weak_scalar = source.aval.weak_type and not source.aval.shape
    return jax.device_put(array.item()) if is_weak_scalar else array


class _Replay(Unsharded):
    """An interpreter that reads each tap when it reaches the end of the jaxpr that holds it.

    Attributes:
        seen: For each call, the first and the last arguments that it got.
        trips: For each call, how often it ran.
        followed: For each call, which of its arrays the user's autodiff followed.
    """

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture.x64)
        self.seen: dict[Call, list[list[Any]]] = {}
        self.trips = Counter[Call]()
        self.followed: dict[Call, list[bool]] = {}
        self._chosen = capture.calls
        self._taps: Sequence[Anchored] = []
        self._values: ChainMap[Any, Any] = ChainMap()
        self._differentiated_vars: set[Any] = set()
        self._end: int | None = None

    def run(self, jaxpr: Any, inputs: Sequence[Any], parent: Site | None) -> list[Any]:
        body, outer = opened(jaxpr), self._values
        given = [*getattr(jaxpr, "consts", ()), *inputs]
        self._values = outer.new_child(
            dict(zip([*body.constvars, *body.invars], given, strict=True))
        )
        try:
            results = super().run(jaxpr, inputs, parent)
            for anchored in self._taps:
                if not anchored.anchors.isdisjoint(self._values.maps[0]):
                    self._read_tap_if_in_scope(anchored.tap)
            return results
        finally:
            self._values = outer

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        if site.name == "io_callback":
            # As a pure callback, it is dropped unless a rule's arguments need its results. That
            # avoids repeating its side effects.
            shapes = [
                jax.ShapeDtypeStruct(a.shape, a.dtype) for a in site.eqn.params["result_avals"]
            ]
            results = jax.pure_callback(site.eqn.params["callback"], shapes, *operands)
        elif site.name in CONTROL_FLOW:
            with jax.sharding.use_abstract_mesh(NO_MESH):
                results = self._control_flow(site, operands)
        else:
            results = super().apply(site, operands)
        self._values.update(zip(site.eqn.outvars, results, strict=True))
        return results

    def _control_flow(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        """Run a loop or branch by JAX's public functions, so its body can read outer values."""
        if site.name == "while":
            return self.loop(site, operands)[1]
        if (branch := platform_branch(site.eqn, jax.default_backend())) is not None:
            return self.run(branch, operands[1:], site)
        return rebuild(site.eqn, operands, partial(self.run, parent=site))

    def _read_tap_if_in_scope(self, tap: Call | EnclosingRun) -> None:
        is_chosen = any(call in self._chosen for call, _ in tap.calls())
        if is_chosen and all(s.value in self._values for s in tap.sources if s.is_staged):
            self.read_tap(
                tap, [self._values[s.value] if s.is_staged else s.value for s in tap.sources]
            )

    def read_tap(self, tap: Call | EnclosingRun, values: Sequence[Any]) -> None:
        """Record a call's arguments, or run an enclosed jaxpr, at each end of any batch."""
        chosen_end = self._end
        is_batched = any(source.batch_axes for source in tap.sources)
        for end in _ENDS if is_batched and chosen_end is None else [chosen_end]:
            self._end = end
            elements = [
                _batch_element(x, s, end or 0) for x, s in zip(values, tap.sources, strict=True)
            ]
            followed = [
                s.differentiated or (s.is_staged and s.value in self._differentiated_vars)
                for s in tap.sources
            ]
            if isinstance(tap, Call):
                self.followed[tap] = followed
                record(partial(self._keep, tap, end), list(map(_without_key_type, elements)))
            else:
                self._enter(tap, elements, followed)
        self._end = chosen_end

    def _keep(self, call: Call, end: int | None, values: list[Any]) -> None:
        self.trips[call] += end != _ENDS[-1]  # The last element of a batch is no further trip.
        self.seen.setdefault(call, [values, values])[1] = values

    def _enter(self, enclosing: EnclosingRun, inputs: list[Any], followed: list[bool]) -> None:
        """Work out which variables of an enclosed jaxpr are differentiated, and then run it."""
        jaxpr = _as_jaxpr(enclosing)

        def note_differentiated(site: Site, masks: list[int]) -> list[int] | None:
            pairs = zip(site.eqn.invars, masks, strict=True)
            self._differentiated_vars.update(
                var for var, mask in pairs if mask and is_float(var.aval)
            )
            return [0] if site.name == "stop_gradient" else None

        propagate(jaxpr, list(map(int, followed)), note_differentiated)
        outer, self._taps = self._taps, enclosing.taps
        self.run(jaxpr, inputs, None)
        self._taps = outer


def _as_jaxpr(enclosing: EnclosingRun) -> Any:
    """The operation as a jaxpr whose inputs correspond to `enclosing.sources`."""
    if is_jaxpr(enclosing.operation):
        return with_constants_as_inputs(opened(enclosing.operation))
    operands = [source.aval for source in enclosing.sources]
    primitive, params = enclosing.operation
    return of_primitive(primitive, params, operands, enclosing.results)
