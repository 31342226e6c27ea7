"""Draw a function's change along a segment, and its estimator on that segment, for many keys.

On the host and in the kernel, a leaf is a flat vector of reals, in which a complex entry is two.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgradcheck._evaluate import memory
from jgradcheck._evaluate.evaluators import FAST_FLOAT64
from jgradcheck._numerics.arrays import rms
from jgradcheck._options import Options
from jgradcheck._problem.expectation import Expectation
from jgradcheck._program.analyses.cost import footprint
from jgradcheck._program.core.fingerprint import jit_once
from jgradcheck._program.core.trace import Program
from jgradcheck._program.core.walk import Site, sites
from jgradcheck._program.interpreters.forcing import Forcing
from jgradcheck._program.interpreters.interpret import Interpreter
from jgradcheck._program.interpreters.widen import AtLeastSingle, Widened
from jgradcheck._runtime.progress import Meter
from jgradcheck._runtime.x64 import enable_x64

_LARGEST_BATCH = 256  # The least that any measurement takes, so that no draw is wasted.
_BATCHES_PER_CALL = 256  # The kernel loops over this many at most, to spread the cost of a call.
_MIN_BATCHES_IN_BUDGET = 64
_MAX_CHANGE_OF_CONSTANT = 2.0**-43  # A thousand roundings in float64.
_TRIP_LIMIT = 2**16  # A rejection loop that takes longer has left its domain.
# Without `max_draws`, a check may compute this many entries of arrays, which takes about a minute
# on a CPU, within these bounds on the draws.
_DEFAULT_ENTRIES, _MIN_DEFAULT_DRAWS, _MAX_DEFAULT_DRAWS = 2**37, 2**17, 2**25
_ENTRIES_PER_PARAMETER = 16  # The kernel's own work in moving the leaves and summing gradients.


@dataclass(frozen=True)
class Drawn:
    """The results of one call of the kernel.

    Attributes:
        ends: For each draw, the function at the segment's two ends.
        claimed: For each draw, the estimator times the step.
        gap_by_entry: For each leaf, the sum over draws of the gap times the signs of the step.
        sums: For each leaf, the sum over draws of the estimator less its offset.
        squares: The same for the squares, in the `unit_of` that offset.
        non_finite: For each leaf, the draws in which its estimator was not finite.
    """

    ends: np.ndarray
    claimed: np.ndarray
    gap_by_entry: Sequence[Any]
    sums: Sequence[Any]
    squares: Sequence[Any]
    non_finite: Sequence[Any]


class Sampler:
    """Spends a budget of draws. No two of its calls share one, unless they ask to.

    Attributes:
        point: The leaves.
        batch: Draws are made in multiples of this.
        spent: How many have been made.
    """

    def __init__(self, problem: Expectation, options: Options, meter: Meter) -> None:
        self.problem, self.meter, self.spent, self._next_batch = problem, meter, 0, 0
        self.point = [np.asarray(_reals(x)) for x in problem.xs]
        self._zeros = [jnp.zeros_like(x) for x in self.point]
        programs = problem.values, problem.values, problem.estimator
        held, computed = np.sum(list(map(footprint, programs)), axis=0).tolist()
        parameters = sum(x.size for x in self.point)
        affordable = _DEFAULT_ENTRIES // (computed + _ENTRIES_PER_PARAMETER * parameters + 1)
        by_default = min(max(affordable, _MIN_DEFAULT_DRAWS), _MAX_DEFAULT_DRAWS)
        self.budget = int(options.max_draws or by_default)
        seed = np.random.default_rng(options.seed).integers(2**32, size=2, dtype=np.uint32)
        self._fixed = (
            problem.values.consts,
            problem.estimator.consts,
            self.point,
            problem.keys,
            seed,
        )
        self._fixed = jax.device_put(self._fixed)
        device = next(iter(problem.xs[0].devices()))
        allowed = memory.budget(options.max_memory, device)
        share = max(self.budget // _MIN_BATCHES_IN_BUDGET, 1)
        wanted = min(_LARGEST_BATCH, 1 << (share.bit_length() - 1))
        example = (self._fixed, self._zeros, self._zeros, 0, 1, 0.0, False, -1)
        self.batch = memory.batch_size(
            wanted, 4 * held, allowed, device, lambda n: self._kernel(n).lower(*example).compile()
        )
        self._run = self._kernel(self.batch)

    def _kernel(self, batch: int) -> Any:
        values, estimator = self.problem.values, self.problem.estimator
        branches, order = self.problem.forcible, list(sites(values.jaxpr))
        places = tuple(map(order.index, branches))
        key = "draws", values.structure, estimator.structure, places, values.x64, batch
        # The cached function must not keep the programs' constants alive.
        values, estimator = (Program(each.jaxpr, [], each.x64) for each in (values, estimator))
        return jit_once(key, partial(_kernel, values, estimator, branches, batch))

    def is_constant(self, leaf: int, step: np.ndarray) -> bool:
        """Whether a batch of draws is the same at both ends of a segment, even in float64."""
        problem, values = self.problem, self.problem.values
        if not any(mask >> leaf & 1 for mask in values.dependencies):
            return True
        if next(iter(problem.xs[0].devices())).platform not in FAST_FLOAT64:
            return False

        def ends(number: Any) -> list[Any]:
            keys = [
                jax.random.split(jax.random.fold_in(k.ravel()[0], number), k.shape)
                for k in problem.keys
            ]
            moved = (
                _shaped(self.point[leaf] + t * step.astype(float), problem.xs[leaf])
                for t in (1, -1)
            )
            points = ([*problem.xs[:leaf], x, *problem.xs[leaf + 1 :]] for x in moved)
            run = Widened(values.x64, _TRIP_LIMIT)
            return [run(values.jaxpr, [*values.consts, *xs, *keys])[0] for xs in points]

        with enable_x64(True):
            upper, lower = np.asarray(
                jax.jit(jax.vmap(ends))(np.arange(self.batch, dtype="uint32"))
            )
        return bool((np.abs(upper - lower) <= _MAX_CHANGE_OF_CONSTANT * rms(upper)).all())

    @property
    def left(self) -> int:
        return self.budget - self.spent

    def rounded(self, draws: float) -> int:
        """Down to a whole number of batches, but to at least one."""
        return max(int(draws) // self.batch, 1) * self.batch

    def draw(
        self,
        draws: int,
        steps: dict[int, np.ndarray],
        *,
        at: float = np.nan,
        random_signs: bool = False,
        offsets: Sequence[np.ndarray] | None = None,
        again: bool = False,
        forced: int = -1,
    ) -> Iterator[Drawn]:
        """Make some draws, and yield them in parts.

        Args:
            steps: Half of the segment, by leaf. The other leaves stay.
            at: Where on the segment, from -1 to 1, the estimator is taken. NaN draws that too.
            random_signs: Whether each draw gives each entry of the step a sign of its own.
            again: Whether to use the keys of the last call, which was for as many draws.
            forced: Which of the problem's `forcible` branches to force at the upper end.
        """
        batches = self.rounded(draws) // self.batch
        self._next_batch += 0 if again else batches
        moves = [
            jnp.asarray(steps[k], zero.dtype) if k in steps else zero
            for k, zero in enumerate(self._zeros)
        ]
        pairs = zip(offsets or self._zeros, self._zeros, strict=True)
        centres = [jnp.asarray(offset, zero.dtype) for offset, zero in pairs]
        for start in range(self._next_batch - batches, self._next_batch, _BATCHES_PER_CALL):
            count = min(_BATCHES_PER_CALL, self._next_batch - start)
            choices = start, count, float(at), random_signs, forced
            each, totals = self._run(self._fixed, moves, centres, *choices)
            upper, lower, claimed = np.asarray(each)[:count].transpose(1, 0, 2).reshape(3, -1)
            self.spent += count * self.batch
            self.meter.count(count * self.batch)
            yield Drawn(np.stack([upper, lower]).astype(float), claimed.astype(float), *totals)


def _kernel(
    values: Program,
    estimator: Program,
    branches: Sequence[Site],
    batch: int,
    fixed: Any,
    moves: list[Any],
    offsets: list[Any],
    start: Any,
    count: Any,
    at: Any,
    random_signs: Any,
    forced: Any,
) -> Any:
    value_consts, estimator_consts, point, user_keys, seed = fixed
    inputs = estimator.jaxpr.invars[len(estimator_consts) :]
    avals: list[Any] = [var.aval for var in inputs[: len(point)]]
    dtype = jnp.result_type(*point, values.outputs[0].dtype)
    moves = [(x + move) - x for x, move in zip(point, moves, strict=True)]  # Now they are exact.

    def one_draw(keys: list[Any], t: Any, hashed: Any) -> Any:
        signs = [jnp.where(random_signs, _signs(hashed, x), 1) for x in point]
        steps = [sign * move for sign, move in zip(signs, moves, strict=True)]

        def along(t: Any) -> list[Any]:
            moved = (
                x + jnp.asarray(t, x.dtype) * step for x, step in zip(point, steps, strict=True)
            )
            return list(map(_shaped, moved, avals))

        # The values are the truth, so they are not left to round in half precision.
        upper = Forcing(values.x64, _TRIP_LIMIT, branches, forced, hashed)
        runs = (upper, 1), (AtLeastSingle(values.x64, _TRIP_LIMIT), -1)
        ends = [run(values.jaxpr, [*value_consts, *along(end), *keys])[0] for run, end in runs]
        narrow = [x.astype(aval.dtype) for x, aval in zip(along(t), avals, strict=True)]
        own = Interpreter(estimator.x64, _TRIP_LIMIT)
        results = own(estimator.jaxpr, [*estimator_consts, *narrow, *keys])
        gradient = [
            _reals(jnp.conj(g)).astype(x.dtype) for g, x in zip(results, point, strict=True)
        ]
        terms = (jnp.where(step != 0, g * step, 0) for g, step in zip(gradient, steps, strict=True))
        claimed = sum(term.sum() for term in terms)
        gap = jnp.nan_to_num((ends[0] - ends[1]) / 2 - claimed, posinf=0, neginf=0)
        centred = [_finite(g - offset) for g, offset in zip(gradient, offsets, strict=True)]
        by_entry = [(gap * sign).astype(sign.dtype) for sign in signs]
        non_finite = [jnp.any(~jnp.isfinite(g)).astype("int32") for g in gradient]
        squares = [(g / unit_of(x)) ** 2 for g, x in zip(centred, offsets, strict=True)]
        totals = by_entry, centred, squares, non_finite
        return jnp.stack([*ends, claimed]).astype(dtype), totals

    def one_batch(number: Any, carry: Any) -> Any:
        def split(key: Any, stream: int, shape: tuple[int, ...]) -> Any:
            for word in (seed[0], seed[1], stream, start + number):
                key = jax.random.fold_in(key, word)
            return jax.random.split(key, shape)

        keys = [split(k.ravel()[0], 1 + i, (batch, *k.shape)) for i, k in enumerate(user_keys)]
        for_t, for_signs = split(jax.random.key(0, impl="threefry2x32"), 0, (2,))
        t = jnp.where(jnp.isnan(at), jax.random.uniform(for_t, (batch,), "float32", -1, 1), at)
        hashed = jax.random.bits(for_signs, (batch,), "uint32")
        each, totals = jax.vmap(one_draw, out_axes=(1, 0))(keys, t, hashed)
        added = jax.tree.map(lambda a, b: a + b.sum(axis=0, dtype=a.dtype), carry[1], totals)
        return carry[0].at[number].set(each), added

    zeros = [jnp.zeros_like(x) for x in point]
    totals = zeros, zeros, zeros, [jnp.int32(0)] * len(point)
    each = jnp.zeros((_BATCHES_PER_CALL, 3, batch), dtype)
    return jax.lax.fori_loop(0, count, one_batch, (each, totals))


def unit_of(offset: Any) -> Any:
    """A size to divide a gradient by, so that its square neither overflows nor underflows."""
    largest = abs(offset).max(initial=0)
    return largest + (largest == 0)


def _finite(x: Any) -> Any:
    return jnp.where(jnp.isfinite(x), x, 0)


def _signs(seed: Any, like: Any) -> Any:
    """Random signs from a hash of the position, which costs far less than `jax.random` does."""
    bits = seed + jnp.arange(like.size, dtype="uint32") * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # The finaliser of MurmurHash3.
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return 1 - 2 * (bits >> 31).astype(like.dtype)


def _reals(x: Any) -> Any:
    x = jnp.stack([x.real, x.imag], axis=-1) if jnp.iscomplexobj(x) else x
    return x.ravel().astype(jnp.promote_types(x.dtype, "float32"))


def _shaped(reals: Any, aval: Any) -> Any:
    is_complex = jnp.issubdtype(aval.dtype, jnp.complexfloating)
    return (jax.lax.complex(reals[::2], reals[1::2]) if is_complex else reals).reshape(aval.shape)
