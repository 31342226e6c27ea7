"""Ways of using a function that its rules may not expect, which we call contexts.

They are special cotangents, an unused output, a frozen argument, `vmap`, and running outside `jit`.
Where there is a cheap comparison that can clear a context, it comes before the full check.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._evaluate.evaluators import FIRST_WEIGHT
from jgradcheck._explore.checkpoint import under_checkpoint
from jgradcheck._explore.screen import Screen
from jgradcheck._explore.screening import Symptom
from jgradcheck._explore.space import Point, Space, row, stacked
from jgradcheck._explore.subject import random_like
from jgradcheck._explore.trial import Function, Script, Trial, without_aux
from jgradcheck._judge.tolerance import same_function_rtol
from jgradcheck._numerics.arrays import close
from jgradcheck._problem.arguments import argument_of, is_floating
from jgradcheck._problem.problem import Problem, Traces
from jgradcheck._problem.vectors import to_vector
from jgradcheck._program.core.features import draws_with_rbg, expanded_sites, has_short_range
from jgradcheck._program.core.fingerprint import jit_briefly
from jgradcheck._program.core.trace import differentiate, seeded
from jgradcheck._runtime.errors import Attempt, call_user, marking_own_bugs

# The usual loss scale in mixed precision. Its inverse is about the cotangent that a mean over the
# tokens of a large batch gives.
_LOSS_SCALE = 2.0**16
# The size of cotangents that all have one sign. The check multiplies it by its own weight, and a
# rule then gets just under 1. A sum of such terms in a narrow dtype stops growing as early as a sum
# of ones does.
_ONE_SIGN = 15 / 16
# The most contexts to try among those that differ only in which leaf or output they single out.
_MOST_ALIKE = 3
# The size of a batch. It is more than a pair, and is unlikely to equal the length of another axis.
_EXAMPLES = 3
# A batch holds the point times the first few of these factors at which the gradient is right.
_FACTORS = (1.0, 0.875, 1.125, 0.75, 1.25, 0.96875, 1.03125)

# For each context, its trial, or None if a cheap comparison has cleared it.
Contexts = Iterator[Trial | None]

_COTANGENT_CODE = """\
def weighted(fn):
    def term(y):
        weights = {weights}
        return (weights * jnp.where(jnp.isinf(y), 0, y)).real.sum()

    return wraps(fn)(lambda *args: sum(map(term, filter(is_float, jax.tree.leaves(fn(*args))))))


def is_float(y):
    return jnp.issubdtype(jnp.result_type(y), jnp.inexact)"""
_UNUSED_CODE = """\
def used(fn):
    return wraps(fn)(lambda *args: [jax.tree.leaves(fn(*args))[k] for k in kept])"""
_VMAP_CODE = """\
leaves, tree = jax.tree.flatten(({args},))


def examples(x):
    if jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return jnp.stack([x * factor for factor in factors])
    return jnp.stack([jnp.roll(x, shift) for shift in shifts])


def of_one(fn):
    return lambda batch: fn(*tree.unflatten(batch.get(k, x) for k, x in enumerate(leaves)))


batch = {{k: examples(leaves[k]) for k in mapped}}"""
_EAGER_CODE = """\
def eager(fn):
    @wraps(fn)
    def step_by_step(*args):
        bool(jnp.zeros(()) + 1)  # This cannot be traced, so the function runs outside jit.
        return fn(*args)

    return step_by_step"""


def contexts(screen: Screen, point: Point) -> Contexts:
    """The contexts to try at a point where the gradient is right. The cheap ones come first."""
    space = screen.space
    plain = Trial.at(space, space.args(point))
    if screen.subject.mode == "rev":
        yield from _cotangents(screen, point, plain)
    yield from _unused_outputs(screen, plain)
    yield from _frozen(space, plain)
    if screen.traces is not None:
        yield from _batched(screen, point, plain)
        yield _eager(screen, plain)
        yield from under_checkpoint(screen.traces.primal, plain)


@dataclass(frozen=True)
class _Cotangent:
    """A cotangent with entries `mean + amplitude * cos(k)`, which is short to write as code."""

    context: str
    mean: float = 0.0
    amplitude: float = 0.0
    first_row_zero: bool = False
    rounding_counts: bool = True

    def like(self, y: Any) -> np.ndarray:
        weights = np.array(self.mean + self.amplitude * np.cos(np.arange(y.size)).reshape(y.shape))
        if self.first_row_zero:
            weights[(0,) * min(y.ndim, 1)] = 0
        return weights.astype(np.float32)

    def weighting(self, fn: Function) -> Function:
        def term(y: Any) -> Any:
            return (self.like(y) * jnp.where(jnp.isinf(y), 0, y)).real.sum()

        def weighted(*args: Any) -> Any:
            outputs = jax.tree.leaves(call_user(fn, *args))
            return sum(term(jnp.asarray(y)) for y in outputs if is_floating(y))

        return weighted

    def script(self) -> Script:
        weights = f"jnp.float32({self.mean!r})"
        if self.amplitude:
            weights += f" + {self.amplitude!r} * jnp.cos(jnp.arange(y.size)).reshape(y.shape)"
        if self.first_row_zero:
            weights = f"({weights}).at[0 if y.ndim else ...].set(0)"
        return Script(_COTANGENT_CODE.format(weights=weights), fn="weighted({})")


def _cotangents(screen: Screen, point: Point, plain: Trial) -> Contexts:
    # Every gradient through float16 has a limited range, and users tune their loss scale to it. So
    # there we try milder scales, and do not count a loss to rounding at them.
    short_range = screen.traces is None or has_short_range(screen.traces.primal)
    scale = _LOSS_SCALE ** (1 / 4 if short_range else 1)
    kinds = [
        _Cotangent("with a cotangent of zero"),
        _Cotangent("with a cotangent whose first row is zero", amplitude=1.0, first_row_zero=True),
        _Cotangent("with equal cotangents, as under a sum", mean=_ONE_SIGN),
        _Cotangent("with cotangents of one sign", mean=_ONE_SIGN, amplitude=0.5),
        _Cotangent("with cotangents of one sign", mean=-_ONE_SIGN, amplitude=0.5),
        *(
            _Cotangent(
                f"with cotangents of about {s:.5g}", amplitude=s, rounding_counts=not short_range
            )
            for s in (scale, 1 / scale)
        ),
    ]
    # A full check would multiply these cotangents by its own cotangent of the weighted sum. The
    # screen must see the same product.
    used = [(FIRST_WEIGHT * (w != 0)).astype(w.dtype) for w in screen.weights]
    weights = [[kind.like(w) * w for w in used] for kind in kinds]
    symptoms = screen(stacked([point] * len(kinds)), stacked(weights)).symptoms
    for kind, symptom in zip(kinds, symptoms, strict=True):
        trial = plain.wrapped(kind.weighting, kind.context, kind.script())
        trial = replace(trial, rounding_counts=kind.rounding_counts)
        yield trial if symptom >= Symptom.ROUNDING else None


def _unused_outputs(screen: Screen, plain: Trial) -> Contexts:
    """Drop one output at a time. Its cotangent is then a symbolic zero, a special case in rules."""
    space = screen.space
    flat = space.arguments.flat_function(space.fn, has_aux=space.options.has_aux)
    values = space.arguments.values
    _ = jax.eval_shape(flat, *values) if screen.traces else flat(*values)
    floats = dict(zip(flat.output_positions, flat.output_paths, strict=True))

    def keeping(kept: list[int], fn: Function) -> Function:
        def kept_outputs(*args: Any) -> list[Any]:
            outputs = jax.tree.leaves(call_user(fn, *args))
            return [y for k, y in enumerate(outputs) if k in kept]

        return kept_outputs

    for unused, path in list(floats.items())[:_MOST_ALIKE] if len(floats) > 1 else ():
        kept = [k for k in floats if k != unused]
        script = Script(_UNUSED_CODE, {"kept": kept}, fn="used({})")
        yield plain.wrapped(partial(keeping, kept), f"with {path} unused", script)


def _groups(space: Space) -> dict[str, list[int]]:
    """The checked slots, grouped by argument. With a single argument, each slot is a group."""
    paths = [slot.path for slot in space.slots[: space.checked]]
    arguments = [argument_of(path) for path in paths]
    names = arguments if len(set(arguments)) > 1 else paths
    groups = {name: [k for k, other in enumerate(names) if other == name] for name in names}
    return dict(list(groups.items())[:_MOST_ALIKE]) if len(groups) > 1 else {}


def _frozen(space: Space, plain: Trial) -> Contexts:
    """Leave one group at a time out of `wrt`, so that rules see it as not differentiated."""
    for name, frozen in _groups(space).items():
        rest = [slot for k, slot in enumerate(space.slots[: space.checked]) if k not in frozen]
        constrain = {slot.path: slot.constraint for slot in rest if slot.projection} or None
        options = replace(space.options, wrt=[slot.path for slot in rest], constrain=constrain)
        yield replace(plain, options=options, context=f"with {name} frozen")


def _sound_examples(screen: Screen, point: Point) -> tuple[list[Point], dict[str, list[Any]]]:
    """Different points where the gradient is right, and the numbers that make them."""
    space = screen.space

    def example(shift: int, factor: float) -> Point:
        pairs = zip(space.slots, point, strict=True)
        return [x * factor if slot.is_float else np.roll(x, shift) for slot, x in pairs]

    points = stacked([example(*pair) for pair in enumerate(_FACTORS)])
    admitted, allowed = space.admitted(points, exact=True)
    for slot, given, kept in zip(space.slots, points, admitted, strict=True):
        if slot.bounds:
            allowed &= np.isclose(given, kept).reshape(len(kept), -1).all(axis=1)
    admitted = space.admitted(points)[0]
    shifts = np.flatnonzero(allowed & (screen(admitted).symptoms == Symptom.AGREES))[
        :_EXAMPLES
    ].tolist()
    # If too few are right, we repeat the point itself. Each copy has its own cotangent, so a rule
    # that mixes up the batch still shows.
    shifts += [0] * (_EXAMPLES - len(shifts))
    recipe = {"factors": [_FACTORS[shift] for shift in shifts], "shifts": shifts}
    return [row(admitted, shift) for shift in shifts], recipe


def _batched(screen: Screen, point: Point, plain: Trial) -> Contexts:
    """Compare the gradient under `vmap` with a loop over the same examples.

    If the function draws other random numbers under `vmap`, a loop is another function. We then
    compare with differences of the mapped function itself.
    """
    space, options = screen.space, screen.space.options
    redraws = any(_redraws_under_vmap(side.traces) for side in screen.subject.sides)
    points, recipe = _sound_examples(screen, point)
    examples, (leaves, tree) = stacked(points), jax.tree.flatten(plain.args)

    def of_one(fn: Function) -> Function:
        output = without_aux(fn, options)
        return lambda one: call_user(
            output, *jax.tree.unflatten(tree, (dict(enumerate(leaves)) | one).values())
        )

    def mapped(batch: dict[int, Any]) -> Any:
        return jax.vmap(of_one(space.fn))(batch)

    def looped(fn: Function, batch: dict[int, Any]) -> Any:
        return jax.vmap(of_one(fn))(batch) if redraws else jax.lax.map(of_one(fn), batch)

    groups = {f"under vmap over {name} alone": group for name, group in _groups(space).items()}
    for context, group in {"under vmap": list(range(len(space.slots))), **groups}.items():
        slots = [space.slots[k] for k in group]
        batch = {
            s.position: jnp.asarray(examples[k].astype(s.dtype))
            for k, s in zip(group, slots, strict=True)
        }
        checked = {
            f"batch[{space.slots[k].position}]": space.slots[k] for k in group if k < space.checked
        }
        constrain = {
            path: jax.vmap(slot.constraint) if callable(slot.constraint) else slot.constraint
            for path, slot in checked.items()
            if slot.projection
        }
        inside = replace(options, wrt=list(checked), constrain=constrain or None, has_aux=False)
        surrogate = partial(looped, options.surrogate or space.fn)
        reference = space.plain_version and partial(looped, space.plain_version)
        trial = Trial(
            mapped,
            (batch,),
            replace(inside, surrogate=None if reference else surrogate),
            context,
            Script(
                _VMAP_CODE,
                {**recipe, "mapped": list(batch)},
                fn="jax.vmap(of_one({}))",
                surrogate=None if redraws else "lambda batch: jax.lax.map(of_one({}), batch)",
                args="batch",
            ),
            witness_args=plain.args,
            renamed={path: f"batch of {slot.path}" for path, slot in checked.items()},
            reference=reference,
        )
        both = replace(inside, intended=(), surrogate=partial(looped, space.fn))
        itself = replace(trial, options=both, reference=None)
        yield trial if redraws or not _is_alike_in_a_loop(screen, itself) else None


def _redraws_under_vmap(traces: Traces | None) -> bool:
    """Whether a program uses XLA's generator, as `rbg` and `unsafe_rbg` keys do.

    By design, `vmap` over such keys draws the bits of the whole batch from the first key.
    """
    return traces is not None and any(map(draws_with_rbg, expanded_sites(traces.derivative)))


def _is_alike_in_a_loop(screen: Screen, trial: Trial) -> bool:
    """Whether autodiff gives the same results under `vmap` as in a loop."""
    mode = screen.subject.mode
    with Attempt("run the function under vmap and in a loop") as attempt:
        problem = trial.problem()
        functions = problem.fn, problem.value_function(mode)
        sides = [differentiate(fn, mode, len(problem.xs)) for fn in functions]
        run = jit_briefly(marking_own_bugs()(lambda *args: [side(*args) for side in sides]))
        mapped, looped = jax.block_until_ready(run(*_with_seeds(problem, mode)))
    # After an error the trial goes to the judge, meets the same error, and is counted as skipped.
    return attempt.error is None and _are_close(screen, mapped, looped)


def _eager(screen: Screen, plain: Trial) -> Trial | None:
    """Outside `jit`, rules see concrete arrays, and XLA neither fuses nor simplifies."""
    trial = replace(
        plain, context="outside jit", script=Script(_EAGER_CODE, fn="eager({})"), eager=True
    )
    problem, mode = trial.problem(), screen.subject.mode
    derivative = differentiate(problem.fn, mode, len(problem.xs))
    args, jitted = _with_seeds(problem, mode), jit_briefly(derivative)
    with Attempt("run the derivative with and without jit") as attempt:
        eager, compiled = jax.block_until_ready([derivative(*args), jitted(*args)])
    is_alike = attempt.error is None and _are_close(screen, eager, compiled)
    return None if is_alike else trial


def _with_seeds(problem: Problem, mode: str) -> list[Any]:
    rng, seeds = np.random.default_rng(0), seeded(mode, problem.xs, problem.outputs.arrays)
    return [*problem.xs, *(jax.device_put(random_like(seed, rng)) for seed in seeds)]


def _are_close(screen: Screen, ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    assert screen.traces is not None
    relative = same_function_rtol(max(path.working for path in screen.traces.flows))
    pairs = zip(ours, theirs, strict=True)
    return all(close(to_vector(a), to_vector(b), relative) for a, b in pairs)
