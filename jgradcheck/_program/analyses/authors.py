"""Find the Python functions behind a custom rule: the decorated function and its derivative.

A report should name the code that the user wrote. A jaxpr only knows the functions that were handed
to JAX. Where a library wraps its user's functions, as `eqx.filter_custom_vjp` does, those are the
library's. We then look for the user's functions in the closures and attributes of the wrappers.
"""

import gc
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend import core, linear_util

from jgradcheck._program.core import hijax, source
from jgradcheck._program.core.rules import (
    rematerialised_by,
    rule_kind,
    wrapped_derivative,
    wrapped_forward,
)
from jgradcheck._program.core.source import Line, defined_at
from jgradcheck._program.core.walk import Site

# The names of the variables in which wrappers usually keep the functions that they are given.
_DERIVATIVE_NAMES = re.compile("bwd|backward|jvp|grad")
_FUNCTION_NAMES = re.compile("f|fn|fun|func")
# The variables in which JAX's hijax rules keep the functions that they were given.
_HIJAX_VARIABLES = ("fwd", "bwd", "jvp_fun", "bwd_accums")
# How many objects and closures we search through, between a wrapper and the function that it was
# given. Equinox has two.
_MAX_WRAPPER_DEPTH = 4

# The types that JAX wraps a rule's functions in, each time that it transforms the rule.
_JAX_CONTAINERS = (tuple, list, dict, partial, CellType, MethodType, linear_util.WrappedFun)

# The decorated function for each backward or JVP function. It is cached because finding it may take
# a pass over all of Python's objects, and a solver calls the same rule many times.
_decorated_by: WeakKeyDictionary[Any, Line | None] = WeakKeyDictionary()


@dataclass(frozen=True)
class Authors:
    """Where a rule is written.

    Attributes:
        function: The decorated function.
        derivative: The backward or JVP function. None where JAX makes it from the decorated one.
        registered: The backward or JVP function that JAX was given, which identifies the rule.
    """

    function: Line
    derivative: Line | None
    registered: Any


def authors(site: Site) -> Authors:
    """Where the custom rule at `site` is written."""
    eqn = site.eqn
    instance = hijax.original(hijax.hijax_object(eqn))
    if rule_kind(eqn) == "hijax":
        return authors_of_primitive(instance)
    if instance is None:
        wrapped = wrapped_derivative(eqn)
        function, derivative = source.definition(site), source.described(wrapped.debug_info)
        registered = _python_function(wrapped)
    else:
        function = source.described(instance.traced.jaxpr.jaxpr.debug_info)
        registered = _given_to_hijax(getattr(instance, "bwd", None) or instance.jvp_rule)
        running = _given_to_hijax(instance.remat_rules[-1]) if rematerialised_by(site) else None
        derivative = defined_at(running or registered)
        if function.in_jax and not derivative.in_jax:  # It is wrapped if a setting is unhashable.
            function = next(map(defined_at, _functions_with(registered)), function)
    if registered is not None and derivative.in_library:
        supplied = _supplied(registered, _DERIVATIVE_NAMES)
        if function.in_library and (supplied or _is_custom_gradient(registered)):
            if registered not in _decorated_by:
                _decorated_by[registered] = _decorated(eqn, registered)
            function = _decorated_by[registered] or supplied or function
        derivative = supplied or derivative
    return Authors(function, None if derivative.in_jax else derivative, registered)


def authors_of_primitive(instance: Any) -> Authors:
    """Where a hijax primitive from outside JAX is written. It goes by the name of its class.

    If it has several hand-written derivatives, the mode decides which one runs, so none is named.
    """
    function = replace(defined_at(instance.expand), name=type(instance).__name__)
    written = hijax.written_methods(instance, hijax.BACKWARD_METHODS + hijax.TANGENT_METHODS)
    return Authors(function, defined_at(written[0]) if len(written) == 1 else None, type(instance))


def _given_to_hijax(fn: Any) -> Any:
    """The function inside the wrappers that a hijax rule has put around it."""
    hijax_file = hijax.base_class().__call__.__code__.co_filename
    while isinstance(fn, FunctionType) and fn.__code__.co_filename == hijax_file:
        held = dict(_members(fn))
        inner = (getattr(fn, "__wrapped__", None), *map(held.get, _HIJAX_VARIABLES))
        if (found := next(filter(callable, inner), None)) is None:
            break
        fn = found
    return fn


def authors_of_object(rule: Any) -> tuple[Line, Line | None]:
    """Like `authors`, but for a `jax.custom_vjp` or `jax.custom_jvp` object and not an equation.

    Returns the `function` and the `derivative`, as described for `Authors`.
    """
    registered = registered_by(rule)
    function, derivative = defined_at(rule.fun), defined_at(registered)
    supplied = _supplied(registered, _DERIVATIVE_NAMES) if derivative.in_library else None
    if function.in_library and (supplied or _is_custom_gradient(registered)):
        function = _supplied(rule.fun, _FUNCTION_NAMES, whole=True) or supplied or function
    derivative = supplied or derivative
    return function, None if derivative.in_jax else derivative


def _is_custom_gradient(registered: Any) -> bool:
    """Whether the rule is a `jax.custom_gradient`: one function that returns its derivative."""
    return getattr(registered, "__qualname__", "").startswith("custom_gradient")


def _python_function(wrapped: Any) -> Any:
    """The Python function inside JAX's wrappers, or None if it is not found.

    The wrappers record the file and line of that function, so we search their contents for a
    function that is defined there.
    """
    wanted, found, seen = source.described(wrapped.debug_info), [wrapped], set[int]()
    for item in found:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType) and _is_jax_wrapper(item):
            found += item.__closure__ or ()
        elif callable(item) and defined_at(item).file_and_line == wanted.file_and_line:
            return item
        elif isinstance(item, _JAX_CONTAINERS):
            found += gc.get_referents(item)
    return None


def _is_jax_wrapper(fn: FunctionType) -> bool:
    """Whether a function is JAX's own, other than a rule made by `defjvps` or `custom_gradient`."""
    writes_rules = fn.__qualname__.startswith(("custom_jvp.defjvps", "custom_gradient"))
    return Line("", fn.__code__.co_filename, 0).in_jax and not writes_rules


def _decorated(eqn: core.JaxprEqn, registered: Any) -> Line | None:
    """The user's decorated function, where a library has wrapped it. None if it is not found."""

    def wrappers() -> Iterator[Any]:
        yield registered
        if (forward := wrapped_forward(eqn)) is not None:
            yield _python_function(forward)
        if (forward := getattr(hijax.original(hijax.hijax_object(eqn)), "fwd", None)) is not None:
            yield _given_to_hijax(forward)
        # A JVP function need not refer to the function that it belongs to, but JAX's object does.
        yield from _functions_with(registered)

    return next(
        filter(None, (_supplied(fn, _FUNCTION_NAMES, whole=True) for fn in wrappers())), None
    )


def _functions_with(registered: Any) -> Iterator[Any]:
    """The decorated function of each `custom_vjp` or `custom_jvp` that has this derivative."""
    holders = gc.get_referrers(registered)
    for holder in (h if isinstance(h, dict) else getattr(h, "__dict__", {}) for h in holders):
        if "fun" in holder and any(holder.get(name) is registered for name in ("jvp", "bwd")):
            yield holder["fun"]


def _supplied(wrapper: Any, names: re.Pattern[str], *, whole: bool = False) -> Line | None:
    """Find the function that a library's wrapper was given by its user.

    That is a function from another file, which the wrapper holds in a variable that matches
    `names`. With `whole`, the whole name of the variable must match.
    """
    home, holders = defined_at(wrapper).file, [wrapper]
    matches = names.fullmatch if whole else names.search
    for _ in range(_MAX_WRAPPER_DEPTH):
        members = [member for holder in holders for member in _members(holder)]
        for name, value in members:
            if matches(name) and callable(value) and defined_at(value).file != home:
                return defined_at(value)
        holders = [value for _, value in members if _home_of(value) == home]
    return None


def _members(holder: Any) -> Iterable[tuple[str, Any]]:
    """The variables that a function closes over, or an object's attributes."""
    if isinstance(holder, FunctionType):
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        members = [(name, value) for name, cell in cells for value in gc.get_referents(cell)]
    else:
        members = list(getattr(holder, "__dict__", {}).items())
    return [(name, v) for name, x in members for v in (x if isinstance(x, tuple) else [x])]


def _home_of(value: Any) -> str | None:
    module = inspect.getmodule(value if isinstance(value, FunctionType) else type(value))
    return getattr(module, "__file__", None)


def batching_rules(site: Site) -> list[Line]:
    """The `def_vmap` functions of what a rule's derivative calls, if the rule is under `vmap`."""
    registered = authors(site).registered
    batched = any("vmap" in str(s.eqn.source_info.name_stack) for s in (site, *site.ancestors()))
    if not (batched and isinstance(registered, FunctionType)):
        return []
    named = (registered.__globals__.get(name) for name in registered.__code__.co_names)
    used = [*named, *(value for _, value in _members(registered))]
    custom = (x for x in used if isinstance(x, jax.custom_batching.custom_vmap))
    return [defined_at(x.vmap_rule) for x in custom if x.vmap_rule]


def registered_by(rule: Callable[..., Any]) -> Any:
    """The backward or JVP function of a rule, or of a wrapper of one. None for anything else."""
    custom = _custom_object(rule)
    *_, remat_backward, _ = getattr(custom, "remat_rules", None) or (None, None)
    return getattr(custom, "bwd", None) or getattr(custom, "jvp", None) or remat_backward


def decorated_in(rule: Callable[..., Any]) -> Line | None:
    """The user's function behind a library's wrapper of a rule."""
    custom = _custom_object(rule)
    return custom and _supplied(custom.fun, _FUNCTION_NAMES, whole=True)


def _custom_object(rule: Callable[..., Any]) -> Any:
    holders = [rule]
    for _ in range(_MAX_WRAPPER_DEPTH):
        for holder in holders:
            if isinstance(holder, jax.custom_vjp | jax.custom_jvp):
                return holder
        inner = (x for h in holders for x in (getattr(h, "func", None), *_attributes(h)))
        holders = list(filter(callable, inner))
    return None


def _attributes(holder: Any) -> Iterable[Any]:
    return getattr(holder, "__dict__", {}).values()
