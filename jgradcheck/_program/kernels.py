"""Widen a Pallas kernel too, by running its body in float64 on Pallas's interpreter."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from jgradcheck._program.walk import Site, is_float
from jgradcheck._program.widen import Widened


class WidenedKernels(Widened):
    """A kernel that moves bits, or uses what the interpreter lacks, raises or changes its value."""

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        if site.name != "pallas_call":
            return super().apply(site, operands)
        params = site.eqn.params
        grid = params["grid_mapping"]
        grid = replace(
            grid,
            block_mappings=tuple(map(self._block, grid.block_mappings)),
            scratch_avals=tuple(map(self.aval, grid.scratch_avals)),
        )
        with grid.trace_env():
            body = self.parameter(site, "jaxpr", params["jaxpr"])
        changed = {"jaxpr": body, "grid_mapping": grid, "interpret": True}
        changed["out_avals"] = tuple(map(self.aval, params["out_avals"]))
        return site.eqn.primitive.bind(*operands, **params | changed)

    def _block(self, mapping: Any) -> Any:
        # The fields that hold abstract values have other names in each version of JAX.
        values = {field.name: getattr(mapping, field.name) for field in fields(mapping)}
        return replace(mapping, **{k: self.aval(v) for k, v in values.items() if is_float(v)})
