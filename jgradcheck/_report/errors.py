"""The errors that an assertion raises."""

import warnings

from jgradcheck._report.results import Report, Verdict


class _ReportError(AssertionError):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class GradientError(_ReportError):
    """A gradient is wrong. `.report` has the evidence."""


class InconclusiveError(_ReportError):
    """A gradient could not be judged at this point. `.report` says why."""


def require_pass(report: Report, *, allow_inconclusive: bool = False) -> Report:
    """Return `report`, or raise the error that its verdict calls for."""
    __tracebackhide__ = True
    if report.verdict is Verdict.FAIL:
        raise GradientError(report)
    if report.verdict is Verdict.INCONCLUSIVE and not allow_inconclusive:
        raise InconclusiveError(report)
    if report.preface:  # A test that passes shows no report.
        warnings.warn(report.preface, stacklevel=3)
    return report
