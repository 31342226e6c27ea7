"""The part of the pytest plugin that gathers a run's reports for `--gradcheck-report`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

from jgradcheck._report import phrases
from jgradcheck._report.results import Report
from jgradcheck.testing._run_file import save_reports

_ATTRIBUTE = "jgradcheck_reports"


def attach(outcome: pytest.TestReport, reports: Sequence[Report]) -> None:
    """Put `reports` on a test's outcome as text, which pytest-xdist carries out of a worker."""
    setattr(outcome, _ATTRIBUTE, [report.to_json() for report in reports])


def as_argument(config: pytest.Config, path: Path, test: str) -> str:
    """A test's id is relative to the root directory, which need not be where pytest was started."""
    here = config.invocation_params.dir
    shown = path.relative_to(here) if path.is_relative_to(here) else path
    return f"{shown}::{test.partition('::')[2]}"


class ReportCollector:
    """Collects what `attach` stored, and writes it when the run ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reports: dict[str, list[Report]] = {}
        self._missing: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for text in getattr(report, _ATTRIBUTE, ()):
            self.keep(report.nodeid, Report.from_json(text))

    def keep(self, test: str, report: Report) -> None:
        self._reports.setdefault(test, []).append(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        """Called by pytest-xdist with the test that a worker was running when it died."""
        self._missing.append(crashitem)

    def pytest_sessionfinish(self) -> None:
        # Sorted, because workers finish in any order.
        save_reports(self._path, dict(sorted(self._reports.items())), sorted(self._missing))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.write_sep("-", f"gradcheck report: {self._path}")
        for test in sorted(self._missing):
            terminalreporter.write_line(phrases.missing(test))
