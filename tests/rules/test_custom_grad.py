"""fn_with_custom_grad and recompute_grad."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from libraries import require

from jgradcheck import IndexedSlices, fn_with_custom_grad, recompute_grad
from jgradcheck.testing import assert_trees_close


def uniform(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.random(shape, np.float32)) for shape in shapes]


def model(w, a, b, c):
    return a @ w + b @ c


def model_point():
    return uniform((6, 10), (11, 6), (11, 7), (7, 10))


def numbered(inputs, variables, outputs, output_grads):
    grads = [jnp.full(x.shape, i + 1) for i, x in enumerate(inputs + variables)]
    return grads[: len(inputs)], grads[len(inputs) :]


def true_gradient(inputs, variables, outputs, output_grads, vjp):
    return vjp(output_grads)


def by_hand(inputs, variables, outputs, output_grads):
    (a, b, c), (w,), (dy,) = inputs, variables, output_grads
    return [dy @ w.T, dy @ c.T, b.T @ dy], [a.T @ dy]


def doubled(inputs, variables, outputs, output_grads, vjp):
    return jax.tree.map(lambda grad: 2 * grad, vjp(output_grads))


def explicit(grad_fn, fn):
    return lambda w, *inputs: fn_with_custom_grad(grad_fn)(fn, w)(*inputs)


def closed_over(grad_fn, fn):
    return lambda w, *inputs: fn_with_custom_grad(grad_fn)(lambda *xs: fn(w, *xs))(*inputs)


def mean_and_gradients(fn, *args):
    def loss(args):
        output = fn(*args)
        return output.mean(), output

    return jax.grad(loss, has_aux=True)(args)


both_forms = pytest.mark.parametrize("form", [explicit, closed_over])
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


@both_forms
@eager_and_jit
def test_g1_the_rule_is_final(form, wrap):
    point = model_point()
    grads, _ = mean_and_gradients(wrap(form(numbered, model)), *point)
    expected = [np.full(x.shape, n) for x, n in zip(point, [4, 1, 2, 3], strict=True)]
    assert_trees_close(list(grads), expected)


@both_forms
@pytest.mark.parametrize("grad_fn", [true_gradient, by_hand, None])
def test_g2_a_true_rule_changes_nothing(form, grad_fn):
    point = model_point()
    actual = mean_and_gradients(form(grad_fn, model), *point)
    assert_trees_close(actual, mean_and_gradients(model, *point))


def scanned(layer, w, xs):
    return jax.lax.scan(lambda h, x: (layer(w, h + x), None), xs[0], xs)[0]


CONTEXTS = {
    "vmap over inputs": lambda layer, w, xs: jax.vmap(layer, (None, 0))(w, xs),
    "vmap over variables": lambda layer, w, xs: jax.vmap(layer, (0, None))(xs * w, xs[0]),
    "scan": scanned,
    "checkpoint": lambda layer, w, xs: jax.checkpoint(layer)(w, xs[0]),
}


@pytest.mark.slow
@both_forms
@pytest.mark.parametrize("context", CONTEXTS)
def test_the_rule_holds_under_transformations(form, context):
    def layer(w, x):
        return jnp.sin(w * x)

    @jax.custom_vjp
    def reference(w, x):
        return layer(w, x)

    reference.defvjp(lambda w, x: jax.vjp(layer, w, x), lambda pullback, dy: pullback(2 * dy))

    def run(layer):
        return mean_and_gradients(jax.jit(functools.partial(CONTEXTS[context], layer)), w, xs)

    w, xs = uniform((3,), (4, 3))
    with jax.checking_leaks():
        actual = run(form(doubled, layer))
    assert_trees_close(actual, run(reference))


@both_forms
def test_traced_integers_and_keys_may_be_closed_over(form):
    def loss(w, x, ids, key, grad_fn):
        def fn(w, x):
            return w[ids] * x * jax.random.uniform(key, x.shape)

        return form(grad_fn, fn)(w, x).sum()

    gradient = jax.grad(jax.jit(loss, static_argnums=4), (0, 1))
    args = *uniform((3,), (2,)), jnp.array([2, 0]), jax.random.key(0)
    assert_trees_close(gradient(*args, true_gradient), gradient(*args, None))


@eager_and_jit
def test_beside_explicit_variables_a_closure_gets_no_gradient(wrap):
    def loss(w, scale):
        return fn_with_custom_grad(true_gradient)(lambda w, x: w * x * scale, w)(2.0)

    assert_trees_close(jax.grad(wrap(loss), (0, 1))(3.0, 5.0), (10.0, 0.0))


def test_a_changed_closure_is_seen():
    scale = [2.0]
    for decorate in fn_with_custom_grad(true_gradient), recompute_grad:
        fn = decorate(lambda x: scale[0] * x)
        before = jax.value_and_grad(fn)(1.0)
        scale[0] *= 2
        assert_trees_close(jax.value_and_grad(fn)(1.0), (2 * before[0], 2 * before[1]))


def test_pytrees_reach_the_rule_as_flat_lists_and_none_is_zero():
    def grad_fn(*lists):
        assert [type(x) for x in lists] == [list] * 4
        assert [len(x) for x in lists] == [3, 2, 2, 2]
        _, _, outputs, output_grads = lists
        return [outputs[0], None, None], [None, output_grads[0]]

    def loss(variables, pair):
        fn = fn_with_custom_grad(grad_fn)(lambda v, p, n: (v["a"] * p[0] + v["b"], n), variables)
        y, n = fn(pair, 7)
        return y * n

    grads = jax.grad(loss, (0, 1))({"a": 2.0, "b": 1.0}, [3.0, 4.0])
    assert_trees_close(grads, ({"a": 0.0, "b": 7.0}, [7.0, 0.0]))


def test_sparse_and_wider_gradients_take_the_form_of_the_variable():
    def grad_fn(inputs, variables, outputs, output_grads):
        return [None], [IndexedSlices(output_grads[0].astype(jnp.float32), inputs[0], None)]

    lookup = explicit(grad_fn, lambda table, ids: table[ids])
    grad = jax.grad(lambda t: lookup(t, jnp.array([2, 2, 0])).sum())(jnp.ones(3, jnp.bfloat16))
    assert grad.dtype == jnp.bfloat16 and grad.tolist() == [1, 0, 2]


def test_a_second_derivative_also_goes_through_the_rule():
    @fn_with_custom_grad(lambda inputs, variables, outputs, grads: ([outputs[0] * grads[0]], []))
    def opaque_exp(x):
        return jax.lax.stop_gradient(jnp.exp(x))

    assert_trees_close(jax.grad(jax.grad(opaque_exp))(1.0), np.e)


def test_the_rule_works_in_a_flax_module():
    nn = require("flax.linen")

    class Layer(nn.Module):
        grad_fn: object

        @nn.compact
        def __call__(self, x):
            w = self.param("w", nn.initializers.ones, (3, 2))
            return fn_with_custom_grad(self.grad_fn)(lambda w, x: jnp.tanh(x @ w), w)(x)

    (x,) = uniform((4, 3))
    params = Layer(doubled).init(jax.random.key(0), x)
    plain, _ = mean_and_gradients(jax.jit(Layer(None).apply), params, x)
    custom, _ = mean_and_gradients(jax.jit(Layer(doubled).apply), params, x)
    assert_trees_close(custom, jax.tree.map(lambda grad: 2 * grad, plain))


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (None, TypeError, "pair of lists"),
        ([np.ones(2)], TypeError, "pair of lists"),
        ((np.ones(2), [None]), TypeError, "`grad_inputs` as a list"),
        (([], [None]), ValueError, "0 `grad_inputs` for 1 `inputs`"),
        (([None], [None, None]), ValueError, "2 `grad_vars` for 1 `variables`"),
        (([None], [np.ones(3)]), ValueError, r"\(3,\) as `grad_vars\[0\]`.*\(2,\)"),
        (([1.0], [None]), ValueError, r"\(\) as `grad_inputs\[0\]`"),
        (([None], [{"w": np.ones(2)}]), TypeError, "not a pytree"),
        (([1j * np.ones(2)], [None]), TypeError, "complex"),
    ],
)
def test_a_malformed_result_is_explained(result, error, message):
    def product(w, x):
        return w * x

    with pytest.raises(error, match=f"of `product`.*{message}"):
        mean_and_gradients(explicit(lambda *lists: result, product), jnp.ones(2), jnp.ones(2))


def test_arguments_are_validated():
    with pytest.raises(TypeError, match="`grad_fn` must be a function"):
        fn_with_custom_grad(3)
    with pytest.raises(TypeError, match="`fn` must be a function"):
        recompute_grad(True)
    with pytest.raises(ValueError, match=r"`inputs\[1\]` must be an array"):
        fn_with_custom_grad(numbered)(lambda x, mode: x)(1.0, "fast")
    with pytest.raises(ValueError, match=r"`args\[1\]` must be an array"):
        recompute_grad(lambda x, mode: x)(1.0, "fast")


def test_wrappers_keep_the_name_and_show_the_parameters_that_remain():
    wrapped = fn_with_custom_grad(numbered)(model, jnp.ones(1))
    assert (wrapped.__name__, str(inspect.signature(wrapped))) == ("model", "(a, b, c)")
    assert str(inspect.signature(recompute_grad(flagged_stack))) == "(weights, x)"


def stack(weights, x):
    for w in weights:
        x = jax.nn.relu(jax.nn.standardize(x) @ w)
    return x.sum()


def flagged_stack(weights, x, is_recomputing):
    return stack(weights, x)


def stack_point():
    x, *weights = uniform((3, 1, 3), (3, 10), (10, 10), (10, 10))
    return [w - 0.5 for w in weights], x


@functools.cache
def plain_stack_result():
    return jax.value_and_grad(stack)(*stack_point())


@pytest.mark.parametrize("fn", [stack, flagged_stack])
@pytest.mark.parametrize("use_data_dep", [False, True])
@pytest.mark.parametrize("tupleize_grads", [False, True])
def test_g5_recomputing_changes_nothing(fn, use_data_dep, tupleize_grads):
    wrapped = recompute_grad(use_data_dep=use_data_dep, tupleize_grads=tupleize_grads)(fn)
    assert_trees_close(jax.value_and_grad(wrapped)(*stack_point()), plain_stack_result())


@pytest.mark.parametrize("fn", [stack, flagged_stack])
def test_only_the_inputs_are_kept(fn):
    def kept(fn):
        pullback = jax.eval_shape(lambda *args: jax.vjp(fn, *args)[1], *stack_point())
        return sum(leaf.size for leaf in jax.tree.leaves(pullback))

    inputs = sum(leaf.size for leaf in jax.tree.leaves(stack_point()))
    assert kept(recompute_grad(fn)) == inputs < kept(stack)


def test_the_compiled_program_is_as_small_as_with_jax_checkpoint():
    def scratch(decorate):
        def block(x, w, is_recomputing=False):
            return jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w) @ w)

        def loss(x, w):
            for _ in range(4):
                x = decorate(block)(x, w)
            return x.sum()

        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(*uniform((4096, 16), (16, 16)))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(recompute_grad) <= scratch(jax.checkpoint)


def test_recomputing_under_shard_map_with_a_replicated_weight():
    def gradients(decorate):
        fn = jax.shard_map(
            decorate(lambda w, x, is_recomputing=False: jnp.sin(w * x)),
            mesh=jax.sharding.Mesh(jax.devices()[:1], ("batch",)),
            in_specs=(jax.P(), jax.P("batch")),
            out_specs=jax.P("batch"),
        )
        return jax.jit(jax.grad(lambda args: fn(*args).sum()))(uniform((), (4,)))

    assert_trees_close(gradients(recompute_grad), gradients(lambda fn: fn))


def test_is_recomputing_tells_the_runs_apart():
    seen = []

    @recompute_grad
    def fn(x, is_recomputing=None):
        seen.append(is_recomputing)
        return x * (3 if is_recomputing else 2)

    assert fn(1.0) == 2
    assert seen == [False]
    assert jax.value_and_grad(fn)(1.0) == (2, 3)
    assert seen == [False, False, True]


def test_the_second_run_sees_a_loop_variable_as_the_first_did():
    def product(x):
        for factor in 2.0, 5.0:
            x = recompute_grad(lambda x, is_recomputing: factor * x)(x)  # noqa: B023
        return x

    assert jax.grad(product)(1.0) == 10


@eager_and_jit
@pytest.mark.parametrize("flagged", [False, True])
def test_recomputing_differentiates_closures_and_keywords(wrap, flagged):
    def loss(w, b, x, ids, decorate):
        def fn(x, *, bias, is_recomputing=False):
            return jnp.sin(w[ids] * x + bias), ids

        unflagged = lambda x, bias: fn(x, bias=bias)  # noqa: E731
        return decorate(fn if flagged else unflagged)(x, bias=b)[0].sum()

    def gradient(decorate):
        fn = wrap(functools.partial(loss, decorate=decorate))
        return jax.grad(fn, (0, 1, 2))(*uniform((3,), (2,), (2,)), jnp.array([2, 0]))

    with jax.checking_leaks():
        recomputed = gradient(recompute_grad)
    assert_trees_close(recomputed, gradient(lambda fn: fn))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda a, b, x: b * x, "different traced arrays"),
        (lambda a, b, x: x, "different traced arrays"),
        (lambda a, b, x: (a * x)[None], "same shapes and dtypes"),
    ],
)
def test_the_second_run_must_mirror_the_first(second, message):
    def loss(a, b):
        fn = recompute_grad(lambda x, is_recomputing: second(a, b, x) if is_recomputing else a * x)
        return fn(1.0)

    with pytest.raises(ValueError, match=message):
        jax.grad(loss, (0, 1))(2.0, 3.0)
