"""The command line: `python -m jgradcheck watch script.py`."""

import argparse
import runpy
import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jgradcheck._report.results import Report, Verdict
from jgradcheck._report.witness_file import save_witness
from jgradcheck._runtime.errors import is_own_bug
from jgradcheck._watch.scope import Scope
from jgradcheck._watch.session import Session
from jgradcheck._watch.settings import Settings
from jgradcheck.testing._run_file import (
    parse_report_path,
    parse_seed,
    require_writable,
    save_reports,
)

# The statuses that a shell gives to a program which these signals end.
_INTERRUPTED, _TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jgradcheck", description="Verify JAX gradients.")
    summary = "run a script, and check each custom rule that it calls"
    watch = parser.add_subparsers(required=True, dest="command").add_parser(
        "watch",
        help=summary,
        description=f"{summary.capitalize()}. The exit status is 1 if one is wrong.",
    )
    watch.add_argument(
        "--package",
        action="append",
        default=[],
        metavar="NAME",
        help="watch this package, and not all code outside installed libraries; may be repeated",
    )
    watch.add_argument(
        "--gradients",
        action="store_true",
        help="also check the gradients that it takes with jax.grad, and explain the first NaN",
    )
    watch.add_argument(
        "--witness",
        type=_witness_path,
        metavar="FILE",
        help="with --gradients, save the arguments of the step that went wrong to FILE.npz",
    )
    watch.add_argument("--explore", action="store_true", help="also search around the arguments")
    watch.add_argument("--seed", type=parse_seed, default=0, metavar="N", help="seed of the checks")
    watch.add_argument(
        "--report", type=parse_report_path, metavar="FILE", help="also write FILE.json or FILE.html"
    )
    watch.add_argument("script", type=Path, help="a Python file; what follows it is its own")
    watch.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's arguments")
    return parser


def _witness_path(text: str) -> Path:
    if Path(text).suffix != ".npz":
        raise argparse.ArgumentTypeError(f"{text!r} must end in .npz")
    return Path(text).resolve()  # The script may change the current directory.


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: the script's own if it failed, and else 1 if the watch fails."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    options = parser.parse_args(words)
    script, path = options.script, options.report and options.report.resolve()
    if not script.is_file():
        parser.error(f"There is no file {script} to run.")
    if options.witness and not options.gradients:
        parser.error("--witness needs --gradients beside it.")
    file, folder = script.resolve(), script.resolve().parent
    try:
        scope = Scope.of(options.package, [folder])
        settings = Settings.nearest(folder)
        settings = Settings.nearest(Path.cwd()) if settings == Settings() else settings
        for output in filter(None, [path, options.witness]):
            require_writable(output)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"A file cannot be opened: {error}.")

    session = Session(
        scope, settings, explore=options.explore, seed=options.seed, gradients=options.gradients
    )
    # A job's time limit ends it with SIGTERM, which would otherwise leave no report.
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(_TERMINATED))
    session.start()
    try:
        status = _run(script, options.arguments)
    finally:
        session.stop()
        signal.signal(signal.SIGTERM, earlier)
    findings = session.findings(also=[file])
    report = session.report([findings], lambda test: shlex.join(["jgradcheck", *words]))
    if options.witness:
        report = _with_saved_witnesses(report, options.witness)
    print(f"\n{report}")
    if path:
        save_reports(path, {str(script): [report]}, [])
    return status or int(report.verdict is Verdict.FAIL)


def _with_saved_witnesses(report: Report, path: Path) -> Report:
    """Save each gradient's witness, the worst at `path`, and print the code that loads it."""
    rows, count = list(report.rules), 0
    for k in sorted(range(len(rows)), key=lambda k: rows[k].verdict is not Verdict.FAIL):
        check = rows[k].report
        if rows[k].kind == "grad" and check is not None and check.witness:
            count += 1
            file = path.with_stem(f"{path.stem}-{count}") if count > 1 else path
            saved = replace(check.witness, code=save_witness(file, check.witness))
            rows[k] = replace(rows[k], report=replace(check, witness=saved))
    return replace(report, rules=tuple(rows))


def _run(script: Path, arguments: Sequence[str]) -> int:
    """As `python script.py arguments` would."""
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    try:
        runpy.run_path(str(script.resolve()), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Checking what has run; press Ctrl-C again to stop.", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        # This stands in for Python's own top level. The traceback is printed whoever is at fault,
        # and the rules that the script called until then are still checked.
        traceback.print_exc()
        if is_own_bug(error):
            print("A bug in jgradcheck stopped your script. Please report it.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
