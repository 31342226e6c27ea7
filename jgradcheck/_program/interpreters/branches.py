"""Record which way a program goes at each of its comparisons, signs, roundings and sorts.

If those choices are the same at two points, both points lie on the same smooth piece of it.
"""

from collections.abc import Sequence
from typing import Any

from jgradcheck._program.core import primitives
from jgradcheck._program.core.walk import Site, is_call, is_float
from jgradcheck._program.interpreters.widen import Widened


def branches(like: Widened, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results of the equations that can jump, in a run with the same settings as `like`.

    Raises:
        NotImplementedError: If some choice cannot be returned, such as one inside a loop.
    """
    recorder = _ChoiceRecorder(like.x64, like.trip_limit, like.kernels)
    recorder(jaxpr, inputs)
    return recorder.taken


class _ChoiceRecorder(Widened):
    def __init__(self, x64: bool, trip_limit: int | None, kernels: bool) -> None:
        super().__init__(x64, trip_limit, kernels)
        self.taken: list[Any] = []

    def bind(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        results = super().bind(site, operands)
        if primitives.is_discontinuous(site.eqn) and any(map(is_float, operands)):
            # A sort returns the sorted values as well as their order. Only the order can jump.
            choices = [y for y in results if site.name in primitives.STEPS or not is_float(y)]
            # A value cannot leave the body of a loop, a branch or a `shard_map` this way.
            inline = all(is_call(up.eqn) and up.name != "shard_map" for up in site.ancestors())
            if not (choices and inline):
                raise NotImplementedError(f"The choices of `{site.name}` cannot be recorded.")
            self.taken += choices
        return results
