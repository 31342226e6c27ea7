"""The three accelerator trials: verdicts, every-entry differences, and billions of parameters.

    python benchmarks/accelerator.py [--casebook DIRECTORY] [--small]

`--small` shrinks every size, so that the script itself can be tried on a CPU. `--casebook` names a
directory with `score.py` and `score_pairs.py`, which are run as well.
"""

import argparse
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
from every_entry import DELTA, loop, mlp, problem
from models import transformer

import jgradcheck
from jgradcheck._runtime.x64 import enable_x64


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def verdicts(casebook):
    """Sound gradients under the backend's own rounding, and a broken twin of each."""
    on_gpu = jax.default_backend() == "gpu"
    values = jax.random.normal(jax.random.key(0), (4096,))
    bins = jnp.arange(4096) % 7
    programs = {
        "float32 products": transformer(2, 64, 32),
        "scatter": (lambda x: jnp.sum(jnp.zeros(7).at[bins].add(jnp.sin(x)) ** 2), values),
        "cuDNN attention" if on_gpu else "XLA attention": transformer(
            2, 256 if on_gpu else 32, 128, "bfloat16", attention="cudnn" if on_gpu else "xla"
        ),
    }
    for name, (fn, point) in programs.items():

        def broken(point, fn=fn):
            value = fn(point)
            return value + 0.5 * (value - jax.lax.stop_gradient(value))

        found = [jgradcheck.check(f, point).verdict for f in (fn, broken)]
        print(f"{name}: {found[0]} (want pass), broken twin: {found[1]} (want fail)", flush=True)
    scripts = ["score.py", "score_pairs.py supplied"] + ["score.py gpu_kernels"] * on_gpu
    for script in scripts if casebook else ():
        subprocess.run([sys.executable, *script.split()], cwd=casebook, check=False)


def every_entry(width):
    params, x = problem(width, layers=4, batch=8)

    def loss(params):
        return mlp(params, x, jnp.tanh)

    with enable_x64(True):
        theirs = seconds(lambda: loop(loss, params))
        for name, target in [("with compilation", 60), ("once compiled", 1000)]:
            ours = seconds(lambda: jgradcheck.compute_numeric_gradient(loss, params, delta=DELTA))
            print(f"every entry, {name}: {theirs / ours:.1f}× the loop (GPU target {target}×)")


def large(layers, width):
    loss, params = transformer(layers, width, 128, "bfloat16")
    leaves = jax.tree.leaves(params)
    elapsed = seconds(lambda: jgradcheck.assert_gradients(loss, params))
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    print(
        f"{sum(x.size for x in leaves):,} parameters in {len(leaves)} leaves: {elapsed:.1f} s"
        + (f", {peak / 2**30:.1f} GiB" if peak else ""),
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--casebook")
    parser.add_argument("--small", action="store_true")
    flags = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    verdicts(flags.casebook)
    every_entry(16 if flags.small else 128)
    print("GPU targets: a billion parameters in 30 s, and seven billion within 80 GB")
    for layers, width in [(1, 32), (2, 32)] if flags.small else [(20, 2048), (35, 4096)]:
        large(layers, width)
