"""What a first check of a Pallas kernel costs, in first calls of its own jitted gradient.

    python benchmarks/kernel.py [--rows 2048]

The kernel is a bfloat16 RMS norm of width 128. Each time is from a fresh process, in which Pallas
and jgradcheck have been imported but nothing has been compiled.
"""

import argparse
import multiprocessing
import time

import jax
from models import rms_norm

from jgradcheck import check


def first_gradient(rows):
    fn, args = rms_norm(rows, 128, is_broken=False)
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(lambda g, *xs: jax.vjp(fn, *xs)[1](g))(args[0], *args))
    return time.perf_counter() - start


def first_check(rows, is_broken):
    fn, args = rms_norm(rows, 128, is_broken=is_broken)
    start = time.perf_counter()
    report = check(fn, *args, progress=False)
    return time.perf_counter() - start, f"{report.verdict}, {report.evaluations} evaluations"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=2048)
    rows = parser.parse_args().rows
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        gradient = fresh.apply(first_gradient, (rows,))
        for is_broken, target in (False, 6), (True, 20):
            seconds, outcome = fresh.apply(first_check, (rows, is_broken))
            print(
                f"{outcome}, {seconds:.1f} s, {seconds / gradient:.1f} first gradients of "
                f"{gradient:.2f} s (target {target})"
            )
