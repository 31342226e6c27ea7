"""`average_over`: unbiased estimators pass, their biased twins fail, and luck decides nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.lax import stop_gradient

import jgradcheck
from jgradcheck import Report
from jgradcheck._numerics.moments import Moments

KEY = jax.random.key(0)
REWARDS = jnp.array([1.0, 0.0, 3.0])
LOGITS = jnp.array([0.3, -0.2, 0.1])
TWINS = pytest.mark.parametrize(("broken", "verdict"), [(False, "pass"), (True, "fail")])


def check(fn, *args, **options):
    return jgradcheck.check(fn, *args, KEY, average_over="key", **options)


def with_score(log_chance):
    return jnp.exp(log_chance - stop_gradient(log_chance))


def reward(logits, key):
    return REWARDS[jax.random.categorical(key, logits, shape=(4,))].mean()


def reinforce(factor):
    def surrogate(logits, key):
        actions = jax.random.categorical(key, logits, shape=(4,))
        advantages = REWARDS[actions] - REWARDS[actions].mean()
        return factor * jnp.mean(advantages * jax.nn.log_softmax(logits)[actions])

    return jax.grad(surrogate)


def noisy_square(w, key):
    return jnp.sum((w + jax.random.normal(key, w.shape)) ** 2)


def test_a_baseline_that_includes_its_own_sample_is_named():
    sound, broken = (check(reward, LOGITS, grad=reinforce(factor)) for factor in (4 / 3, 1))
    assert sound.ok and sound.leaves[0].sensitivity <= 0.05
    assert "chance of a false failure under 1e-06" in str(sound)
    (leaf,) = broken.leaves
    assert (leaf.cause, "That fits 3/4" in leaf.detail) == ("constant factor", True)
    exact = jax.grad(lambda logits: jax.nn.softmax(logits) @ REWARDS)(LOGITS)[leaf.index].item()
    assert abs(leaf.numeric - exact) < 5 * leaf.uncertainty
    assert leaf.analytic == pytest.approx(0.75 * exact, rel=0.03)
    assert str(Report.from_json(broken.to_json())) == str(broken)
    assert "estimator&#x27;s mean" in broken._repr_html_()
    labels = broken.plot().axes[0].get_legend_handles_labels()[1]
    assert labels == ["estimator's mean", "true slope"]


@TWINS
def test_a_coin_needs_its_score_term(broken, verdict):
    def coin(p, key):
        heads = jax.random.bernoulli(key, jax.nn.sigmoid(p["logit"]))
        log_chance = jax.nn.log_sigmoid(jnp.where(heads, p["logit"], -p["logit"]))
        return heads * p["stake"] * (1 if broken else with_score(log_chance)), {"heads": heads}

    params = {"logit": 0.4, "stake": 1.2, "unused": 0.0}
    report = jgradcheck.check(coin, params, jax.random.PRNGKey(3), average_over=1, has_aux=True)
    assert [leaf.verdict for leaf in report.leaves] == [verdict, "pass", "pass"]
    assert [culprit.name for culprit in report.culprits] == ["coin"] * broken
    assert report.leaves[0].cause == ("zero" if broken else None)


@TWINS
def test_a_probability_near_its_bound(broken, verdict):
    def heads(chance, key):
        return jax.random.bernoulli(key, chance, (32,)).mean()

    def score(chance, key):
        gap = heads(chance, key) - chance
        return (1.5 if broken else 1) * 32 * gap**2 / (chance * (1 - chance))

    assert check(heads, 0.98, grad=score).verdict == verdict


@TWINS
def test_a_bias_across_the_mean_is_found(broken, verdict):
    tilt = broken * 0.5 * (jnp.eye(12)[3] - jnp.eye(12)[7])
    report = check(noisy_square, jnp.ones(12), grad=lambda *x: jax.grad(noisy_square)(*x) + tilt)
    assert report.verdict == verdict
    assert report.leaves[0].index in ([(3,), (7,)] if broken else [None])


def test_an_estimator_that_is_right_only_at_the_point_passes():
    def gradient(w, key):
        return jax.grad(noisy_square)(w, key) + 3 * (w - 1) ** 2

    assert check(noisy_square, jnp.ones(1), grad=gradient).ok


def test_the_noise_is_that_of_the_estimator_and_a_seed_repeats_the_report():
    reports = [check(noisy_square, jnp.ones(4), seed=seed) for seed in (1, 1, 2)]
    assert reports[0] == reports[1] and reports[0].leaves != reports[2].leaves
    estimator = reports[0].leaves[0].estimator
    assert (estimator.mean, estimator.deviation) == pytest.approx((4, 4), rel=0.05)


@TWINS
def test_a_constrained_complex_leaf(broken, verdict):
    def energy(a, key):
        return jnp.abs(jnp.tril(a) @ jax.random.normal(key, (2,)) + 1).sum() ** 2

    def gradient(a, key):
        exact = jax.grad(energy)(a, key)
        return (exact.conj() if broken else exact) + jnp.triu(jnp.ones((2, 2)), 1)

    a = jnp.array([[1 + 1j, 0], [0.5 - 1j, 2j]])
    assert check(energy, a, grad=gradient, constrain={"a": "lower"}).verdict == verdict


@TWINS
def test_an_episode_in_a_scan(broken, verdict):
    def episode(p, key):
        def step(log_chance, key):
            action = jax.random.categorical(key, p["logits"] + p["shift"])
            log_chance += jax.nn.log_softmax(p["logits"] + p["shift"])[action]
            return log_chance, REWARDS[action] * (1 if broken else with_score(log_chance))

        return jax.lax.scan(step, 0.0, jax.random.split(key, 2))[1].sum()

    params = {"logits": LOGITS, "shift": jnp.float32(0.5)}
    assert check(episode, params, max_draws=2**20).verdict == verdict


@pytest.mark.parametrize("factor", [-1, 0, 1])
def test_a_slope_that_is_lost_beside_a_large_constant_does_not_pass(factor):
    def gradient(w, key):
        return factor * jax.grad(noisy_square)(w, key)

    report = check(lambda w, key: 1e8 + noisy_square(w, key), jnp.ones(2), grad=gradient)
    assert (report.verdict, "lost in its own rounding" in str(report)) == ("inconclusive", True)


@pytest.mark.parametrize("scale", [1e-25, 1e22])
def test_the_figures_hold_at_any_scale(scale):
    def gradient(w, key):
        return -scale * jax.grad(noisy_square)(w, key)

    (leaf,) = check(lambda w, key: scale * noisy_square(w, key), jnp.ones(1), grad=gradient).leaves
    assert (leaf.cause, leaf.uncertainty > 0) == ("flipped sign", True)
    assert leaf.estimator.deviation / scale == pytest.approx(2, rel=0.1)


def rare_payoff(mean, key):
    return mean + 1e6 * (mean + jax.random.normal(key) > 5.5)


def rare_coin(logit, key):
    wins = jax.random.bernoulli(key, jax.nn.sigmoid(logit))
    return (1 + 1e7 * wins) * with_score(jax.nn.log_sigmoid(jnp.where(wins, logit, -logit)))


def heavy_tail(mean, key):
    return (mean + jax.random.cauchy(key)) ** 2


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (rare_payoff, 0.3, "A random branch can change the function by 1e+06"),
        (rare_coin, -17.0, "rare"),
        (heavy_tail, 1.0, "A few draws carry most of the spread"),
        (lambda x, key: jnp.log(x + jax.random.normal(key)), 1.0, "so it has no mean"),
    ],
)
def test_what_a_sample_cannot_decide_is_inconclusive(fn, x, words):
    report = check(fn, x, max_draws=2**17)
    assert (report.verdict, words in report.leaves[0].detail) == ("inconclusive", True)
    assert report.evaluations <= 2**17


def test_the_draws_that_it_asks_for_decide():
    def run(draws):
        return check(reward, LOGITS, grad=reinforce(4 / 3), max_draws=draws)

    short = run(2**14)
    assert (short.verdict, short.evaluations <= 2**14) == ("inconclusive", True)
    asked = short.leaves[0].detail.partition("of about ")[2].split()[0]
    assert run(int(asked.replace(",", ""))).ok


def test_an_estimator_that_is_sometimes_nan_fails():
    report = check(lambda m, key: jnp.sqrt(jnp.maximum(m + jax.random.normal(key), 0) * 1), 0.3)
    assert (report.verdict, report.leaves[0].cause) == ("fail", "non-finite")


def dropout(w, key):
    hidden = jnp.where(jax.random.bernoulli(key, 0.5, w.shape), 2 * w, 0)
    return jnp.sum(jnp.where(hidden > 0.05, hidden, 0.1 * hidden))


@pytest.mark.parametrize(
    ("fn", "has_line"),
    [
        (reward, True),
        (lambda w, key: jnp.sum(w * (w + jax.random.normal(key, (3,)) > 0)), True),
        (dropout, False),
        (lambda w, key: jax.nn.logsumexp(jax.nn.leaky_relu(w + jax.random.normal(key))), False),
    ],
)
def test_a_plain_check_says_when_it_holds_for_one_draw(fn, has_line):
    notes = jgradcheck.check(fn, LOGITS, KEY).notes
    assert any("this draw only" in note and "average_over" in note for note in notes) == has_line


def test_the_fixture_averages(gradcheck):
    assert gradcheck(noisy_square, jnp.ones(4), KEY, average_over="key").averaged_over == "key"


@pytest.mark.parametrize(
    ("fn", "options", "error", "words"),
    [
        (noisy_square, {"average_over": "w"}, ValueError, "matches no PRNG key.*Choose from: key"),
        (noisy_square, {"average_over": KEY}, TypeError, "the path or position of a key"),
        (noisy_square, {"average_over": None, "max_draws": 9999}, ValueError, "needs `average_"),
        (noisy_square, {"max_draws": 10}, ValueError, "`max_draws` must be 1024 or more"),
        (noisy_square, {"order": 2}, ValueError, "`order` cannot be used with `average_over`"),
        (lambda w, key: w, {}, ValueError, "must return one real number"),
        (lambda w, key: w.sum(), {}, ValueError, "nothing to average over"),
        (lambda w, key: w.sum() if w[0] > 0 else 0.0, {}, TypeError, "code that `jax.jit` accepts"),
    ],
)
def test_bad_input(fn, options, error, words):
    with pytest.raises(error, match=words):
        jgradcheck.check(fn, LOGITS, KEY, **{"average_over": "key"} | options)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.lists(st.integers(0, 400), min_size=1, max_size=4))
def test_moments_do_not_depend_on_the_batches(seed, sizes):
    values, moments = 1e6 + np.random.default_rng(seed).normal(size=sum(sizes) + 2), Moments()
    for batch in np.split(values, np.cumsum(sizes)):
        moments.add(batch)
    expected = values.mean(), values.std(ddof=1), values.max()
    assert (moments.mean, moments.deviation, moments.largest) == pytest.approx(expected)


@pytest.mark.parametrize("index", [0.25, 1.0])
def test_the_tail_index_of_a_pareto_sample(index):
    (moments := Moments()).add(np.random.default_rng(0).random(10**5) ** -index)
    assert moments.tail_index() == pytest.approx(index, rel=0.3)
