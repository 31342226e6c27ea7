"""Run a function and its derivative near a point, at one precision or another."""
