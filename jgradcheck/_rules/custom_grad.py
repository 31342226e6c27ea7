"""Replace a function's backward pass, or run the function again during it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jgradcheck._program.core.source import defined_at, labelled
from jgradcheck._program.core.walk import is_float
from jgradcheck._rules.slices import IndexedSlices, densify
from jgradcheck._rules.staging import (
    Arrays,
    Gradients,
    as_arrays,
    filled,
    floats_only,
    require_callable,
    stage,
    staged_vjp,
)

Function = Callable[..., Any]


def fn_with_custom_grad(grad_fn: Function | None) -> Callable[..., Function]:
    """A decorator, `decorate(fn, variables=None)`, that replaces the backward pass of `fn`.

    The decorated function takes arrays, or pytrees of them, by position and returns what `fn`
    does. `fn` is traced, as under `jax.jit`, and has no forward mode afterwards.

    With a pytree of `variables`, `fn(variables, *inputs)` is called, and whatever else `fn` closes
    over gets no gradient. Without one, the variables are the traced floating-point arrays that
    `fn` closes over. Which those are depends on the enclosing transformations (`jit` traces a mask
    that `grad` alone does not), so that form suits only a `grad_fn` that treats them all alike.

    Args:
        grad_fn: `(inputs, variables, outputs, output_grads) -> (grad_inputs, grad_vars)`. All six
            are flat lists of leaves, and a None in a result stands for zeros. The results are
            final: nothing multiplies them by `output_grads`. If it has a parameter named `vjp`,
            that receives the true pullback, `vjp(output_grads) -> (grad_inputs, grad_vars)`. It
            must not close over traced values. None leaves ordinary differentiation in force.
    """
    if grad_fn is not None:
        require_callable(grad_fn, "grad_fn")

    def decorate(fn: Function, variables: Any = None) -> Function:
        require_callable(fn, "fn")

        def decorated(*inputs: Any) -> Any:
            if grad_fn is None:
                return fn(*inputs) if variables is None else fn(variables, *inputs)
            return _call_with_rule(
                fn, grad_fn, as_arrays(variables, "variables"), as_arrays(inputs, "inputs")
            )

        return _standing_for(fn, decorated, hides_first=variables is not None)

    return decorate


def _call_with_rule(fn: Function, grad_fn: Function, variables: Any, args: tuple[Any, ...]) -> Any:
    explicit = variables is not None
    run, captured, shapes = stage(fn, variables, *args) if explicit else stage(fn, *args)
    # From here on, `constants` are the captured values that grad_fn never sees.
    hoisted = [not explicit and is_float(value) for value in captured]
    leaves = jax.tree.leaves(variables) + [c for c, h in zip(captured, hoisted, strict=True) if h]
    constants = [None if h else c for c, h in zip(captured, hoisted, strict=True)]

    def body(inputs: Arrays, variables: Arrays, constants: list[Any]) -> Arrays:
        if explicit:
            return run(variables + inputs, constants)
        return run(inputs, filled(constants, variables))

    # The rule outlives this trace, so it must not refer to `fn` and the tracers in its closure.
    line = defined_at(fn)
    rule = jax.custom_vjp(labelled(body, line))

    def forward(*operands: Any) -> tuple[Arrays, Any]:
        outputs = rule(*operands)
        return outputs, (*operands, outputs)

    def backward(saved: Any, output_grads: Arrays) -> tuple[Gradients, Gradients, None]:
        inputs, variables, constants, outputs = saved

        def vjp(output_grads: Sequence[jax.Array]) -> tuple[Gradients, Gradients]:
            if not isinstance(output_grads, list | tuple) or len(output_grads) != len(outputs):
                raise ValueError(
                    f"`vjp` takes a list like `output_grads`, of length {len(outputs)}."
                )
            _, pullback = staged_vjp(lambda i, v: body(i, v, constants), inputs, variables)
            return pullback(list(output_grads))

        extra = {"vjp": vjp} if "vjp" in _parameters(grad_fn) else {}
        result = grad_fn(list(inputs), list(variables), list(outputs), list(output_grads), **extra)
        who = f"The `grad_fn` of `{line.name}`"
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise TypeError(f"{who} must return a pair of lists, (grad_inputs, grad_vars).")
        return (
            _conformed(result[0], inputs, who, "grad_inputs", "inputs"),
            _conformed(result[1], variables, who, "grad_vars", "variables"),
            None,
        )

    rule.defvjp(forward, backward)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), rule(jax.tree.leaves(args), leaves, constants)
    )


def _conformed(grads: Any, primals: Arrays, who: str, name: str, primals_name: str) -> Gradients:
    """One of the lists from `grad_fn`, checked against `primals` and cast to their dtypes."""
    if not isinstance(grads, list | tuple):
        raise TypeError(
            f"{who} must return `{name}` as a list, even for one gradient or none, not as "
            f"{type(grads).__name__}."
        )
    if len(grads) != len(primals):
        raise ValueError(
            f"{who} returned {len(grads)} `{name}` for {len(primals)} `{primals_name}`, of shapes "
            f"{[jnp.shape(primal) for primal in primals]}. Return one for each, or None for zeros."
        )
    result: Gradients = []
    for i, (grad, primal) in enumerate(zip(grads, primals, strict=True)):
        if grad is None or not is_float(primal):
            result.append(None)
            continue
        grad = densify(grad, primal) if isinstance(grad, IndexedSlices) else grad
        grad = as_arrays(grad, f"{name}[{i}]")
        if not isinstance(grad, jax.Array):
            raise TypeError(f"{who} must return an array, not a pytree, as `{name}[{i}]`.")
        if grad.shape != jnp.shape(primal):
            raise ValueError(
                f"{who} returned shape {grad.shape} as `{name}[{i}]`. It must have the shape of "
                f"`{primals_name}[{i}]`, {jnp.shape(primal)}."
            )
        if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(primal):
            raise TypeError(
                f"{who} returned a complex `{name}[{i}]`, but `{primals_name}[{i}]` is real. "
                "Take the real part."
            )
        result.append(grad.astype(primal.dtype))
    return result


def recompute_grad(
    fn: Function | None = None, *, use_data_dep: bool | None = None, tupleize_grads: bool = False
) -> Function:
    """`fn`, keeping only its inputs for the backward pass, which runs it again.

    A decorator, with or without arguments. Values and gradients are those of `fn`, including the
    gradients of arrays that it closes over.

    Args:
        fn: A function of arrays, or pytrees of them. If it has a parameter named `is_recomputing`,
            that is False going forward and True on the second run, and there is no forward mode.
            Otherwise this is `jax.checkpoint`.
        use_data_dep: Accepted from TensorFlow code, and without effect: XLA does the scheduling.
        tupleize_grads: Likewise.
    """
    if fn is None:
        return recompute_grad
    require_callable(fn, "fn")

    def decorated(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = as_arrays(args, "args"), as_arrays(kwargs, "kwargs")
        if "is_recomputing" in _parameters(fn):
            return _call_and_recompute(fn, args, kwargs)
        # JAX caches traces by function. A new lambda forces a new trace, which sees the closure as
        # it is now.
        return jax.checkpoint(labelled(lambda a, k: fn(*a, **k), defined_at(fn)))(args, kwargs)

    return _standing_for(fn, decorated, hides_first=False)


def _call_and_recompute(fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves, line = jax.tree.leaves((args, kwargs)), defined_at(fn)
    first, captured, shapes = stage(lambda a, k: fn(*a, **k, is_recomputing=False), args, kwargs)
    if not any(isinstance(value, jax.core.Tracer) for value in leaves + captured):
        # Nothing is being differentiated, so there will be no second run.
        return jax.tree.unflatten(jax.tree.structure(shapes), first(leaves, captured))

    # We trace the second run now. By the time of the backward pass, the tracers in its closure may
    # have expired, or a loop variable may have changed.
    second, used, second_shapes = stage(lambda a, k: fn(*a, **k, is_recomputing=True), args, kwargs)
    slots = {id(value): slot for slot, value in enumerate(captured)}
    ids = [id(value) for value in used]
    if not {id(value) for value in captured if is_float(value)} <= set(ids) <= slots.keys():
        raise ValueError(
            f"`{line.name}` closes over different traced arrays when `is_recomputing` is True. "
            "Use the same ones in both runs, or pass them as arguments."
        )
    if _layout(second_shapes) != _layout(shapes):
        raise ValueError(
            f"`{line.name}` must return the same shapes and dtypes whatever `is_recomputing` is, "
            f"not {shapes} and then {second_shapes}."
        )

    def again(leaves: Arrays, captured: Arrays) -> Arrays:
        return second(leaves, [captured[slots[i]] for i in ids])

    def backward(saved: Any, output_grads: Arrays) -> tuple[Gradients, Gradients]:
        _, pullback = staged_vjp(again, *_held_until(output_grads, saved))
        return pullback(output_grads)

    rule = jax.custom_vjp(labelled(first, line))
    rule.defvjp(lambda *operands: (first(*operands), operands), backward)
    return jax.tree.unflatten(jax.tree.structure(shapes), rule(leaves, captured))


def _held_until(output_grads: Arrays, saved: Any) -> Any:
    """Put `saved` behind a barrier, or XLA would merge the two runs and keep intermediates."""
    held, _ = jax.lax.optimization_barrier((saved, [floats_only(g) for g in output_grads]))
    # Under shard_map the barrier marks a replicated value as varying, which the trace would refuse.
    return jax.tree.map(lambda a, b: a if jax.typeof(a) == jax.typeof(b) else b, held, saved)


def _layout(shapes: Any) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _parameters(fn: Function) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(fn).parameters)
    except ValueError:  # A compiled function may have no signature.
        return {}


def _standing_for(fn: Function, wrapper: Function, *, hides_first: bool) -> Function:
    """`wrapper` under the name of `fn`, with only the parameters that its caller supplies.

    Reports name arguments from the signature, so one that is left in would shift every name.
    """
    parameters = [p for p in _parameters(fn).values() if p.name != "is_recomputing"]
    if hides_first and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    functools.update_wrapper(wrapper, fn, updated=())
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper
