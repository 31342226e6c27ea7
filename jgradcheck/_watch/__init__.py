"""Notice the custom rules that a program calls, and check each at the arguments that it got."""
