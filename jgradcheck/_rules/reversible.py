"""Reversible residual layers, whose backward pass rebuilds activations instead of storing them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jgradcheck._program.core.source import Line, labelled
from jgradcheck._program.core.walk import is_float
from jgradcheck._rules.staging import (
    Arrays,
    Gradients,
    Staged,
    as_arrays,
    require_callable,
    stage,
    staged_vjp,
)

Function = Callable[..., Any]
Halves = tuple[jax.Array, jax.Array]


def rev_block(
    x1: ArrayLike,
    x2: ArrayLike,
    f: Function | Sequence[Function],
    g: Function | Sequence[Function],
    num_layers: int = 1,
    f_side_input: Sequence[Any] | None = None,
    g_side_input: Sequence[Any] | None = None,
    is_training: bool = True,
    *,
    f_variables: Any = None,
    g_variables: Any = None,
    inverse: bool = False,
) -> Halves:
    """Apply `y1 = x1 + f(x2)`, then `y2 = x2 + g(y1)`, `num_layers` times, and return `(y1, y2)`.

    The backward pass gets each layer's inputs by subtraction, so rounding grows with depth: keep
    the halves in float32 even if `f` and `g` compute in less. Gradients also reach the side inputs,
    the variables, and any arrays that `f` and `g` close over.

    Args:
        x1: The first half, a floating-point array.
        x2: The second half.
        f: A function, or a list with one for each layer, called as `f([variables,] x[, side])`.
            When neither `f` nor `g` is a list, the layers run as one `jax.lax.scan`.
        g: Likewise.
        num_layers: How many layers to apply.
        f_side_input: A list that, unless it is empty, every layer's `f` receives whole.
        g_side_input: Likewise for `g`.
        is_training: False uses ordinary differentiation, which stores activations and has a
            forward mode.
        f_variables: A pytree whose leaves have a leading axis of `num_layers`. Each layer's `f`
            receives its own slice. It may hold keys for dropout as well as parameters.
        g_variables: Likewise for `g`.
        inverse: Undo the block: take its outputs as `x1` and `x2`, and return its inputs.
    """
    if not isinstance(num_layers, Integral):
        raise TypeError(f"`num_layers` must be an integer that is not traced, not {num_layers!r}.")
    if num_layers < 1:
        raise ValueError(f"`num_layers` must be at least 1, not {num_layers}.")
    halves = (_half(x1, "x1"), _half(x2, "x2"))
    branches = [
        _branch("f", 0, f, f_variables, f_side_input, num_layers),
        _branch("g", 1, g, g_variables, g_side_input, num_layers),
    ]
    block, variables, captured = _staged_block(
        branches, halves, num_layers, scanned=callable(f) and callable(g), inverse=inverse
    )
    if not is_training:
        return block.forward(halves, variables, captured)

    def forward(halves: Halves, variables: list[Arrays], captured: Arrays) -> tuple[Halves, Any]:
        outputs = block.forward(halves, variables, captured)
        return outputs, (outputs, variables, captured)

    # No one function of the user's owns this rule, so it is reported at the line that asks for it.
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    line = Line("rev_block", caller.f_code.co_filename, caller.f_lineno)  # type: ignore[union-attr]
    rule = jax.custom_vjp(labelled(lambda *operands: block.forward(*operands), line))
    rule.defvjp(forward, lambda saved, grads: block.backward(*saved, grads))
    return rule(halves, variables, captured)


@dataclass(frozen=True)
class _Branch:
    """`f` or `g` with what goes with it. Its result is added to the half numbered `target`."""

    name: str
    target: int
    functions: Sequence[Function]
    variables: Any
    side_input: Sequence[Any] | None

    def call(self, layer: int, variables: Any, x: jax.Array, like: jax.Array) -> jax.Array:
        before = () if self.variables is None else (variables,)
        after = (list(self.side_input),) if self.side_input else ()
        result = self.functions[layer](*before, x, *after)
        who, half = f"`{self.name}` of layer {layer}", f"`x{self.target + 1}`"
        if not is_float(result):
            raise TypeError(f"{who} must return one floating-point array, not {result!r}.")
        if result.shape != like.shape:
            raise ValueError(
                f"{who} must return the shape of {half}, {like.shape}, not {result.shape}."
            )
        with jax.numpy_dtype_promotion("standard"):
            if jnp.result_type(result, like.dtype) != like.dtype:
                raise ValueError(
                    f"{who} returns {result.dtype}, which {half} cannot hold in {like.dtype}. "
                    f"Cast the result, or pass {half} as {result.dtype}."
                )
        return result.astype(like.dtype)


@dataclass(frozen=True)
class _Step:
    """Half a layer: `halves[target] += run(variables, the other half)`."""

    run: Staged
    target: int
    slots: tuple[int, ...]  # Where the values that `run` closes over are, among the block's.

    def forward(self, halves: Halves, variables: Arrays, captured: Arrays) -> Halves:
        (change,) = self.run([*variables, halves[1 - self.target]], self._own(captured))
        return _added(halves, self.target, change)

    def backward(
        self, state: tuple[Halves, Halves, Gradients], variables: Arrays, captured: Arrays
    ) -> tuple[tuple[Halves, Halves, Gradients], Gradients]:
        """Move (halves, their gradients, running gradients of `captured`) to before this step."""
        halves, grads, totals = state
        source = 1 - self.target
        (change,), pullback = staged_vjp(
            self.run, [*variables, halves[source]], self._own(captured)
        )
        (*variable_grads, source_grad), captured_grads = pullback([grads[self.target]])
        totals = list(totals)
        for slot, grad in zip(self.slots, captured_grads, strict=True):
            totals[slot] = jax.tree.map(jnp.add, totals[slot], grad)
        state = _added(halves, self.target, -change), _added(grads, source, source_grad), totals
        return state, variable_grads

    def _own(self, captured: Arrays) -> Arrays:
        return [captured[slot] for slot in self.slots]


@dataclass(frozen=True)
class _Block:
    """Steps in order, each with its own list of variables. With `repeats`, they are scanned."""

    steps: Sequence[_Step]
    repeats: int | None
    inverse: bool

    def forward(self, halves: Halves, variables: list[Arrays], captured: Arrays) -> Halves:
        def sweep(halves: Halves, variables: list[Arrays]) -> tuple[Halves, None]:
            for step, own in zip(self.steps, variables, strict=True):
                halves = step.forward(halves, own, captured)
            return halves, None

        return self._repeat(sweep, halves, variables, reverse=self.inverse)[0]

    def backward(
        self, outputs: Halves, variables: list[Arrays], captured: Arrays, grads: Halves
    ) -> tuple[Halves, list[Gradients], Gradients]:
        def sweep(state: Any, variables: list[Arrays]) -> tuple[Any, list[Gradients]]:
            variable_grads = []
            for step, own in zip(self.steps[::-1], variables[::-1], strict=True):
                state, own_grads = step.backward(state, own, captured)
                variable_grads.append(own_grads)
            return state, variable_grads[::-1]

        totals = [jnp.zeros_like(value) if is_float(value) else None for value in captured]
        (_, grads, totals), variable_grads = self._repeat(
            sweep, (outputs, grads, totals), variables, reverse=not self.inverse
        )
        return grads, variable_grads, totals

    def _repeat(self, sweep: Function, state: Any, variables: Any, *, reverse: bool) -> Any:
        if self.repeats is None:
            return sweep(state, variables)
        return jax.lax.scan(sweep, state, variables, length=self.repeats, reverse=reverse)


def _staged_block(
    branches: list[_Branch], halves: Halves, num_layers: int, *, scanned: bool, inverse: bool
) -> tuple[_Block, list[Arrays], Arrays]:
    """The block, each step's variables, and the traced values that any step closes over."""
    steps, variables = [], []
    captured: dict[int, tuple[int, jax.Array]] = {}

    def add_step(branch: _Branch, layer: int) -> None:
        def change(own: Any, x: jax.Array) -> jax.Array:
            result = branch.call(layer, own, x, halves[branch.target])
            return -result if inverse else result

        own = jax.tree.map(lambda stacked: stacked[layer], branch.variables)
        run, used, _ = stage(change, own, halves[1 - branch.target])
        # A value that many layers use gets one slot, and so one running sum of gradients.
        slots = tuple(captured.setdefault(id(value), (len(captured), value))[0] for value in used)
        steps.append(_Step(run, branch.target, slots))
        variables.append(jax.tree.leaves(branch.variables if scanned else own))

    for layer in range(1 if scanned else num_layers):
        for branch in branches:
            add_step(branch, layer)
    if inverse:
        steps.reverse()
        variables.reverse()
    block = _Block(steps, num_layers if scanned else None, inverse)
    return block, variables, [value for _, value in captured.values()]


def _added(halves: Halves, index: int, change: Any) -> Halves:
    return (halves[0] + change, halves[1]) if index == 0 else (halves[0], halves[1] + change)


def _half(value: Any, name: str) -> jax.Array:
    array = as_arrays(value, name)
    if not is_float(array):
        raise TypeError(f"`{name}` must be one floating-point array, not {value!r}.")
    return array.astype(array.dtype)  # No longer weakly typed, so every layer sees one type.


def _branch(
    name: str, target: int, fn: Any, variables: Any, side_input: Any, num_layers: int
) -> _Branch:
    functions = fn if isinstance(fn, list | tuple) else [fn] * num_layers
    if len(functions) != num_layers:
        raise ValueError(
            f"`{name}` lists {len(functions)} functions, but `num_layers` is {num_layers}. "
            "Give one for each layer, or a single function for all."
        )
    for function in functions:
        require_callable(function, name)
    if side_input is not None and not isinstance(side_input, list | tuple):
        raise TypeError(f"`{name}_side_input` must be a list, even for one array.")
    variables = as_arrays(variables, f"{name}_variables")
    for path, leaf in jax.tree.leaves_with_path(variables):
        if leaf.shape[:1] != (num_layers,):
            raise ValueError(
                f"`{name}_variables{jax.tree_util.keystr(path)}` has shape {leaf.shape}. Stack the "
                f"layers' values along a leading axis of length `num_layers`, {num_layers}."
            )
    return _Branch(name, target, functions, variables, side_input)
