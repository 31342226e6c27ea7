"""How the verdicts on single calls add up to those of a rule and of a whole watch."""

from collections.abc import Iterable, Sequence

from jgradcheck._judge.verdict import overall
from jgradcheck._report.results import Cause, Report, RuleResult, Verdict

_NO_DERIVATIVE = (Cause.KINK, Cause.JUMP, Cause.UNDEFINED)


def has_derivative(report: Report) -> bool:
    """False at a point where there is no derivative to get wrong. Such a sample is skipped."""
    troubled = [leaf for leaf in report.leaves if leaf.verdict is not Verdict.PASS]
    return report.ok or not all(leaf.cause in _NO_DERIVATIVE for leaf in troubled)


def verdict_of_non_finite() -> Verdict:
    """The verdict on a leaf whose gradient the loss itself made NaN or infinite in a real run.

    A check is inconclusive at a kink or outside the domain, since its caller can choose another
    point. A training run cannot, and no optimiser can use such a gradient.
    """
    return Verdict.FAIL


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


def verdict_of_watch(
    rules: Iterable[RuleResult], *, complete: bool, has_objections: bool
) -> Verdict:
    """The verdict on a whole watch. It fails exactly when the run's exit status is to be 1.

    Otherwise it is the worst among the rules that were called, where one that is intended or that
    fails as is known counts as a pass. If the findings are not `complete`, for example because a
    test worker died, the watch cannot pass.
    """
    if has_objections:
        return Verdict.FAIL
    called = (rule for rule in rules if rule.calls)
    verdicts = [
        Verdict.PASS if r.intended or r.verdict is Verdict.FAIL else r.verdict for r in called
    ]
    return overall(verdicts if complete else [*verdicts, Verdict.INCONCLUSIVE])
