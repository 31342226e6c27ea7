"""Slopes, error bars and comparisons, as pure functions of numbers. Nothing here imports JAX."""
