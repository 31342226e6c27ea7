"""The search for a point, a shape or a context where a gradient is wrong."""
