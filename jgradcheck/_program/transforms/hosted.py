"""Rewrite a program so that it computes on the host's CPU what it would compute on an accelerator.

We need this when the accelerator has no fast float64.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jgradcheck._program.core.control_flow import CondParts, platform_branch
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import WIDENED_KERNELS, Site
from jgradcheck._program.interpreters.unsharded import NO_MESH, Unsharded
from jgradcheck._runtime.x64 import enable_x64


def hosted(program: Program, backend: str) -> Program:
    """The program as it must be written to run on the CPU in place of `backend`.

    Where the program depends on the platform, the copy takes the branch that `backend` would. Its
    kernels run on Pallas's interpreter, and none of its arrays is sharded.
    """
    rewriter = _Rewriter(program.x64, backend)
    avals = [rewriter.aval(getattr(v.aval, "inner_aval", v.aval)) for v in program.jaxpr.invars]
    with enable_x64(program.x64), jax.sharding.use_abstract_mesh(NO_MESH):
        rewritten = Program.trace(lambda *xs: rewriter(program.jaxpr, xs), avals)
    return replace(rewritten, consts=[*rewritten.consts, *program.consts])


@contextmanager
def off_the_mesh(device: Any) -> Iterator[None]:
    """Allow computing on `device`, although JAX refuses any device outside the current mesh.

    If `device` is None we are computing on the user's own devices, and nothing changes.
    """
    if device is None or jax.sharding.get_abstract_mesh().empty:
        yield
        return
    with jax.set_mesh(jax.sharding.Mesh(np.array(device), ())):
        yield


class _Rewriter(Unsharded):
    def __init__(self, x64: bool, backend: str) -> None:
        super().__init__(x64)
        self._backend = backend

    def apply(self, site: Site, operands: list[Any]) -> Sequence[Any]:
        eqn = site.eqn
        if (branch := platform_branch(eqn, self._backend)) is not None:
            return self.run(branch, CondParts.of(eqn, operands).operands, site)
        if site.name in WIDENED_KERNELS:  # A CPU compiles no kernels.
            interpreted = eqn.params | {"interpret": eqn.params["interpret"] or True}
            with jax.sharding.use_abstract_mesh(NO_MESH):
                return eqn.primitive.bind(*operands, **interpreted)
        return super().apply(site, operands)
