"""Find a layer that never trains, and see what `jax.checkpoint` saves. Needs Flax.

python examples/frozen_layer.py
"""

from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp

from jgradcheck.graph import inspect_backward

BATCH, WIDTH = 256, 64


def standardize(h):
    # Meant to hold the statistics constant. The bracket closes too late, and freezes `h` as well.
    return jax.lax.stop_gradient(h - h.mean(0)) / jax.lax.stop_gradient(h.std(0))


class Block(nn.Module):
    @nn.compact
    def __call__(self, h):
        return h + nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(h)))


class Model(nn.Module):
    block: type[nn.Module] = Block

    @nn.compact
    def __call__(self, x):
        h = standardize(nn.Dense(WIDTH, name="encoder")(x))
        for i in range(2):
            h = self.block(name=f"block{i}")(h)
        return nn.Dense(1, name="head")(h)


def inspect(model, params, x):
    def loss(params, x):
        return jnp.mean(model.apply({"params": params}, x) ** 2)

    return inspect_backward(loss, params, x, wrt="params")


def main():
    x = jax.random.normal(jax.random.key(0), (BATCH, 16))
    params = jax.jit(Model().init)(jax.random.key(1), x)["params"]

    plain = inspect(Model(), params, x)
    print("Parameters that get no gradient:")
    for leaf in plain.leaves:
        if leaf.reach != "reached":
            print(f"  {leaf.path}: {leaf.reach} at {', '.join(leaf.blocked_at)}")

    # nn.checkpoint is jax.checkpoint for a module.
    checkpointed = inspect(Model(nn.checkpoint(Block)), params, x)
    for title, backward in [("Plain", plain), ("With a checkpoint on each block", checkpointed)]:
        recomputed = sum(op.recomputed for op in backward.operators)
        print(f"\n{title}: {backward.saved_bytes:,} bytes saved, {recomputed} operators recomputed")
        shapes = Counter(v.shape for v in backward.saved if v.source)
        for shape, count in shapes.most_common():
            print(f"  {count} of shape {shape}")


if __name__ == "__main__":
    main()
