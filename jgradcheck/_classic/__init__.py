"""Fixed-step Jacobians and numeric gradients, as TensorFlow and Lingvo define them."""
