"""All that a watch needs of JAX's private modules. No other module imports them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
from jax._src import api, config, core, mesh, pjit, source_info_util, traceback_util

# Neither a jaxpr's source lines nor a user's traceback should lead to this folder.
source_info_util.register_exclusion(os.path.dirname(__file__))
traceback_util.register_exclusion(os.path.dirname(__file__))

# The flags that decide what a rule computes, and that a program may set around a call.
_CONTEXT_FLAGS = ["enable_x64", "default_matmul_precision", "default_prng_impl"]
_CONTEXT_FLAGS += [name for name in vars(config) if "interpret_mode" in name]  # Those of Pallas.
# These switch JAX to its hijax implementations. Some rules, such as `defremat`, need them.
_CONTEXT_FLAGS += [x for x in ("custom_vjp3", "custom_jvp3", "remat3") if hasattr(config, x)]

# What `hooks.py` patches, each as its owner and its name.
BIND = core.Primitive, "_true_bind" if hasattr(core.Primitive, "_true_bind") else "bind"
EVAL_JAXPR = core, "eval_jaxpr"
TRACE_OF_JIT = pjit, "_infer_params"
MUST_DROP_SHORTCUT = pjit, "_need_to_rebuild_with_fdo"
HOME_OF_GRAD = api

# The scope in which arrays are concrete, whatever is being traced around it.
outside_traces = core.eval_context
Run = Callable[[], Any]


def checks_for_leaks() -> bool:
    """Whether JAX now raises an error for any tracer that is kept beyond its trace."""
    return bool(jax.config.jax_check_tracer_leaks)  # type: ignore[attr-defined]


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
    is_followed = isinstance(leaf, core.Tracer) and leaf._trace is core.trace_ctx.trace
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


def donates(info: Any) -> bool:
    """From a jitted function's settings, as `TRACE_OF_JIT` and `parts_of` give them."""
    return bool(info.donate_argnums or info.donate_argnames)


def parts_of(jitted: Any) -> tuple[Any, Any]:
    """The Python function and the settings of a jitted function. None for other callables."""
    return getattr(jitted, "_fun", None), getattr(jitted, "_jit_info", None)


def drop_shortcut(jitted: Any) -> None:
    """Make the next call pass through Python. It does not compile again."""
    jitted._clear_cache()


def rule_classes() -> list[type]:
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


@contextmanager
def after_each_shortcut(action: Callable[[Any, Any, Any], None]) -> Iterator[None]:
    """Take the place of JAX's hook. JAX sets that anew when one of its two flags changes."""
    flags, check_for_nans = (config.debug_nans, config.debug_infs), api._nan_check_posthook

    def hook(jitted: Any, args: Any, kwargs: Any, results: Any) -> None:
        action(jitted, args, kwargs)
        if flags[0].value or flags[1].value:
            check_for_nans(jitted, args, kwargs, results)

    def in_thread(original: Any, value: Any) -> None:
        original(value)
        _set_post_hook(hook, in_thread=True)

    def everywhere(original: Any, value: Any) -> None:
        original(value)
        _set_post_hook(hook, in_thread=False)

    with ExitStack() as stack:
        stack.callback(api._update_debug_special_global, None)
        stack.callback(_reset_post_hook_in_thread, flags)
        for flag in flags:
            stack.enter_context(patched(flag, "_update_thread_local_hook", in_thread))
            stack.enter_context(patched(flag, "_update_global_hook", everywhere))
        for is_local in (False, True):
            _set_post_hook(hook, in_thread=is_local)
        yield


def _set_post_hook(hook: Any, *, in_thread: bool) -> None:
    if state := getattr(api, "_post_hook_state", None):
        (state.set_local if in_thread else state.set_global)(hook)
    else:  # JAX 0.7
        states: Any = api.jax_jit
        (states.thread_local_state if in_thread else states.global_state)().post_hook = hook


def _reset_post_hook_in_thread(flags: Sequence[Any]) -> None:
    """Unless a flag is set for this thread, the hook for all threads applies again."""
    api._update_debug_special_thread_local(None)
    is_local = any(isinstance(flag.get_local(), bool) for flag in flags)
    if (state := getattr(api, "_post_hook_state", None)) and not is_local:
        state.set_local(config.config_ext.unset)


@contextmanager
def patched(owner: Any, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
