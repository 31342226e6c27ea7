"""Custom gradients, reversible blocks and gradient transforms."""
