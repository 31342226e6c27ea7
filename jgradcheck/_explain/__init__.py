"""Say where a gradient is wrong, how, and which code did it. Nothing here changes a verdict."""
