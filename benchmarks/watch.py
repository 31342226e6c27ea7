"""What recording costs a test suite and a loop of jitted steps, with the checks left out.

    python benchmarks/watch.py [--repeats N] [--package NAME PYTEST_ARGUMENTS...]

Without `--package`, the suite is a small one of its own, in which nearly all the work is calls of
rules: eager, differentiated, and in scanned and jitted training steps. The loop, which is timed
only then, has 10,000 steps of about a millisecond, with donated weights.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

RULES = """
import jax
import jax.numpy as jnp

@jax.custom_vjp
def squash(x):
    return jnp.tanh(x)

squash.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))

@jax.custom_jvp
def softplus(x):
    return jnp.logaddexp(x, 0)

softplus.defjvps(lambda t, _, x: t * jax.nn.sigmoid(x))
"""

TESTS = """
import jax
import jax.numpy as jnp
import pytest
from layers import softplus, squash

def loss(ws, x):
    return jax.lax.scan(lambda x, w: (softplus(squash(x @ w)), None), x, ws)[0].sum()

@pytest.mark.parametrize("width", range(2, 14))
class TestLayers:
    def test_eager(self, width):
        x = jnp.linspace(-1, 1, width)
        for _ in range(300):
            x = softplus(squash(x))

    def test_eager_gradient(self, width):
        x = jnp.linspace(-1, 1, width)
        for _ in range(30):
            x -= jax.grad(lambda x: softplus(squash(x)).sum())(x)

    def test_training(self, width):
        step = jax.jit(lambda ws, x: ws - jax.grad(loss)(ws, x) / 100)
        ws, x = jnp.ones((4, width, width)) / width, jnp.ones(width)
        for _ in range(300):
            ws = step(ws, x)
"""

# A plugin that times the tests alone: the checks are made after its hook.
TIMER = """
import time
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop():
    start = time.process_time()
    yield
    print(f"\\ntests took {time.process_time() - start}")
"""


def run(arguments, folder):
    """The processor's seconds in the tests, the whole run's on the clock, and what it printed."""
    prelude = f"import sys, pytest; sys.path.insert(0, {str(folder)!r}); pytest.main()"
    command = [sys.executable, "-c", prelude, "-q", "-p", "timer", *arguments]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    tally, whole = re.findall(r"^(.*) in ([\d.]+)s", output, re.MULTILINE)[-1]
    table = "".join(
        re.findall(r"\n\d+ custom rules? in .*(?=\n[^\n]* in [\d.]+s)", output, re.DOTALL)
    )
    return float(re.search(r"tests took (.*)", output)[1]), float(whole), f"{tally}{table}"


def time_loop(is_watched, steps=10_000):
    """The seconds on the clock for a training loop, from its second step."""
    import jax
    import jax.numpy as jnp

    import jgradcheck

    @jax.custom_jvp
    def squash(x):
        return jnp.tanh(x)

    squash.defjvps(lambda t, y, _: t * (1 - y * y))

    def step(ws, x):
        grads = jax.grad(lambda ws: jnp.mean(squash(squash(x @ ws[0]) @ ws[1]) ** 2))(ws)
        return [w - g / 100 for w, g in zip(ws, grads, strict=True)]

    step, x = jax.jit(step, donate_argnums=0), jax.random.normal(jax.random.key(0), (160, 256))
    with jgradcheck.watch(__file__, intended=[squash]) if is_watched else nullcontext():
        ws = jax.block_until_ready(step([jnp.eye(256), jnp.eye(256)], x))
        start = time.perf_counter()
        for _ in range(steps):
            ws = step(ws, x)
        jax.block_until_ready(ws)
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--package", nargs=argparse.REMAINDER)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, source in {"layers": RULES, "test_layers": TESTS, "timer": TIMER}.items():
            (folder / f"{file}.py").write_text(source)
        package, *arguments = flags.package or ["layers", str(folder)]
        options = [], [f"--gradcheck-watch={package}"]
        runs = [[run([*arguments, *x], folder) for x in options] for _ in range(flags.repeats)]
    for label, results in zip(("plain", "watched"), zip(*runs, strict=True), strict=True):
        tests, whole, tallies = zip(*results, strict=True)
        tests, whole = statistics.median(tests), statistics.median(whole)
        print(
            f"{label}: tests {tests:.1f} s of processor time, whole run {whole:.1f} s; {tallies[0]}"
        )
    ratio = statistics.median(watched[0] / plain[0] for plain, watched in runs)
    print(f"Recording makes the tests {ratio:.2f} times as long.")
    if not flags.package:
        loops = [(time_loop(False), time_loop(True)) for _ in range(flags.repeats)]
        plain = statistics.median(plain for plain, _ in loops)
        ratio = statistics.median(watched / plain for plain, watched in loops)
        print(f"It makes a loop of 10,000 steps, {plain:.1f} s alone, {ratio:.2f} times as long.")
