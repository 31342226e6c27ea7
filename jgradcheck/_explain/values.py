"""Describe a value that differs from the reference's, or that changes under differentiation."""

from typing import Any

from jgradcheck._explain.wording import Wording
from jgradcheck._judge.evidence import Mismatch
from jgradcheck._judge.findings import Fault, Reason
from jgradcheck._measure.subcheck import Subcheck
from jgradcheck._report.figures import pair
from jgradcheck._runtime.errors import Attempt

_REFERENCE_DIFFERS = (
    "The value of {output} is {found}, but the reference gives {expected}. Gradients are compared "
    "only once the values match."
)
_FORWARD_DIFFERS = (
    "The value of {output} is {found} in {source}, but the function itself gives {expected}. Make "
    "the two compute the same thing."
)


def wrong_value(subcheck: Subcheck, reason: Reason) -> dict[str, Any]:
    """The fields of a result, for `Fault.REFERENCE_DIFFERS` or `Fault.FORWARD_DIFFERS`."""
    of_reference, values = reason is Fault.REFERENCE_DIFFERS, subcheck.values
    mismatch = values.reference_mismatch if of_reference else values.forward_mismatch
    assert mismatch is not None
    numbers = _in_own_dtypes(subcheck, mismatch, of_reference=of_reference)
    found, expected = pair(*numbers)
    author = Wording.of(subcheck.base).supplied_by
    source = f"`{author}`" if author else "the forward rule"
    sentence = _REFERENCE_DIFFERS if of_reference else _FORWARD_DIFFERS
    detail = sentence.format(output=mismatch.output, found=found, expected=expected, source=source)
    return {
        "output": mismatch.output,
        "analytic": numbers[0],
        "numeric": numbers[1],
        "detail": detail,
    }


def _in_own_dtypes(
    subcheck: Subcheck, mismatch: Mismatch, *, of_reference: bool
) -> tuple[float, float]:
    """The two values as the user gets them. If rounding hides their gap, those of float64."""
    own, base, position = subcheck.evaluators.own, subcheck.base, mismatch.position
    if position is not None:
        with Attempt("compute both values in their own dtypes"):
            called = float(own.called_values()[position])
            if of_reference and base.reference:
                with own.scope():
                    found, expected = called, own.outputs.pack(base.reference(*base.xs))[position]
            else:
                found, expected = own.values_with_derivative[position], called
            if 2 * abs(found - expected) > abs(mismatch.found - mismatch.expected):
                return float(found), float(expected)
    return mismatch.found, mismatch.expected
