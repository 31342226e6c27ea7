"""Build the backward pass of an operator graph, run it, and inspect the one that JAX builds."""

from typing import TYPE_CHECKING

from jgradcheck._lazy import lazy_exports

if TYPE_CHECKING:
    from jgradcheck.graph._operator import DeviceOption as DeviceOption
    from jgradcheck.graph._operator import GradientSlice as GradientSlice
    from jgradcheck.graph._operator import Operator as Operator
    from jgradcheck.graph._operator import create_operator as create_operator
    from jgradcheck.graph._registry import GradientRegistry as GradientRegistry

__getattr__, __dir__, __all__ = lazy_exports(
    __name__,
    {
        "._operator": ["DeviceOption", "GradientSlice", "Operator", "create_operator"],
        "._registry": ["GradientRegistry"],
    },
)
