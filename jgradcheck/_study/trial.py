"""A few directions through one leaf, each compared with autodiff."""

from dataclasses import dataclass, replace

import numpy as np

from jgradcheck._differences import directions
from jgradcheck._differences.ladder import Slopes
from jgradcheck._study.bench import NUDGE
from jgradcheck._study.view import View
from jgradcheck._verdict.comparison import Comparison, averaged, compare, norm, pooled
from jgradcheck._verdict.tolerance import RESOLVED

# With four directions of a kind, the chance that all miss nine tenths of an error is 1 in 5,000.
_REPEATS = 4
_AVERAGED = 16  # Aligned directions that quarter the noise of narrow arithmetic.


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


class Trial:
    """Probes of the entries in `mask`, on one ladder."""

    def __init__(self, view: View, steps: np.ndarray, mask: np.ndarray | None = None) -> None:
        self.view, self.steps, self.mask = view, steps, mask
        self.probes: list[Probe] = []
        self.curve: tuple[tuple[float, float], ...] = ()
        self._steadied = False
        # Weights come from a relative probe. A lone output needs none, and has the aligned probe.
        lone = view.outputs.size == 1 and view.bench.reverse
        measured = [self._measure(kind) for kind in ("relative", "absolute")[lone:]]
        self.weights = self._equalised([slopes for _, _, slopes in measured])
        for probe in measured:
            self._add(*probe, self.weights)
        self._add_aligned()

    def _direction(self, kind: str) -> np.ndarray:
        direction = self.view.draw(self.view.absolute if kind == "absolute" else self.view.relative)
        return direction if self.mask is None else direction * self.mask

    def _measure(self, kind: str) -> tuple[str, np.ndarray, Slopes]:
        direction = self._direction(kind)
        slopes = self.view.slopes(direction, self.steps)
        if kind == "absolute" and self.view.overshoots:
            ignored = ~slopes.converged
            slope, bar = (np.where(ignored, 0.0, x) for x in (slopes.slope, slopes.bar))
            slopes = replace(
                slopes, slope=slope, bar=bar, coarse=slope, coarse_bar=bar, blind=ignored
            )
        return kind, direction, slopes

    def _equalised(self, slopes: list[Slopes]) -> np.ndarray:
        view = self.view
        weights = view.bench.weights
        if weights.size > 1:
            sizes = directions.equalising(slopes, view.outputs.spans, view.tolerance.relative)
            # Narrow arithmetic has a narrow range too: the root of float16's largest number.
            weights = weights * (sizes if view.exact else np.minimum(sizes, 2.0**8))
        unusable = slopes[0].rough if weights.size > 1 else np.zeros(1, bool)
        unusable |= ~np.isfinite(view.evaluator.base)
        return np.where(unusable, 0.0, weights) if unusable.any() else weights

    def _add(self, kind: str, direction: np.ndarray, slopes: Slopes, weights: np.ndarray) -> None:
        if (weights[slopes.rough] != 0).any():
            weights = np.where(slopes.rough, 0.0, weights)
        terms = self.view.terms(direction, weights)
        comparison = self._compare(kind, terms, weights, slopes)
        self.probes.append(Probe(kind, direction, slopes, weights, comparison))

    def _compare(
        self, kind: str, terms: np.ndarray, weights: np.ndarray, slopes: Slopes
    ) -> Comparison:
        entries = None if kind == "aligned" else self.view.relative.size
        tolerance = self.view.tolerance
        found = compare(terms, weights, slopes, scatter=tolerance.scatter, entries=entries)
        # The outputs' gradients can cancel under one cotangent while their errors do not. A grey
        # band absorbs that. An rtol has none, so it applies to the size without the cancellation.
        uncancelled = norm(weights * slopes.slope) if tolerance.stated else 0.0
        return replace(found, size=max(found.size, uncancelled))

    def _add_aligned(self) -> None:
        view, weights = self.view, self.weights
        direction = self._direction("aligned")
        if view.bench.reverse:
            np.copysign(direction, view.gradient(weights), out=direction, casting="unsafe")
        else:
            weights = np.copysign(weights, view.terms(direction, np.abs(weights)))
        values = view.values(direction, self.steps)
        self._add(
            "aligned", direction, view.climb(self.steps, values, view.evaluator.base), weights
        )
        probe = self.probes[-1]
        up, down = np.split(view.weighted_changes(values, probe.weights), 2)
        gaps = np.abs((up - down) / (2 * self.steps) - probe.comparison.analytic)
        gaps /= probe.comparison.scale or 1.0
        self.curve = tuple(zip(self.steps.tolist(), gaps.tolist(), strict=True))

    def repeat(self) -> None:
        """More random directions, since one may have all but missed an error."""
        for kind in ("relative", "absolute"):
            while sum(probe.kind == kind for probe in self.probes) < _REPEATS:
                self._add(*self._measure(kind), self.weights)
        while (
            not self.view.exact
            and not self.resolved
            and len(self.probes) < 2 * _REPEATS + _AVERAGED
        ):
            self._add_aligned()
        if self._steadied:
            self._steadied = False
            self.allow_for_jitter()

    def allow_for_jitter(self) -> None:
        """Widen each bar by autodiff's own noise, as it shows between neighbouring points."""
        if self._steadied or (self.view.evaluator.setting.linear and self.view.nudge == NUDGE):
            return
        self._steadied = True
        for probe in self.probes:
            view = self.view
            terms = view.terms(probe.direction, probe.weights)
            jitter = self.jitter(probe, self.view.nudge)
            extra = norm(jitter)
            if probe.kind == "aligned":  # Terms that are all noise took the noise's sign.
                extra += float(jitter[2 * jitter >= np.abs(terms)].sum())
            plain = self._compare(probe.kind, terms, probe.weights, probe.slopes)
            probe.comparison = replace(plain, bar=plain.bar + extra)

    def jitter(self, probe: Probe, step: float) -> np.ndarray:
        return self.view.jitter(probe.direction, probe.weights, step)

    def is_noise(self) -> bool:
        """Whether autodiff's answer is zero, or nothing but rounding."""
        probe = self.probes[-1]
        terms = self.view.terms(probe.direction, probe.weights)
        return not terms.any() or 2 * norm(self.jitter(probe, self.view.nudge)) >= norm(terms)

    def rough_probe(self) -> Probe | None:
        """A probe along which some output has no derivative, if any."""
        trusted = [p for p in self.probes if p.kind != "absolute" or not self.view.overshoots]
        return next((probe for probe in trusted if probe.slopes.rough.any()), None)

    @property
    def comparisons(self) -> dict[str, Comparison]:
        groups: dict[str, list[Comparison]] = {}
        for probe in self.probes:
            groups.setdefault(probe.kind, []).append(probe.comparison)
        return {k: (averaged if k == "aligned" else pooled)(group) for k, group in groups.items()}

    @property
    def finite(self) -> bool:
        return all(np.isfinite(probe.comparison.analytic) for probe in self.probes)

    def exceeds(self, relative: float) -> bool:
        return any(c.exceeds(relative, self.view.tolerance) for c in self.comparisons.values())

    def strays(self, relative: float) -> bool:
        return any(c.strays(relative) for c in self.comparisons.values())

    def worst(self) -> Probe:
        """The probe whose gap is the most times what is allowed."""
        tolerance = self.view.tolerance

        def excess(probe: Probe) -> float:
            allowed = probe.comparison.bar + tolerance.relative * probe.comparison.size
            return probe.comparison.gap / (allowed + np.finfo(float).tiny)

        return max(self.probes, key=excess)

    @property
    def resolved(self) -> bool:
        """Whether the bars are narrow enough for agreement to mean something."""
        widest = max(RESOLVED, self.view.tolerance.relative)
        return any(c.bar < widest * abs(c.analytic) for c in self.comparisons.values())

    @property
    def sensitivity(self) -> float:
        return min(c.sensitivity(self.view.tolerance) for c in self.comparisons.values())


def measure(view: View, mask: np.ndarray | None = None) -> Trial:
    """A trial on the short ladder if that settles the matter, else on the full one."""
    trial = Trial(view, view.short, mask)
    tolerance = view.tolerance
    settled = (
        trial.finite
        and trial.rough_probe() is None
        and (not view.overshoots or not any(p.slopes.blind.any() for p in trial.probes))
        and not trial.strays(tolerance.relative)
        and all(c.bar <= tolerance.relative * c.scale for c in trial.comparisons.values())
    )
    if settled or len(view.short) == len(view.full):
        return trial
    del trial
    return Trial(view, view.full, mask)
