"""Run a jaxpr equation by equation, with other arithmetic or with its values recorded."""
