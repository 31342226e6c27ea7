"""Check a Flax transformer in float32, and a hand-written RMSNorm rule in bfloat16.

The rule is checked twice: as it should be, and with a term left out.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jgradcheck


class Transformer(nn.Module):
    width: int = 16
    layers: int = 2
    vocabulary: int = 20

    @nn.compact
    def __call__(self, tokens):
        h, mask = nn.Embed(self.vocabulary, self.width)(tokens), nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            h += nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(h), mask=mask)
            wide = nn.Dense(4 * self.width)(nn.LayerNorm()(h))
            h += nn.Dense(self.width)(nn.gelu(wide))
        return nn.Dense(self.vocabulary)(h)


def loss(params, tokens):
    log_p = nn.log_softmax(Transformer().apply({"params": params}, tokens[:, :-1]))
    return -jnp.take_along_axis(log_p, tokens[:, 1:, None], axis=-1).mean()


def make_rms_norm(*, forget_a_term):
    def parts(x):
        x = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)
        return x * scale, scale

    @jax.custom_vjp
    def rms_norm(x, gain):
        return parts(x)[0].astype(x.dtype) * gain

    def backward(saved, g):
        x, gain = saved
        unit, scale = parts(x)
        h = (g * gain).astype(jnp.float32)
        if not forget_a_term:
            h -= unit * jnp.mean(h * unit, -1, keepdims=True)
        return (scale * h).astype(x.dtype), (g * unit).sum(0).astype(gain.dtype)

    rms_norm.defvjp(lambda x, gain: (rms_norm(x, gain), (x, gain)), backward)
    return rms_norm


def main():
    keys = jax.random.split(jax.random.key(0), 4)
    tokens = jax.random.randint(keys[0], (2, 9), 0, Transformer.vocabulary)
    params = jax.jit(Transformer().init)(keys[1], tokens)["params"]
    print(jgradcheck.assert_gradients(loss, params, tokens), end="\n\n")

    x = jax.random.normal(keys[2], (8, 32), jnp.bfloat16)
    gain = 1 + jax.random.normal(keys[3], (32,), jnp.bfloat16) / 8
    print(jgradcheck.assert_gradients(make_rms_norm(forget_a_term=False), x, gain), end="\n\n")

    print("With a term left out of the backward rule:\n")
    report = jgradcheck.check(make_rms_norm(forget_a_term=True), x, gain)
    print(report)
    assert report.verdict == "fail"


if __name__ == "__main__":
    main()
