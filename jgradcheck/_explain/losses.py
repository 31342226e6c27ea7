"""Which rule or line loses a gradient that is right in exact arithmetic?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from jgradcheck._explain import rules
from jgradcheck._judge.thresholds import MIN_ERROR_OF_LOST_ENTRY, NOISE_SAFETY_FACTOR
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.rounding import Rounding
from jgradcheck._measure.rules import Inspector, by_definition, innermost
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._program.analyses import forensics
from jgradcheck._program.analyses.forensics import Place
from jgradcheck._program.analyses.suspects import Suspect
from jgradcheck._program.core.walk import union
from jgradcheck._report.phrases import ratio


def imprecise_rules(judged: Judged, inspector: Inspector) -> Iterator[tuple[Suspect, str]]:
    """The rules to blame for a leaf that fails by its rounding, each with the evidence."""
    subcheck, error = judged.subcheck, judged.finding.error
    evaluators, plain = subcheck.evaluators, subcheck.without_rules
    on_path = [s for s in inspector.outermost if union(s.masks) >> judged.leaf & 1]
    if not on_path or evaluators.widened is None:
        return
    rounding = Rounding(evaluators, evaluators.widened, judged.leaf, lambda _: None)
    loss = f"off by {ratio(error)}" if error < math.inf else "not finite"

    if (
        plain is not None
        and NOISE_SAFETY_FACTOR * (plain_error := rounding.error_of(plain.own)) < error
    ):
        # A rule is to blame if the loss remains with all the others taken out.
        groups = by_definition([suspect for suspect in on_path if not suspect.irreplaceable])
        for group in groups:
            kept = {suspect.site for suspect in group}
            removed = [s for s in subcheck.removable_rules if kept.isdisjoint([s, *s.ancestors()])]
            alone = subcheck.without(removed) if len(groups) > 1 else evaluators
            if alone is not None and NOISE_SAFETY_FACTOR * rounding.error_of(alone.own) >= error:
                why = (
                    f"With its {group[0].kind} rule the gradient is {loss} in your dtypes. Plain "
                    f"autodiff of the same function is off by {ratio(plain_error)}."
                )
                yield group[0], why
        return

    # The rule cannot be taken out, or plain autodiff loses as much.
    places = out_of_range(subcheck, [judged.leaf], finite=error < math.inf)
    for suspect, *_ in by_definition(on_path):
        if own := _own_places(suspect, places):
            # JAX gives all of a backward function's equations the line of the forward call.
            line = "" if own[0].line == suspect.call else f", on {own[0].line}"
            where = own[0].operation + line
            yield suspect, f"Its {suspect.kind} rule goes out of range or stalls, at {where}."
    if not places:
        options = replace(inspector.options, max_rounding=subcheck.options.max_rounding)
        strict = Inspector(inspector.problem, options, inspector.meter, inspector.decide)
        for found in innermost(strict.inspect(on_path)):
            yield found.suspect, rules.evidence(found, strict)


def _own_places(suspect: Suspect, places: Sequence[Place]) -> list[Place]:
    """Those that lie in the derivative of a rule of the user's or of a library's."""
    if not places or suspect.definition.in_jax:
        return []
    own = {Place.of(site) for site in suspect.derivative_sites()}
    return [place for place in places if place in own]


def out_of_range(subcheck: Subcheck, leaves: Sequence[int], *, finite: bool) -> list[Place]:
    """Where the derivative of `leaves` underflows or stalls, or else stops being finite."""
    own, traces = subcheck.evaluators.own, subcheck.evaluators.traces
    if traces is None or not leaves:
        return []
    count = len(own.outputs.arrays)
    if own.reverse:
        seeds: Sequence = own.cotangents(own.weights)
        outputs = [count + leaf for leaf in leaves]
    else:
        moves = {leaf: own.default_tangent(leaf) for leaf in leaves}
        seeds = own.leaves.with_zeros(moves, [x.dtype for x in own.xs])
        outputs = list(range(count, 2 * count))
    flow = traces.derivative, [*own.xs, *seeds], len(seeds), outputs
    return (
        forensics.lossy_operations(*flow, MIN_ERROR_OF_LOST_ENTRY)
        if finite
        else forensics.nan_origins(*flow)
    )
