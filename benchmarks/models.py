"""The models that the benchmarks check."""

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
    layers, width, tokens, dtype="float32", vocabulary=64, attention=None, activation=jax.nn.gelu
):
    """A causal language model with eight leaves a layer and a tied embedding: `(loss, params)`."""
    rng, heads = np.random.default_rng(0), max(width // 128, 4)

    def matrix(rows, columns):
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


def tanh_stack(leaves, width, batch=2):
    """A float32 chain of square matrices with small activations: `(loss, params)`."""
    rng = np.random.default_rng(0)
    scale = np.float32(width**-0.5)
    params = [
        jax.device_put(rng.standard_normal((width, width), np.float32) * scale)
        for _ in range(leaves)
    ]
    x = rng.standard_normal((batch, width), np.float32)

    def loss(params):
        h = x
        for w in params:
            h = h + jnp.tanh(h @ w) / 4
        return jnp.mean(h**2)

    return loss, params
