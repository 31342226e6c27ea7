"""What a report calls the two sides of a check, and what advice it may give.

Usually autodiff is compared with finite differences. But with `grad` the caller supplies the
derivative, and in `compare` a reference takes the place of the truth. A sentence about either side
is therefore written with placeholders, which `Wording.fill` replaces:

| Placeholder | Usually | Otherwise |
|---|---|---|
| `{claim}`, `{Claim}` | autodiff | your gradient, your derivative |
| `{rule}` | the rule | your gradient, your derivative |
| `{function}` | the function | the reference, the surrogate |
| `{truth}` | the true derivative | the reference's derivative, the surrogate's derivative |
"""

from dataclasses import dataclass

from jgradcheck._explain.sentences import MOVE, SENTENCES
from jgradcheck._judge.findings import Doubt, Fault, Finding, Reason
from jgradcheck._problem.problem import Problem
from jgradcheck._problem.supplied import SuppliedJvp
from jgradcheck._report.figures import ratio
from jgradcheck._report.results import Cause

_MOVE_WITHOUT_OPTIONS = "Check at a point a little way off."
_NOTHING_TO_COMPARE = (
    "The reference's value or its own derivative is NaN or infinite here, so there is nothing to "
    "compare with. Check at another point, or use `check`, which needs no reference."
)
_CANCELLATION = (
    "The gap is what rounding does to {claim} here, even in float64: large terms cancel. Rewrite "
    "the function so that they do not, as with `expm1`, `log1p` or a series near the point."
)

# A supplied derivative need not have any rules, and `check_vjp` and `check_jvp` take no options but
# tolerances. These sentences replace the ones in `SENTENCES` that assume otherwise.
_IF_SUPPLIED: dict[Reason, str] = {
    Fault.LOST_IN_DTYPE: "{Claim} is right in float64, but in its own dtype it is off by more than "
    "ordinary rounding. Look for an overflow, an underflow or a stalled sum.",
    Fault.IMPRECISE_RULE: "{Claim} is right in float64, but in its own dtype it is off by {error}, "
    "far more than rounding explains. Look for a narrow accumulator or residual in it.",
    Doubt.SMALL_GAP: "{Claim} is off by {error} of the gradient, which rounded constants might "
    "explain. Use a wider dtype, or set the limit with `rtol`.",
    Doubt.SAMPLER: "The gradient passes through a rejection sampler. It is the distribution's, not "
    "that of one draw, so differences cannot judge it. Pass the draws in as an argument.",
    Doubt.FLAT_IN_DTYPE: "{Claim} is right in float64. But in its own dtype the function is flat "
    "or mostly noise here, and so its gradient is off by {error}. Check away from saturation.",
    Doubt.ROUNDING_UNKNOWN: "{Claim} agrees with differences, but its rounding could not be "
    "measured closely enough. Check it in a wider dtype.",
}


@dataclass(frozen=True)
class Wording:
    """The words for one check.

    Attributes:
        supplied_by: The name of the function that supplied the derivative. Empty for autodiff.
        compared_with: "reference" or "surrogate". Empty if the function is compared with itself.
        takes_options: Whether the call has the options of `check`.
        supplied_as: What the supplied derivative is called.
    """

    supplied_by: str = ""
    compared_with: str = ""
    takes_options: bool = True
    supplied_as: str = "your gradient"

    @staticmethod
    def of(problem: Problem) -> "Wording":
        claim, values = problem.claim, problem.values
        other = "reference" if values.is_linear else "surrogate" if values.is_surrogate else ""
        supplied_as = "your derivative" if isinstance(claim, SuppliedJvp) else "your gradient"
        return Wording(
            claim.author.name if claim.author else "", other, claim.takes_options, supplied_as
        )

    @property
    def advice_to_move(self) -> str:
        """What to try at a point that has no derivative."""
        return MOVE if self.takes_options else _MOVE_WITHOUT_OPTIONS

    def fill(self, sentence: str, **figures: str) -> str:
        """`sentence` with its placeholders replaced. `figures` gives any further ones."""
        claim = self.supplied_as if self.supplied_by else "autodiff"
        other = self.compared_with
        return sentence.format(
            claim=claim,
            Claim=claim.capitalize(),
            rule=claim if self.supplied_by else "the rule",
            function=f"the {other or 'function'}",
            truth=f"the {other}'s derivative" if other else "the true derivative",
            **figures,
        )

    def summary(self, finding: Finding) -> tuple[Cause | None, str]:
        """The cause and the sentence that follow from the judge's reason alone."""
        cause, sentence = SENTENCES.get(finding.reason, (None, ""))
        if self.supplied_by:
            sentence = _IF_SUPPLIED.get(finding.reason, sentence).replace(MOVE, self.advice_to_move)
        if finding.by_cancellation:
            cause, sentence = Cause.LOST_IN_DTYPE, _CANCELLATION
        if self.compared_with == "reference" and finding.reason is Doubt.UNDEFINED:
            sentence = _NOTHING_TO_COMPARE
        return cause, self.fill(sentence, error=ratio(finding.error))
