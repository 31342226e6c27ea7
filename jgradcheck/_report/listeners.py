"""Lets a test runner see every check that is made, whoever makes it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jgradcheck._report.results import Report

# Not a context variable: a check made in a test's worker thread belongs to that test too.
_listeners: list[Callable[[Report], object]] = []


def publish(report: Report) -> Report:
    """Hand `report` to every listener, and return it. Call this once for each public check."""
    for listener in tuple(_listeners):
        listener(report)
    return report


@contextmanager
def listening() -> Iterator[list[Report]]:
    """A list that collects the reports published inside the block, from any thread."""
    reports: list[Report] = []

    def listener(report: Report) -> None:
        reports.append(report)

    _listeners.append(listener)
    try:
        yield reports
    finally:
        _listeners.remove(listener)
