"""Gradient checks in pytest and absltest. Importing this package does not import JAX."""

from typing import TYPE_CHECKING

from jgradcheck._lazy import lazy_exports

if TYPE_CHECKING:
    from jgradcheck.testing._golden import assert_golden as assert_golden
    from jgradcheck.testing._trees import assert_trees_close as assert_trees_close

__getattr__, __dir__, __all__ = lazy_exports(
    __name__,
    {
        "._golden": ["assert_golden"],
        "._trees": ["assert_trees_close"],
    },
)
