"""Keep the perturbations of a leaf inside a linear subspace, such as the symmetric matrices.

A function such as a Cholesky factorisation is only meant for some inputs, and its gradient need not
be right for a step that leaves them. The `constrain` option names a projection for such a leaf.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._problem.arguments import has_prefix, listing
from jgradcheck._program.core.dtypes import roundoff
from jgradcheck._program.core.trace import Flat

Projection = Callable[[Any], Any]

_NAMED: dict[str, Projection] = {
    "symmetric": lambda d: (d + d.mT) / 2,
    "hermitian": lambda d: (d + d.mT.conj()) / 2,
    "lower": jnp.tril,
    "upper": jnp.triu,
}


def projections(
    constrain: Mapping[str, Any], xs: Sequence[jax.Array], paths: Sequence[str]
) -> dict[int, Projection]:
    """The projection for each constrained leaf, by the leaf's position."""
    found = {}
    for prefix, kind in constrain.items():
        leaves = [
            i for i, p in enumerate(paths) if isinstance(prefix, str) and has_prefix(p, prefix)
        ]
        if not leaves:
            raise ValueError(
                f"`constrain` key {prefix!r} matches no checked leaf. "
                f"Choose from: {listing(paths)}."
            )
        found.update({i: _projection(kind, xs[i], paths[i]) for i in leaves})
    return found


def constrained(fn: Flat, xs: Sequence[jax.Array], chosen: Mapping[int, Projection]) -> Flat:
    """`fn` with each constrained `x` replaced by `x0 + project(x - x0)`, where `x0` is in `xs`."""

    def keep(leaf: int, x: Any) -> Any:
        if leaf not in chosen:
            return x
        origin = xs[leaf].astype(x.dtype)
        return origin + chosen[leaf](jnp.where(jnp.isfinite(origin), x - origin, 0)).astype(x.dtype)

    return (lambda *args: fn(*map(keep, range(len(args)), args))) if chosen else fn


def projector(xs: Sequence[jax.Array], chosen: Mapping[int, Projection]) -> Flat | None:
    """The function that `constrained` applies to the leaves. None if no leaf is constrained."""
    return constrained(lambda *leaves: list(leaves), xs, chosen) if chosen else None


def _projection(kind: Any, x: jax.Array, path: str) -> Projection:
    if callable(kind):
        _require_linear(kind, x, path)
        return kind
    if not isinstance(kind, str) or kind not in _NAMED:
        raise ValueError(
            f"`constrain` for {path} is {kind!r}. Use one of {', '.join(map(repr, _NAMED))}, "
            "or a linear projection of a direction."
        )
    if x.ndim < 2 or (kind in ("symmetric", "hermitian") and x.shape[-1] != x.shape[-2]):
        raise ValueError(
            f"`constrain` says that {path} is {kind}, but its shape is {x.shape}. "
            "Constrain a leaf whose last two axes are such a matrix."
        )
    return _NAMED[kind]


def _require_linear(project: Projection, x: jax.Array, path: str) -> None:
    """Raise unless `project(-2 d)` equals `-2 project(d)` and is not zero, for a random `d`."""
    direction = np.random.default_rng(0).normal(size=x.shape).astype(x.dtype)
    try:
        results = jax.jit(lambda d: (project(d), project(-2 * d)))(direction)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"`constrain` for {path} cannot be traced. Write the projection with jax.numpy."
        ) from error
    once, twice = (np.asarray(result, np.complex128) for result in results)
    allowed = same_function_rtol(roundoff(x.dtype)) * np.linalg.norm(once)
    if once.shape != x.shape or not np.linalg.norm(twice + 2 * once) < allowed:
        raise ValueError(
            f"`constrain` for {path} must map a direction of shape {x.shape} linearly to one of "
            "that shape, and not to zero. For example: lambda d: d - d.mean()."
        )
