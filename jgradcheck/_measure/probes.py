"""A few directions through one leaf, each compared with autodiff."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jgradcheck._evaluate.evaluator import NUDGE
from jgradcheck._judge.evidence import Differences, Effort
from jgradcheck._judge.verdict import is_resolved
from jgradcheck._measure.view import Location, View
from jgradcheck._numerics import directions
from jgradcheck._numerics.comparison import Comparison, averaged, compare, norm, pooled
from jgradcheck._numerics.ladder import Slopes

# With four directions of a kind, the chance that all miss nine tenths of an error is 1 in 5,000.
_REPEATS = 4
_MOST_PROBES = 72  # Up to 64 aligned ones, which bring the noise of narrow arithmetic to an eighth.
# Narrow arithmetic has a narrow range too. This is the root of float16's largest number.
_LARGEST_NARROW_WEIGHT = 2.0**8


@dataclass
class Probe:
    """One direction, the outputs' slopes along it, and the weights they are summed with.

    The kind is "relative" or "absolute", after the scale of a direction with random signs, or
    "aligned", whose signs make autodiff's terms all positive. Random signs show an error in few
    entries best. Aligned ones show a uniform error for certain, and let noise average out.
    """

    kind: str
    direction: np.ndarray
    slopes: Slopes
    weights: np.ndarray
    comparison: Comparison


class Probes:
    """Probes of a leaf, or of the entries in `mask`, on the ladder that the view's effort asks."""

    def __init__(self, view: View, mask: np.ndarray | None = None) -> None:
        self.view, self._mask = view, mask
        self._steps = view.full if Effort.FULL_LADDER in view.effort else view.short
        self.made: list[Probe] = []
        self.error_by_step: tuple[tuple[float, float], ...] = ()
        # Weights come from a relative probe. A lone output needs none, and has the aligned probe.
        lone = view.outputs.size == 1 and view.reverse
        measured = [self._measure(kind) for kind in ("relative", "absolute")[lone:]]
        self.weights = self._equalised([slopes for _, _, slopes in measured])
        for probe in measured:
            self._add(*probe, self.weights)
        self._add_aligned()

    def _direction(self, kind: str) -> np.ndarray:
        direction = self.view.draw(self.view.absolute if kind == "absolute" else self.view.relative)
        return direction if self._mask is None else direction * self._mask

    def _measure(self, kind: str) -> tuple[str, np.ndarray, Slopes]:
        view, direction = self.view, self._direction(kind)
        slopes = view.climb(self._steps, view.values(direction, self._steps))
        if kind == "absolute" and view.overshoots:
            ignored = ~slopes.converged
            slope, bar = (np.where(ignored, 0.0, x) for x in (slopes.slope, slopes.bar))
            slopes = replace(
                slopes, slope=slope, bar=bar, coarse=slope, coarse_bar=bar, too_fast=ignored
            )
        return kind, direction, slopes

    def _equalised(self, slopes: list[Slopes]) -> np.ndarray:
        view, evaluator = self.view, self.view.evaluator
        weights = evaluator.weights
        unusable = ~np.isfinite(evaluator.base)
        if weights.size > 1:
            sizes = directions.equalising(slopes, view.outputs.spans, view.tolerance.relative)
            weights = weights * (sizes if view.exact else np.minimum(sizes, _LARGEST_NARROW_WEIGHT))
            unusable |= slopes[0].rough
        return np.where(unusable, 0.0, weights) if unusable.any() else weights

    def _add(self, kind: str, direction: np.ndarray, slopes: Slopes, weights: np.ndarray) -> None:
        view, tolerance = self.view, self.view.tolerance
        if (weights[slopes.rough] != 0).any():
            weights = np.where(slopes.rough, 0.0, weights)
        terms, aligned = view.terms(direction, weights), kind.startswith("aligned")
        entries = None if aligned else direction.size
        found = compare(terms, weights, slopes, scatter=tolerance.scatter, entries=entries)
        if tolerance.stated:
            # The outputs' gradients can cancel under one cotangent while their errors do not. A
            # grey band absorbs that. An rtol has none, so it applies to the uncancelled size.
            found = replace(found, size=max(found.size, norm(weights * slopes.slope)))
        if self._allows_for_jitter():
            jitter = view.jitter(direction, weights)
            # An aligned term that is all noise took the noise's sign, so those add up.
            coherent = float(jitter[2 * jitter >= np.abs(terms)].sum()) if aligned else 0.0
            noise = max(norm(jitter) + coherent, view.island_noise(direction, weights))
            found = replace(found, bar=found.bar + noise)
        self.made.append(Probe(kind, direction, slopes, weights, found))

    def _allows_for_jitter(self) -> bool:
        """Whether bars include autodiff's own noise, as it shows between neighbouring points."""
        view = self.view
        if view.nudge != NUDGE:
            return True
        return Effort.MEASURED_NOISE in view.effort and not view.evaluator.setting.linear

    def _add_aligned(self) -> None:
        view, weights, steps = self.view, self.weights, self._steps
        direction = self._direction("aligned")
        if view.reverse:
            np.copysign(direction, view.gradient(weights), out=direction, casting="unsafe")
        else:
            weights = np.copysign(weights, view.terms(direction, np.abs(weights)))
        values = view.values(direction, steps)
        self._add("aligned", direction, view.climb(steps, values), weights)
        probe = self.made[-1]
        up, down = np.split(view.weighted_changes(values, probe.weights), 2)
        gaps = np.abs((up - down) / (2 * steps) - probe.comparison.analytic)
        gaps /= probe.comparison.scale or 1.0
        self.error_by_step = tuple(zip(steps.tolist(), gaps.tolist(), strict=True))

    def extend(self) -> None:
        """More directions, since one may have all but missed an error, or drowned in noise."""
        view = self.view
        for kind in ("relative", "absolute"):
            while sum(probe.kind == kind for probe in self.made) < _REPEATS:
                self._add(*self._measure(kind), self.weights)
        if view.tolerance.stated and view.reverse and not is_resolved(self.differences()):
            # The outputs' gradients cancelled by chance. Under these weights they cannot.
            _, direction, slopes = self._measure("relative")
            self._add("aligned outputs", direction, slopes, np.copysign(self.weights, slopes.slope))
        while not view.exact and len(self.made) < _MOST_PROBES and self._averaging_may_resolve():
            self._add_aligned()

    def _averaging_may_resolve(self) -> bool:
        found = self.differences()
        aligned = found.comparisons["aligned"]
        return not is_resolved(found) and 0 < aligned.noise < _REPEATS * abs(aligned.analytic)

    def differences(self) -> Differences:
        groups: dict[str, list[Comparison]] = {}
        for probe in self.made:
            groups.setdefault(probe.kind, []).append(probe.comparison)
        comparisons = {k: (averaged if k == "aligned" else pooled)(v) for k, v in groups.items()}
        if not self.view.reverse:  # Signs align over the outputs only, so a few can still cancel.
            size = max(comparisons["aligned"].size, comparisons["relative"].size)
            comparisons["aligned"] = replace(comparisons["aligned"], size=size)
        incomplete = self.view.overshoots and any(p.slopes.too_fast.any() for p in self.made)
        return Differences(comparisons, self.view.tolerance, incomplete=incomplete)

    def is_noise(self) -> bool:
        aligned = next(probe for probe in self.made if probe.kind == "aligned")
        return self.view.is_noise(aligned.direction, aligned.weights)

    def rough_probe(self) -> Probe | None:
        """A probe along which some output has no derivative, if any."""
        trusted = [p for p in self.made if p.kind != "absolute" or not self.view.overshoots]
        return next((probe for probe in trusted if probe.slopes.rough.any()), None)

    @property
    def finite(self) -> bool:
        return all(np.isfinite(probe.comparison.analytic) for probe in self.made)

    def widest(self, among: Sequence[Probe]) -> tuple[Probe, Comparison]:
        """The probe whose gap is the most times what is allowed to its kind."""
        kinds, relative = self.differences().comparisons, self.view.tolerance.relative
        pairs = [(p, replace(p.comparison, size=kinds[p.kind].size)) for p in among]
        return max(pairs, key=lambda pair: pair[1].excess(relative))

    def location(self) -> Location:
        """The widest probe, or one that is not finite."""
        if self.finite:
            probe, found = self.widest(self.made)
            return Location(probe.direction, probe.weights, size=found.size)
        probe = next(p for p in self.made if not np.isfinite(p.comparison.analytic))
        finite = np.isfinite(self.view.terms(probe.direction, probe.weights))
        first = int(np.argmin(finite))
        if not self.view.reverse:
            return Location(probe.direction, probe.weights, output=first)
        return Location(probe.direction, probe.weights, first, errors=np.where(finite, 0, np.inf))
