"""Answer questions about a jaxpr: what each leaf meets, what it costs, and which line did what."""
