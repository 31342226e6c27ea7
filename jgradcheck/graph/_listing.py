"""A backward pass as text."""

import os
from collections.abc import Sequence

from jgradcheck.graph._inspection import BackwardOperator, BackwardPassData, LeafReach, SavedValue

# A longer cell sticks out, so that one `scan` with many operands does not widen every row.
_WIDEST_COLUMN = 60


def render(backward: BackwardPassData) -> str:
    leaves, operators = backward.leaves, backward.operators
    reached = sum(leaf.gradient is not None for leaf in leaves)
    recomputed = sum(op.recomputed for op in operators)
    return "\n".join(
        [
            f"Backward pass of `{backward.function}`",
            f"\nLeaves: {reached} of {len(leaves)} reached",
            *_table([(leaf.path, describe_reach(leaf)) for leaf in leaves]),
            f"\nSaved: {backward.saved_bytes:,} bytes of intermediates",
            *_table([(value.name, *describe_saved(value)) for value in backward.saved]),
            f"\nOperators: {len(operators)}" + (f", {recomputed} recomputed" if recomputed else ""),
            *_table([(_equation(op), describe_source(op)) for op in operators]),
        ]
    )


def describe_reach(leaf: LeafReach) -> str:
    if not leaf.blocked_at:
        return leaf.reach.value
    return f"blocked by stop_gradient at {', '.join(map(_short, leaf.blocked_at))}"


def describe_saved(value: SavedValue) -> tuple[str, str, str]:
    origin = f"{value.origin} at {_short(value.source)}" if value.source else value.origin
    return f"{value.dtype}{list(value.shape)}", f"{value.nbytes:,} bytes", origin


def describe_source(op: BackwardOperator) -> str:
    return f"{_short(op.source or '')}{' (recomputed)' * op.recomputed}".strip()


def _equation(op: BackwardOperator) -> str:
    return f"{'  ' * op.depth}{', '.join(op.outputs) or '()'} = {op.type}({', '.join(op.inputs)})"


def _short(source: str) -> str:
    return os.path.basename(source)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = zip(*rows, strict=True)
    widths = [max((n for n in map(len, c) if n <= _WIDEST_COLUMN), default=0) for c in columns]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
