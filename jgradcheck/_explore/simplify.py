"""Make a suspicious point as simple as possible, with few special entries and round numbers.

The special entries are those in which it differs from an ordinary point. Each step proposes many
simpler points, screens them in one batch, and keeps the first that has the same symptom.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from jgradcheck._explore.screen import Screen
from jgradcheck._explore.screening import Symptom
from jgradcheck._explore.space import Point, differs, row, stacked

# A gap may shrink by at most this factor, or a full check might no longer see it.
_MAX_SCORE_DROP = 4
# Each round tries one batch. This many halvings can isolate one entry among millions.
_MOST_ROUNDS = 24
_PARTS = 8  # The special entries are split this many ways at first.
_DIGITS = (1, 2, 3, 4, 5)


@dataclass(frozen=True)
class SuspiciousPoint:
    """A point that the screen has singled out, and that no full check has confirmed yet.

    Attributes:
        reference: An ordinary point. The entries that differ from it are the special ones.
        score: How severe the symptom is, as a relative error.
    """

    screen: Screen
    point: Point
    reference: Point
    symptom: Symptom
    score: float

    @cached_property
    def special(self) -> list[np.ndarray]:
        return list(map(differs, self.point, self.reference))

    @cached_property
    def priority(self) -> tuple[float, float]:
        """A sort key: large gaps first, and within a decade the least extreme points first."""
        pairs = zip(self.point, self.special, strict=True)
        sizes = np.concatenate([np.abs(x[mask].astype(np.complex128)) for x, mask in pairs])
        extremity = np.abs(np.log10(sizes[sizes > 0])).max(initial=0.0)
        return -np.ceil(np.log10(self.score)), extremity + np.log10(1 + len(sizes))


@dataclass(frozen=True)
class _Requirement:
    """What a simpler point must still show: one of these symptoms, with at least this score."""

    symptoms: tuple[Symptom, ...]
    score: float


def simplified(suspect: SuspiciousPoint) -> Iterator[SuspiciousPoint]:
    """Yield simpler versions of the point, to be confirmed in turn.

    A wrong slope often becomes a NaN at the simplest point, such as exactly 0. So for a gap we
    first allow that change of symptom, and then try again without it.
    """
    choices: list[tuple[Symptom, ...]] = [(suspect.symptom,)]
    if suspect.symptom is Symptom.GAP:
        choices.insert(0, (Symptom.GAP, Symptom.NOT_FINITE))
    for symptoms in choices:
        required = _Requirement(symptoms, suspect.score / _MAX_SCORE_DROP)
        plainer = _with_round_reference(
            _repeatedly(suspect, _with_fewer_entries, required), required
        )
        plainer = _repeatedly(plainer, _with_rounder_entries, required)
        yield _repeatedly(plainer, _with_fewer_entries, required)


def _first_alike(
    suspect: SuspiciousPoint, points: Sequence[Point], required: _Requirement
) -> SuspiciousPoint | None:
    """The first of some other points that is suspicious in the same way."""
    if not points:
        return None
    admitted, allowed = suspect.screen.space.admitted(stacked(points))
    found = suspect.screen(admitted, reference=suspect.reference)
    alike = allowed & np.isin(found.symptoms, required.symptoms) & (found.scores >= required.score)
    for k in np.flatnonzero(alike):
        if not all(map(np.array_equal, point := row(admitted, k), suspect.point)):
            return SuspiciousPoint(
                suspect.screen, point, suspect.reference, Symptom(found.symptoms[k]), suspect.score
            )
    return None


def _repeatedly(
    suspect: SuspiciousPoint,
    simpler: Callable[[SuspiciousPoint], Iterator[Point]],
    required: _Requirement,
) -> SuspiciousPoint:
    """Move to a point that `simpler` proposes, again and again, until none is suspicious."""
    seen = set()
    for _ in range(_MOST_ROUNDS):
        found = _first_alike(suspect, list(simpler(suspect)), required)
        # A constraint can lead from one point to another and back.
        if found is None or (key := tuple(x.tobytes() for x in found.point)) in seen:
            break
        seen.add(key)
        suspect = found
    return suspect


def _with_fewer_entries(suspect: SuspiciousPoint) -> Iterator[Point]:
    """Propose points that keep only one group of the special entries, or all but one group."""
    sizes = np.cumsum([x.size for x in suspect.point])[:-1]
    special = np.flatnonzero(np.concatenate([mask.ravel() for mask in suspect.special]))
    if len(special) < 2:
        return

    def keeping(positions: np.ndarray) -> Point:
        kept = np.zeros(sum(x.size for x in suspect.point), bool)
        kept[positions] = True
        triples = zip(np.split(kept, sizes), suspect.point, suspect.reference, strict=True)
        return [np.where(mask.reshape(x.shape), x, ordinary) for mask, x, ordinary in triples]

    parts = np.array_split(special, len(special) if len(special) <= 4 * _PARTS else _PARTS)
    leaves = [leaf for leaf in np.split(special, np.searchsorted(special, sizes)) if len(leaf)]
    # In elementwise code, the entries at one position of several leaves belong together.
    positions = special - np.r_[0, sizes][np.searchsorted(sizes, special, side="right")]
    across = [special[positions == position] for position in np.unique(positions)[:_PARTS]]
    groups = [*parts, *leaves[:_PARTS], *across, *np.array_split(special, 2)]
    kept = [*groups, *(np.setdiff1d(special, group) for group in groups)]
    yield from (keeping(each) for each in sorted(kept, key=len) if 0 < len(each) < len(special))


def _with_round_reference(suspect: SuspiciousPoint, required: _Requirement) -> SuspiciousPoint:
    """Round the ordinary entries too. A special entry that is tied with one is rounded with it."""
    space = suspect.screen.space
    for digits in _DIGITS[1:3] if any(mask.any() for mask in suspect.special) else ():
        reference = [rounded(x, digits) for x in suspect.reference]
        references, allowed = space.admitted(stacked([reference]))
        if not allowed[0] or suspect.screen(references).symptoms[0] != Symptom.AGREES:
            continue
        floats = [x.ravel() for x in suspect.reference if x.dtype.kind in "fc"]
        ordinary = np.abs(np.concatenate(floats))
        point = [
            np.where(np.isin(np.abs(x), ordinary), rounded(x, digits), x) for x in suspect.point
        ]
        moved = SuspiciousPoint(
            suspect.screen, suspect.point, row(references, 0), suspect.symptom, suspect.score
        )
        if (found := _first_alike(moved, [point], required)) is not None:
            return found
    return suspect


def _with_rounder_entries(suspect: SuspiciousPoint) -> Iterator[Point]:
    """Propose points whose special entries become 0, ±1, less extreme, or shorter to write.

    Each change is applied to all the leaves at once, and then to one leaf at a time.
    """
    changes: list[Callable[[np.ndarray], np.ndarray]] = [np.zeros_like, np.sign]
    changes += [partial(_milder, decades=decades) for decades in (4, 2, 1)]
    # Just past a threshold, the nearest round number is the threshold itself, where the fault may
    # be gone. So we also round up and down.
    ways = np.round, np.ceil, np.floor
    changes += [partial(rounded, digits=digits, to=way) for digits in _DIGITS for way in ways]
    floats = [
        k for k, x in enumerate(suspect.point) if x.dtype.kind in "fc" and suspect.special[k].any()
    ]
    for change in changes:
        for chosen in [floats, *([k] for k in floats[:_PARTS] if len(floats) > 1)]:
            triples = enumerate(zip(suspect.point, suspect.special, strict=True))
            yield [np.where(mask, change(x), x) if k in chosen else x for k, (x, mask) in triples]


def _milder(x: np.ndarray, decades: int) -> np.ndarray:
    """Move each entry some powers of ten nearer to 1, if it is at least that far away."""
    exponent = np.nan_to_num(np.log10(np.abs(x)), posinf=0, neginf=0)
    return x / 10.0 ** (decades * np.sign(exponent) * (np.abs(exponent) >= decades))


def rounded(x: np.ndarray, digits: int, to: Callable[..., np.ndarray] = np.round) -> np.ndarray:
    """Round to some significant digits, in the direction that `to` rounds."""
    if x.dtype.kind == "c":
        return rounded(x.real, digits, to) + 1j * rounded(x.imag, digits, to)
    if x.dtype.kind != "f":
        return x
    exponent = np.floor(np.nan_to_num(np.log10(np.abs(x)), posinf=0, neginf=0)) + 1 - digits
    unit = 10.0 ** np.abs(exponent)  # A whole power, so that dividing by it rounds only once.
    # The inner rounding removes the error of the dtype. In float32, 0.1 is 0.100000001, which must
    # not be rounded up to 0.2.
    whole = to(np.round(np.where(exponent < 0, x * unit, x / unit), 6 - digits))
    return np.where(exponent < 0, whole / unit, whole * unit)
