"""A function that a program differentiated, in a form that can be called again after the run.

The program's own call is left as it is. Calling the loss a second time during the run would repeat
its side effects, so we keep the function, and note which of its inputs change from step to step.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._problem.arguments import is_floating, parameter_names, spelled
from jgradcheck._program.analyses.suspects import is_key
from jgradcheck._program.core.source import defined_at, labelled
from jgradcheck._runtime.errors import call_user
from jgradcheck._runtime.scope import checking, no_warnings
from jgradcheck._watch import hooks, internals, limits
from jgradcheck._watch.callers import state_of
from jgradcheck._watch.gradients.closure import Closure
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.sources import Unrecordable, is_array, is_tracer


@dataclass(frozen=True)
class Differentiated:
    """Marks a leaf that the gradient is for. The same array may also be passed as a constant."""

    value: Any


@dataclass(frozen=True)
class Entry:
    """The user's loss, and the arguments that it was entered with."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    has_aux: bool

    def normalised(self) -> "Entry":
        """Without `functools.partial`, and with keywords as positions where that is possible."""
        if type(wrapper := self.function) is partial:
            args, kwargs = (*wrapper.args, *self.args), {**wrapper.keywords, **self.kwargs}
            return replace(self, function=wrapper.func, args=args, kwargs=kwargs).normalised()
        with suppress(TypeError, ValueError):  # It has no signature, or not its own.
            bound = inspect.signature(wrapper, follow_wrapped=False).bind(*self.args, **self.kwargs)
            return replace(self, args=bound.args, kwargs=bound.kwargs)
        return self


class Loss:
    """One traced or eager call of a loss.

    Its *arguments* are the positional ones, then the keywords, and then the variables that it
    closes over and whose arrays it used. Its *inputs* are the leaves of those that are arrays or
    floats, and that can change from one execution to the next.

    Args:
        used: The ids of all operands of all operations during the call.

    Attributes:
        names: The name of each argument.
        closure: The variables among those.
        paths: The name of each leaf of the arguments.
        positions: Where the inputs are among the leaves.
        differentiated: Where the differentiated leaves are.
        scalars: Where the real scalars are that are not differentiated. One may be a loss scale.
        is_staged: Whether the call was being traced into a jaxpr.
        axes: The sizes of the named axes around the call.
        devices: On how many devices of a `shard_map` or `pmap` it runs.
    """

    def __init__(self, entry: Entry, used: Collection[int], scope: Scope) -> None:
        self.entry = entry = entry.normalised()
        self.line, self.is_staged = defined_at(entry.function), internals.is_staging()
        self.axes, self.devices = (
            internals.named_axes(),
            math.prod(internals.manual_axes().values()),
        )
        self._flags, self._meshes = internals.context_flags(), internals.present_meshes()

        def changes(leaf: Any) -> bool:
            may_change = is_tracer(leaf) if self.is_staged else is_array(leaf)
            return may_change and id(leaf) in used

        given = (*entry.args, *entry.kwargs.values())
        given_leaves = jax.tree.leaves(given)
        self._given = len(given_leaves)
        self.differentiated = [k for k, x in enumerate(given_leaves) if type(x) is Differentiated]
        objects = [x for x in given_leaves if not is_array(x) and type(x) is not Differentiated]
        self.closure = Closure.of(entry.function, objects, changes)
        self._state = state_of([entry.function, *objects], scope)

        self._tree: Any
        keyed, self._tree = jax.tree.flatten_with_path((*given, *self.closure.values()))
        self.names = _names(entry, self.closure)
        self.paths = [self.names[keys[0].idx] + spelled(keys[1:]) for keys, _ in keyed]
        self._leaves = [x.value if type(x) is Differentiated else x for _, x in keyed]

        def is_input(position: int, leaf: Any) -> bool:
            if position >= self._given:
                return changes(leaf)
            if self.is_staged and isinstance(leaf, np.ndarray):  # It is a constant of the trace.
                return position in self.differentiated
            return is_array(leaf) or type(leaf) in (float, complex)

        self.positions = [k for k, leaf in enumerate(self._leaves) if is_input(k, leaf)]
        others = sorted(set(self.positions) - set(self.differentiated))
        self.scalars = [k for k in others if _is_real_scalar(self._leaves[k])]
        self._types = {k: _type_of(self._leaves[k]) for k in self.positions}
        if any(isinstance(leaf, jax.Ref) for leaf in self._leaves):
            raise Unrecordable("its loss takes a Ref")
        if any(map(is_tracer, self._leaves)) and internals.checks_for_leaks():
            raise Unrecordable("JAX was checking for leaked tracers")

    def inputs(self) -> list[Any]:
        """The inputs of this call, with each key as its data."""
        leaves = (self._leaves[k] for k in self.positions)
        return [jax.random.key_data(x) if is_key(getattr(x, "dtype", float)) else x for x in leaves]

    def release_inputs(self) -> None:
        """Let go of the arrays of an eager call, which would otherwise stay on the device."""
        for k in (k for k in self.positions if isinstance(self._leaves[k], jax.Array)):
            if not is_tracer(self._leaves[k]):
                self._leaves[k] = None
        self.entry = replace(self.entry, args=(None,) * len(self.entry.args))
        self.entry = replace(self.entry, kwargs=dict.fromkeys(self.entry.kwargs))

    @property
    def size(self) -> int:
        """The bytes of the inputs."""
        return sum(aval.size * aval.dtype.itemsize for aval, _ in self._types.values())

    @property
    def signature(self) -> str:
        avals = [aval for aval, _ in self._types.values()]
        return ", ".join(f"{x.dtype}[{','.join(map(str, x.shape))}]" for x in avals)

    def keep_numpy_arrays(self, earlier: dict[int, np.ndarray]) -> None:
        self._state.copy_arrays(earlier, limits.CLOSED_OVER_BYTES)

    def arguments(self, inputs: Sequence[np.ndarray]) -> tuple[Any, ...]:
        """The arguments of one execution. An array that the loss did not use is only a shape."""
        leaves = list(map(_shape_if_tracer, self._leaves))
        for k, value in zip(self.positions, inputs, strict=True):
            leaves[k] = _as_given(value, *self._types[k])
        return self._tree.unflatten(leaves)

    @cached_property
    def function(self) -> Callable[..., Any]:
        """The loss as a function of `arguments`, under the user's names. It returns no `aux`."""

        def call(*arguments: Any) -> Any:
            if not self.axes:
                return self._call(arguments)
            with suppress(NameError):  # It communicates along a named axis.
                return self._call(arguments)
            return _along_axes(partial(self._call, arguments), self.axes)

        kind = inspect.Parameter.POSITIONAL_ONLY
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in self.names])
        call.__signature__ = signature  # type: ignore[attr-defined]
        return labelled(call, self.line)

    def _call(self, arguments: Sequence[Any]) -> Any:
        pairs = list(zip(self._leaves, self._tree.flatten_up_to(tuple(arguments)), strict=True))
        leaves = [old if isinstance(new, jax.ShapeDtypeStruct) else new for old, new in pairs]
        entry, values = self.entry, iter(self._tree.unflatten(leaves))
        args = [next(values) for _ in entry.args]
        kwargs = {name: next(values) for name in entry.kwargs}
        closed = {id(old): new for old, new in pairs[self._given :] if is_tracer(old)}
        closed = {k: x for k, x in closed.items() if not isinstance(x, jax.ShapeDtypeStruct)}
        with self.closure.holding(list(values)), hooks.substituting_tracers(closed):
            result = call_user(entry.function, *args, **kwargs)
        return result[0] if entry.has_aux else result

    def value_and_gradient(self, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """As the program computes them. The gradient has an array for each differentiated leaf."""
        leaves = self._tree.flatten_up_to(tuple(arguments))
        # A Python float that is not differentiated may be a setting, which the loss branches on.
        settings = {k: leaves[k] for k in self.scalars if type(leaves[k]) is float}
        inputs = {k: leaves[k] for k in self.positions if k not in settings}
        return self._value_and_gradient(inputs, tuple(settings.items()))

    @cached_property
    def _value_and_gradient(self) -> Callable[..., tuple[Any, list[Any]]]:
        def both(inputs: dict[int, Any], settings: Any) -> tuple[Any, list[Any]]:
            def of_differentiated(moving: list[Any]) -> Any:
                changed = (
                    inputs | dict(settings) | dict(zip(self.differentiated, moving, strict=True))
                )
                leaves = [changed.get(k, _shape_if_tracer(x)) for k, x in enumerate(self._leaves)]
                return self.function(*self._tree.unflatten(leaves))

            value, pull = jax.vjp(of_differentiated, [inputs[k] for k in self.differentiated])
            return value, pull(jnp.ones_like(value))[0]

        return jax.jit(both, static_argnums=1) if self.is_staged else both

    @contextmanager
    def as_recorded(self) -> Iterator[None]:
        """Restore JAX's configuration and the loss's Python variables as they were at the call."""
        meshes, flags = internals.with_meshes(*self._meshes), internals.with_flags(self._flags)
        with checking(), no_warnings(), meshes, flags, self._state.restored():
            yield


def _names(entry: Entry, closure: Closure) -> list[str]:
    """For each argument, a name that no other has and that code can assign to."""
    positional = parameter_names(entry.function, len(entry.args))
    positional = [name if name.isidentifier() else f"arg{k}" for k, name in enumerate(positional)]
    names = [*positional, *entry.kwargs, *closure.names]
    return [f"{name}_{k}" if name in names[:k] else name for k, name in enumerate(names)]


def _is_real_scalar(leaf: Any) -> bool:
    return is_floating(leaf) and np.shape(leaf) == () and not jnp.iscomplexobj(leaf)


def _shape_if_tracer(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_tracer(leaf) else leaf


def _type_of(leaf: Any) -> tuple[Any, type]:
    return jax.typeof(leaf), jax.Array if isinstance(leaf, jax.Array) else type(leaf)


def _as_given(value: np.ndarray, aval: Any, kind: type) -> Any:
    """Turn a copy on the host back into what the loss got: a float, a key, or either array."""
    if kind in (float, complex):
        return kind(value)
    if kind is not jax.Array:
        return value
    if aval.weak_type and not aval.shape:
        return jax.device_put(value.item())
    if is_key(aval.dtype):
        return jax.random.wrap_key_data(jax.device_put(value), impl=internals.key_impl(aval))
    return jax.device_put(value, aval.sharding.spec if any(aval.sharding.spec) else None)


def _along_axes(call: Callable[[], Any], axes: Mapping[Any, int]) -> Any:
    """Run code that communicates along named axes, as if every device had the same data."""

    def along(inner: Callable[[], Any], name: Any) -> Any:
        return jax.vmap(inner, axis_name=name, axis_size=axes[name])()[0]

    for name in axes:
        call = partial(along, call, name)
    return call()
