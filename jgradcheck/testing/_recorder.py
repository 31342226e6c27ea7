"""The part of the pytest plugin that gathers a run's reports for `--gradcheck-report`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

from jgradcheck._report.results import Report
from jgradcheck.testing._run_file import save_reports

_ATTRIBUTE = "jgradcheck_reports"


def attach(outcome: pytest.TestReport, reports: Sequence[Report]) -> None:
    """Put `reports` on a test's outcome as text, which pytest-xdist carries out of a worker."""
    setattr(outcome, _ATTRIBUTE, [report.to_json() for report in reports])


class Recorder:
    """Collects what `attach` stored, and writes it when the run ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reports: dict[str, list[Report]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for text in getattr(report, _ATTRIBUTE, ()):
            self._reports.setdefault(report.nodeid, []).append(Report.from_json(text))

    def pytest_sessionfinish(self) -> None:
        # Sorted, because workers finish in any order.
        save_reports(self._path, dict(sorted(self._reports.items())))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.write_sep("-", f"gradcheck report: {self._path}")
