"""Whether a check of seven billion bfloat16 parameters would fit in 80 GB, from shapes alone.

    python benchmarks/seven_billion.py [--layers 35] [--width 4096] [--tokens 128]

It compiles the programs of a check for this machine's device, and runs none of them. Each one's
`memory_analysis()` is added to the arrays that a check holds while that program runs.
"""

import argparse

import jax
import numpy as np
from models import transformer

from jgradcheck._evaluate.leaves import SPENT_IN_LARGEST_LEAVES
from jgradcheck._evaluate.pieces import Pieces
from jgradcheck._evaluate.staged import BATCH
from jgradcheck._evaluate.streamed import ENTRIES_PER_PIECE
from jgradcheck._program.core.trace import Program, differentiate
from jgradcheck._program.interpreters.widen import Rounded, Widened
from jgradcheck._runtime.x64 import enable_x64

LIMIT = 80e9


def in_pieces(program, interpreter):
    """The peak bytes of a program that runs in float64 as a check runs it, and its widest piece."""
    with enable_x64(True):
        avals = [interpreter.aval(var.aval) for var in program.jaxpr.invars]
        flat = Program.trace(lambda *args: interpreter(program.jaxpr, args), avals).pruned
        pieces = Pieces(flat, ENTRIES_PER_PIECE, brief=False, in_place=False)
        return pieces.peak_bytes, max(len(piece.inputs) for piece in pieces.pieces)


def main(layers, width, tokens):
    loss, params = transformer(layers, width, tokens, "bfloat16", abstract=True)
    leaves, tree = jax.tree.flatten(params)
    count, largest = sum(x.size for x in leaves), max(x.size for x in leaves)
    print(f"{count:,} parameters in {len(leaves)} leaves, on {jax.devices()[0].device_kind}")
    primal = Program.trace(lambda *xs: [loss(jax.tree.unflatten(tree, xs))], leaves)
    derivative = Program.trace(differentiate(primal, "rev", len(leaves)), [*leaves, np.float32(1)])

    own = jax.jit(jax.grad(loss)).lower(params).compile().memory_analysis()
    values, widest = in_pieces(primal, Widened(False, None))
    exact, _ = in_pieces(derivative, Widened(False, None))
    emulated, _ = in_pieces(derivative, Rounded(False, None, False, jax.default_backend()))
    copy = 2 * count
    # From then on it holds the parameters, the user's gradient, and a byte for each of its signs.
    held, spare = 2 * copy + count, SPENT_IN_LARGEST_LEAVES * 8 * largest
    gradient = own.temp_size_in_bytes + own.output_size_in_bytes
    phases = {
        "the user's gradient, beside a float64 one that is under way": copy + gradient + exact,
        f"differences, {BATCH} steps at a time": held + BATCH * values + widest * 4 * largest,
        "rounding, with a spread for every entry and two float64 runs": (
            held + copy + exact + emulated
        ),
    }
    print(f"One float64 run: {values / 1e9:.1f} GB forward, {exact / 1e9:.1f} GB with its gradient")
    for name, needed in phases.items():
        total = spare + needed
        print(f"{total / 1e9:5.1f} GB, {'fits' if total <= LIMIT else 'does not fit'}: {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in ("--layers", 35), ("--width", 4096), ("--tokens", 128):
        parser.add_argument(name, type=int, default=default)
    main(**vars(parser.parse_args()))
