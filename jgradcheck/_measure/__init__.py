"""Take the measurements that the judge asks for. Every pass and failure comes from the judge.

The judge also sees each rule that is checked alone. `rules.py` then tests whether the program can
feel that rule's fault at all, and lets `_judge/parts.py` withdraw a failure if not.

Slopes are measured by one engine, in three layers. A `Group` is the leaves that move together, and
a leaf alone is a group of one. A `Probe` moves a group along one direction. A `Survey` is the
probes that one comparison rests on.
"""
