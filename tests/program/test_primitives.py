"""Primitives that hide a loop or a cast, code that changes, and our own `vmap` and `jit`."""

import gc
import importlib
import inspect
import re
from contextlib import suppress

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import ad, mlir
from twins import names, normal, sine, with_backward, with_slope

from jgradcheck import check, check_grads, explore
from jgradcheck._program.core import known, primitives

TWINS = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.03, "fail")])

# They carry a program that we do not look into, so they keep their dtype.
OPAQUE_CARRIERS = set(
    """
    pallas_call core_map mpmd_map run_state emit_pipeline pipeline_body custom_fusion cudnn_fusion
    custom_partitioning xla_pmap custom_transpose_call custom_jvp_call_jaxpr
    """.split()
)
# These are in a program only while JAX differentiates it.
TRANSIENT = {"custom_lin", "call_hi_primitive_linearized"}


def carries_a_program(primitive):
    rules = (getattr(primitive, name, None) for name in ("impl", "abstract_eval"))
    rules = [*filter(None, rules), getattr(mlir._lowerings.get(primitive), "rule", None)]
    for rule in filter(None, rules):
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(rule).parameters
            if any(re.search("jaxpr|^call$|^callee$|^branches$|^_prim$", p) for p in parameters):
                return True
    return False


def test_every_primitive_that_carries_a_program_is_accounted_for():
    for module in ("pallas", "pallas.tpu", "sparse", "hijax", "compute_on", "xla_metadata"):
        with suppress(ImportError):
            importlib.import_module(f"jax.experimental.{module}")
    gc.unfreeze()  # `conftest.py` hides the older objects.
    found = (x for x in gc.get_objects() if issubclass(type(x), core.Primitive))
    carriers = {p.name for p in found if known.belongs_to_jax(p) and carries_a_program(p)}
    assert {"scan", "cond", "custom_linear_solve"} <= carriers
    handled = known.CALLS | known.HOLDERS | {"call_hi_primitive"}
    assert sorted(carriers - handled - OPAQUE_CARRIERS - TRANSIENT) == []


def square_primitive(implementation, lowered=None, factor=1):
    square = core.Primitive("square")  # JAX has one of that name too.
    square.def_abstract_eval(lambda x: x)
    ad.defjvp(square, lambda t, x: factor * 2 * x * t)
    define(square, implementation, lowered)
    return square


def define(primitive, implementation, lowered=None):
    primitive.def_impl(implementation)
    mlir.register_lowering(primitive, mlir.lower_fun(lowered or implementation, False))


def in_bfloat16(fn):
    return lambda x: fn(x.astype(jnp.bfloat16)).astype(x.dtype)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.5, "fail")])
def test_a_primitive_whose_lowering_narrows_is_not_taken_for_float64(factor, verdict):
    square = square_primitive(jnp.square, in_bfloat16(jnp.square), factor)
    assert check(lambda x: square.bind(x), normal(64)).verdict == verdict


def test_a_primitive_that_a_later_jax_adds_is_opaque(monkeypatch):
    (eqn,) = jax.make_jaxpr(lax.sin)(1.0).eqns
    assert not primitives.is_opaque(eqn)
    monkeypatch.setattr(known, "_NAMES", known._NAMES - {"sin"})
    assert primitives.is_opaque(eqn)
    assert [check(sine(factor), normal(7)).verdict for factor in (1, 1.03)] == ["pass", "fail"]


@pytest.mark.skipif(not hasattr(lax, "scaled_dot"), reason="This JAX has no scaled_dot.")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.3, "fail")])
def test_scaled_dot_computes_in_bfloat16(dtype, factor, verdict):
    w = normal(16, 8, dtype=jnp.bfloat16).astype(dtype)
    product = jax.custom_jvp(lambda x: lax.scaled_dot(x, w, preferred_element_type=jnp.float32))
    product.defjvps(lambda t, _, x: factor * jnp.dot(t, w, preferred_element_type=jnp.float32))
    assert check(product, normal(8, 16, dtype=dtype)).verdict == verdict


@TWINS
def test_ldexp_is_looked_into(factor, verdict):
    report = check(lambda x: jnp.ldexp(sine(factor)(x.astype(jnp.bfloat16)), 2), normal(64))
    assert report.verdict == verdict


@TWINS
def test_the_loop_in_custom_root_is_limited(factor, verdict):
    """Below a = 1 Newton's method never ends."""

    def newton(g, x):
        return lax.while_loop(lambda x: abs(g(x)) > 1e-7, lambda x: x - g(x) / (2 * x), x)

    def root(a):
        def tangent(g, y):
            return factor * y / g(1.0)

        return lax.custom_root(lambda x: x * x - (a - 1), jnp.float32(1), newton, tangent)

    assert check(root, jnp.float32(1.001)).verdict == verdict


@pytest.fixture
def unary():
    """The base of a hijax primitive of one array."""
    hijax = pytest.importorskip("jax.experimental.hijax")
    base = getattr(hijax, "HiPrim", None) or getattr(hijax, "VJPHiPrimitive", None)
    if base is None:
        pytest.skip("This JAX has no hijax primitives with derivatives.")

    class Unary(base):
        def __init__(self, x):
            self.in_avals, self.out_aval, self.params = (jax.typeof(x),), jax.typeof(x), {}
            super().__init__()

    return Unary


def test_a_changed_hijax_primitive_is_compiled_anew_and_named(unary):
    class Cube(unary):
        scale = 1.0

        def expand(self, x):
            return self.scale * x**3

        def vjp_fwd(self, nonzero, x):
            return self(x), x

        def vjp_bwd_retval(self, x, g):
            return (3 * x**2 * g,)

    assert check(lambda x: Cube(x)(x), normal(3)).ok
    Cube.scale = 2.0
    assert names(check(lambda x: Cube(x)(x), normal(3))) == {"Cube"}


@pytest.mark.parametrize("slope", [2, 3])
def test_mode_lin_goes_through_linearize(slope, unary):
    class Square(unary):
        def expand(self, x):
            return x * x

        def jvp(self, primals, tangents):
            return primals[0] ** 2, 2 * primals[0] * tangents[0]

        def lin(self, nonzero, x):
            return x * x, x

        def linearized(self, x, t):
            return slope * x * t

    def outcome(mode):
        try:
            return check_grads(lambda x: Square(x)(x), (normal(3),), 1, [mode])
        except AssertionError as error:
            return error.report.leaves[0].mode

    assert (outcome("fwd"), outcome("lin")) == (None, None if slope == 2 else "lin")


def test_a_mended_primitive_is_compiled_anew():
    square = square_primitive(lambda x: 1.5 * x * x)
    assert check(lambda x: square.bind(x), normal(3)).verdict == "fail"
    define(square, lambda x: x * x)
    assert check(lambda x: square.bind(x), normal(3)).ok


def test_a_configuration_does_not_leak_into_the_next_check():
    def noise(like):
        return jax.random.uniform(jax.random.key(0), like.shape)

    for partitionable, finish in ((True, lambda g: g), (False, lambda g: g * 1.0)):
        with jax.threefry_partitionable(partitionable):
            fn = with_backward(lambda x: x * noise(x), lambda g, x, f=finish: (f(g * noise(g)),))
            assert check(fn, normal(6)).ok


@TWINS
def test_a_batching_rule_that_the_user_never_invokes_has_no_bearing(factor, verdict):
    op = jax.custom_batching.custom_vmap(lambda x: jnp.sin(x))
    op.def_vmap(lambda size, batched, x: (2 * jnp.sin(x), True))
    fn = with_slope(op, lambda x: factor * jnp.cos(x))
    assert check(fn, normal(4), exhaustive=True).verdict == verdict
    if factor == 1:
        assert explore(fn, normal(4), vary="values", budget=256).ok
        assert not check(jax.vmap(fn), normal(2, 4)).ok


@TWINS
def test_what_jit_refuses_runs_eagerly(factor, verdict):
    def guarded(x):
        checkify.check(jnp.all(x > 0), "x must be positive")
        return sine(factor)(jnp.log(x))

    report = check(guarded, jnp.array([0.5, 2.0]))
    assert report.verdict == verdict
    assert any("cannot be compiled" in note for note in report.notes)
    assert names(report) == ({"suspect"} if factor != 1 else set())
    with pytest.raises(Exception, match="x must be positive"):
        check(guarded, jnp.array([-0.5, 2.0]))
