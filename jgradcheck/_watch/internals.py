"""What a watch needs of JAX's private code to read a tracer, and JAX's configuration."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import config, core, mesh, source_info_util, traceback_util
from jax._src.interpreters import ad

# Neither a jaxpr's source lines nor a user's traceback should lead to this folder.
source_info_util.register_exclusion(os.path.dirname(__file__))
traceback_util.register_exclusion(os.path.dirname(__file__))

# The flags that decide what a rule computes, and that a program may set around a call.
_CONTEXT_FLAGS = ["enable_x64", "default_matmul_precision", "default_prng_impl"]
_CONTEXT_FLAGS += [name for name in vars(config) if "interpret_mode" in name]  # Those of Pallas.
# These switch JAX to its hijax implementations. Some rules, such as `defremat`, need them.
_CONTEXT_FLAGS += [x for x in ("custom_vjp3", "custom_jvp3", "remat3") if hasattr(config, x)]

# The scope in which arrays are concrete, whatever is being traced around it.
outside_traces = core.eval_context
Var = core.Var
Run = Callable[[], Any]


def is_tracer(value: Any) -> bool:
    return isinstance(value, core.Tracer)


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype != jax.dtypes.float0 and leaf.dtype.kind not in "OUSMm"
    return is_tracer(leaf) or isinstance(leaf, jax.Array | jax.Ref)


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


def in_own_files(file: str) -> bool:
    return file.startswith(os.path.dirname(__file__))


def context_flags() -> dict[str, Any]:
    """The present values of the flags that decide what a rule computes."""
    return {name: getattr(config, name).value for name in _CONTEXT_FLAGS}


@contextmanager
def with_flags(flags: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in flags.items():
            state = getattr(config, name)
            if callable(state):
                stack.enter_context(state(value))
            else:
                stack.callback(state.set_local, state.swap_local(value))
        yield


def is_outside_traces() -> bool:
    return core.trace_state_clean()


def is_staging() -> bool:
    """Whether operations are now being traced into a jaxpr, under any transformations."""
    trace: Any = core.trace_ctx.trace
    while hasattr(trace, "parent_trace") and type(trace).__name__ != "DynamicJaxprTrace":
        trace = trace.parent_trace
    return type(trace).__name__ == "DynamicJaxprTrace"


def primal_under_present_autodiff(leaf: Any) -> Any:
    """The value of a leaf that the innermost `jax.vjp` follows. None for any other leaf."""
    is_followed = is_tracer(leaf) and leaf._trace is core.trace_ctx.trace
    return leaf.primal if is_followed else None


def named_axes() -> dict[Any, int]:
    """The size of each axis that a `vmap`, `pmap` or `shard_map` around this call has named."""
    return {k: n for k, n in core.get_axis_env().axis_sizes.items() if k is not core.no_axis_name}


def manual_axes() -> dict[Any, int]:
    """The size of each mesh axis that a `shard_map` around this call maps over."""
    abstract = mesh.get_abstract_mesh()
    return {name: abstract.shape[name] for name in abstract.manual_axes}


def without_variation_types() -> Any:
    """Inside a `shard_map`: do not track which values differ among the devices."""
    return config._check_vma(False)


def key_impl(aval: Any) -> Any:
    return aval.dtype._impl


@contextmanager
def with_meshes(modern: Any, legacy: Any) -> Iterator[None]:
    """Set the meshes that `present_meshes` gave."""
    with jax.set_mesh(modern) if modern else nullcontext(), legacy or nullcontext():
        yield


def present_meshes() -> tuple[Any, Any]:
    """The meshes that `jax.set_mesh` and `with mesh:` have set, or None for each."""
    meshes = mesh.get_concrete_mesh(), mesh.thread_resources.env.physical_mesh
    modern, legacy = (None if each is None or each.empty else each for each in meshes)
    return modern, legacy
