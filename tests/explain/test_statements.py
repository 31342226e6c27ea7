"""A report's numbers are ones that the user gets, and its hints fit their program."""

import linecache
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from twins import names, normal, scaled, sine, with_backward, with_slope

from jgradcheck import Cause, GradientError, Report, check, check_vjp, compare

X = normal(4)
ignores_cotangent = with_backward(jnp.square, lambda g, x: (2 * x,))


def text_of(report):
    return " ".join(str(report).split())


def source_of(culprit):
    return linecache.getline(culprit.file, culprit.line)


# The numbers.


def test_the_gradient_and_its_error_are_those_of_grad():
    report = check(lambda x: -ignores_cotangent(x), 3.0)
    (leaf,) = report.leaves
    assert (leaf.analytic, leaf.numeric, leaf.error) == pytest.approx((6, -6, 2))
    assert (leaf.cotangent, "x: off by 200%\n" in str(report)) == (1, True)


def test_a_rule_that_is_right_for_grad_is_quoted_for_another_cotangent():
    report = check(ignores_cotangent, 3.0)
    (leaf,) = report.leaves
    assert (leaf.cotangent, leaf.analytic, leaf.numeric) == pytest.approx((-1, 6, -6))
    assert "With a cotangent of 1 this entry is right" in leaf.detail
    assert str(Report.from_json(report.to_json())) == str(report)


def test_a_rule_that_is_right_for_each_output_is_quoted_for_their_sum():
    clipped = with_backward(lambda x: x, lambda g, x: (g / jnp.maximum(jnp.count_nonzero(g), 1),))
    (leaf,) = check(clipped, X).leaves
    assert leaf.output == "the sum of the outputs"
    assert (leaf.analytic, leaf.numeric) == pytest.approx((0.25, 1))


def test_the_gradient_is_quoted_in_its_own_dtype():
    def loss(x):
        return sine(1.5)(x).sum()

    x = X.astype(jnp.bfloat16)
    report = check(loss, x)
    (leaf,) = report.leaves
    assert leaf.analytic == float(jax.grad(loss)(x)[leaf.index])
    assert "finite differences" in str(report)
    unclear = replace(report, leaves=(replace(leaf, entry_shows_fault=False),))
    assert "finite differences" not in str(unclear)


@pytest.mark.parametrize(("x", "words"), [(0.0, "0.5 in place of zero"), (0.5, "off by 50%")])
def test_no_percentage_of_zero(x, words):
    text = text_of(check(with_slope(jnp.square, lambda x: 2 * x + 0.5), x))
    assert (words in text, "%" in text) == (True, x != 0)


# The two sides.


def test_compare_leads_with_what_differs():
    values = str(compare(lambda x, y: x * y + 1, jnp.multiply, X, X))
    assert values.startswith("Value of `<lambda>` does not match the reference at output[")
    assert values.count("value differs") == 1
    gradients = str(compare(sine(2), jnp.sin, X))
    assert gradients.startswith("Gradient of `suspect` does not match the reference at x[")
    assert "2 times the reference's derivative" in gradients
    assert "finite differences" not in values + gradients


def test_values_are_quoted_in_their_own_dtype():
    x = jnp.array(1, jnp.bfloat16)
    (leaf,) = compare(jnp.sin, jnp.tanh, x).leaves
    assert (leaf.analytic, leaf.numeric) == (float(jnp.sin(x)), float(jnp.tanh(x)))


def test_a_nan_of_the_reference_is_called_the_references():
    (leaf,) = compare(jnp.square, lambda x: jnp.sqrt(x * x) ** 2, 0.0).leaves
    assert leaf.detail.startswith("The reference's")


def test_a_supplied_derivative_is_not_called_autodiff():
    def rounded(x):
        return jnp.round(x), lambda g: (g,)

    with pytest.raises(GradientError) as raised:
        check_vjp(jnp.round, rounded, (X,))
    with pytest.warns(RuntimeWarning) as warned:
        check_vjp(jnp.abs, lambda x: (abs(x), lambda g: (g,)), (0.0,))
    supplied = f"{raised.value} {warned[0].message}".lower()
    own = f"{check(with_slope(jnp.round, jnp.ones_like), X)} {check(jnp.abs, 0.0)}".lower()
    for word in ("autodiff", "`intended`", "`surrogate`", "`wrt`", "seed="):
        assert (word in supplied, word in own) == (False, True), word


# The hints.


@pytest.mark.parametrize("flat", [True, False])
def test_straight_through_needs_a_flat_function(flat):
    fn = with_slope(lambda x: jnp.where(x > 5, 1, x * x * (not flat)), jnp.ones_like)
    assert (check(fn, 0.0).leaves[0].cause is Cause.STRAIGHT_THROUGH) is flat


@pytest.mark.parametrize(
    ("factor", "hint"),
    [(1 / 4, "a mean in place of a sum"), (4, "a sum in place of a mean"), (1 / 3, "extra scale")],
)
def test_a_mean_is_suggested_by_the_number_of_terms(factor, hint):
    assert check(scaled(jnp.sum, factor), X).leaves[0].detail.endswith(f"{hint}.")


@pytest.mark.parametrize(
    ("fn", "hint"),
    [
        (lambda x: jnp.where(abs(x - 1) < 1e-6, 1.0, x), "narrow band"),
        (lambda x: jnp.round(x * 2.0**20) / 2.0**20, "quantiser"),
    ],
)
def test_custom_root_is_suggested_for_neither_a_branch_nor_a_quantiser(fn, hint):
    (leaf,) = check(fn, 1.0).leaves
    assert hint in leaf.detail and "custom_root" not in leaf.detail


def guarded(eps):
    def relative_growth(x):
        small = jnp.abs(x) < eps
        safe = jnp.where(small, 1.0, x)
        return jnp.where(small, 1.0, jnp.expm1(safe) / safe).sum()

    return relative_growth


@pytest.mark.parametrize("inside", [0.0, 1e-9])
def test_the_entry_under_a_guard_is_named_with_its_own_error(inside):
    (leaf,) = check(guarded(1e-6), jnp.array([0.3, inside, -0.7])).leaves
    assert (leaf.verdict, leaf.index) == ("inconclusive", (1,))
    assert "off from that by 100%" in leaf.detail


def test_a_tie_that_only_feeds_a_comparison_is_no_culprit():
    report = check(guarded(1e-15), jnp.array([0.3, 0.0, -0.7]))
    assert report.verdict == "fail" and "at a tie" not in str(report)


def test_a_scalar_functions_rounding_is_also_given_for_jax_grad():
    rows = jax.random.uniform(jax.random.key(0), (600, 2), minval=0.5, maxval=1.5)

    def backward(g, w):
        def add(total, row):
            return total + row.astype(total.dtype), None

        return (jax.lax.scan(add, jnp.zeros(2, jnp.bfloat16), g * rows)[0].astype(w.dtype),)

    fn, w = with_backward(lambda w: (rows * w).sum(), backward), jnp.array([0.5, 1.5])
    error = jnp.linalg.norm(jax.grad(fn)(w) - rows.sum(0)) / jnp.linalg.norm(rows.sum(0))
    assert f"`jax.grad` uses, it is {error:.1%}." in check(fn, w).leaves[0].detail


@pytest.mark.parametrize(
    ("fn", "has_stop"), [(jax.lax.stop_gradient, True), (scaled(jnp.sin, 0), False)]
)
def test_a_stop_is_suggested_if_there_is_one(fn, has_stop):
    assert ("stop_gradient" in check(fn, 1.0).leaves[0].detail) is has_stop


# The lines.


@pytest.mark.parametrize("in_rule", [True, False])
def test_a_nan_is_blamed_on_the_rule_only_if_it_originates_there(in_rule):
    magnitude = with_backward(abs, lambda g, x: (g * x / (abs(x) + (not in_rule)),))

    def loss(x):
        return (magnitude(x) * (1 if in_rule else jnp.sqrt(x * x))) ** 2

    assert names(check(jax.jit(loss), 0.0)) == {"suspect" if in_rule else "loss"}


@pytest.mark.parametrize("masked", [True, False])
def test_a_nan_originates_in_the_operation_that_the_user_wrote(masked):
    def angle(x):
        y = jnp.arccos(jnp.cos(x)) ** 2
        return jnp.where(x > 1, y, 0) if masked else y

    (culprit,) = check(angle, 0.0).culprits
    assert "at `arccos`." in culprit.why
    assert ("`where`" in culprit.why) is masked


@pytest.mark.parametrize("x", [0.0, 1.0])
def test_the_kernel_of_a_backward_pass_is_named(x):
    def backward_kernel(x_ref, g_ref, out_ref):
        x = x_ref[...]
        out_ref[...] = 3 * g_ref[...] * (x * x / x)

    def backward(g, x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return (pl.pallas_call(backward_kernel, like, interpret=True)(x, g),)

    (culprit,) = check(with_backward(jnp.square, backward), jnp.array([x])).culprits
    first = backward_kernel.__code__.co_firstlineno
    assert culprit.why.count(f"kernel `backward_kernel` at {__file__}:{first}") == 1
    # Older versions of JAX keep the operation, but not its line.
    where = "originates at a `div`", f"originates at `x * x / x` on {__file__}:{first + 2}"
    assert any(words in culprit.why for words in where) is (x == 0)


def test_an_operation_of_jax_is_named_by_the_line_that_calls_it():
    def lookup(x, i):
        y = jnp.tanh(x)
        return y[i]

    assert check(lookup, X, jnp.array([0, 3]))
    (culprit,) = check(lookup, X, jnp.array([0, 9])).culprits
    assert "return y[i]" in source_of(culprit) and "`y[i]`" in culprit.why


def test_an_operation_of_jax_that_underflows_is_named():
    def squash(x):
        return jax.lax.rsqrt(x) * 1e30

    assert check(squash, 1e15)
    (culprit,) = check(squash, 1e30).culprits
    assert culprit.name == "squash" and "`rsqrt` is lost" in culprit.why
