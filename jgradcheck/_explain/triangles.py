"""Recognise a function that reads one triangle of a matrix, while its rule speaks for both."""

import numpy as np

from jgradcheck._measure.search import EntrySearch

_CONFIRMATIONS = 3  # Fresh directions, all of which must agree.
_FIT = 1 / 1024  # Of the gap. A constraint that is the answer leaves nothing of it but noise.


def unread_triangle(search: EntrySearch, path: str | None) -> str:
    """A sentence that suggests the constraint under which autodiff is right. Empty if none is."""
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

    triangles = {"lower": below.swapaxes(0, 1), "upper": below}  # What each leaves unread.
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
            return _sentence(read, kind, path)
    return ""


def _sentence(read: str, kind: str, path: str | None) -> str:
    matrix = f"{kind} triangular" if kind == read else kind
    mend = f"pass constrain={ {path: kind} }" if path else "use `check` with `constrain`"
    return (
        f"The function reads only the {read} triangle, while autodiff gives the other a gradient "
        f"too. It is right for a matrix that stays {matrix}. If yours does, {mend}."
    )
