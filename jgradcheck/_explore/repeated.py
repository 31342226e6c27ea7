"""The context "repeated": a derivative that is wrong now and then, as it is after a data race.

A check sees a few runs, so it misses a kernel that loses a term in one run out of fifty. Here we
take the same derivative a few hundred times. It has only one true value, so if two runs differ by
more than rounding, one is wrong. No finite differences are needed to tell that.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jgradcheck._explain.rules import named
from jgradcheck._explore.clock import Clock
from jgradcheck._explore.subject import random_like
from jgradcheck._explore.trial import Find, Script, Trial
from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._numerics.arrays import distance, finite_sizes, norm
from jgradcheck._problem.problem import Problem, Traces
from jgradcheck._problem.vectors import to_vector, width
from jgradcheck._program.analyses.suspects import rules_of
from jgradcheck._program.core import primitives, source
from jgradcheck._program.core.features import expanded_sites
from jgradcheck._program.core.trace import seeded
from jgradcheck._program.core.walk import Site
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._report.figures import ratio
from jgradcheck._report.results import Cause, Culprit, LeafResult, Verdict
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.scope import interruptible

# A fault that strikes one run in a hundred shows in this many with a probability of 95%.
RUNS = 300
# The usual result, and the size of its rounding error, are medians over this many runs. A few bad
# runs among them then do no harm.
_SAMPLE = 9
# The rounding error of a sum is about normal. This many times its median size is ten standard
# deviations, which leaves room for the error of that median too.
_MIN_GAP_IN_ROUNDINGS = 16

_DETAIL = (
    "With the same inputs, {} of {} runs gave a derivative that differs from the usual one, by up "
    "to {}. Sums in another order would explain {}. Look for a race, or for memory that is read "
    "before it is written."
)
_WHY = "Its derivative runs a kernel or a callback, and the result is not the same every time."

Run = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def modes_to_repeat(trial: Trial) -> Iterator[tuple[str, Traces]]:
    """The modes whose derivative holds a kernel or a callback. XLA's own operations do not race."""
    problem = trial.problem()
    for mode in trial.options.modes:
        if (traces := problem.traces(mode)) is not None and _opaque_sites(traces):
            yield mode, traces


def repeated_find(
    trial: Trial, mode: str, traces: Traces, clock: Clock, meter: Meter
) -> Find | None:
    """A find if the derivative varies from run to run, while the function's value does not."""
    problem, program = trial.problem(), traces.derivative
    compiled = jax.jit(partial(Interpreter(program.x64), program.jaxpr))

    def run(seeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        clock.require()
        meter.count(1)
        with interruptible():
            return [to_vector(y) for y in compiled([*program.consts, *problem.xs, *seeds])]

    rng, split = np.random.default_rng([trial.options.seed, 14]), len(traces.primal.outputs)
    seeds = [random_like(x, rng) for x in seeded(mode, problem.xs, traces.primal.outputs)]
    usual = [
        np.median(runs, axis=0) for runs in zip(*(run(seeds) for _ in range(_SAMPLE)), strict=True)
    ]
    roundoff = max(flow.working for flow in traces.flows)
    relative = max(same_function_rtol(roundoff), trial.options.rtol or 0.0)
    allowed = np.array([relative * norm(finite_sizes(y)) for y in usual])
    allowed[split:] += _MIN_GAP_IN_ROUNDINGS * _rounding(run, seeds, usual, split, roundoff, rng)

    counts, largest, worst = np.zeros(len(usual), int), np.zeros(len(usual)), list(usual)
    done = 0
    with clock.stage("the remaining repeated runs"):
        while done < RUNS:
            results = run(seeds)
            gaps = np.array([norm(distance(*pair)) for pair in zip(results, usual, strict=True)])
            gaps = np.nan_to_num(gaps, nan=np.inf, posinf=np.inf)
            counts, done = counts + (gaps > allowed), done + 1
            for k in np.flatnonzero(gaps > largest):
                largest[k], worst[k] = gaps[k], results[k]
    # If the values vary too, the function may be drawing random numbers on the host.
    if counts[:split].any() or not counts.any():
        return None

    def leaf(k: int) -> LeafResult:
        size = norm(finite_sizes(usual[k])) or largest[k]
        path, like = _owner(problem, mode, k - split)
        entry = int(np.argmax(distance(worst[k], usual[k]))) // width(like.dtype)
        figures = counts[k], done, ratio(largest[k] / size), ratio(allowed[k] / size)
        return LeafResult(
            path=path,
            order=1,
            mode=mode,
            verdict=Verdict.FAIL,
            error=float(largest[k] / size),
            sensitivity=math.inf,
            cause=Cause.NOT_REPEATABLE,
            detail=_DETAIL.format(*figures),
            shape=like.shape,
            dtype=like.dtype.name,
            index=tuple(map(int, np.unravel_index(entry, like.shape))),
        )

    script = Script(call="explore", keywords=('vary="contexts"',))
    again = replace(trial, context="in repeated runs with the same inputs", script=script)
    leaves = tuple(map(leaf, np.flatnonzero(counts).tolist()))
    return Find(again, "the arguments are ordinary", leaves, _culprits(traces))


def _rounding(
    run: Run,
    seeds: Sequence[np.ndarray],
    usual: Sequence[np.ndarray],
    split: int,
    roundoff: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """For each derivative, how far it moves when every rounding in it falls another way.

    That is what a sum in another order does, and where the terms cancel it can exceed the result. A
    derivative is linear in its seeds. So we multiply those by a factor that is no power of two,
    change their last digits, and divide the result by that factor again.
    """
    gaps = []
    for factor in rng.uniform(0.5, 1, _SAMPLE):
        noises = (1 + 2 * roundoff * rng.uniform(-1, 1, seed.shape) for seed in seeds)
        pairs = zip(seeds, noises, strict=True)
        results = run(
            [np.asarray(seed * (factor * noise)).astype(seed.dtype) for seed, noise in pairs]
        )
        pairs = zip(results[split:], usual[split:], strict=True)
        gaps.append([norm(distance(result / factor, expected)) for result, expected in pairs])
    return np.asarray(np.median(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf), axis=0))


def _owner(problem: Problem, mode: str, k: int) -> tuple[str, Any]:
    """The name and the type of the k-th derivative: a leaf's gradient, or an output's tangent."""
    if mode == "rev":
        return problem.paths[k], problem.xs[k]
    return f"tangent of {problem.outputs.paths[k]}", problem.outputs.arrays[k]


def _opaque_sites(traces: Traces) -> list[Site]:
    sites = expanded_sites(traces.derivative)
    return [site for site in sites if primitives.is_opaque(site.eqn) and site.eqn.outvars]


def _culprits(traces: Traces) -> tuple[Culprit, ...]:
    """The rule that runs the opaque code. If several do, we cannot tell which, and name none."""
    lines = {line for site in _opaque_sites(traces) for line in source.stack(site)}
    custom = [rule for rule in rules_of(traces.primal) if rule.is_custom]
    found = {r.definition: r for r in custom if r.call in lines or len(custom) == 1}
    return tuple(named(rule, _WHY) for rule in found.values()) if len(found) == 1 else ()
