"""Plumbing around a check: lazy imports, progress, deadlines and the configuration of JAX."""
