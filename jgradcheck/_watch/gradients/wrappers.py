"""Find the user's loss in what `jax.grad` was given, which may be a wrapper of NNX or Equinox."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jgradcheck._problem.arguments import is_floating
from jgradcheck._watch import internals
from jgradcheck._watch.gradients.loss import Differentiated, Entry
from jgradcheck._watch.hooks import GradientCall

# Calls from these files only pass the user's own call on.
WRAPPER_FILES = ("flax/nnx/", "flax/training/", "equinox/", "haiku/")


def users_function(call: GradientCall) -> Callable[..., Any]:
    if _is_from(call.function, "flax.nnx") and hasattr(call.function, "f"):
        return call.function.f
    if _is_from(call.function, "equinox") and call.function.__name__ == "fun_value_and_grad":
        cells = dict(
            zip(call.function.__code__.co_freevars, call.function.__closure__, strict=True)
        )
        return cells["self"].cell_contents.__wrapped__
    return call.function


@contextmanager
def entering(call: GradientCall, entries: list[Entry]) -> Iterator[None]:
    """Around JAX's call of the function. Afterwards `entries` has that of the user's loss."""
    wrapper, function = call.function, users_function(call)
    if function is not wrapper and _is_from(wrapper, "flax.nnx"):
        # NNX takes its modules apart for JAX. They are whole again only where the loss is entered.
        def spy(*args: Any, **kwargs: Any) -> Any:
            marked, keywords = jax.tree.map(_marked_if_followed, (args, kwargs))
            entries.append(Entry(function, marked, keywords, wrapper.has_aux))
            return function(*args, **kwargs)

        wrapper.f = spy
        try:
            yield
        finally:
            wrapper.f = function
        return
    args = [
        jax.tree.map(_marked, arg) if k in call.argnums else jax.tree.map(lambda x: x, arg)
        for k, arg in enumerate(call.args)
    ]
    if function is not wrapper:  # Equinox passes the two halves of the first argument.
        halves = jax.tree.map(_either, args[0], args[1], is_leaf=lambda x: x is None)
        args[:2] = [halves]
    entries.append(Entry(function, tuple(args), call.kwargs, call.has_aux))
    yield


def _is_from(function: Any, package: str) -> bool:
    """`functools.wraps` overwrites an object's own `__module__`, so we go by its code or class."""
    code = getattr(function, "__code__", None)
    module = function.__globals__["__name__"] if code else type(function).__module__
    return module.startswith(package)


def _marked(leaf: Any) -> Any:
    return Differentiated(leaf) if is_floating(leaf) else leaf


def _marked_if_followed(leaf: Any) -> Any:
    primal = internals.primal_under_present_autodiff(leaf)
    return leaf if primal is None else _marked(primal)


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first
