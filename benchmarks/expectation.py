"""What `average_over` costs, and whether its error bars can be trusted.

    python benchmarks/expectation.py [--seeds N] [FOLDER]

Three unbiased estimators are checked with many seeds. None may fail, and the gap between the two
means, in standard errors, should be a standard normal number. With a FOLDER that holds
`estimators.py` and `pairs.py`, it also times each pair there, with nothing compiled beforehand.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections import Counter
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from scipy import stats

import jgradcheck
from jgradcheck._judge import expectation

REWARDS = jnp.array([1.0, 0.0, 3.0, -1.0, 2.0])


def with_score(log_chance):
    return jnp.exp(log_chance - jax.lax.stop_gradient(log_chance))


def reinforce(logits, key):
    actions = jax.random.categorical(key, logits, shape=(8,))
    return jnp.mean((REWARDS[actions] - 1) * with_score(jax.nn.log_softmax(logits)[actions]))


def path_derivative(guide, key):
    z = guide[0] + jnp.exp(guide[1]) * jax.random.normal(key)
    held = jax.lax.stop_gradient(guide)
    return norm.logpdf(z) + norm.logpdf(1.5, z, 0.6) - norm.logpdf(z, held[0], jnp.exp(held[1]))


def coins(chance, key):
    heads = jax.random.bernoulli(key, chance, (64,))
    return jnp.mean(heads * with_score(jnp.log(jnp.where(heads, chance, 1 - chance))))


def calibrate(fn, x, seeds):
    """The first round's score is used, since later ones depend on when the check stopped."""
    verdicts, scores = Counter(), []
    for seed in range(seeds):
        found = []

        def noting(aligned, *rest, judge=expectation.judge_draws, found=found):
            found.append(aligned.gap.mean / aligned.gap.error)
            return judge(aligned, *rest)

        with mock.patch.object(expectation, "judge_draws", noting):
            report = jgradcheck.check(fn, x, jax.random.key(0), average_over="key", seed=seed)
        verdicts[str(report.verdict)] += 1
        scores.append(found[0])
    print(
        f"{fn.__name__}: {dict(verdicts)}; z has mean {np.mean(scores):.2f}, deviation "
        f"{np.std(scores):.2f} and at most {np.abs(scores).max():.1f}; Kolmogorov-Smirnov p = "
        f"{stats.kstest(scores, 'norm').pvalue:.2f}"
    )


def time_pairs(folder):
    sys.path.insert(0, folder)
    importlib.import_module("estimators")
    seconds, sensitivities = [], []
    for pair in importlib.import_module("pairs").PAIRS:
        for broken in (False, True):
            fn, args, options = pair.build(broken)
            start = time.perf_counter()
            report = jgradcheck.check(fn, *args, **options)
            seconds.append(time.perf_counter() - start)
            sensitivities += [leaf.sensitivity for leaf in report.leaves if report.ok]
    print(
        f"{len(seconds)} checks: a median of {statistics.median(seconds):.1f} s and at most "
        f"{max(seconds):.1f} s. The passes resolve a bias of {max(sensitivities):.1%} or better."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("folder", nargs="?")
    flags = parser.parse_args()
    if flags.folder:
        time_pairs(flags.folder)
    calibrate(reinforce, jnp.array([0.3, -0.2, 0.1, 0.8, -0.5]), flags.seeds)
    calibrate(path_derivative, jnp.array([0.2, -0.2]), flags.seeds)
    calibrate(coins, jnp.float32(0.97), flags.seeds)
