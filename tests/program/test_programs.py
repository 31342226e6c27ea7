"""Functions and arguments as people write them, each with a sound rule in it and a broken one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental import sparse
from libraries import require
from twins import names, normal, on_host, scaled, sine, with_slope

from jgradcheck import check


def sharded(f):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    local = lambda x: jax.lax.psum(f(x), "rows")  # noqa: E731
    return jax.shard_map(local, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P())


def dropout(f):
    return lambda x: f(x) * jax.random.bernoulli(jax.random.key(3), 0.7, x.shape)


def counted(f):
    calls = jax.new_ref(jnp.zeros(()))

    def fn(x):
        calls[...] += 1.0
        return f(x)

    fn.calls = calls
    return fn


WRAPPERS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.scan(lambda c, row: (f(c + row), c), x[0], x),
    "cond": lambda f: lambda x: jax.lax.cond(x.sum() < 99, f, jnp.cos, x),
    "all_of_them": lambda f: jax.jit(
        jax.vmap(WRAPPERS["scan"](jax.checkpoint(WRAPPERS["cond"](f))))
    ),
    "shard_map": sharded,
    "dropout": dropout,
    "ref": counted,
    "solve": lambda f: lambda x: jnp.linalg.solve(x[:3] + 4 * jnp.eye(3), f(x[3])),
}


def assert_twins(make, *args, error=1e-3, **options):
    """`make(rule)` passes with a sound sine, and with a broken one fails and names it."""
    sound = check(make(sine()), *args, **options)
    assert sound.ok, sound
    broken = check(make(sine(1 + error)), *args, **options)
    assert (broken.verdict, names(broken)) == ("fail", {"suspect"}), broken
    return sound


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_transformations(wrapper):
    assert_twins(WRAPPERS[wrapper], normal(4, 3))


def test_a_closed_over_ref_is_left_as_it_was():
    fn = counted(jnp.sin)
    assert check(fn, normal(3)).ok
    assert fn.calls[...] == 0


def test_while_loop_in_forward_mode():
    def make(f):
        return lambda x: jax.lax.while_loop(lambda y: y < 20, lambda y: y * (2 + f(x)), x)

    assert_twins(make, 1.1, error=0.1, modes=("fwd",))


@pytest.mark.parametrize("modes", [("rev",), ("fwd",), ("rev", "fwd")])
def test_higher_orders(modes):
    sound = check(jnp.sin, normal(3), order=3, modes=modes)
    assert sound.ok
    assert [(x.order, x.mode) for x in sound.leaves] == [(k, m) for k in (1, 2, 3) for m in modes]
    detached = with_slope(jnp.sin, lambda x: jax.lax.stop_gradient(jnp.cos(x)))
    broken = check(detached, normal(3), order=2, modes=modes)
    assert {(x.order, str(x.verdict)) for x in broken.leaves} == {(1, "pass"), (2, "fail")}
    assert names(broken) == {"suspect"}


def test_second_order_covers_the_cotangent():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * jax.lax.stop_gradient(g),))
    assert check(double, normal(3)).ok
    report = check(double, normal(3), order=2)
    assert (report.verdict, names(report)) == ("fail", {"double"})
    assert "cotangent of output" in report.culprits[0].why


def test_mixed_pytrees_hold_everything_else_fixed():
    def make(f):
        def fn(tree, scale, count, name, key, nothing):
            assert (count, name, nothing) == (3, "tag", None)
            noise = jax.random.normal(key, (2,))
            y = f(tree["a"][0])[tree["ids"]] * scale + noise + tree["empty"].sum()
            return {"y": y, "count": count, "name": name, "empty": tree["empty"]}

        return fn

    tree = {"a": [np.array([0.1, 0.7, 2.0])], "ids": np.array([2, 0]), "empty": jnp.zeros((0, 3))}
    report = assert_twins(make, tree, 2.5, 3, "tag", jax.random.key(0), None)
    assert [leaf.path for leaf in report.leaves] == ["tree['a'][0]", "tree['empty']", "scale"]


def test_sparse_matrix():
    matrix = sparse.BCOO.fromdense(normal(4, 4) * np.eye(4, k=1, dtype="f4"))
    assert_twins(lambda f: lambda a, v: f(a @ v), matrix, normal(4))


def test_linen_attention_with_its_zero_key_bias():
    nn = require("flax.linen")
    attention, x = nn.MultiHeadDotProductAttention(2), normal(1, 4, 4)
    params = jax.jit(attention.init)(jax.random.key(0), x)
    report = assert_twins(lambda f: lambda p: f(attention.apply(p, x)).sum(), params)
    zero = [leaf.path for leaf in report.leaves if leaf.sensitivity == np.inf]
    assert zero == ["p['params']['key']['bias']"]


@pytest.mark.slow
def test_nnx_module_with_state():
    nnx = require("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
    )
    assert_twins(lambda f: lambda model, x: f(model(x)), model, normal(6, 3))
    assert not model.layers[1].mean[...].any()


def test_equinox_module_with_function_leaves():
    eqx = require("equinox")
    model = eqx.nn.MLP(3, 2, 4, 1, activation=jax.nn.softplus, key=jax.random.key(0))
    report = assert_twins(lambda f: lambda model, x: f(model(x)), model, normal(3))
    assert report.leaves[0].path == "model.layers[0].weight"


@pytest.mark.slow
def test_diffrax():
    diffrax = require("diffrax")

    def make(f):
        def solve(rate):
            term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
            return diffrax.diffeqsolve(
                term, diffrax.Heun(), 0, 1, 0.125, 1.0, f(rate), max_steps=16
            ).ys

        return solve

    assert_twins(make, 0.7, error=0.02)


@pytest.mark.slow
def test_optimistix_and_lineax():
    optx, lx = require("optimistix"), require("lineax")

    def make(f):
        def fn(a, b):
            root = optx.root_find(lambda u, b: u + u**3 - b, optx.Newton(1e-5, 1e-5), 0 * b, f(b))
            return lx.linear_solve(lx.MatrixLinearOperator(a + 4 * jnp.eye(3)), root.value).value

        return fn

    assert_twins(make, normal(3, 3), normal(3), error=0.02)


@pytest.mark.pinned_only
@pytest.mark.parametrize(("steps", "verdict"), [(200, "pass"), (6, "fail")])
def test_an_adjoint_iteration_must_converge(steps, verdict):
    def layer(x, z):
        return jnp.tanh(0.6 * z + x)

    @jax.custom_vjp
    def fixed_point(x):
        return jax.lax.while_loop(
            lambda z: abs(layer(x, z) - z).max() > 1e-6, lambda z: layer(x, z), x
        )

    def backward(saved, g):
        pull = jax.vjp(layer, *saved)[1]
        return pull(jax.lax.fori_loop(0, steps, lambda _, u: g + pull(u)[1], g))[:1]

    fixed_point.defvjp(lambda x: (fixed_point(x), (x, fixed_point(x))), backward)
    assert check(fixed_point, normal(5) / 8).verdict == verdict


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_pallas_kernel(dtype):
    def kernel(x_ref, y_ref):
        y_ref[...] = (jnp.sin(x_ref[...].astype(jnp.float32)) + pl.program_id(0)).astype(dtype)

    def call(x):
        block, result = pl.BlockSpec((2,), lambda i: (i,)), jax.ShapeDtypeStruct(x.shape, dtype)
        layout = {"grid": (2,), "in_specs": [block], "out_specs": block}
        return pl.pallas_call(kernel, result, **layout, interpret=True)(x)

    x = normal(4, dtype=dtype)
    assert check(with_slope(call, jnp.cos), x).ok
    assert names(check(with_slope(call, lambda x: 1.02 * jnp.cos(x)), x)) == {"suspect"}


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_callback_with_no_batching_rule(factor, verdict):
    fn = with_slope(lambda x: on_host(np.sin, x), lambda x: factor * on_host(np.cos, x))
    assert check(fn, normal(5)).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_python_control_flow_on_values(factor, verdict):
    report = check(lambda x: scaled(jnp.sin, factor)(x) if x.sum() < 99 else x, normal(3))
    assert report.verdict == verdict
    assert "cannot be traced" in report.notes[0]


@pytest.mark.parametrize(("sign", "culprits"), [(1, set()), (-1, {"exp"})])
def test_numpy_inside_a_rule(sign, culprits):
    @jax.custom_vjp
    def exp(x):
        return jnp.asarray(np.exp(np.asarray(x)))

    exp.defvjp(lambda x: (exp(x),) * 2, lambda y, g: (sign * g * y,))
    report = check(exp, normal(3))
    assert (report.ok, names(report)) == (sign == 1, culprits)


@pytest.mark.pinned_only
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.3, "fail")])
def test_a_cast_hidden_in_untraceable_code(factor, verdict):
    def fn(x):
        rounded = x.at[3].set(x[3].astype(jnp.bfloat16).astype(x.dtype))
        return sine(factor)(rounded) if x[0] < 99 else x

    assert check(fn, normal(200)).verdict == verdict


def test_debug_prints_are_not_repeated_for_each_step(capsys):
    def fn(x):
        jax.debug.print("seen")
        return jnp.sin(x)

    assert check(fn, normal(3)).ok
    jax.effects_barrier()
    assert capsys.readouterr().out.count("seen") == 1
