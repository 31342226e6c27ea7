"""Measure how far each comparison in a program is from going the other way.

The *margin* of `a < b` or `max(a, b)` is `a - b`, and the outcome changes where that crosses zero.
A search uses the margins to find inputs that lie on a threshold, or that take an untried branch.
"""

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
# These compare nothing, but programs often have a special case where one of their operands is zero.
# `isclose` holds where an `abs` is nearly zero, and a division is guarded where its denominator is.
# So the operand at this position counts as a margin.
_ZERO_OPERANDS = {"abs": 0, "sign": 0, "square": 0, "integer_pow": 0, "div": 1}
# To bound the size of a reading, a long array gives only this many margins from each of its ends.
_ENTRIES_PER_END = 16
_INDEXING = ("gather", "scatter", "dynamic_slice", "dynamic_update_slice")

# A reading of one equation is a pair of arrays. The first holds the margins of some of its entries,
# or NaN if the equation did not run. The second counts how many of all its margins are below zero,
# at zero and above zero.
Reading = tuple[Any, Any]
_Readings = list[tuple[Site, Reading]]


def sample(size: int) -> np.ndarray:
    """The flat positions whose margins are kept, for an array of this size.

    Elementwise code leaves positions unchanged, so these are also the entries of an input that move
    those margins.
    """
    return (
        np.arange(size)
        if size <= 2 * _ENTRIES_PER_END
        else np.r_[:_ENTRIES_PER_END, size - _ENTRIES_PER_END : size]
    )


def moving_choices(program: Program, leaves: Sequence[int]) -> dict[Site, list[int]]:
    """The equations whose margin depends on `leaves`, each with the masks of its operands."""
    found = {}

    def transfer(site: Site, operands: list[int]) -> list[int] | None:
        eqn = site.eqn
        is_square = site.name == "mul" and eqn.invars[0] is eqn.invars[1]
        if site.name in BRANCHES or is_square:
            masks = operands
        else:
            masks = [operands[_ZERO_OPERANDS[site.name]]] if site.name in _ZERO_OPERANDS else []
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

    These are good values for a search to try. For an integer leaf and a comparison such as `n < 8`,
    the neighbours 7 and 9 are included. But if the leaf is used as an index, the far side of such a
    limit may be out of range. So an index gets only 0, -1 and the sentinels that it is tested to
    equal.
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
                candidates = {constant, *beside}
                limits_an_index = beside and indices >> leaf & 1
                found[leaf] |= candidates & {-1, 0} if limits_an_index else candidates
    return {leaf: sorted(constants) for leaf, constants in found.items()}


class Margins(Widened):
    """A widened interpreter that takes a reading at each of the `watched` equations.

    It returns readings from inside calls, scans and branches. From a `while` loop, whose number of
    trips is not known beforehand, it returns those of the first trip only.
    """

    def __init__(self, x64: bool, trip_limit: int | None, watched: Sequence[Site]) -> None:
        super().__init__(x64, trip_limit)
        self.every_loop = True
        self._watched = set(watched)
        self._enclosing = {up for site in watched for up in site.ancestors()}
        # This is None while we are inside a body from which readings cannot be returned.
        self._readings: _Readings | None = None

    def read(self, jaxpr: Any, inputs: Sequence[Any]) -> _Readings:
        return self._collecting(partial(self, jaxpr, inputs), [])[1]

    def _collecting(self, run: Callable[[], Any], readings: Any) -> tuple[Any, _Readings]:
        outer, self._readings = self._readings, readings
        try:
            return run(), readings
        finally:
            self._readings = outer

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        without_reading = partial(super().apply, site, operands)
        if self._readings is None or (is_call(site.eqn) and site.name != "shard_map"):
            return without_reading()
        if site in self._watched:
            self._readings.append((site, _reading(site, operands)))
        if site in self._enclosing and site.name == "scan":
            return self._scan(site, operands)
        if site in self._enclosing and site.name == "cond":
            return self._cond(site, operands)
        if site in self._enclosing and site.name == "while":
            loop = WhileParts.of(site.eqn, operands)
            self.run(loop.body, loop.body_consts + loop.carry, site)
        return self._collecting(without_reading, None)[0]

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

        # All branches must return the same shapes. So each returns its own readings, and NaN in
        # place of those of the other branches.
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
        margins = [a, *rest][_ZERO_OPERANDS.get(site.name, 0)]
    counts = jnp.stack([(margins < 0).sum(), (margins == 0).sum(), (margins > 0).sum()])
    return _sampled(margins), counts.astype(np.float64)


def _sampled(margins: Any) -> Any:
    flat = margins.reshape(-1)
    return (
        flat
        if flat.size <= 2 * _ENTRIES_PER_END
        else jnp.concatenate([flat[:_ENTRIES_PER_END], flat[-_ENTRIES_PER_END:]])
    )


def packed(readings: _Readings, sites: Sequence[Site]) -> list[Any]:
    """The readings as three arrays, which a jitted function can return.

    The first holds all the margins. The second gives, for each margin, the position of its equation
    in `sites`. The third has one row of counts for each of `sites`.
    """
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
