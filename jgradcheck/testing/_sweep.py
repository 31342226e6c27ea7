"""A pytest decorator that repeats a check over shapes, dtypes and orders."""

from collections.abc import Callable, Iterable
from itertools import product
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import pytest

# A value for the test, and its part of the test's id.
_Choice = tuple[Any, str]


def sweep(
    *,
    shapes: Iterable[Any] | None = None,
    dtypes: Iterable[Any] | None = None,
    orders: Iterable[int] | None = None,
) -> pytest.MarkDecorator:
    """Run a test once for each combination, with ids such as `2x4-bfloat16-order2`.

    The test takes the `gradcheck` fixture, and the arguments named below.

    Args:
        shapes: Each reaches the test as `shape`. An item is a shape, or a tuple of shapes for a
            function of several arrays.
        dtypes: Each reaches the test as `dtype`. A test of float64 or complex128 runs with x64
            enabled, since JAX would otherwise narrow its arrays.
        orders: Each becomes the default `order` of the test's `gradcheck`.
    """
    given = {
        "shape": _choices("shapes", shapes, _shape, "[(3,), (2, 4)]"),
        "dtype": _choices("dtypes", dtypes, _dtype, '["float32", "bfloat16"]'),
        "order": _choices("orders", orders, _order, "[1, 2]"),
    }
    axes = {name: choices for name, choices in given.items() if choices}
    if not axes:
        raise TypeError("`sweep` needs at least one of `shapes`, `dtypes` and `orders`.")
    arguments = [name for name in axes if name != "order"]
    cases = []
    for combination in product(*axes.values()):
        values, labels = zip(*combination, strict=True)
        case = dict(zip(axes, values, strict=True))
        cases.append(pytest.param(case, *(case[name] for name in arguments), id="-".join(labels)))
    return pytest.mark.parametrize(["gradcheck", *arguments], cases, indirect=["gradcheck"])


def _choices(
    name: str, items: Iterable[Any] | None, read: Callable[[Any], _Choice | None], example: str
) -> list[_Choice]:
    if items is None:
        return []
    mend = f"Pass a list such as {name}={example}."
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TypeError(f"`{name}` cannot be {items!r}. {mend}")
    choices = []
    for item in items:
        if (choice := read(item)) is None:
            raise ValueError(f"`{name}` cannot hold {item!r}. {mend}")
        choices.append(choice)
    if not choices:
        raise ValueError(f"`{name}` is empty, so nothing would be checked. {mend}")
    return choices


def _shape(item: Any) -> _Choice | None:
    if _is_shape(item):
        return tuple(item), _shape_label(item)
    if isinstance(item, tuple | list) and all(map(_is_shape, item)):
        return tuple(map(tuple, item)), "_".join(map(_shape_label, item))
    return None


def _is_shape(item: Any) -> bool:
    return isinstance(item, tuple | list) and all(_is_at_least(n, 0) for n in item)


def _shape_label(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _dtype(item: Any) -> _Choice | None:
    try:
        dtype = jnp.dtype(item)
    except TypeError:
        return None
    # NumPy reads None as float64.
    return (dtype, dtype.name) if item is not None and jnp.issubdtype(dtype, jnp.inexact) else None


def _order(item: Any) -> _Choice | None:
    return (int(item), f"order{item}") if _is_at_least(item, 1) else None


def _is_at_least(item: Any, least: int) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool) and int(item) >= least
