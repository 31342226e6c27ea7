"""Interpret the body of a kernel that `pl.kernel` or `plgpu.kernel` runs over a mesh of cores.

Pallas's interpreter has no cores. So we build the kernel again as a `pallas_call` whose grid has
the shape of the mesh, and whose every step sees the whole arrays, as each core does. The steps run
one after another. That is not the same computation if the cores wait for each other, so callers
must compare its values with those of the real kernel.
"""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax

from jgradcheck._program.core.walk import Site, is_ref
from jgradcheck._program.interpreters.interpret import Interpreter

# While such a body is interpreted: the position in the grid, by the name of each axis of the mesh.
_position: ContextVar[Mapping[Any, Any]] = ContextVar("position")


def run_mesh_kernel(interpreter: Interpreter, site: Site, operands: list[Any]) -> Sequence[Any]:
    """The results of an `mpmd_map` equation, with its body in the interpreter's dtypes.

    Raises:
        NotImplementedError: If it has several bodies, or its operands are not arrays in memory.
    """
    from jax.experimental import pallas  # It is slow to import, and few functions need it.

    params = site.eqn.params
    jaxpr, sizes, results = params["jaxprs"][0], params["meshes"][0].shape, params["out_avals"]
    takes_arrays = not any(is_ref(var.aval) for var in site.eqn.invars)
    body_takes_refs = all(is_ref(var.aval) for var in jaxpr.invars)
    if len(params["jaxprs"]) > 1 or not (takes_arrays and body_takes_refs):
        raise NotImplementedError("The kernel cannot be written as a `pallas_call`.")

    def body(*refs: Any) -> None:
        token = _position.set({name: pallas.program_id(k) for k, name in enumerate(sizes)})
        try:
            interpreter.run(jaxpr, refs, site)
        finally:
            _position.reset(token)

    scratch = (interpreter.aval(var.aval) for var in jaxpr.invars[len(operands) + len(results) :])
    return pallas.pallas_call(
        body,
        [jax.ShapeDtypeStruct(aval.shape, interpreter.aval(aval).dtype) for aval in results],
        grid=tuple(sizes.values()),
        scratch_shapes=[pallas.MemoryRef(ref.inner_aval, ref.memory_space) for ref in scratch],
        input_output_aliases=dict(params["input_output_aliases"]),
        interpret=True,
    )(*operands)


def core_index(site: Site) -> Any:
    """The result of an `axis_index` that names an axis of such a kernel's mesh, or else None."""
    return _position.get({}).get(site.eqn.params["axis_name"])
