"""The search for a point, a shape or a context where a gradient is wrong.

A full check is too slow to run at thousands of points, so a search has four steps:

1. Make candidates: special values (`candidates.py`), the thresholds of the function's own
   comparisons (`thresholds.py`), other shapes (`shapes.py`), and uses such as `vmap`
   (`contexts.py`).
2. Screen them. One compiled kernel compares autodiff quickly with finite differences at many
   points (`screen.py`, `readings.py`), and each point gets a symptom (`screening.py`).
3. Run a full check, called a trial, on the most suspicious ones (`trial.py`). Only a trial can
   produce a find, and `policy.py` says which of its failures count.
4. Simplify the find (`simplify.py`), describe it (`describe.py`), and write code that reproduces
   it (`reproduce.py`). The result is the report's witness.

With a `reference`, the screen compares with that instead (`against_plain.py`). Two kinds of find
need no check: runs that differ from each other (`repeated.py`), and a rule that raises an error
(`raising.py`). `clock.py` and `reach.py` keep a search within its time.

`search.py` is the entry point. Throughout, the example is the point that the user gave, and seeds
are the inputs of a derivative: cotangents in reverse mode, and tangents in forward mode.
"""
