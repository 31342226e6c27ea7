"""Make edited copies of a jaxpr: without a rule, with a part cut out, or for another device."""
