"""Frozen results, and their text, HTML, JSON and plots. Nothing here imports JAX."""
