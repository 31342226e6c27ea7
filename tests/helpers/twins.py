"""Sound functions and their broken twins."""

import jax
import jax.numpy as jnp
import numpy as np


def normal(*shape, dtype=jnp.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.normal(size=shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.normal(size=shape)
    return jax.device_put(np.asarray(values).astype(dtype))


def tampered(op, spoil, argument=-1):
    """`op` behind a rule that passes one argument's true gradient through `spoil`."""

    @jax.custom_vjp
    def suspect(*xs):
        return op(*xs)

    def backward(xs, g):
        gradients = list(jax.vjp(op, *xs)[1](g))
        gradients[argument] = spoil(gradients[argument])
        return tuple(gradients)

    suspect.defvjp(lambda *xs: (op(*xs), xs), backward)
    return suspect


def with_backward(op, backward):
    """`op` behind a rule whose backward pass is `backward(cotangent, *arguments)`."""

    @jax.custom_vjp
    def suspect(*xs):
        return op(*xs)

    suspect.defvjp(lambda *xs: (op(*xs), xs), lambda xs, g: backward(g, *xs))
    return suspect


def scaled(op, factor, argument=-1):
    return tampered(op, lambda gradient: gradient * factor, argument)


def with_slope(op, slope):
    """An elementwise `op` with `slope` as its derivative, in both modes."""

    @jax.custom_jvp
    def suspect(x):
        return op(x)

    suspect.defjvp(lambda xs, ts: (suspect(*xs), slope(*xs) * ts[0]))
    return suspect


def sine(factor=1.0):
    """The sine, with a derivative that is `factor` times the true one."""
    return with_slope(jnp.sin, lambda x: factor * jnp.cos(x))


def on_host(fn, x, *rest):
    """`fn` as a callback with no batching rule, whose result is like `x`."""

    def host(*arrays):
        return np.asarray(fn(*(np.asarray(a, np.float64) for a in arrays))).astype(x.dtype)

    return jax.pure_callback(host, jax.ShapeDtypeStruct(x.shape, x.dtype), x, *rest)


def names(report):
    return {culprit.name for culprit in report.culprits}
