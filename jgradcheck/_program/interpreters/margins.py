"""How far each comparison in a program is from going the other way."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jgradcheck._program.core import primitives, source
from jgradcheck._program.core.control_flow import CondParts, ScanParts, WhileParts
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import (
    Site,
    dtype_of,
    is_call,
    is_float,
    propagate,
    union,
)
from jgradcheck._program.interpreters.widen import Widened

BRANCHES = primitives.COMPARISONS | {"max", "min", "clamp"}
# These have no branch, but something happens where an operand is zero: `isclose` has its window
# there, and a quotient its guard.
_ZEROS = {"abs": 0, "sign": 0, "square": 0, "integer_pow": 0, "div": 1}
_EDGE = 16  # Of a long array, this many entries at each end stand for the rest.
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")

# For one equation: the margins of some of its entries, and how many of all are below, at and
# above zero. Where it did not run, the margins are NaN.
Reading = tuple[Any, Any]
_Readings = list[tuple[Site, Reading]]


def sample(size: int) -> np.ndarray:
    """The flat positions that stand for an array. Elementwise code keeps them."""
    return np.arange(size) if size <= 2 * _EDGE else np.r_[:_EDGE, size - _EDGE : size]


def moving_choices(program: Program, leaves: Sequence[int]) -> dict[Site, list[int]]:
    """The equations with a margin that `leaves` can move, and the masks of their operands."""
    found = {}

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        eqn = site.eqn
        squares = site.name == "mul" and eqn.invars[0] is eqn.invars[1]
        if site.name in BRANCHES or squares:
            masks = operands
        else:
            masks = [operands[_ZEROS[site.name]]] if site.name in _ZEROS else []
        if union(masks) and _is_ordered(eqn.invars[0].aval):
            found[site] = operands
        return None

    propagate(program.jaxpr, program.masks_of(leaves), transfer)
    return found


def _is_ordered(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating) or jnp.issubdtype(aval.dtype, jnp.integer)


def literal_of(site: Site) -> float | None:
    """The number that a branch compares with, if it is written in the program."""
    values = (np.asarray(atom.val) for atom in site.eqn.invars if isinstance(atom, core.Literal))
    return next((value.item() for value in values if value.size == 1), None)


def compared_constants(program: Program, leaves: Sequence[int]) -> dict[int, list[float]]:
    """For each leaf, the numbers that the program compares it with, inside kernels too.

    An index gets only sentinels and -1. The far side of a limit may be out of range.
    """
    indices, found = 0, defaultdict[int, set[float]](set)

    def transfer(site: Site, operands: list[int]) -> None:
        nonlocal indices
        if site.name.startswith(_INDEXING):
            pairs = zip(operands, site.eqn.invars, strict=True)
            indices |= union([mask for mask, var in pairs if not is_float(var.aval)])

    propagate(program.jaxpr, program.masks_of(leaves), transfer)
    for site, masks in moving_choices(program, leaves).items():
        constant = literal_of(site)
        if site.name not in BRANCHES or constant is None or not np.isfinite(constant):
            continue
        for leaf in (leaf for leaf in leaves if union(masks) >> leaf & 1):
            leaf_is_float = is_float(program.jaxpr.invars[len(program.consts) + leaf].aval)
            if is_float(site.eqn.invars[0].aval):
                found[leaf] |= {constant} if leaf_is_float else set()
            elif not leaf_is_float and source.is_users_own(site):
                beside = set() if site.name in ("eq", "ne") else {constant - 1, constant + 1}
                is_limit = beside and indices >> leaf & 1
                found[leaf] |= {constant, *beside} & {-1, 0} if is_limit else {constant, *beside}
    return {leaf: sorted(constants) for leaf, constants in found.items()}


class Margins(Widened):
    """Brings margins out of calls, scans and branches, and the first trip of a `while` loop."""

    def __init__(self, x64: bool, trip_limit: int | None, watched: Sequence[Site]) -> None:
        super().__init__(x64, trip_limit)
        self.every_loop = True
        self._watched = set(watched)
        self._enclosing = {up for site in watched for up in site.ancestors()}
        self._readings: _Readings | None = None  # None inside a body that they cannot leave.

    def read(self, jaxpr: Any, inputs: Sequence[Any]) -> _Readings:
        return self._collecting(partial(self, jaxpr, inputs), [])[1]

    def _collecting(self, run: Callable[[], Any], readings: Any) -> tuple[Any, _Readings]:
        outer, self._readings = self._readings, readings
        try:
            return run(), readings
        finally:
            self._readings = outer

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        plainly = partial(super().apply, site, operands)
        if self._readings is None or (is_call(site.eqn) and site.name != "shard_map"):
            return plainly()
        if site in self._watched:
            self._readings.append((site, _reading(site, operands)))
        if site in self._enclosing and site.name == "scan":
            return self._scan(site, operands)
        if site in self._enclosing and site.name == "cond":
            return self._cond(site, operands)
        if site in self._enclosing and site.name == "while":
            loop = WhileParts.of(site.eqn, operands)
            self.run(loop.body, loop.body_consts + loop.carry, site)
        return self._collecting(plainly, None)[0]

    def _body(self, body: Any, inputs: Sequence[Any], site: Site) -> tuple[Any, _Readings]:
        return self._collecting(partial(self.run, body, inputs, site), [])

    def _scan(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        inner: list[Site] = []

        def run_body(body: Any, inputs: list[Any]) -> list[Any]:
            results, readings = self._body(body, inputs, site)
            inner[:] = [place for place, _ in readings]
            return [*results, [reading for _, reading in readings]]

        *results, stacked_readings = ScanParts.of(site.eqn, operands).rebuild(run_body)
        assert self._readings is not None
        for place, (margins, counts) in zip(inner, stacked_readings, strict=True):
            self._readings.append((place, (_sampled(margins), counts.sum(axis=0))))
        return results

    def _cond(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        cond = CondParts.of(site.eqn, operands)
        inner: dict[int, list[Site]] = {}

        def branch(index: int) -> tuple[Any, list[Reading]]:
            results, readings = self._body(cond.branches[index], cond.operands, site)
            inner[index] = [place for place, _ in readings]
            return results, [reading for _, reading in readings]

        indices = range(len(cond.branches))
        shapes = [jax.eval_shape(partial(branch, index))[1] for index in indices]

        def with_blanks(index: int) -> tuple[Any, list[list[Reading]]]:
            results, own = branch(index)
            blanks = [[(jnp.full(m.shape, np.nan), jnp.zeros(3)) for m, _ in s] for s in shapes]
            return results, [*blanks[:index], own, *blanks[index + 1 :]]

        results, taken = cond.switch([partial(with_blanks, index) for index in indices])
        assert self._readings is not None
        for index in indices:
            self._readings += zip(inner[index], taken[index], strict=True)
        return results


def _reading(site: Site, operands: Sequence[Any]) -> Reading:
    a, *rest = (jnp.asarray(x, np.float64) for x in operands)
    if site.name == "clamp":  # Positive between the limits.
        margins = jnp.minimum(rest[0] - a, rest[1] - rest[0])
    elif site.name in BRANCHES:
        margins = jnp.where(a == rest[0], 0.0, a - rest[0])
    else:
        margins = [a, *rest][_ZEROS.get(site.name, 0)]
    counts = jnp.stack([(margins < 0).sum(), (margins == 0).sum(), (margins > 0).sum()])
    return _sampled(margins), counts.astype(np.float64)


def _sampled(margins: Any) -> Any:
    flat = margins.reshape(-1)
    return flat if flat.size <= 2 * _EDGE else jnp.concatenate([flat[:_EDGE], flat[-_EDGE:]])


def packed(readings: _Readings, sites: Sequence[Site]) -> list[Any]:
    """All the margins, the position in `sites` of each, and the counts of every site."""
    found = dict(readings)
    margins = [(k, found[site][0]) for k, site in enumerate(sites) if site in found]
    positions = [np.full(values.size, k) for k, values in margins]
    return [
        jnp.concatenate([jnp.zeros(0), *(values for _, values in margins)]),
        jnp.asarray(np.concatenate([np.zeros(0, int), *positions])),
        jnp.stack([found[site][1] if site in found else jnp.zeros(3) for site in sites]),
    ]


def in_backward_pass(site: Site) -> bool:
    return any("transpose" in str(s.eqn.source_info.name_stack) for s in (site, *site.ancestors()))


def compares_floats(site: Site) -> bool:
    return site.name in primitives.COMPARISONS and jnp.issubdtype(
        dtype_of(site.eqn.invars[0]), jnp.floating
    )
