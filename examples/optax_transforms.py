"""An Optax training step with a row-sparse gradient, per-parameter multipliers and clipping.

Run it with `python examples/optax_transforms.py`.
"""

import jax
import jax.numpy as jnp
import optax

import jgradcheck

VOCABULARY, WIDTH, CLASSES = 50, 8, 3
STEPS, FROZEN_STEPS = 100, 20
optimizer = optax.sgd(learning_rate=0.5, momentum=0.9)


def loss_from_rows(rows, head, labels):
    logits = rows @ head["kernel"] + head["bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def train_step(params, state, ids, labels, step):
    # Differentiating with respect to the looked-up rows gives the table's gradient in sparse form.
    table = params["embedding"]
    loss, (row_grads, head_grads) = jax.value_and_grad(loss_from_rows, (0, 1))(
        table[ids], params["head"], labels
    )
    grads = {"embedding": jgradcheck.IndexedSlices(row_grads, ids, table.shape), "head": head_grads}

    # The multiplier is traced, so thawing the embedding does not compile the step again.
    multipliers = {"embedding": jnp.where(step < FROZEN_STEPS, 0.0, 1.0), "head/bias": 2.0}
    grads = jgradcheck.transform_gradients(grads, multipliers=multipliers, clip_norm=0.25)

    updates, state = optimizer.update(jgradcheck.densify(grads), state, params)
    return optax.apply_updates(params, updates), state, loss


def main():
    table_key, kernel_key, ids_key = jax.random.split(jax.random.key(0), 3)
    params = {
        "embedding": jax.random.normal(table_key, (VOCABULARY, WIDTH)),
        "head": {
            "kernel": jax.random.normal(kernel_key, (WIDTH, CLASSES)),
            "bias": jnp.zeros(CLASSES),
        },
    }
    ids = jax.random.randint(ids_key, (64,), 0, VOCABULARY)
    state = optimizer.init(params)
    for step in range(STEPS + 1):
        params, state, loss = train_step(params, state, ids, ids % CLASSES, step)
        if step % FROZEN_STEPS == 0:
            print(f"step {step:3}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
