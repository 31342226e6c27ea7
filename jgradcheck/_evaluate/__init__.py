"""Run both sides of a check near the point, at one precision or another."""
