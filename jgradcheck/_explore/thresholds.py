"""Reach the thresholds of a program's comparisons, and keep track of the branches that were taken.

Random values would almost never satisfy a test such as `norm(x) < 1e-6`. So we read each
comparison's margin, the difference between its two sides, and solve for where that is zero. We do
so along a line through a known point, on which one entry changes or a whole leaf is scaled: first a
grid brackets the changes of sign, and then bisection finds them. That needs no derivative, so it
works through any code.

Below, a window is a range between two thresholds, as in `abs(x - 3) < 1e-6`.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jgradcheck._explore.candidates import DECADES
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.space import Point, Points, joined, row
from jgradcheck._numerics.arrays import median
from jgradcheck._program.core.walk import Site
from jgradcheck._program.interpreters import margins
from jgradcheck._runtime.x64 import x64_enabled

_SIZES = 10.0 ** np.arange(-2 * DECADES, DECADES + 0.1, 2 / 3)
_GRID = np.concatenate([-_SIZES[::-1], [0.0], _SIZES])  # In units of the leaf's typical entry.
# After this many halvings, a bracket is as narrow as float64 allows.
_HALVINGS = 56
# This is enough for both edges and the centre of two windows.
_ROOTS_PER_LINE = 6
# Candidates go at these relative distances from a threshold: on it, just beyond rounding error on
# each side, and well into each branch.
_BESIDE = np.array([0.0, 2.0**-12, -(2.0**-12), 2.0**-5, -(2.0**-5), 1.0, -0.5])


class Thresholds:
    """The comparisons that depend on the varied slots, in a traced function and in its rules."""

    def __init__(self, screen: Screen) -> None:
        assert screen.traces is not None
        self._screen, self._space = screen, screen.space
        self._programs = [screen.traces.derivative, screen.traces.values]
        checked, slots = self._space.checked, len(self._space.slots)
        # A checked slot is an argument twice (see `SearchSubject`). We follow the first copy.
        self._slot_of = {k + checked * (k >= checked): k for k in range(slots)}
        self._watched = [
            list(margins.moving_choices(p, list(self._slot_of))) for p in self._programs
        ]
        self._counts: Any = 0

    @cached_property
    def constants(self) -> dict[int, list[float]]:
        """For each slot, the numbers that it is compared with."""
        found = [margins.compared_constants(p, list(self._slot_of)) for p in self._programs]
        slots = self._slot_of.items()
        return {k: sorted({c for each in found for c in each.get(leaf, ())}) for leaf, k in slots}

    @cached_property
    def _kernel(self) -> Any:
        screen, checked, x64 = self._screen, self._space.checked, x64_enabled()
        seeds = screen.weights if screen.subject.mode == "rev" else self._space.example[:checked]
        shapes = [(seed.shape, seed.dtype) for seed in seeds]
        jaxprs, watched, limit = [p.jaxpr for p in self._programs], self._watched, screen.trip_limit

        def single(consts: list[list[Any]], point: list[Any]) -> list[Any]:
            args = [*point[:checked], *point]
            inputs = [*consts[0], *args, *(np.ones(*like) for like in shapes)], [*consts[1], *args]
            runs = zip(jaxprs, watched, inputs, strict=True)
            read = [
                r for j, sites, xs in runs for r in margins.Margins(x64, limit, sites).read(j, xs)
            ]
            return margins.packed(read, [site for sites in watched for site in sites])

        return screen.kernel(single, ("margins", checked), self._programs)

    @cached_property
    def sites(self) -> list[Site]:
        return [site for sites in self._watched for site in sites]

    def _run(self, points: Points) -> list[np.ndarray]:
        """For each point: some margins, the site of each, and each site's counts of signs."""
        self._screen.evaluations += len(points[0])
        parts = self._screen.run(self._kernel, self._programs, points)
        return [np.concatenate(columns) for columns in zip(*parts, strict=True)]

    def counts(self, points: Points) -> np.ndarray:
        """For each point and site, how many of its margins are below, at and above zero."""
        return self._run(points)[2]

    def visit(self, points: Points) -> None:
        """Add the branches that these points take to the totals that `outcomes` returns."""
        if self.sites and len(points[0]):
            self._counts = self._counts + self.counts(points).sum(axis=0)

    def outcomes(self) -> list[tuple[Site, np.ndarray]]:
        """The counts at each branch that can be watched, over all the points that were visited."""
        if not np.ndim(self._counts):
            return []
        watchable = np.unique(self._run(self._space.repeated(1))[1])
        found = ((self.sites[k], self._counts[k]) for k in watchable)
        return [(site, counts) for site, counts in found if site.name in margins.BRANCHES]

    def points(self, varied: Sequence[int], lines: int) -> Iterator[Points]:
        """Yield points on and beside the thresholds, in two rounds.

        The first round starts from the example. The second starts from the points of the first, and
        so can reach a branch that lies inside another.
        """
        slots = [k for k in varied if self._space.slots[k].is_float and self._space.example[k].size]
        rng, starts = np.random.default_rng([self._space.options.seed, 10]), self._space.repeated(1)
        for _ in range(2) if slots and self.sites else ():
            origins = row(starts, rng.integers(len(starts[0]), size=lines))
            found = self._solve(_Lines(self._space.example, origins, slots, rng), rng)
            if found is None:
                return
            yield (starts := found)

    def _margins(self, lines: "_Lines", which: np.ndarray, ts: np.ndarray) -> list[np.ndarray]:
        points, allowed = self._space.admitted(lines.at(which, ts), exact=True)
        values, sites, _ = self._run(points)
        return [np.where(allowed[:, None], values, np.nan), sites[0]]

    def _solve(self, lines: "_Lines", rng: np.random.Generator) -> Points | None:
        """Points at and around the zeros of the margins along the lines. None if none is found."""
        every = np.repeat(np.arange(lines.count), len(_GRID))
        values, sites = self._margins(lines, every, np.tile(_GRID, lines.count))
        signs = np.sign(values).reshape(lines.count, len(_GRID), -1)
        crossed = (signs[:, :-1] != signs[:, 1:]) & ~np.isnan(signs[:, :-1] + signs[:, 1:])
        line, cell, column = _spread_over_sites(np.argwhere(crossed), sites, rng).T
        if not len(line):
            return None
        # Bisect. `outer` is an end of the bracket whose margin is not zero, and it keeps its sign.
        # `inner` therefore closes in on the first place where that sign changes.
        from_below = signs[line, cell, column] != 0
        outer, inner = _GRID[cell + ~from_below], _GRID[cell + from_below]
        sign = signs[line, cell + ~from_below, column]
        for _ in range(_HALVINGS):
            middle = (outer + inner) / 2
            same = (
                np.sign(self._margins(lines, line, middle)[0][np.arange(len(line)), column]) == sign
            )
            outer, inner = np.where(same, middle, outer), np.where(same, inner, middle)
        beside = lines.at(np.repeat(line, len(_BESIDE)), np.outer(inner, 1 + _BESIDE).ravel())
        # The midpoint of two neighbouring roots lies inside their window, however narrow that is.
        order = np.lexsort([inner, line])
        line, roots = line[order], inner[order]
        pairs = (line[:-1] == line[1:]) & (roots[:-1] != roots[1:])
        return joined([lines.at(line[1:][pairs], (roots[:-1] + roots[1:])[pairs] / 2), beside])


def _spread_over_sites(
    found: np.ndarray, sites: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Choose a few of the sign changes on each line, which are rows of (line, cell, column).

    A cell is an interval of the grid, and a column is one margin. We pick one change at a random
    site, and add those nearest to it, so that both edges of a window are chosen together.
    """
    kept = [found[:0]]
    for line in np.unique(found[:, 0]):
        rows = found[found[:, 0] == line]
        first = rows[sites[rows[:, 2]] == rng.choice(np.unique(sites[rows[:, 2]]))]
        _, cell, column = first[rng.integers(len(first))]
        entry = rows[:, 2] - np.searchsorted(sites, sites[rows[:, 2]])
        other_entry = entry != column - np.searchsorted(sites, sites[column])
        rank = np.lexsort([abs(rows[:, 2] - column), rows[:, 1] != cell, other_entry])
        kept.append(rows[rank[:_ROOTS_PER_LINE]])
    return np.concatenate(kept)


class _Lines:
    """Through each origin, a line on which one entry is set, or one leaf is scaled."""

    def __init__(
        self, example: Point, origins: Points, slots: Sequence[int], rng: np.random.Generator
    ) -> None:
        self.count = len(origins[0])
        self._fixed, self._slopes = [x.copy() for x in origins], [np.zeros_like(x) for x in origins]
        turns = rng.permutation(slots)
        for line in range(self.count):
            k = turns[line % len(turns)]
            fixed, slope = (
                side[k].reshape(self.count, -1)[line] for side in (self._fixed, self._slopes)
            )
            if line // len(turns) % 4 == 1:
                slope[:], fixed[:] = np.nan_to_num(fixed, posinf=0, neginf=0), 0
            else:
                entry = rng.choice(margins.sample(len(fixed)))
                # A power of two, so that the root is found to the last place.
                unit = 2.0 ** np.round(np.log2(median(np.abs(example[k]).reshape(-1))))
                slope[entry], fixed[entry] = unit, 0

    def at(self, lines: np.ndarray, ts: np.ndarray) -> Points:
        pairs = zip(self._fixed, self._slopes, strict=True)
        moved = ((x, x[lines] + ts.reshape(-1, *[1] * (x.ndim - 1)) * v[lines]) for x, v in pairs)
        return [values.astype(x.dtype) for x, values in moved]
