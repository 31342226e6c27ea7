"""Describe what is to be checked: the function, its arguments and the constraints on them."""
