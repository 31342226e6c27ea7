"""The assertions behind the `gradcheck` fixture and `GradientTestCase`."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jgradcheck
from jgradcheck._options import CheckOptions, CommonOptions, ExploreOptions
from jgradcheck._report.errors import require_pass
from jgradcheck._report.results import Report


class CommonAssertionOptions(CommonOptions, total=False):
    allow_inconclusive: bool


class AssertionOptions(CommonAssertionOptions, CheckOptions):
    """The keywords of `jgradcheck.assert_gradients`."""


class ExploreAssertionOptions(CommonAssertionOptions, ExploreOptions):
    """Those of `jgradcheck.explore`, and `allow_inconclusive`."""


class Asserter:
    """Checks that raise unless they pass. A call's own options override `defaults`.

    Each takes the options of `jgradcheck.assert_gradients`, and returns the report.
    """

    def __init__(self, **defaults: Unpack[AssertionOptions]) -> None:
        self._defaults = defaults

    def __repr__(self) -> str:
        return f"<gradcheck{''.join(f' {k}={v!r}' for k, v in self._defaults.items())}>"

    def __call__(
        self, fn: Callable[..., Any], *args: Any, **options: Unpack[AssertionOptions]
    ) -> Report:
        """Assert that the gradients of `fn` at `args` are right."""
        __tracebackhide__ = True
        return self._require(jgradcheck.check, (fn, *args), options)

    def compare(
        self,
        fn: Callable[..., Any],
        reference: Callable[..., Any],
        *args: Any,
        **options: Unpack[CommonAssertionOptions],
    ) -> Report:
        """Assert that `fn` has the values and gradients of `reference` at `args`."""
        __tracebackhide__ = True
        return self._require(jgradcheck.compare, (fn, reference, *args), options)

    def audit(
        self, fn: Callable[..., Any], *args: Any, **options: Unpack[CommonAssertionOptions]
    ) -> Report:
        """Assert that every custom rule inside `fn` is right at the values that it sees."""
        __tracebackhide__ = True
        return self._require(jgradcheck.audit, (fn, *args), options)

    def explore(
        self, fn: Callable[..., Any], *args: Any, **options: Unpack[ExploreAssertionOptions]
    ) -> Report:
        """Assert that a search around `args` finds no place where the gradient is wrong."""
        __tracebackhide__ = True
        return self._require(jgradcheck.explore, (fn, *args), options)

    def _require(
        self, check: Callable[..., Report], args: tuple[Any, ...], options: Mapping[str, Any]
    ) -> Report:
        __tracebackhide__ = True
        merged: dict[str, Any] = {**self._defaults, **options}
        if merged.get("average_over") is not None and "exhaustive" not in options:
            merged.pop("exhaustive", None)  # `--gradcheck-exhaustive` is for the other checks.
        allow_inconclusive = merged.pop("allow_inconclusive", False)
        return require_pass(check(*args, **merged), allow_inconclusive=allow_inconclusive)
