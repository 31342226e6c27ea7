"""The Python side of a rule's call: who made it, with which arguments, and over what it closes."""

import gc
import inspect
import sys
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from jgradcheck._program.analyses.authors import registered_by
from jgradcheck._program.core.source import Line
from jgradcheck._watch.bound_rules import BoundRule
from jgradcheck._watch.hijax_rules import PrimitiveRule
from jgradcheck._watch.identity import Identity
from jgradcheck._watch.limits import OBJECTS_SEARCHED
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.sources import is_tracer
from jgradcheck._watch.state import State

# This many frames reach from a rule's call up to the user's line, past our hooks and one wrapper.
_FRAMES_SEARCHED = 16


class KnownRule:
    """Facts about a rule object that are cached, since it may be called in a tight loop."""

    def __init__(self, rule: Any, identity: Identity) -> None:
        self.identity, self._signature = identity, None
        self._settings: dict[str, Hashable] = {}
        with suppress(TypeError, ValueError):  # Compiled functions have none.
            self._signature = inspect.signature(rule.fun)
        jvp = getattr(getattr(rule, "jvp", None), "__code__", None)
        self.written_jvp = jvp if jvp and "defjvps" in jvp.co_qualname else None
        codes = [getattr(getattr(rule, "fwd", None), "__code__", None), self.written_jvp]
        codes += [getattr(fn, "__code__", None) for fn in _further_functions(rule)]
        self._own = [(code.co_filename, code.co_firstlineno) for code in codes if code]
        self._own += [identity.derivative.file_and_line] if identity.derivative else []

    def settings(self, rule: Any, scope: Scope, test: str) -> Hashable:
        """The settings in the rule's closures and globals, as of its first call in each test."""
        if test not in self._settings:
            self._settings = {test: state_of(functions_of(rule), scope).settings}
        return self._settings[test]

    def is_own(self, code: CodeType) -> bool:
        """Whether some code is the rule's forward, backward or JVP function."""
        return (code.co_filename, code.co_firstlineno) in self._own

    def positional(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The arguments as JAX hands them to the rule: by position, and with the defaults."""
        if self._signature is None or (not kwargs and len(args) >= len(self._signature.parameters)):
            return tuple(args)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args


def functions_of(rule: Any) -> list[Any]:
    return [rule.fun, getattr(rule, "fwd", None), registered_by(rule), *_further_functions(rule)]


def _further_functions(rule: Any) -> list[Any]:
    """The rules of a primitive, or the functions that were given to `defremat`."""
    if isinstance(rule, BoundRule):
        return list(rule.written.functions)
    if isinstance(rule, PrimitiveRule):
        return rule.methods
    return list(filter(callable, getattr(rule, "remat_rules", None) or ()))


def state_of(roots: Sequence[Any], scope: Scope) -> State:
    return State(roots, partial(_is_users, scope))


def calling_frame(scope: Scope, known: KnownRule) -> FrameType | None:
    """The nearest frame of watched or the user's code, or of the JVP that `defjvps` writes."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_code is known.written_jvp or _is_users(scope, frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None


@cache
def _is_users(scope: Scope, file: str) -> bool:
    return not Line("", file, 0).in_library or scope.holds(file)


def tracers_in(roots: Sequence[Any], most_objects: int = OBJECTS_SEARCHED) -> list[Any]:
    """The tracers that some functions and objects hold, nearest first."""
    found, seen = list(roots), set(map(id, roots))
    for item in found:
        if isinstance(item, FunctionType):
            held = [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
        elif is_tracer(item) or isinstance(item, type | ModuleType | jax.Array | np.ndarray):
            held = []
        else:
            held = gc.get_referents(item)
        for value in held[: most_objects - len(found)]:
            if gc.is_tracked(value) and id(value) not in seen:
                seen.add(id(value))
                found.append(value)
    return list(filter(is_tracer, found))
