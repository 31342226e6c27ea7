"""Reversible blocks: values, gradients, the inverse and memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgradcheck import rev_block
from jgradcheck.testing import assert_trees_close

LAYERS = 4


def sample(seed, *shape, spread=1.0):
    return np.float32(np.random.default_rng(seed).uniform(-spread, spread, shape))


def affine_variables(seed, layers=LAYERS):
    return {"w": sample(seed, layers, 4, 4, spread=0.5), "b": sample(seed + 1, layers, 4)}


def affine(v, x):
    return x @ v["w"] + v["b"]


def rectified(v, x):
    return jax.nn.relu(affine(v, x))


def with_side(v, x, side):
    return affine(v, x) + side[0]


def convolved(v, x):
    for i in range(2):
        layout = ("NWC", "WIO", "NWC")
        x = jax.lax.conv_general_dilated(x, v["filter"][i], (1,), "SAME", dimension_numbers=layout)
        x = (x - 0.1) / 1.2 * v["scale"][i] + v["offset"][i]  # Batch norm, statistics frozen.
    return x


def conv_variables(seed):
    return {
        "filter": sample(seed, LAYERS, 2, 3, 4, 4, spread=0.5),
        "scale": sample(seed + 1, LAYERS, 2, 4),
        "offset": sample(seed + 2, LAYERS, 2, 4),
    }


def by_the_formula(x1, x2, f, g, num_layers, f_side_input, f_variables, g_variables):
    side = [f_side_input] if f_side_input else []
    for i in range(num_layers):
        fv, gv = jax.tree.map(lambda stacked, i=i: stacked[i], (f_variables, g_variables))
        x1 = x1 + (f[i] if isinstance(f, list) else f)(fv, x2, *side)
        x2 = x2 + g(gv, x1)
    return x1, x2


@pytest.mark.parametrize("f", [affine, [affine] * 3], ids=["scanned", "unrolled"])
@pytest.mark.parametrize("inverse_first", [False, True])
def test_g3_the_inverse_restores_the_input(f, inverse_first):
    block = functools.partial(
        rev_block,
        f=f,
        g=affine,
        num_layers=3,
        f_variables=affine_variables(0, 3),
        g_variables=affine_variables(2, 3),
    )
    halves = tuple(sample(4, 2, 16, 4))
    moved = block(*halves, inverse=inverse_first)
    assert np.abs(moved[0] - halves[0]).max() > 1
    assert_trees_close(block(*moved, inverse=not inverse_first), halves, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("f", "variables", "shape", "side"),
    [
        pytest.param(affine, affine_variables, (16, 4), [], id="affine"),
        pytest.param(with_side, affine_variables, (16, 4), [sample(9, 16, 4)], id="side input"),
        pytest.param([affine, rectified] * 2, affine_variables, (16, 4), [], id="list"),
        pytest.param(convolved, conv_variables, (16, 10, 4), [], id="convolution"),
    ],
)
@pytest.mark.slow
def test_g4_rebuilding_agrees_with_ordinary_differentiation(f, variables, shape, side):
    def run(block):
        def loss(halves, side, fv, gv):
            outputs = block(*halves, f, affine, LAYERS, side, f_variables=fv, g_variables=gv)
            return jnp.mean(jnp.concatenate(outputs, -1) + 10), outputs

        gradient = jax.jit(jax.grad(loss, range(4), has_aux=True))
        return gradient(sample(0, 2, *shape), side, variables(1), affine_variables(5))

    ordinary = run(functools.partial(rev_block, is_training=False))
    assert_trees_close(run(rev_block), ordinary, rtol=1e-5)
    assert_trees_close(ordinary, run(by_the_formula), rtol=1e-5)


def gradients_both_ways(loss, *args):
    """The loss is jitted inside `grad`, where a tracer left in a closure would have expired."""
    return [
        jax.jit(jax.grad(jax.jit(functools.partial(loss, is_training=flag))))(*args)
        for flag in (True, False)
    ]


@pytest.mark.parametrize(("listed", "inverse"), [(False, False), (False, True), (True, True)])
@pytest.mark.slow
def test_closures_keys_and_unequal_halves_get_true_gradients(listed, inverse):
    def loss(point, key, ids, is_training):
        x1, x2, up, down, side = point

        def f(key, x):
            return jnp.tanh(x @ down) * jax.random.bernoulli(key, 0.8, x1.shape)

        def g(x, side):
            return jnp.sin(x @ up + side[0][side[1]] + down.sum())

        keys = jax.random.split(key, 3)
        y1, y2 = rev_block(
            *(x1, x2, f, [g] * 3 if listed else g, 3, None, [side, ids], is_training),
            f_variables=keys,
            inverse=inverse,
        )
        return jnp.sum(y1**2) + jnp.sum(jnp.cos(y2))

    shapes = [(5, 2), (5, 3), (2, 3), (3, 2), (4,)]
    point = [sample(i, *shape, spread=0.5) for i, shape in enumerate(shapes)]
    with jax.checking_leaks():
        rebuilt, stored = gradients_both_ways(loss, point, jax.random.key(0), jnp.array([3, 0, 3]))
    assert_trees_close(rebuilt, stored, rtol=1e-4, atol=1e-5)


def test_vmap_and_second_derivatives():
    def loss(w, is_training):
        def one(w):
            y1, y2 = rev_block(0.3, 0.4, lambda x: jnp.sin(w * x), jnp.tanh, 2, [], [], is_training)
            return y1 * y2

        return jax.vmap(jax.grad(one))(w).sum()

    assert_trees_close(*gradients_both_ways(loss, sample(0, 3)), rtol=1e-5)


def test_a_narrower_branch_is_added_in_the_dtype_of_the_halves():
    def narrow(x):
        return x.astype(jnp.bfloat16)

    y1, y2 = rev_block(jnp.float32(2**-10), jnp.float32(1), narrow, narrow)
    assert (y1.dtype, y1, y2) == (jnp.float32, 1 + 2**-10, 2)


@pytest.mark.parametrize("listed", [False, True], ids=["scanned", "unrolled"])
@pytest.mark.slow
def test_activation_memory_is_flat_in_depth(listed):
    half = jax.ShapeDtypeStruct((8192, 16), jnp.float32)

    def layer(w, x):
        return jnp.tanh(x @ w)

    def scratch_in_halves(depth, is_training):
        def loss(x, w):
            f = [layer] * depth if listed else layer
            y1, y2 = rev_block(
                x, x, f, f, depth, is_training=is_training, f_variables=w, g_variables=w
            )
            return jnp.sum(y1 * y2)

        weights = jax.ShapeDtypeStruct((depth, 16, 16), jnp.float32)
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(half, weights).compile()
        return compiled.memory_analysis().temp_size_in_bytes / (half.size * half.dtype.itemsize)

    shallow, deep = 4, 12
    assert scratch_in_halves(deep, True) - scratch_in_halves(shallow, True) < 1
    assert scratch_in_halves(deep, False) - scratch_in_halves(shallow, False) >= deep - shallow


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": [jnp.sin] * 3}, ValueError, "`f` lists 3 functions, but `num_layers` is 2"),
        ({"g": None}, TypeError, "`g` must be a function"),
        ({"num_layers": 0}, ValueError, "at least 1"),
        ({"num_layers": 2.0}, TypeError, "must be an integer"),
        ({"x1": np.arange(3)}, TypeError, "`x1` must be one floating-point array"),
        ({"g": [jnp.sin, jnp.sum]}, ValueError, r"`g` of layer 1 .* shape of `x2`, \(3,\)"),
        ({"f": lambda x: (x, x)}, TypeError, "one floating-point array"),
        ({"x1": np.ones(3, "f2")}, ValueError, "`x1` cannot hold in float16"),
        ({"f_side_input": np.ones(3)}, TypeError, "`f_side_input` must be a list"),
        ({"g_variables": {"w": np.ones(3)}}, ValueError, r"g_variables\['w'\].*leading axis"),
    ],
)
def test_misuse_is_explained(change, error, message):
    sound = {"x1": jnp.ones(3), "x2": jnp.ones(3), "f": jnp.sin, "g": jnp.sin, "num_layers": 2}
    with pytest.raises(error, match=message):
        rev_block(**sound | change)
