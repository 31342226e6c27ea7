"""Notes on calls whose arguments have no values yet, because they are being traced.

A tap is a note that says "read these variables when this jaxpr runs". It is kept outside the jaxpr,
which stays unchanged. To find the tap again, we index it by some variables of that jaxpr, which we
call its anchors.

Take `jit(lambda xs: scan(body, 0, xs))(xs)`, where `body` calls a rule:

1. While `body` is traced, the rule's call becomes a `Call`, anchored in the jaxpr of `body`.
2. When the `scan` is bound, we find that tap in its body. The `scan` becomes an `EnclosingRun`,
   which is also a tap, anchored in the jaxpr of the `jit`.
3. The `jit` becomes an `EnclosingRun` in turn. Its inputs are concrete, so we copy them. Running
   it again from those copies gives every value inside.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from jgradcheck._program.core.walk import bodies, opened
from jgradcheck._watch.identity import Identity
from jgradcheck._watch.internals import context_flags
from jgradcheck._watch.sources import Source
from jgradcheck._watch.state import State

# Beyond this many anchors, the oldest are forgotten. One trace of a model has a few hundred calls.
_ANCHORS_KEPT = 4096
# JAX traces the bodies of these primitives while it binds them, so the hooks never see those bodies
# run. Their taps are treated as part of the jaxpr around them.
_TRACED_IN_PLACE = {
    "custom_vjp_call",
    "custom_jvp_call",
    "shard_map",
    "closed_call",
    "call",
    "xla_pmap",
}

serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Call:
    """A call of a rule.

    Attributes:
        tree: The structure of its positional arguments.
        leaves: The leaves of the arguments, with a `Source` for each array.
        closure: The tracers that the rule's functions close over, each with its source.
        state: The Python variables that they read.
        signature: The shapes and dtypes of the arrays.
        settings: The flags, numbers, words and functions among the other leaves and the state.
        flags: JAX's configuration at the call, such as the precision of products.
        serial: A number that increases with each call, to tell which calls are older.
    """

    identity: Identity
    rule: Any
    tree: Any
    leaves: Sequence[Any]
    closure: Sequence[tuple[Any, Source]]
    state: State
    signature: str
    settings: Hashable
    flags: Mapping[str, Any] = field(default_factory=context_flags)
    serial: int = field(default_factory=lambda: next(serials))

    @property
    def sources(self) -> list[Source]:
        arguments = [leaf for leaf in self.leaves if isinstance(leaf, Source)]
        return arguments + [source for _, source in self.closure]

    def calls(self, differentiated: bool = False) -> Iterator[tuple["Call", bool]]:
        yield self, differentiated or any(source.differentiated for source in self.sources)


@dataclass(frozen=True, eq=False)
class EnclosingRun:
    """A run of a `jit`, loop or other operation whose jaxprs hold taps.

    Attributes:
        operation: A jaxpr, or a primitive with its parameters.
        sources: Where each of its inputs comes from.
        taps: The taps that are anchored in its jaxprs.
        results: The abstract values of its results, once it has run.
    """

    operation: Any
    sources: Sequence[Source]
    taps: Sequence["Anchored"]
    results: Sequence[Any] = ()

    def calls(self, differentiated: bool = False) -> Iterator[tuple[Call, bool]]:
        """Each call inside, and whether autodiff is at work on it or around it."""
        differentiated |= any(source.differentiated for source in self.sources)
        for anchored in self.taps:
            yield from anchored.tap.calls(differentiated)


@dataclass(frozen=True, eq=False)
class Anchored:
    """A tap, and the variables that tell which jaxpr it lies in."""

    tap: Call | EnclosingRun
    anchors: frozenset[Any]


class Anchors:
    """An index from variables to taps, which finds the taps in a jaxpr."""

    def __init__(self) -> None:
        self._taps: OrderedDict[Any, list[Anchored]] = OrderedDict()
        # The trace of such a jaxpr has ended, so it will never have other taps than these.
        self._found: WeakKeyDictionary[Any, list[Anchored]] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._taps)

    def add(self, tap: Call | EnclosingRun, variables: Iterable[Any]) -> None:
        anchored = Anchored(tap, frozenset(variables))
        for var in anchored.anchors:
            self._taps.setdefault(var, []).append(anchored)
        while len(self._taps) > _ANCHORS_KEPT:
            self._taps.popitem(last=False)

    def within(self, jaxpr: Any) -> list[Anchored]:
        jaxpr = opened(jaxpr)
        if jaxpr in self._found:
            return self._found[jaxpr]
        found = [tap for var in _defined_in(jaxpr) for tap in self._taps.get(var, ())]
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in _TRACED_IN_PLACE:
                found += [tap for body in bodies(eqn) for tap in self.within(body)]
        return self._found.setdefault(jaxpr, list(dict.fromkeys(found)))


def _defined_in(jaxpr: Any) -> Iterator[Any]:
    yield from (*jaxpr.constvars, *jaxpr.invars)
    for eqn in jaxpr.eqns:
        yield from eqn.outvars
