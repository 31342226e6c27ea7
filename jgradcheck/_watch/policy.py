"""How the verdicts on single calls add up to those of a rule and of a whole watch."""

from collections.abc import Iterable, Sequence

from jgradcheck._judge.verdict import overall
from jgradcheck._report.results import RuleResult, Verdict


def of_watched_call(checked: Verdict, *, in_doubt: bool) -> Verdict:
    """A watch cannot ask what an author meant. Where the verdict rests on that, there is none."""
    return Verdict.INCONCLUSIVE if in_doubt else checked


def of_watched_rule(by_signature: Iterable[Sequence[Verdict]]) -> Verdict:
    """Each set of shapes and dtypes needs a pass. One undecided call leaves another's standing."""
    decided = ([v for v in calls if v is not Verdict.INCONCLUSIVE] for calls in by_signature)
    return overall(map(overall, decided))


def of_watch(rules: Iterable[RuleResult], *, complete: bool) -> Verdict:
    """Over the rules that were called. One that is declared to differ is trusted."""
    verdicts = [Verdict.PASS if rule.intended else rule.verdict for rule in rules if rule.calls]
    return overall(verdicts if complete else [*verdicts, Verdict.INCONCLUSIVE])
