"""What `inspect_backward` says about the backward pass that JAX builds."""

import inspect
import random
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from libraries import require_imports_of

from jgradcheck.graph import inspect_backward

X = np.linspace(0.1, 1.2, 12, dtype=np.float32).reshape(3, 4)
W = np.ones((4, 4), np.float32)


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def reaches(fn, *args, **options):
    return {leaf.path: leaf.reach for leaf in inspect_backward(fn, *args, **options).leaves}


def in_scan(f):
    return lambda x: lax.scan(lambda carry, row: (carry + f(row), None), jnp.zeros(4), x)[0]


def in_cond(f):
    return lambda x: lax.cond(x.sum() > 0, f, lambda x: 2 * f(x), x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap, in_scan, in_cond])
def test_stop_gradient_is_found_wherever_it_is(wrap):
    def sound(x):
        return jnp.sin(x)

    def frozen(x):
        return jnp.sin(lax.stop_gradient(x))

    (leaf,) = inspect_backward(wrap(sound), X).leaves
    assert (leaf.reach, leaf.blocked_at) == ("reached", ())
    (leaf,) = inspect_backward(wrap(frozen), X).leaves
    assert (leaf.reach, leaf.gradient) == ("blocked", None)
    assert leaf.blocked_at == (line_of(frozen, "stop_gradient"),)


def test_each_reason_is_told_apart():
    @jax.custom_vjp
    def opaque(x):
        return x

    opaque.defvjp(lambda x: (x, None), lambda _, g: (None,))

    def loss(p):
        lax.stop_gradient(p["dead_end"])
        return (
            p["used"] * jnp.ones_like(p["shape_only"])
            + p["partly"] * lax.stop_gradient(p["partly"] + p["stopped"])
            + jnp.floor(p["rounded"])
            + jnp.argmax(jax.nn.softmax(p["chosen"]))
            + opaque(jax.nn.softmax(p["cut"]))
        )

    expected = {
        "reached": ["used", "partly"],
        "unused": ["dead_end", "shape_only"],
        "blocked": ["stopped"],
        "non-differentiable": ["rounded", "chosen", "cut"],
    }
    params = {name: X for names in expected.values() for name in names}
    assert reaches(loss, params) == {
        f"p[{name!r}]": reach for reach, names in expected.items() for name in names
    }


def test_softmax_is_not_blamed_for_its_own_stop():
    def loss(x):
        h = jax.nn.log_softmax(x)
        h = lax.stop_gradient(h)
        return jax.nn.log_softmax(h)

    assert inspect_backward(loss, X).leaves[0].blocked_at == (line_of(loss, "stop_gradient"),)


def test_wrt_and_fixed_leaves():
    def loss(params, x, key, mode):
        return {"loss": (x @ params["w"] * jax.random.normal(key, (4,))).sum(), "mode": mode}

    args = ({"w": W, "step": 3}, X, jax.random.key(0), "train")
    assert reaches(loss, *args) == {"params['w']": "reached", "x": "reached"}
    assert reaches(loss, *args, wrt="params") == {"params['w']": "reached"}
    with pytest.raises(ValueError, match="wrt"):
        inspect_backward(loss, *args, wrt="typo")


@pytest.mark.parametrize("seed", range(15))
def test_reached_leaves_are_those_with_a_gradient(seed):
    def fn(xs):
        rng, values = random.Random(seed), list(xs)
        for _ in range(6):
            unary = rng.choice([jnp.sin, jnp.sin, jax.jit(jnp.sin), lax.stop_gradient])
            values.append(unary(rng.choice(values[-3:])) * rng.choice(values))
        return values[-1]

    xs = [0.5, 0.6, 0.7, 0.8]
    found = [reach == "reached" for reach in reaches(fn, xs).values()]
    assert found == [g != 0 for g in jax.grad(fn)(xs)]


def layer(w, x):
    h = checkpoint_name(x @ w, "product")
    h = jnp.exp(h)
    return jnp.sin(h)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_saved_values_have_their_size_and_line(wrap):
    backward = inspect_backward(wrap(layer), W, X)
    assert {(v.origin, v.shape, v.nbytes, v.source) for v in backward.saved} == {
        ("argument", (4, 4), 64, None),
        ("argument", (3, 4), 48, None),
        ("exp", (3, 4), 48, line_of(layer, "exp")),
        ("cos", (3, 4), 48, line_of(layer, "sin")),
    }
    assert backward.saved_bytes == 96
    assert not any(op.recomputed for op in backward.operators)


def test_checkpoint_trades_saved_values_for_recomputation():
    def recomputed(backward):
        return {op.type for op in backward.operators if op.recomputed} - {"name"}

    nothing = inspect_backward(jax.checkpoint(layer), W, X)
    assert ({v.name for v in nothing.saved}, nothing.saved_bytes) == ({"w", "x"}, 0)
    assert recomputed(nothing) == {"dot_general", "exp", "cos"}

    policy = jax.checkpoint_policies.save_only_these_names("product")
    product = inspect_backward(jax.checkpoint(layer, policy=policy), W, X)
    assert [v.origin for v in product.saved if v.source] == ["dot_general"]
    assert recomputed(product) == {"exp", "cos"}


def test_scan_saves_a_stack_and_lists_its_body():
    def loss(x):
        return lax.scan(lambda h, _: (jnp.sin(h), None), x.astype(jnp.bfloat16), length=5)[0]

    backward = inspect_backward(loss, X)
    (saved,) = backward.saved
    assert (saved.origin, saved.shape, saved.dtype, saved.nbytes) == (
        "cos",
        (5, 3, 4),
        "bfloat16",
        120,
    )
    assert [(op.type, op.depth) for op in backward.operators][:2] == [("scan", 0), ("mul", 1)]


def test_operators_point_at_the_forward_code():
    @jax.custom_vjp
    def custom(x):
        return x

    def rule(_, g):
        return (lax.fori_loop(0, jnp.int32(g.sum()), lambda _, g: jnp.cbrt(g), g),)

    def loss(x):
        h = custom(x)
        return -h

    custom.defvjp(lambda x: (x, None), rule)
    first, *rest = inspect_backward(loss, X).operators
    assert (first.type, first.inputs, first.source) == ("neg", ("d(output)",), line_of(loss, "-h"))
    (inside_rule,) = [op for op in rest if op.type == "cbrt"]
    assert inside_rule.depth == 1
    # From 0.12.2 on, JAX records the line of the backward rule itself.
    assert inside_rule.source in (line_of(loss, "custom"), line_of(rule, "cbrt"))


def test_listing():
    def loss(a, b):
        return jnp.exp(a) + lax.stop_gradient(b)

    at = re.escape(Path(line_of(loss, "exp")).name)
    text = str(inspect_backward(loss, X, X))
    for pattern in [
        "Backward pass of `loss`",
        "1 of 2 reached",
        rf"b +blocked by stop_gradient at {at}",
        rf"%saved0 +float32\[3, 4\] +48 bytes +exp at {at}",
        rf"d\(a\) = mul\(d\(output\), %saved0\) +{at}",
    ]:
        assert re.search(pattern, text), text


QUOTED = r'"(?:[^"\\]|\\.)*"'


def test_dot_joins_cotangent_and_saved_values_to_the_leaf():
    dot = inspect_backward(lambda x: jnp.exp(x), X).to_dot()
    titles = dict(re.findall(r'(\w+) \[label="([^"\\]*)', dot))
    edges = {(titles[a], titles[b]) for a, b in re.findall(r"(\w+) -> (\w+)", dot)}
    assert edges == {("d(output)", "mul"), ("%saved0", "mul"), ("mul", "x")}


def test_dot_keeps_users_text_as_text():
    def export(key):
        nested = in_cond(in_scan(jnp.sin))
        return inspect_backward(lambda p: {key: nested(p[key])}, {key: X}).to_dot()

    awkward = export('say "hi" {x} <b>&amp;\\N\n')
    structure = re.sub(QUOTED, "", awkward)
    assert structure == re.sub(QUOTED, "", export("plain"))
    assert structure.count("{") == structure.count("}") > 2
    assert r"say \"hi\" {x} <b>&amp;amp;\\\\N" in awkward


def test_example_finds_the_frozen_layer(capsys):
    example = Path(__file__).parents[2] / "examples" / "frozen_layer.py"
    require_imports_of(example.read_text())
    runpy.run_path(str(example), run_name="__main__")
    text = capsys.readouterr().out
    assert re.findall(r"params\['(\w+)'\].*blocked", text) == ["encoder", "encoder"]
    plain, checkpointed = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) bytes", text))
    assert 0 < checkpointed < plain / 5
