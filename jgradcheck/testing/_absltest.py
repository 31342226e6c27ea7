"""Gradient assertions for absltest."""

from collections.abc import Callable
from typing import Any, Unpack

from absl.testing import parameterized

from jgradcheck._report.results import Report
from jgradcheck.testing._asserter import (
    Asserter,
    AssertionOptions,
    CommonAssertionOptions,
    ExploreAssertionOptions,
)


class GradientTestCase(parameterized.TestCase):
    """An `absltest.TestCase` with gradient assertions, ready for `parameterized`'s decorators.

    Each assertion takes the options of `jgradcheck.assert_gradients`, and returns the report.
    Under pytest, the `--gradcheck-*` options apply.
    """

    # The pytest plugin replaces this on each instance, with the command line's defaults.
    _jgradcheck_asserter = Asserter()

    def assertGradients(
        self, fn: Callable[..., Any], *args: Any, **options: Unpack[AssertionOptions]
    ) -> Report:
        """Assert that the gradients of `fn` at `args` are right."""
        __tracebackhide__ = True
        return self._jgradcheck_asserter(fn, *args, **options)

    def assertMatchesReference(
        self,
        fn: Callable[..., Any],
        reference: Callable[..., Any],
        *args: Any,
        **options: Unpack[CommonAssertionOptions],
    ) -> Report:
        """Assert that `fn` has the values and gradients of `reference` at `args`."""
        __tracebackhide__ = True
        return self._jgradcheck_asserter.compare(fn, reference, *args, **options)

    def assertCustomRules(
        self, fn: Callable[..., Any], *args: Any, **options: Unpack[CommonAssertionOptions]
    ) -> Report:
        """Assert that every custom rule inside `fn` is right at the values that it sees."""
        __tracebackhide__ = True
        return self._jgradcheck_asserter.audit(fn, *args, **options)

    def assertNoWitness(
        self, fn: Callable[..., Any], *args: Any, **options: Unpack[ExploreAssertionOptions]
    ) -> Report:
        """Assert that a search around `args` finds no place where the gradient is wrong."""
        __tracebackhide__ = True
        return self._jgradcheck_asserter.explore(fn, *args, **options)
