"""Time and peak memory of a check, from ten to a hundred million float32 parameters.

    python benchmarks/large_model.py [--leaves 10] [MILLIONS ...]

Each size is a fresh process. Memory is the growth of its peak resident set, parameters included.
"""

import argparse
import multiprocessing
import resource
import time

import jax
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", nargs="*", type=float, default=[10, 30, 100])
    parser.add_argument("--leaves", type=int, default=10)
    flags = parser.parse_args()
    for millions in flags.millions:
        process = multiprocessing.get_context("spawn").Process(
            target=measure, args=(millions, flags.leaves)
        )
        process.start()
        process.join()
