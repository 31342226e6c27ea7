"""What a check of a whole model costs, in warm calls of its own `jit(grad)`.

    python benchmarks/whole_model.py [--repeats 5] [--scaling]

The model is a transformer of 15 million parameters in 65 leaves. Unless another is named, its
activation is a tanh with a rule. Times are medians, after one check that compiles everything.
`--scaling` instead compares a transformer of that size with one of ten times the parameters, and
one of ten times the leaves.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from models import tanh_with_rule, transformer

import jgradcheck

GRADIENT_CALLS = 15


def median_seconds(run, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(name, loss, params, repeats, target=None):
    gradient = jax.jit(jax.grad(loss))
    jax.block_until_ready(gradient(params))

    def gradient_seconds():
        return median_seconds(lambda: jax.block_until_ready(gradient(params)), GRADIENT_CALLS)

    before = gradient_seconds()
    report = jgradcheck.check(loss, params)
    ours = median_seconds(lambda: jgradcheck.check(loss, params), repeats)
    # Its time depends on the state of the allocator. We take the quicker, which favours us least.
    theirs = min(before, gradient_seconds())
    culprits = "".join(f", culprit {culprit.name}" for culprit in report.culprits)
    print(
        f"{name}: {report.verdict}{culprits}, {report.evaluations} evaluations, {ours:.2f} s, "
        f"{ours / theirs:.0f} gradients of {1000 * theirs:.1f} ms"
        + (f" (target {target})" if target else ""),
        flush=True,
    )


def sum_of_sines(xs):
    return jnp.sin(jnp.stack(xs)).sum()


def evaluations():
    rng = np.random.default_rng(0)
    for count, mode, target in (4, "rev", 64), (400, "rev", 64), (300, "fwd", 400):
        leaves = [rng.standard_normal(8, np.float32) for _ in range(count)]
        report = jgradcheck.assert_gradients(sum_of_sines, leaves, modes=(mode,))
        print(f"{count} leaves, {mode}: {report.evaluations} evaluations (target {target})")


def costs(repeats):
    for name, dtype, activation, target in [
        ("float32", "float32", tanh_with_rule(1.0), 35),
        ("float32, ReLU", "float32", jax.nn.relu, 50),
        ("bfloat16, gelu", "bfloat16", jax.nn.gelu, 50),
        ("float32, rule 10% wrong", "float32", tanh_with_rule(0.9), 200),
    ]:
        model = transformer(8, 384, 32, dtype, 2048, activation=activation)
        measure(name, *model, repeats, target)


def scaling(repeats):
    for layers, width in [(8, 384), (8, 1280), (80, 384)]:
        loss, params = transformer(layers, width, 32, vocabulary=2048)
        leaves = jax.tree.leaves(params)
        name = f"{sum(x.size for x in leaves) / 1e6:.0f} million parameters, {len(leaves)} leaves"
        measure(name, loss, params, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scaling", action="store_true")
    flags = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    if flags.scaling:
        scaling(flags.repeats)
    else:
        evaluations()
        costs(flags.repeats)
