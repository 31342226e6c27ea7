"""Check a fast implementation against a plain one."""

from dataclasses import replace

from jgradcheck._check import Tally, run, stages
from jgradcheck._options import Options
from jgradcheck._results import leaf_result
from jgradcheck._study import values
from jgradcheck._study.examination import forward_differs
from jgradcheck._subject import Subject


def compare_with_reference(subject: Subject, options: Options) -> Tally:
    """The values must be those of the subject's surrogate, and the derivatives its autodiff's."""
    tally = Tally()
    _, routes = next(stages(subject, options, tally.meter))
    bench = routes.widened or routes.own
    found, expected = bench.evaluator.plain_values(), bench.evaluator.base
    mismatch = values.value_mismatch(bench, found, expected, options.rtol)
    if mismatch is None or not values.is_repeatable(routes):
        return run(replace(subject, linearised=True), options)
    finding = forward_differs(routes, mismatch, found, expected, "but the reference gives")
    tally.leaves += [leaf_result(routes, i, 1, finding) for i in range(len(subject.xs))]
    tally.routes.append(bench.evaluator.route)
    return tally
