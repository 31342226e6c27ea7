"""Checks that need no step: is the function repeatable, and do its evaluations agree?"""

import numpy as np

from jgradcheck._differences.evaluator import Derived
from jgradcheck._differences.ladder import changes
from jgradcheck._differences.vectors import Layout
from jgradcheck._program.trace import Program
from jgradcheck._study.bench import Bench
from jgradcheck._study.routes import Routes
from jgradcheck._verdict.comparison import norm
from jgradcheck._verdict.tolerance import GREY, SOLVER, agreement, allowance

_REPEATS = 3  # Runs that must agree. A random mask of a few entries may come up twice by chance.


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Entry by entry; zero where both are NaN or the same infinity, infinite where only one is."""
    gap = np.nan_to_num(np.abs(changes(a, b)), nan=np.inf, posinf=np.inf)
    return np.where(np.isnan(a) & np.isnan(b), 0.0, gap)


def close(a: np.ndarray, b: np.ndarray, relative: float) -> bool:
    return norm(distance(a, b)) <= relative * norm(_finite(b))


def same_values(bench: Bench, own: Bench) -> bool:
    """Whether a bench computes what the user's function does, to within ordinary rounding."""
    theirs, ours = bench.plain.values(), own.plain.values()
    relative = agreement(max(path.working for path in own.evaluator.paths))
    return all(close(theirs[s], ours[s], relative) for s in own.evaluator.setting.outputs.spans)


def same_derivative(bench: Bench, own: Bench, leaf: int) -> bool:
    relative = agreement(own.evaluator.paths[leaf].working)
    return close(bench.derivative(leaf), own.derivative(leaf), relative)


def is_repeatable(routes: Routes) -> bool:
    """Whether foreign code gives the same answers twice. A scatter's order of sums may vary."""
    own = routes.own
    paths, first = own.evaluator.paths, own.plain
    if not any(path.foreign for path in paths):
        return True
    relative = agreement(max(path.working for path in paths))

    def results(run: Derived) -> list[np.ndarray]:
        if own.reverse:
            return [run.values(), np.concatenate([run.gradient(i) for i in range(len(paths))])]
        return [run.values(), run.tangent()]

    repeats = (zip(results(own.run()), results(first), strict=True) for _ in range(_REPEATS - 1))
    return all(close(a, b, relative) for pairs in repeats for a, b in pairs)


def traces_alike(routes: Routes) -> bool:
    """Whether a second trace equals the first, as it does without randomness on the host."""
    first = routes.subject.program
    if first is None or not routes.subject.generic:
        return True
    second = Program.trace(routes.subject.fn, routes.subject.xs)
    xs, outputs = routes.subject.xs, routes.subject.outputs
    relative = agreement(max(path.working for path in routes.own.evaluator.paths))
    return close(outputs.pack(first(*xs)), outputs.pack(second(*xs)), relative)


def value_mismatch(
    bench: Bench, found: np.ndarray, expected: np.ndarray, rtol: float | None
) -> tuple[int, float] | None:
    """The output where two evaluations of the value differ most, and by what share; or None."""
    paths, layout = bench.evaluator.paths, bench.evaluator.setting.outputs
    relative = GREY * allowance(max(path.working for path in paths))
    relative = max(relative, SOLVER * any(path.solver for path in paths), rtol or 0.0)
    gap, size = distance(found, expected), _typical(expected, layout)
    if not (gap > relative * size).any():
        return None
    # An output that cancels has no size to go by, but it changes as much when the inputs round.
    step = 2 * max(path.working for path in paths)
    reach = np.zeros_like(gap)
    for point in bench.neighbours(step):
        reach = np.maximum(reach, _finite(bench.run(point).values() - bench.plain.values()))
    excess = gap / (relative * size + _typical(reach, layout) + np.finfo(float).tiny)
    worst = int(np.argmax(excess))
    return (worst, float(gap[worst] / (size[worst] or gap[worst]))) if excess[worst] > 1 else None


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def _typical(values: np.ndarray, layout: Layout) -> np.ndarray:
    """Each entry's size, but no less than the root mean square of its array."""
    sizes = _finite(values)
    for span in layout.spans:
        sizes[span] = np.maximum(
            sizes[span], norm(sizes[span]) / max(span.stop - span.start, 1) ** 0.5
        )
    return sizes
