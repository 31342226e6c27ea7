"""Differentiating a repeated equation once changes neither the derivative nor its source lines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import source_info_util
from twins import normal

from jgradcheck._program.core.trace import Program, differentiate
from jgradcheck._program.transforms.shared import with_shared_equations


def layers(x, w):
    for _ in range(4):
        x = jnp.sin(x @ w.T) * x
        x = jnp.sin(jnp.copy(x) @ w.T) * jax.lax.stop_gradient(x) + 0.1
        x = jax.lax.optimization_barrier(jax.lax.optimization_barrier(x))
    return [x]


def lines(program):
    eqns = program.jaxpr.eqns
    return sorted((x.primitive.name, source_info_util.summarize(x.source_info)) for x in eqns)


@pytest.mark.parametrize("mode", ["rev", "fwd"])
def test_the_derivative_has_the_same_bits_and_the_same_lines(mode):
    xs = [normal(3, 3, dtype=jnp.bfloat16, seed=seed) for seed in range(2)]
    args, program = [*xs, *xs[: 1 if mode == "rev" else 2]], Program.trace(layers, xs)
    shared = with_shared_equations(program)
    assert sum(eqn.primitive.name == "jit" for eqn in shared.jaxpr.eqns) >= 24
    plain, quick = (Program.trace(differentiate(p, mode, 2), args) for p in (program, shared))
    assert lines(quick) == lines(plain)
    np.testing.assert_array_equal(quick(*args), plain(*args))
