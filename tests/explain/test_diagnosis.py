"""A failure names the entry, the pattern, and the rule or line."""

import inspect
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from twins import names, normal, on_host, scaled, sine, tampered, with_slope

from jgradcheck import Cause, audit, check, compare


def source_of(culprit):
    return linecache.getline(culprit.file, culprit.line)


@pytest.mark.parametrize(
    ("slope", "is_factor"), [(lambda x: 0.02 * jnp.cos(x), True), (lambda x: 0.02 * x, False)]
)
def test_a_claim_near_zero_is_a_constant_factor_only_if_it_is_proportional(slope, is_factor):
    (leaf,) = check(with_slope(jnp.sin, slope), jnp.float32([0.1, 0.3, 0.6, 0.9])).leaves
    assert (leaf.verdict, leaf.cause is Cause.CONSTANT_FACTOR) == ("fail", is_factor)


@pytest.mark.parametrize(("kept", "cause"), [(0.5, Cause.CONSTANT_FACTOR), (0, Cause.ZERO)])
def test_a_factor_is_that_of_the_quoted_output_and_not_of_our_weights(kept, cause):
    def twice(x):
        return jnp.sin(x).sum(), with_slope(jnp.sin, lambda x: kept * jnp.cos(x))(x).sum()

    (leaf,) = check(twice, normal(4)).leaves
    assert (leaf.output, leaf.cause) == ("output[1]", cause)
    assert ("0.5 times" in leaf.detail) == bool(kept)


@pytest.mark.parametrize(("factor", "in_float64"), [(1.0002, True), (1.5, False)])
def test_the_quoted_figures_show_the_fault_and_not_the_rounding(factor, in_float64):
    def loss(w):
        return jnp.sin(scaled(jnp.exp, factor)(w).astype(jnp.bfloat16)).sum(dtype="f4")

    (leaf,) = check(loss, normal(4)).leaves
    assert leaf.analytic / leaf.numeric - 1 == pytest.approx(factor - 1, rel=0.5)
    assert ("from float64" in leaf.detail) == in_float64


def test_the_worst_entry_has_both_values():
    x = normal(4, 3)
    report = check(lambda x: {"y": tampered(jnp.sin, lambda g: g.at[2, 1].multiply(1.5))(x)}, x)
    (leaf,) = report.leaves
    assert (leaf.index, leaf.output, leaf.extent) == ((2, 1), "output['y'][2, 1]", "one entry")
    assert leaf.numeric == pytest.approx(np.cos(np.float64(x[2, 1])), abs=leaf.uncertainty)
    assert leaf.uncertainty < 1e-8
    assert leaf.analytic == pytest.approx(1.5 * leaf.numeric)
    assert "x[2, 1]: off by 50%" in str(report)
    assert "[2, 1] that is off by 50%" in report.culprits[0].why


def test_a_pass_names_no_entry():
    (leaf,) = check(jnp.sin, normal(3)).leaves
    assert {leaf.cause, leaf.index, leaf.extent, leaf.analytic, leaf.slopes} == {None}


@pytest.mark.slow
def test_one_entry_among_four_million():
    broken = tampered(lambda x: jnp.square(x).sum(), lambda g: g.at[1234, 567].multiply(1.5))
    report = check(broken, normal(2000, 2000))
    assert (report.leaves[0].index, report.leaves[0].extent) == ((1234, 567), "one entry")
    # With JAX 0.7 the first differences are less clear, and the judge asks for more directions.
    assert report.evaluations <= (400 if jax.__version_info__ >= (0, 8) else 600)


@pytest.mark.parametrize("shape", [(5, 4), (40, 30)])
@pytest.mark.parametrize(
    ("where", "extent"),
    [
        (np.s_[3], "row 3"),
        (np.s_[:, 2], "column 2"),
        (np.s_[1:4], "rows 1 to 3"),
        (np.s_[1:3, 2:4], "the block [1:3, 2:4]"),
        (np.s_[:], "the whole leaf"),
    ],
)
def test_extent(shape, where, extent):
    report = check(tampered(jnp.exp, lambda g: g.at[where].multiply(2)), normal(*shape))
    assert report.leaves[0].extent == extent


@pytest.mark.parametrize(
    ("spoil", "dtype", "cause"),
    [
        (lambda g: -g, jnp.float32, Cause.FLIPPED_SIGN),
        (lambda g: 4 * g, jnp.bfloat16, Cause.CONSTANT_FACTOR),
        (jnp.conj, jnp.complex64, Cause.MISSING_CONJUGATE),
        (jnp.transpose, jnp.float32, Cause.TRANSPOSED),
        (lambda g: g.at[1].set(0), jnp.float32, Cause.ZERO),
        (lambda g: g.at[1, 1].set(jnp.nan), jnp.float32, Cause.NON_FINITE),
        (lambda g: jnp.roll(g, 1), jnp.float32, None),
        (lambda g: g.at[0, 0].multiply(3), jnp.float32, None),
    ],
)
def test_cause(spoil, dtype, cause):
    report = check(tampered(jnp.exp, spoil), normal(4, 4, dtype=dtype))
    assert (report.verdict, report.leaves[0].cause) == ("fail", cause)
    assert ("no known pattern" in str(report)) == (cause is None)


@pytest.mark.parametrize("mode", ["rev", "fwd"])
@pytest.mark.parametrize(("shift", "cause"), [(0, None), (1e-3, Cause.FORWARD_DIFFERS)])
def test_a_forward_rule_must_give_the_same_value(mode, shift, cause):
    @jax.custom_jvp
    def wave(x):
        return jnp.sin(x)

    wave.defjvp(lambda xs, ts: (jnp.cos(xs[0] - np.pi / 2) + shift, jnp.cos(xs[0]) * ts[0]))
    report = check(lambda x: 2 * wave(x), normal(3), modes=(mode,))
    assert (report.leaves[0].cause, names(report)) == (cause, {"wave"} if cause else set())


def test_a_rule_that_ignores_its_cotangent():
    @jax.custom_vjp
    def total(x):
        return x.sum()

    total.defvjp(lambda x: (x.sum(), x), lambda x, g: (jnp.ones_like(x),))
    report = check(total, normal(3))
    assert names(report) == {"total"}
    assert "not proportional to the cotangent" in report.leaves[0].detail
    assert report.leaves[0].analytic != pytest.approx(report.leaves[0].numeric)


def test_a_culprit_has_its_file_line_and_call_site():
    @jax.custom_jvp
    def wrong(x):
        return jnp.sin(x)

    wrong.defjvps(lambda t, _, x: t)

    def model(x):
        return jax.lax.scan(lambda c, a: (wrong(sine()(c + a)), None), 0.0, x)[0]

    report = check(jax.jit(model), normal(3))
    (culprit,) = report.culprits
    assert (culprit.name, culprit.file) == ("wrong", __file__)
    assert culprit.line == inspect.getsourcelines(wrong.fun)[1]
    assert culprit.call_site == f"{__file__}:{model.__code__.co_firstlineno + 1}"
    assert {(r.name, str(r.verdict)) for r in report.rules} == {
        ("wrong", "fail"),
        ("suspect", "pass"),
    }


def test_nested_rules_blame_the_innermost_faulty_one():
    def outer(inner, factor):
        @jax.custom_jvp
        def shell(x):
            return 2 * inner(x)

        shell.defjvps(lambda t, _, x: factor * 2 * jax.jvp(inner, (x,), (t,))[1])
        return shell

    assert names(check(outer(sine(2.0), 1), normal(3))) == {"suspect"}
    assert names(check(outer(sine(), 2), normal(3))) == {"shell"}


def test_a_faulty_rule_that_is_overridden_is_not_blamed():
    mended = with_slope(sine(2.0), jnp.cos)

    def model(x):
        return mended(x) * jax.lax.stop_gradient(x)

    assert names(check(model, normal(3))) == {"model"}


@pytest.mark.parametrize(("factor", "culprits"), [(1, set()), (1.5, {"softmax"})])
def test_a_rule_is_judged_as_the_program_uses_it(factor, culprits):
    @jax.custom_vjp
    def softmax(x, total):  # Right only if `total` is x's logsumexp and `spare` is not used.
        return jnp.exp(x - total), x * x

    def backward(p, gs):
        return factor * p * (gs[0] - p @ gs[0]), jnp.zeros(())

    softmax.defvjp(lambda *xs: (softmax(*xs), softmax(*xs)[0]), backward)

    def model(x):
        p, _spare = softmax(x, jax.nn.logsumexp(x))
        return sine(2.0)(p)

    assert names(check(model, normal(4))) == culprits | {"suspect"}


def test_a_rule_that_is_wrong_in_one_iteration():
    rule = with_slope(jnp.sin, lambda x: jnp.where(x > 5, 0, jnp.cos(x)))
    assert names(check(lambda x: jax.lax.map(rule, x), jnp.array([1.0, 2, 6, 3]))) == {"suspect"}


def test_only_the_stop_that_matters_is_named():
    def harmless(x):
        return jax.nn.logsumexp(x - jax.lax.stop_gradient(x.max())) + jax.lax.stop_gradient(x.max())

    def cut(x):
        return x * jax.lax.stop_gradient(x)

    assert check(harmless, normal(3)).ok
    (culprit,) = check(lambda x: harmless(jax.jit(cut)(x)), normal(3)).culprits
    assert culprit.name == "cut"
    assert "x * jax.lax.stop_gradient(x)" in source_of(culprit)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda x: jax.lax.map(f, x)])
def test_the_line_where_a_nan_originates(wrap):
    def masked_later(x):  # Its backward NaN is dropped by the inner `where`.
        return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, -1)), 0)

    def trap(x):
        root = jnp.sqrt(x)
        return jnp.where(x > 0, root, 0)

    x = jnp.array([-1.0, 2.0])
    assert check(wrap(masked_later), x).ok
    (culprit,) = check(wrap(lambda x: trap(x) + masked_later(x)), x).culprits
    assert (culprit.name, source_of(culprit).strip()) == ("trap", "root = jnp.sqrt(x)")


def test_a_primitive_with_a_wrong_built_in_rule():
    from jax.extend.core import Primitive
    from jax.interpreters import ad, mlir

    def primitive(slope):
        cube = Primitive("cube")
        cube.def_impl(lambda x: x**3)
        cube.def_abstract_eval(lambda x: x)
        mlir.register_lowering(cube, mlir.lower_fun(lambda x: x**3, multiple_results=False))
        ad.defjvp(cube, lambda t, x: slope * x**2 * t)
        return lambda x: jnp.sin(cube.bind(x))

    assert check(primitive(3), normal(3)).ok
    (culprit,) = check(primitive(2), normal(3)).culprits
    assert (culprit.name, "its primitive rule" in culprit.why) == ("cube", True)
    assert "ad.defjvp(cube" in source_of(culprit)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_an_opaque_half_precision_kernel_in_a_model(factor, verdict):
    @jax.custom_vjp
    def gate(a, b):
        return on_host(lambda a, b: a * np.tanh(b), a, b)

    def backward(saved, g):
        da = on_host(lambda g, b: g * np.tanh(b), g, saved[1])
        return da, on_host(lambda g, a, b: factor * g * a / np.cosh(b) ** 2, g, *saved)

    gate.defvjp(lambda a, b: (gate(a, b), (a, b)), backward)
    x = normal(32, 16, dtype=jnp.bfloat16)
    params = {k: normal(16, 16, dtype=jnp.bfloat16, seed=i) / 4 for i, k in enumerate("ab")}
    report = check(lambda p: jnp.tanh(x + gate(x @ p["a"], x @ p["b"])).astype("f4").var(), params)
    assert (report.verdict, report.leaves[1].verdict) == (verdict, verdict)
    assert [(rule.name, rule.verdict) for rule in report.rules] == [("gate", verdict)]
    assert names(report) == ({"gate"} if factor != 1 else set())


def test_audit_sees_faults_that_cancel():
    def model(x):
        return scaled(jnp.exp, 0.5)(sine(2.0)(x))

    assert check(model, normal(3)).ok
    report = audit(model, normal(3))
    assert (report.verdict, len(report.culprits)) == ("fail", 2)
    assert {rule.kind for rule in report.rules} == {"custom_vjp", "custom_jvp"}
    assert {leaf.cause for leaf in report.leaves} == {Cause.CONSTANT_FACTOR}
    assert "are right, each alone" in str(audit(lambda x: jax.nn.relu(sine()(x)), normal(3)))


def test_audit_does_not_pass_what_it_did_not_check():
    assert audit(jnp.sin, 1.0).verdict == "inconclusive"
    with pytest.raises(TypeError, match="cannot be traced"):
        audit(lambda x: x if x > 0 else -x, 1.0)


def test_compare_checks_values_and_gradients():
    assert "match the reference" in str(compare(sine(), jnp.sin, normal(3)))
    assert names(compare(sine(1.001), jnp.sin, normal(3))) == {"suspect"}
    shifted = compare(lambda x: jnp.sin(x) + 0.001, jnp.sin, normal(3))
    assert (shifted.verdict, shifted.leaves[0].cause) == ("fail", Cause.FORWARD_DIFFERS)
    with pytest.raises(ValueError, match="`reference`"):
        compare(jnp.sin, jnp.sum, normal(3))
    with pytest.raises(TypeError, match="`reference`"):
        compare(jnp.sin, normal(3))


@pytest.mark.parametrize(("slope", "verdict"), [(0.0, "pass"), (1.0, "fail")])
def test_compare_at_a_kink_asks_for_the_same_slope(slope, verdict):
    relu = with_slope(jax.nn.relu, lambda x: jnp.heaviside(x, slope))
    assert compare(relu, jax.nn.relu, jnp.array([0.0, 1.0, -1.0])).verdict == verdict


def test_compare_holds_to_the_references_autodiff():
    def detached(x):
        return x * jax.lax.stop_gradient(x)

    assert (
        compare(with_slope(jnp.square, lambda x: x), detached, normal(3), order=2).verdict == "fail"
    )
    assert compare(with_slope(jnp.square, lambda x: x), detached, normal(3)).ok
    assert compare(jnp.square, detached, normal(3)).verdict == "fail"
    assert compare(sine(), scaled(jnp.sin, 1), normal(3, dtype=jnp.complex64), order=2).ok


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.04, "fail")])
def test_compare_resolves_an_opaque_kernel(factor, verdict):
    kernel = with_slope(lambda x: on_host(np.sin, x), lambda x: factor * jnp.cos(x))
    assert compare(kernel, jnp.sin, normal(64, dtype=jnp.bfloat16)).verdict == verdict
