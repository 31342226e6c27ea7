"""Recognise a function that reads one triangle of a matrix, while its gradient fills both.

A Cholesky factorisation does that. Its rule assumes that the matrix stays symmetric, so it is wrong
for a step that moves one triangle alone, and right under a constraint.
"""

import numpy as np

from jgradcheck._explain.fault_search import FaultSearch
from jgradcheck._explain.wording import Wording

_CONFIRMATIONS = 3  # A constraint must make the derivative right along this many new directions.
_FIT = 1 / 1024  # The share of the gap that may remain. The right constraint leaves only noise.


def unread_triangle(search: FaultSearch, path: str | None, wording: Wording) -> str:
    """A sentence about the constraint under which the derivative is right. Empty if there is none.

    `path` is the leaf's, if it is one of the user's arguments.
    """
    group = search.group
    shape = group.x.shape
    if len(shape) < 2 or not shape[-1] == shape[-2] > 1:
        return ""
    below = np.tri(shape[-1], k=-1, dtype=bool)[..., None]
    mirror = np.array([1.0, -1.0][: group.width], search.direction.dtype)

    def drawn() -> np.ndarray:
        return search.redrawn().reshape(*shape, group.width)

    def is_unread(triangle: np.ndarray) -> bool:
        found = search.compare((drawn() * triangle).ravel())
        return abs(found.numeric) <= found.bound < abs(found.analytic)

    def agrees(direction: np.ndarray) -> bool:
        found = search.compare(direction.ravel())
        return found.gap <= found.bound + _FIT * search.whole.gap

    triangles = {"lower": below.swapaxes(0, 1), "upper": below}  # The part that is not read.
    read = next((name for name, other in triangles.items() if is_unread(other)), None)
    if read is None:
        return ""
    projections = {
        "symmetric": lambda d: d + d.swapaxes(-2, -3),
        "hermitian": lambda d: d + d.swapaxes(-2, -3) * mirror,
        read: lambda d: d * ~triangles[read],
    }
    for kind, project in projections.items():
        if all(agrees(project(drawn())) for _ in range(_CONFIRMATIONS)):
            return _sentence(read, kind, path, wording)
    return ""


def _sentence(read: str, kind: str, path: str | None, wording: Wording) -> str:
    matrix = f"{kind} triangular" if kind == read else kind
    facts = wording.fill(
        f"Only the {read} triangle affects {{function}}, while {{claim}} gives the other a "
        f"gradient too. It is right for a matrix that stays {matrix}."
    )
    if not wording.takes_options:
        return facts
    mend = f"pass constrain={ {path: kind} }" if path else "use `check` with `constrain`"
    return f"{facts} If yours does, {mend}."
