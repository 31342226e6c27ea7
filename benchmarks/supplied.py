"""What it costs to check a gradient that the user computes.

    python benchmarks/supplied.py [--repeats 5]

The first part checks four microbatches accumulated over the transformer of `whole_model.py`.
The second counts the evaluations of a NumPy objective of 10,000 variables.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from models import transformer
from scipy.optimize import rosen, rosen_der
from whole_model import GRADIENT_CALLS, median_seconds

import jgradcheck

MICROBATCHES = 4


def training_step(repeats):
    loss, params = transformer(8, 384, 32, vocabulary=2048)
    ids = jnp.asarray(np.random.default_rng(0).integers(0, 2048, (MICROBATCHES, 9)))

    @jax.jit
    def accumulated(params, ids):
        def add(total, rows):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, rows)), None

        total, _ = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), ids[:, None])
        return jax.tree.map(lambda g: g / MICROBATCHES, total)

    plain = partial(jgradcheck.assert_gradients, loss, params, ids)
    supplied = partial(plain, grad=accumulated)
    counts = [check().evaluations for check in (plain, supplied)]
    jax.block_until_ready(accumulated(params, ids))
    call = median_seconds(lambda: jax.block_until_ready(accumulated(params, ids)), GRADIENT_CALLS)
    in_turns = [[median_seconds(check, 1) for check in (plain, supplied)] for _ in range(repeats)]
    without, ours = np.median(in_turns, axis=0)
    print(f"A plain check: {without:.2f} s, {counts[0]} evaluations. A call of grad: {call:.3f} s")
    print(
        f"With grad: {ours:.2f} s, {counts[1]} evaluations, "
        f"{ours / (without + 2 * call):.2f} times a plain check and two calls (target 1.25)"
    )


def scipy_objective():
    def with_wrong_entry(x):
        gradient = rosen_der(x)
        gradient[7777] *= 1.01
        return gradient

    x = np.random.default_rng(0).standard_normal(10_000)
    for jac, target in (rosen_der, 100), (with_wrong_entry, 400):
        report = jgradcheck.check(rosen, x, grad=jac)
        where = f" at {report.leaves[0].index}" if not report.ok else ""
        print(
            f"{jac.__name__}: {report.verdict}{where}, {report.evaluations} evaluations "
            f"(target {target})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=5)
    flags = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    training_step(flags.repeats)
    scipy_objective()
