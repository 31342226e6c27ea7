"""The derivatives that are written without `custom_vjp` or `custom_jvp`, and a call's context."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend import core
from jax.interpreters import ad, batching, mlir

import jgradcheck

X = np.array([0.6, 1.7], np.float32)
A = np.array([[3.0, 1.0], [-1.0, 2.0]], np.float32)
TWINS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])

pytestmark = pytest.mark.usefixtures("keep_compiled_code")


def primitive(name, function):
    made = core.Primitive(name)
    made.def_impl(function)
    made.def_abstract_eval(lambda x: x)
    mlir.register_lowering(made, mlir.lower_fun(function, multiple_results=False))
    batching.defvectorized(made)
    return made


def with_jvp_rule(factor):
    square = primitive("square", lambda x: x * x)
    ad.defjvp(square, lambda t, x: 2 * factor * x * t)
    return lambda x: square.bind(x)


def with_transpose_rule(factor):
    triple = primitive("triple", lambda x: 3 * x)
    ad.deflinear2(triple, lambda g, _: [3 * factor * g])
    return lambda x: triple.bind(x)


def with_linear_call(factor):
    def product(x):
        return jax.custom_derivatives.linear_call(
            lambda a, x: a @ x, lambda a, g: factor * a.T @ g, jnp.asarray(A), x
        )

    return product


def with_custom_root(factor):
    def root(a):
        return jax.lax.custom_root(
            lambda x: x * x - a, a, lambda *_: jnp.sqrt(a), lambda g, y: factor * y / g(jnp.ones(2))
        )

    return root


def with_custom_linear_solve(factor):
    def solve(b):
        inverse = np.linalg.inv(A)
        return jax.lax.custom_linear_solve(
            lambda x: A @ x, b, lambda _, b: inverse @ b, lambda _, b: factor * inverse.T @ b
        )

    return solve


KINDS = pytest.mark.parametrize(
    ("make", "name", "kind"),
    [
        (with_jvp_rule, "square", "primitive"),
        (with_transpose_rule, "triple", "primitive"),
        (with_linear_call, "product", "linear_call"),
        (with_custom_root, "root", "custom_root"),
        (with_custom_linear_solve, "solve", "custom_linear_solve"),
    ],
)


def called(run, package=__file__):
    with jgradcheck.watch(package) as watch:
        run()
    return [rule for rule in watch.report.rules if rule.calls]


@TWINS
@KINDS
def test_a_watch_checks_each_kind(make, name, kind, factor, verdict):
    fn = make(factor)
    rules = called(lambda: jax.jit(jax.grad(lambda x: jax.nn.relu(fn(x)).sum()))(X))
    assert [(r.name, r.kind, r.verdict, r.file) for r in rules] == [(name, kind, verdict, __file__)]


@TWINS
@KINDS
def test_an_audit_checks_each_kind(make, name, kind, factor, verdict):
    fn = make(factor)
    report = jgradcheck.audit(lambda x: jnp.sin(fn(x)), X)
    assert [(r.name, r.kind, r.verdict) for r in report.rules] == [(name, kind, verdict)]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (2, "fail")])
def test_a_primitive_that_only_stops_the_gradient_raises_no_alarm(factor, verdict):
    stop = primitive("stop", lambda x: factor * x)
    ad.defjvp(stop, lambda t, _: 0 * t)
    assert [rule.verdict for rule in called(lambda: stop.bind(X))] == [verdict]


@pytest.mark.parametrize(
    ("factor", "share", "verdict"), [(1, 1, "pass"), (2, 1, "fail"), (1, 0, "inconclusive")]
)
def test_a_primitive_that_gets_an_operand_and_its_inverse(factor, share, verdict):
    divide = core.Primitive("divide")
    divide.def_impl(lambda a, inverse, b: inverse * b)
    divide.def_abstract_eval(lambda a, inverse, b: b)
    mlir.register_lowering(divide, mlir.lower_fun(divide.impl, multiple_results=False))
    batching.defbroadcasting(divide)
    of_divisor = lambda t, a, inverse, b: -factor * t * inverse**2 * b  # noqa: E731
    ad.defjvp(divide, of_divisor, None, lambda t, a, inverse, b: inverse * t)

    def quotient(a, b):
        divisor = 3 + share * a
        return divide.bind(divisor, jax.lax.stop_gradient(1 / divisor), b)

    assert jgradcheck.audit(quotient, X, X).verdict == verdict


@TWINS
def test_a_transposed_solve_counts_though_only_the_matrix_moves(factor, verdict):
    def solve(a, unused):
        return jax.lax.custom_linear_solve(
            lambda x: a @ x,
            X + 0 * unused,
            lambda _, b: jnp.linalg.solve(a, b),
            lambda _, b: factor * jnp.linalg.solve(a.T, b),
        )

    assert jgradcheck.audit(solve, A, X).verdict == verdict


def test_the_primitives_of_jax_are_rules_only_if_jax_is_named():
    x = jnp.asarray(X)
    assert not called(lambda: jax.lax.erf(x))
    rules = called(lambda: jax.lax.erf(x), "jax._src.lax.special")
    assert [(rule.name, rule.verdict) for rule in rules] == [("erf", "pass")]


def sine_whose_rule_reads(is_as_in_the_call, factor):
    @jax.custom_jvp
    def wave(x):
        return jnp.sin(x)

    wave.defjvps(lambda t, _, x: t * jnp.cos(x) * (factor if is_as_in_the_call() else 3 - factor))
    return wave


CONTEXTS = {
    "precision": (
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.config.jax_default_matmul_precision == "highest",
    ),
    "mesh": (
        lambda: jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))),
        lambda: "d" in jax.sharding.get_abstract_mesh().axis_names,
    ),
}


@TWINS
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_rule_is_checked_in_the_context_of_its_call(context, factor, verdict):
    enter, is_inside = CONTEXTS[context]

    def program():
        with enter():
            jax.jit(sine_whose_rule_reads(is_inside, factor))(X)

    assert [rule.verdict for rule in called(program)] == [verdict]


@TWINS
def test_a_kernel_is_interpreted_if_it_was_in_the_call(factor, verdict):
    def kernel(x, out):
        out[...] = jnp.sin(x[...])

    @jax.custom_jvp
    def wave(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    wave.defjvps(lambda t, _, x: factor * t * jnp.cos(x))

    def program():
        with pltpu.force_tpu_interpret_mode():
            wave(X[None])

    assert [rule.verdict for rule in called(program)] == [verdict]


@TWINS
def test_a_numpy_array_has_the_values_of_the_call(factor, verdict):
    scales = np.full(2, factor, "float32")

    @jax.custom_jvp
    def scaled(x):
        return x * scales

    scaled.defjvps(lambda t, _, x: t)

    def program():
        scaled(X)
        scales[:] = 3 - factor

    assert [rule.verdict for rule in called(program)] == [verdict]
    np.testing.assert_array_equal(scales, 3 - factor)
