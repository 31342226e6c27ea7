"""A stand-in for `jax.test_util.check_grads`."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgradcheck
from jgradcheck._report.errors import GradientError
from jgradcheck._report.results import Verdict

Tolerance = float | Mapping[Any, float] | None

# `jax.linearize` applies the same rules as `jax.jvp`.
_MODES = {"fwd": "fwd", "lin": "fwd", "rev": "rev"}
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
        order: Every order up to this one is checked.
        modes: Any of `"fwd"`, `"rev"` and `"lin"`, which is checked as `"fwd"`. By default both
            modes are checked, or reverse mode alone if a `custom_vjp` rules out forward mode.
        atol: Accepted, with no effect. The noise that it is there to absorb is measured, and an
            absolute allowance would pass any gradient that is small enough.
        rtol: The relative error to allow, or a dictionary of them by dtype, of which the largest
            among the arguments' dtypes applies. It is not multiplied by any array's size.
        eps: Accepted, with no effect. Many steps are tried.

    Raises:
        GradientError: A gradient is wrong. It is an `AssertionError`.
    """
    __tracebackhide__ = True
    if not isinstance(args, Iterable):
        raise TypeError(f"`args` must be a tuple of arguments, such as ({args!r},).")
    args = tuple(args)
    has_atol = _largest("atol", atol, args) is not None
    if eps is not None:
        _require_size("eps", eps)
    options: dict[str, Any] = {"order": order, "rtol": _largest("rtol", rtol, args)}

    try:
        report = jgradcheck.check(f, *args, modes=_read_modes(modes), **options)
    except TypeError as error:
        if modes is not None or _NO_FORWARD_MODE not in str(error):
            raise
        report = None
    if report is None:  # Outside the handler, so that an error from here is not chained to it.
        report = jgradcheck.check(f, *args, modes=("rev",), **options)

    if report.verdict is Verdict.FAIL:
        failure = GradientError(report)
        if has_atol:
            failure.add_note("`atol` has no effect. Allow an approximate gradient with `rtol`.")
        raise failure
    if report.verdict is Verdict.INCONCLUSIVE:
        warnings.warn(str(report), RuntimeWarning, stacklevel=2)


def _read_modes(modes: Iterable[str] | None) -> tuple[str, ...]:
    if modes is None:
        return ("fwd", "rev")
    names = list(modes) if isinstance(modes, Iterable) and not isinstance(modes, str) else [modes]
    if not names or not all(isinstance(name, str) and name in _MODES for name in names):
        raise ValueError(f"`modes` must hold some of 'fwd', 'rev' and 'lin', not {modes!r}.")
    return tuple(dict.fromkeys(_MODES[str(name)] for name in names))


def _largest(name: str, tolerance: Tolerance, args: tuple[Any, ...]) -> float | None:
    """The largest tolerance that applies to `args`, or None if none allows anything."""
    if tolerance is None:
        return None
    if not isinstance(tolerance, Mapping):
        return _require_size(name, tolerance) or None
    present = {
        jnp.result_type(leaf)
        for leaf in jax.tree.leaves(args)
        if isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex)
    }
    largest = 0.0
    for key, value in tolerance.items():
        try:
            dtype = jnp.dtype(key)
        except TypeError:
            raise TypeError(f"The keys of `{name}` must be dtypes, not {key!r}.") from None
        size = _require_size(f"{name}[{dtype.name}]", value)
        if dtype in present and jnp.issubdtype(dtype, jnp.inexact):
            largest = max(largest, size)
    return largest or None


def _require_size(name: str, value: Any) -> float:
    if not isinstance(value, Real) and getattr(value, "shape", None) != ():
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`{name}` must be finite and not negative; it is {value!r}.")
    return float(value)
