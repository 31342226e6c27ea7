"""Time differences in every entry of a float64 tanh MLP, against a Python loop and PyTorch.

    python benchmarks/every_entry.py [--width 128] [--layers 4] [--batch 8]

Every time is the wall-clock time of one cold run, compilation included. The comparison with
PyTorch's slow-mode `gradcheck` is left out unless PyTorch is installed.
"""

import argparse
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck import check, compute_numeric_gradient

DELTA = 1e-4
LOOP_TARGET = 5
TORCH_TARGET = 3


def problem(width, layers, batch):
    """The weights and biases, alternating, and a batch of inputs."""
    rng = np.random.default_rng(0)
    shapes = [(width, width), (width,)] * layers
    params = [rng.normal(size=shape) / np.sqrt(width) for shape in shapes]
    return params, rng.normal(size=(batch, width))


def mlp(params, x, tanh):
    for weights, bias in zip(params[::2], params[1::2], strict=True):
        x = tanh(x @ weights + bias)
    return (x**2).mean()


def loop(loss, params):
    """Two calls of the jitted function for each entry. Only the leaf that moves is sent anew."""
    jitted, on_device = jax.jit(loss), jax.device_put(params)
    gradients = []
    for leaf, original in enumerate(params):
        moved, gradient = original.copy(), np.zeros_like(original)
        point = [*on_device[:leaf], moved, *on_device[leaf + 1 :]]
        for i in range(moved.size):
            moved.flat[i] = original.flat[i] + DELTA
            up = float(jitted(point))
            moved.flat[i] = original.flat[i] - DELTA
            down = float(jitted(point))
            moved.flat[i] = original.flat[i]
            gradient.flat[i] = (up - down) / (2 * DELTA)
        gradients.append(gradient)
    return gradients


def torch_gradcheck(params, x):
    """A call of PyTorch's slow mode, with the import already paid for."""
    import torch

    leaves, inputs = [torch.tensor(p, requires_grad=True) for p in params], torch.tensor(x)
    return lambda: torch.autograd.gradcheck(
        lambda *leaves: mlp(leaves, inputs, torch.tanh), leaves, fast_mode=False
    )


def timed(name, run):
    jax.clear_caches()
    start = time.perf_counter()
    result = run()
    seconds = time.perf_counter() - start
    print(f"{name:<32}{seconds:8.2f} s", flush=True)
    return result, seconds


def print_ratio(ratio, target):
    print(f"{'':<32}{ratio:8.1f} times faster (target {target}: ", end="")
    print("met)" if ratio >= target else "missed)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=8)
    params, x = problem(**vars(parser.parse_args()))
    jax.config.update("jax_enable_x64", True)
    entries = sum(p.size for p in params)
    print(f"{entries:,} entries, JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    jnp.zeros(1).block_until_ready()  # Starting the compiler is no part of any contender.

    def loss(params):
        return mlp(params, x, jnp.tanh)

    expected, theirs = timed("loop over the jitted function", lambda: loop(loss, params))
    found, ours = timed(
        "compute_numeric_gradient", lambda: compute_numeric_gradient(loss, params, delta=DELTA)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10)
    print_ratio(theirs / ours, LOOP_TARGET)

    report, ours = timed("check(exhaustive=True)", lambda: check(loss, params, exhaustive=True))
    assert report.ok, report
    if importlib.util.find_spec("torch") is None:
        print("PyTorch is not installed.")
        return
    _, theirs = timed("PyTorch's slow-mode gradcheck", torch_gradcheck(params, x))
    print_ratio(theirs / ours, TORCH_TARGET)


if __name__ == "__main__":
    main()
