"""What `watch(gradients=True)` costs a training run of 200 Adam steps with donated buffers.

    python benchmarks/watch_gradients.py [--repeats N]

The steps are timed from the second, since the first compiles. The checks at the end are timed in a
second watch of the same run, where their programs are compiled already.
"""

import argparse
import statistics
import time
from contextlib import nullcontext
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from models import transformer

import jgradcheck

STEPS = 200
ADAM = optax.adam(1e-4)
CLIPPED = optax.chain(optax.clip_by_global_norm(1.0), ADAM)


def mlp():
    keys = jax.random.split(jax.random.key(0), 4)
    shapes = [(64, 128), (128, 128), (128, 10)]
    params = [jax.random.normal(k, s) / s[0] ** 0.5 for k, s in zip(keys, shapes, strict=False)]
    x = jax.random.normal(keys[3], (32, 64))

    def loss(params):
        return jnp.mean((jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) @ params[2] - 1) ** 2)

    return loss, params


def run(loss, params, optimiser, *, is_watched):
    """The seconds that a step takes, those of the checks, and the last parameters."""

    def update(params, state):
        updates, state = optimiser.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    step, params = jax.jit(update, donate_argnums=(0, 1)), jax.tree.map(jnp.copy, params)
    with jgradcheck.watch(__file__, gradients=True) if is_watched else nullcontext() as watch:
        params, state = jax.block_until_ready(step(params, optimiser.init(params)))
        start = time.perf_counter()
        for _ in range(STEPS - 1):
            params, state = step(params, state)
        jax.block_until_ready(params)
        end = time.perf_counter()
    assert not is_watched or watch.report.ok, watch.report
    return (end - start) / (STEPS - 1), time.perf_counter() - end, params


def measure(name, repeats, *job):
    run(*job, is_watched=True)
    pairs = [[run(*job, is_watched=flag) for flag in (False, True)] for _ in range(repeats)]
    step = statistics.median(plain[0] for plain, _ in pairs)
    slowdown = statistics.median(watched[0] / plain[0] for plain, watched in pairs)
    checks = statistics.median(watched[1] for _, watched in pairs)
    is_same = jax.tree.all(jax.tree.map(jnp.array_equal, pairs[0][0][2], pairs[0][1][2]))
    print(
        f"{name}: a step takes {1000 * step:.3g} ms, and {slowdown:.2f} times that if watched. "
        f"The checks take {checks:.2g} s, or {checks / step:,.0f} steps. Same bits: {is_same}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    with mock.patch("jax.clear_caches"):  # A watch clears them, and compilation is not timed here.
        measure("Small MLP", repeats, *mlp(), ADAM)
        model = transformer(8, 384, 32, vocabulary=2048)
        measure("15M transformer", repeats, *model, ADAM)
        measure("The same with a clipped gradient", repeats, *model, CLIPPED)
