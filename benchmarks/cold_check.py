"""The cost of a first check, against `check_grads` and one first call of the gradient.

    python benchmarks/cold_check.py [--repeats 5]

Each timing is a fresh process, so that nothing is compiled already.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time

import jax
from jax.test_util import check_grads
from models import tanh_stack, transformer

import jgradcheck


def peer(loss, params):
    with contextlib.suppress(AssertionError):  # Only its time is wanted.
        check_grads(loss, (params,), 1, modes=["rev"])


CONTENDERS = {
    "jgradcheck": jgradcheck.assert_gradients,
    "check_grads": peer,
    "jit(grad)": lambda loss, params: jax.block_until_ready(jax.jit(jax.grad(loss))(params)),
}


def time_here(name):
    loss, params = transformer(layers=4, width=32, tokens=32)
    jax.jit(lambda x: x + 1)(1.0)  # Start the backend.
    start = time.perf_counter()
    CONTENDERS[name](loss, params)
    return time.perf_counter() - start


def time_in_a_fresh_process(name):
    command = [sys.executable, __file__, "--only", name]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def count_compilations():
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))

    def compilations(loss, params):
        events.clear()
        jgradcheck.assert_gradients(loss, params)
        return sum(name.endswith("backend_compile_duration") for name in events)

    for leaves in (4, 100):
        loss, params = tanh_stack(leaves, width=8)
        moved = [w * 1.1 for w in params]
        first, second = compilations(loss, params), compilations(loss, moved)
        print(f"{leaves} leaves: {first} compilations, then {second} at a new point")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=CONTENDERS, help="time one contender in this process")
    flags = parser.parse_args()
    if flags.only:
        print(time_here(flags.only))
        sys.exit()
    rounds = [
        {name: time_in_a_fresh_process(name) for name in CONTENDERS} for _ in range(flags.repeats)
    ]
    median = {name: statistics.median(times[name] for times in rounds) for name in CONTENDERS}
    for name, seconds in median.items():
        print(f"{name:12} {seconds:6.2f} s   ours is {median['jgradcheck'] / seconds:.2f}× that")
    count_compilations()
