"""The pytest plugin. Every pytest run loads it, so it imports JAX only when a test needs to."""

from __future__ import annotations

import shlex
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from jgradcheck._report.listeners import listening
from jgradcheck._report.results import Report
from jgradcheck.testing._asserter import Asserter
from jgradcheck.testing._collector import ReportCollector, as_argument, attach
from jgradcheck.testing._run_file import parse_report_path, parse_seed, require_writable

# A test's reports since its last outcome (of set-up, a subtest or the call), and those before.
_NEW = pytest.StashKey[list[Report]]()
_EARLIER = pytest.StashKey[list[Report]]()
_MAX_SHOWN = 3


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradcheck", "gradient checks (jgradcheck)")
    group.addoption(
        "--gradcheck-seed",
        type=parse_seed,
        metavar="N",
        help="seed of the checks that do not set their own",
    )
    group.addoption(
        "--gradcheck-exhaustive",
        action="store_true",
        help="check every input entry, except where a check sets exhaustive=False",
    )
    group.addoption(
        "--gradcheck-backend",
        choices=["cpu", "gpu", "tpu"],
        help="fail the run unless JAX runs on this backend",
    )
    group.addoption(
        "--gradcheck-report",
        type=parse_report_path,
        metavar="FILE",
        help="write every check of the run to FILE, which ends in .json or .html",
    )
    group.addoption(
        "--gradcheck-watch",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="check each custom rule of PACKAGE that the tests call; may be repeated",
    )
    group.addoption(
        "--gradcheck-explore",
        action="store_true",
        help="with --gradcheck-watch, also search around the arguments that each rule got",
    )
    group.addoption(
        "--gradcheck-gradients",
        action="store_true",
        help="check the gradients that the tests take with jax.grad, and explain the first NaN",
    )


def pytest_configure(config: pytest.Config) -> None:
    is_watching = config.getoption("gradcheck_watch") or config.getoption("gradcheck_gradients")
    if config.getoption("gradcheck_explore") and not is_watching:
        raise pytest.UsageError("--gradcheck-explore needs --gradcheck-watch=PACKAGE beside it.")
    if _runs_no_tests(config):
        return
    collector = _collector(config)
    if is_watching:
        from jgradcheck.testing._watcher import Watcher

        config.pluginmanager.register(Watcher(config, collector))


def _collector(config: pytest.Config) -> ReportCollector | None:
    path = config.getoption("gradcheck_report")
    is_xdist_worker = hasattr(config, "workerinput")
    if not path or is_xdist_worker:
        return None
    path = config.invocation_params.dir / path
    try:
        require_writable(path)
    except OSError as error:
        raise pytest.UsageError(
            f"argument --gradcheck-report: {path} cannot be written ({error}). "
            "Name a file in a folder that you can write to."
        ) from None
    config.pluginmanager.register(collector := ReportCollector(path))
    return collector


def _runs_no_tests(config: pytest.Config) -> bool:
    flags = "collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"
    return any(config.getoption(flag, False) for flag in flags)


@pytest.fixture
def gradcheck(request: pytest.FixtureRequest) -> Iterator[Asserter]:
    """`gradcheck(fn, *args, **options)` asserts that the gradients of `fn` are right.

    Its methods `compare`, `audit` and `explore` assert likewise.
    """
    case = getattr(request, "param", {})  # Set by `sweep`.
    order = {"order": case["order"]} if "order" in case else {}
    with ExitStack() as stack:
        if case.get("dtype") in ("float64", "complex128"):
            from jgradcheck._runtime.x64 import enable_x64

            stack.enter_context(enable_x64(True))
        yield Asserter(**_defaults(request.config), **order)


# The wrappers are in the older style, which pluggy before 1.1 has too.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    with listening() as reports:
        item.stash[_NEW], item.stash[_EARLIER] = reports, []
        yield
        del item.stash[_NEW], item.stash[_EARLIER]


# First, so that tests which skip themselves without an accelerator cannot hide its absence. Not
# at start-up: test modules may still configure JAX, and xdist's controller must not take a device.
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    wanted = item.config.getoption("gradcheck_backend")
    if wanted and (problem := _backend_problem(wanted)):
        item.session.shouldfail = f"--gradcheck-backend={wanted} is not met"
        pytest.fail(f"--gradcheck-backend={wanted}, but {problem}", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    instance: Any = getattr(item, "instance", None)
    if hasattr(type(instance), "_jgradcheck_asserter"):
        instance._jgradcheck_asserter = Asserter(**_defaults(item.config))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    outcome = (yield).get_result()
    new, earlier = item.stash.get(_NEW, []), item.stash.get(_EARLIER, [])
    if new and item.config.getoption("gradcheck_report"):
        attach(outcome, new)
    # A report from a fixture can explain the failure of a test that made none of its own.
    troubled = [report for report in new or earlier if not report.ok]
    if troubled and outcome.failed and call.excinfo and hasattr(outcome.longrepr, "addsection"):
        text = _explanation(item, troubled, call.excinfo.exconly())
        outcome.longrepr.addsection("gradcheck", text)
    earlier += new
    new.clear()


def _explanation(item: pytest.Item, troubled: list[Report], message: str) -> str:
    """What to add to a failure: the reports that its message lacks, and the replay command."""
    # A bare `assert check(...)` shows the report cut down to one escaped line.
    is_shown = str(troubled[-1]) in message
    texts = [] if is_shown else [str(report) for report in troubled[-_MAX_SHOWN:]]
    return "\n\n".join([*texts, f"Replay: {_replay_command(item)}"])


def _replay_command(item: pytest.Item) -> str:
    command = ["pytest", as_argument(item.config, item.path, item.nodeid)]
    if (seed := item.config.getoption("gradcheck_seed")) is not None:
        command.append(f"--gradcheck-seed={seed}")
    if item.config.getoption("gradcheck_exhaustive"):
        command.append("--gradcheck-exhaustive")
    if backend := item.config.getoption("gradcheck_backend"):
        command.append(f"--gradcheck-backend={backend}")
    return shlex.join(command)


def _defaults(config: pytest.Config) -> dict[str, Any]:
    seed = config.getoption("gradcheck_seed")
    defaults = {} if seed is None else {"seed": seed}
    return defaults | ({"exhaustive": True} if config.getoption("gradcheck_exhaustive") else {})


def _backend_problem(wanted: str) -> str | None:
    import jax

    try:
        found = jax.default_backend()
    except RuntimeError as error:
        return f"JAX could not start: {error}"
    if found == wanted:
        return None
    if wanted == "cpu":
        return f"JAX runs on {found}. Set JAX_PLATFORMS=cpu."
    return (
        f"JAX runs on {found}. Install JAX's {wanted.upper()} build on a machine that has one, "
        "and make sure that JAX_PLATFORMS does not rule it out."
    )
