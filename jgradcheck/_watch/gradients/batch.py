"""Find the entries of a batch that make a gradient non-finite.

We start from a harmless batch, and put the entries of the real one into it: first whole arrays,
and then a box in each that shrinks along one axis after another, for as long as the NaN stays.
"""

import bisect
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jgradcheck._watch.gradients.loss import Loss

Box = list[slice]
_SIZE_OF_NOISE = 0.1  # Relative to an array's entries. It moves them off any special value.


def is_finite(loss: Loss, inputs: Sequence[np.ndarray]) -> bool:
    """Whether the gradient is finite at these inputs."""
    gradient = loss.value_and_gradient(loss.arguments(inputs))[1]
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in gradient)


def entries_that_matter(
    loss: Loss, inputs: Sequence[np.ndarray], harmless: Sequence[np.ndarray] | None, seed: int
) -> str:
    """A sentence on the batch. `harmless` has the inputs of a step with a finite gradient."""
    data = [i for i, k in enumerate(loss.positions) if k not in loss.differentiated]
    rng = np.random.default_rng(seed)
    other = {i: harmless[i] if harmless else _disturbed(inputs[i], rng) for i in data}
    boxes = {i: [slice(0, n) for n in inputs[i].shape] for i in data}

    def is_finite_with(boxes: dict[int, Box], *, inside: bool = True) -> bool:
        """With the real entries inside the boxes and the others outside, or the other way round."""
        mixed = list(inputs)
        for i in data:
            patch, around = (inputs[i], other[i]) if inside else (other[i], inputs[i])
            mixed[i] = around.copy()
            if i in boxes:
                mixed[i][tuple(boxes[i])] = patch[tuple(boxes[i])]
        return is_finite(loss, mixed)

    if not data:
        return ""
    if not is_finite_with({}):
        return "With another batch it is not finite either, so look at the weights."
    for i in data:
        if not is_finite_with(rest := {k: box for k, box in boxes.items() if k != i}):
            boxes = rest
    for i, box in boxes.items():
        for axis, size in enumerate(inputs[i].shape):

            def stays(start: int, stop: int, box: Box = box, axis: int = axis) -> bool:
                box[axis] = slice(start, stop)
                return not is_finite_with(boxes)

            stop = 1 + bisect.bisect(range(1, size), False, key=lambda n: stays(0, n))
            start = bisect.bisect(range(1, stop), False, key=lambda n: not stays(n, stop))
            box[axis] = slice(start, stop)
    named = [_described(loss.paths[loss.positions[i]], inputs[i], box) for i, box in boxes.items()]
    is_only_cause = is_finite_with(boxes, inside=False)
    ending = "" if is_only_cause else " Other entries have the same effect."
    return f"In the batch, what matters is {' together with '.join(named)}.{ending}"


def _disturbed(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A stand-in for another batch. Integers and masks are shuffled, so that they stay valid."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return rng.permutation(x.ravel()).reshape(x.shape)
    size = float(np.abs(x[np.isfinite(x)]).astype(float).mean()) if np.isfinite(x).any() else 0
    noise = _SIZE_OF_NOISE * (size or 1) * rng.random(x.shape)
    return np.asarray(np.where(np.isfinite(x), x, 0) + noise).astype(x.dtype)


def _described(path: str, x: np.ndarray, box: Box) -> str:
    """Such as "x[2, :], which is all 0"."""

    def index(part: slice, size: int) -> str:
        if part.stop - part.start == 1:
            return str(part.start)
        return ":" if part.stop - part.start == size else f"{part.start}:{part.stop}"

    indices, values = list(map(index, box, x.shape)), x[tuple(box)].ravel()
    name = f"{path}[{', '.join(indices)}]" if set(indices) - {":"} else path
    if not values.size or len(np.unique(values)) > 1:
        return name
    return f"{name}, which is {'all ' * (values.size > 1)}{values[0].item() + 0:g}"  # Not -0.
