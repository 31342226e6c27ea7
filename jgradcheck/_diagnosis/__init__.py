"""What went wrong: the pattern of an error, and the rule or line behind it."""
