"""Every verdict on a leaf, and every threshold that one rests on. Nothing here imports JAX."""
