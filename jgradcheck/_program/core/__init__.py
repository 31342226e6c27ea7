"""Trace a function, walk its jaxpr, and tell what each equation is."""
