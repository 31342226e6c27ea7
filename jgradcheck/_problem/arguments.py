"""The user's arguments and outputs as flat lists of floating-point leaves, with their names."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._options import Wrt
from jgradcheck._problem import unchecked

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


def listing(paths: Sequence[str]) -> str:
    more = len(paths) - _PATHS_SHOWN
    return ", ".join(paths[:_PATHS_SHOWN]) + (f" and {more} more" if more > 0 else "")


class FlatFunction:
    """A function of the chosen leaves that returns a list of its floating-point outputs."""

    def __init__(self, call: Callable[..., Any], label: str, has_aux: bool) -> None:
        self._function, self._label, self._has_aux = call, label, has_aux
        self.output_paths: list[str] = []  # These two are known after the first call.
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
        self._has_discrete = any(map(_is_discrete, jax.tree.leaves(result)))
        return [jnp.asarray(y) for _, y in outputs]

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
    """

    values: list[jax.Array]
    paths: list[str]
    notes: list[str]
    overflowed: bool
    _tree: Any
    _leaves: list[Any]
    _chosen: list[int]

    @staticmethod
    def split(fn: Callable[..., Any], args: Sequence[Any], wrt: Wrt = None) -> "Arguments":
        if not callable(fn):
            raise TypeError(
                f"`fn` must be callable, not {type(fn).__name__}. "
                "Pass the function itself, then its arguments."
            )
        names = _parameter_names(fn, len(args))
        keyed, tree = jax.tree.flatten_with_path(tuple(args))
        leaves = [leaf for _, leaf in keyed]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(
                "`args` holds a tracer. Call the checker outside jit, vmap and grad, "
                "with concrete arrays."
            )
        paths = [names[keys[0].idx] + _spell(keys[1:]) for keys, _ in keyed]
        floating = {i: path for i, path in enumerate(paths) if is_floating(leaves[i])}
        hidden = unchecked.hidden_arrays(paths, leaves)
        if not floating:
            mend = (
                "Pass at least one floating-point array or number after the function (2.0, not 2)."
            )
            raise ValueError(" ".join(["`args` holds nothing to differentiate.", *hidden, mend]))
        chosen = _select(floating, names, wrt)
        values = [_as_array(leaves[i]) for i in chosen]
        overflows = [note for i in chosen for note in unchecked.overflow(paths[i], leaves[i])]
        underflows = [note for i in chosen for note in unchecked.underflow(paths[i], leaves[i])]
        notes = [*(hidden if wrt is None else []), *overflows, *underflows]
        chosen_paths = [paths[i] for i in chosen]
        return Arguments(values, chosen_paths, notes, bool(overflows), tree, leaves, chosen)

    def flat_function(
        self, fn: Callable[..., Any], label: str = "fn", *, has_aux: bool = False
    ) -> FlatFunction:
        """`fn` as a function of `values`. `label` names it in errors."""

        def call(*values: Any) -> Any:
            # Copies, because a function may write into a NumPy argument.
            leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self._leaves]
            for i, value in zip(self._chosen, values, strict=True):
                leaves[i] = value
            return fn(*self._tree.unflatten(leaves))

        return FlatFunction(call, label, has_aux)


def _as_array(leaf: Any) -> jax.Array:
    # Unlike jnp.asarray, device_put compiles nothing.
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _spell(keys: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys)).replace("[<flat index ", "[").replace(">]", "]")


def _parameter_names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Built-in callables have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [f"args[{i}]" for i in range(len(names), count)]


def _select(paths: dict[int, str], names: list[str], wrt: Wrt) -> list[int]:
    if wrt is None:
        return list(paths)
    selectors = wrt if isinstance(wrt, Sequence) and not isinstance(wrt, str) else [wrt]
    chosen: set[int] = set()
    for selector in selectors or [lambda path: False]:
        matches = _matcher(selector, names)
        found = {i for i, path in paths.items() if matches(path)}
        if not found:
            raise ValueError(
                f"`wrt` {selector if selectors else wrt!r} matches no floating-point leaf. "
                f"Choose from: {listing(list(paths.values()))}."
            )
        chosen |= found
    return sorted(chosen)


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
