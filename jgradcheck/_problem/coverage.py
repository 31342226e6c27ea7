"""Match what the user's `grad` returns to the leaves of the arguments and of the outputs.

It returns what `jax.grad` or `jax.jacobian` would: for each output, a tree like some of the
arguments. That tree has a *block* of the Jacobian for each leaf, which for a scalar output is the
leaf's gradient.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._options import Wrt
from jgradcheck._problem.arguments import (
    Arguments,
    dtype_of_leaf,
    has_prefix,
    is_floating,
    listing,
    spelled,
)
from jgradcheck._problem.numpy_code import is_list_of_numbers
from jgradcheck._program.core.walk import is_float

_RETURNS_VALUE = (
    "`grad` seems to return a value and then a gradient, as `jax.value_and_grad` does. Pass that "
    "function as `fn`, with `grad=True`."
)
_MAY_HAVE_AUX = " If the second of the pair that `fn` returns is auxiliary, pass `has_aux=True`."


@dataclass(frozen=True)
class Coverage:
    """The part of the arguments that the result of `grad` is shaped like.

    Attributes:
        template: That part, with each leaf replaced by its position among the arguments' leaves.
        outputs: The structure of the function's result.
        floats: The positions of its floating-point leaves.
        has_aux: Whether `grad` returns a pair with auxiliary data, as `jax.grad` can.
    """

    template: Any
    outputs: Any
    floats: Sequence[int]
    has_aux: bool

    @staticmethod
    def of(result: Any, value: Any, arguments: Arguments, wrt: Wrt, has_aux: bool) -> "Coverage":
        """The first reading of `result` that fits. If none does, the error of the likeliest."""
        (leaves, outputs), errors = jax.tree.flatten(value), []
        ys = {k: y for k, y in enumerate(leaves) if is_float(y) or is_floating(y)}
        if not ys:
            raise ValueError(
                f"`fn` returned nothing to differentiate: {_described(value)} holds no "
                "floating-point value. Return a float."
            )
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        for with_aux in (True, False) if has_aux and is_pair else (False,):
            for template in _templates(arguments, wrt, outputs, result[0] if with_aux else result):
                coverage = Coverage(template, outputs, list(ys), with_aux)
                try:
                    coverage.blocks(result, list(ys.values()), arguments)
                except _Mismatch as mismatch:
                    errors.append(mismatch)
                else:
                    return coverage
        leading = result[0] if is_pair and isinstance(result, tuple) else None
        if leading is not None and _shapes(_first(leading) if has_aux else leading) == _shapes(
            value
        ):
            raise TypeError(_RETURNS_VALUE)
        may_have_aux = not has_aux and isinstance(value, tuple) and len(value) == 2
        raise errors[0].kind(str(errors[0]) + _MAY_HAVE_AUX * may_have_aux)

    def blocks(self, result: Any, ys: Sequence[Any], arguments: Arguments) -> list[dict[int, Any]]:
        """For each of the floating-point outputs `ys`: its blocks, by their leaf's position.

        None stands for zeros. A leaf that a filtered tree such as NNX's `State` omits has no entry.
        """
        result = result[0] if self.has_aux else result
        try:
            trees = self.outputs.flatten_up_to(result)
        except ValueError:
            raise _Mismatch(
                f"`fn` returns {self.outputs}, so `grad` must return a Jacobian with that outer "
                f"structure, and not {_described(result)}."
            ) from None
        return [self._checked(trees[k], y, arguments) for k, y in zip(self.floats, ys, strict=True)]

    def _checked(self, tree: Any, y: Any, arguments: Arguments) -> dict[int, Any]:
        found = dict(_paired(self.template, tree, arguments, is_root=True))
        floats = [i for i in found if is_floating(arguments.leaves[i]) or i in arguments.chosen]
        return {i: _block(found[i], y, arguments.leaves[i], arguments.all_paths[i]) for i in floats}


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _first(pair: Any) -> Any:
    return pair[0] if isinstance(pair, tuple) and pair else None


class _Mismatch(ValueError):
    """One reading of the result does not fit. `kind` is the error that the user should get."""

    def __init__(self, message: str, kind: type = TypeError) -> None:
        super().__init__(message)
        self.kind = kind


def _templates(arguments: Arguments, wrt: Wrt, outputs: Any, result: Any) -> list[Any]:
    """What the result may be shaped like, the likeliest first."""
    args = arguments.tree.unflatten(range(len(arguments.leaves)))
    tree = _for_first_output(result, outputs)
    is_tuple = isinstance(tree, tuple | list) and 0 < len(tree) <= len(args)
    leading = [args[: len(tree)]] if is_tuple else []
    first_is_array = _children(args[0]) is None and not is_list_of_numbers(tree)
    by_default = [*leading, args[0]] if first_is_array else [args[0], *leading]
    if wrt is None:
        return by_default
    # With a path or a predicate, the same `grad` may serve to check only some of its leaves. So it
    # may also be shaped like the whole arguments that hold them.
    chosen = set(arguments.chosen)
    selectors = wrt if isinstance(wrt, Sequence) and not isinstance(wrt, str) else [wrt]
    named = tuple(node for selector in selectors for node in _selected(selector, args, arguments))
    holders = tuple(arg for arg in args if chosen.intersection(jax.tree.leaves(arg)))
    tuples, singles = [named, holders], [group[0] for group in (named, holders) if len(group) == 1]
    expects_tuple = is_tuple and selectors is wrt
    candidates = [*(tuples + singles if expects_tuple else singles + tuples), *by_default]
    return [each for each in candidates if chosen.issubset(jax.tree.leaves(each))]


def _for_first_output(result: Any, outputs: Any) -> Any:
    """The part of a Jacobian that belongs to the first output, as far as it has such a part."""
    keys, _ = jax.tree.leaves_with_path(outputs.unflatten(range(outputs.num_leaves)))[0]
    for key in keys:
        result = (_children(result) or {}).get(_name(key))
    return result


def _selected(selector: Any, args: tuple[Any, ...], arguments: Arguments) -> list[Any]:
    """The part of the arguments that an item of `wrt` names. Empty for a predicate."""
    if callable(selector):
        return []
    if not isinstance(selector, str):
        return [args[selector]]
    leaf = next(i for i, path in enumerate(arguments.all_paths) if has_prefix(path, selector))
    keys, node = jax.tree.leaves_with_path(args)[leaf][0], args
    for depth, key in enumerate(keys, start=1):
        node = (_children(node) or {})[_name(key)]
        if has_prefix(arguments.all_paths[leaf].removesuffix(spelled(keys[depth:])), selector):
            break
    return [node]


def _name(key: Any) -> str:
    """The same for an attribute and for a dictionary's key, so that a `State` matches a module."""
    return jax.tree_util.keystr((key,), simple=True)


def _children(node: Any) -> dict[str, Any] | None:
    """One level of a pytree. None for a leaf."""
    keyed = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    is_leaf = is_matrix(node) or (len(keyed) == 1 and not keyed[0][0])
    return None if is_leaf else {_name(keys[0]): child for keys, child in keyed}


def _paired(
    template: Any, result: Any, arguments: Arguments, *, is_root: bool = False, omits: bool = False
) -> Iterator[tuple[int, Any]]:
    """The position of each leaf of `template`, with the part of `result` that stands for it."""
    positions, ours, theirs = jax.tree.leaves(template), _children(template), _children(result)
    if result is None and not is_root:
        yield from ((position, None) for position in positions)
        return
    floats = [i for i in positions if is_floating(arguments.leaves[i])]
    if ours is None and (theirs is None or is_list_of_numbers(result) or not floats):
        yield template, result
        return
    if not positions:
        return

    def shapes(some: Sequence[int]) -> str:
        return listing([f"{arguments.all_paths[i]} {np.shape(arguments.leaves[i])}" for i in some])

    if ours is None or theirs is None or theirs.keys() - ours.keys():
        raise _Mismatch(
            f"`grad` returns {_described(result)} where it must give the gradient for "
            f"{shapes(floats or positions)}. Return the same structure as the argument."
        )
    is_module = not isinstance(template, Mapping | Sequence)
    omits = omits or (is_module and type(result) is not type(template))
    for name, child in ours.items():
        if name in theirs:
            yield from _paired(child, theirs[name], arguments, omits=omits)
        elif not omits and (missing := set(jax.tree.leaves(child)) & set(arguments.chosen)):
            raise _Mismatch(
                f"`grad` returns no gradient for {shapes(sorted(missing))}. Return one of that "
                "shape, or leave the leaf out with `wrt`."
            )


def _described(result: Any) -> str:
    if result is None or (children := _children(result)) is None:
        return (
            f"an array of shape {result.shape}" if hasattr(result, "shape") else f"{result!r:.40}"
        )
    shapes = [
        f"{spelled(keys)} {np.shape(leaf)}" for keys, leaf in jax.tree.leaves_with_path(result)
    ]
    return f"a {type(result).__name__} of {len(children)} ({listing(shapes)})"


def is_matrix(block: Any) -> bool:
    """Whether a block is a sparse matrix or a linear operator, which can only be multiplied by."""
    return hasattr(block, "todense") or hasattr(block, "rmatvec")


def _block(block: Any, y: Any, x: Any, path: str) -> Any:
    """The block for the output `y` and the leaf `x`, once its shape and dtype are known to fit."""
    if block is None:
        return None
    if not hasattr(block, "dtype"):
        block = np.asarray(block, float if isinstance(block, int) else None)
    wanted, flat = (*np.shape(y), *np.shape(x)), (np.size(y), np.size(x))
    what = "Jacobian" if np.shape(y) else "gradient"
    allowed = [wanted, flat, *[np.shape(x)] * (np.size(y) == 1)]
    if block.shape not in allowed:
        is_transposed = len(block.shape) == 2 and block.shape[::-1] in allowed
        mend = "Transpose it" if is_transposed else "Return that shape"
        rows = ": a row belongs to an output" if is_transposed and np.shape(y) else ""
        if not is_transposed and block.shape[1:] == wanted:
            mend = "Reduce over its first axis, or if that holds each device's copy, take one"
        raise _Mismatch(
            f"`grad` returns a {what} of shape {block.shape} for {path}, where it must have shape "
            f"{wanted}. {mend}{rows}.",
            ValueError,
        )
    is_real = not (np.iscomplexobj(x) or np.iscomplexobj(y))
    if not jnp.issubdtype(block.dtype, jnp.floating if is_real else jnp.inexact):
        raise _Mismatch(
            f"`grad` returns {block.dtype} of shape {block.shape} for {path}, which is "
            f"{dtype_of_leaf(x)} of shape {np.shape(x)}. "
            f"Return {'real ' * is_real}floats, of any width."
        )
    return block
