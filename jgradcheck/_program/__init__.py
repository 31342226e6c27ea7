"""The only code that knows jaxprs: tracing, widening, tapping and source lines."""
