"""Which version of each blob the forward operators read and write."""

from collections.abc import Sequence

from jgradcheck.graph._operator import Operator

Version = tuple[str, int]


class Versions:
    """A blob is at version 0 when first seen, and each later write adds 1.

    Attributes:
        read: For each operator, the version of each input.
        written: For each operator, the version of each output.
        final: The last version of each blob, the only one that a backward pass can read.
        first_reader: The position of the earliest operator that reads a version.
        last_writer: The operator that wrote the final version, if any did.
        sources: The blobs that are read before anything writes them, in that order.
    """

    def __init__(self, operators: Sequence[Operator]) -> None:
        self.read: list[tuple[int, ...]] = []
        self.written: list[tuple[int, ...]] = []
        self.final: dict[str, int] = {}
        self.first_reader: dict[Version, int] = {}
        self.last_writer: dict[str, Operator] = {}
        self.sources: list[str] = []
        for position, op in enumerate(operators):
            self.read.append(tuple(self._read(blob, position) for blob in op.inputs))
            self.written.append(tuple(self._write(blob, op) for blob in op.outputs))

    def _read(self, blob: str, position: int) -> int:
        if blob not in self.final:
            self.sources.append(blob)
        version = self.final.setdefault(blob, 0)
        self.first_reader.setdefault((blob, version), position)
        return version

    def _write(self, blob: str, op: Operator) -> int:
        self.last_writer[blob] = op
        self.final[blob] = self.final.get(blob, -1) + 1
        return self.final[blob]
