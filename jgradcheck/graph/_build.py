"""Walk a graph in reverse, and collect the operators that compute its gradients."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jgradcheck.graph._accumulate import Contribution, Convention, combine
from jgradcheck.graph._draft import Draft, Values, named
from jgradcheck.graph._operator import Gradient, Maker, Operator, Seeds, create_operator, parts
from jgradcheck.graph._scope import Known, MakerScope
from jgradcheck.graph._versions import Version, Versions


class Step(NamedTuple):
    """The call of the maker of the forward operator at `position`.

    The first `end` gradient operators suffice to compute `g_input`.
    """

    position: int
    end: int
    g_output: list[Values | None]
    g_input: list[Values | None]


@dataclass(frozen=True)
class Built:
    """A backward pass, with the earliest gradient that it reaches for each blob."""

    operators: list[Operator]
    known: dict[str, Known]
    steps: list[Step]

    @property
    def grad_map(self) -> dict[str, Gradient]:
        return {blob: named(known.values) for blob, known in self.known.items()}


def build(
    operators: Sequence[Operator],
    versions: Versions,
    ys: Seeds,
    makers: Mapping[str, Maker],
    convention: Convention,
) -> Built:
    """The backward pass of `operators`, starting from the gradients `ys`."""
    draft, steps = Draft(), []
    known: dict[str, Known] = {}
    pending: defaultdict[Version, list[Contribution]] = defaultdict(list)

    def contribute(blob: str, version: int, term: Contribution) -> None:
        pending[blob, version].append(term)
        known[blob] = Known(term.values, version)

    for blob, gradient in ys.items():
        contribute(blob, versions.final[blob], _seed(draft, versions, blob, gradient))

    for position in reversed(range(len(operators))):
        op = operators[position]
        reads = list(zip(op.inputs, versions.read[position], strict=True))
        g_output = [known.get(blob) for blob in op.outputs]
        if any(g_output) or op.type == "ZeroGradient":
            terms = MakerScope(draft, versions, position, op).call(_maker(makers, op), g_output)
            for blob in set(op.inputs).intersection(op.outputs):
                known.pop(blob, None)
            for (blob, version), term in zip(reads, terms, strict=True):
                if term:
                    contribute(blob, version, term)
            steps.append(Step(position, len(draft), _values(g_output), _values(terms)))
        for read in reads:
            if versions.first_reader[read] == position and len(due := pending.pop(read, [])) > 1:
                known[read[0]] = Known(combine(draft, read[0], due, convention), read[1])

    results = (value for gradient in known.values() for value in gradient.values)
    return Built(draft.finish(results, versions.final), known, steps)


def _seed(draft: Draft, versions: Versions, blob: str, gradient: Gradient | None) -> Contribution:
    if gradient is not None:
        return Contribution(tuple(map(draft.given, parts(gradient))), explicit=True)
    # The fill goes on the blob's own device, so that it can be summed with the blob's other
    # gradients.
    writer = versions.last_writer.get(blob)
    device = writer.device_option if writer else None
    fill = create_operator(
        "ConstantFill", blob, f"{blob}_autogen_grad", device_option=device, value=1.0
    )
    ones = draft.emit(fill, [draft.given(blob)])
    return Contribution(ones, produced=ones)


def _maker(makers: Mapping[str, Maker], op: Operator) -> Maker:
    if op.type not in makers:
        raise RuntimeError(
            f"A gradient reaches {op}, but no maker is registered for {op.type}. Add one with "
            f"@registry.register({op.type!r})."
        )
    return makers[op.type]


def _values(gradients: Sequence[Known | Contribution | None]) -> list[Values | None]:
    return [gradient.values if gradient else None for gradient in gradients]
