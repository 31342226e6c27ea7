"""Combine the contributions to the gradient of one version of a blob."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from jgradcheck.graph._draft import BlobValue, Draft, Values
from jgradcheck.graph._operator import DeviceOption, create_operator

Convention = Literal["in-place", "split-all"]


class Contribution(NamedTuple):
    """One term of a gradient.

    Attributes:
        values: The term.
        produced: Those of `values` that were written for this term, and so may be renamed.
        explicit: Whether the caller gave it in `ys`.
    """

    values: Values
    produced: Values = ()
    explicit: bool = False


def combine(
    draft: Draft, blob: str, terms: Sequence[Contribution], convention: Convention
) -> Values:
    """Emit the operators that add up `terms`, and return the total."""
    sparse = {len(term.values) > 1 for term in terms}
    if len(sparse) > 1:
        raise RuntimeError(
            f'"{blob}" receives a mix of sparse and dense gradients, which cannot be added. Put '
            "an EnsureDense between it and each reader whose gradient is sparse."
        )
    produced = list(dict.fromkeys(value for term in terms for value in term.produced))
    device = _common_device(blob, produced)
    base = produced[0].name if produced else f"{blob}_grad"
    if sparse.pop():
        return _concatenate(draft, terms, base, device)

    reads = [term.values[0] for term in terms]
    namesakes = [t for t in terms if not t.produced and t.values[0].name == base]
    if not all(term.explicit for term in namesakes):
        raise RuntimeError(
            f'The gradients of "{blob}" are to be summed into "{base}", but a maker passed that '
            f'name through as one of the terms. Let the operator that overwrites "{blob}" write '
            "a new blob, or let its maker copy the gradient."
        )
    # A gradient that the caller gave in `ys` cannot be renamed. So if it already has the base name,
    # it keeps that name.
    if convention == "split-all" or namesakes or not produced:
        _split(produced)
    else:
        _split(produced[1:])
        keeper = reads.index(produced[0])
        reads[0], reads[keeper] = reads[keeper], reads[0]
    return draft.emit(create_operator("Sum", (), base, device_option=device), reads)


def _concatenate(
    draft: Draft, terms: Sequence[Contribution], base: str, device: DeviceOption | None
) -> Values:
    base = base.removesuffix("_indices" if base.endswith("_indices") else "_values")
    totals = []
    for side, part in enumerate(("indices", "values")):
        _split(dict.fromkeys(t.values[side] for t in terms if t.values[side] in t.produced))
        outputs = [f"{base}_{part}_concat", f"{base}_{part}_concat_split"]
        op = create_operator("Concat", (), outputs, device_option=device, axis=0)
        totals.append(draft.emit(op, [term.values[side] for term in terms])[0])
    return tuple(totals)


def _split(values: Iterable[BlobValue]) -> None:
    for count, value in enumerate(values):
        value.name = f"_{value.name}_autosplit_{count}"


def _common_device(blob: str, produced: Sequence[BlobValue]) -> DeviceOption | None:
    devices = list(dict.fromkeys(value.writer.device_option for value in produced if value.writer))
    if len(devices) > 1:
        raise RuntimeError(
            f'The operators that write gradients of "{blob}" must have the same device option to '
            f"be summed, but they have {' and '.join(map(str, devices))}. A registered maker has "
            "to copy op.device_option itself."
        )
    return devices[0] if devices else None
