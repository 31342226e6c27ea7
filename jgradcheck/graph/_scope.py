"""One call of a maker: check the names that it uses, and find the values that they stand for."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from jgradcheck.graph._accumulate import Contribution
from jgradcheck.graph._draft import BlobValue, Draft, Values
from jgradcheck.graph._operator import Gradient, Maker, Operator, is_gradient, joined, parts
from jgradcheck.graph._versions import Versions


class Known(NamedTuple):
    """A gradient, and the version of its blob that it belongs to."""

    values: Values
    version: int


class _Handed(str):
    """A name in `g_output`, which is told by identity from an equal one that the maker spells.

    For `Sub(a, b) -> b` a maker returns `[g, "b_grad"]`, where `g` is "b_grad" too, and means the
    incoming gradient by one and its negation by the other.
    """


class _Incoming(NamedTuple):
    value: BlobValue
    blob: str
    written: int
    version: int


class MakerScope:
    """The names that the gradient operators of one forward operator may use."""

    def __init__(self, draft: Draft, versions: Versions, position: int, op: Operator) -> None:
        self._draft, self._op, self._final = draft, op, versions.final
        self._inputs = dict(zip(op.inputs, versions.read[position], strict=True))
        self._outputs = dict(zip(op.outputs, versions.written[position], strict=True))
        self._written = versions.written[position]
        self._by_identity: dict[int, _Incoming] = {}
        self._by_name: dict[str, _Incoming] = {}
        self._overwritten: set[int] = set()
        self._writes: defaultdict[str, list[BlobValue]] = defaultdict(list)
        self._updated: set[BlobValue] = set()

    def call(self, maker: Maker, gradients: Sequence[Known | None]) -> list[Contribution | None]:
        """Emit what `maker` asks for, and return its contribution to each input."""
        op = self._op
        g_output = [
            known and self._hand(known, blob, written)
            for known, blob, written in zip(gradients, op.outputs, self._written, strict=True)
        ]
        operators, g_input = _validated(op, maker(op, list(g_output)))
        for gradient_op in operators:
            self._emit(gradient_op)
        return self._contributions(g_input)

    def _hand(self, known: Known, blob: str, written: int) -> Gradient:
        names = [_Handed(value.name) for value in known.values]
        for name, value in zip(names, known.values, strict=True):
            self._by_identity[id(name)] = _Incoming(value, blob, written, known.version)
            self._by_name.setdefault(name, self._by_identity[id(name)])
        return joined(names)

    def _emit(self, op: Operator) -> None:
        reads = []
        for name in op.inputs:
            outer = self._outer(name)
            reads.append(self._writes[name][-1] if self._is_local(name) else outer)
            if reads[-1] is None:
                raise RuntimeError(
                    f'"{name}", which {op.type} reads, is not in the scope of {self._op}. A '
                    "gradient operator may read the forward inputs and outputs, g_output, and "
                    "what an earlier operator from the same maker wrote."
                )
        values = [value for value in reads if value]
        for name, value in zip(op.outputs, self._draft.emit(op, values), strict=True):
            self._writes[name].append(value)
            self._overwritten.add(id(name))
        outputs = set(op.outputs)
        self._updated.update(value for value in values if value.name in outputs)

    def _is_local(self, name: str) -> bool:
        untouched = id(name) in self._by_identity and id(name) not in self._overwritten
        return name in self._writes and not untouched

    def _outer(self, name: str) -> BlobValue | None:
        """The incoming gradient or forward blob that `name` means, if it is still intact."""
        incoming = self._by_identity.get(id(name))
        if incoming is None and name not in self._inputs and name not in self._outputs:
            incoming = self._by_name.get(name)
        if incoming:
            value, blob, written, version = incoming
            if version != written:
                raise RuntimeError(
                    f'{self._op} needs "{name}" to be the gradient of version {written} of '
                    f'"{blob}", but currently we have version {version}. No gradient reaches what '
                    f'it wrote before "{blob}" is overwritten: give that output a name of its own.'
                )
            return value
        for role, versions in (("output", self._outputs), ("input", self._inputs)):
            if name in versions:
                if versions[name] != self._final[name]:
                    raise RuntimeError(
                        f'The gradient of {self._op} needs {role} "{name}" at version '
                        f"{versions[name]}, but currently we have version {self._final[name]}. "
                        f'Let the later operator that overwrites "{name}" write a new blob.'
                    )
                return self._draft.given(name)
        return None

    def _contributions(self, g_input: Sequence[Gradient | None]) -> list[Contribution | None]:
        terms = list(zip(self._op.inputs, g_input, strict=True))
        mentions = Counter(
            (blob, name) for blob, g in terms if g for name in parts(g) if self._is_local(name)
        )
        meant = {key: iter(self._meant(key[1], count)) for key, count in mentions.items()}

        def contribution(blob: str, gradient: Gradient) -> Contribution:
            values, produced = [], []
            for name in parts(gradient):
                if self._is_local(name):
                    produced.append(next(meant[blob, name]))
                    values.append(produced[-1])
                else:
                    values.append(self._outer(name) or self._draft.latest(str(name)))
            return Contribution(tuple(values), tuple(produced))

        return [contribution(blob, g) if g else None for blob, g in terms]

    def _meant(self, name: str, count: int) -> list[BlobValue]:
        """The writes of `name` that `count` mentions for one blob mean: two, for `Mul(x, x)`."""
        writes = self._writes[name]
        if len(writes) > count:
            writes = [value for value in writes if value not in self._updated]
        return writes[-count:] if len(writes) >= count else writes[-1:] * count


def _validated(op: Operator, result: Any) -> tuple[Sequence[Operator], Sequence[Gradient | None]]:
    maker = f"The maker for {op.type}"
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{maker} must return (gradient_ops, g_input), not {result!r}.")
    operators, g_input = result
    if isinstance(operators, Operator | None):
        operators = [operators] if operators else []
    if not isinstance(operators, list | tuple) or not all(
        isinstance(item, Operator) for item in operators
    ):
        raise TypeError(
            f"{maker} must return as gradient_ops an Operator, a list of them or None, not "
            f"{operators!r}."
        )
    if (
        is_gradient(g_input)
        or not isinstance(g_input, list | tuple)
        or not all(entry is None or is_gradient(entry) for entry in g_input)
    ):
        raise TypeError(
            f"{maker} must return as g_input a list of names, GradientSlices and Nones, not "
            f"{g_input!r}."
        )
    if len(g_input) != len(op.inputs):
        raise ValueError(
            f"{maker} returned a g_input of length {len(g_input)} for {op}. It needs one entry "
            "for each input; use None where there is no gradient."
        )
    return operators, g_input
