"""The speed of a search: points a second, and its cost in first checks of the same function.

    python benchmarks/explore.py [FOLDER]

FOLDER may hold more cases: modules named `lurking*.py`, which fill the list `LURKERS` of a module
`lurker` with objects whose `build(broken)` gives a function and its arguments.
"""

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

import jgradcheck

POINTS = 2**17


def softplus(tail_slope):
    @jax.custom_jvp
    def softplus(x):
        return jnp.where(x > 20, x, jnp.log1p(jnp.exp(jnp.minimum(x, 20))))

    softplus.defjvps(lambda t, _, x: t * jnp.where(x > 20, tail_slope, jax.nn.sigmoid(x)))
    return softplus


def seconds(call, *args, **options):
    """With nothing compiled."""
    jax.clear_caches()
    start = time.perf_counter()
    result = call(*args, **options)
    return time.perf_counter() - start, result


def cases(folder):
    x = jnp.linspace(-2.0, 2.0, 6)
    if folder is None:
        return [(broken, softplus(0.0 if broken else 1.0), (x,)) for broken in (True, False)]
    sys.path.insert(0, str(folder))
    for path in sorted(folder.glob("lurking*.py")):
        importlib.import_module(path.stem)
    lurkers = importlib.import_module("lurker").LURKERS
    return [(broken, *each.build(broken)) for each in lurkers for broken in (True, False)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    flags = parser.parse_args()
    jgradcheck.explore(jnp.sin, jnp.ones(2), budget=1)  # Start the backend.

    x = jnp.linspace(-2.0, 2.0, 6)
    taken, report = seconds(jgradcheck.explore, softplus(1.0), x, vary="values", budget=POINTS)
    print(f"{report.search.points / taken:,.0f} points a second, with compilation")

    ratios = {True: [], False: []}
    for broken, fn, args in cases(flags.folder):
        first_check, _ = seconds(jgradcheck.check, fn, *args)
        search, _ = seconds(jgradcheck.explore, fn, *args)
        ratios[broken].append(search / first_check)
    groups = {"broken": ratios[True], "sound": ratios[False], "all": ratios[True] + ratios[False]}
    for name, values in groups.items():
        print(f"{name}: a median search costs {statistics.median(values):.1f} first checks")
