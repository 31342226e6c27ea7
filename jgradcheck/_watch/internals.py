"""All that watching needs of JAX's private code: where to listen, and what a tracer stands for.

The hooks only observe. They add nothing to a trace, so the user's programs stay as they are.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import jax
from jax._src import config, core, mesh, pjit, source_info_util, traceback_util
from jax._src.interpreters import ad

# Neither a jaxpr's source lines nor a user's traceback should lead to this folder.
source_info_util.register_exclusion(os.path.dirname(__file__))
traceback_util.register_exclusion(os.path.dirname(__file__))

# If one of these JAX functions is among the callers, `jit` is tracing in order to run the program.
# `eval_shape` and `make_jaxpr` only trace it.
_RUNNERS = {"cache_miss", "_python_pjit_helper", "jit_lower"}
_FRAMES_TO_RUNNER = 4
_BIND = "_true_bind" if hasattr(core.Primitive, "_true_bind") else "bind"
# These switch JAX to its hijax implementations. Some rules, such as `defremat`, need them.
_HIJAX_FLAGS = [x for x in ("custom_vjp3", "custom_jvp3", "remat3") if hasattr(config, x)]

# The scope in which arrays are concrete, whatever is being traced around it.
outside_traces = core.eval_context
Var = core.Var
Run = Callable[[], Any]


class Listener(Protocol):
    """Each method is given the operation as `run`, calls that once, and returns its result."""

    def rule(self, rule: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Run) -> Any:
        """A `custom_vjp`, a `custom_jvp` or a hijax primitive is called."""

    def primitive(self, primitive: Any, params: Any, operands: Sequence[Any], run: Run) -> Any:
        """A primitive that may hold jaxprs is bound."""

    def jaxpr(self, jaxpr: Any, inputs: Sequence[Any], run: Run) -> Any:
        """A jaxpr is run on its constants and arguments."""


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Patch JAX for the length of the block."""

    def call(original: Any, rule: Any, /, *args: Any, **kwargs: Any) -> Any:
        return listener.rule(rule, args, kwargs, lambda: original(rule, *args, **kwargs))

    def bind(original: Any, primitive: Any, /, *args: Any, **params: Any) -> Any:
        if not primitive.multiple_results:
            return original(primitive, *args, **params)
        return listener.primitive(
            primitive, params, args, lambda: original(primitive, *args, **params)
        )

    def evaluate(original: Any, jaxpr: Any, consts: Any, *args: Any, **options: Any) -> Any:
        return listener.jaxpr(
            jaxpr, [*consts, *args], lambda: original(jaxpr, consts, *args, **options)
        )

    def trace_for_jit(original: Any, *args: Any, **kwargs: Any) -> Any:
        traced, operands = original(*args, **kwargs)
        # Inside another trace, JAX goes on to bind the jit primitive, which the hook above sees.
        # Outside any, it calls the executable directly, so we must report the run here.
        is_direct = core.trace_state_clean() and not any(map(is_tracer, operands))
        if is_direct and not _RUNNERS.isdisjoint(_callers()):
            closed = traced.params["jaxpr"]
            listener.jaxpr(closed.jaxpr, [*closed.consts, *operands], list)
        return traced, operands

    with ExitStack() as stack:
        for owner, name, hook in [
            *((kind, "__call__", call) for kind in _rule_classes()),
            (core.Primitive, _BIND, bind),
            (core, "eval_jaxpr", evaluate),
            (jax.core, "eval_jaxpr", evaluate),
            (pjit, "_infer_params", trace_for_jit),
        ]:
            stack.enter_context(_patched(owner, name, hook))
        yield


def _rule_classes() -> list[type]:
    """The classes whose instances may be rules that a program calls."""
    hijax = import_module("jax._src.hijax") if find_spec("jax._src.hijax") else None
    names = ["HiPrim" if hasattr(hijax, "HiPrim") else "VJPHiPrimitive"]
    # Where `jax.custom_vjp` does not return objects of this class, it calls them itself.
    names += ["custom_vjp3"] if "__new__" in vars(jax.custom_vjp) else []
    return [
        jax.custom_vjp,
        jax.custom_jvp,
        *(getattr(hijax, x) for x in names if hasattr(hijax, x)),
    ]


def hijax_flags() -> dict[str, bool]:
    """The present values of the flags that choose how JAX implements rules and `checkpoint`."""
    return {name: getattr(config, name).value for name in _HIJAX_FLAGS}


@contextmanager
def with_hijax_flags(flags: Mapping[str, bool]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in flags.items():
            stack.enter_context(getattr(config, name)(value))
        yield


@contextmanager
def substituting_tracers(values: Mapping[int, Any]) -> Iterator[None]:
    """Wherever a tracer with one of these ids is used, its value is used in its place."""

    def bind(original: Any, primitive: Any, /, *args: Any, **params: Any) -> Any:
        return original(primitive, *(values.get(id(x), x) for x in args), **params)

    with ExitStack() as stack:
        if values:
            stack.enter_context(_patched(core.Primitive, _BIND, bind))
        yield


@contextmanager
def _patched(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, patched)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _callers() -> Iterator[str]:
    frame: Any = sys._getframe(3)
    for _ in range(_FRAMES_TO_RUNNER + 1):
        if frame is not None:
            yield frame.f_code.co_name
            frame = frame.f_back


def is_tracer(value: Any) -> bool:
    return isinstance(value, core.Tracer)


def checks_for_leaks() -> bool:
    """Whether JAX now raises an error for any tracer that is kept beyond its trace."""
    return bool(jax.config.jax_check_tracer_leaks)  # type: ignore[attr-defined]


class Unrecordable(Exception):
    """A value cannot be recorded. The message completes "It was called, but ..."."""


@dataclass(frozen=True, eq=False)
class Source:
    """Where the value of an array comes from.

    Attributes:
        value: A concrete array, or a variable of a jaxpr that is being traced.
        aval: The array's shape and dtype.
        batch_axes: The axes of `value` that `vmap` or `shard_map` hides, outermost first.
        differentiated: Whether autodiff is seen to follow it.
    """

    value: Any
    aval: Any
    batch_axes: tuple[int, ...]
    differentiated: bool

    @property
    def is_staged(self) -> bool:
        return isinstance(self.value, Var)


def source_of(array: Any) -> Source:
    """Unwrap the tracers around an array, down to a concrete value or a variable of a jaxpr."""
    aval, batch_axes, differentiated = jax.typeof(array), list[int](), False
    if not isinstance(aval, core.ShapedArray):
        raise Unrecordable("it got a Ref or another value that is not an array")
    while is_tracer(array):
        kind = type(array).__name__
        if kind in ("JVPTracer", "LinearizeTracer"):
            differentiated |= not isinstance(array.tangent, ad.Zero)
            array = array.primal
        elif kind in ("BatchTracer", "ShardMapTracer"):
            axis = array.batch_dim if kind == "BatchTracer" else 0
            batch_axes, array = batch_axes if axis is None else [axis, *batch_axes], array.val
        elif kind in ("DynamicJaxprTracer", "RematTracer"):
            array = array.val.val if isinstance(array.val, core.Literal) else array.val
        else:
            raise Unrecordable(f"a transformation hid its arguments ({kind})")
    is_plain = aval.sharding.mesh.empty
    plain = aval if is_plain else core.ShapedArray(aval.shape, aval.dtype, aval.weak_type)
    return Source(array, plain, tuple(batch_axes), differentiated)


def concrete_mesh() -> Any:
    """The mesh that `jax.set_mesh` has set, or None."""
    current = mesh.get_concrete_mesh()
    return None if current is None or current.empty else current
