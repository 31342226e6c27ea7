"""Verify JAX gradients in one call, in your own dtype, and find the line that is wrong."""

from typing import TYPE_CHECKING

from jgradcheck._runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from jgradcheck._api import assert_gradients as assert_gradients
    from jgradcheck._api import audit as audit
    from jgradcheck._api import check as check
    from jgradcheck._api import compare as compare
    from jgradcheck._api import explore as explore
    from jgradcheck._classic.check_grads import check_grads as check_grads
    from jgradcheck._classic.check_grads import check_jvp as check_jvp
    from jgradcheck._classic.check_grads import check_vjp as check_vjp
    from jgradcheck._classic.jacobians import compute_gradient as compute_gradient
    from jgradcheck._classic.jacobians import compute_gradient_error as compute_gradient_error
    from jgradcheck._classic.numeric import compute_numeric_gradient as compute_numeric_gradient
    from jgradcheck._report.errors import GradientError as GradientError
    from jgradcheck._report.errors import InconclusiveError as InconclusiveError
    from jgradcheck._report.results import Cause as Cause
    from jgradcheck._report.results import Culprit as Culprit
    from jgradcheck._report.results import Estimator as Estimator
    from jgradcheck._report.results import LeafResult as LeafResult
    from jgradcheck._report.results import Report as Report
    from jgradcheck._report.results import RuleResult as RuleResult
    from jgradcheck._report.results import Search as Search
    from jgradcheck._report.results import Verdict as Verdict
    from jgradcheck._report.results import Witness as Witness
    from jgradcheck._report.witness_file import load_witness as load_witness
    from jgradcheck._rules.custom_grad import fn_with_custom_grad as fn_with_custom_grad
    from jgradcheck._rules.custom_grad import recompute_grad as recompute_grad
    from jgradcheck._rules.reversible import rev_block as rev_block
    from jgradcheck._rules.slices import IndexedSlices as IndexedSlices
    from jgradcheck._rules.slices import densify as densify
    from jgradcheck._rules.transforms import clip_gradient_norms as clip_gradient_norms
    from jgradcheck._rules.transforms import multiply_gradients as multiply_gradients
    from jgradcheck._rules.transforms import transform_gradients as transform_gradients
    from jgradcheck._watch.block import watch as watch

__getattr__, __dir__, __all__ = lazy_exports(
    __name__,
    {
        "._api": ["assert_gradients", "audit", "check", "compare", "explore"],
        "._classic.check_grads": ["check_grads", "check_jvp", "check_vjp"],
        "._classic.jacobians": ["compute_gradient", "compute_gradient_error"],
        "._classic.numeric": ["compute_numeric_gradient"],
        "._report.errors": ["GradientError", "InconclusiveError"],
        "._report.results": [
            "Cause",
            "Culprit",
            "Estimator",
            "LeafResult",
            "Report",
            "RuleResult",
            "Search",
            "Verdict",
            "Witness",
        ],
        "._report.witness_file": ["load_witness"],
        "._rules.custom_grad": ["fn_with_custom_grad", "recompute_grad"],
        "._rules.reversible": ["rev_block"],
        "._rules.slices": ["IndexedSlices", "densify"],
        "._rules.transforms": ["clip_gradient_norms", "multiply_gradients", "transform_gradients"],
        "._watch.block": ["watch"],
    },
)
