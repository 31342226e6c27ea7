"""Check the pretrained DistilGPT2, 82 million parameters, with a hand-written rule for its GELU.

    pip install huggingface_hub safetensors
    python examples/distilgpt2.py

The rule is checked twice: as it should be, and with a factor of 3 lost from its cubic term. The
first run downloads 350 MB of weights from the Hugging Face Hub, and a check needs 4 GB of memory.
"""

import json
import math
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jgradcheck

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
TEXT = "The best way to find a mistake in a long program is to check every line"
SCALE, CUBIC = math.sqrt(2 / math.pi), 0.044715


def make_gelu(*, forget_a_factor):
    @jax.custom_vjp
    def gelu(x):
        return x * (1 + jnp.tanh(SCALE * (x + CUBIC * x**3))) / 2

    def backward(x, g):
        t = jnp.tanh(SCALE * (x + CUBIC * x**3))
        inner_slope = SCALE * (1 + (1 if forget_a_factor else 3) * CUBIC * x**2)
        return (g * (1 + t + x * (1 - t * t) * inner_slope) / 2,)

    gelu.defvjp(lambda x: (gelu(x), x), backward)
    return gelu


def loss(params, tokens, gelu):
    """The mean cross-entropy of each token, given those before it."""

    def dense(name, x):
        return x @ params[f"{name}.weight"] + params[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    h = params["wte.weight"][tokens] + params["wpe.weight"][: len(tokens)]
    for block in (f"h.{layer}" for layer in range(LAYERS)):
        qkv = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", h))
        q, k, v = qkv.reshape(len(tokens), 3, HEADS, -1).swapaxes(0, 1)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        h += dense(f"{block}.attn.c_proj", mixed.reshape(h.shape))
        wide = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", h))
        h += dense(f"{block}.mlp.c_proj", gelu(wide))
    log_p = jax.nn.log_softmax(norm("ln_f", h[:-1]) @ params["wte.weight"].T)
    return -jnp.take_along_axis(log_p, tokens[1:, None], axis=-1).mean()


def pretrained():
    """The parameters, without the causal masks that the file also holds."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {
        name.removeprefix("transformer."): jnp.asarray(values)
        for name, values in stored.items()
        if not name.endswith(".attn.bias")
    }


def tokenised(text):
    """Each of these words is one token. The vocabulary spells the space before a word as Ġ."""
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_bytes())
    return np.array([vocabulary[f"Ġ{word}"] for word in text.split()])


if __name__ == "__main__":
    params, tokens = pretrained(), tokenised(TEXT)
    for broken in (False, True):
        fn = partial(loss, gelu=make_gelu(forget_a_factor=broken))
        start = time.perf_counter()
        report = jgradcheck.check(fn, params, tokens)
        seconds = time.perf_counter() - start
        print(report, end="\n\n")
        print(f"Loss {fn(params, tokens):.2f}; checked in {seconds:.0f} s.\n", flush=True)
