"""Take the measurements that the judge asks for. No verdict is made here.

Slopes are measured by one engine, in three layers. A `Group` is the leaves that move together, and
a leaf alone is a group of one. A `Probe` moves a group along one direction. A `Survey` is the
probes that one comparison rests on.
"""
