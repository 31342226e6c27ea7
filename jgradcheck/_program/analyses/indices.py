"""Find out whether a program indexes past the end of an array.

JAX raises no error for that, and leaves the result undefined.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, in_kernel
from jgradcheck._program.interpreters.tap import watcher


def indexes_out_of_range(program: Program, args: Sequence[Any]) -> bool:
    return any(map(any, watcher(program, _is_out_of_range)(*args).values()))


def _is_out_of_range(site: Site, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    params = site.eqn.params
    if in_kernel(site):
        return None
    if site.name == "gather":
        axes = params["dimension_numbers"].start_index_map
        last = [operands[0].shape[axis] - params["slice_sizes"][axis] for axis in axes]
        starts = operands[1]
    elif site.name.startswith("scatter"):
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        last, starts = [operands[0].shape[axis] - 1 for axis in axes], operands[1]
    elif site.name in ("dynamic_slice", "dynamic_update_slice") and operands[0].ndim:
        window = params["slice_sizes"] if site.name == "dynamic_slice" else operands[1].shape
        last = list(np.subtract(operands[0].shape, window))
        starts = jnp.stack(list(operands[-len(last) :]))
    else:
        return None
    return jnp.any((starts < 0) | (starts > np.array(last, np.int32)))
