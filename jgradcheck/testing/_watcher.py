"""The part of the pytest plugin behind `--gradcheck-watch` and `--gradcheck-gradients`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator
from typing import Any

import pytest

from jgradcheck._report import storage, watched
from jgradcheck._report.results import Report, Verdict
from jgradcheck._watch.findings import Findings
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.session import Session
from jgradcheck._watch.settings import Settings
from jgradcheck.testing._collector import ReportCollector, as_argument

_OUTPUT = "jgradcheck_findings"
_CUT_SHORT = (
    pytest.ExitCode.INTERRUPTED,
    pytest.ExitCode.INTERNAL_ERROR,
    pytest.ExitCode.USAGE_ERROR,
)


class Watcher:
    """Records in each process that runs tests, and reports in the one that the user started."""

    def __init__(self, config: pytest.Config, collector: ReportCollector | None) -> None:
        self._config, self._collector = config, collector
        tested = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
        folders = [config.rootpath, *(f for path in tested for f in (path, path.parent))]
        try:
            scope = Scope.of(config.getoption("gradcheck_watch"), folders)
            settings = Settings.nearest(config.rootpath)
        except (OSError, ValueError) as error:
            raise pytest.UsageError(f"--gradcheck-watch: {error}") from None
        explore, seed = config.getoption("gradcheck_explore"), config.getoption("gradcheck_seed")
        gradients = config.getoption("gradcheck_gradients")
        self._session = Session(
            scope, settings, explore=explore, seed=seed or 0, gradients=gradients
        )
        if gradients:
            # Output is not captured at this moment, so this copy of it reaches the terminal later.
            terminal = os.fdopen(os.dup(2), "w", errors="backslashreplace")
            config.add_cleanup(terminal.close)
            self._session.say = lambda text: print(f"\n{text}", file=terminal, flush=True)
        self._found: list[Findings] = []
        self._lost: list[str] = []
        self._report: Report | None = None
        try:
            self._session.start()
        except RuntimeError as error:
            raise pytest.UsageError(f"--gradcheck-watch: {error}") from None
        config.add_cleanup(self._session.stop)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        self._session.test = item.nodeid
        yield
        self._session.test = ""

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        """Called by pytest-xdist when a worker has finished, or has died."""
        if text := getattr(node, "workeroutput", {}).get(_OUTPUT):
            self._found.append(storage.loads_record(text, Findings))
        elif error:
            self._lost.append(f"The worker {node.gateway.id} died, and its rules are missing.")

    @pytest.hookimpl(tryfirst=True)  # Before the report's file is written.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._session.stop()
        is_cut_short = session.exitstatus in _CUT_SHORT
        is_wanted = session.shouldfail or session.shouldstop or self._session.gradients
        if is_cut_short and not is_wanted:
            return
        findings = self._session.findings()
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output[_OUTPUT] = storage.dumps_record(findings)
            return
        self._report = self._session.report([*self._found, findings], self._replay, self._lost)
        if self._collector:
            self._collector.keep(shlex.join(self._flags()), self._report)
        is_wrong = self._report.verdict is Verdict.FAIL
        if is_wrong and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if is_wrong:
            self._add_to_junit_xml(self._report)

    def _add_to_junit_xml(self, report: Report) -> None:
        """As one more failed test. Only that plugin is told, so the tests' own outcomes stand."""
        plugins = self._config.pluginmanager.get_plugins()
        junit: Any = next((x for x in plugins if type(x).__name__ == "LogXML"), None)
        text, name = f"{watched.last_line(report)}\n\n{report}", "gradcheck::watch"
        location = "gradcheck", None, "watch"
        if junit is not None:
            junit.pytest_runtest_logreport(
                pytest.TestReport(name, location, {}, "failed", text, "call")
            )
            junit.pytest_runtest_logreport(
                pytest.TestReport(name, location, {}, "passed", None, "teardown")
            )

    def pytest_unconfigure(self) -> None:
        """After pytest's own last line, which counts only the tests."""
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._report is not None and (line := watched.last_line(self._report)):
            terminal.write_line(line, red=True, bold=True)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._report is not None:
            is_wrong = self._report.verdict is Verdict.FAIL
            title = "gradcheck watch: FAILED" if is_wrong else "gradcheck watch"
            terminalreporter.write_sep("=", title, red=is_wrong)
            terminalreporter.write_line(str(self._report))

    def _flags(self) -> list[str]:
        flags = [f"--gradcheck-watch={name}" for name in self._session.scope.names]
        return flags + ["--gradcheck-gradients"] * self._session.gradients

    def _replay(self, test: str) -> str:
        config, session = self._config, self._session
        path = config.rootpath / test.partition("::")[0]
        tests = [as_argument(config, path, test)] if test else config.args
        command = ["pytest", *tests, *self._flags()]
        if session.explore:
            command.append("--gradcheck-explore")
        if session.seed:
            command.append(f"--gradcheck-seed={session.seed}")
        return shlex.join(command)
