"""The vmapped kernel: a program's outputs at many points near one point.

This kernel is ours, and is plain JAX. One that the user wrote is called a Pallas kernel here.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jgradcheck._evaluate import memory
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._runtime.errors import Attempt
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import interruptible

# (shared arguments, one row of each batched argument) -> outputs
Single = Callable[[Any, Any], list[Any]]


@dataclass(eq=False)
class Kernel:
    """Runs `single` over rows of arguments, in batches that fit in memory.

    Attributes:
        single: Computes one row.
        key: Equal for functions that compile to the same code.
        batch: The batch size that would be fastest.
        bytes_each: Roughly what one row needs.
        brief: Whether it runs so briefly that optimising it would take longer than that saves.
        device: Where it runs.
        max_memory: The user's limit for a batch.
        in_place: Whether it holds a long Pallas kernel. See `jit_with`.
    """

    single: Single
    key: Hashable
    batch: int
    bytes_each: int
    brief: bool
    device: Any
    max_memory: int | None
    in_place: bool = False
    vmap_failed: bool = field(default=False, init=False)
    _size_in_use: int | None = field(default=None, init=False)
    _by_size: dict[int, Any] = field(default_factory=dict, init=False)

    def __call__(
        self, shared: Any, rows: Sequence[np.ndarray], meter: Meter
    ) -> Iterator[tuple[int, list[Any]]]:
        """For each batch: its count of real rows, and outputs whose leading rows are those."""
        done, total = 0, len(rows[0])
        while done < total:
            with Attempt("run a batch of steps", unless=(memory.TooLargeError,)) as attempt:
                self._size_in_use = size = self._size_in_use or self._fitting_batch(shared, rows)
                with interruptible():
                    outputs = self._jitted(size)(shared, _padded(rows, done, size))
                    jax.block_until_ready(outputs)
            if attempt.error:
                self._shrink_batch(attempt.error)
                continue
            meter.count(count := min(size, total - done))
            yield count, outputs
            del outputs  # The next batch may need this memory.
            done += size

    def _shrink_batch(self, error: Exception) -> None:
        """Halve a batch that ran out of memory; drop vmap where something has no rule for it."""
        size = self._size_in_use or self.batch
        if size > 1:
            self.vmap_failed = not memory.is_exhaustion(error)
            self._size_in_use = 1 if self.vmap_failed else size // 2
        else:
            with memory.refusing_too_large():
                raise error

    def _fitting_batch(self, shared: Any, rows: Sequence[np.ndarray]) -> int:
        def compiled(size: int) -> Any:
            return self._jitted(size).lower(shared, _padded(rows, 0, size)).compile()

        allowed = memory.budget(self.max_memory, self.device)
        return memory.batch_size(self.batch, self.bytes_each, allowed, self.device, compiled)

    def _jitted(self, size: int) -> Any:
        if size in self._by_size:  # Looking a program up by its structure takes milliseconds.
            return self._by_size[size]
        single = self.single

        def differences(shared: Any, rows: list[Any]) -> list[Any]:
            if size == 1:
                return [y[None] for y in single(shared, [row[0] for row in rows])]
            return jax.vmap(single, in_axes=(None, 0))(shared, rows)

        key = self.key, size
        self._by_size[size] = jit_once(key, differences, brief=self.brief, in_place=self.in_place)
        return self._by_size[size]


def _padded(rows: Sequence[np.ndarray], start: int, size: int) -> list[np.ndarray]:
    """`size` rows from `start`, the last one repeated so that every batch has one shape."""
    index = np.minimum(np.arange(start, start + size), len(rows[0]) - 1)
    return [row[index] for row in rows]
