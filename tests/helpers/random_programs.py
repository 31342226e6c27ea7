"""Random programs, each with a twin that has one planted fault.

Run this file with a count to try that many: `python tests/helpers/random_programs.py 2000`.
"""

import sys
from collections import Counter
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jgradcheck

WIDTH = 5
DTYPES = ["float32", "float32", "float64", "bfloat16", "float16"]

# Each takes the activations and a square matrix of weights, and keeps them near unit size.
OPS = {
    "dense": lambda h, w: h @ w,
    "tanh": lambda h, w: jnp.tanh(h),
    "sin": lambda h, w: jnp.sin(2 * h),
    "gelu": lambda h, w: jax.nn.gelu(h, approximate=False) + h / 4,
    "leaky": lambda h, w: jax.nn.leaky_relu(h + w[0], 0.3),
    "softplus": lambda h, w: jax.nn.softplus(h) - 0.7,
    "softmax": lambda h, w: 3 * jax.nn.softmax(h) - 0.5,
    "norm": lambda h, w: h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 0.1),
    "gate": lambda h, w: h * jax.nn.sigmoid(h @ w),
    "cumsum": lambda h, w: jnp.cumsum(h, axis=0) / 2,
    "gather": lambda h, w: h[:, np.array([1, 1, 4, 0, 2])] * 0.5 + h,
    "log": lambda h, w: jnp.log1p(h * h) + h / 2,
    "attend": lambda h, w: h + jax.nn.softmax(h @ h.T / 3) @ h / 2,
    "widen": lambda h, w: jnp.arctan(h.astype(jnp.promote_types(h.dtype, "f4"))).astype(h.dtype),
}

WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    # An odd length, so that a flipped sign does not cancel itself.
    "scan": lambda f: lambda h, w: jax.lax.scan(lambda c, _: (f(c, w), None), h, length=3)[0],
    "cond": lambda f: lambda h, w: jax.lax.cond(jnp.sum(w * w) >= 0, f, lambda h, w: h, h, w),
    "vmap": lambda f: lambda h, w: jax.vmap(f, (0, None))(jnp.stack([h, h / 2]), w).mean(0) * 1.3,
}

FAULTS = {
    "sign": lambda g: -g,
    "factor": lambda g: 1.25 * g,
    "row": lambda g: g.at[1].set(0),
    "column": lambda g: g.at[:, 3].multiply(-1),
    "shift": lambda g: jnp.roll(g, 1, axis=1),
    "nan": lambda g: g.at[0, 0].set(jnp.nan),
    "stop": None,
}

ENDINGS = [
    lambda h: h,
    lambda h: jnp.sum(jnp.sin(h) * np.linspace(1, 2, WIDTH, dtype="f4").astype(h.dtype)),
    lambda h: {"rows": h.sum(1), "tiny": jnp.tanh(h) / 64},
]


def sound_rule(op):
    @jax.custom_vjp
    def sound(h, w):
        return op(h, w)

    sound.defvjp(lambda h, w: (op(h, w), (h, w)), lambda xs, g: jax.vjp(op, *xs)[1](g))
    return sound


def faulty_rule(op, fault):
    if fault == "stop":

        def planted(h, w):
            return op(h.at[1:].set(jax.lax.stop_gradient(h[1:])), w)

        return planted

    @jax.custom_vjp
    def planted(h, w):
        return op(h, w)

    def backward(xs, g):
        dh, dw = jax.vjp(op, *xs)[1](g)
        return FAULTS[fault](dh), dw

    planted.defvjp(lambda h, w: (op(h, w), (h, w)), backward)
    return planted


@dataclass(frozen=True)
class Recipe:
    seed: int
    dtype: str
    layers: list  # (operation, wrappers, whether it is behind a sound custom rule)
    ending: int
    fault: str
    where: int

    @staticmethod
    def draw(seed):
        rng = np.random.default_rng(seed)

        def pick(options):
            return list(options)[rng.integers(len(options))]

        layers = [
            (pick(OPS), [pick(WRAPPERS) for _ in range(rng.integers(3))], rng.random() < 0.3)
            for _ in range(rng.integers(1, 5))
        ]
        ending, where = int(rng.integers(len(ENDINGS))), int(rng.integers(len(layers)))
        return Recipe(seed, pick(DTYPES), layers, ending, pick(FAULTS), where)

    def check(self, *, broken):
        def program(x, w):
            for i, (name, wrappers, custom) in enumerate(self.layers):
                layer = sound_rule(OPS[name]) if custom else OPS[name]
                if broken and i == self.where:
                    layer = faulty_rule(layer, self.fault)
                for wrapper in wrappers:
                    layer = WRAPPERS[wrapper](layer)
                x = layer(x, w)
            return ENDINGS[self.ending](x)

        rng = np.random.default_rng([self.seed, 1])
        with jax.enable_x64(self.dtype == "float64"):
            x = jnp.asarray(rng.normal(size=(3, WIDTH)), self.dtype)
            w = jnp.asarray(rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5, self.dtype)
            return jgradcheck.check(program, x, w, seed=self.seed)


if __name__ == "__main__":
    *first, stop = map(int, sys.argv[1:])
    tally = Counter()
    for recipe in map(Recipe.draw, range(*first, stop)):
        sound, broken = recipe.check(broken=False), recipe.check(broken=True)
        named = [culprit.name for culprit in broken.culprits] == ["planted"]
        tally.update([f"sound: {sound.verdict}", f"broken: {broken.verdict}, named: {named}"])
        if not sound.ok or broken.verdict != "fail" or not named:
            print(recipe, broken if sound.ok else sound, sep="\n", flush=True)
        if recipe.seed % 20 == 0:
            jax.clear_caches()
    print(dict(tally))
