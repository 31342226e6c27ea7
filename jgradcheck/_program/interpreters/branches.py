"""Which way a program goes wherever it has a choice: its comparisons, signs, floors and orders."""

from collections.abc import Sequence
from typing import Any

from jgradcheck._program.core import primitives
from jgradcheck._program.core.walk import Site, is_call, is_float
from jgradcheck._program.interpreters.widen import Widened


def branches(like: Widened, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results that can jump, in a run like that of another interpreter.

    Raises:
        NotImplementedError: If some choice cannot be brought out, as from a loop.
    """
    recorder = _Recorder(like.x64, like.trip_limit, like.kernels)
    recorder(jaxpr, inputs)
    return recorder.taken


class _Recorder(Widened):
    def __init__(self, x64: bool, trip_limit: int | None, kernels: bool) -> None:
        super().__init__(x64, trip_limit, kernels)
        self.taken: list[Any] = []

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        results = super().bind(site, operands)
        if primitives.is_discontinuous(site.eqn) and any(map(is_float, operands)):
            # A sort gives its values beside their order, and only the order is a choice.
            choices = [y for y in results if site.name in primitives.STEPS or not is_float(y)]
            inline = all(is_call(up.eqn) and up.name != "shard_map" for up in site.ancestors())
            if not (choices and inline):
                raise NotImplementedError(f"The choices of `{site.name}` cannot be recorded.")
            self.taken += choices
        return results
