"""Tolerances, and the judgement of one leaf."""
