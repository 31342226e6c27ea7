"""The registry of gradient makers, and the checks on what callers hand it."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, get_args

from jgradcheck.graph._accumulate import Convention
from jgradcheck.graph._build import build
from jgradcheck.graph._makers import BUILT_IN_MAKERS
from jgradcheck.graph._operator import Gradient, Maker, Operator, Seeds, blob_names, is_gradient
from jgradcheck.graph._versions import Versions

AnyMaker = TypeVar("AnyMaker", bound=Maker)


class GradientRegistry:
    """The gradient maker of each operator type. Registries share nothing.

    A new one knows `Add`, `Sum`, `Sub`, `Mul`, `Negative`, `Gather`, `EnsureDense`,
    `ConstantFill`, `StopGradient` and `ZeroGradient`.
    """

    def __init__(self) -> None:
        self._makers = dict(BUILT_IN_MAKERS)

    def register(self, operator_type: str) -> Callable[[AnyMaker], AnyMaker]:
        """A decorator that makes a function the maker for `operator_type`, in place of any other.

        A maker is `(op, g_output) -> (gradient_ops, g_input)`. `g_output` has an entry for each
        output of `op` and `g_input` one for each input: a name, a `GradientSlice` or None.
        `gradient_ops` is a list of operators, one operator or None.
        """
        if not isinstance(operator_type, str):
            raise TypeError(
                f"operator_type must be a name, as in @registry.register('Tanh'), not "
                f"{operator_type!r}."
            )

        def decorator(maker: AnyMaker) -> AnyMaker:
            if not callable(maker):
                raise TypeError(f"The maker for {operator_type} must be a function, not {maker!r}.")
            self._makers[operator_type] = maker
            return maker

        return decorator

    def backward_pass(
        self,
        operators: Iterable[Operator],
        ys: Seeds | list[str],
        *,
        accumulate: Convention = "in-place",
    ) -> tuple[list[Operator], dict[str, Gradient]]:
        """The operators that compute the gradients of a graph. Nothing is run.

        Args:
            operators: The forward operators, in order.
            ys: A dict from each blob to differentiate to its gradient, or to None for ones. A
                list of blobs means None for each.
            accumulate: How the terms of a sum are named. With `"in-place"` the first keeps the
                name of the total; with `"split-all"` every term is renamed.

        Returns:
            The gradient operators, and a dict from each blob that has a gradient to that of its
            earliest version reached.

        Raises:
            RuntimeError: If the graph cannot be differentiated, say because a blob that a
                gradient needs is overwritten.
        """
        seeds = _seeds(ys)
        graph, versions = _graph(operators, seeds, "ys", accumulate)
        built = build(graph, versions, seeds, self._makers, accumulate)
        return built.operators, built.grad_map

    def to_function(
        self,
        operators: Iterable[Operator],
        outputs: str | Sequence[str],
        kernels: Mapping[str, Callable[..., Any]] | None = None,
        *,
        accumulate: Convention = "in-place",
    ) -> Callable[[Mapping[str, Any]], Any]:
        """A JAX function that runs a graph, and whose VJP runs the graph's backward pass.

        `jgradcheck.check` on it verifies the makers and gradient kernels, and names the type of
        the forward operator whose gradient is wrong.

        Args:
            operators: The forward operators, in order.
            outputs: The blob to return, or a list of blobs to return as a dict.
            kernels: For each operator type, forward or gradient, that is not built in:
                `kernel(*inputs, **arguments)`, which returns an array or a tuple of arrays.
            accumulate: As for `backward_pass`.

        Returns:
            A function of one dict, which holds each blob that the graph reads before writing it.
        """
        from jgradcheck.graph._function import graph_function  # Building alone needs no JAX.

        names = blob_names(outputs, "outputs")
        if not names:
            raise ValueError("outputs is empty. Name at least one blob to return.")
        graph, _ = _graph(operators, names, "outputs", accumulate)
        caller = traceback.extract_stack(limit=2)[0]
        selected = outputs if isinstance(outputs, str) else names
        return graph_function(graph, selected, kernels, self._makers, accumulate, caller)


def _seeds(ys: Any) -> Seeds:
    if isinstance(ys, list):
        return dict.fromkeys(blob_names(ys, "ys"))
    if not isinstance(ys, Mapping):
        raise TypeError(
            f"ys must be a list of blobs or a dict from blob to gradient, not {type(ys).__name__}."
        )
    for blob, gradient in ys.items():
        if not isinstance(blob, str) or not (gradient is None or is_gradient(gradient)):
            raise TypeError(
                f"ys must map blob names to a name, a GradientSlice or None, not {blob!r} to "
                f"{gradient!r}."
            )
    return ys


def _graph(
    operators: Any, results: Iterable[str], argument: str, accumulate: Any
) -> tuple[list[Operator], Versions]:
    if accumulate not in get_args(Convention):
        raise ValueError(f"accumulate must be 'in-place' or 'split-all', not {accumulate!r}.")
    if not isinstance(operators, Iterable):
        raise TypeError(f"operators must be a list of Operators, not {type(operators).__name__}.")
    graph = list(operators)
    for position, op in enumerate(graph):
        if not isinstance(op, Operator):
            raise TypeError(f"operators[{position}] is {op!r}. Make it with create_operator.")
    _reject_orphans(graph)
    versions = Versions(graph)
    for blob in results:
        if blob not in versions.final:
            raise ValueError(f'{argument} names "{blob}", which no operator reads or writes.')
    return graph, versions


def _reject_orphans(graph: Sequence[Operator]) -> None:
    read = {blob for op in graph for blob in op.inputs}
    for op in graph:
        if op.type == "StopGradient":
            for blob in op.outputs:
                if blob not in read:
                    raise ValueError(
                        f"The StopGradient output '{blob}' is orphan: no operator reads it, so it "
                        f"stops nothing. Read '{blob}' downstream, or stop the gradient in place."
                    )
