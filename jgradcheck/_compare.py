"""Check a fast implementation against a plain one."""

from dataclasses import replace

from jgradcheck._check import Tally, run, stages
from jgradcheck._options import Options
from jgradcheck._report.results import Cause, LeafResult, Verdict
from jgradcheck._results import leaf_result
from jgradcheck._study import values
from jgradcheck._study.examination import forward_differs
from jgradcheck._study.routes import Routes
from jgradcheck._subject import Subject


def compare_with_reference(subject: Subject, options: Options) -> Tally:
    """The derivatives must be those of the subject's surrogate, and so must the values."""
    assert subject.surrogate is not None
    tally = Tally()
    _, routes = next(stages(subject, options, tally.meter))
    bench = routes.widened or routes.own
    found, expected = bench.evaluator.plain_values(), bench.evaluator.base
    if (mismatch := values.value_mismatch(bench, found, expected, options.rtol)) is not None:
        finding = forward_differs(routes, mismatch, found, expected, "but the reference gives")
        tally.leaves += [leaf_result(routes, i, 1, finding) for i in range(len(subject.xs))]
        tally.routes.append(bench.evaluator.route)
        return tally

    tally = run(subject, options, by_design=False)
    if any(leaf.cause in (Cause.KINK, Cause.JUMP) for leaf in tally.leaves):
        reference = replace(subject, fn=subject.surrogate, surrogate=None)
        pairs = zip(*(stages(s, options, tally.meter) for s in (subject, reference)), strict=True)
        for (order, ours), (_, theirs) in pairs:
            tally.leaves = [_at_a_kink(leaf, order, ours, theirs, tally) for leaf in tally.leaves]
    return tally


def _at_a_kink(
    leaf: LeafResult, order: int, ours: Routes, theirs: Routes, tally: Tally
) -> LeafResult:
    """Where there is no derivative, it is enough to choose the same slope as the reference."""
    here = (leaf.order, leaf.mode) == (order, ours.setting.mode)
    if not here or leaf.cause not in (Cause.KINK, Cause.JUMP):
        return leaf
    index = ours.subject.paths.index(leaf.path)
    a, b = (routes.widened or routes.own for routes in (ours, theirs))
    if not values.same_derivative(a, b, index):
        return leaf
    tally.notes.append("At a kink, the two implementations choose the same slope.")
    error, sensitivity = values.derivative_gap(a, b, index)
    kept = {name: getattr(leaf, name) for name in ("path", "order", "mode", "shape", "dtype")}
    return LeafResult(verdict=Verdict.PASS, error=error, sensitivity=sensitivity, **kept)
