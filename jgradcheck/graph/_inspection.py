"""The records that describe a backward pass. `_backward_pass.py` adds the ways to print one."""

from dataclasses import dataclass
from enum import StrEnum


class Reach(StrEnum):
    """Whether the gradient gets to a leaf, and if not, why."""

    REACHED = "reached"
    UNUSED = "unused"
    BLOCKED = "blocked"
    NON_DIFFERENTIABLE = "non-differentiable"


@dataclass(frozen=True, kw_only=True)
class LeafReach:
    """How far the gradient gets toward one input array.

    Attributes:
        path: The leaf in the user's names, such as `params['dense']['bias']`.
        reach: `"reached"` if its gradient depends on a cotangent. Else `"unused"` if no
            floating-point output depends on it, `"blocked"` if a `stop_gradient` is in the way, and
            `"non-differentiable"` if something else is: a comparison, rounding, or a custom rule
            that returns no gradient.
        blocked_at: For a blocked leaf, `file:line` of each `stop_gradient` in the way.
        gradient: For a reached leaf, the name of its gradient among the operators' values.
    """

    path: str
    reach: Reach
    blocked_at: tuple[str, ...]
    gradient: str | None


@dataclass(frozen=True, kw_only=True)
class SavedValue:
    """An array that is kept from the forward pass for the backward pass.

    Attributes:
        name: What the operators call it. For a leaf, its path.
        shape: Its shape. What a `scan` saves is stacked over the steps.
        dtype: The name of its dtype.
        nbytes: Its size in bytes.
        origin: The primitive that computed it, or `"argument"` for a leaf, or `"constant"`.
        source: `file:line` of that primitive, if there is one.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    origin: str
    source: str | None


@dataclass(frozen=True, kw_only=True)
class BackwardOperator:
    """One JAX primitive in the backward pass.

    Attributes:
        type: The primitive's name.
        inputs: The names of the values that it reads. A literal is spelled out.
        outputs: The names of the values that it writes.
        source: `file:line` of the forward code that it differentiates; for a custom rule, the call.
        depth: How many loops and branches enclose it. A body follows its loop or branch.
        recomputed: Whether it is forward work that a `jax.checkpoint` does again.
    """

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    source: str | None
    depth: int
    recomputed: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class BackwardPassData:
    """The fields of a `BackwardPass`, which documents them."""

    function: str
    leaves: tuple[LeafReach, ...]
    saved: tuple[SavedValue, ...]
    operators: tuple[BackwardOperator, ...]

    @property
    def saved_bytes(self) -> int:
        """The size of the saved intermediates. Arguments and constants exist anyway."""
        return sum(v.nbytes for v in self.saved if v.origin not in {"argument", "constant"})
