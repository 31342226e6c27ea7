"""Measure how the time of `backward_pass` grows with the number of operators.

    python benchmarks/graph_scaling.py [SIZE ...]

Times are process CPU time, the least of three runs, so other work on the machine matters little.
"""

import argparse
import time
import timeit
from functools import partial

from jgradcheck.graph import GradientRegistry, create_operator

REPEATS = 3


def chain(size):
    return [create_operator("Negative", f"h{i}", f"h{i + 1}") for i in range(size)]


def in_place(size):
    """One blob with as many versions as there are operators."""
    return [create_operator("Negative", "h", "h") for _ in range(size)]


def residual(size):
    """Every second blob has two readers, and so a sum of its own."""
    operators = []
    for i in range(size // 2):
        operators.append(create_operator("Mul", [f"h{i}", f"w{i}"], f"f{i}"))
        operators.append(create_operator("Add", [f"h{i}", f"f{i}"], f"h{i + 1}"))
    return operators


def fan(size):
    """One blob that every operator reads, and one operator that reads every blob."""
    readers = [create_operator("Negative", "x", f"h{i}") for i in range(size - 1)]
    return [*readers, create_operator("Sum", [op.outputs[0] for op in readers], "y")]


def clashing(size):
    """Each bias keeps a gradient called `h_grad`, so every later write of it is renamed."""
    return [create_operator("Sub", [f"b{i}", "h"], "h") for i in range(size)]


def seconds(operators):
    build = partial(GradientRegistry().backward_pass, operators, list(operators[-1].outputs))
    # timeit switches the garbage collector off, but a user pays for it.
    timer = timeit.Timer(build, setup="gc.enable()", timer=time.process_time)
    return min(timer.repeat(REPEATS, number=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000, 100_000])
    sizes = parser.parse_args().sizes
    print(f"{'graph':10}{'operators':>10}{'seconds':>10}{'µs each':>10}")
    for graph in (chain, in_place, residual, fan, clashing):
        for size in sizes:
            spent = seconds(graph(size))
            print(f"{graph.__name__:10}{size:10,}{spent:10.2f}{spent / size * 1e6:10.0f}")


if __name__ == "__main__":
    main()
