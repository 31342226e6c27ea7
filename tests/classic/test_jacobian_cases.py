"""TensorFlow's own uses of `compute_gradient_error`, T1 to T15, with its bounds."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse import BCOO
from numpy.random import RandomState
from twins import tampered

from jgradcheck import compute_gradient, compute_gradient_error
from jgradcheck._runtime.x64 import enable_x64

pytestmark = pytest.mark.slow

f16, f32, f64 = np.float16, np.float32, np.float64
x64 = enable_x64(True)
cases = pytest.mark.parametrize


def uniform(shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype)


@cases("shape", [(11, 1, 5, 7, 1), (2, 2)], ids=str)
@x64
def test_t1_sparse_sum(shape):
    rng = RandomState(8161)
    indices = np.argwhere(rng.standard_normal(shape) >= 0.5)
    assert len(indices)
    choices = [rng.choice(len(shape), count + 1, replace=False) for count in range(len(shape))]

    def reduced(axes, values):
        return BCOO((values, indices), shape=shape).todense().sum(tuple(map(int, axes)))

    for axes in [*choices, [-1]]:
        assert compute_gradient_error(partial(reduced, axes), uniform((len(indices),), f64)) < 1e-3


@x64
def test_t2_fill_empty_rows():
    indices = np.array([[0, 0], [1, 0], [1, 3], [1, 4], [3, 2], [3, 3]])
    empty = ~np.isin(np.arange(5), indices[:, 0])
    joined = np.concatenate([indices, [[row, 0] for row in np.flatnonzero(empty)]])
    order = np.lexsort(joined.T[::-1])

    def filled(values, default):
        return jnp.concatenate([values, jnp.full(empty.sum(), default)])[order]

    assert empty.tolist() == [0, 0, 1, 0, 1]
    assert joined[order][[4, 7]].tolist() == [[2, 0], [4, 0]]
    values = filled(np.array([0.0, 10, 13, 14, 32, 33]), -1.0)
    assert values.tolist() == [0, 10, 13, 14, -1, 32, 33, -1]
    point = [uniform((6,), f64), uniform((), f64)]
    assert 0 <= compute_gradient_error(filled, point, delta=1e-8) < 1e-8


def moments(x, axes, keepdims):
    """The mean and the variance, about one of the samples so that float32 sums stay accurate."""
    shift = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    centred = x - shift
    both = jnp.stack([shift + centred.mean(axes, keepdims=True), centred.var(axes, keepdims=True)])
    return both if keepdims else both.squeeze([axis + 1 for axis in axes])


@cases("keepdims", [False, True])
@cases("axes", [(0,), (0, 1)], ids=str)
def test_t3_moments(axes, keepdims):
    fn = partial(moments, axes=axes, keepdims=keepdims)
    assert compute_gradient_error(fn, uniform((10, 10), f32)) < 1e-3
    # TensorFlow's differences meet this bound only at the point above. Widened ones do anywhere.
    for mu, sigma in itertools.product([0, 1, 1000], [1, 0.1]):
        x = (RandomState(0).random_sample((10, 10)) * sigma + mu).astype(f32)
        assert compute_gradient_error(fn, x) < 1e-3


@cases(
    ("shape", "axes"),
    [((10, 300), axes) for axes in [(0,), (1,), (0, 1)]]
    + [((10, 10, 10, 30), axes) for axes in [(0,), (1,), (3,), (0, 1, 2), (1, 2, 3)]],
    ids=str,
)
def test_t3_values(shape, axes):
    jitted = jax.jit(lambda x: {keep: moments(x, axes, keep) for keep in (False, True)})
    for mu, sigma in itertools.product([0, 1, 1000], [1, 0.1]):
        x = (RandomState(0).random_sample(shape) * sigma + mu).astype(f32)
        for keep, found in jitted(x).items():
            expected = [moment(x, axes, f64, keepdims=keep) for moment in (np.mean, np.var)]
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, equal_nan=False)


@cases("dtype", [f32, f64])
@cases(
    ("sparse_shape", "dense_shape"),
    [((10, 10, 10), (10, 10, 1)), ((5, 5), (5, 5)), ((1618,), (1,)), ((3, 3, 7), (1, 7))],
    ids=str,
)
@x64
def test_t4_sparse_with_dense(sparse_shape, dense_shape, dtype):
    rng = RandomState(1618)
    full, dense = ((1 + rng.random_sample(s)).astype(dtype) for s in (sparse_shape, dense_shape))
    kept = np.nonzero(full >= 1.5)
    values, sample = full[kept], uniform(kept[0].shape, dtype)

    def met(dense):
        return jnp.broadcast_to(dense, sparse_shape)[kept]

    both = [sample, uniform(dense_shape, dtype)]
    assert compute_gradient_error(lambda v, d: v * met(d), both) < 1e-4
    assert compute_gradient_error(lambda v: v / met(dense), sample) < 1e-4
    assert compute_gradient_error(lambda d: values / met(d), dense) < 2e-4


@cases("clipped", [False, True])
def test_t5_scaled_softplus(clipped):
    rng = RandomState(1)
    point = [rng.randn(5, 10), rng.rand(1, 10) + 0.01, 5 * rng.rand(5, 1)]

    def fn(x, alpha, clip):
        y = alpha * jax.nn.softplus(x / alpha)
        return jnp.minimum(y, 0.1 * clip) if clipped else y

    assert compute_gradient_error(fn, [x.astype(f32) for x in point], delta=0.002) < 2e-4


@cases("narrow", list(itertools.product([False, True], repeat=2)), ids=str)
@cases("transposed", list(itertools.product([False, True], repeat=2)), ids=str)
def test_t6_mixed_precision_product(transposed, narrow):
    rng = RandomState(0)
    stored = [
        (rng.randint(-256, 256, shape[::-1] if flip else shape).clip(-64, 64) / 128).astype(f32)
        for shape, flip in zip([(3, 2), (2, 4)], transposed, strict=True)
    ]

    def product(*operands):
        a, b = (
            (x.T if flip else x).astype(jnp.bfloat16 if cast else f32)
            for x, flip, cast in zip(operands, transposed, narrow, strict=True)
        )
        return jnp.matmul(a, b, preferred_element_type=f32)

    delta = 1 / 16 if all(narrow) else 1 / 64
    errors = [np.abs(a - b).max() for a, b in compute_gradient(product, stored, delta=delta)]
    assert sum(errors) <= delta / 2


@cases(("dtype", "bound"), [(f32, 1e-3), (f16, 2e-3)], ids=["t7", "t8"])
@cases("training", [True, False], ids=["batch", "fixed"])
@cases("channel", [3, 1], ids=["last", "first"])
@cases("shape", [(1, 1, 6, 1), (1, 1, 6, 2), (1, 2, 1, 6), (5, 7, 11, 4)], ids=str)
def test_t7_t8_batch_norm(shape, channel, training, dtype, bound):
    rng = RandomState(1)
    x = rng.random_sample(shape).astype(dtype)
    scale, offset, *fixed = rng.random_sample((4, shape[channel])).astype(f32)

    def batch_norm(x, scale, offset):
        x = jnp.moveaxis(x, channel, -1).astype(f32)
        mean, variance = (x.mean((0, 1, 2)), x.var((0, 1, 2))) if training else fixed
        y = (x - mean) * jax.lax.rsqrt(variance + 1e-3) * scale + offset
        return jnp.moveaxis(y, -1, channel).astype(dtype)

    pairs = compute_gradient(batch_norm, [x, scale, offset])
    errors = [np.abs(a.astype(f32) - b.astype(f32)).max() for a, b in pairs]
    np.testing.assert_array_less(errors, [bound, 1e-3, 1e-3])


@cases("checker", [compute_gradient, compute_gradient_error])
def test_t9_empty_gradient_of_the_wrong_shape(checker):
    x = uniform((0, 3), f32)
    with pytest.raises(ValueError) as caught:
        checker(tampered(lambda x: x, jnp.transpose), x)
    assert str(caught.value) == "Empty gradient has wrong shape: expected (0, 3), got (3, 0)"
    assert compute_gradient_error(tampered(lambda x: x, lambda g: g), x) == 0


@cases("shape", [(), (4,)], ids=str)
def test_t10_clip(shape):
    fn = partial(jnp.clip, min=np.full(shape, 0.5, f32), max=np.full(shape, 3.5, f32))
    assert compute_gradient_error(fn, uniform((4,), f32)) < 1e-4
    assert compute_gradient_error(fn, np.array([1, 2, 3, 4], f32)) < 1e-4
    assert compute_gradient_error(fn, np.array([0.5005, 2, 3, 4], f32)) > 0.1


@cases("shape", [(2,), (3,), (2, 3), (3, 2), (4, 3, 2)], ids=str)
@x64
def test_t11_stack(shape):
    slices = list(RandomState(7).randn(*shape))
    assert compute_gradient_error(lambda *xs: jnp.stack(xs), slices) < 1e-6


def boundaries(length, ratio, pseudo_random):
    cells, rng = int(length / ratio), RandomState(0)
    if pseudo_random:  # The longer gaps are spread evenly.
        return np.floor(np.arange(cells + 1) * length / cells + rng.rand()).astype(int)
    gaps = length // cells + (rng.permutation(cells) < length % cells)
    return np.concatenate([[0], np.cumsum(gaps)])


def windows(shape, ratios, pseudo_random=True, overlapping=True):
    """A mask over (cell row, cell column, row, column)."""
    masks = []
    for length, ratio in zip(shape[1:3], ratios, strict=True):
        edges, at = boundaries(length, ratio, pseudo_random), np.arange(length)
        masks.append((edges[:-1, None] <= at) & (at < edges[1:, None] + overlapping))
    return masks[0][:, None, :, None] & masks[1][None, :, None, :]


def max_pool_error(shape, mask):
    def pool(x):
        return jnp.where(mask[..., None], x[:, None, None], -np.inf).max((3, 4))

    # A fraction under 1 - 2 delta keeps any two entries further apart than a step.
    rng = RandomState(0)
    x = (rng.permutation(np.prod(shape)).reshape(shape) + 0.98 * rng.rand(*shape)).astype(f32)
    return compute_gradient_error(pool, x, delta=1e-2)


POOLED = list(itertools.product([1, 2], [5, 13], [5, 11], [1, 3]))


@cases("shape", POOLED, ids=str)
def test_t12_fractional_max_pool(shape):
    assert max_pool_error(shape, windows(shape, (3**0.5, 2**0.5))) < 1e-3


@cases("overlapping", [True, False])
@cases("pseudo_random", [True, False])
def test_t13_fractional_max_pool_options(pseudo_random, overlapping):
    shape = (1, 7, 13, 1)
    mask = windows(shape, (2**0.5, 3**0.5), pseudo_random, overlapping)
    assert max_pool_error(shape, mask) < 1e-3


@cases("shape", POOLED, ids=str)
@x64
def test_t14_fractional_average_pool(shape):
    mask = windows(shape, (3**0.5, 2**0.5))
    pool = partial(jnp.einsum, "ijrc,brcd->bijd", mask / mask.sum((2, 3), keepdims=True))
    assert compute_gradient_error(pool, 1000 * RandomState(0).rand(*shape), delta=1e-2) < 1e-4


@x64
def test_t15_second_derivative():
    labels = np.array([0, 0, 1 / 3, 0, 1 / 3, 0, 0, 0, 0, 1 / 6, 0, 1 / 6])
    gradient = jax.grad(lambda logits: -labels @ jax.nn.log_softmax(logits))
    assert compute_gradient_error(gradient, uniform((12,), f64)) < 5e-8
    logits = np.array([0.1, 0.2, 0.3, 0.4, 0.1, 0.4, 0.9, 1.6, 0.1, 0.8, 2.7, 6.4])
    p = np.exp(logits) / np.exp(logits).sum()
    theoretical, _ = compute_gradient(gradient, logits)
    np.testing.assert_allclose(theoretical, np.diag(p) - np.outer(p, p), rtol=0, atol=1e-12)
