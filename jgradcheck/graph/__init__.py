"""Build the backward pass of an operator graph, run it, and inspect the one that JAX builds."""

from typing import TYPE_CHECKING

from jgradcheck._runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from jgradcheck.graph._backward_pass import BackwardPass as BackwardPass
    from jgradcheck.graph._inspect import inspect_backward as inspect_backward
    from jgradcheck.graph._inspection import BackwardOperator as BackwardOperator
    from jgradcheck.graph._inspection import LeafReach as LeafReach
    from jgradcheck.graph._inspection import Reach as Reach
    from jgradcheck.graph._inspection import SavedValue as SavedValue
    from jgradcheck.graph._operator import DeviceOption as DeviceOption
    from jgradcheck.graph._operator import GradientSlice as GradientSlice
    from jgradcheck.graph._operator import Operator as Operator
    from jgradcheck.graph._operator import create_operator as create_operator
    from jgradcheck.graph._registry import GradientRegistry as GradientRegistry

__getattr__, __dir__, __all__ = lazy_exports(
    __name__,
    {
        "._backward_pass": ["BackwardPass"],
        "._inspect": ["inspect_backward"],
        "._inspection": ["BackwardOperator", "LeafReach", "Reach", "SavedValue"],
        "._operator": ["DeviceOption", "GradientSlice", "Operator", "create_operator"],
        "._registry": ["GradientRegistry"],
    },
)
