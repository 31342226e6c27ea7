"""Stand-ins for `check_grads`, `check_jvp` and `check_vjp` of `jax.test_util`."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from typing import Any

from jgradcheck._api import check
from jgradcheck._classic.tolerances import Tolerance, Tolerances, require_size
from jgradcheck._options import MODES, Options
from jgradcheck._problem import pose
from jgradcheck._problem.arguments import Arguments
from jgradcheck._problem.sides import Claim
from jgradcheck._problem.supplied import SuppliedJvp, SuppliedVjp
from jgradcheck._report.errors import GradientError
from jgradcheck._report.listeners import publish
from jgradcheck._report.results import Report, Verdict
from jgradcheck._run import report_on
from jgradcheck._runtime.scope import checking

_NO_FORWARD_MODE = "forward-mode autodiff (jvp) to a custom_vjp function"


def check_grads(
    f: Callable[..., Any],
    args: Iterable[Any],
    order: int,
    modes: Iterable[str] | None = None,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
) -> None:
    """Assert that the gradients of `f` are right, with `jax.test_util.check_grads`'s arguments.

    A result that cannot be judged, as at a kink, is a `RuntimeWarning`.

    Args:
        f: The function.
        args: Its positional arguments.
        order: Every order up to this one is checked. As in JAX, the first always is.
        modes: Any of `"fwd"`, `"rev"` and `"lin"`. By default the first two are checked, or
            reverse mode alone if a `custom_vjp` rules out forward mode.
        atol: A wrong gradient whose gap is within it is a `RuntimeWarning`, and not an error. It
            never makes a pass, since it would pass any gradient that is small enough.
        rtol: The relative error to allow. It is not multiplied by any array's size. Either
            tolerance may be a dictionary by dtype, of which the largest among the dtypes of the
            arguments and outputs applies.
        eps: Accepted, with no effect. Many steps are tried.

    Raises:
        GradientError: A gradient is wrong. It is an `AssertionError`.
    """
    __tracebackhide__ = True
    args, allowed = _parsed(f, args, atol, rtol, eps)
    order = max(order, 1) if isinstance(order, Integral) else order
    try:
        report = check(f, *args, order=order, modes=_read_modes(modes), rtol=allowed.rtol)
    except TypeError as error:
        if modes is not None or _NO_FORWARD_MODE not in str(error):
            raise
        report = None
    if report is None:  # Outside the handler, so that an error from here is not chained to it.
        report = check(f, *args, order=order, modes=("rev",), rtol=allowed.rtol)
    _conclude(report, allowed)


def check_jvp(
    f: Callable[..., Any],
    f_jvp: Callable[..., Any],
    args: Iterable[Any],
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
    err_msg: str = "",
) -> None:
    """Assert that `f_jvp(args, tangents)` gives the value of `f` and its derivative, as `jax.jvp`.

    `err_msg` is added to an error. The other arguments and the outcomes are as for `check_grads`.
    """
    __tracebackhide__ = True
    args, allowed = _parsed(f, args, atol, rtol, eps)
    _require_callable("f_jvp", f_jvp)
    report = _check_supplied(f, args, partial(SuppliedJvp, f_jvp), "fwd", allowed.rtol)
    _conclude(report, allowed, err_msg)


def check_vjp(
    f: Callable[..., Any],
    f_vjp: Callable[..., Any],
    args: Iterable[Any],
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
    err_msg: str = "",
) -> None:
    """Assert that `f_vjp(*args)` gives the value of `f` and its pullback, as `jax.vjp` does.

    `err_msg` is added to an error. The other arguments and the outcomes are as for `check_grads`.
    """
    __tracebackhide__ = True
    args, allowed = _parsed(f, args, atol, rtol, eps)
    _require_callable("f_vjp", f_vjp)
    report = _check_supplied(f, args, partial(SuppliedVjp, f_vjp), "rev", allowed.rtol)
    _conclude(report, allowed, err_msg)


def _check_supplied(
    f: Callable[..., Any],
    args: tuple[Any, ...],
    claim: Callable[[Arguments], Claim],
    mode: str,
    rtol: float | None,
) -> Report:
    options = Options(modes=(mode,), rtol=rtol)
    with checking():
        report = report_on(f, pose.supplied(f, args, options, claim), options, "check")
    return publish(report)


def _require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"`{name}` must be a function, not {value!r:.60}.")


def _parsed(
    f: Callable[..., Any], args: Iterable[Any], atol: Tolerance, rtol: Tolerance, eps: float | None
) -> tuple[tuple[Any, ...], Tolerances]:
    _require_callable("f", f)
    if not isinstance(args, Iterable):
        raise TypeError(f"`args` must be a tuple of arguments, such as ({args!r},).")
    if eps is not None:
        require_size("eps", eps)
    args = tuple(args)
    return args, Tolerances(f, args, atol, rtol)


def _conclude(report: Report, allowed: Tolerances, message: str = "") -> None:
    __tracebackhide__ = True
    wrong = [leaf for leaf in report.leaves if leaf.verdict is Verdict.FAIL]
    if not all(map(allowed.excuse, wrong)):
        failure = GradientError(report)
        if message:
            failure.add_note(message)
        raise failure
    if not report.ok:
        excused = f"Only `atol` excuses this. If it is meant, allow it with `rtol`.\n{report}"
        warnings.warn(excused if wrong else str(report), RuntimeWarning, stacklevel=3)


def _read_modes(modes: Iterable[str] | None) -> tuple[str, ...]:
    """As JAX reads them, which looks for each name in `modes` and ignores the rest."""
    if modes is None:
        return ("fwd", "rev")
    given: Any = modes if isinstance(modes, str) or not isinstance(modes, Iterable) else list(modes)
    known = tuple(mode for mode in MODES if isinstance(given, Iterable) and mode in given)
    if not known:
        raise ValueError(f"`modes` must hold some of 'fwd', 'rev' and 'lin', not {modes!r}.")
    if isinstance(given, list) and (unknown := [name for name in given if name not in MODES]):
        warnings.warn(f"{unknown[0]!r} in `modes` is no mode, and is ignored.", stacklevel=3)
    return known
