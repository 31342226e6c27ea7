"""How many evaluations fit in memory at once."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

_SHARE_OF_FREE = 0.5  # The rest is for the point, the gradient and the allocator's slack.
# On a CPU a batch saves only dispatch, which stops mattering once it outgrows the caches.
_USEFUL_CPU_BYTES = 2**26
# An estimate from the jaxpr can be this far below what the compiler needs. Within this factor of
# the budget the compiler is asked.
_ESTIMATE_SLACK = 16


def budget(max_memory: int | None, device: Any) -> float:
    """The bytes that one batch of evaluations may take on `device`."""
    if max_memory is not None:
        return max_memory
    stats = device.memory_stats() or {}
    if "bytes_limit" in stats:
        # Several hosts must all choose the same batch, whatever each has in use.
        used = stats["bytes_in_use"] if jax.process_count() == 1 else stats["bytes_limit"] / 2
        return _SHARE_OF_FREE * (stats["bytes_limit"] - used)
    return host_budget()


def host_budget() -> float:
    """The bytes that arrays may take in the host's own memory."""
    if not hasattr(os, "sysconf"):  # Windows
        return float("inf")
    return _SHARE_OF_FREE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def batch_size(
    wanted: int, estimate: int, allowed: float, device: Any, compiled: Callable[[int], Any]
) -> int:
    """The largest of `wanted`, its half, its quarter and so on that fits in `allowed` bytes.

    Args:
        wanted: The batch that would be fastest.
        estimate: Roughly the bytes of one evaluation.
        allowed: The budget.
        device: Where the batch runs.
        compiled: Compiles the kernel for a batch size.
    """
    useful = min(allowed, _USEFUL_CPU_BYTES) if device.platform == "cpu" else allowed
    size = wanted
    while size > 1 and size * estimate > useful:
        size //= 2
    while size * estimate * _ESTIMATE_SLACK > allowed:
        needed = bytes_to_run(compiled(size), default=size * estimate)
        if needed <= allowed:
            break
        if size == 1:
            require_fit(needed, allowed)
        size //= 2
    return size


def bytes_to_run(compiled: Any, default: int) -> int:
    """What a program needs beyond its inputs. Some backends cannot say, and get the `default`."""
    found = compiled.memory_analysis()
    return found.temp_size_in_bytes + found.output_size_in_bytes if found else default


class TooLargeError(ValueError):
    """Not even one evaluation fits."""


def require_fit(needed: int, allowed: float) -> None:
    if needed > allowed:
        raise TooLargeError(
            f"One evaluation needs {needed:,} bytes, and `max_memory` allows {allowed:,.0f}. "
            "Raise `max_memory`, or check a smaller batch or model."
        )


@contextmanager
def refusing_too_large() -> Iterator[None]:
    """Around a single evaluation, which cannot be made smaller if it runs out of memory."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_exhaustion(error):
            raise
        raise TooLargeError(
            "One evaluation does not fit in the device's memory, whatever `max_memory` is. "
            "Check a smaller batch or model, or shard the arguments."
        ) from error


def is_exhaustion(error: Exception) -> bool:
    """The fast path of `jit` raises a `ValueError`, where the slow one raises JAX's own error."""
    kinds = jax.errors.JaxRuntimeError, ValueError
    return isinstance(error, kinds) and "RESOURCE_EXHAUSTED" in str(error)
