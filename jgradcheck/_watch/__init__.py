"""Notice the custom rules that a program calls, and check each at the arguments that it got.

1. While the program runs, hooks in JAX (`hooks.py`, `dispatch.py`) tell `recorder.py` of each
   call of a rule. It keeps a few calls of each (`recording.py`, `limits.py`), with the Python
   variables that they read (`state.py`).
2. Under `jit` or in a loop, the arguments are tracers and have no values yet. The recorder notes
   where the call lies in the jaxpr (`taps.py`), and copies the inputs of the outermost program
   at some of its executions (`executions.py`).
3. After the run, `replay.py` runs that program again to get the arguments. The concrete arguments
   of one call are a sample.
4. `verify.py` checks each sample, and `summary.py` makes one report by the rules of `policy.py`.
   `declared.py` applies the project's `settings.py` to it.

`gradients/` does the like for the gradients that a program takes, if that is asked for.
`session.py` drives these steps. `guard.py` keeps our errors away from the user's program.
"""
