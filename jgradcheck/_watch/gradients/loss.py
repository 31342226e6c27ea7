"""A function that a program differentiated, in a form that can be called again after the run.

The program's own call is left as it is. Calling the loss a second time during the run would repeat
its side effects, so we keep the function, and note which of its inputs change from step to step.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import CellType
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
from jgradcheck._watch.callers import state_of, tracers_in
from jgradcheck._watch.internals import Unrecordable, is_tracer
from jgradcheck._watch.scope import Scope

_UNNAMED = "closed_over"  # The argument for the tracers that no closure variable holds in a pytree.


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
    floats, except for those of a closure that are constants of a trace, or that it did not use.

    Args:
        used: The ids of all operands of all operations during the call.

    Attributes:
        names: The name of each argument.
        closure: The names of the closure's variables among those.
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
        self.axes, self._flags = internals.named_axes(), internals.context_flags()
        self.devices = math.prod(internals.manual_axes().values())
        self._meshes = internals.present_meshes()

        def changes(leaf: Any) -> bool:
            return id(leaf) in used and (
                is_tracer(leaf) or (_is_array(leaf) and not self.is_staged)
            )

        cells = _closure(entry.function)
        self._cells = [(name, cell) for name, cell in cells if any(map(changes, _leaves(cell)))]
        given = (*entry.args, *entry.kwargs.values())
        named = (*given, *(cell.cell_contents for _, cell in self._cells))
        known = set(map(id, jax.tree.leaves(named[len(given) :])))
        reached = [] if internals.is_outside_traces() else _tracers_near(entry.function, given)
        unnamed = [x for x in reached if id(x) in used and id(x) not in known]
        self._tree: Any
        keyed, self._tree = jax.tree.flatten_with_path((*named, *[unnamed] * bool(unnamed)))
        positional = parameter_names(entry.function, len(entry.args))
        positional = [x if x.isidentifier() else f"arg{k}" for k, x in enumerate(positional)]
        self.closure = [*(name for name, _ in self._cells), *[_UNNAMED] * bool(unnamed)]
        self.names = _distinct([*positional, *entry.kwargs, *self.closure])
        self.paths = [self.names[keys[0].idx] + spelled(keys[1:]) for keys, _ in keyed]
        self._leaves = [leaf for _, leaf in keyed]
        self._given = len(jax.tree.leaves(given))
        given_leaves = enumerate(self._leaves[: self._given])
        self.differentiated = [k for k, leaf in given_leaves if isinstance(leaf, Differentiated)]
        self._leaves = [x.value if isinstance(x, Differentiated) else x for x in self._leaves]
        self.positions = [
            k
            for k, leaf in enumerate(self._leaves)
            if (_is_array(leaf) or type(leaf) is float) and (k < self._given or changes(leaf))
        ]
        others = sorted(set(self.positions) - set(self.differentiated))
        self.scalars = [k for k in others if _is_real_scalar(self._leaves[k])]
        self._state = state_of([entry.function, *_objects(self._leaves)], scope)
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
        with ExitStack() as stack:
            for _, cell in self._cells:
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
                cell.cell_contents = next(values)
            stack.enter_context(hooks.substituting_tracers(closed))
            result = call_user(entry.function, *args, **kwargs)
        return result[0] if entry.has_aux else result

    def value_and_gradient(self, arguments: Sequence[Any]) -> tuple[Any, list[Any]]:
        """As the program computes them. The gradient has an array for each differentiated leaf."""
        leaves = self._tree.flatten_up_to(tuple(arguments))
        inputs = {k: leaves[k] for k in self.positions}
        return self._value_and_gradient(inputs)

    @cached_property
    def _value_and_gradient(self) -> Callable[[dict[int, Any]], tuple[Any, list[Any]]]:
        def both(inputs: dict[int, Any]) -> tuple[Any, list[Any]]:
            def of_differentiated(moving: list[Any]) -> Any:
                changed = inputs | dict(zip(self.differentiated, moving, strict=True))
                leaves = [changed.get(k, _shape_if_tracer(x)) for k, x in enumerate(self._leaves)]
                return self.function(*self._tree.unflatten(leaves))

            value, pull = jax.vjp(of_differentiated, [inputs[k] for k in self.differentiated])
            return value, pull(jnp.ones_like(value))[0]

        return jax.jit(both) if self.is_staged else both

    @contextmanager
    def as_recorded(self) -> Iterator[None]:
        """Restore JAX's configuration and the loss's Python variables as they were at the call."""
        meshes, flags = internals.with_meshes(*self._meshes), internals.with_flags(self._flags)
        with checking(), no_warnings(), meshes, flags, self._state.restored():
            yield


def _closure(function: Any) -> list[tuple[str, CellType]]:
    """The variables that a function closes over, and those of the functions that it holds."""
    functions, cells = [function], dict[int, tuple[str, CellType]]()
    for each in functions:
        held = [getattr(each, name, None) for name in ("__wrapped__", "func", "__func__")]
        names = getattr(getattr(each, "__code__", None), "co_freevars", ())
        for name, cell in zip(names, getattr(each, "__closure__", None) or (), strict=False):
            with suppress(ValueError):  # The cell is empty.
                held.append(cell.cell_contents)
                cells.setdefault(id(cell), (name, cell))
        new = [x for x in held if callable(x) and not any(x is seen for seen in functions)]
        functions += new[: limits.FUNCTIONS_SEARCHED - len(functions)]
    return list(cells.values())


def _leaves(cell: CellType) -> list[Any]:
    with suppress(TypeError, ValueError):  # The keys of a dictionary cannot be sorted.
        return jax.tree.leaves(cell.cell_contents)
    return []


def _objects(leaves: Sequence[Any]) -> list[Any]:
    return [x for x in leaves if not _is_array(x) and not isinstance(x, Differentiated)]


def _tracers_near(function: Any, given: Sequence[Any]) -> list[Any]:
    """The tracers that the function or an argument holds, other than as a leaf."""
    roots = [function, *_objects(jax.tree.leaves(given))]
    return tracers_in(roots, limits.OBJECTS_AROUND_LOSS)


def _distinct(names: Sequence[str]) -> list[str]:
    return [f"{x}_{k}" if x in names[:k] else x for k, x in enumerate(names)]


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype != jax.dtypes.float0 and leaf.dtype.kind not in "OUSMm"
    return isinstance(leaf, jax.Array)


def _is_real_scalar(leaf: Any) -> bool:
    return is_floating(leaf) and np.shape(leaf) == () and not jnp.iscomplexobj(leaf)


def _shape_if_tracer(leaf: Any) -> Any:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_tracer(leaf) else leaf


def _type_of(leaf: Any) -> tuple[Any, type]:
    return jax.typeof(leaf), jax.Array if isinstance(leaf, jax.Array) else type(leaf)


def _as_given(value: np.ndarray, aval: Any, kind: type) -> Any:
    """Turn a copy on the host back into what the loss got: a float, a key, or either array."""
    if kind is float:
        return float(value)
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
