"""Every verdict on a leaf, and every threshold that one rests on. Nothing here imports JAX.

Start at `verdict.py`, which calls the stages in order. They read measurements through the
interfaces in `evidence.py`, and each returns a finding from `findings.py`.
"""
