"""The Python variables that a rule reads, as they were when it was called.

A rule is checked after the run. By then a test may have undone its `monkeypatch`, or a loop moved
on, and the same functions would compute something else.
"""

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from jgradcheck._watch.limits import CLOSED_OVER_BYTES, OBJECTS_SEARCHED
from jgradcheck._watch.sources import is_tracer

_UNSET = object()
_CELL = "cell_contents"


@dataclass(frozen=True)
class _Variable:
    """A name in a dictionary or a class, or a function's cell."""

    holder: Any
    name: str

    def read(self) -> Any:
        if isinstance(self.holder, CellType):
            try:
                return self.holder.cell_contents
            except ValueError:  # It is empty.
                return _UNSET
        namespace = vars(self.holder) if isinstance(self.holder, type) else self.holder
        return namespace.get(self.name, _UNSET)

    def write(self, value: Any) -> None:
        if self.read() is value:
            return
        is_dict = isinstance(self.holder, dict)
        if value is _UNSET:
            (dict.pop if is_dict else delattr)(self.holder, self.name)
        else:
            (dict.__setitem__ if is_dict else setattr)(self.holder, self.name, value)


class State:
    """A snapshot of the variables that some functions can reach by name.

    It covers closures, globals, attributes and dictionary items. Names are collected only from the
    code in files for which `is_users` is true. Values are kept by reference, except for the NumPy
    arrays that `copy_arrays` copies.
    """

    def __init__(self, roots: Iterable[Any], is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._objects = {id(root): root for root in roots}
        self._values: dict[tuple[int, str], tuple[_Variable, Any]] = {}
        self._names: dict[str, None] = {}
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        known = -1
        # A method that we find late may name more attributes of an object that we have visited. So
        # we repeat until no new name turns up.
        while known < len(self._names):
            known, pending = len(self._names), list(self._objects.values())
            for item in pending:
                for value in self._held_by(item):
                    if id(value) not in self._objects and len(pending) < OBJECTS_SEARCHED:
                        self._objects[id(value)] = value
                        pending.append(value)

    @property
    def holds_tracer(self) -> bool:
        return any(map(is_tracer, self._objects.values()))

    @property
    def settings(self) -> Hashable:
        """A key that differs between the rules that one factory makes, and between flags."""
        functions = (x for x in self._objects.values() if isinstance(x, FunctionType))
        return settings_among([*functions, *(value for _, value in self._values.values())])

    def copy_arrays(self, earlier: dict[int, np.ndarray], room: int) -> int:
        """Copy the arrays that may yet be changed in place, and return the bytes that this took.

        `earlier` has the last copy of each array, by its id. That is shared if it is still equal.
        """
        used = 0
        for array in (x for x in self._objects.values() if type(x) is np.ndarray):
            fits = array.nbytes <= min(CLOSED_OVER_BYTES, room - used)
            if fits and array.flags.writeable and not array.dtype.hasobject:
                if not _is_same(array, earlier.get(id(array))):
                    earlier[id(array)], used = array.copy(), used + array.nbytes
                self._arrays.append((array, earlier[id(array)]))
        return used

    @contextmanager
    def restored(self) -> Iterator[None]:
        """For the length of the block, each variable and array has the value that it had."""
        with ExitStack() as stack:
            for array, then in self._arrays:
                if (
                    array.shape == then.shape
                    and array.flags.writeable
                    and not _is_same(array, then)
                ):
                    stack.callback(np.copyto, array, array.copy())
                    np.copyto(array, then)
            for variable, value in self._values.values():
                stack.callback(variable.write, variable.read())
                variable.write(value)
            yield

    def _held_by(self, item: Any) -> list[Any]:
        kind = type(item)
        if is_tracer(item) or issubclass(kind, jax.Array | np.ndarray):
            return []
        if kind is FunctionType:
            return self._held_by_function(item)
        if issubclass(kind, tuple | list):
            return list(item[:OBJECTS_SEARCHED])
        if issubclass(kind, dict):
            return self._named(item, item)
        if issubclass(kind, ModuleType):
            is_users = self._is_users(vars(item).get("__file__") or "<frozen")
            return self._named(vars(item), vars(item)) if is_users else []
        if issubclass(kind, type):
            return [value for base in item.__mro__ for value in self._named(base, vars(base))]
        if kind is MethodType:
            return [item.__func__, item.__self__]
        if kind is partial:
            return [item.func, *item.args, *item.keywords.values()]
        return self._held_by_instance(item)

    def _held_by_function(self, function: FunctionType) -> list[Any]:
        cells = [_Variable(cell, _CELL) for cell in function.__closure__ or ()]
        if not self._is_users(function.__code__.co_filename):
            # A library's wrapper may hold the user's function.
            return [value for cell in cells if callable(value := cell.read())]
        names = _names_in(function.__code__)
        self._names |= dict.fromkeys(names)
        named = [_Variable(function.__globals__, x) for x in names if x in function.__globals__]
        return [*map(self._noted, [*cells, *named]), *(function.__defaults__ or ())]

    def _held_by_instance(self, item: Any) -> list[Any]:
        attributes = {}
        with suppress(AttributeError):  # In this way no `__getattr__` of the user's runs.
            attributes = object.__getattribute__(item, "__dict__")
        # We also note the class's names as unset on the instance. If one is set on the instance
        # later, it would hide the class's value, and must be removed for the check.
        held = [type(item), *self._named(attributes, {*attributes, *vars(type(item))})]
        if callable(item) or type(item) is property:  # It may wrap the user's function.
            inner = [vars(type(item)).get("__call__"), *attributes.values()]
            held += filter(callable, [*inner, *gc.get_referents(item)])
        return held

    def _named(self, holder: Any, present: Any) -> list[Any]:
        return [self._noted(_Variable(holder, name)) for name in self._names if name in present]

    def _noted(self, variable: _Variable) -> Any:
        value = variable.read()
        self._values[id(variable.holder), variable.name] = variable, value
        return value


def _is_same(array: np.ndarray, other: np.ndarray | None) -> bool:
    if other is None or (array.shape, array.dtype) != (other.shape, other.dtype):
        return False
    return array.tobytes() == other.tobytes()


def settings_among(values: Iterable[Any]) -> Hashable:
    """The flags, numbers, words and functions among some values."""
    kinds = int, float, str, Enum, FunctionType
    chosen = (value for value in values if issubclass(type(value), kinds))
    return tuple(id(x.__code__) if type(x) is FunctionType else x for x in chosen)


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The names of globals and attributes in some code, and the strings that may be keys."""
    inner = (x for each in code.co_consts if isinstance(each, CodeType) for x in _names_in(each))
    return *code.co_names, *(each for each in code.co_consts if isinstance(each, str)), *inner
