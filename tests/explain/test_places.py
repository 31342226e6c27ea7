"""The culprit is the place to edit, and a convention is called by its name."""

import jax
import jax.numpy as jnp
import pytest
from libraries import require
from twins import names, normal, sine

from jgradcheck import audit, check, fn_with_custom_grad

X = normal(3)


def squash(x):
    return jnp.tanh(x)


def plain_vjp(_):
    rule = jax.custom_vjp(squash)
    rule.defvjp(lambda x: (squash(x), None), backward := lambda _, g: (2 * g,))
    return rule, backward


def with_defjvps(_):
    rule = jax.custom_jvp(squash)
    rule.defjvps(jvp := lambda t, y, x: 2 * t)
    return rule, jvp


def equinox_vjp(eqx):
    rule = eqx.filter_custom_vjp(squash)
    rule.def_fwd(lambda perturbed, x: (squash(x), None))
    rule.def_bwd(backward := lambda saved, g, perturbed, x: 2 * g)
    return rule, backward


def equinox_jvp(eqx):
    rule = eqx.filter_custom_jvp(squash)
    rule.def_jvp(jvp := lambda xs, ts: (rule(*xs), 2 * ts[0]))
    return rule, jvp


def our_wrapper(_):
    def backward(inputs, variables, outputs, output_grads):
        return [2 * output_grads[0]], []

    return fn_with_custom_grad(backward)(squash), backward


@pytest.mark.parametrize("wrap", [plain_vjp, with_defjvps, equinox_vjp, equinox_jvp, our_wrapper])
def test_both_functions_of_a_rule_are_shown(wrap):
    rule, derivative = wrap(require("equinox") if "equinox" in wrap.__name__ else None)
    (culprit,) = check(lambda x: jax.vmap(rule)(x), X).culprits
    assert (culprit.name, culprit.line) == ("squash", squash.__code__.co_firstlineno)
    assert f"{__file__}:{derivative.__code__.co_firstlineno}." in culprit.why


def test_custom_gradient_is_named_for_its_function():
    @jax.custom_gradient
    def doubled(x):
        return x, lambda g: 2 * g

    assert names(check(lambda x: doubled(x), X)) == {"doubled"}


@pytest.mark.parametrize(("factor", "culprits"), [(6, set()), (3, {"cube_backward"})])
def test_the_rule_of_a_backward_function(factor, culprits):
    @jax.custom_vjp
    def cube_backward(x, g):
        return 3 * x**2 * g

    cube_backward.defvjp(
        lambda x, g: (cube_backward(x, g), (x, g)),
        lambda saved, h: (factor * saved[0] * saved[1] * h, 3 * saved[0] ** 2 * h),
    )
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (cube(x), x), lambda x, g: (cube_backward(x, g),))
    report = check(cube, X, order=2)
    assert (report.ok, names(report)) == (not culprits, culprits)


def test_a_nan_is_traced_to_the_decomposition():
    def exponential(a):
        values, vectors = jnp.linalg.eigh(a)
        return (vectors * jnp.exp(values)) @ vectors.T

    assert check(exponential, jnp.diag(jnp.array([1.0, 2.0])))
    (culprit,) = check(exponential, jnp.eye(2)).culprits
    assert "`eigh`" in culprit.why and "mul" not in culprit.why


def test_a_nan_is_traced_to_the_row_with_nothing_to_attend_to():
    def masked(scores, rows):
        return jnp.where(jnp.arange(2)[:, None] < rows, scores, -jnp.inf)

    def weights(scores):
        shifted = jnp.exp(scores - scores.max(-1, keepdims=True))
        return shifted / shifted.sum(-1, keepdims=True)

    def attend(x, rows):
        return (weights(masked(x @ x.T, rows)) @ x)[0]

    assert check(attend, normal(2, 2), 2)
    assert names(check(attend, normal(2, 2), 1)) == {"weights"}


def test_a_sum_that_stalls_is_traced_to_its_line():
    def repeated(table, count):
        def add(total, k):
            return total + (table * k).astype(jnp.float32), None

        return jax.lax.scan(add, jnp.zeros(3), jnp.ones(count, table.dtype))[0]

    table = X.astype(jnp.bfloat16)
    assert check(repeated, table, 8)
    report = check(repeated, table, 2048)
    assert (report.verdict, names(report)) == ("fail", {"repeated"})


@pytest.mark.pinned_only
@pytest.mark.parametrize("kind", ["symmetric", "lower"])
def test_an_unread_triangle_suggests_the_constraint_that_passes(kind):
    def read(a):
        return jnp.tril(a) + (kind == "symmetric") * jnp.tril(a, -1).T

    square = jax.custom_jvp(lambda a: read(a) @ read(a))
    square.defjvps(lambda t, _, a: t @ read(a) + read(a) @ t)
    a = read(normal(3, 3))
    assert f"constrain={{'a': '{kind}'}}" in check(square, a).leaves[0].detail
    assert check(square, a, constrain={"a": kind})
    assert "constrain" not in str(check(lambda a: sine(2)(jnp.tril(a)), a))


def test_eigenvectors_mention_their_phase():
    def vectors(m):
        return jnp.linalg.eigh(m + m.conj().T)[1]

    m = normal(2, 2, dtype=jnp.complex64)
    assert "arbitrary phase" in check(vectors, m).culprits[0].why
    assert check(lambda m: abs(vectors(m)), m)


@pytest.mark.pinned_only
@pytest.mark.parametrize(
    ("slope", "called"),
    [
        (lambda t, z: 2 * z.conj() * t, True),
        (lambda t, z: (z + z.conj()) * t, True),
        (lambda t, z: 3 * z * t, False),
    ],
)
def test_a_conjugate_is_called_that_behind_real_parameters(slope, called):
    square = jax.custom_jvp(lambda z: z * z)
    square.defjvps(lambda t, _, z: slope(t, z))
    (culprit,) = check(lambda x: abs(square(x * (1 + 2j)) + 1), X).culprits
    assert ("missing conjugate" in culprit.why) is called


def potentials(second):
    """Only their sum is fixed. The rule shares a change between them, if `second` is a half."""
    rule = jax.custom_jvp(lambda c: (c, 0 * c))
    rule.defjvp(lambda cs, ts: (rule(*cs), (ts[0] / 2, ts[0] * second)))
    return rule


@pytest.mark.pinned_only
def test_a_choice_of_gauge_does_not_fail():
    report = audit(lambda c: jnp.exp(sum(potentials(0.5)(c))), X)
    assert report.verdict == "inconclusive" and "arbitrary choice" in report.leaves[0].detail
    assert audit(lambda c: jnp.exp(sum(potentials(0.4)(c))), X).verdict == "fail"
    assert audit(lambda c: jnp.subtract(*potentials(0.5)(c)), X).verdict == "fail"


@pytest.mark.pinned_only
def test_a_choice_of_gauge_is_not_blamed_for_another_fault():
    assert names(check(lambda c: sine(2)(sum(potentials(0.5)(c))), X)) == {"suspect"}


@pytest.mark.parametrize("use", [jnp.sum, lambda y: y[1] ** 2])
def test_a_fault_that_the_function_merely_hides_is_no_gauge(use):
    flip = jax.custom_jvp(lambda x: x[::-1])
    flip.defjvps(lambda t, _, x: t)
    assert audit(lambda x: use(flip(x)), X).verdict == "fail"


def test_a_batching_rule_in_the_backward_pass_is_pointed_at():
    @jax.custom_batching.custom_vmap
    def centred(g):
        return g - g.mean()

    @centred.def_vmap
    def mixes_examples(size, batched, g):
        return g - g.mean(), True

    @jax.custom_vjp
    def centre(x):
        return x - x.mean()

    centre.defvjp(lambda x: (centre(x), None), lambda _, g: (centred(g),))
    assert check(centre, normal(4))
    (culprit,) = check(jax.vmap(centre), normal(3, 4)).culprits
    assert culprit.name == "centre"
    assert "under vmap, through the batching rule `mixes_examples`" in culprit.why
