"""Patch JAX so that a listener hears of each call of a rule and of each run of a program.

The hooks only observe. They add nothing to a trace, so the user's programs stay as they are.

After its first call, a jitted function runs without passing through Python. But JAX then calls a
hook that it keeps for `jax_debug_nans`, and there we count the executions. If a sampled execution
is going to donate its inputs, that hook comes too late. So we make JAX drop its shortcut before
such an execution, which costs one lookup of the compiled code and no compilation.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from inspect import unwrap
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import jax
from jax import stages

from jgradcheck._watch import internals
from jgradcheck._watch.executions import Executions, is_sampled
from jgradcheck._watch.internals import Run, donates, in_own_files, patched
from jgradcheck._watch.sources import is_tracer

# If one of these JAX functions is among the callers, `jit` is tracing in order to run the program.
# `eval_shape`, `make_jaxpr` and `lower` only trace it.
_RUNNERS = {"cache_miss", "_python_pjit_helper"}
_FRAMES_TO_RUNNER = 4


class Listener(Protocol):
    """Each method is given the operation as `run`, calls that once, and returns its result."""

    def rule(self, rule: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Run) -> Any:
        """A `custom_vjp`, a `custom_jvp` or a hijax primitive is called."""

    def primitive(self, primitive: Any, params: Any, operands: Sequence[Any], run: Run) -> Any:
        """A primitive is bound."""

    def jaxpr(self, jaxpr: Any, inputs: Any, executions: Executions | None, run: Run) -> Any:
        """A jaxpr is run on its constants and arguments. A jitted function has `executions`."""

    def step(self, run: Run) -> Any:
        """A jitted or compiled function is about to run, and nothing is being traced."""


@dataclass(frozen=True)
class GradientCall:
    """A call of a function that `jax.grad` or `jax.value_and_grad` returned."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    argnums: list[int]
    has_aux: bool


class UnsupportedJaxError(RuntimeError):
    """This version of JAX lacks something that a watch needs."""

    def __init__(self, lacking: object) -> None:
        super().__init__(
            f"A watch cannot run with JAX {jax.__version__}, which lacks something that it "
            f"patches ({lacking}). Use `audit` or `check`, or another version of JAX."
        )


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Patch JAX for the length of the block."""

    def call(original: Any, rule: Any, /, *args: Any, **kwargs: Any) -> Any:
        return listener.rule(rule, args, kwargs, lambda: original(rule, *args, **kwargs))

    def bind(original: Any, primitive: Any, /, *args: Any, **params: Any) -> Any:
        return listener.primitive(
            primitive, params, args, lambda: original(primitive, *args, **params)
        )

    def evaluate(original: Any, jaxpr: Any, consts: Any, *args: Any, **options: Any) -> Any:
        return listener.jaxpr(
            jaxpr, [*consts, *args], None, lambda: original(jaxpr, consts, *args, **options)
        )

    with ExitStack() as stack:
        try:
            jitted, compiled = _JittedFunctions(listener), _CompiledFunctions(listener)
            for owner, name, hook in [
                *((kind, "__call__", call) for kind in internals.rule_classes()),
                (*internals.BIND, bind),
                (*internals.EVAL_JAXPR, evaluate),
                (jax.core, "eval_jaxpr", evaluate),
                (*internals.TRACE_OF_JIT, jitted.trace),
                (*internals.MUST_DROP_SHORTCUT, jitted.drops_shortcut),
                (stages.Traced, "lower", compiled.lower),
                (stages.Lowered, "compile", compiled.compile),
                (stages.Compiled, "__call__", compiled.call),
            ]:
                stack.enter_context(patched(owner, name, hook))
            stack.enter_context(internals.after_each_shortcut(jitted.ran))
        except AttributeError as error:
            raise UnsupportedJaxError(error) from None
        yield


@contextmanager
def listening_to_gradients(listener: Callable[[GradientCall, Run], Any]) -> Iterator[None]:
    """For the block, `listener` hears of each gradient, and runs the `vjp` that it is made from.

    We patch what `value_and_grad` calls, and not that function itself. A program may have imported
    it, or even applied it to its loss, before the watch began.
    """
    (code,) = (x for x in unwrap(jax.value_and_grad).__code__.co_consts if hasattr(x, "co_names"))
    name = next((name for name in ("vjp", "_vjp") if name in code.co_names), None)
    variables = {"fun", "args", "kwargs", "argnums", "has_aux"}
    if name is None or not variables <= {*code.co_varnames, *code.co_freevars}:
        raise UnsupportedJaxError("the call of `vjp` in `value_and_grad`")

    def vjp(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2)
        while in_own_files(caller.f_code.co_filename) and caller.f_back:  # Watches may be nested.
            caller = caller.f_back
        if caller.f_code is not code:
            return original(*args, **kwargs)
        fun, given, argnums = (caller.f_locals[key] for key in ("fun", "args", "argnums"))
        positions = [k % len(given) for k in ([argnums] if isinstance(argnums, int) else argnums)]
        keywords, has_aux = caller.f_locals["kwargs"], caller.f_locals["has_aux"]
        call = GradientCall(fun, given, keywords, positions, has_aux)
        return listener(call, lambda: original(*args, **kwargs))

    with patched(internals.HOME_OF_GRAD, name, vjp):
        yield


class _JittedFunctions:
    """Counts the executions of each jitted function, and reports those that are sampled."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._trace = listener, getattr(*internals.TRACE_OF_JIT)
        self._executions = WeakKeyDictionary[Any, Executions]()
        self._thread = threading.local()

    def trace(self, original: Any, fun: Any, info: Any, *arguments: Any) -> Any:
        """JAX calls this whenever it takes no shortcut."""
        traced, operands = original(fun, info, *arguments)
        # Inside another trace, JAX goes on to bind the jit primitive, which another hook sees.
        # Outside any, it calls the executable directly, so we must report the run here.
        is_direct = internals.is_outside_traces() and not any(map(is_tracer, operands))
        if is_direct and not _RUNNERS.isdisjoint(_callers()):
            self._listener.step(list)
            executions = self._executions.setdefault(fun, Executions())
            executions.count += 1
            self._report(traced, operands, executions)
            self._thread.drops_shortcut = donates(info) and is_sampled(executions.count + 1)
        return traced, operands

    def drops_shortcut(self, original: Any, *arguments: Any) -> bool:
        """JAX asks this at the end of such a call, before it stores the shortcut for the next."""
        is_last_question = next(_callers()) == "cache_miss"
        wanted = is_last_question and vars(self._thread).pop("drops_shortcut", False)
        return original(*arguments) or wanted

    def ran(self, jitted: Any, args: Any, kwargs: Any) -> None:
        """After a call that took the shortcut. This is the only cost of most steps."""
        fun, info = internals.parts_of(jitted)
        if fun is None or (executions := self._executions.get(fun)) is None:
            return
        executions.count += 1
        if is_sampled(executions.count + 1) and donates(info):
            internals.drop_shortcut(jitted)
        elif is_sampled(executions.count) and not donates(info):
            traced, operands = self._trace(fun, info, args, kwargs)
            self._report(traced, operands, executions)

    def _report(self, traced: Any, operands: Sequence[Any], executions: Executions) -> None:
        closed = traced.params["jaxpr"]
        self._listener.jaxpr(closed.jaxpr, [*closed.consts, *operands], executions, list)


class _CompiledFunctions:
    """Follows a jaxpr through `lower` and `compile`, and reports the calls of the executable."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._programs = WeakKeyDictionary[Any, tuple[Any, Executions]]()

    def lower(self, original: Any, traced: Any, *args: Any, **options: Any) -> Any:
        lowered = original(traced, *args, **options)
        self._programs[lowered] = traced.jaxpr, Executions()
        return lowered

    def compile(self, original: Any, lowered: Any, *args: Any, **options: Any) -> Any:
        compiled = original(lowered, *args, **options)
        if lowered in self._programs:
            self._programs[compiled] = self._programs[lowered]
        return compiled

    def call(self, original: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (program := self._programs.get(compiled)) is not None:
            self._listener.step(list)
            closed, executions = program
            executions.count += 1
            if is_sampled(executions.count):
                inputs = [*closed.consts, *jax.tree.leaves((args, kwargs))]
                self._listener.jaxpr(closed.jaxpr, inputs, executions, list)
        return original(compiled, *args, **kwargs)


@contextmanager
def substituting_tracers(values: Mapping[int, Any]) -> Iterator[None]:
    """Wherever a tracer with one of these ids is used, its value is used in its place."""

    def bind(original: Any, primitive: Any, /, *args: Any, **params: Any) -> Any:
        return original(primitive, *(values.get(id(x), x) for x in args), **params)

    with ExitStack() as stack:
        if values:
            stack.enter_context(patched(*internals.BIND, bind))
        yield


def _callers() -> Iterator[str]:
    frame: Any = sys._getframe(3)
    for _ in range(_FRAMES_TO_RUNNER + 1):
        if frame is not None:
            yield frame.f_code.co_name
            frame = frame.f_back
