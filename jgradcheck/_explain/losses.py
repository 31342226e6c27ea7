"""Explain a gradient whose formula is right, but that is lost to rounding."""

import math
from collections.abc import Iterator

import numpy as np

from jgradcheck._explain import origins, rules
from jgradcheck._judge.thresholds import NOISE_SAFETY_FACTOR
from jgradcheck._measure.judged import Judged
from jgradcheck._measure.rounding import Rounding
from jgradcheck._measure.rules import Inspector
from jgradcheck._numerics.arrays import norm
from jgradcheck._program.analyses.suspects import Suspect, by_definition
from jgradcheck._program.core.walk import union
from jgradcheck._report.figures import off_by, ratio


def of_jax_grad(judged: Judged) -> str:
    """A sentence for a scalar function whose rounding error is another under `jax.grad`.

    The judge's figure is for the check's own cotangent, and rounding depends on the cotangent.
    """
    own, exact = judged.subcheck.evaluators.own, judged.subcheck.evaluators.widened
    if (
        exact is None
        or not own.reverse
        or own.weights.size != 1
        or judged.subcheck.base.claim.author
    ):
        return ""
    real, true = (side.pull(np.ones(1)).gradient(judged.leaf) for side in (own, exact))
    error = norm(real - true) / (norm(true) or math.inf)
    if not math.isfinite(error) or ratio(error) == ratio(judged.finding.error):
        return ""
    return (
        f"That figure is for the check's cotangent of {own.weights.item():g}. With the 1 that "
        f"`jax.grad` uses, it is {ratio(error)}."
    )


def imprecise_rules(judged: Judged, inspector: Inspector) -> Iterator[tuple[Suspect, str]]:
    """The rules to blame for a leaf that fails by its rounding, each with the evidence.

    `inspector` must judge the rounding of the rules that it checks, and not only their formulas.
    """
    subcheck, error = judged.subcheck, judged.finding.error
    evaluators, plain = subcheck.evaluators, subcheck.without_rules
    on_path = [s for s in inspector.outermost if union(s.masks) >> judged.leaf & 1]
    if not on_path or evaluators.widened is None:
        return
    rounding = Rounding(judged.subcheck, evaluators.widened, judged.leaf, lambda _: None)
    loss = off_by(error) if error < math.inf else "not finite"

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
    places = origins.out_of_range(subcheck, [judged.leaf], finite=error < math.inf)
    for suspect, own in origins.in_rules(places, on_path):
        where = origins.within_rule(own[0], suspect)
        yield suspect, f"Its {suspect.kind} rule goes out of range or stalls, {where}."
    if not places:
        for found in rules.innermost(inspector.inspect(on_path)):
            yield found.suspect, rules.evidence(found, inspector)
