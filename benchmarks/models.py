"""The models that the benchmarks check."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def tanh_with_rule(factor):
    """The hyperbolic tangent, whose rule is `1 - factor * y**2`: right for a factor of 1."""

    @jax.custom_vjp
    def activation(x):
        return jnp.tanh(x)

    def forward(x):
        y = jnp.tanh(x)
        return y, y

    activation.defvjp(forward, lambda y, g: (g * (1 - factor * y * y),))
    return activation


def transformer(
    layers,
    width,
    tokens,
    dtype="float32",
    vocabulary=64,
    attention=None,
    activation=jax.nn.gelu,
    abstract=False,
):
    """A causal language model with eight leaves a layer and a tied embedding: `(loss, params)`.

    With `abstract`, the matrices are only shapes, and take no memory.
    """
    rng, heads = np.random.default_rng(0), max(width // 128, 4)

    def matrix(rows, columns):
        if abstract:
            return jax.ShapeDtypeStruct((rows, columns), jnp.dtype(dtype))
        values = rng.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5)
        return jax.device_put(values.astype(jnp.dtype(dtype)))

    def layer():
        gains = {name: jax.device_put(np.ones(width, jnp.dtype(dtype))) for name in ("g1", "g2")}
        square = {name: matrix(width, width) for name in "qkvo"}
        return {**gains, **square, "up": matrix(width, 4 * width), "down": matrix(4 * width, width)}

    params = {"embedding": matrix(vocabulary, width), "layers": [layer() for _ in range(layers)]}
    ids = rng.integers(0, vocabulary, (2, tokens // 2 + 1)).astype(np.int32)

    def norm(h, gain):
        return h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-5) * gain

    def loss(params, ids=ids):
        h = params["embedding"][ids[:, :-1]]
        for p in params["layers"]:
            x = norm(h, p["g1"])
            q, k, v = ((x @ p[name]).reshape(*h.shape[:2], heads, -1) for name in "qkv")
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=attention)
            h = h + mixed.reshape(h.shape) @ p["o"]
            h = h + activation(norm(h, p["g2"]) @ p["up"]) @ p["down"]
        logits = jax.nn.log_softmax((h @ params["embedding"].T).astype(jnp.float32))
        return -jnp.take_along_axis(logits, ids[:, 1:, None], -1).mean()

    return loss, params


def tanh_stack(leaves, width, batch=2, dtype="float32"):
    """A chain of square matrices with small activations: `(loss, params)`."""
    rng = np.random.default_rng(0)
    scale, dtype = np.float32(width**-0.5), jnp.dtype(dtype)
    params = [
        jax.device_put((rng.standard_normal((width, width), np.float32) * scale).astype(dtype))
        for _ in range(leaves)
    ]
    x = rng.standard_normal((batch, width), np.float32).astype(dtype)

    def loss(params):
        h = x
        for w in params:
            h = h + jnp.tanh(h @ w) / 4
        return jnp.mean(h**2)

    return loss, params


def rms_norm(rows, width, *, is_broken, block=8):
    """A bfloat16 RMS norm with a Pallas kernel in each direction: `(fn, args)`.

    The broken backward kernel treats the root mean square as a constant.
    """
    from jax.experimental import pallas as pl

    def unit_and_scale(x_ref):
        x = x_ref[...].astype("float32")
        scale = jax.lax.rsqrt(jnp.mean(x**2, axis=1, keepdims=True) + 1e-6)
        return x * scale, scale

    def forward(x_ref, gain_ref, y_ref):
        y_ref[...] = (unit_and_scale(x_ref)[0] * gain_ref[...]).astype(y_ref.dtype)

    def backward(x_ref, gain_ref, g_ref, dx_ref, dgain_ref):
        (unit, scale), g = unit_and_scale(x_ref), g_ref[...].astype("float32")
        of_unit = g * gain_ref[...]
        if not is_broken:
            of_unit -= unit * jnp.mean(of_unit * unit, axis=1, keepdims=True)
        dx_ref[...] = (scale * of_unit).astype(dx_ref.dtype)
        dgain_ref[...] = jnp.sum(g * unit, axis=0, keepdims=True)

    rng, steps = np.random.default_rng(0), rows // block
    x = jnp.asarray(rng.standard_normal((rows, width)), "bfloat16")
    gain = jnp.asarray(rng.normal(1, 0.1, (1, width)), "bfloat16")
    tile, row = (pl.BlockSpec((n, width), lambda i: (i, 0)) for n in (block, 1))
    same_row = pl.BlockSpec((1, width), lambda i: (0, 0))
    call = partial(pl.pallas_call, grid=(steps,), interpret=True)

    @jax.custom_vjp
    def norm(x, gain):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return call(forward, like, in_specs=[tile, same_row], out_specs=tile)(x, gain)

    def rule(saved, g):
        like = jax.ShapeDtypeStruct(g.shape, g.dtype), jax.ShapeDtypeStruct((steps, width), "f4")
        kernel = call(backward, like, in_specs=[tile, same_row, tile], out_specs=(tile, row))
        dx, dgain = kernel(*saved, g)
        return dx, dgain.sum(axis=0, keepdims=True).astype(g.dtype)

    norm.defvjp(lambda *args: (norm(*args), args), rule)
    return norm, (x, gain)
