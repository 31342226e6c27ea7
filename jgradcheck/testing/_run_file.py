"""The file of a run's reports, and the options that pytest and the command line share."""

import os
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from pathlib import Path

from jgradcheck._report.html import render_run
from jgradcheck._report.results import Report
from jgradcheck._report.storage import dumps_run, loads_run

FORMATS = {".json": dumps_run, ".html": render_run}


def require_writable(path: Path) -> None:
    """Raise the `OSError` that saving would, and leave the file as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    existed = path.exists()
    path.open("a").close()
    if not existed:
        path.unlink()


def save_reports(
    path: Path, reports: Mapping[str, Sequence[Report]], missing: Sequence[str]
) -> None:
    """Write each test's reports in the format that the suffix of `path` names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(FORMATS[path.suffix](reports, missing), encoding="utf-8")


def load_reports(path: str | os.PathLike[str]) -> dict[str, tuple[Report, ...]]:
    """The reports in a file from `--gradcheck-report=FILE.json`, keyed by pytest's test id."""
    return loads_run(Path(path).read_text(encoding="utf-8"), f"`path` ({path})", Report)


def parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def parse_report_path(text: str) -> Path:
    if Path(text).suffix not in FORMATS:
        raise ArgumentTypeError(f"{text!r} must end in .json or .html")
    return Path(text)
