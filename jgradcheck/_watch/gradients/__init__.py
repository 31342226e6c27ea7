"""Check the gradients that a program takes, and explain the first one that is not finite.

1. A hook tells `listener.py` of each `jax.grad`. `loss.py` turns that call into a function that
   can be called again later, with what it closes over (`closure.py`) as further arguments.
2. `tap.py` adds two callbacks to the program. The first reports on every execution whether the
   gradient is finite. The second hands over the arguments, and runs only if the first asks for it.
3. `history.py` decides which executions to keep. `loss_scaling.py` tells the overflow that dynamic
   loss scaling provokes from a real NaN.
4. After the run, `checks.py` checks what was kept. `non_finite.py` explains a NaN, and `batch.py`
   finds the entries of the batch that cause it. `witness.py` writes the code that replays it.
"""
