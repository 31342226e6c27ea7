"""Gradient checks in pytest and absltest. Importing this package does not import JAX."""

from typing import TYPE_CHECKING

from jgradcheck._runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from jgradcheck.testing._absltest import GradientTestCase as GradientTestCase
    from jgradcheck.testing._golden import assert_golden as assert_golden
    from jgradcheck.testing._run_file import load_reports as load_reports
    from jgradcheck.testing._sweep import sweep as sweep
    from jgradcheck.testing._trees import assert_trees_close as assert_trees_close

__getattr__, __dir__, __all__ = lazy_exports(
    __name__,
    {
        "._absltest": ["GradientTestCase"],
        "._golden": ["assert_golden"],
        "._run_file": ["load_reports"],
        "._sweep": ["sweep"],
        "._trees": ["assert_trees_close"],
    },
)
