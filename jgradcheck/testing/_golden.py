"""Compare a number with one recorded in the test's source, or record it there."""

import ast
import inspect
import io
import math
import os
import tokenize
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgradcheck.testing._trees import DEFAULT_TOLERANCE, require_tolerances

_UPDATE_VARIABLE = "JGRADCHECK_UPDATE_GOLDENS"


def assert_golden(
    golden: float,
    actual: Any,
    *,
    rtol: float = DEFAULT_TOLERANCE,
    atol: float = DEFAULT_TOLERANCE,
    update: bool | None = None,
) -> None:
    """Assert that `|golden - actual| <= atol + rtol * |actual|`. A NaN never matches.

    Args:
        golden: The recorded value. To be updated, it must be a number written out in the call.
        actual: A real scalar.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        update: Instead of comparing, write `actual` over `golden` in the caller's source file:
            to six decimals, or in full if that would miss the tolerance. None means True when
            the environment has `JGRADCHECK_UPDATE_GOLDENS=1`.

    Raises:
        AssertionError: The values differ, or an update would record a NaN or an infinity.
        ValueError: An update cannot find the number, or one call yields two different values.
    """
    __tracebackhide__ = True
    require_tolerances(rtol, atol)
    golden, value = _real_scalar(golden, "golden"), _real_scalar(actual, "actual")

    def matches(recorded: float) -> bool:
        return bool(np.isclose(recorded, value, rtol=rtol, atol=atol))

    if _update_requested() if update is None else update:
        if not math.isfinite(value):
            raise AssertionError(f"The value is {value}, which cannot be recorded as a golden.")
        text = f"{value:f}" if matches(float(f"{value:f}")) else repr(value)
        caller = inspect.getframeinfo(inspect.currentframe().f_back, context=0)  # type: ignore
        _rewrite(caller, golden, text, matches)
    elif math.isnan(value):
        raise AssertionError(f"The value is NaN, which never matches. The golden is {golden!r}.")
    elif not matches(golden):
        raise AssertionError(
            f"The value is {value:.9g} but the golden is {golden!r}: off by "
            f"{abs(value - golden):.3g} (rtol={rtol}, atol={atol}). If the change is intended, "
            f"run again with {_UPDATE_VARIABLE}=1 to record it."
        )


def _update_requested() -> bool:
    setting = os.environ.get(_UPDATE_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{_UPDATE_VARIABLE} must be 0 or 1, not {setting!r}.")
    return setting == "1"


def _real_scalar(value: Any, name: str) -> float:
    array = np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(f"`{name}` must be a real number, not {value!r}.")
    if array.ndim:
        raise ValueError(
            f"`{name}` must be a scalar, not of shape {array.shape}. For arrays, use "
            "assert_trees_close."
        )
    return float(array)


def _rewrite(
    caller: inspect.Traceback, golden: float, text: str, matches: Callable[[float], bool]
) -> None:
    """Put `text` in place of the caller's golden, and leave every other byte as it is."""
    path, where = Path(caller.filename), f"{caller.filename}:{caller.lineno}"
    if not path.is_file():
        raise ValueError(f"`golden` at {where} is not in a file. Change it to {text} yourself.")
    raw = path.read_bytes()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
    source = raw.decode(encoding)
    literal = _golden_literal(ast.parse(source), caller)
    if literal is None:
        raise ValueError(
            f"`golden` at {where} cannot be updated to {text}. Write it as a plain number in the "
            "call, and give each call a line of its own."
        )
    # The running code still holds the old number, so a new one in the file is this run's.
    if (recorded := ast.literal_eval(literal)) != golden:
        if matches(recorded):
            return
        raise ValueError(
            f"`golden` at {where} was just updated to {recorded}, and now the value is {text}. "
            "Give each case its own call, and fix any random seed."
        )
    lines = source.encode().splitlines(keepends=True)  # The parser counts columns in UTF-8 bytes.
    line = lines[literal.lineno - 1]
    lines[literal.lineno - 1] = (
        line[: literal.col_offset] + text.encode() + line[literal.end_col_offset :]
    )
    path.write_bytes(b"".join(lines).decode().encode(encoding))


def _golden_literal(module: ast.Module, caller: inspect.Traceback) -> ast.expr | None:
    """The golden of the call that the caller is making, if it is a number on one line."""
    start = caller.positions and (caller.positions.lineno, caller.positions.col_offset)
    for call in ast.walk(module):
        if isinstance(call, ast.Call) and (call.lineno, call.col_offset) == start:
            named = [keyword.value for keyword in call.keywords if keyword.arg == "golden"]
            match call.args + named:
                case [
                    ast.Constant(int() | float())
                    | ast.UnaryOp(ast.USub() | ast.UAdd(), ast.Constant(int() | float())) as number,
                    *_,
                ] if number.lineno == number.end_lineno:
                    return number
            return None
    return None
