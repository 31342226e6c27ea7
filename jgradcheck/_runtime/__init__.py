"""Support for running a check: errors, lazy imports, progress, deadlines and JAX's settings."""
