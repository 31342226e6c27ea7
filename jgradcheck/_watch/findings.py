"""What one process found. It is plain data, which a worker of pytest-xdist can send."""

from dataclasses import dataclass

from jgradcheck._report.results import Report, Verdict


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of checking one sample of a rule.

    Attributes:
        signature: The shapes and dtypes of its arrays.
        step: Which execution of the call it is.
        trips: How often a loop ran the call in that run of its program.
        detail: Why it is undecided, or what was left out.
        has_derivative: False at a kink or a jump, and outside the function's domain.
        hit_own_bug: Whether a bug in jgradcheck prevented the check.
        was_non_finite: Whether it is of a gradient that was not finite. No pass outweighs that.
        report: None if no check could be made.
    """

    signature: str
    test: str
    verdict: Verdict
    step: int = 1
    trips: int = 1
    detail: str = ""
    has_derivative: bool = True
    hit_own_bug: bool = False
    was_non_finite: bool = False
    report: Report | None = None


@dataclass(frozen=True, kw_only=True)
class CalledRule:
    """A rule that was called, or a place that took a gradient.

    Attributes:
        derivative: `file:line` of its backward or JVP function, if that is not JAX's. For a
            gradient, the line that takes it.
        test: The test that called it first.
        executions: How often it ran, or a jitted function that holds it.
        declared: The items of the project's settings that stand for it.
        trouble: Why the arguments of some call could not be recorded.
        remarks: Sentences for its row, such as one for each limit that left calls unchecked.
    """

    name: str
    kind: str
    file: str
    line: int
    derivative: str
    call_site: str
    test: str
    calls: int
    executions: int
    declared: tuple[str, ...]
    trouble: str
    remarks: tuple[str, ...]
    outcomes: tuple[Outcome, ...]


@dataclass(frozen=True, kw_only=True)
class Findings:
    """All that one process contributes to the report.

    Attributes:
        files: The source files in which to look for rules.
        touched: The file and first line of each function behind a rule that was called.
        unwatched: The known failures that name a module outside those files.
        trusted: The items of the project's settings that stood for a rule inside some loss.
        lost: A sentence for each bug of ours that may have hidden calls. These prevent a pass.
        notes: Other sentences for the report.
    """

    rules: tuple[CalledRule, ...] = ()
    files: tuple[str, ...] = ()
    touched: tuple[tuple[str, int], ...] = ()
    unwatched: tuple[str, ...] = ()
    trusted: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
