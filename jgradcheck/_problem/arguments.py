"""Flatten the user's arguments and outputs to lists of floating-point leaves, with their names.

The rest of the package sees only a function from arrays to a list of arrays. Each leaf is named by
its *path*, which is spelled as the user would write it: `params['dense']['bias']`.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._options import Wrt
from jgradcheck._problem import unchecked
from jgradcheck._program.core import sharding
from jgradcheck._runtime.errors import call_user

_MAX_PATHS_SHOWN = 6  # In a message. That is enough to show how paths are spelled.


def is_floating(leaf: Any) -> bool:
    """Whether a leaf has a derivative: a real or complex floating-point array or number."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def dtype_of_leaf(leaf: Any) -> np.dtype:
    """That of an array, or the one that NumPy gives to a Python number."""
    return np.dtype(getattr(leaf, "dtype", type(leaf)))


def _is_discrete(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool
    return isinstance(leaf, int)


def has_prefix(path: str, prefix: str) -> bool:
    """Whether `prefix` is `path` or a parent of it. `w` is a parent of `w[0]`, but not of `w2`."""
    path, prefix = path.replace('"', "'"), prefix.replace('"', "'")
    return path == prefix or path.startswith((prefix + "[", prefix + "."))


def argument_of(path: str) -> str:
    """The name of the argument that a leaf lies in."""
    return re.split(r"(?<!^args)\[|\.", path)[0]


def listing(paths: Sequence[str]) -> str:
    """The first few paths, joined for a message."""
    more = len(paths) - _MAX_PATHS_SHOWN
    return ", ".join(paths[:_MAX_PATHS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def first_of_pair(result: Any, label: str) -> Any:
    """The output of a function that also returns auxiliary data. `label` names it in errors."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        length = f" of length {len(result)}" if isinstance(result, tuple | list) else ""
        is_array = is_floating(result) or hasattr(result, "shape")
        kind = "one array" if is_array else f"a {type(result).__name__}{length}"
        raise TypeError(
            f"With `has_aux=True`, `{label}` must return a pair (output, aux), but it "
            f"returned {kind}. Return a pair, or leave `has_aux` out."
        )
    return result[0]


class FlatFunction:
    """A function of the chosen leaves that returns a list of its floating-point outputs.

    Attributes:
        output_paths: The names of those outputs. Like the next, it is empty until the first call.
        output_positions: Their positions among all the leaves of the function's result.
    """

    def __init__(self, call: Callable[..., Any], label: str, has_aux: bool) -> None:
        self._function, self._label, self._has_aux = call, label, has_aux
        self.output_paths: list[str] = []
        self.output_positions: list[int] = []
        self._has_discrete = False

    def _call(self, *leaves: Any) -> Any:
        result = self._function(*leaves)
        return first_of_pair(result, self._label) if self._has_aux else result

    def __call__(self, *leaves: Any) -> list[jax.Array]:
        result = self._call(*leaves)
        outputs = [(keys, y) for keys, y in jax.tree.leaves_with_path(result) if is_floating(y)]
        if not outputs:
            raise ValueError(
                f"`{self._label}` returned nothing to differentiate: its result, of type "
                f"{type(result).__name__}, holds no floating-point value. Return a float array."
            )
        self.output_paths = ["output" + spelled(keys) for keys, _ in outputs]
        self.output_positions = [k for k, y in enumerate(jax.tree.leaves(result)) if is_floating(y)]
        self._has_discrete = any(map(_is_discrete, jax.tree.leaves(result)))
        return [sharding.plain(jnp.asarray(y)) for _, y in outputs]

    def discrete_outputs(self, *leaves: Any) -> dict[str, Any]:
        """The integer and boolean outputs, by path."""
        outputs = jax.tree.leaves_with_path(self._call(*leaves)) if self._has_discrete else []
        return {"output" + spelled(keys): y for keys, y in outputs if _is_discrete(y)}


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, split into the leaves to differentiate and everything held fixed.

    Attributes:
        values: The leaves to differentiate, as JAX arrays.
        paths: Their names.
        notes: Sentences for the report, on where the check differs from what the caller may expect.
        overflowed: Whether a finite entry became infinite when JAX cast it from float64.
        optional_floats: The positions in `values` of the Python floats inside modules that `wrt`
            does not name. They may be settings, such as a dropout rate, and not parameters.
        tree: The pytree structure of the arguments.
        leaves: All the leaves of that tree, as they were given.
        all_paths: Their names.
        chosen: For each of `values`, its position in `leaves`.
    """

    values: list[jax.Array]
    paths: list[str]
    notes: list[str]
    overflowed: bool
    optional_floats: list[int]
    tree: Any
    leaves: list[Any]
    all_paths: list[str]
    chosen: list[int]

    @staticmethod
    def split(fn: Callable[..., Any], args: Sequence[Any], wrt: Wrt = None) -> "Arguments":
        """Split the arguments of `fn`. Without `wrt`, every floating-point leaf is chosen."""
        if not callable(fn):
            raise TypeError(
                f"`fn` must be callable, not {type(fn).__name__}. "
                "Pass the function itself, then its arguments."
            )
        names = parameter_names(fn, len(args))
        keyed, tree = jax.tree.flatten_with_path(tuple(args))
        leaves = [leaf for _, leaf in keyed]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(
                "`args` holds a tracer. Call the checker outside jit, vmap and grad, "
                "with concrete arrays."
            )
        paths = [names[keys[0].idx] + spelled(keys[1:]) for keys, _ in keyed]
        floating = {i: path for i, path in enumerate(paths) if is_floating(leaves[i])}
        # A `Ref` usually holds state and not parameters. So it is differentiated only if `wrt`
        # selects it, or if there is nothing else.
        if wrt is not None or not floating:
            floating |= {i: path for i, path in enumerate(paths) if _is_float_ref(leaves[i])}
        rest = [i for i in range(len(leaves)) if i not in floating]
        hidden = unchecked.hidden_arrays([paths[i] for i in rest], [leaves[i] for i in rest])
        if not floating:
            advice = (
                "Pass at least one floating-point array or number after the function (2.0, not 2)."
            )
            raise ValueError(" ".join(["`args` holds nothing to differentiate.", *hidden, advice]))
        selections = _select(floating, names, wrt)
        chosen = sorted(set().union(*selections))
        in_modules = {i for i in chosen if type(leaves[i]) is float and _in_module(keyed[i][0])}
        # An item of `wrt` that selects only such floats names them, so they are not optional.
        named = set().union(*(selection for selection in selections if selection <= in_modules))
        optional = [k for k, i in enumerate(chosen) if i in in_modules - named]
        values = [_as_array(leaves[i]) for i in chosen]
        overflows = [note for i in chosen for note in unchecked.overflow(paths[i], leaves[i])]
        underflows = [note for i in chosen for note in unchecked.underflow(paths[i], leaves[i])]
        notes = [*(hidden if wrt is None else []), *overflows, *underflows]
        chosen_paths = [paths[i] for i in chosen]
        overflowed = bool(overflows)
        return Arguments(
            values, chosen_paths, notes, overflowed, optional, tree, leaves, paths, chosen
        )

    def holding(self, held: Sequence[int]) -> "Arguments":
        """A copy in which the `values` at the `held` positions stay fixed Python floats."""
        kept = [k for k in range(len(self.values)) if k not in held]
        note = (
            f"Held fixed and not checked: {listing([self.paths[k] for k in held])}. A Python "
            "float in a module is taken for a setting if it cannot be traced, or if its library "
            "stops its gradient."
        )
        return replace(
            self,
            values=[self.values[k] for k in kept],
            paths=[self.paths[k] for k in kept],
            notes=[note, *self.notes] if held else self.notes,
            optional_floats=[],
            chosen=[self.chosen[k] for k in kept],
        )

    def with_leaves(self, changed: Mapping[int, Any]) -> "Arguments":
        """A copy with other values for some of the fixed leaves, by their positions in `leaves`."""
        return replace(self, leaves=[changed.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def flat_function(
        self, fn: Callable[..., Any], label: str = "fn", *, has_aux: bool = False
    ) -> FlatFunction:
        """`fn` as a function of `values`. `label` names it in errors."""

        return FlatFunction(lambda *values: call_user(fn, *self.rebuilt(values)), label, has_aux)

    def rebuilt(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The user's arguments, with `values` in place of the chosen leaves."""
        # Copies, because a function may write into a NumPy argument.
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self.leaves]
        for i, value in zip(self.chosen, values, strict=True):
            leaves[i] = _in_form_of(value, leaves[i])
        if not any(map(_is_abstract, values)):
            leaves = list(map(_expendable, leaves))
        return self.tree.unflatten(leaves)


def _in_module(keys: Sequence[Any]) -> bool:
    """Whether a leaf lies in an object, and not only in lists, tuples and dictionaries."""
    plain = jax.tree_util.SequenceKey | jax.tree_util.DictKey
    return not all(isinstance(key, plain) for key in keys)


def _is_abstract(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.to_concrete_value() is None


def _as_array(leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.Ref):
        return leaf[...]
    # Unlike jnp.asarray, device_put compiles nothing.
    return sharding.plain(leaf) if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _in_form_of(value: Any, leaf: Any) -> Any:
    """Undo `_as_array`: give `value` the form of `leaf`, such as a `Ref` or a sharded type."""
    if isinstance(leaf, jax.Ref):
        return jax.new_ref(value)
    return sharding.typed_as(value, jax.typeof(leaf)) if isinstance(leaf, jax.Array) else value


def _expendable(leaf: Any) -> Any:
    """A copy of a leaf. A function that is not being traced may donate the leaf or write to it."""
    if isinstance(leaf, jax.Ref):
        return jax.new_ref(leaf[...])
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _is_float_ref(leaf: Any) -> bool:
    return isinstance(leaf, jax.Ref) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def spelled(keys: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys)).replace("[<flat index ", "[").replace(">]", "]")


def parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Built-in callables have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args[{i}]" for i in range(len(names), count)]


def _select(paths: dict[int, str], names: list[str], wrt: Wrt) -> list[set[int]]:
    """The leaves that each item of `wrt` matches."""
    if wrt is None:
        return [set(paths)]
    selectors = wrt if isinstance(wrt, Sequence) and not isinstance(wrt, str) else [wrt]
    selections = []
    for selector in selectors or [lambda path: False]:
        matches = _matcher(selector, names)
        found = {i for i, path in paths.items() if matches(path)}
        if not found:
            raise ValueError(
                f"`wrt` {selector if selectors else wrt!r} matches no floating-point leaf. "
                f"Choose from: {listing(list(paths.values()))}."
            )
        selections.append(found)
    return selections


def _matcher(selector: Any, names: list[str]) -> Callable[[str], bool]:
    if callable(selector):
        return selector
    if isinstance(selector, str):
        return lambda path: has_prefix(path, selector)
    if isinstance(selector, bool) or not isinstance(selector, int | np.integer):
        raise TypeError(
            "`wrt` takes an argument position, a path prefix, a sequence of those, or a "
            f"predicate on the path, not {selector!r}."
        )
    if not -len(names) <= selector < len(names):
        raise ValueError(f"`wrt` {selector} is out of range. Use 0 to {len(names) - 1}.")
    return lambda path: has_prefix(path, names[selector])
