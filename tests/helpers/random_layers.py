"""The layers that random programs are made of. One that can hold a fault is called `planted`."""

import jax
import jax.numpy as jnp
import numpy as np

WIDTH = 5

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


# For each callback: the function on the host, its slope there, and the same function in JAX.
CALLBACKS = {
    "host tanh": (np.tanh, lambda h: 1 - np.tanh(h) ** 2, jnp.tanh),
    "host sin": (np.sin, np.cos, jnp.sin),
    "host arcsinh": (np.arcsinh, lambda h: 1 / np.sqrt(1 + h * h), jnp.arcsinh),
}


def callback_layer(name, rule):
    """A float32 callback with a sound rule, a "custom_vjp" or a "custom_jvp"."""
    function, slope, _ = CALLBACKS[name]

    def on_host(fn, h):
        result = jax.ShapeDtypeStruct(h.shape, np.float32)
        return jax.pure_callback(
            lambda h: fn(np.asarray(h, np.float32)), result, h, vmap_method="sequential"
        )

    def callback(h):
        return on_host(function, h)

    if rule == "custom_vjp":
        sound = jax.custom_vjp(callback)
        sound.defvjp(lambda h: (callback(h), h), lambda h, g: (g * on_host(slope, h),))
    else:
        sound = jax.custom_jvp(callback)
        sound.defjvp(lambda hs, ts: (sound(*hs), ts[0] * on_host(slope, *hs)))
    return lambda h, w: sound(h)


# Each of the layers below comes in three versions. "plain" has no rule and no narrow dtype, and
# defines the true gradient. "sound" uses the narrow dtype honestly, for one rounding of a value
# that fits it. "broken" loses much more than that, although its formula is right.


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def with_rule(fn, save, backward):
    """`fn` with the rule `backward(saved, cotangent)`, where `saved` is `save(*arguments)`."""

    @jax.custom_vjp
    def planted(*xs):
        return fn(*xs)

    planted.defvjp(lambda *xs: (fn(*xs), save(*xs)), backward)
    return planted


def bias_layer(version, narrow):
    """Adds `h` to many rows as a bias. The broken rule keeps its running sum in `narrow`."""
    rows = np.linspace(-1, 1, 1024).reshape(-1, 1, 1)

    def add_bias(h):
        return h + jnp.asarray(rows, h.dtype)

    def backward(_, g):
        terms = g.astype(narrow)
        if version == "sound":
            return (widened(terms).sum(0).astype(g.dtype),)
        # In bfloat16 the sum stalls once it is about 256 times the size of a term.
        zero = jnp.zeros_like(terms[0])
        total, _ = jax.lax.scan(lambda total, term: (total + term, None), zero, terms)
        return (total.astype(g.dtype),)

    spread = add_bias if version == "plain" else with_rule(add_bias, lambda h: None, backward)
    return lambda h, w: 1.5 * jnp.tanh(spread(h)).mean(0)


def coarse_offset(narrow):
    """A number beside which `narrow` has a spacing of 2."""
    return 2.7 / float(jnp.finfo(narrow).eps)


def log_softmax_layer(version, narrow):
    """A log-softmax of large logits. The broken rule saves their logsumexp in `narrow`."""

    def logits(h):
        return widened(h) - coarse_offset(narrow)

    def log_softmax(h):
        return jax.nn.log_softmax(logits(h)).astype(h.dtype)

    def save(h):
        if version == "sound":
            return h, jax.nn.softmax(logits(h)).astype(narrow)
        return h, jax.nn.logsumexp(logits(h), -1, keepdims=True).astype(narrow)

    def backward(saved, g):
        h, residual = saved[0], widened(saved[1])
        probabilities = residual if version == "sound" else jnp.exp(logits(h) - residual)
        return ((g - probabilities * widened(g).sum(-1, keepdims=True)).astype(g.dtype),)

    fn = log_softmax if version == "plain" else with_rule(log_softmax, save, backward)
    return lambda h, w: fn(h) + 2


def phase_layer(version, narrow):
    """The sine of a large angle. The broken rule saves the angle in `narrow`, not its cosine."""

    def angle(h):
        return widened(h) + coarse_offset(narrow)

    def sine(h):
        return jnp.sin(angle(h)).astype(h.dtype)

    def save(h):
        return (jnp.cos(angle(h)) if version == "sound" else angle(h)).astype(narrow)

    def backward(residual, g):
        cosine = widened(residual) if version == "sound" else jnp.cos(widened(residual))
        return ((g * cosine).astype(g.dtype),)

    fn = sine if version == "plain" else with_rule(sine, save, backward)
    return lambda h, w: fn(h)


def matmul_layer(version, narrow, *, saturate=False):
    """A product whose rule rounds the cotangent to `narrow`. Only the sound one scales it first."""
    largest = float(jnp.finfo(narrow).max)

    def backward(saved, g):
        h, w = saved
        g = widened(g)
        scale = jnp.maximum(jnp.abs(g).max(), 1e-30) / 256 if version == "sound" else 1.0
        scaled = jnp.clip(g / scale, -largest, largest) if saturate else g / scale
        rounded = scaled.astype(narrow).astype(g.dtype) * scale
        return (rounded @ w.T).astype(h.dtype), (h.T @ rounded).astype(w.dtype)

    return jnp.matmul if version == "plain" else with_rule(jnp.matmul, lambda *xs: xs, backward)


def saturating_matmul_layer(version, narrow):
    """The same, where a cotangent that is too large becomes the largest finite number."""
    return matmul_layer(version, narrow, saturate=True)


def cast_layer(version, narrow):
    """Mixed precision with no rule. The sound one computes in bfloat16, which has the range."""
    dtype = jnp.bfloat16 if version == "sound" else narrow

    def planted(h, w):
        return (h.astype(dtype) @ w.astype(dtype)).astype(h.dtype)

    return jnp.matmul if version == "plain" else planted
