"""The user's arguments and outputs as flat lists of floating-point leaves, with their names."""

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

_PATHS_SHOWN = 6  # Enough to show how paths are spelled.


def is_floating(leaf: Any) -> bool:
    """Whether a leaf has a derivative: a real or complex floating-point array or number."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def _is_discrete(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool
    return isinstance(leaf, int)


def has_prefix(path: str, prefix: str) -> bool:
    """Whether `prefix` is `path` or one of its parents: `w` is no parent of `w2`."""
    path, prefix = path.replace('"', "'"), prefix.replace('"', "'")
    return path == prefix or path.startswith((prefix + "[", prefix + "."))


def argument_of(path: str) -> str:
    """The name of the argument that a leaf lies in."""
    return re.split(r"(?<!^args)\[|\.", path)[0]


def listing(paths: Sequence[str]) -> str:
    more = len(paths) - _PATHS_SHOWN
    return ", ".join(paths[:_PATHS_SHOWN]) + (f" and {more} more" if more > 0 else "")


class FlatFunction:
    """A function of the chosen leaves that returns a list of its floating-point outputs."""

    def __init__(self, call: Callable[..., Any], label: str, has_aux: bool) -> None:
        self._function, self._label, self._has_aux = call, label, has_aux
        self.output_paths: list[str] = []  # These three are known after the first call.
        self.output_positions: list[int] = []  # Among all the leaves of the result.
        self._has_discrete = False

    def _call(self, *leaves: Any) -> Any:
        result = self._function(*leaves)
        if not self._has_aux:
            return result
        if not isinstance(result, tuple | list) or len(result) != 2:
            length = f" of length {len(result)}" if isinstance(result, tuple | list) else ""
            kind = "one array" if is_floating(result) else f"a {type(result).__name__}{length}"
            raise TypeError(
                f"With `has_aux=True`, `{self._label}` must return a pair (output, aux), but it "
                f"returned {kind}. Return a pair, or leave `has_aux` out."
            )
        return result[0]

    def __call__(self, *leaves: Any) -> list[jax.Array]:
        result = self._call(*leaves)
        outputs = [(keys, y) for keys, y in jax.tree.leaves_with_path(result) if is_floating(y)]
        if not outputs:
            raise ValueError(
                f"`{self._label}` returned nothing to differentiate: its result, of type "
                f"{type(result).__name__}, holds no floating-point value. Return a float array."
            )
        self.output_paths = ["output" + _spell(keys) for keys, _ in outputs]
        self.output_positions = [k for k, y in enumerate(jax.tree.leaves(result)) if is_floating(y)]
        self._has_discrete = any(map(_is_discrete, jax.tree.leaves(result)))
        return [sharding.plain(jnp.asarray(y)) for _, y in outputs]

    def discrete_outputs(self, *leaves: Any) -> dict[str, Any]:
        """The integer and boolean outputs, by path."""
        outputs = jax.tree.leaves_with_path(self._call(*leaves)) if self._has_discrete else []
        return {"output" + _spell(keys): y for keys, y in outputs if _is_discrete(y)}


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, split into the leaves to differentiate and everything held fixed.

    Attributes:
        notes: Where the check will not be the one that the caller may expect.
        overflowed: Whether a finite entry became infinite when JAX cast it from float64.
        optional_floats: The positions in `values` of the Python floats inside modules that `wrt`
            does not name. They may be settings and not parameters.
        leaves: All of them, as they were given.
        chosen: The positions among those of `values`.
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
        paths = [names[keys[0].idx] + _spell(keys[1:]) for keys, _ in keyed]
        floating = {i: path for i, path in enumerate(paths) if is_floating(leaves[i])}
        if wrt is not None or not floating:  # Unless it is asked for, a `Ref` is taken for state.
            floating |= {i: path for i, path in enumerate(paths) if _is_float_ref(leaves[i])}
        rest = [i for i in range(len(leaves)) if i not in floating]
        hidden = unchecked.hidden_arrays([paths[i] for i in rest], [leaves[i] for i in rest])
        if not floating:
            mend = (
                "Pass at least one floating-point array or number after the function (2.0, not 2)."
            )
            raise ValueError(" ".join(["`args` holds nothing to differentiate.", *hidden, mend]))
        selections = _select(floating, names, wrt)
        chosen = sorted(set().union(*selections))
        in_modules = {i for i in chosen if type(leaves[i]) is float and _in_module(keyed[i][0])}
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
        """With some of `values` fixed, as the Python numbers that they were."""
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
        """With other values for some of the leaves that are held fixed."""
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
    """Undoes `_as_array`."""
    if isinstance(leaf, jax.Ref):
        return jax.new_ref(value)
    return sharding.typed_as(value, jax.typeof(leaf)) if isinstance(leaf, jax.Array) else value


def _expendable(leaf: Any) -> Any:
    """A copy for a function that runs step by step, which may donate it or write to it."""
    if isinstance(leaf, jax.Ref):
        return jax.new_ref(leaf[...])
    return leaf.copy() if isinstance(leaf, jax.Array) else leaf


def _is_float_ref(leaf: Any) -> bool:
    return isinstance(leaf, jax.Ref) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _spell(keys: Sequence[Any]) -> str:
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
