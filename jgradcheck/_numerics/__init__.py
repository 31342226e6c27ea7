"""Slopes, error bounds and comparisons, as pure functions of numbers. Nothing here imports JAX."""
