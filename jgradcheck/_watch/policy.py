"""How the verdicts on single calls add up to those of a rule and of a whole watch."""

from collections.abc import Iterable, Sequence

from jgradcheck._judge.verdict import overall
from jgradcheck._report.results import RuleResult, Verdict


def verdict_of_call(checked: Verdict, *, in_doubt: bool) -> Verdict:
    """The verdict on one recorded call, given that of its check.

    Some results depend on what the rule's author intended. For example, a rule that gives no
    derivative for one output is wrong, unless that output is only a solver's iteration count. A
    watch cannot ask, so a call that is `in_doubt` in such a way is inconclusive.
    """
    return Verdict.INCONCLUSIVE if in_doubt else checked


def verdict_of_rule(by_signature: Iterable[Sequence[Verdict]]) -> Verdict:
    """The verdict on a rule, from those on its calls, grouped by their shapes and dtypes.

    The rule fails if any call failed, and passes if every group has a call that passed. An
    inconclusive call therefore does not undo the pass of another call in its own group.
    """
    decided = ([v for v in calls if v is not Verdict.INCONCLUSIVE] for calls in by_signature)
    return overall(map(overall, decided))


def verdict_of_watch(rules: Iterable[RuleResult], *, complete: bool) -> Verdict:
    """The verdict on a whole watch, which is the worst among the rules that were called.

    A rule that is declared as intended counts as a pass. If the findings are not `complete`, for
    example because a test worker died, the watch can fail but cannot pass.
    """
    verdicts = [Verdict.PASS if rule.intended else rule.verdict for rule in rules if rule.calls]
    return overall(verdicts if complete else [*verdicts, Verdict.INCONCLUSIVE])
