"""Which rule loses a gradient's precision? The one that loses it with all the others taken out."""

from collections.abc import Iterator
from dataclasses import replace

from jgradcheck._explain import rules
from jgradcheck._judge import MARGIN
from jgradcheck._measure.precision import Precision
from jgradcheck._measure.rules import Inspector, by_definition, innermost, outermost
from jgradcheck._measure.stage import Judged
from jgradcheck._program.suspects import Suspect
from jgradcheck._program.walk import union
from jgradcheck._report.phrases import ratio


def imprecise_rules(judged: Judged, inspector: Inspector) -> Iterator[tuple[Suspect, str]]:
    """The rules to blame for a leaf that fails by its rounding, each with the evidence."""
    stage, error = judged.stage, judged.decision.finding.error
    routes, plain = stage.routes, stage.plain
    on_path = [s for s in outermost(inspector.rules) if union(s.masks) >> judged.leaf & 1]
    if not on_path or routes.widened is None:
        return
    precision = Precision(routes.own, routes.widened, judged.leaf)
    loss = f"off by {ratio(error)}" if error < float("inf") else "not finite"

    if plain is not None and MARGIN * (plain_error := precision.error_of(plain.own)) < error:
        calls = by_definition([suspect for suspect in on_path if not suspect.opaque])
        for group in calls:
            kept = {suspect.site for suspect in group}
            removed = [s for s in stage.overrides if kept.isdisjoint([s, *s.ancestors()])]
            alone = stage.without(removed) if len(calls) > 1 else routes
            if alone is not None and MARGIN * precision.error_of(alone.own) >= error:
                why = (
                    f"With its {group[0].kind} rule the gradient is {loss} in your dtypes. Plain "
                    f"autodiff of the same function is off by {ratio(plain_error)}."
                )
                yield group[0], why
        return

    # The rule cannot be taken out, or plain autodiff loses as much. It may still fail alone.
    options = replace(inspector.options, max_rounding=stage.options.max_rounding)
    strict = Inspector(inspector.problem, options, inspector.meter, inspector.decide)
    for found in innermost(strict.inspect(on_path)):
        yield found.suspect, rules.culprit(found).why
