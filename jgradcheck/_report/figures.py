"""How a report writes numbers: counts, relative errors, and two values side by side."""

import cmath
import math
from decimal import ROUND_CEILING, Context

from jgradcheck._report.data import Number

# A larger relative error mostly shows how near to zero the true value is, so we do not quote it.
_MAX_QUOTED_ERROR = 10


def count(n: int, one: str, many: str = "") -> str:
    """`n` with its noun: "1 leaf", "2 leaves"."""
    return f"{n:,} {one if n == 1 else many or one + 's'}"


def ratio(value: float) -> str:
    """Format a relative error, as a percentage unless it is very small or very large."""
    if math.isnan(value):
        return "unknown"
    if math.isinf(value):
        return "infinite"
    if 9.99 <= value < 1000:
        return f"{100 * value:.0f}%"
    return f"{100 * value:.3g}%" if 1e-4 <= value < 9.99 else f"{value:.2g}"


def bound(value: float) -> str:
    """Format a sensitivity. It is rounded up, so that it never promises more than was measured."""
    return ratio(float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(f"{value:.12g}")))


def error_of(claimed: Number, true: Number, uncertainty: float, *, is_factor: bool = False) -> str:
    """How far one number is from another, in words. Empty if either is not finite."""
    if is_factor and true and _size(claimed - true) >= _MAX_QUOTED_ERROR * _size(true):
        return f"{_size(claimed) / _size(true):.4g} times too large"
    if not (cmath.isfinite(claimed) and cmath.isfinite(true)):
        return ""
    if true == 0 or _size(true) <= uncertainty:
        return f"{number(claimed, 3)} in place of zero"
    if (error := _size(claimed - true) / _size(true)) < _MAX_QUOTED_ERROR:
        return off_by(error)
    return f"{number(claimed, 3)} in place of {number(true, 3)}"


def _size(value: Number) -> float:
    return math.hypot(value.real, value.imag)  # `abs` raises if a complex number's size overflows.


def off_by(error: float) -> str:
    """A finite relative error in words."""
    return f"off by {ratio(error)}" if error < _MAX_QUOTED_ERROR else "many times too large"


def pair(a: Number, b: Number) -> tuple[str, str]:
    """Format two numbers, with enough digits to tell them apart."""
    digits = digits_that_differ(a, b)
    return number(a, digits), number(b, digits)


def number(value: Number, digits: int) -> str:
    return f"{value + 0.0:.{digits}g}"  # Adding zero drops the sign of -0.0.


def digits_that_differ(a: Number | None, b: Number | None) -> int:
    """Enough significant digits to show two digits of the gap between `a` and `b`."""
    if a is None or b is None or a == b or not cmath.isfinite(a - b):
        return 4
    decades = math.log10(max(abs(a), abs(b))) - math.log10(abs(a - b))
    return min(17, max(4, math.ceil(decades) + 2))
