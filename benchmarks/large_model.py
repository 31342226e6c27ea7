"""Time and peak memory of a check, from ten to a hundred million float32 parameters.

    python benchmarks/large_model.py [--leaves 10] [MILLIONS ...]
    python benchmarks/large_model.py --outputs 10

Each size is a fresh process. Memory is the growth of its peak resident set, parameters included.
With `--outputs` the function is an elementwise sine, and memory is the process's whole peak.
"""

import argparse
import multiprocessing
import resource
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from models import tanh_stack

import jgradcheck


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.


def measure(millions, leaves):
    jgradcheck.assert_gradients(*tanh_stack(1, width=2))  # Load the libraries.
    before = peak_bytes()
    loss, params = tanh_stack(leaves, width=round((millions * 1e6 / leaves) ** 0.5))
    size = sum(w.nbytes for w in jax.tree.leaves(params))
    start = time.perf_counter()
    report = jgradcheck.assert_gradients(loss, params)
    seconds = time.perf_counter() - start
    print(
        f"{millions:g} million parameters in {leaves} leaves: {seconds:.1f} s, "
        f"{seconds / millions:.2f} s a million, {report.evaluations} evaluations, "
        f"peak {(peak_bytes() - before) / size:.1f}× their bytes"
    )


def measure_outputs(millions):
    x = jnp.asarray(np.random.default_rng(0).standard_normal(round(millions * 1e6), np.float32))
    start = time.perf_counter()
    jgradcheck.assert_gradients(jnp.sin, x)
    seconds = time.perf_counter() - start
    print(f"{millions:g} million outputs: {seconds:.1f} s, peak {peak_bytes() / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[10, 30, 100])
    parser.add_argument("--leaves", type=int, default=10)
    parser.add_argument("--outputs", action="store_true")
    flags = parser.parse_args()
    for millions in flags.millions:
        target = measure_outputs if flags.outputs else partial(measure, leaves=flags.leaves)
        process = multiprocessing.get_context("spawn").Process(target=target, args=(millions,))
        process.start()
        process.join()
