"""The operation that a watch adds beside each gradient. It has no result, so it changes none.

On every execution it sends a short summary to the host, which answers with a ticket if it wants the
arguments as well. Only then are they copied.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jgradcheck._problem.arguments import is_floating
from jgradcheck._program.core import primitives
from jgradcheck._program.core.record import ask, effects, record
from jgradcheck._watch.guard import Guard
from jgradcheck._watch.internals import without_variation_types

_tap_p = core.Primitive(primitives.GRADIENT_TAP)
_tap_p.multiple_results = True
# Positions in the vector that the host gets. The flags of the leaves are followed by the scalars.
_HAS_NAN_INPUT, _DEVICE, _EXAMPLE, _FLAGS = range(4)


@dataclass(frozen=True)
class Summary:
    """What the host hears of one execution.

    Attributes:
        device: Its position among the devices of a `shard_map` or `pmap`, or else 0.
        example: Its flat position among the examples of a `vmap`. None outside one.
        non_finite: Which of the gradient's leaves hold a NaN or an infinity.
        scalars: The values of the loss's scalar inputs.
        has_nan_input: Whether an input holds a NaN. It is looked into only if a leaf is listed.
    """

    device: int
    example: int | None
    non_finite: list[int]
    scalars: list[float]
    has_nan_input: bool


class Receiver(Protocol):
    def hear(self, summary: Summary) -> int:
        """A ticket for `keep`, or 0 if the inputs are not wanted."""

    def keep(self, ticket: int, inputs: list[np.ndarray]) -> None: ...

    def note(self, guard: Guard) -> None:
        """Take note of the error that a guard caught, if any."""


def tap(
    receiver: Receiver,
    gradient: Sequence[Any],
    scalars: Sequence[Any],
    inputs: Sequence[Any],
    mesh_axes: Mapping[Any, int],
) -> None:
    """It reads nothing but the gradient and the inputs, which the program holds anyway.

    Reading even the loss's value would make XLA fuse the program otherwise, and change last bits.
    """
    position = [jax.lax.axis_index(name) for name in mesh_axes]
    packed = _packed(list(gradient), list(scalars), position, tuple(mesh_axes.values()))
    _tap_p.bind(packed, *inputs, receiver=receiver, leaves=len(gradient), examples=0)


@partial(jax.jit, static_argnums=3)
def _packed(gradient: Any, scalars: Any, position: Any, sizes: Any) -> Any:
    """One vector, since each array that reaches the host costs time. `_unpacked` reads it."""
    device = sum(index * math.prod(sizes[k + 1 :]) for k, index in enumerate(position))
    items = [0, device, 0, *map(_is_finite, gradient), *scalars]
    return jax.lax.stop_gradient(jnp.stack([jnp.asarray(x).astype("float32") for x in items]))


def _is_finite(x: Any) -> Any:
    """A product with zero is NaN for a NaN or an infinity. Summing is quicker than `all`."""
    return jnp.sum(x * jnp.zeros((), x.dtype)) == 0


def _unpacked(packed: np.ndarray, leaves: int, examples: int) -> Summary:
    values = packed.tolist()
    are_finite, scalars = values[_FLAGS : _FLAGS + leaves], values[_FLAGS + leaves :]
    return Summary(
        device=int(values[_DEVICE]),
        example=int(values[_EXAMPLE]) if examples else None,
        non_finite=[k for k, is_finite in enumerate(are_finite) if not is_finite],
        scalars=scalars,
        has_nan_input=bool(values[_HAS_NAN_INPUT]),
    )


def _run(packed: Any, *inputs: Any, receiver: Receiver, leaves: int, examples: int) -> list[Any]:
    with jax.transfer_guard("allow"):
        summary = _unpacked(np.asarray(packed), leaves, examples)
        if summary.non_finite:
            has_nan = any(np.isnan(np.asarray(x)).any() for x in inputs if is_floating(x))
            summary = replace(summary, has_nan_input=has_nan)
        if ticket := receiver.hear(summary):
            receiver.keep(ticket, [np.array(x) for x in inputs])
    return []


def _lowering(context: Any, *operands: Any, receiver: Receiver, leaves: int, examples: int) -> Any:
    def callbacks(packed: Any, *inputs: Any) -> list[Any]:
        def has_nan_input() -> Any:
            return jnp.array([jnp.isnan(x).any() for x in inputs if is_floating(x)]).any()

        def hand_over() -> None:
            record(lambda got: receiver.keep(int(got[0]), got[1]), (ticket, list(inputs)))

        is_finite = packed[_FLAGS : _FLAGS + leaves].all()
        packed = packed.at[_HAS_NAN_INPUT].set(
            jax.lax.cond(is_finite, lambda: False, has_nan_input)
        )
        ticket = ask(lambda x: receiver.hear(_unpacked(x, leaves, examples)), packed)
        jax.lax.cond(ticket > 0, hand_over, lambda: None)
        return []

    if not context.module_context.lowering_parameters.for_export:  # That can hold no callback.
        with Guard("compile the callbacks of a watch") as guard, without_variation_types():
            mlir.lower_fun(callbacks)(context, *operands)
        receiver.note(guard)
    return []


def _batched(operands: Any, axes: Any, *, receiver: Receiver, leaves: int, examples: int) -> Any:
    """Under `vmap`, report the first example whose gradient is not finite, or else the first."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    if not size:
        return [], []
    each = operands[0][None] if axes[0] is None else jnp.moveaxis(operands[0], axes[0], 0)
    chosen = jnp.argmin(each[:, _FLAGS : _FLAGS + leaves].all(axis=1))
    packed, *inputs = [
        x if axis is None else jax.lax.dynamic_index_in_dim(x, chosen, axis, keepdims=False)
        for x, axis in zip(operands, axes, strict=True)
    ]
    inner = max(examples, 1)
    packed = packed.at[_EXAMPLE].add(chosen.astype(packed.dtype) * inner)
    _tap_p.bind(packed, *inputs, receiver=receiver, leaves=leaves, examples=size * inner)
    return [], []


_tap_p.def_impl(_run)
_tap_p.def_effectful_abstract_eval(lambda *avals, **params: ([], effects()))
mlir.register_lowering(_tap_p, _lowering)
batching.primitive_batchers[_tap_p] = _batched
ad.primitive_jvps[_tap_p] = lambda primals, _, **params: (_tap_p.bind(*primals, **params), [])
ad.primitive_transposes[_tap_p] = lambda _, *operands, **params: [None] * len(operands)
