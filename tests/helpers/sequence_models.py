"""Small models of the families that Lingvo checks. Each builder returns `(loss, params)`.

Arrays are time-major, and take JAX's default float dtype at the time of the call.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, sigmoid, softmax
from numpy.random import RandomState


def floats(tree):
    return jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(float)), tree)


def affine(rng, inputs, outputs, *stack, limit=0.5):
    shapes = {"w": (*stack, inputs, outputs), "b": (*stack, outputs)}
    return {name: rng.uniform(-limit, limit, shape) for name, shape in shapes.items()}


def dense(p, x):
    return x @ p["w"] + p["b"]


def cross_entropy(logits, labels, weights):
    chosen = (log_softmax(logits) * np.eye(logits.shape[-1])[labels]).sum(-1)
    return -(chosen * weights).sum() / weights.sum()


def lstm_weights(rng, inputs, width, *stack, **how):
    return affine(rng, inputs + width, 4 * width, *stack, **how)


def lstm_step(p, state, x, padding):
    i, f, g, o = jnp.split(dense(p, jnp.concatenate([x, state[0]], -1)), 4, -1)
    c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    return jnp.where(padding[:, None], state, jnp.stack([sigmoid(o) * jnp.tanh(c), c]))


def lstm(p, xs, padding):
    def step(state, row):
        state = lstm_step(p, state, *row)
        return state, state[0]

    return jax.lax.scan(step, jnp.zeros((2, xs.shape[1], len(p["b"]) // 4)), (xs, padding))[1]


@jax.custom_vjp
def elman_cell(p, h, x, padded):
    return jnp.where(padded, h, sigmoid(dense(p, jnp.concatenate([x, h], -1))))


def elman_backward(saved, g):
    p, h, x, padded = saved
    joined = jnp.concatenate([x, h], -1)
    y = sigmoid(dense(p, joined))
    inner = jnp.where(padded, 0, g * y * (1 - y))
    dx, dh = jnp.split(inner @ p["w"].T, 2, -1)
    return {"w": joined.T @ inner, "b": inner.sum(0)}, jnp.where(padded, g, dh), dx, None


elman_cell.defvjp(lambda *args: (elman_cell(*args), args), elman_backward)


def elman(layers, length, batch):
    rng, steps = RandomState(12345), length + 2
    padding = np.isin(steps - np.arange(steps), [5, 4, 2, 1])
    shapes = {"w": (layers, 16, 8), "b": (layers, 8), "h": (layers, batch, 8)}
    params = {name: 0.2 * rng.rand(*s) for name, s in (shapes | {"x": (steps, batch, 8)}).items()}

    def layer(xs, p):
        def step(h, row):
            return (elman_cell({"w": p["w"], "b": p["b"]}, h, *row),) * 2

        return jax.lax.scan(step, p["h"], (xs, padding))[1], None

    def loss(params):
        top, _ = jax.lax.scan(layer, params["x"], {name: params[name] for name in shapes})
        return (top[~padding] ** 2).sum()

    return loss, floats(params)


def language_model(rng, body, params, *, width, top=None, tokens, time=5, vocabulary=8):
    """`body(params, xs, padding)` between inputs of `width` and a softmax over `top` features."""
    padding = np.arange(time)[:, None].repeat(3, 1) == time - 1
    ids = rng.randint(vocabulary, size=(time, 3))
    targets = np.concatenate([ids[1:], 0 * ids[:1]]) if tokens else ids
    inputs = rng.standard_normal((vocabulary, width) if tokens else (time, 3, width))
    params = params | {"softmax": affine(rng, top or width, vocabulary)}

    def loss(params):
        xs = jnp.asarray(params["embedding"])[ids] if tokens else jnp.asarray(inputs)
        logits = dense(params["softmax"], body(params, xs, padding))
        return cross_entropy(logits, targets, 1.0 - padding)

    return loss, floats(params | {"embedding": inputs} if tokens else params)


def lstm_lm(condition=0):
    rng, width = RandomState(12345), 6 + condition

    def body(params, xs, padding):
        joined = jnp.concatenate([xs, jnp.ones((*xs.shape[:2], condition))], -1)
        return lstm(params["lstm"], joined, padding)

    params = {"lstm": lstm_weights(rng, width, width)}
    return language_model(rng, body, params, width=6, top=width, tokens=condition > 0)


def layer_norm(p, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-6) * (1 + p[0]) + p[1]


def transformer_layer(x, p):
    heads = dense(p["qkv"], layer_norm(p["norms"][0], x)).reshape(*x.shape[:2], 3, 2, -1)
    q, k, v = jnp.unstack(heads, axis=2)
    scores = jnp.einsum("tbhd,sbhd->bhts", q, k) / q.shape[-1] ** 0.5
    attention = softmax(jnp.where(np.tri(len(x), dtype=bool), scores, -1e9))
    x += dense(p["out"], jnp.einsum("bhts,sbhd->tbhd", attention, v).reshape(x.shape))
    return x + dense(p["down"], jax.nn.relu(dense(p["up"], layer_norm(p["norms"][1], x)))), None


def stacked(layers, x):
    return jax.lax.scan(transformer_layer, x, layers)[0]


def pipelined(layers, x):
    """GPipe's schedule: two stages work at once, on successive micro-batches of one sequence."""
    stages = jax.tree.map(lambda p: p.reshape(2, -1, *p.shape[1:]), layers)
    micro = jnp.moveaxis(x, 1, 0)[:, :, None]

    def tick(waiting, fresh):
        return tuple(jax.vmap(jax.checkpoint(stacked))(stages, jnp.stack([fresh, waiting])))

    _, done = jax.lax.scan(tick, micro[0], jnp.concatenate([micro, micro[:1]]))
    return jnp.moveaxis(done[1:, :, 0], 0, 1)


def transformer_lm(layers, *, width=6, hidden=4, tokens=True, run=stacked):
    rng = RandomState(12345)
    sizes = {"qkv": (width, 3 * width), "out": (width, width)}
    sizes |= {"up": (width, hidden), "down": (hidden, width)}
    weights = {name: affine(rng, *size, layers) for name, size in sizes.items()}
    weights["norms"] = rng.uniform(-0.1, 0.1, (layers, 2, 2, width))
    angles = np.arange(5)[:, None, None] * 1e-4 ** np.linspace(0, 1, width // 2)
    positions = np.concatenate([np.sin(angles), np.cos(angles)], -1)

    def body(params, xs, padding):
        return run(params["layers"], xs + positions)

    return language_model(rng, body, {"layers": weights}, width=width, tokens=tokens)


def mixture_lm():
    rng = RandomState(54321)
    params = {"lstms": lstm_weights(rng, 17, 23, 5), "gate": affine(rng, 23, 4)}
    params["merge"] = lstm_weights(rng, 23, 32)

    def body(params, xs, padding):
        hs = jax.vmap(lstm, (0, None, None))(params["lstms"], xs, padding)
        mixed = jnp.einsum("tbe,etbd->tbd", softmax(dense(params["gate"], hs[0])), hs[1:])
        return lstm(params["merge"], mixed, padding)

    return language_model(rng, body, params, width=17, top=32, tokens=True, time=4, vocabulary=7)


def depthwise_convolution():
    rng = RandomState(12345)
    params = {"x": rng.normal(0.1, 0.5, (2, 4, 1, 4)), "filter": rng.normal(size=(3, 1, 2, 1))}
    kept = np.arange(6).reshape(3, 1, 2, 1) != 3

    def loss(params):
        weights = jnp.tile(softmax(params["filter"], axis=0) * kept / 0.9, (1, 1, 2, 1))
        layout = ("NHWC", "HWOI", "NHWC")
        return jax.lax.conv_general_dilated(
            params["x"], weights, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=4
        ).sum()

    return loss, floats(params)


def decoder(rng, source, targets, *, layers, embedding, attention, classes, joined, limit):
    """LSTMs of width 4 with additive attention. Each of two sources has two target sequences."""
    ids, labels, padding = targets
    source, depth = np.tile(source, (1, 2, 1)), source.shape[-1]
    present = np.arange(5)[:, None] < np.tile([4, 3], 2)
    shapes = {"embedding": (classes, embedding), "query": (4, attention)}
    shapes |= {"key": (depth, attention), "score": (attention,)}
    params = {name: rng.uniform(-limit, limit, shape) for name, shape in shapes.items()}
    widths = [embedding] + [4] * (layers - 1)
    params["lstms"] = [lstm_weights(rng, n + depth, 4, limit=limit) for n in widths]
    params["softmax"] = affine(rng, 4 + depth * joined, classes, limit=limit)

    def loss(params):
        keys = jnp.asarray(source) @ params["key"]

        def step(carry, row):
            (states, context), (x, padded) = carry, row
            states = list(states)
            for i, p in enumerate(params["lstms"]):
                states[i] = lstm_step(p, states[i], jnp.concatenate([x, context], -1), padded)
                x = states[i][0]
                if i == 0:
                    scores = jnp.tanh(keys + x @ params["query"]) @ params["score"]
                    weights = softmax(jnp.where(present, scores, -1e9), axis=0)
                    context = jnp.einsum("sb,sbd->bd", weights, source)
            return (states, context), jnp.concatenate([x, context], -1) if joined else x

        start = [jnp.zeros((2, 4, 4))] * layers, jnp.zeros((4, depth))
        _, tops = jax.lax.scan(step, start, (jnp.asarray(params["embedding"])[ids], padding))
        return cross_entropy(dense(params["softmax"], tops), labels, 1.0 - padding)

    return loss, floats(params)


def translation_decoder(joined):
    rng = RandomState(12345)
    targets = (*rng.randint(16, size=(2, 3, 4)), np.arange(12).reshape(3, 4) == 10)
    sizes = {"layers": 3, "embedding": 4, "attention": 2, "classes": 16}
    return decoder(rng, rng.normal(size=(5, 2, 4)), targets, **sizes, joined=joined, limit=0.5)


def speech_decoder():
    rng = RandomState(12345)
    ids = [[0, 1, 2, 3], [1, 2, 3, 4], [10, 11, 12, 15], [5, 6, 7, 8], [10, 5, 2, 5]]
    labels = [[0, 1, 2, 3], [1, 2, 3, 4], [10, 11, 12, 13], [5, 7, 8, 10], [10, 5, 2, 4]]
    padding = [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 1, 1, 1]]
    targets = np.array(ids), np.array(labels), np.array(padding, bool)
    sizes = {"layers": 1, "embedding": 2, "attention": 16, "classes": 32}
    return decoder(rng, rng.rand(5, 2, 8), targets, **sizes, joined=True, limit=0.1)
