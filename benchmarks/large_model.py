"""Time and peak memory of a check, against one call of `jit(grad)`, on a chain of square matrices.

    python benchmarks/large_model.py [--leaves 48] [--dtypes float32 bfloat16] [MILLIONS ...]
    python benchmarks/large_model.py --outputs 10

Each figure is from a fresh process. Memory is the growth of its peak resident set, in copies of the
parameters, which it includes. With `--outputs` the function is an elementwise sine, and memory is
the process's whole peak.
"""

import argparse
import multiprocessing
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
from models import tanh_stack

import jgradcheck


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.


def copies_and_seconds(run, millions, leaves, dtype):
    run(*tanh_stack(1, width=2))  # Load the libraries.
    before = peak_bytes()
    loss, params = tanh_stack(leaves, round((millions * 1e6 / leaves) ** 0.5), dtype=dtype)
    start = time.perf_counter()
    run(loss, params)
    seconds = time.perf_counter() - start
    return (peak_bytes() - before) / sum(w.nbytes for w in params), seconds


def gradient(loss, params):
    jax.block_until_ready(jax.jit(jax.grad(loss))(params))


def check(loss, params):
    jgradcheck.assert_gradients(loss, params)


def in_fresh_process(fn, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(fn, args)


def measure(millions, leaves, dtype):
    model = millions, leaves, dtype
    theirs, _ = in_fresh_process(copies_and_seconds, gradient, *model)
    ours, seconds = in_fresh_process(copies_and_seconds, check, *model)
    print(
        f"{millions:g} million {dtype} parameters in {leaves} leaves: {seconds:.1f} s, "
        f"{ours:.1f} copies, against {theirs:.1f} for the gradient (target {theirs + 2:.1f})",
        flush=True,
    )


def measure_outputs(millions):
    x = jnp.asarray(np.random.default_rng(0).standard_normal(round(millions * 1e6), np.float32))
    start = time.perf_counter()
    jgradcheck.assert_gradients(jnp.sin, x)
    seconds = time.perf_counter() - start
    print(
        f"{millions:g} million outputs: {seconds:.1f} s, peak {peak_bytes() / 1e9:.2f} GB",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[100])
    parser.add_argument("--leaves", type=int, default=48)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--outputs", action="store_true")
    flags = parser.parse_args()
    for millions in flags.millions:
        if flags.outputs:
            in_fresh_process(measure_outputs, millions)
            continue
        for dtype in flags.dtypes:
            measure(millions, flags.leaves, dtype)
