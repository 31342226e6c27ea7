"""Study every leaf of one function in one mode, each on the first evaluator that can decide."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jgradcheck._differences.staged import Staged
from jgradcheck._program.path import FLOAT64
from jgradcheck._report.phrases import ratio
from jgradcheck._report.results import Cause
from jgradcheck._study import values
from jgradcheck._study.bench import Bench
from jgradcheck._study.exhaustive import sweep
from jgradcheck._study.finding import Finding, Outcome
from jgradcheck._study.leaf import study
from jgradcheck._study.routes import Routes
from jgradcheck._study.survival import survival
from jgradcheck._study.view import View
from jgradcheck._verdict.tolerance import RESOLVED, allowance


def examine(
    routes: Routes, leaves: Sequence[int], advance: Callable[[float], None] = lambda share: None
) -> dict[int, Finding]:
    """A finding for each of `leaves`. `advance` is told of progress, in leaves."""
    routes.compile_side_by_side()
    if (common := _without_steps(routes)) is not None:
        return dict.fromkeys(leaves, common)
    findings = {}
    for leaf in leaves:
        if routes.subject.xs[leaf].size == 0 or routes.setting.outputs.size == 0:
            findings[leaf] = Finding(Outcome.AGREES, error=0.0, zero=True)
            advance(1)
            continue
        finding = _decide(routes, leaf)
        if routes.options.exhaustive and finding.outcome is Outcome.AGREES:
            finding = sweep(_view(routes, finding.bench, leaf), finding, advance)
        else:
            advance(1)
        findings[leaf] = finding
    return _in_the_users_dtype(routes, _among_others(routes, findings))


def _view(routes: Routes, bench: Bench | None, leaf: int) -> View:
    assert bench is not None
    return View(bench, leaf, routes.options.rtol)


def _without_steps(routes: Routes) -> Finding | None:
    """The finding for all leaves, if the values alone decide it."""
    unrepeatable = Finding(Outcome.ROUGH, cause=Cause.NOT_REPEATABLE)
    if not values.is_repeatable(routes):
        return unrepeatable
    bench = routes.widened or routes.own
    plain = bench.evaluator.plain_values() if routes.subject.surrogate else bench.evaluator.base
    found = bench.plain.values()
    if (mismatch := values.value_mismatch(bench, found, plain, routes.options.rtol)) is None:
        return None
    if bench is not routes.own and any(path.islands > FLOAT64 for path in bench.evaluator.paths):
        own = routes.own  # Widening around an island can change the meaning.
        if not values.value_mismatch(own, own.plain.values(), own.evaluator.plain_values(), None):
            return None
    if not values.traces_alike(routes):
        return unrepeatable
    versus = "in the forward rule, but the function itself gives"
    return forward_differs(routes, mismatch, found, plain, versus)


def forward_differs(
    routes: Routes,
    mismatch: tuple[int, float],
    found: np.ndarray,
    expected: np.ndarray,
    versus: str,
) -> Finding:
    position, error = mismatch
    output = routes.setting.outputs.name(position)
    facts = {
        "output": output,
        "analytic": float(found[position]),
        "numeric": float(expected[position]),
        "detail": f"The value of {output} is {found[position]:.6g} {versus} "
        f"{expected[position]:.6g}. Make the two compute the same thing.",
    }
    return Finding(Outcome.DISAGREES, error, cause=Cause.FORWARD_DIFFERS, facts=facts)


def _decide(routes: Routes, leaf: int) -> Finding:
    own, widened = routes.own, routes.widened

    def on(bench: Bench) -> Finding:
        return study(_view(routes, bench, leaf))

    def faithful(bench: Bench) -> bool:
        return values.same_values(bench, own) and values.same_derivative(bench, own, leaf)

    def with_exact_constants(bench: Bench) -> Finding:
        finding = on(bench)
        if finding.outcome is Outcome.GREY and path.constants > FLOAT64:
            exact = routes.retraced
            if exact and exact.evaluator.derivative_noise(leaf) <= FLOAT64 and faithful(exact):
                return on(exact)
        return finding

    path = own.evaluator.paths[leaf]
    if routes.traces is None:
        # Code that we cannot trace may hide a cast, so wider inputs can only acquit it.
        finding = on(exact) if (exact := routes.retraced) and faithful(exact) else None
        return finding if finding and finding.outcome is Outcome.AGREES else on(own)
    if widened is None or path.backward_islands > FLOAT64:
        if widened and (opened := routes.unwrapped) and faithful(opened):
            return with_exact_constants(opened)
        exact = None if path.foreign else routes.retraced
        noise = path.backward_islands if widened else path.working
        if exact and exact.evaluator.derivative_noise(leaf) < noise and faithful(exact):
            return on(exact)
        return on(widened if widened and faithful(widened) else own)

    finding = with_exact_constants(widened)
    if finding.bench is not widened:
        return finding
    if finding.outcome is Outcome.AGREES or faithful(widened):
        return finding
    same = values.same_values(widened, own)
    if finding.mismatch and not same:
        # A value that cancels has no size of its own: judge it by how far rounding moves it.
        same = not values.value_mismatch(widened, own.plain.values(), widened.plain.values(), None)
    return _second_opinion(finding, on(own), same)


def _second_opinion(widened: Finding, own: Finding, same_values: bool) -> Finding:
    """Widening may have changed the meaning, as it does for code that rounds on purpose."""
    if own.outcome is Outcome.AGREES:
        would_have_seen = widened.mismatch and 2 * own.sensitivity < widened.error
        return own if would_have_seen or not (same_values or widened.mismatch) else widened
    return own if widened.mismatch and not same_values and not own.mismatch else widened


def _among_others(routes: Routes, findings: dict[int, Finding]) -> dict[int, Finding]:
    """Settle the leaves that can only be judged beside the rest."""
    largest = max((f.signal for f in findings.values()), default=0.0)
    rough = any(f.outcome is Outcome.ROUGH for f in findings.values())
    settled = {}
    for leaf, finding in findings.items():
        if finding.outcome is Outcome.UNRESOLVED:
            # A gradient too small to measure passes if it is negligible beside the other leaves'.
            share = (
                RESOLVED if finding.zero else allowance(routes.own.evaluator.paths[leaf].working)
            )
            if finding.bar + finding.signal <= share * largest or finding.bar == 0:
                finding = replace(finding, outcome=Outcome.AGREES)
        elif finding.cause is Cause.NON_FINITE and rough and not routes.own.reverse:
            # Zero times another leaf's infinite slope has spoilt the tangent.
            finding = Finding(Outcome.ROUGH, cause=Cause.UNDEFINED)
        settled[leaf] = finding
    return settled


def _in_the_users_dtype(routes: Routes, findings: dict[int, Finding]) -> dict[int, Finding]:
    """Ask the second question of the leaves whose mathematics holds in the widened trace."""
    own, widened = routes.own, routes.widened
    if widened is None:
        return findings
    if isinstance(widened.evaluator, Staged) and widened.evaluator.ladder_kernel.vmap_failed:
        routes.notes.append("The function cannot be vmapped, so its steps ran in a loop.")
    largest = max((f.signal for f in findings.values()), default=0.0)
    overflows = (np.isfinite(widened.plain.values()) & ~np.isfinite(own.plain.values())).any()
    results, errors = dict(findings), {}
    for leaf, finding in findings.items():
        exact = own.evaluator.paths[leaf].backward_islands <= FLOAT64
        if finding.outcome not in (Outcome.AGREES, Outcome.GREY) or finding.bench is not widened:
            continue
        if overflows:
            detail = "The value is finite in float64, but not in its own dtype. Rescale the inputs."
            results[leaf] = Finding(Outcome.ROUGH, cause=Cause.UNDEFINED, facts={"detail": detail})
        elif exact:
            results[leaf], errors[leaf] = survival(routes, finding, leaf, largest)
    if any(errors.values()):
        leaf = max(errors, key=errors.__getitem__)
        routes.notes.append(
            f"Rounding in your dtypes moves the gradient of {routes.subject.paths[leaf]} by "
            f"{ratio(errors[leaf])}. The verdict and the sensitivity are those of exact arithmetic."
        )
    return results
