"""Tell the overflow that dynamic loss scaling provokes on purpose from a real NaN.

Such training multiplies the loss by a scale, and raises that until the gradient overflows. It then
skips the step and lowers the scale. It treats a real NaN alike, so that alone does not tell them
apart. But with a scale of zero an overflow is gone, and a real NaN, such as 0 * inf, remains.
"""

import numpy as np

from jgradcheck._watch.gradients.history import Execution, History
from jgradcheck._watch.guard import Guard


def examine_suspects(history: History, *, is_over: bool) -> None:
    """Settle each suspect that can be settled. When the run `is_over`, that is all of them."""
    for suspect in list(history.suspects):
        suspect.scale = suspect.scale or _scale_behind(suspect)
        if not suspect.scale:
            history.confirm(suspect)
            continue
        history.scales.add(suspect.scale)
        scale = suspect.scalars[suspect.scale]
        has_come_down = suspect.lowest.get(suspect.scale, scale) < scale
        if has_come_down:
            history.patience = max(history.patience, suspect.lowered_at - suspect.step)
        had_no_chance = is_over and history.steps[0] - suspect.step < history.patience
        # While the scale stays, the first overflow stands for the later ones.
        is_repeat = suspect is not history.suspects[0]
        if has_come_down or had_no_chance or is_repeat:
            history.suspects.remove(suspect)
            history.overflows.append(suspect.step)
        elif is_over:
            history.confirm(suspect)


def _scale_behind(execution: Execution) -> str:
    """The path of a scalar at whose zero both the loss and its gradient vanish. Empty if none."""
    loss = execution.loss

    def vanishes(inputs: list[np.ndarray], position: int) -> bool:
        pairs = zip(loss.positions, inputs, strict=True)
        zeroed = [np.zeros_like(x) if k == position else x for k, x in pairs]
        value, gradient = loss.value_and_gradient(loss.arguments(zeroed))
        return not any(np.asarray(x).any() for x in (value, *gradient))

    with Guard("run a loss without its scale"), loss.as_recorded():
        for position in loss.scalars if execution.shards else ():
            if all(vanishes(inputs, position) for inputs in execution.shards.values()):
                return loss.paths[position]
    return ""
