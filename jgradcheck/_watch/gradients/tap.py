"""The operation that a watch adds beside each gradient. It has no result, so it changes none.

On every execution it sends a short summary to the host, which answers with a ticket if it wants the
arguments as well. Only then are they copied.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jgradcheck._program.core import primitives
from jgradcheck._program.core.record import ask, effects, record

_tap_p = core.Primitive(primitives.GRADIENT_TAP)
_tap_p.multiple_results = True


@dataclass(frozen=True)
class Summary:
    """What the host hears of one execution.

    Attributes:
        device: Its position among the devices of a `shard_map` or `pmap`, or else 0.
        non_finite: Which of the gradient's leaves hold a NaN or an infinity.
        scalars: The values of the loss's scalar inputs.
    """

    device: int
    is_value_finite: bool
    non_finite: list[int]
    scalars: list[float]


class Receiver(Protocol):
    def hear(self, summary: Summary) -> int:
        """A ticket for `keep`, or 0 if the inputs are not wanted."""

    def keep(self, ticket: int, inputs: list[np.ndarray]) -> None: ...


def tap(
    receiver: Receiver,
    value: Any,
    gradient: Sequence[Any],
    scalars: Sequence[Any],
    inputs: Sequence[Any],
    mesh_axes: Mapping[Any, int],
) -> None:
    position = [jax.lax.axis_index(name) for name in mesh_axes]
    packed = _packed(value, list(gradient), list(scalars), position, tuple(mesh_axes.values()))
    _tap_p.bind(packed, *inputs, receiver=receiver, leaves=len(gradient))


@partial(jax.jit, static_argnums=4)
def _packed(value: Any, gradient: Any, scalars: Any, position: Any, sizes: Any) -> Any:
    """One vector, since each array that reaches the host costs time. `_unpacked` reads it."""
    device = sum(index * math.prod(sizes[k + 1 :]) for k, index in enumerate(position))
    items = [device, jnp.isfinite(value), *map(_is_finite, gradient), *scalars]
    return jax.lax.stop_gradient(jnp.stack([jnp.asarray(x).astype("float32") for x in items]))


def _is_finite(x: Any) -> Any:
    """A product with zero is NaN for a NaN or an infinity. Summing is quicker than `all`."""
    return jnp.sum(x * jnp.zeros((), x.dtype)) == 0


def _unpacked(packed: np.ndarray, leaves: int) -> Summary:
    device, is_value_finite, *rest = packed.tolist()
    non_finite = [k for k, is_finite in enumerate(rest[:leaves]) if not is_finite]
    return Summary(int(device), bool(is_value_finite), non_finite, rest[leaves:])


def _run(packed: Any, *inputs: Any, receiver: Receiver, leaves: int) -> list[Any]:
    with jax.transfer_guard("allow"):
        if ticket := receiver.hear(_unpacked(np.asarray(packed), leaves)):
            receiver.keep(ticket, [np.array(x) for x in inputs])
    return []


def _lowering(context: Any, *operands: Any, receiver: Receiver, leaves: int) -> Any:
    def callbacks(packed: Any, *inputs: Any) -> list[Any]:
        def hand_over() -> None:
            record(lambda got: receiver.keep(int(got[0]), got[1]), (ticket, list(inputs)))

        ticket = ask(lambda packed: receiver.hear(_unpacked(packed, leaves)), packed)
        jax.lax.cond(ticket > 0, hand_over, lambda: None)
        return []

    if context.module_context.lowering_parameters.for_export:  # An export can hold no callback.
        return []
    return mlir.lower_fun(callbacks)(context, *operands)


def _batched(operands: Any, axes: Any, *, receiver: Receiver, leaves: int) -> Any:
    """Under `vmap`, report the first example whose gradient is not finite, or else the first."""
    chosen: Any = 0
    if axes[0] is not None:
        are_finite = jnp.moveaxis(operands[0], axes[0], 0)[:, 2 : 2 + leaves]
        chosen = jnp.argmin(are_finite.min(axis=1)) if are_finite.size else None
    if chosen is not None:
        example = [
            x if axis is None else jax.lax.dynamic_index_in_dim(x, chosen, axis, keepdims=False)
            for x, axis in zip(operands, axes, strict=True)
        ]
        _tap_p.bind(*example, receiver=receiver, leaves=leaves)
    return [], []


_tap_p.def_impl(_run)
_tap_p.def_effectful_abstract_eval(lambda *avals, **params: ([], effects()))
mlir.register_lowering(_tap_p, _lowering)
batching.primitive_batchers[_tap_p] = _batched
ad.primitive_jvps[_tap_p] = lambda primals, _, **params: (_tap_p.bind(*primals, **params), [])
ad.primitive_transposes[_tap_p] = lambda _, *operands, **params: [None] * len(operands)
