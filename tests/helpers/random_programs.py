"""Random programs, each a pair: a sound one, and its twin with one planted fault.

The labels do not depend on jgradcheck. Both twins' gradients, as a user gets them, are compared
with float64 autodiff of the same function written without rules, callbacks or narrow casts. A
program is drawn again until the sound twin is close to that and the broken one is far from it.

Run this file to try a range of seeds: `python tests/helpers/random_programs.py 0 1000`.
It sets XLA flags that speed up compilation, unless `XLA_FLAGS` is set already.
"""

import argparse
import math
import os
import sys
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import random_layers as parts
from random_layers import CALLBACKS, ENDINGS, FAULTS, OPS, WIDTH, WRAPPERS

import jgradcheck
from jgradcheck._runtime.x64 import enable_x64

# A seed's kind is KINDS[seed % 10], so any ten seeds in a row cover every kind.
KINDS = [
    *["accumulator", "residual", "underflow", "overflow"],
    *["tiny leaf", "tiny leaf", "callback", "callback", "rule", "rule"],
]

# The least error of a broken twin, relative to one leaf's gradient. It is above 1/16, the
# coarsest sensitivity that a pass may have, so no pass of a broken twin can be excused.
MATERIAL_ERROR = 0.1
# A cotangent out of range must be largely lost, since one honest rounding in fp8 is up to 12.5%.
LOST_ERROR = 0.75
# The most error of a sound twin. A program that loses more by rounding alone has no clear label.
ROUNDING_ERROR = 0.05


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def eps(dtype):
    return float(jnp.finfo(dtype).eps)


class Layer(NamedTuple):
    op: str  # A key of OPS or of CALLBACKS.
    wrappers: tuple[str, ...]
    rule: str | None  # The kind of sound custom rule that it is behind.

    @staticmethod
    def draw(rng):
        op, wrappers = pick(rng, OPS), draw_wrappers(rng)
        return Layer(op, wrappers, "custom_vjp" if rng.random() < 0.3 else None)

    def function(self, version, fault=None):
        """The layer in a version: "plain", "sound", or "broken", which plants `fault` if given."""
        if self.op in CALLBACKS and version == "plain":
            return wrapped(lambda h, w: CALLBACKS[self.op][-1](h), self.wrappers)
        if self.op in CALLBACKS:
            return wrapped(parts.callback_layer(self.op, self.rule), self.wrappers)
        fn = OPS[self.op]
        if self.rule and version != "plain":
            fn = parts.sound_rule(fn)
        if fault and version == "broken":
            fn = parts.faulty_rule(fn, fault)
        return wrapped(fn, self.wrappers)


def draw_wrappers(rng):
    return tuple(pick(rng, WRAPPERS) for _ in range(rng.integers(3)))


def draw_layers(rng, least, most):
    return [Layer.draw(rng) for _ in range(rng.integers(least, most + 1))]


def wrapped(fn, wrappers):
    for wrapper in wrappers:
        fn = WRAPPERS[wrapper](fn)
    return fn


def through(functions, h, w):
    for fn in functions:
        h = fn(h, w)
    return h


@dataclass(frozen=True)
class Recipe:
    """A pair of twins. Each subclass says how its program is drawn and put together."""

    seed: int
    kind: str
    dtype: str
    layers: list[Layer]
    where: int  # The position of the fault among the layers.
    fault: str

    @staticmethod
    def draw(seed):
        """The first program of this seed whose labels are true."""
        kind = KINDS[seed % len(KINDS)]
        family = {"rule": WrongRule, "callback": BesideCallback, "tiny leaf": TinyLeaf}
        rng = np.random.default_rng(seed)
        for _ in range(100):
            recipe = family.get(kind, LowPrecision).propose(seed, kind, rng)
            if recipe.labels_are_true():
                return recipe
        raise RuntimeError(f"Seed {seed} gave no program with true labels.")

    def program(self, version):
        raise NotImplementedError

    def values(self):
        rng = np.random.default_rng([self.seed, 1])
        return [rng.normal(size=(3, WIDTH)), rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5]

    def arguments(self):
        return [np.asarray(value, jnp.dtype(self.dtype)) for value in self.values()]

    def most_sound_error(self):
        return min(ROUNDING_ERROR, 1000 * eps(self.dtype))

    def least_broken_error(self):
        return MATERIAL_ERROR

    def is_the_culprit(self, names):
        return names == ["planted"]

    def check(self, *, broken):
        program = self.program("broken" if broken else "sound")
        with enable_x64(self.dtype == "float64"):
            return jgradcheck.check(program, *map(jnp.asarray, self.arguments()), seed=self.seed)

    def labels_are_true(self):
        arguments = self.arguments()
        with enable_x64(True):
            point = [argument.astype(np.float64) for argument in arguments]
            true_gradient = jax.jit(gradient_of(self.program("plain")))
            exact = true_gradient(*point)
            # On a kink there is no derivative to be right about, and the gradient jumps nearby.
            rng = np.random.default_rng(0)
            steps = [1e-10 * x * rng.normal(size=x.shape) for x in point]
            for sign in (1, -1):
                nearby = [x + sign * step for x, step in zip(point, steps, strict=True)]
                if worst_error(true_gradient(*nearby), exact) > 1e-4:
                    return False

        def error_of(version):
            # Under jit XLA may skip a rounding, so a fault that shows here also shows eagerly.
            with enable_x64(self.dtype == "float64"):
                return worst_error(jax.jit(gradient_of(self.program(version)))(*arguments), exact)

        sound_error = error_of("sound")
        if sound_error > self.most_sound_error():
            return False
        return error_of("broken") >= max(self.least_broken_error(), 8 * sound_error)


def gradient_of(program):
    """The gradient of a scalar program, or else of a fixed weighted sum of its outputs."""

    def gradient(*arguments):
        output, pull_back = jax.vjp(program, *arguments)
        rng = np.random.default_rng(0)

        def cotangent(y):
            # Multiples of 1/8 are the same numbers in every dtype.
            weights = rng.integers(4, 17, y.shape) * rng.choice([-1, 1], y.shape) / 8
            return jnp.asarray(weights if y.ndim else 1, y.dtype)

        return pull_back(jax.tree.map(cotangent, output))

    return gradient


def worst_error(gradients, exact):
    """The largest error of any leaf, relative to its true gradient. NaN counts as infinite."""
    worst = 0.0
    for leaf, true_leaf in zip(gradients, exact, strict=True):
        leaf, true_leaf = np.asarray(leaf, np.float64), np.asarray(true_leaf)
        gap, size = np.linalg.norm(leaf - true_leaf), np.linalg.norm(true_leaf)
        if not np.isfinite(gap) or gap > size == 0:
            return math.inf
        if gap > 0:
            worst = max(worst, gap / size)
    return worst


@dataclass(frozen=True)
class WrongRule(Recipe):
    """One layer has a wrong rule or a stray `stop_gradient`."""

    ending: int

    @classmethod
    def propose(cls, seed, kind, rng):
        layers = draw_layers(rng, 1, 4)
        ending, where = int(rng.integers(len(ENDINGS))), int(rng.integers(len(layers)))
        dtype = pick(rng, ["float32", "float32", "float64", "bfloat16", "float16"])
        return cls(seed, kind, dtype, layers, where, pick(rng, FAULTS), ending)

    def program(self, version):
        functions = [
            layer.function(version, self.fault if i == self.where else None)
            for i, layer in enumerate(self.layers)
        ]
        return lambda x, w: ENDINGS[self.ending](through(functions, x, w))


@dataclass(frozen=True)
class BesideCallback(WrongRule):
    """The same in float32, with a sound callback before or after the fault."""

    @classmethod
    def propose(cls, seed, kind, rng):
        layers = draw_layers(rng, 1, 3)
        where, position = int(rng.integers(len(layers))), int(rng.integers(len(layers) + 1))
        rule = pick(rng, ["custom_vjp", "custom_jvp"])
        layers.insert(position, Layer(pick(rng, CALLBACKS), draw_wrappers(rng), rule))
        if position <= where:
            where += 1
        # A stop is the harder fault here, since it has no rule that could be checked alone.
        fault = "stop" if rng.random() < 0.3 else pick(rng, FAULTS)
        return cls(seed, kind, "float32", layers, where, fault, int(rng.integers(len(ENDINGS))))


@dataclass(frozen=True)
class TinyLeaf(Recipe):
    """A third argument moves the output `size` times as much as the others. Only it is wrong."""

    ending: int
    branch: Layer  # The tiny leaf alone goes through this layer, which holds the fault.
    size: float
    junction: str  # Where the tiny leaf joins the rest.

    JUNCTIONS = ("added to the activations", "added to the loss", "own output", "tiny values")

    @classmethod
    def propose(cls, seed, kind, rng):
        layers = draw_layers(rng, 1, 2)
        return cls(
            seed,
            kind,
            # The gradient of such a leaf is below the range of float16.
            dtype=pick(rng, ["float32", "float32", "float64", "bfloat16"]),
            layers=layers,
            where=int(rng.integers(len(layers) + 1)),
            fault=pick(rng, FAULTS),
            ending=int(rng.integers(len(ENDINGS))),
            branch=Layer.draw(rng),
            size=10.0 ** -int(rng.integers(6, 21)),
            junction=pick(rng, cls.JUNCTIONS),
        )

    def values(self):
        tiny = np.random.default_rng([self.seed, 2]).normal(size=(3, WIDTH))
        return [*super().values(), tiny * self.size if self.junction == "tiny values" else tiny]

    def program(self, version):
        functions = [layer.function(version) for layer in self.layers]
        before, after = functions[: self.where], functions[self.where :]
        branch, ending = self.branch.function(version, self.fault), ENDINGS[self.ending]
        # The branch has constant weights, so that its fault cannot show in the gradient of `w`.
        weights = np.random.default_rng([self.seed, 3]).integers(-6, 7, (WIDTH, WIDTH)) / 8

        def program(x, w, tiny):
            side = branch(tiny, jnp.asarray(weights, tiny.dtype))
            if self.junction != "tiny values":
                side = self.size * side
            if self.junction == "own output":
                return ending(through(functions, x, w)), side
            if self.junction == "added to the loss":
                return weighted_sum(jnp.sin(through(functions, x, w))) + weighted_sum(side)
            return ending(through(after, through(before, x, w) + side, w))

        return program


def weighted_sum(h):
    h = parts.widened(h)
    return jnp.sum(h * jnp.asarray(np.linspace(1, 2, WIDTH), h.dtype))


FP8_OR_HALF = ["float8_e4m3fn", "float8_e5m2", "float16"]

# For each fault of precision: its layer, and the narrow dtypes in which it can happen.
PRECISION_FAULTS = {
    "narrow sum": (parts.bias_layer, ["bfloat16"]),
    "narrow logsumexp": (parts.log_softmax_layer, ["bfloat16", "float16"]),
    "narrow angle": (parts.phase_layer, ["bfloat16", "float16"]),
    "unscaled cotangent": (parts.matmul_layer, FP8_OR_HALF),
    "saturated cotangent": (parts.saturating_matmul_layer, FP8_OR_HALF),
    "cast with no rule": (parts.cast_layer, ["float16"]),
}
FAULTS_OF_KIND = {
    "accumulator": ["narrow sum"],
    "residual": ["narrow logsumexp", "narrow angle"],
    "underflow": ["unscaled cotangent"] * 3 + ["cast with no rule"],
    "overflow": ["unscaled cotangent"] * 2 + ["saturated cotangent", "cast with no rule"],
}


@dataclass(frozen=True)
class LowPrecision(Recipe):
    """An extra layer uses the dtype `narrow`: honestly, or so that the gradient is lost.

    The output is a scalar, so that the size of each cotangent is the one that a user gets, and
    does not depend on how a checker weighs the outputs.
    """

    narrow: str
    wrappers: tuple[str, ...]
    loss_scale: float

    @classmethod
    def propose(cls, seed, kind, rng):
        layers = draw_layers(rng, 0, 2)
        fault = pick(rng, FAULTS_OF_KIND[kind])
        narrow = pick(rng, PRECISION_FAULTS[fault][1])
        # The layer is no use as a test if the program around it is coarser.
        dtype = pick(rng, [name for name in ("float32", "bfloat16") if eps(name) <= eps(narrow)])
        margin, limits = 2.0 ** int(rng.integers(1, 11)), jnp.finfo(narrow)
        loss_scales = {
            "underflow": float(limits.smallest_subnormal) / margin,
            "overflow": float(limits.max) * margin,
        }
        where, wrappers = int(rng.integers(len(layers) + 1)), draw_wrappers(rng)
        loss_scale = loss_scales.get(kind, 1.0)
        return cls(seed, kind, dtype, layers, where, fault, narrow, wrappers, loss_scale)

    def program(self, version):
        functions = [layer.function(version) for layer in self.layers]
        layer = PRECISION_FAULTS[self.fault][0](version, jnp.dtype(self.narrow))
        functions.insert(self.where, wrapped(layer, self.wrappers))
        return lambda x, w: self.loss_scale * weighted_sum(jnp.sin(through(functions, x, w)))

    def most_sound_error(self):
        # Honest low precision is off by about one rounding in the narrowest dtype on its path.
        narrowest = "bfloat16" if self.fault == "cast with no rule" else self.narrow
        return min(ROUNDING_ERROR, eps(narrowest))

    def least_broken_error(self):
        return LOST_ERROR if self.kind in ("underflow", "overflow") else MATERIAL_ERROR

    def is_the_culprit(self, names):
        # Where there is no rule to name, a failure need not name anything.
        return names == ["planted"] or (self.fault == "cast with no rule" and not names)


def outcome(recipe, report, *, broken):
    """How a report on one of the twins compares with its label."""
    if report.verdict == "inconclusive":
        return "undecided"
    if report.verdict == "pass":
        return "FALSE PASS" if broken else "right"
    if not broken:
        return "FALSE FAIL"
    names = [culprit.name for culprit in report.culprits]
    return "right" if recipe.is_the_culprit(names) else "wrong culprit"


def try_twin(recipe, *, broken, quiet):
    """Checks one twin, prints it unless all is right, and returns the outcome."""
    try:
        report = recipe.check(broken=broken)
        result, details = outcome(recipe, report, broken=broken), str(report)
    except Exception:
        result, details = "RAISED", traceback.format_exc()
    if result != "right":
        twin = "broken" if broken else "sound"
        print(f"{result}: seed {recipe.seed}, {recipe.kind}, {twin} twin: {recipe}", flush=True)
        if not quiet:
            print(details, end="\n\n", flush=True)
    return result


def compile_quickly():
    """Turns off XLA's optimizations of machine code, on which such small programs spend most."""
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    # This one helps most, but the newest JAX has dropped it, and XLA aborts on an unknown flag.
    if jax.__version__.startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--kind", choices=sorted(set(KINDS)), action="append", help="only these")
    parser.add_argument("--quiet", action="store_true", help="leave out the reports")
    options = parser.parse_args()
    compile_quickly()

    tallies, total = defaultdict(Counter), Counter()
    kinds = options.kind or KINDS
    seeds = [s for s in range(options.first, options.stop) if KINDS[s % len(KINDS)] in kinds]
    for count, recipe in enumerate(map(Recipe.draw, seeds), start=1):
        for twin in ("sound", "broken"):
            result = try_twin(recipe, broken=twin == "broken", quiet=options.quiet)
            tallies[recipe.kind, twin][result] += 1
            total[result] += 1
        if count % 20 == 0:
            jax.clear_caches()

    for (kind, twin), tally in sorted(tallies.items()):
        print(f"{kind:12} {twin:7}", dict(tally.most_common()))
    print(f"{len(seeds)} programs, two twins each:", dict(total.most_common()))
    return 1 if total.keys() & {"FALSE PASS", "FALSE FAIL", "RAISED"} else 0


if __name__ == "__main__":
    sys.exit(main())
