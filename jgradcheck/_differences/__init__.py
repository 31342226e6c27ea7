"""Finite differences: directions, the vmapped kernel and the ladder of steps."""
