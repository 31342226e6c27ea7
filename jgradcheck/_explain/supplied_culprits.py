"""Find the line or the function, inside a supplied derivative, that made it wrong."""

import math
from collections.abc import Sequence

from jgradcheck._explain import origins, rules
from jgradcheck._judge.findings import GAPS, Fault
from jgradcheck._measure.judged import Judged
from jgradcheck._program.analyses.training_step import functions_behind
from jgradcheck._report.results import Culprit, Verdict
from jgradcheck._runtime.errors import Attempt

_MAX_FUNCTIONS_NAMED = 3  # More would be a list to search through, and not a culprit.


def find(leaves: Sequence[Judged], wrong: Sequence[Judged]) -> list[Culprit]:
    """The lines or functions behind the `wrong` ones of all the `leaves`, or else the author."""
    subcheck, author = leaves[0].subcheck, leaves[0].subcheck.base.claim.author
    assert author is not None
    broken = [judged.leaf for judged in wrong if math.isinf(judged.finding.error)]
    lost = [judged.leaf for judged in wrong if judged.finding.reason is Fault.LOST_IN_DTYPE]
    found, unexplained = list[Culprit](), {judged.leaf for judged in wrong}
    for some, why in (broken, origins.NAN_ORIGIN), (lost, origins.UNDERFLOW):
        some = [leaf for leaf in some if leaf in unexplained]
        with Attempt("find where a supplied gradient leaves its range", survives_own_bugs=True):
            places = origins.out_of_range(subcheck, some, finite=why is origins.UNDERFLOW)
            if places := [place for place in places if place.line.line]:
                found += [rules.at_line(place, why.format(place.operation)) for place in places]
                unexplained -= set(some)
    if not unexplained:
        return found
    why = "It computes the derivative under test."
    whole = Culprit(name=author.name, file=author.file, line=author.line, call_site=None, why=why)
    formulas = [judged.leaf for judged in wrong if judged.finding.reason in GAPS]
    return found + (_functions(leaves, formulas) or [whole])


def _functions(leaves: Sequence[Judged], wrong: Sequence[int]) -> list[Culprit]:
    """Without a right leaf, every function feeds only wrong ones, and none can be singled out."""
    subcheck, traces = leaves[0].subcheck, leaves[0].subcheck.evaluators.traces
    right = [judged.leaf for judged in leaves if judged.verdict is Verdict.PASS]
    if traces is None or subcheck.mode != "rev" or not (wrong and right):
        return []
    first = len(subcheck.base.outputs.arrays)
    wrong, right = ([first + leaf for leaf in some] for some in (wrong, right))
    stacks = functions_behind(traces.derivative, wrong, right, traces.primal.pruned)
    author = subcheck.base.claim.author
    why = "It feeds every wrong leaf of your gradient, and no right one."
    found = [
        Culprit(
            name=line.named_function,
            file=line.file,
            line=line.line,
            call_site=str(callers[0]) if callers else None,
            why=why,
        )
        for line, *callers in stacks
        if author and line.named_function != author.name
    ]
    return found if len(found) <= _MAX_FUNCTIONS_NAMED else []
