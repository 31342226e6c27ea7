"""The study of each leaf: what to measure, on which evaluator, and what it shows."""
